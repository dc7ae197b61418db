"""Showing where a study stands. A stage's notebook announces its step in a file, which the study reads."""

import contextlib
import json
import time

from tqdm import tqdm

from quantstudy.executors.forecast import Forecast
from quantstudy.notebooks.live import StatusLine
from quantstudy.planning.describing.duration import Step, guess_seconds
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan

_QUIET_SECONDS = 45  # after which a step that has not changed is shown again


class Progress:
    """Shows each step, with the time spent and a forecast."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run = run
        self._plan = plan
        self._forecast = Forecast(guess_seconds(plan))
        self._step: Step | None = None
        self._ends_at = 0.0
        self._last_group = max((group.number for group in plan.groups), default=0)
        self._line = StatusLine()
        self._began = 0.0
        self._shown_at = 0.0
        self._text = ""
        self._share_shown = 0.0
        self._failures_shown: set[str] = set()

    @property
    def seconds_left(self) -> float:
        return max(0, self._ends_at - time.monotonic())

    def show(self, step: Step, text: str, share_done: float | None = None) -> None:
        """Shows the step, unless the same was shown a moment ago."""
        now = time.monotonic()
        self._forecast.note(step, now, share_done)
        if step != self._step and step[1] != "timing":  # beside which reading the run would be a disturbance
            self._step = step
            self._forecast.guesses = guess_seconds(self._plan, Evidence(self._run, self._plan))
        if self._is_due(text):
            self.show_left(step[0], text, self._forecast.seconds_left(step, now, share_done))

    def show_left(self, group: int, text: str, left: float) -> None:
        if not self._is_due(text):
            return
        now = time.monotonic()
        self._began = self._began or now  # any wait for the devices is over by the first step
        spent = now - self._began
        self._text = text
        self._shown_at = now
        self._ends_at = now + left
        doing = f"group {group} of {self._last_group}: {text}"
        self._share_shown = max(self._share_shown, spent / (spent + max(1, left)))  # a longer forecast only stalls it
        self._line.show(tqdm.format_interval(spent), self._share_shown, left, doing)

    def _is_due(self, text: str) -> bool:
        return text != self._text or time.monotonic() - self._shown_at >= _QUIET_SECONDS

    def follow(self, group: int) -> None:
        """Shows the step that a stage's notebook last announced, and any variant that has failed in it."""
        with contextlib.suppress(OSError):
            self.show_failures(self._run.failures_file.read_text().split("\n")[:-1])  # whole lines
        if announced := self.announcement():
            step, share_done, text = announced
            self.show((group, step), text, share_done)

    def announcement(self) -> tuple[str, float | None, str] | None:
        with contextlib.suppress(OSError, ValueError):  # not written yet, or being written
            return json.loads(self._run.status_file.read_text())
        return None

    def show_failures(self, lines: list[str]) -> None:
        for line in lines:
            if line not in self._failures_shown:
                self._failures_shown.add(line)
                print(line, flush=True)

    def forget_announcement(self) -> None:
        self._run.failures_file.unlink(missing_ok=True)
        self._run.status_file.unlink(missing_ok=True)
