"""Running the stages' notebooks with papermill."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantstudy.errors import ExplainedError
from quantstudy.processes.child import Child, ChildFailedError, child_environment, read_job
from quantstudy.runs.files import digest, fingerprint, write_atomically
from quantstudy.runs.folder import RECORDS, Run
from quantstudy.study.bundled import COMMAND, notebook_path

_RENDERING = "QUANTSTUDY_RENDERING"


def execute(notebook: str, output: Path, parameters: dict[str, Any], **options: Any) -> None:
    import papermill
    from traitlets.config import Config

    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # a `python3` kernel of the user's own would lack these packages
    output.parent.mkdir(parents=True, exist_ok=True)
    # papermill fills parameters into the braces of a path.
    paths = [str(path).replace("{", "{{").replace("}", "}}") for path in (notebook_path(notebook), output)]
    with tempfile.TemporaryDirectory(prefix="quantstudy-") as private:  # so that the kernel opens no port
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{private}/kernel"}})
        papermill.execute_notebook(*paths, parameters, progress_bar=False, start_timeout=300, config=config, **options)


def start_stage(
    run: Run,
    notebook: str,
    label: str,
    parameters: dict[str, Any],
    environment: Mapping[str, str] | None = None,
) -> Child:
    job = {"notebook": notebook, "output": str(run.notebook(label)), "parameters": parameters}
    log = run.log(f"{label}-notebook")
    return Child("quantstudy.execute.notebooks", job, log, child_environment() | dict(environment or {}))


def render_report(run: Run, unless_current: bool = False) -> Path:
    """Runs report.ipynb as it is saved, and exports it. Inside that very run it has nothing more to do."""
    stamp, sources = run.folder / "logs" / "report.stamp", _sources_of_report(run)
    written = [stamp, run.report, run.folder / "results.csv", run.folder / "variants.csv"]
    is_current = all(path.exists() for path in written) and stamp.read_text() == sources
    if _RENDERING not in os.environ and not (unless_current and is_current):
        from quantstudy.report.page import render_page

        try:
            start_stage(run, "report", "report", {"run": str(run.folder)}, {_RENDERING: "1"}).wait()
        except ChildFailedError as error:
            raise ExplainedError(
                f"report.ipynb failed; {run.notebook('report')} shows the cell, and {error.log} the error. "
                f"The results are safe: mend it, then `{COMMAND} report {run.folder}`."
            ) from None
        write_atomically(run.report, render_page(run.notebook("report"), f"quantstudy: {run.plan['study']['model']}"))
        write_atomically(stamp, sources)
    return run.report


def _sources_of_report(run: Run) -> str:
    records = [fingerprint(run.folder / kind) for kind in RECORDS]
    code = [fingerprint(notebook_path("report")), fingerprint(Path(__file__).parents[1])]
    return digest([run.plan["study"], run.plan["variants"], records, code])


if __name__ == "__main__":
    _job = read_job()
    execute(_job["notebook"], Path(_job["output"]), _job["parameters"])
