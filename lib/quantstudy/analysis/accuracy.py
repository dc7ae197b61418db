"""This module gives scores and their paired differences. The unit that varies is an item, such as a question."""

import math
import re
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis.intervals import (
    Estimate,
    Interval,
    Z,
    normal_quantile,
    on_a_log_scale,
    paired_proportions,
    proportion,
    ratio_of_totals,
    safe_exp,
)
from quantstudy.runs.records import Divergence, Metric, Scores, TaskScore

WIDEST_SHOWN = 25  # points of percent. Nobody can act on a score or a recovery whose interval is wider
_LENIENT = re.compile("flexible|math_verify")  # as lm-eval's tasks name such filters and metrics


class Pair(NamedTuple):
    """A pair holds a scheme's score and the reference's, on the same items of one task."""

    ours: TaskScore
    reference: TaskScore


def on_common_items(task: TaskScore, reference: TaskScore) -> Pair | None:
    """Cuts two scores to their common items: those with the same number and, where it is known, content."""
    common = set(task.items) & set(reference.items)
    if task.digests and reference.digests:
        ours, theirs = (set(zip(each.items, each.digests, strict=True)) for each in (task, reference))
        common = {item for item, _ in ours & theirs}
    return Pair(_restricted(task, common), _restricted(reference, common)) if common else None


def pair_with(task: TaskScore, reference: Scores | None) -> Pair | None:
    """A scheme's score and the reference's, on the items that both have answered."""
    theirs = reference.task(task.task) if reference else None
    return on_common_items(task, theirs) if theirs else None


def _restricted(task: TaskScore, items: set[str]) -> TaskScore:
    """Cuts a score to some of its items. A metric of the whole corpus cannot be cut, and stays as it is."""
    if len(items) == len(task.items):
        return task
    is_kept = [item in items for item in task.items]
    metrics = [metric.model_copy() for metric in task.metrics]
    for metric in metrics:
        if metric.aggregation != "other":
            metric.numerators = list(compress(metric.numerators, is_kept))
            metric.denominators = list(compress(metric.denominators, is_kept))
            metric.value = score(metric).value
    per_item = {name: list(compress(getattr(task, name), is_kept)) for name in ("items", "digests", "thinking_tokens")}
    return task.model_copy(update=per_item | {"metrics": metrics})


def is_right_or_wrong(metric: Metric) -> bool:
    return metric.aggregation == "mean" and set(metric.numerators) <= {0, 1}


def score(metric: Metric) -> Interval:
    if metric.aggregation == "other":
        margin = Z * _standard_error(metric)
        return Interval(metric.value, metric.value - margin, metric.value + margin)
    if is_right_or_wrong(metric):
        return proportion(sum(metric.numerators), len(metric.numerators))
    interval = Estimate.of_mean(_per_item(metric)).interval()
    return interval.map(safe_exp) if metric.aggregation == "perplexity" else interval


def difference(metric: Metric, reference: Metric, looks: int = 1) -> tuple[Interval, str]:
    """The metric less the reference's, on the same items, and whether the interval could be paired.

    The interval holds at all of the `looks` at once, so it is right at whichever one the scoring stopped.
    """
    if metric is reference:  # a scheme that shares the reference's scores
        return Interval(0, 0, 0), "paired"
    if "other" in (metric.aggregation, reference.aggregation):
        change = metric.value - reference.value
        margin = normal_quantile(looks) * math.hypot(_standard_error(metric), _standard_error(reference))
        return Interval(change, change - margin, change + margin), "unpaired"
    if is_right_or_wrong(metric) and is_right_or_wrong(reference):
        return paired_proportions(*flips(metric, reference), len(metric.numerators), looks), "paired"
    interval = Estimate.of_mean(_per_item(metric) - _per_item(reference)).interval(looks)
    if metric.aggregation == "perplexity":  # so far this is the logarithm of a ratio
        level = score(reference).value
        interval = interval.map(lambda log_ratio: level * (safe_exp(log_ratio) - 1))
    return interval, "paired"


def flips(metric: Metric, reference: Metric) -> tuple[int, int]:
    """Counts the answers that became right, and those that became wrong."""
    change = np.subtract(metric.numerators, reference.numerators)
    return int((change > 0).sum()), int((change < 0).sum())


def recovery(metric: Metric, reference: Metric, looks: int = 1) -> Interval | None:
    """The score in percent of the reference's, turned over where lower is better. None where that means nothing."""
    level = score(reference).value
    if metric.higher_is_better is None or not level > 0:
        return None
    delta, _ = difference(metric, reference, looks)
    # NumPy's maximum, since an end that is missing has to stay so.
    ratio = delta.map(lambda change: float(np.maximum(0, 1 + change / level)))
    if metric.higher_is_better:
        return ratio.map(lambda share: 100 * share)
    return ratio.map_falling(lambda share: 100 / share if share else math.inf)


def mean_kl(divergence: Divergence, looks: int = 1) -> Interval:
    """The mean KL divergence, with an interval by document on a log scale: a few tokens carry much of the sum."""
    return on_a_log_scale(Estimate.of_mean(ratio_of_totals(divergence.kl, divergence.tokens)), looks)


def leading_metric(task: TaskScore) -> Metric:
    """The metric that stands for the task: the one named, or else an accuracy, and best one that forgives format."""

    def standing(metric: Metric) -> tuple[bool, bool, bool]:
        return metric.name == task.headline, is_right_or_wrong(metric), bool(_LENIENT.search(metric.name))

    return max(task.metrics, key=standing)


def _standard_error(metric: Metric) -> float:
    return math.nan if metric.stderr is None else metric.stderr


def _per_item(metric: Metric) -> NDArray:
    scale = {"mean": 1, "perplexity": -1, "bits": -1 / math.log(2)}[metric.aggregation]
    return scale * ratio_of_totals(metric.numerators, metric.denominators)
