"""Showing a study's progress in place, in a notebook or a terminal. Anywhere else it stays plain lines."""

import html
import io
import os
import re
from pathlib import Path
from typing import Any, Self, TextIO

from IPython.display import HTML, display
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

_LINE = re.compile(r"\[[\d:]+ +(?P<percent>\d+)%, (?P<left>[^]]+)\] (?P<text>.*)")


class StatusLine:
    """Prints each line of progress or, in JupyterLab, rewrites one bar."""

    def __init__(self) -> None:
        self._shown: Any = None

    def show(self, clock: str, share_done: float, seconds_left: float, text: str) -> None:
        left = f"{max(10, round(seconds_left, -1)):.0f} s" if seconds_left < 150 else f"{seconds_left / 60:.0f} min"
        self.show_line(f"[{clock} {share_done:4.0%}, about {left} left] {text}", share_done)

    def show_line(self, line: str, share_done: float) -> None:
        if "JPY_SESSION_NAME" not in os.environ:
            print(line, flush=True)
            return
        bar = HTML(f'<progress value="{share_done:.3f}"></progress> {html.escape(line)}')
        if self._shown:
            self._shown.update(bar)
        else:
            self._shown = display(bar, display_id=True)


class Relay:
    """Shows what a study writes to its log, as that grows."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._shown = 0
        self._status = StatusLine()

    def show_news(self) -> None:
        lines = self._log.read_text(errors="replace").split("\n")[:-1] if self._log.exists() else []
        for line in lines[self._shown :]:
            if found := _LINE.fullmatch(line):
                self._status.show_line(line, int(found["percent"]) / 100)
            else:
                print(line, flush=True)
        self._shown = len(lines)


class LiveTerminal(io.TextIOBase):
    """Takes a study's output. Its lines of progress become one bar, and the others are printed above that."""

    def __init__(self, terminal: TextIO) -> None:
        self._console = Console(file=terminal, markup=False, highlight=False, emoji=False)
        self._progress = Progress(
            TimeElapsedColumn(),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=1,
        )
        self._task = self._progress.add_task("", visible=False)
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            if found := _LINE.fullmatch(line):
                description = f"{found['left']}; {found['text']}"
                self._progress.update(
                    self._task, completed=int(found["percent"]), description=description, visible=True
                )
            else:
                self._console.print(line, soft_wrap=True)
        return len(text)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()
