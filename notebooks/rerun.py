"""Runs the notebooks that are stored with their outputs, or those that are named, and saves them in place.

Start it as `./run exec python notebooks/rerun.py`, with nothing else running. Every study in them is measured afresh.
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
WITH_OUTPUTS = ["rounding", "speed", "research", "sensitivity", "explore"]


def is_worth_keeping(output):
    """Libraries' warnings and progress bars are not. A widget shows nothing without its kernel."""
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return output.get("name") != "stderr" and not is_widget


def rerun(path):
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        is_progress = "progress" in cell.metadata.get("tags", [])  # a study's plan, its bar and its folder
        cell.outputs = [] if is_progress else list(filter(is_worth_keeping, cell.outputs))
    notebook.metadata.language_info = {"name": "python"}
    text = nbformat.writes(notebook).replace(f"{folder}/", "").replace(f"{FOLDER.parent}/", "")
    if f"{Path.home()}/" in text:
        sys.exit(f"An output of {path.name} shows a path in your home folder, so it was not saved.")
    path.write_text(f"{text}\n", encoding="utf-8")


for name in sys.argv[1:] or WITH_OUTPUTS:
    print(f"Running {name}.ipynb", flush=True)
    rerun(FOLDER / f"{name}.ipynb")
