"""Running the stages' notebooks with papermill."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantstudy.errors import ExplainedError
from quantstudy.processes.child import Child, ChildFailedError, child_environment, read_job
from quantstudy.runs.files import write_atomically
from quantstudy.runs.folder import Run
from quantstudy.study.bundled import notebook_path

_RENDERING = "QUANTSTUDY_RENDERING"


def execute(notebook: str, output: Path, parameters: dict[str, Any], **options: Any) -> None:
    import papermill

    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # a `python3` kernel of the user's own would lack these packages
    output.parent.mkdir(parents=True, exist_ok=True)
    # papermill fills parameters into the braces of a path.
    paths = [str(path).replace("{", "{{").replace("}", "}}") for path in (notebook_path(notebook), output)]
    papermill.execute_notebook(*paths, parameters, progress_bar=False, start_timeout=300, **options)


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


def render_report(run: Run) -> Path:
    """Runs report.ipynb as it is saved, and exports it. Inside that very run it has nothing more to do."""
    from quantstudy.report.page import render_page

    if _RENDERING not in os.environ:
        try:
            start_stage(run, "report", "report", {"run": str(run.folder)}, {_RENDERING: "1"}).wait()
        except ChildFailedError as error:
            raise ExplainedError(
                f"report.ipynb failed; {run.notebook('report')} shows the cell, and {error.log} the error. "
                f"The results are safe: mend it, then `./run report {run.folder}`."
            ) from None
        write_atomically(run.report, render_page(run.notebook("report"), f"quantstudy: {run.plan['study']['model']}"))
    return run.report


if __name__ == "__main__":
    _job = read_job()
    execute(_job["notebook"], Path(_job["output"]), _job["parameters"])
