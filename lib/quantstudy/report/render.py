"""Writing a run's report.html by running report.ipynb."""

import os
from pathlib import Path

from quantstudy.errors import ExplainedError
from quantstudy.files import digest, fingerprint, write_atomically
from quantstudy.notebooks.runner import start_stage
from quantstudy.paths import COMMAND, notebook_path
from quantstudy.processes.child import ChildFailedError
from quantstudy.runs.folder import RECORDS, Run

_RENDERING = "QUANTSTUDY_RENDERING"


def render_report(run: Run, unless_current: bool = False) -> Path:
    """Runs report.ipynb as it is saved, and exports it. Inside that very run it has nothing more to do."""
    stamp = run.folder / "logs" / "report.stamp"
    sources = _sources_of_report(run)
    written = [stamp, run.report, run.folder / "results.csv", run.folder / "variants.csv", run.folder / "verdict.json"]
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
        write_atomically(run.report, render_page(run.notebook("report"), f"quantstudy: {run.plan.study.model}"))
        write_atomically(stamp, sources)
    return run.report


def _sources_of_report(run: Run) -> str:
    records = [fingerprint(run.folder / kind) for kind in RECORDS]
    code = [fingerprint(notebook_path("report")), fingerprint(Path(__file__).parents[1])]
    return digest([run.plan.model_dump(include={"study", "variants"}), records, code])
