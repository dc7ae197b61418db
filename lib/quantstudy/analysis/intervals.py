"""This module computes 95% intervals. docs/method.md gives the reasons for each choice."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

_UPPER = 0.975
Z = float(special.ndtri(_UPPER))
_RESAMPLES = 200
_CELLS_AT_ONCE = 10**6
_TRIMMED = 0.2  # at each end
FEWEST_TO_TRIM = 10


class Interval(NamedTuple):
    """An estimate and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def exactly(cls, value: float) -> "Interval":
        return cls(value, value, value)

    def map(self, rising: Callable[[float], float]) -> "Interval":
        return Interval(*map(rising, self))

    def map_falling(self, falling: Callable[[float], float]) -> "Interval":
        return Interval(falling(self.value), falling(self.high), falling(self.low))


@dataclass(frozen=True)
class Estimate:
    """A quantity whose error follows Student's t."""

    value: float
    variance: float
    degrees: float

    @classmethod
    def of_mean(cls, samples: ArrayLike) -> "Estimate":
        samples = np.asarray(samples, dtype=float)
        count = len(samples)
        variance = float(samples.var(ddof=1) / count) if count > 1 else math.nan
        return cls(float(samples.mean()), variance, count - 1)

    @classmethod
    def of_middle(cls, samples: ArrayLike) -> "Estimate":
        """The mean of the middle 60%, with Yuen's variance, so that a burst of other work cannot pull it far."""
        samples = np.sort(np.asarray(samples, dtype=float))
        count = len(samples)
        if count < FEWEST_TO_TRIM:
            return cls.of_mean(samples)
        cut = int(_TRIMMED * count)
        middle = samples[cut : count - cut]
        kept = len(middle)
        winsorized = np.clip(samples, middle[0], middle[-1])
        squares = winsorized.var(ddof=1) * (count - 1)
        return cls(float(middle.mean()), float(squares / (kept * (kept - 1))), kept - 1)

    def __add__(self, other: "Estimate") -> "Estimate":
        """The sum of independent estimates, with the Welch–Satterthwaite degrees of freedom."""
        variance = self.variance + other.variance
        spread = sum(part.variance**2 / part.degrees for part in (self, other) if part.variance and part.degrees)
        return Estimate(self.value + other.value, variance, variance**2 / spread if spread else self.degrees)

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, self.variance, self.degrees)

    def interval(self, among: int = 1) -> Interval:
        """The 95% interval. With `among`, it holds together with that many others like it (Bonferroni)."""
        upper = 1 - (1 - _UPPER) / among
        margin = float(special.stdtrit(self.degrees, upper)) * math.sqrt(self.variance) if self.degrees else math.nan
        return Interval(self.value, self.value - margin, self.value + margin)


def on_a_log_scale(estimate: Estimate, among: int = 1) -> Interval:
    """Returns an interval on a log scale, which suits a positive mean of which a few samples carry much."""
    if not estimate.value > 0:
        return Interval.exactly(estimate.value)
    factors = Estimate(0, estimate.variance / estimate.value**2, estimate.degrees).interval(among).map(safe_exp)
    return factors.map(lambda factor: factor * estimate.value)


def percentiles_over_blocks(blocks: Sequence[NDArray], percentiles: Sequence[float]) -> list[Interval]:
    """Returns these percentiles of all the blocks' samples, interpolated as NumPy does, and then their mean.

    A percentile in a tail has no interval if the true one may well lie beyond every sample.
    """
    samples = np.concatenate(blocks)
    order = samples.argsort()
    ordered = samples[order]
    block_of = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))[order]

    def statistic(copies: NDArray) -> NDArray:
        ends = copies[:, block_of].cumsum(axis=1)
        ranks = (ends[:, -1:] - 1) * np.divide(percentiles, 100)
        # With each row lifted above the last, one search serves for all.
        lifts = np.arange(len(ends))[:, None] * (ends.max() + 1)
        lifted = (ends + lifts).ravel()
        below, above = (
            ordered[lifted.searchsorted(rank + lifts, side="right") % len(ordered)]
            for rank in (np.floor(ranks).astype(int), np.ceil(ranks).astype(int))
        )
        means = copies @ [block.sum() for block in blocks] / ends[:, -1]
        return np.column_stack([below + (above - below) * (ranks % 1), means])

    intervals = _over_blocks(len(blocks), statistic, parts=math.ceil(len(samples) * _RESAMPLES / _CELLS_AT_ONCE))
    for place, percentile in enumerate(percentiles):
        all_on_one_side = (max(percentile, 100 - percentile) / 100) ** len(samples)
        if percentile != 50 and all_on_one_side > 1 - _UPPER:
            intervals[place] = Interval(intervals[place].value, math.nan, math.nan)
    return intervals


