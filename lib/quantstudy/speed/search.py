"""The highest arrival rate at which a server meets an SLO."""

import math
import statistics
from collections.abc import Callable, Iterator

from quantstudy.analysis.speed import clearly_meets
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import Block, Probe, RateSearch, VariantKey

_RESOLUTION = 1.1  # the search ends when the rates that met and missed are this close
_LOWEST_SHARE = 1 / 16  # of the saturated rate; below it, requests hardly ever meet each other
_SETTLING_REQUESTS = 3  # a probe lasts as long as this many in a row, so that its load is mostly steady
_MISSES_EXPECTED = 3  # at the very limit; with fewer requests, not even a probe without a miss would be clear
_CONFIRMING_SHARES = (0.7, 0.5, 0.25)  # of the highest rate that met the SLO


def search_rate(
    key: VariantKey, workload: Workload, most_in_flight: int, time_block: Callable[[Workload], Block]
) -> Iterator[RateSearch]:
    """Bisects for the highest rate that meets the SLO. It yields after each probe, so that variants can take turns.

    It starts at the rate of a full server: a short probe above that could pass, and the queue would grow without end.
    """
    slo = workload.slo
    assert slo

    def load(concurrency: int, requests: int, rate: float | None = None) -> Block:
        return time_block(workload.model_copy(update={"concurrency": concurrency, "requests": requests, "rate": rate}))

    full = load(most_in_flight, 2 * most_in_flight)
    rate = 2 * most_in_flight / full.seconds
    settling_seconds = _SETTLING_REQUESTS * statistics.median(full.e2el_ms) / 1000
    search = RateSearch(scheme=key.scheme, mode=key.mode, workload=workload.name, saturated_rate=rate)
    fewest_requests = math.ceil(_MISSES_EXPECTED * 100 / (100 - slo.percentile))
    least_seconds = max(slo.search_seconds, settling_seconds)

    def probe(rate: float, least_requests: int) -> None:
        requests = max(least_requests, math.ceil(rate * least_seconds))
        within_slo = load(most_in_flight, requests, rate).count_within(slo)
        _record(search, Probe(rate=rate, requests=requests, within_slo=within_slo), slo)

    is_hopeless = not load(1, 3).count_within(slo)  # not even alone
    yield search
    while not is_hopeless and rate >= _LOWEST_SHARE * search.saturated_rate:
        probe(rate, fewest_requests)
        yield search
        if search.missed is None or search.missed <= _RESOLUTION * search.met:
            break
        rate = math.sqrt(search.met * search.missed) if search.met else rate / 2
    # Without a rate that clearly meets the SLO, the capacity would have no lower end, and the cost no upper one.
    for rate in [search.met * share for share in _CONFIRMING_SHARES if search.met]:
        if any(clearly_meets(made, slo) for made in search.probes):
            return
        probe(rate, 2 * fewest_requests)
        yield search


def _record(search: RateSearch, probe: Probe, slo: Slo) -> None:
    """Adds a probe. A rate counts as met only if no lower one missed."""
    search.probes.append(probe)
    missed = [made.rate for made in search.probes if 100 * made.within_slo < slo.percentile * made.requests]
    search.missed = min(missed, default=None)
    search.met = max((made.rate for made in search.probes if made.rate < min(missed, default=math.inf)), default=0)
