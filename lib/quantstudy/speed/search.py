"""The highest arrival rate at which a server meets an SLO."""

import math
import statistics
from collections.abc import Callable, Iterator

from quantstudy.config.workloads import Workload
from quantstudy.runs.records import Block, Probe, RateSearch, VariantKey

_RESOLUTION = 1.1  # the search ends when the rates that met and missed are this close
_LOWEST_SHARE = 1 / 16  # of the saturated rate; below it, requests hardly ever meet each other
_SETTLING_REQUESTS = 3  # a probe lasts as long as this many in a row, so that its load is mostly steady
_MISSES_EXPECTED = 3  # at the very limit; with fewer requests, not even a probe without a miss would be clear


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
    is_hopeless = not load(1, 3).count_within(slo)  # not even alone
    yield search
    while not is_hopeless and rate >= _LOWEST_SHARE * search.saturated_rate:
        fewest_requests = math.ceil(_MISSES_EXPECTED * 100 / (100 - slo.percentile))
        requests = max(fewest_requests, math.ceil(rate * max(slo.search_seconds, settling_seconds)))
        block = load(most_in_flight, requests, rate)
        probe = Probe(rate=rate, requests=requests, within_slo=block.count_within(slo))
        search.probes.append(probe)
        if 100 * probe.within_slo >= slo.percentile * requests:
            search.met = rate
        else:
            search.missed = rate
        yield search
        if search.missed is None or search.missed <= _RESOLUTION * search.met:
            return
        rate = math.sqrt(search.met * search.missed) if search.met else rate / 2
