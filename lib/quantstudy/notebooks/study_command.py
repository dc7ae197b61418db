"""`quantstudy study`: study.ipynb through papermill, with its errors turned back into sentences."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill import PapermillExecutionError

from quantstudy.config.loader import check_study
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, ExplainedError, OverBudgetError, VariantsFailedError
from quantstudy.files import write_atomically
from quantstudy.notebooks.live import LiveTerminal, Relay
from quantstudy.notebooks.runner import execute
from quantstudy.processes.child import Child, ChildFailedError, child_environment, read_job
from quantstudy.processes.scratch import Scratch
from quantstudy.runs.folder import Run
from quantstudy.runs.published import folder_filled_by

# The errors that callers tell apart, by the name that the kernel reports.
_ERRORS = {kind.__name__: kind for kind in (BadInputError, OverBudgetError, VariantsFailedError)}


class _QuietKernels(AsyncKernelManager):
    """Keeps a kernel's own stderr off the terminal: it is interrupted as it stops, and may print a traceback then."""

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options, stderr=subprocess.DEVNULL)


def run_study(study: Study) -> None:
    """Runs study.ipynb on exactly this study, and keeps the executed notebook in the run if the study finished."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTSTP, _say_that_it_goes_on)
    # Written aside at first, because the run's folder may be another study's.
    with Scratch() as scratch:
        executed = scratch.folder / "study.ipynb"
        try:
            _execute_study(study, executed)
        except (VariantsFailedError, OverBudgetError):
            _keep(executed, study)
            raise
        _keep(executed, study)


def _say_that_it_goes_on(*_: object) -> None:
    """For Ctrl-Z. Stopping the servers too would leave them holding the devices if the job were then killed."""
    os.write(
        2, b"\nThe study goes on, unseen. `fg` shows it again, and Ctrl-C then ends it; the same command carries on.\n"
    )
    os.kill(os.getpid(), signal.SIGSTOP)


def parameters_of(study: Study) -> dict[str, Any]:
    """Every parameter of a study. Nested keys that the user left out stay out, since planning fills those in."""
    return study.model_dump(mode="json", exclude={"repeats", "from_serve"}) | study.model_dump(
        mode="json", exclude_unset=True
    )


def _execute_study(study: Study, executed: Path) -> None:
    try:
        with LiveTerminal(sys.stdout) if sys.stdout.isatty() else contextlib.nullcontext(sys.stdout) as output:
            execute("study", executed, parameters_of(study), stdout_file=output, kernel_manager_class=_QuietKernels)
    except DeadKernelError:
        raise ExplainedError(
            "The study's kernel was killed; check `dmesg` for a lack of memory. "
            "Finished results are safe, and the same command carries on."
        ) from None
    except PapermillExecutionError as error:
        if error.ename == "KeyboardInterrupt":
            raise KeyboardInterrupt from None
        is_explained = error.traceback == [error.evalue]  # an ExplainedError shows its message as its traceback
        if not is_explained:
            raise
        kind = _ERRORS.get(error.ename, ExplainedError)
        raise kind(error.evalue) from None


def _keep(executed: Path, study: Study) -> None:
    write_atomically(Run(folder_filled_by(study)).notebook("study"), executed.read_bytes())


def run_study_apart(study: Study, environment: dict[str, str]) -> None:
    """The same from a notebook: in a process of its own, which an interrupt ends, and whose output is shown here."""
    with Scratch(for_sockets=False) as scratch:
        log = scratch.folder / "study.log"
        refusal = scratch.folder / "refusal.json"
        job = {"parameters": parameters_of(study), "refusal": str(refusal)}
        try:
            Child(__name__, job, log, child_environment() | environment).wait(Relay(log).show_news)
        except ChildFailedError:
            name, message = json.loads(refusal.read_text()) if refusal.exists() else ("", "The study broke off above.")
            raise _ERRORS.get(name, ExplainedError)(message) from None


if __name__ == "__main__":
    _job = read_job()
    try:
        run_study(check_study(_job["parameters"]))
    except ExplainedError as _error:
        Path(_job["refusal"]).write_text(json.dumps([type(_error).__name__, str(_error)]))
        sys.exit(1)
