"""Where a study stands and how long is left. A stage's notebook announces its step in a file, which the study reads."""

import contextlib
import json
import time
from pathlib import Path

from quantstudy.planning.plan import Plan
from quantstudy.runs.folder import Run
from quantstudy.study.workloads import searched_workloads
from quantstudy.units import format_clock

Step = tuple[int, str]  # a group's number and what is being done

_QUIET_SECONDS = 45  # after which a step that has not changed is shown again
_TRUST_IN_GUESS = 120  # the first guess counts as much as this many seconds of the study's real pace


def announce(run: Run, step: str, share_done: float | None, text: str) -> None:
    with contextlib.suppress(OSError):  # on a full disk, the next result to be stored says so
        _announcement(run).write_text(json.dumps([step, share_done, text]))


def _announcement(run: Run) -> Path:
    return run.folder / "logs" / "progress.json"


def guess_seconds(plan: Plan) -> dict[Step, float]:
    """Rough costs, in order. Only their proportions last: the study's real pace soon sets the scale."""
    study = plan.study
    seconds: dict[Step, float] = {}
    up: list[object] = []
    seen: set[str] = set()
    for group in plan.groups:
        new = [plan.scheme(name) for name in dict.fromkeys(key.scheme for key in group.variants) if name not in seen]
        turns = sum(map(len, group.timed.values()))
        each_turn = max(study.rounds, 0.7 * study.timing_seconds if study.precision else 0)
        searches = len(searched_workloads(plan.workloads)) * 100 + 10 * study.profile
        starts = [45 if key.mode == "compiled" else 5 for key in group.variants if key not in up] or [1]
        seconds |= {
            (group.number, "quantizing"): sum(
                3 + each.needs_quantizing * (60 if each.calibration else 10) for each in new
            ),
            (group.number, "starting"): max(*starts, sum(starts) / plan.machine.cores),
            (group.number, "warming"): len(group.variants) + turns,
            (group.number, "timing"): turns * each_turn,
            (group.number, "searching"): searches * len(starts),
            (group.number, "scoring"): len(new) * len(study.tasks) * (3 + (study.limit or 1000) / 8),
            (group.number, "reporting"): 10,
        }
        up, seen = list(plan.staying_up(group)), seen | {scheme.name for scheme in new}
    return seconds


class Progress:
    def __init__(self, run: Run, plan: Plan) -> None:
        self._run, self._seconds = run, guess_seconds(plan)
        self._last_group = max((group.number for group in plan.groups), default=0)
        self._began = self._step_began = self._shown_at = time.monotonic()
        self._step: Step | None = None
        self._text = ""

    def show(self, step: Step, text: str, share_done: float | None = None) -> None:
        now = time.monotonic()
        if step != self._step:
            self._step, self._step_began = step, now
        if text == self._text and now - self._shown_at < _QUIET_SECONDS:
            return
        self._text, self._shown_at = text, now
        own, total = self._seconds[step], sum(self._seconds.values())
        before = sum(list(self._seconds.values())[: list(self._seconds).index(step)])
        done = before + (min(now - self._step_began, 0.9 * own) if share_done is None else share_done * own)
        left = (total - done) * (now - self._began + _TRUST_IN_GUESS) / (done + _TRUST_IN_GUESS)
        print(
            f"[{format_clock(now - self._began):>5} {done / total:4.0%}, about {max(1, round(left / 60))} min left] "
            f"group {step[0]} of {self._last_group}: {text}",
            flush=True,
        )

    def follow(self, group: int) -> None:
        with contextlib.suppress(OSError, ValueError):  # not written yet, or being written
            step, share_done, text = json.loads(_announcement(self._run).read_text())
            self.show((group, step), text, share_done)

    def forget_announcement(self) -> None:
        _announcement(self._run).unlink(missing_ok=True)
