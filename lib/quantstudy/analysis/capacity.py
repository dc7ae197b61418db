"""This module finds the highest rate at which one server meets an SLO, and how many servers a target rate needs.

docs/method.md says what it assumes.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from quantstudy.analysis.intervals import Interval, ratio_of_totals
from quantstudy.analysis.ratios import slo_attainment, total_over_total
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import Block, Probe, RateSearch

BOUNDED = Slo.model_construct()  # it limits no time, so only an error or a growing queue misses it
ATTEMPTS = 3
MOST_GROWTH = 0.02

_RISK = 0.05 / ATTEMPTS
_BATCHES = 10
_RESAMPLES = 200
_FEWEST_RUNS = 1.7  # times the independent requests that could confirm at all
_GROWING_QUEUE = 1.5
_BEYOND_LAST_PROBE = 1.15  # how far the estimate reaches where every probe met the SLO


class Confirmation(NamedTuple):
    rate: float
    requests: int
    seconds: float
    attainment: Interval


def strains(probe: Probe, slo: Slo) -> NDArray:
    """Returns each request's time as a share of its limit, so that above 1 is a miss."""
    times = np.array([probe.ttft_ms, probe.tpot_ms])
    limits = np.array([[slo.ttft_ms or 1e12], [slo.tpot_ms or 1e12]])
    return (times / limits).max(axis=0)


def attainment(probe: Probe, slo: Slo, risk: float = _RISK) -> Interval:
    """Clopper and Pearson's interval, on as many independent requests as the probe is worth.

    Late requests come in runs. The spread between its tenths says how long those are. A probe with few misses shows
    little spread, so runs are taken to be as long as the requests in flight are many, as far as its length allows.
    """
    is_within = strains(probe, slo) <= 1
    share = float(is_within.mean())
    count = len(is_within)
    batches = np.array_split(is_within, min(_BATCHES, count))
    shares = ratio_of_totals([batch.sum() for batch in batches], list(map(len, batches)))
    variance = shares.var(ddof=1) / len(batches) if count > 1 else 0
    seen = variance * count / (share * (1 - share)) if 0 < share < 1 else 1
    needed = math.log(risk) / math.log(slo.percentile / 100)
    independent = count / max(1, seen, min(probe.in_flight, count / (_FEWEST_RUNS * needed)))
    met, missed = share * independent, (1 - share) * independent
    low = special.betaincinv(met, missed + 1, risk) if share else 0
    high = special.betaincinv(met + 1, missed, 1 - risk) if share < 1 else 1
    return Interval(share, float(low), float(high))


def holds(probe: Probe, slo: Slo) -> bool:
    return not probe.is_void and probe.growth <= MOST_GROWTH and 100 * attainment(probe, slo).low >= slo.percentile


def confirmation(search: RateSearch, slo: Slo) -> Confirmation | None:
    held = next((probe for probe in search.probes if probe.confirms and holds(probe, slo)), None)
    return Confirmation(held.rate, held.requests, held.seconds, attainment(held, slo)) if held else None


def usable(search: RateSearch) -> list[Probe]:
    probes = [probe for probe in search.probes if probe.ttft_ms and not probe.is_void]
    return sorted(probes, key=lambda probe: probe.rate)


def highest_rate(search: RateSearch, slo: Slo, batches: NDArray | None = None) -> float:
    """Estimates the rate at which the SLO's percentile crosses its limit, up to that of a full server.

    `batches` says which tenths of each probe to take.
    """
    from scipy.optimize import isotonic_regression

    probes = usable(search)
    if not probes:
        return 0
    excess = [_excess(probe, slo, batches) for probe in probes]
    rising = isotonic_regression(excess, weights=[probe.seconds for probe in probes]).x
    rates = np.log([probe.rate for probe in probes])
    if rising[-1] <= 0:
        return min(search.saturated_rate, _BEYOND_LAST_PROBE * probes[-1].rate)
    if rising[0] > 0:
        return 0
    above = int((rising > 0).argmax())
    crossing = np.interp(0, rising[above - 1 : above + 1], rates[above - 1 : above + 1])
    return min(search.saturated_rate, math.exp(crossing))


def _excess(probe: Probe, slo: Slo, batches: NDArray | None) -> float:
    strain = strains(probe, slo)
    if batches is not None:
        parts = np.array_split(strain, _BATCHES)
        strain = np.concatenate([parts[index] for index in batches]) if len(strain) >= _BATCHES else strain
    typical = np.percentile(np.minimum(strain, 1e6), slo.percentile)
    excess = float(np.clip(math.log(max(typical, 1e-9)), -1, 1))
    return max(excess, 0.5) if probe.confirms and probe.growth > MOST_GROWTH else excess


