"""Showing where a study stands. A stage's notebook announces its step in a file, and the study makes a line of it."""

import contextlib
import io
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from IPython.display import Pretty, display
from tqdm import tqdm

from quantstudy.runs.folder import Run
from quantstudy.runs.records import Outcome

_QUIET_SECONDS = 45  # after which a step that has not changed is shown again
_TRUST_IN_FORECAST = 0.1  # it counts as much as this share of the study, done at the real pace
_BAR_WIDTH = 10
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """Shows a study's step with a bar. The time left starts as the forecast, and then follows the run's pace."""

    def __init__(self, run: Run, steps: dict[int, dict[str, float]], forecast: float) -> None:
        """`steps` has a guess at the seconds of each group's steps, in their order."""
        self._run = run
        self._steps_left = steps
        self._all_work = self._work_left()
        self._last_group = max(steps, default=0)
        self._forecast = forecast
        self._seconds_left = forecast  # as of the last step that ended
        self._began = 0.0
        self._advanced_at = 0.0
        self._shown_at = 0.0
        self._text = ""
        self._failures_shown: set[str] = set()
        self._output = LiveTerminal(sys.stdout)

    def show(self, group: int, text: str, step: str = "") -> None:
        """Shows what a group is doing, unless that was shown a moment ago. Its steps before `step` have ended."""
        now = time.monotonic()
        if not self._began:  # any wait for the devices is over by the first step
            self._began = self._advanced_at = now
        steps = list(self._steps_left[group])
        if step in steps:
            self._end(group, steps[: steps.index(step)])
        if text == self._text and now - self._shown_at < _QUIET_SECONDS:
            return
        self._text = text
        self._shown_at = now
        spent = now - self._began
        in_step = now - self._advanced_at
        left = max(self._seconds_left - in_step, in_step / 4, 10)  # a step that is overdue is not about to end
        bar = "#" * round(_BAR_WIDTH * spent / (spent + left))
        time_left = f"{round(left, -1):.0f} s" if left < 150 else f"{left / 60:.0f} min"
        status = f"{tqdm.format_interval(spent)} {bar:-<{_BAR_WIDTH}} about {time_left} left"
        self._output.write(f"[{status}] group {group} of {self._last_group}: {text}\n")

    def end_group(self, group: int) -> None:
        self._end(group, list(self._steps_left[group]))

    def _end(self, group: int, steps: list[str]) -> None:
        for step in steps:
            del self._steps_left[group][step]
        if steps and self._began:
            self._advanced_at = time.monotonic()
            share_left = self._work_left() / self._all_work
            spent = self._advanced_at - self._began
            whole = (spent + _TRUST_IN_FORECAST * self._forecast) / (1 - share_left + _TRUST_IN_FORECAST)
            self._seconds_left = share_left * whole

    def _work_left(self) -> float:
        return sum(sum(steps.values()) for steps in self._steps_left.values())

    def follow(self, group: int) -> None:
        """Shows the step that a stage's notebook last announced."""
        if announced := self.announcement():
            step, text = announced
            self.show(group, text, step)

    def announcement(self) -> list[str] | None:
        with contextlib.suppress(OSError, ValueError):  # not written yet, or being written
            return json.loads(self._run.status_file.read_text())
        return None

    def show_failures(self, outcomes: list[Outcome]) -> None:
        """Shows each death of a server and each failure, once."""
        lines = []
        for outcome in outcomes:
            for death in outcome.deaths:
                lines.append(f"The server of {outcome.key} died, and is started again. {death.meaning}")
            if outcome.failure:
                lines.append(f"{outcome.key} failed. {outcome.failure.meaning}")
        self._output.writelines(f"{line}\n" for line in lines if line not in self._failures_shown)
        self._failures_shown.update(lines)

    def forget_announcement(self) -> None:
        self._run.status_file.unlink(missing_ok=True)


class LiveTerminal(io.TextIOBase):
    """Prints a study's output. In a terminal and in JupyterLab, each line of progress replaces the one before it."""

    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._unfinished = ""
        self._bar: Any = None  # JupyterLab's handle on it

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            is_progress = line.startswith("[") and " left] " in line
            if is_progress and self._output.isatty():
                width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be erased
                print(f"{_ERASE_LINE}{line[:width]}", end="", file=self._output, flush=True)
            elif is_progress and "JPY_SESSION_NAME" in os.environ:
                self._bar = self._bar or display(Pretty(""), display_id=True)
                self._bar.update(Pretty(line))
            else:
                self._erase_bar()
                print(line, file=self._output, flush=True)
        return len(text)

    def _erase_bar(self) -> None:
        if self._output.isatty():
            print(_ERASE_LINE, end="", file=self._output, flush=True)

    def __exit__(self, *_: object) -> None:
        self._erase_bar()


class Relay:
    """Shows what a study writes to its log, as that grows."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._shown = 0
        self._output = LiveTerminal(sys.stdout)

    def show_news(self) -> None:
        lines = self._log.read_text(errors="replace").split("\n")[:-1] if self._log.exists() else []
        self._output.writelines(f"{line}\n" for line in lines[self._shown :])
        self._shown = len(lines)
