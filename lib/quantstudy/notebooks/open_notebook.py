"""The notebook that a person has open in JupyterLab, and whether what they ran in it has been saved."""

import os
from pathlib import Path
from typing import Any

import nbformat
from IPython import get_ipython

from quantstudy.errors import ExplainedError

_SESSION = "JPY_SESSION_NAME"
_STARTED_IN = Path.cwd()  # the notebook's folder, before any cell has left it

_last_run: dict[str, str] = {}  # each cell's source, by its id


def watch_cells() -> None:
    """From now on, notes the source of each cell that is run."""
    shell = get_ipython()
    if shell and _SESSION in os.environ and _note not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _note)


def _note(info: Any) -> None:
    for deleted in get_ipython().kernel.get_parent()["metadata"].get("deletedCells", []):
        _last_run.pop(deleted, None)
    if info.cell_id:
        _last_run[info.cell_id] = info.raw_cell


def saved_report_notebook() -> Path | None:
    """The file of the open notebook, if that is a report's. It must hold the cells as they were last run."""
    if _SESSION not in os.environ or not _last_run:
        return None
    path = _STARTED_IN / Path(os.environ[_SESSION]).name
    if not path.exists():
        raise ExplainedError(f"This notebook is no longer {path}. Save it, restart the kernel, and choose Run All.")
    cells = nbformat.read(path, as_version=4).cells
    if not any("not-in-report" in cell.metadata.get("tags", []) for cell in cells):
        return None
    saved = {cell.source.strip() for cell in cells}
    if any(source.strip() not in saved for source in _last_run.values()):
        raise ExplainedError(
            f"{path.name} has changes that are not saved, and the page is made from the saved notebook. "
            "Save it (Ctrl+S), and run this cell again."
        )
    return path
