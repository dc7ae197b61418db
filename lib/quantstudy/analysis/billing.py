"""What one server takes, for each variant, and so how many a deployment needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis import capacity
from quantstudy.analysis.capacity import BOUNDED, Confirmation
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.scale import Scale
from quantstudy.analysis.speed import slo_attainment, total_over_total
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import Probe, RateSearch, VariantKey


@dataclass(frozen=True)
class Capacity:
    """Without a confirmation, its rate gives only the fewest servers that could do."""

    workload: Workload
    rate: float
    confirmation: Confirmation | None = None
    search: RateSearch | None = None  # None if the rate is that of a timed workload
    slo: Slo = BOUNDED
    slowness: float = 1  # of the machine while it was searched
    longer: float = 1  # its answers, than the reference's, which the timed ones stand for

    def replicas(self, target_rate: float) -> int:
        return max(1, math.ceil(round(target_rate * self.longer / self.rate, 9)))

    @property
    def estimate(self) -> float:
        """Of the highest rate, at the machine's typical speed. A confirmed one lies below it."""
        found = capacity.highest_rate(self.search, self.slo) * self.slowness if self.search else 0
        return (found or self.rate) / self.longer

    @property
    def resampled(self) -> NDArray | None:
        if not (self.search and capacity.usable(self.search)):
            return None
        return capacity.resampled_rates(self.search, self.slo) * self.slowness / self.longer

    def gain_over(self, other: "Capacity") -> Interval | None:
        """From the two curves. Two confirmed rates are both lower bounds, and their ratio is no estimate."""
        ours, theirs = self.resampled, other.resampled
        if ours is None or theirs is None:
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            return capacity.around(self.estimate / other.estimate, ours / theirs)


def capacity_of(
    key: VariantKey,
    loads: list[Workload],
    searched: tuple[Workload, RateSearch] | None,
    slo: Slo | None,
    scale_of: Callable[[Workload], Scale],
) -> Capacity | None:
    """At one kind of request, which was timed as `loads`. None if it meets the SLO at no load.

    Another SLO than the one that was searched for has no confirmation, and a stricter one never has a higher rate.
    """
    timed = _busiest_load(key, loads, slo, scale_of)
    if not searched:
        return timed
    workload, search = searched
    own = workload.slo or BOUNDED
    confirmed = capacity.confirmation(search, own)
    rate = confirmed.rate if confirmed else search.met
    if not (confirmed or capacity.usable(search)) and any(probe.is_void for probe in search.probes):
        return timed
    slo = slo or BOUNDED
    if slo.describe() == own.describe():
        return Capacity(workload, rate, confirmed, search, slo) if rate else None
    tried = [probe.rate for probe in capacity.usable(search) if 100 * _share(probe, slo) >= slo.percentile]
    seen = max([timed.rate if timed else 0, *tried])
    rate = max(rate, seen) if _is_looser(slo, own) else min(rate, seen)
    return Capacity(workload, rate, None, search, slo) if rate else None


def _share(probe: Probe, slo: Slo) -> float:
    return float((capacity.strains(probe, slo) <= 1).mean())


def _is_looser(slo: Slo, other: Slo) -> bool:
    limits = [(getattr(slo, name) or math.inf) >= (getattr(other, name) or math.inf) for name in ("ttft_ms", "tpot_ms")]
    return all(limits) and slo.percentile <= other.percentile


def _busiest_load(
    key: VariantKey, loads: list[Workload], slo: Slo | None, scale_of: Callable[[Workload], Scale]
) -> Capacity | None:
    found = []
    for load in loads:
        blocks = scale_of(load).blocks_of(key)
        if blocks and (not slo or 100 * slo_attainment(blocks, slo).value >= slo.percentile):
            served = total_over_total(blocks, lambda block: len(block.e2el_ms), lambda block: block.seconds).value
            offered = float(np.mean([block.rate or served for block in blocks]))
            found.append(Capacity(load, offered if slo else min(offered, served), slo=slo or BOUNDED))
    return max(found, key=lambda own: (own.rate, own.workload.weight), default=None)
