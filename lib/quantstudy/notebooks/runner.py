"""Running a notebook with papermill, in this process or in a child.

The cells run in the process itself, which spares a kernel's start and its memory. A cell that the user has added may
fail: it is passed over, so that it cannot cost a study its results.
"""

import contextlib
import gc
import io
import os
import sys
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO

import papermill
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from nbformat import v4
from papermill.engines import Engine, papermill_engines
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook
from traitlets.config import Config

from quantstudy.errors import ExplainedError
from quantstudy.paths import notebook_path
from quantstudy.processes.child import collect_garbage_rarely, read_job

_ENGINE = "in-process"

_outputs: list[Any] = []  # of the cell that is running


def execute(
    name: str,
    output: Path,
    parameters: dict[str, Any],
    file: str | None = None,
    variables: Mapping[str, Any] | None = None,
    terminal: TextIO | None = None,
) -> None:
    """Runs the notebook of that name, or the copy in `file`, and writes it to `output` with its results.

    The notebook starts with `variables`, and what it prints goes to `terminal` too.
    """
    os.environ.pop("JPY_SESSION_NAME", None)  # that of a notebook which ran this as a command
    sys.path += [str(Path(file or notebook_path(name)).parent), str(Path.cwd())]  # for the user's own modules
    output.parent.mkdir(parents=True, exist_ok=True)
    papermill.execute_notebook(
        with_parameters(name, parameters, file),
        str(output).replace("{", "{{").replace("}", "}}"),  # papermill fills parameters into a path's braces
        engine_name=_ENGINE,
        progress_bar=False,
        request_save_on_cell_execute=name != "report",  # the others take long, and may be killed
        name=name,
        variables=variables or {},
        terminal=terminal,
    )


def with_parameters(name: str, parameters: dict[str, Any], file: str | None = None) -> Any:
    """The notebook with these parameters in place of the ones that were saved in it."""
    notebook = parameterize_notebook(load_notebook_node(file or str(notebook_path(name))), parameters)
    cells = notebook.cells
    saved = next(number for number, cell in enumerate(cells) if "parameters" in cell.metadata.tags)
    injected = cells[saved + 1]
    if name != "report":  # whose cell holds no part of a study, and may set things for the user's cells
        cells[saved].source = "# Parameters of this run, in place of those that were saved here, are below."
    first_step = next(cell for cell in cells[saved + 2 :] if _is_step(cell, name, cells))
    if cells.index(first_step) > saved + 2:  # the user's cells in between may use the same names
        cells.insert(cells.index(first_step), v4.new_code_cell(injected.source, metadata=injected.metadata))
    return notebook


def _is_step(cell: Any, name: str, cells: list[Any]) -> bool:
    """Whether a cell is code that came with the notebook. The ids of such cells start with the notebook's name."""
    keeps_its_ids = any(each.id.startswith(f"{name}-") for each in cells)
    return cell.cell_type == "code" and (cell.id.startswith(f"{name}-") or not keeps_its_ids)


class _InProcess(Engine):
    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **options: Any) -> None:
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        config = Config({"HistoryManager": {"enabled": False}})
        shell = _Shell.instance(config=config, display_pub_class=_Displays, displayhook_class=_Values)
        shell.push(dict(options["variables"]))
        name, terminal, cells = options["name"], options["terminal"], nb_man.nb.cells
        for index, cell in enumerate(cells):
            nb_man.cell_start(cell, index)
            is_run = cell.cell_type == "code" and "skip-execution" not in cell.metadata.get("tags", [])
            error = _run(shell, cell, terminal) if is_run else None
            if error and (isinstance(error, KeyboardInterrupt) or _is_step(cell, name, cells)):
                nb_man.cell_exception(cell, index)
                if isinstance(error, KeyboardInterrupt | ExplainedError):
                    raise error
                return  # papermill raises it, and marks the cell
            if error:
                _pass_over(cell, name, error, terminal)
            nb_man.cell_complete(cell, index)


def _run(shell: InteractiveShell, cell: Any, terminal: TextIO | None) -> BaseException | None:
    with contextlib.redirect_stdout(_Stream("stdout", terminal)), contextlib.redirect_stderr(_Stream("stderr")):
        result = shell.run_cell(cell.source, store_history=True)
    cell.execution_count = result.execution_count
    cell.outputs = _outputs.copy()
    _outputs.clear()
    gc.collect(1)  # the cell's figures
    return result.error_before_exec or result.error_in_exec


def _pass_over(cell: Any, name: str, error: BaseException, terminal: TextIO | None) -> None:
    """Puts a sentence in place of the cell's error, so that papermill does not raise it and a page shows no path."""
    sentence = f"A cell of your own in {name}.ipynb failed with {type(error).__name__}, and was passed over.\n"
    details = "\n".join(line for output in cell.outputs for line in output.get("traceback", []))
    cell.metadata["passed_over"] = sentence
    cell.outputs = [
        v4.new_output("stream", name="stdout", text=sentence),
        v4.new_output("stream", name="stderr", text=details),
    ]
    if terminal:
        terminal.write(sentence)


class _Stream(io.TextIOBase):
    def __init__(self, name: str, terminal: TextIO | None = None) -> None:
        self._name = name
        self._terminal = terminal

    def write(self, text: str) -> int:
        if _outputs and _outputs[-1].get("name") == self._name:
            _outputs[-1].text += text
        elif text:
            _outputs.append(v4.new_output("stream", name=self._name, text=text))
        if self._terminal:
            self._terminal.write(text)
            self._terminal.flush()
        return len(text)


class _Displays(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, **__: Any) -> None:
        _show("display_data", data, metadata)

    def clear_output(self, wait: bool = False) -> None:
        _outputs.clear()


class _Values(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        _show("execute_result", format_dict, md_dict, execution_count=self.prompt_count)


def _show(kind: str, data: dict[str, Any], metadata: dict[str, Any] | None, **more: Any) -> None:
    data = {media: b64encode(value).decode() if isinstance(value, bytes) else value for media, value in data.items()}
    _outputs.append(v4.new_output(kind, data=data, metadata=metadata or {}, **more))


class _Shell(InteractiveShell):
    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib inline` calls it, and needs no window."""

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        _outputs.append(v4.new_output("error", ename=etype.__name__, evalue=str(evalue), traceback=stb))


papermill_engines.register(_ENGINE, _InProcess)

if __name__ == "__main__":
    collect_garbage_rarely()
    _job = read_job()
    execute(_job["name"], Path(_job["output"]), _job["parameters"], _job["file"])
