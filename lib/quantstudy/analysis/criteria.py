"""This module compares one measured interval with one limit of the accuracy budget."""

import math
from typing import Literal, NamedTuple

from quantstudy.analysis.intervals import Interval
from quantstudy.data.builtin import known_size
from quantstudy.runs.records import TaskScore

Status = Literal["within", "outside", "undecided"]


class Criterion(NamedTuple):
    task: str
    measure: str  # recovery, kl, or a behaviour's metric
    interval: Interval
    status: Status
    items: int
    items_needed: int | None  # to decide it, if the estimate stayed where it is
    available: int | None = None  # the items that the task has
    can_resolve: bool = True  # with these items, a model that changed nothing would be within
    is_beyond: bool = False  # the estimate is beyond the limit, though the interval may still span it
    slice: str | None = None

    @property
    def shows_loss(self) -> bool:
        """Whether the estimate is beyond the budget, and the interval excludes the value of an unchanged model."""
        unchanged = {"recovery": 100, "length_ratio": 1}.get(self.measure, 0)
        return self.is_beyond and (self.interval.high < unchanged or self.interval.low > unchanged)


def against(task: TaskScore, measure: str, interval: Interval, limit: float, good_side: int = -1) -> Criterion:
    """Judges an interval by a limit. `good_side` is 1 if values above the limit pass, and -1 if those below do."""
    items = len(task.items)
    available = task.available or known_size(task.task)
    margin, *ends = (good_side * (point - limit) for point in interval)
    if all(end >= 0 for end in ends):
        return Criterion(task.task, measure, interval, "within", items, None, available)
    if all(end < 0 for end in ends):
        return Criterion(task.task, measure, interval, "outside", items, None, available, is_beyond=True)
    # An interval narrows with the square root of the number of items.
    reach = margin - min(ends) if margin > 0 else max(ends) - margin
    needed = items * (reach / margin) ** 2 if margin else math.inf
    rounded = max(items + 1, int(float(f"{needed:.2g}"))) if needed < 1e7 else None
    return Criterion(task.task, measure, interval, "undecided", items, rounded, available, is_beyond=margin < 0)
