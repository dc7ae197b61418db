"""The KL of several schemes on the items that all of them have read. Charts and the goal `fit` rank by it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis.closeness import item_weights, weighted_kl
from quantstudy.analysis.intervals import Estimate, Interval, on_a_log_scale, ratio_of_totals
from quantstudy.analysis.observations import Observations
from quantstudy.runs.records import TaskScore


@dataclass(frozen=True)
class PairedKl:
    task: str
    tokens: NDArray  # of each item, weighted by the conversations that it stands for
    totals: dict[str, NDArray]  # by scheme, the KL in each item, weighted alike
    looks: int  # at how many sizes the task may be judged, all of which a mean's interval allows for

    def mean(self, scheme: str) -> Interval:
        return weighted_kl(self.totals[scheme], self.tokens, self.looks)

    def times_closer(self, scheme: str, other: str, among: int = 1) -> Interval | None:
        """The other scheme's KL over this one's. There is no such ratio if either has none."""
        if not (self.totals[scheme].sum() > 0 and self.totals[other].sum() > 0):
            return None
        return on_a_log_scale(Estimate.of_mean(ratio_of_totals(self.totals[other], self.totals[scheme])), among)


def paired_kl(run: Observations) -> PairedKl | None:
    """Takes the user's own requests if there are any, or else the built-in ones, or else the first task with a KL."""
    reference = run.scores.get(run.reference or "")
    tasks = sorted(reference.tasks if reference else [], key=lambda task: -(1 + task.own.is_users if task.own else 0))
    for task in tasks:
        scored = {name: scores.task(task.task) for name, scores in run.scores.items() if name != run.reference}
        divergences = {name: _by_item(score) for name, score in scored.items() if score and score.divergence}
        items = [item for item in task.items if all(item in divergence for divergence in divergences.values())]
        if not (divergences and items):
            continue
        count = task.items.index(items[-1]) + 1
        weights = item_weights(task.own, count) if task.own else np.ones(count)
        weights = weights[np.isin(task.items[:count], items)]
        totals = {name: weights * [each[item][0] for item in items] for name, each in divergences.items()}
        tokens = weights * [next(iter(divergences.values()))[item][1] for item in items]
        alike = {name: np.zeros(len(items)) for name in run.scores if run.plan.predicts_like_reference(name)}
        looks = max(score.looks for score in scored.values() if score)
        return PairedKl(task.task, tokens, totals | alike, looks)
    return None


def _by_item(score: TaskScore) -> dict[str, tuple[float, int]]:
    divergence = score.divergence
    assert divergence
    items = divergence.items or score.items  # formats 1 and 2 compared the first items, and stored no names
    return dict(zip(items, zip(divergence.kl, divergence.tokens, strict=True), strict=False))
