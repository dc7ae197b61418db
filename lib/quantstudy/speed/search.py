"""Finding the highest rate at which a server meets an SLO, and then confirming one a little below it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from quantstudy.analysis.capacity import ATTEMPTS, BOUNDED, highest_rate, holds, strains
from quantstudy.config.workloads import MAX_REQUESTS, Workload
from quantstudy.data.traces import BusyPeriod
from quantstudy.runs.records import Block, Probe, RateSearch, VariantKey

_STILL_RISING = 1.15  # for twice the load
_PROBES = 3
_LOWEST_SHARE = 1 / 32  # of the saturated rate; below it, requests hardly ever meet each other
_MARGIN = 0.9
_LOWERED = 0.85  # after an attempt that failed
_WARM = 1.5  # times a request's time, for which arrivals do not count
_MOST_LATE_MS = 50


class RateFinder:
    """The search for one variant's highest rate at one workload. `serve` times a block, given its round."""

    def __init__(
        self,
        key: VariantKey,
        workload: Workload,
        serve: Callable[[Workload, int], Block],
        most_seconds: float,
        busy: BusyPeriod | None,
    ) -> None:
        self._workload = workload.model_copy(update={"is_probe": True, "is_capped": False})
        self._slo = workload.slo or BOUNDED
        self._serve = serve
        self._most_seconds = most_seconds
        self._burstiness = max(1, float(np.std(busy.gaps))) if busy else 1  # 1 for a Poisson process
        self._margin = _MARGIN / self._burstiness**0.08  # a short probe seldom meets the worst bursts
        self._latency = 0.0  # of a request, in seconds, near the highest rate
        self.record = RateSearch(scheme=key.scheme, mode=key.mode, workload=workload.name, saturated_rate=0)

    def steps(self, most_in_flight: int) -> Iterator[None]:
        """Searches, and yields after each block so that variants can take turns."""
        yield from self._saturate(most_in_flight)
        if self._workload.slo:
            yield from self._find()
        estimate = highest_rate(self.record, self._slo) if self._workload.slo else self.record.saturated_rate
        rate = self._margin * estimate
        for _ in range(ATTEMPTS if estimate else 0):
            seconds = self._confirming_seconds(rate)
            probe = self._offer(rate, seconds, confirms=True)
            yield
            if probe.is_void or holds(probe, self._slo) or not self._could_hold(probe, math.ceil(rate * seconds)):
                break
            rate = min(_LOWERED * rate, self._margin * highest_rate(self.record, self._slo) or math.inf)
        self.record.met = highest_rate(self.record, self._slo)

    def _saturate(self, most_in_flight: int) -> Iterator[None]:
        """Doubles the load until throughput stops rising, or the SLO is far behind."""
        users = min(most_in_flight, 8 if self._workload.rate else max(8, self._workload.concurrency))
        while True:
            load = {"concurrency": users, "requests": max(3 * users, 48), "rate": None}
            block = self._serve(self._workload.model_copy(update=load), 0)
            yield
            steady = block.e2el_ms[users:-users] or block.e2el_ms  # which began and mostly ran at the full load
            rate = 1000 * users / float(np.mean(steady))
            has_risen = rate >= _STILL_RISING * self.record.saturated_rate
            self.record.saturated_rate = max(rate, self.record.saturated_rate)
            if has_risen:
                self._latency = float(np.mean(steady)) / 1000
            is_too_slow = np.median(block.tpot_ms) > (self._slo.tpot_ms or math.inf)
            if is_too_slow or not has_risen or users >= most_in_flight:
                return
            users = min(most_in_flight, 2 * users)

    def _find(self) -> Iterator[None]:
        saturated = self.record.saturated_rate
        rate = 0.75 * saturated
        while rate >= _LOWEST_SHARE * saturated:
            probe = self._offer(rate, self._probe_seconds(rate))
            yield
            estimate = highest_rate(self.record, self._slo)
            if probe.is_void or (estimate and len(self.record.probes) >= _PROBES):
                return
            if not estimate and not probe.within_slo and probe.in_flight < 1:  # not even alone
                return
            is_far = 100 * probe.within_slo < 0.6 * self._slo.percentile * probe.requests
            rate = min(estimate, 0.97 * saturated) or rate * (0.5 if is_far else 0.75)

    def _probe_seconds(self, rate: float) -> float:
        """A probe lasts until its load is steady, and until a server at the SLO's very limit would miss three times."""
        three_misses = 3 * self._burstiness**2 * 100 / (100 - self._slo.percentile) / rate
        return min(self._most_seconds, max(self._slo.search_seconds, 3 * self._latency, three_misses))

    def _confirming_seconds(self, rate: float) -> float:
        fifty_misses = 50 * 100 / (100 - self._slo.percentile) / rate
        return min(self._most_seconds, max(7 * self._slo.search_seconds, 20 * self._latency, fifty_misses))

    def _could_hold(self, probe: Probe, requests: int) -> bool:
        """Whether so many requests would have been enough, had none of them missed."""
        perfect = dict.fromkeys(["ttft_ms", "tpot_ms"], min(requests, MAX_REQUESTS) * (0.0,))
        return holds(probe.model_copy(update=perfect | {"growth": 0}), self._slo)

    def _offer(self, rate: float, seconds: float, confirms: bool = False) -> Probe:
        warming = math.ceil(_WARM * self._latency * rate)
        count = max(2, min(math.ceil(rate * seconds), MAX_REQUESTS - warming))
        earlier = sum(probe.confirms == confirms for probe in self.record.probes)
        most_misses = math.floor(count * (1 - self._slo.percentile / 100))  # with more, the attempt is lost
        patience = (warming, most_misses) if confirms else None
        load = self._workload.model_copy(update={"rate": rate, "requests": warming + count, "patience": patience})
        block = self._serve(load, 1 + earlier + 100 * confirms)
        ttft, tpot, e2el = (_in_order(block, ms)[warming:] for ms in (block.ttft_ms, block.tpot_ms, block.e2el_ms))
        count = len(e2el)
        served = np.isfinite(e2el)
        latency = float(e2el[served].mean()) / 1000 if served.any() else self._latency
        growth = np.polyfit(np.flatnonzero(served) / rate, e2el[served] / 1000, 1)[0] if served.sum() > 1 else 0
        probe = Probe(
            rate=rate,
            requests=count,
            within_slo=0,
            seconds=count / rate,
            ttft_ms=ttft.round(2).tolist(),
            tpot_ms=tpot.round(3).tolist(),
            in_flight=rate * latency,
            growth=growth,
            is_void=block.late_ms > _MOST_LATE_MS,
            confirms=confirms,
        )
        probe.within_slo = int((strains(probe, self._slo) <= 1).sum())
        if 2 * probe.within_slo > count:
            self._latency = latency
        self.record.probes.append(probe)
        return probe


def _in_order(block: Block, times: list[float]) -> np.ndarray:
    """A block's times in the order sent, with an infinite one for each request that was not served."""
    return np.insert(np.array(times), np.array(block.unserved, dtype=int) - np.arange(len(block.unserved)), math.inf)