def ratio_over_blocks(totals: NDArray) -> Interval:
    """The sum of the first column over that of the second. Each block is a row."""
    return _over_blocks(len(totals), lambda copies: copies @ totals[:, :1] / (copies @ totals[:, 1:]))[0]


def _over_blocks(count: int, statistic: Callable[[NDArray], NDArray], parts: int = 1) -> list[Interval]:
    """Intervals for positive statistics, each row of which is given how often it takes each block.

    Whole blocks are resampled, as their samples go together. With a handful of them the bootstrap's own percentiles
    are too narrow, so it gives only the standard error, of the logarithm, and Student's t gives the width.
    """
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    copies = np.zeros((_RESAMPLES, count), dtype=int)
    np.add.at(copies, (np.arange(_RESAMPLES)[:, None], draws), 1)
    (values,) = statistic(np.ones((1, count), dtype=int))
    resampled = np.concatenate([statistic(part) for part in np.array_split(copies, min(parts, _RESAMPLES))])
    correction = count / (count - 1) if count > 1 else math.nan
    variances = np.log(np.maximum(resampled, 1e-9)).var(axis=0) * correction
    factors = [Estimate(0, variance, count - 1).interval().map(safe_exp) for variance in variances]
    return [Interval(*(float(value) * part for part in factor)) for value, factor in zip(values, factors, strict=True)]


def normal_quantile(among: int) -> float:
    """The standard errors on each side of an interval that holds together with that many like it (Bonferroni)."""
    return float(special.ndtri(1 - (1 - _UPPER) / among))


def proportion(successes: float, count: float) -> Interval:
    """Wilson's interval, which stays honest at none and at all."""
    share = successes / count
    centre = (successes + Z**2 / 2) / (count + Z**2)
    margin = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return Interval(share, max(0.0, min(centre - margin, share)), min(1.0, max(centre + margin, share)))


def ratio_of_totals(numerators: ArrayLike, denominators: ArrayLike) -> NDArray:
    """A value for each cluster, with the ratio of the totals as its mean and that ratio's spread (delta method)."""
    above = np.asarray(numerators, dtype=float)
    below = np.asarray(denominators, dtype=float)
    ratio = above.sum() / below.sum()
    return ratio + (above - ratio * below) / below.mean()


def clustered_share(successes: Sequence[int], counts: Sequence[int]) -> Interval:
    """Wilson's interval, on as many independent trials as the spread between clusters is worth."""
    estimate = Estimate.of_mean(ratio_of_totals(successes, counts))
    total = sum(counts)
    share = sum(successes) / total
    margin = estimate.interval().high - estimate.value
    effective_size = min(total, share * (1 - share) * (Z / margin) ** 2) if margin > 1e-12 else total
    return proportion(share * effective_size, effective_size)._replace(value=share)


def paired_proportions(gained: int, lost: int, count: int, among: int = 1) -> Interval:
    """Bonett and Price's interval for a change in a share, which is not of zero width when no item changed."""
    up = (gained + 1) / (count + 2)
    down = (lost + 1) / (count + 2)
    margin = normal_quantile(among) * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    change = (gained - lost) / count
    return Interval(change, max(-1.0, min(up - down - margin, change)), min(1.0, max(up - down + margin, change)))


def safe_exp(power: float) -> float:
    return math.inf if power > 700 else math.exp(power)
