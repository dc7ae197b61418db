"""From probes at several rates to the highest that meets an SLO, and whether one was confirmed.

docs/method.md says what this assumes.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from quantstudy.analysis.intervals import Interval, ratio_of_totals
from quantstudy.config.workloads import Slo
from quantstudy.runs.records import Probe, RateSearch

BOUNDED = Slo.model_construct()  # it limits no time, so only an error or a growing queue misses it
ATTEMPTS = 3
MOST_GROWTH = 0.02

_RISK = 0.05 / ATTEMPTS
_BATCHES = 10
_RESAMPLES = 200
_FEWEST_RUNS = 1.7  # times the independent requests that could confirm at all


class Confirmation(NamedTuple):
    rate: float
    requests: int
    seconds: float
    attainment: Interval


def strains(probe: Probe, slo: Slo) -> NDArray:
    """Each request's time as a share of its limit, so that above 1 is a miss."""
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
    shares = ratio_of_totals([own.sum() for own in batches], list(map(len, batches)))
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
    return sorted((probe for probe in search.probes if probe.ttft_ms and not probe.is_void), key=lambda own: own.rate)


def highest_rate(search: RateSearch, slo: Slo, batches: NDArray | None = None) -> float:
    """Where the SLO's percentile of the times crosses its limit. No rate above that of a full server can last.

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
        return search.saturated_rate if search.saturated_rate < 1.15 * probes[-1].rate else 1.15 * probes[-1].rate
    if rising[0] > 0:
        return 0
    above = int((rising > 0).argmax())
    crossing = np.interp(0, rising[above - 1 : above + 1], rates[above - 1 : above + 1])
    return min(search.saturated_rate, math.exp(crossing))


def _excess(probe: Probe, slo: Slo, batches: NDArray | None) -> float:
    own = strains(probe, slo)
    if batches is not None:
        parts = np.array_split(own, _BATCHES)
        own = np.concatenate([parts[index] for index in batches]) if len(own) >= _BATCHES else own
    typical = np.percentile(np.minimum(own, 1e6), slo.percentile)
    excess = float(np.clip(math.log(max(typical, 1e-9)), -1, 1))
    return max(excess, 0.5) if probe.confirms and probe.growth > MOST_GROWTH else excess


def resampled_rates(search: RateSearch, slo: Slo) -> NDArray:
    """Every variant's probes have the same arrivals and take the same draws, so two of these are paired."""
    draws = np.random.default_rng(0).integers(_BATCHES, size=(_RESAMPLES, _BATCHES))
    return np.array([highest_rate(search, slo, batches) for batches in draws])


def around(value: float, resampled: NDArray) -> Interval:
    """A few probes place a crossing no better than to a twentieth, whatever their own spread."""
    low, high = np.percentile(np.nan_to_num(resampled, nan=value, posinf=10 * value), [2.5, 97.5])
    return Interval(value, min(float(low), value) / 1.05, max(float(high), value) * 1.05)