def around(value: float, resampled: NDArray) -> Interval:
    """Gives a rate its interval. A few probes place it no better than to a twentieth, whatever their spread."""
    low, high = np.percentile(np.nan_to_num(resampled, nan=value, posinf=10 * value), [2.5, 97.5])
    return Interval(value, min(float(low), value) / 1.05, max(float(high), value) * 1.05)


@dataclass(frozen=True)
class Capacity:
    """The rate that one server of a variant takes. Unless it is confirmed it ranks variants, but gives no bill."""

    workload: Workload
    rate: float
    confirmation: Confirmation | None = None
    search: RateSearch | None = None  # None if the rate is that of a timed workload
    slo: Slo = BOUNDED
    slowness: float = 1  # of the machine while this rate was measured
    longer: float = 1  # its answers, than the reference's, which the timed ones stand for

    def replicas(self, target_rate: float) -> int:
        return max(1, math.ceil(round(target_rate * self.longer / self.rate, 9)))

    @property
    def estimate(self) -> float:
        """The estimated highest rate at the machine's typical speed, by which variants are compared."""
        found = highest_rate(self.search, self.slo) if self.search else 0
        return (found or self.rate) * self.slowness / self.longer

    @functools.cached_property
    def resampled(self) -> NDArray | None:
        """The estimate over resampled probes. Every variant has the same arrivals and draws, so two are paired."""
        if not (self.search and usable(self.search)):
            return None
        draws = np.random.default_rng(0).integers(_BATCHES, size=(_RESAMPLES, _BATCHES))
        rates = np.array([highest_rate(self.search, self.slo, batches) for batches in draws])
        return rates * self.slowness / self.longer

    def gain_over(self, other: "Capacity") -> Interval | None:
        """Compares the two estimates. Two confirmed rates are both lower bounds, and their ratio is no estimate."""
        ours, theirs = self.resampled, other.resampled
        if ours is None or theirs is None:
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            return around(self.estimate / other.estimate, ours / theirs)


def searched_capacity(workload: Workload, search: RateSearch, slo: Slo, timed: Capacity | None) -> Capacity | None:
    """Returns what a search shows of the rate within an SLO, or None if no load meets it.

    Another SLO than the one that was searched for has no confirmation, and a stricter one never has a higher rate.
    """
    searched_for = workload.slo or BOUNDED
    confirmed = confirmation(search, searched_for)
    rate = confirmed.rate if confirmed else search.met
    if not (confirmed or usable(search)) and any(probe.is_void for probe in search.probes):
        return timed
    if slo.describe() == searched_for.describe():
        return Capacity(workload, rate, confirmed, search, slo) if rate else None
    met = [probe.rate for probe in usable(search) if 100 * (strains(probe, slo) <= 1).mean() >= slo.percentile]
    seen = max([timed.rate if timed else 0, *met])
    rate = max(rate, seen) if _is_looser(slo, searched_for) else min(rate, seen)
    return Capacity(workload, rate, None, search, slo) if rate else None


def _is_looser(slo: Slo, other: Slo) -> bool:
    limits = [(getattr(slo, name) or math.inf) >= (getattr(other, name) or math.inf) for name in ("ttft_ms", "tpot_ms")]
    return all(limits) and slo.percentile <= other.percentile


def timed_capacity(workload: Workload, blocks: list[Block], slo: Slo | None) -> Capacity | None:
    """Returns the rate that a variant took at a timed workload, or None if it missed the SLO there."""
    if not blocks or (slo and 100 * slo_attainment(blocks, slo).value < slo.percentile):
        return None
    served = total_over_total(blocks, lambda block: len(block.e2el_ms), lambda block: block.seconds).value
    offered = float(np.mean([block.rate or served for block in blocks]))
    has_kept_up = slo and not falls_behind(blocks)
    return Capacity(workload, offered if has_kept_up else min(offered, served), slo=slo or BOUNDED)


def falls_behind(blocks: list[Block]) -> bool:
    """Whether the last third of a block's requests typically wait far longer than the first."""
    thirds = [np.array_split(block.e2el_ms, 3) for block in blocks if len(block.e2el_ms) >= 3]
    growths = [np.mean(last) / np.mean(first) for first, _, last in thirds]
    return bool(growths) and np.median(growths) > _GROWING_QUEUE
