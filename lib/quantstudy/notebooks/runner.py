"""Running the stages' notebooks with papermill."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat

from quantstudy.paths import notebook_path
from quantstudy.processes.child import Child, child_environment, collect_garbage_rarely, read_job
from quantstudy.processes.scratch import Scratch
from quantstudy.runs.folder import Run

_READING = re.compile(r"\b(study_from|study_overrides)\(")


def with_parameters(notebook: str, parameters: dict[str, Any], file: str | None = None) -> Any:
    """The notebook with these parameters in place of the ones that were saved in it. `file` is a copy to use for it.

    They stand again before the cell that reads them, so that no cell of a user's own changes the study.
    The report's cell stays, since it holds no part of a study and may set things for a user's own cells.
    """
    from papermill.iorw import load_notebook_node
    from papermill.parameterize import parameterize_notebook

    loaded = parameterize_notebook(load_notebook_node(file or str(notebook_path(notebook))), parameters)
    if notebook == "report":
        return loaded
    saved = next(number for number, cell in enumerate(loaded.cells) if "parameters" in cell.metadata.tags)
    reading = next(number for number, cell in enumerate(loaded.cells) if _READING.search(cell.source))
    loaded.cells[saved].source = "# Parameters of this run, in place of those that were saved here, are below."
    if reading > saved + 2:
        again = loaded.cells[saved + 1].source.replace("# Parameters", "# Parameters of this run, again", 1)
        loaded.cells.insert(reading, nbformat.v4.new_code_cell(again, metadata=loaded.cells[saved + 1].metadata))
    return loaded


def execute(notebook: str, output: Path, parameters: dict[str, Any], **options: Any) -> None:
    """Runs a notebook in a new kernel, and writes it to `output` with its results."""
    from traitlets.config import Config

    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # a `python3` kernel of the user's own would lack these packages
    with Scratch() as private:  # so that the kernel opens no port
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{private.folder}/kernel"}})
        _execute(with_parameters(notebook, parameters), output, start_timeout=300, config=config, **options)


def execute_here(notebook: str, output: Path, parameters: dict[str, Any], file: str | None = None) -> None:
    """The same in this process, which is then that notebook's for good."""
    from quantstudy.notebooks.in_process import ENGINE

    takes_long = notebook != "report"  # so its copy is saved after every cell
    prepared = with_parameters(notebook, parameters, file)
    _execute(prepared, output, engine_name=ENGINE, request_save_on_cell_execute=takes_long)


def _execute(prepared: Any, output: Path, **options: Any) -> None:
    import papermill

    os.environ.pop("JPY_SESSION_NAME", None)  # that of a notebook which ran this as a command
    output.parent.mkdir(parents=True, exist_ok=True)
    escaped = str(output).replace("{", "{{").replace("}", "}}")  # papermill fills parameters into a path's braces
    papermill.execute_notebook(prepared, escaped, progress_bar=False, **options)


def start_stage(
    run: Run,
    notebook: str,
    label: str,
    parameters: dict[str, Any],
    environment: Mapping[str, str] | None = None,
    file: Path | None = None,
) -> Child:
    """Starts a notebook in a process of its own. Its output and log go into the run, under `label`."""
    job = {
        "notebook": notebook,
        "output": str(run.notebook(label)),
        "parameters": parameters,
        "file": file and str(file),
    }
    log = run.log(f"{label}-notebook")
    return Child("quantstudy.notebooks.runner", job, log, child_environment() | dict(environment or {}))


if __name__ == "__main__":
    collect_garbage_rarely()
    _job = read_job()
    execute_here(_job["notebook"], Path(_job["output"]), _job["parameters"], _job["file"])
