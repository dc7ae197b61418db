"""Scores and their paired differences. An item, such as a question or a document, is the unit that varies."""

import math

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis.intervals import Estimate, Interval, Z, paired_proportions, proportion, safe_exp
from quantstudy.runs.records import Metric


def is_right_or_wrong(metric: Metric) -> bool:
    return metric.aggregation == "mean" and set(metric.numerators) <= {0, 1}


def score(metric: Metric) -> Interval:
    if metric.aggregation == "other":
        margin = math.nan if metric.stderr is None else Z * metric.stderr
        return Interval(metric.value, metric.value - margin, metric.value + margin)
    if is_right_or_wrong(metric):
        return proportion(sum(metric.numerators), len(metric.numerators))
    interval = Estimate.of_mean(_per_item(metric)).interval()
    return interval.map(safe_exp) if metric.aggregation == "perplexity" else interval


def difference(metric: Metric, reference: Metric) -> tuple[Interval, str]:
    """The metric less the reference's, on the same items, and whether the interval could be paired."""
    if "other" in (metric.aggregation, reference.aggregation):
        change = metric.value - reference.value
        errors = [math.nan if each.stderr is None else each.stderr for each in (metric, reference)]
        return Interval(change, change - Z * math.hypot(*errors), change + Z * math.hypot(*errors)), "unpaired"
    if is_right_or_wrong(metric) and is_right_or_wrong(reference):
        return paired_proportions(*flips(metric, reference), len(metric.numerators)), "paired"
    interval = Estimate.of_mean(_per_item(metric) - _per_item(reference)).interval()
    if metric.aggregation == "perplexity":  # so far this is the logarithm of a ratio
        level = score(reference).value
        interval = interval.map(lambda log_ratio: level * (safe_exp(log_ratio) - 1))
    return interval, "paired"


def flips(metric: Metric, reference: Metric) -> tuple[int, int]:
    """How many answers became right, and how many wrong."""
    change = np.subtract(metric.numerators, reference.numerators)
    return int((change > 0).sum()), int((change < 0).sum())


def _per_item(metric: Metric) -> NDArray:
    """Values whose mean is the ratio of the totals, and whose spread is that ratio's (the delta method)."""
    numerators, denominators = np.array(metric.numerators), np.array(metric.denominators)
    ratio = numerators.sum() / denominators.sum()
    scale = {"mean": 1, "perplexity": -1, "bits": -1 / math.log(2)}[metric.aggregation]
    return scale * (ratio + (numerators - ratio * denominators) / denominators.mean())
