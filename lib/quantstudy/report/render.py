"""Writing a run's report.html by running report.ipynb."""

import json
import os
import sys
from datetime import datetime
from pathlib import Path
from unittest import mock

from quantstudy.analysis.frames import Results
from quantstudy.cache import require_room
from quantstudy.errors import BadInputError, ExplainedError, writing_in
from quantstudy.files import digest, files_under, fingerprint, write_atomically
from quantstudy.notebooks.study_command import start_stage
from quantstudy.paths import COMMAND, notebook_path
from quantstudy.processes.child import ChildFailedError
from quantstudy.runs.folder import MANIFEST, Run

RENDERING = "QUANTSTUDY_RENDERING"
_STARTED_IN = Path.cwd()  # the notebook's folder, before any cell has left it


def render_report(run: Run, unless_current: bool = False, here: bool = False) -> Path:
    """Runs report.ipynb as it is saved, and exports it. Inside that very run it has nothing more to do.

    In JupyterLab it is the open notebook that is run. A published page stays as it is, and a copy gets the new one.
    With `here` it runs in this process, for a command that does nothing else.
    """
    if RENDERING in os.environ:
        return run.report
    notebook = _open_notebook() or notebook_path("report")
    if run.is_published:
        run = _working_copy(run)
    stamp = run.folder / "logs" / "report.stamp"
    sources = digest([run.revision, fingerprint(notebook), fingerprint(Path(__file__).parents[1])])
    written = [stamp, run.report, run.folder / "results.csv", run.folder / "variants.csv", run.folder / "verdict.json"]
    if unless_current and all(path.exists() for path in written) and stamp.read_text() == sources:
        return run.report
    Results(run)  # names a damaged record here, and not in the notebook's log
    from papermill import PapermillExecutionError

    from quantstudy.notebooks.runner import execute
    from quantstudy.report.page import render_page

    parameters = {"run": str(run.folder)}
    try:
        with writing_in(run.folder, "Copy the run elsewhere."):
            if here:
                with mock.patch.dict(os.environ, {RENDERING: "1"}):
                    execute("report", run.notebook("report"), parameters, str(notebook))
            else:
                start_stage(run, "report", "report", parameters, {RENDERING: "1"}, notebook).wait()
    except (ChildFailedError, PapermillExecutionError):
        require_room(run.folder)
        raise ExplainedError(
            f"{notebook.name} failed; {run.notebook('report')} shows the cell and its error. "
            f"The results are safe: mend it, then `{COMMAND} report {run.folder}`."
        ) from None
    write_atomically(run.report, render_page(run.notebook("report"), f"quantstudy: {run.plan.study.model}"))
    write_atomically(stamp, sources)
    for cell in json.loads(run.notebook("report").read_bytes())["cells"]:
        if sentence := cell["metadata"].get("passed_over"):
            print(f"{sentence.strip()} {run.notebook('report')} shows its error.", file=sys.stderr)
    return run.report


def _open_notebook() -> Path | None:
    """The file of the notebook that JupyterLab has open in this kernel, if that is a report's."""
    path = _STARTED_IN / Path(os.environ.get("JPY_SESSION_NAME", "")).name
    if not path.is_file() or '"not-in-report"' not in path.read_text():
        return None
    saved = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
    print(f"The page is made from {path.name} as it was saved at {saved:%H:%M:%S}. Save it first for later changes.")
    return path


def _working_copy(published: Run) -> Run:
    """A copy of the published run as it is now, in place of an earlier copy of it."""
    folder = Path("runs", f"{published.folder.name}-copy")
    if folder.exists():
        earlier = Run(folder)
        if earlier.manifest.created != published.manifest.created or earlier.log("launcher").exists():
            raise BadInputError(f"A page for a published run goes to {folder}, which holds another run. Move it away.")
        for path in earlier.record_files():
            path.unlink()
    manifest = json.loads((published.folder / MANIFEST).read_bytes())
    with writing_in(folder, "Work in a folder of your own."):
        for path in (path for path in files_under(published.folder).values() if path != published.report):
            write_atomically(folder / path.relative_to(published.folder), path.read_bytes())
        write_atomically(folder / MANIFEST, json.dumps(manifest | {"published_as": None}))
    return Run(folder)
