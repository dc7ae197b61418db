"""An engine for papermill that runs the cells in this process, which spares a kernel's start and its memory."""

import contextlib
import gc
import io
import os
from base64 import b64encode
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from nbformat import v4
from papermill.engines import Engine, papermill_engines
from traitlets.config import Config

ENGINE = "in-process"

_outputs: list[Any] = []  # of the cell that is running


def _show(kind: str, data: dict[str, Any], metadata: dict[str, Any] | None, **more: Any) -> None:
    data = {media: b64encode(own).decode() if isinstance(own, bytes) else own for media, own in data.items()}
    _outputs.append(v4.new_output(kind, data=data, metadata=metadata or {}, **more))


class _Stream(io.TextIOBase):
    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, text: str) -> int:
        if _outputs and _outputs[-1].get("name") == self._name:
            _outputs[-1].text += text
        elif text:
            _outputs.append(v4.new_output("stream", name=self._name, text=text))
        return len(text)


class _Displays(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, **__: Any) -> None:
        _show("display_data", data, metadata)


class _Values(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        _show("execute_result", format_dict, md_dict, execution_count=self.prompt_count)


class _Shell(InteractiveShell):
    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib inline` calls it, and needs no window."""

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        _outputs.append(v4.new_output("error", ename=etype.__name__, evalue=str(evalue), traceback=stb))


class _InProcess(Engine):
    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **_: Any) -> None:
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        config = Config({"HistoryManager": {"enabled": False}})
        shell = _Shell.instance(config=config, display_pub_class=_Displays, displayhook_class=_Values)
        for index, cell in enumerate(nb_man.nb.cells):
            nb_man.cell_start(cell, index)
            has_failed = cell.cell_type == "code" and not _run(shell, cell)
            if has_failed:
                nb_man.cell_exception(cell, index)
            nb_man.cell_complete(cell, index)
            if has_failed:
                return


def _run(shell: InteractiveShell, cell: Any) -> bool:
    with contextlib.redirect_stdout(_Stream("stdout")), contextlib.redirect_stderr(_Stream("stderr")):
        result = shell.run_cell(cell.source, store_history=True)
    cell.execution_count = result.execution_count
    cell.outputs = _outputs.copy()
    _outputs.clear()
    gc.collect(1)  # the cell's figures
    if isinstance(result.error_in_exec, KeyboardInterrupt):
        raise KeyboardInterrupt
    return result.success or "raises-exception" in cell.metadata.get("tags", [])


papermill_engines.register(ENGINE, _InProcess)
