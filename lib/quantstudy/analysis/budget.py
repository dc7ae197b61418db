"""Whether a scheme keeps enough accuracy: within the budget, outside it, or undecided by these items."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from quantstudy.analysis.accuracy import leading_metric, mean_kl, recovery
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.tasks import Budget

Status = Literal["within", "outside", "undecided"]


class Criterion(NamedTuple):
    """One limit of the budget, held against one task."""

    task: str
    measure: Literal["recovery", "kl"]
    interval: Interval
    status: Status
    items: int
    items_needed: int | None  # to decide it, if the estimate stayed where it is


class Judgement(NamedTuple):
    """A scheme's status, and the criteria that give it."""

    status: Status
    criteria: list[Criterion]

    @property
    def items_needed(self) -> int | None:
        """How many items of each task would decide every undecided criterion."""
        needs = [criterion.items_needed for criterion in self.criteria if criterion.status == "undecided"]
        return max(filter(None, needs)) if self.status == "undecided" and needs and all(needs) else None

    @property
    def deciding(self) -> Criterion | None:
        """The criterion that gives the status and, of several, the one that needs the most items or looks worst."""
        own = [criterion for criterion in self.criteria if criterion.status == self.status]
        if needed := self.items_needed:
            own = [criterion for criterion in own if criterion.items_needed == needed]
        return min(
            own,
            key=lambda criterion: (
                criterion.measure != "recovery",
                criterion.interval.value if criterion.measure == "recovery" else -criterion.interval.value,
            ),
            default=None,
        )


def judge_schemes(results: Results, budget: Budget | None) -> dict[str, Judgement]:
    """Judges every measured scheme but the reference. One is within only if every task shows so."""
    if not budget or not results.study.tasks:
        return {}
    judgements = {}
    for scheme in (name for name in results.candidates if name != results.reference):
        criteria = list(_criteria(results, scheme, budget))
        scores = results.scores.get(scheme)
        statuses = {criterion.status for criterion in criteria}
        measures = {criterion.measure for criterion in criteria}
        is_whole = (
            scores is not None
            and all(results.pair(task) for task in scores.tasks)
            and len(scores.seconds) == len(results.study.tasks)
            and all(name in measures for name in ("recovery", "kl") if getattr(budget, name))
        )
        status: Status
        if results.predicts_like_reference(scheme):
            status = "within"
        elif "outside" in statuses:
            status = "outside"
        elif is_whole and statuses == {"within"}:
            status = "within"
        else:
            status = "undecided"
        judgements[scheme] = Judgement(status, criteria)
    return judgements


def _criteria(results: Results, scheme: str, budget: Budget) -> Iterator[Criterion]:
    scores = results.scores.get(scheme)
    for scored in scores.tasks if scores else []:
        if not scored.metrics or scored.is_member:
            continue
        pair = results.pair(scored)
        if not pair:
            continue
        task, theirs = pair
        if budget.recovery:
            metric = leading_metric(task)
            other = next((other for other in theirs.metrics if other.name == metric.name), None)
            interval = (other and recovery(metric, other)) or Interval(math.nan, math.nan, math.nan)
            if not math.isfinite(metric.value) and other and math.isfinite(other.value):
                interval = Interval(0, 0, 0)  # the model gives NaN or infinity
            yield Criterion(task.task, "recovery", interval, *_against(interval, budget.recovery, 1, len(task.items)))
        if budget.kl and task.divergence:
            interval = mean_kl(task.divergence)
            yield Criterion(task.task, "kl", interval, *_against(interval, budget.kl, -1, len(task.items)))


def _against(interval: Interval, limit: float, good_side: int, items: int) -> tuple[Status, int, int | None]:
    value, *ends = (good_side * (point - limit) for point in interval)
    if all(end >= 0 for end in ends):
        return "within", items, None
    if all(end < 0 for end in ends):
        return "outside", items, None
    # An interval narrows with the root of the items.
    reach = value - min(ends) if value > 0 else max(ends) - value
    needed = items * (reach / value) ** 2 if value else math.inf
    return "undecided", items, int(float(f"{needed:.2g}")) if needed < 1e7 else None
