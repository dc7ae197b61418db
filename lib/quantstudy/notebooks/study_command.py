"""Running study.ipynb for the `study` command and for `run_study`, and the notebooks of its stages."""

import contextlib
import json
import logging
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from quantstudy.config.loader import check_study
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, ExplainedError, OverBudgetError, VariantsFailedError
from quantstudy.files import write_atomically
from quantstudy.notebooks.parameters import GIVEN_STUDY
from quantstudy.notebooks.progress import LiveTerminal, Relay
from quantstudy.processes import log_filter
from quantstudy.processes.child import Child, ChildFailedError, Scratch, child_environment, read_job
from quantstudy.runs.folder import Run
from quantstudy.runs.published import folder_filled_by

_ERRORS = {kind.__name__: kind for kind in (BadInputError, OverBudgetError, VariantsFailedError)}


def run_study(study: Study) -> None:
    """Runs study.ipynb on exactly this study, and keeps the executed notebook in the run if the study finished."""
    from quantstudy.notebooks.runner import execute

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTSTP, _suspend_with_children)
    terminal: Any = LiveTerminal(sys.stdout) if sys.stdout.isatty() else contextlib.nullcontext(sys.stdout)
    with Scratch() as scratch, terminal as output:
        executed = scratch.folder / "study.ipynb"  # aside at first, because the run's folder may be another study's
        try:
            execute("study", executed, parameters_of(study), variables={GIVEN_STUDY: study}, terminal=output)
        except (VariantsFailedError, OverBudgetError):
            _keep(executed, study)
            raise
        _keep(executed, study)


def _keep(executed: Path, study: Study) -> None:
    write_atomically(Run(folder_filled_by(study)).notebook("study"), executed.read_bytes())


def _suspend_with_children(*_: object) -> None:
    """Handles Ctrl-Z, which the terminal does not pass on to the children. Servers that were paused stay so."""
    suspended = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            is_watched = log_filter.__name__ not in child.cmdline()  # no watchdog would end a stopped filter
            if is_watched and child.status() != psutil.STATUS_STOPPED:
                child.suspend()
                suspended.append(child)
    os.kill(os.getpid(), signal.SIGSTOP)  # returns after `fg` or `bg`
    for child in reversed(suspended):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.resume()


def parameters_of(study: Study) -> dict[str, Any]:
    """Every parameter of a study. Nested keys that the user left out stay out, since planning fills those in."""
    every_key = study.model_dump(mode="json", exclude={"repeats", "from_serve"})
    return every_key | study.model_dump(mode="json", exclude_unset=True)


def run_study_apart(study: Study, environment: dict[str, str]) -> None:
    """Runs a study from a notebook: in a process of its own, which an interrupt ends, with its output shown here."""
    with Scratch(for_sockets=False) as scratch:
        log = scratch.folder / "study.log"
        refusal = scratch.folder / "refusal.json"
        job = {"parameters": parameters_of(study), "refusal": str(refusal)}
        try:
            Child(__name__, job, log, child_environment() | environment).wait(Relay(log).show_news)
        except ChildFailedError:
            name, message = json.loads(refusal.read_text()) if refusal.exists() else ("", "The study broke off above.")
            raise _ERRORS.get(name, ExplainedError)(message) from None


def start_stage(
    run: Run,
    notebook: str,
    label: str,
    parameters: dict[str, Any],
    environment: Mapping[str, str] | None = None,
    file: Path | None = None,
) -> Child:
    """Starts a stage's notebook in a process of its own. Its output and log go into the run, under `label`."""
    job = {"name": notebook, "output": str(run.notebook(label)), "parameters": parameters, "file": file and str(file)}
    log = run.log(f"{label}-notebook")
    return Child("quantstudy.notebooks.runner", job, log, child_environment() | dict(environment or {}))


if __name__ == "__main__":
    _job = read_job()
    try:
        run_study(check_study(_job["parameters"]))
    except ExplainedError as _error:
        Path(_job["refusal"]).write_text(json.dumps([type(_error).__name__, str(_error)]))
        sys.exit(1)
