"""What a variant can be best at, and whether it meets the SLO. All of it is read from the workloads' scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval, safe_exp
from quantstudy.analysis.ratios import Comparison
from quantstudy.analysis.resources import replicas
from quantstudy.analysis.speed import slo_attainment
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import VariantKey

Gain = Callable[[VariantKey, VariantKey, int], Interval | None]  # of one over another, among so many comparisons

_SAME_SIZE = 1.02
_SAME_SPEED = 1 + 1e-9


class Capacity(NamedTuple):
    """The most requests a second with which a variant met an SLO."""

    rate: Interval
    workload: Workload | None = None  # at which it did, if the rate was not searched
    is_at_least: bool = True  # no higher rate was seen to fail


@dataclass(frozen=True)
class Contest:
    """One goal. `merits` has every variant that was measured for it, and more is better."""

    goal: Literal["latency", "throughput", "memory", "cost"]
    measure: str
    merits: dict[VariantKey, float]
    gain: Gain
    missing_slo: set[VariantKey]
    workload: Workload | None = None  # whose timings decide it
    tolerance: float = _SAME_SPEED  # merits that are nearer than this ratio are equal
    capacities: dict[VariantKey, Capacity] = field(default_factory=dict)
    replicas: dict[VariantKey, Interval] = field(default_factory=dict)
    never_saturated: set[VariantKey] = field(default_factory=set)  # whose replicas come from an "at least" rate


def lightest(results: Results) -> Workload | None:
    """The workload with the least load, which decides latency."""
    return min(results.workloads, key=lambda load: (bool(load.rate), load.rate or load.concurrency), default=None)


def contests(results: Results, slo: Slo | None) -> list[Contest]:
    """One for each goal that the run can decide. `slo` replaces the study's own."""
    light = lightest(results)
    targets = _targets(results, slo)
    capacities = [_capacities(results, workload, target) for workload, target in targets]
    missing = {key for found in capacities for key in _entrants(results) if key not in found}
    found = []
    if light:
        found.append(_latency(results, light, slo or light.slo, missing))
    heavy = results.heaviest
    if targets:
        found.append(_throughput_at(results, targets[0][1], capacities[0], missing))
    elif heavy and (heavy.concurrency > 1 or results.machine.gpus):
        found.append(_throughput(results, heavy))
    if _entrants(results):
        found.append(_memory(results, capacities[0] if targets else {}, missing))
    if results.study.target_rate and results.study.price_per_hour and (targets or heavy):
        found.append(_cost(results, _hardest(capacities) if targets else _throughputs(results), missing))
    return found


def _entrants(results: Results) -> list[VariantKey]:
    return [key for key in results.measured if not results.plan.scheme(key.scheme).is_control]


def _targets(results: Results, slo: Slo | None) -> list[tuple[Workload, Slo]]:
    """Each shape of request that has an SLO: its first workload, and that SLO."""
    stated = [workload for workload in results.workloads if workload.slo]
    targets: dict[object, tuple[Workload, Slo]] = {}
    for workload in stated or results.workloads:
        if target := slo or workload.slo:
            targets.setdefault((workload.shape, target), (workload, target))
    return list(targets.values())


def _meets(results: Results, key: VariantKey, workload: Workload, slo: Slo) -> bool:
    blocks = results.scale(workload).blocks_of(key)
    return bool(blocks) and 100 * slo_attainment(blocks, slo).value >= slo.percentile


def _capacities(results: Results, like: Workload, slo: Slo) -> dict[VariantKey, Capacity]:
    """For the variants that meet the SLO: from its search if there was one, or else from their busiest workload."""
    was_searched = like.slo is not None and like.slo.describe() == slo.describe()
    searches = [search for search in results.searches if was_searched and search.workload == like.name]
    capacities = _busiest_loads(results, like, slo)  # a run that was cut off may lack some searches
    for search in searches:
        capacities.pop(search.key, None)
        if search.met:
            capacities[search.key] = Capacity(results.highest_rate(search, like), is_at_least=search.missed is None)
    return capacities


def _busiest_loads(results: Results, like: Workload, slo: Slo) -> dict[VariantKey, Capacity]:
    capacities: dict[VariantKey, Capacity] = {}
    for workload in results.workloads:
        if workload.shape != like.shape:
            continue
        for row in results.pick(workload.name, "request_throughput").itertuples():
            key = VariantKey(row.scheme, row.mode)
            rate = Interval(*[workload.rate] * 3) if workload.rate else Interval(row.value, row.low, row.high)
            is_higher = key not in capacities or rate.value > capacities[key].rate.value
            if is_higher and _meets(results, key, workload, slo):
                capacities[key] = Capacity(rate, workload)
    return capacities


def _speeds(results: Results, comparison: Comparison) -> dict[VariantKey, float]:
    return {key: math.exp(-comparison.log_costs[key]) for key in _entrants(results) if key in comparison.log_costs}


def _gain_in(comparison: Comparison, devices: Callable[[VariantKey], int] = lambda key: 1) -> Gain:
    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        ratio = comparison.speedup(key, other)
        if not ratio:
            return None
        return ratio.logarithm.interval(among).map(lambda power: safe_exp(power) * devices(other) / devices(key))

    return gain


def _latency(results: Results, workload: Workload, slo: Slo | None, missing: set[VariantKey]) -> Contest:
    comparison = results.scale(workload).request
    speeds = _speeds(results, comparison)
    missing_here = {key for key in speeds if slo and not _meets(results, key, workload, slo)}
    return Contest("latency", workload.describe(), speeds, _gain_in(comparison), missing | missing_here, workload)


def _throughput(results: Results, workload: Workload) -> Contest:
    comparison = results.scale(workload).work
    speeds = {key: speed / results.devices(key) for key, speed in _speeds(results, comparison).items()}
    return Contest("throughput", workload.describe(), speeds, _gain_in(comparison, results.devices), set(), workload)


def _throughput_at(
    results: Results, slo: Slo, capacities: dict[VariantKey, Capacity], missing: set[VariantKey]
) -> Contest:
    rates = {
        key: Interval(*(rate / results.devices(key) for rate in capacity.rate)) for key, capacity in capacities.items()
    }

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        """Loads that were merely tried are no measure of capacity, so only the same one gives a ratio."""
        if key not in capacities or other not in capacities:
            return None
        workload = capacities[key].workload
        if workload != capacities[other].workload:
            return None
        if workload and not workload.rate:
            return _gain_in(results.scale(workload).work, results.devices)(key, other, among)
        ours = rates[key]
        theirs = rates[other]
        high = ours.high / theirs.low if theirs.low else math.inf
        return Interval(ours.value / theirs.value, ours.low / theirs.high, high)

    merits = {key: rates[key].value if key in rates else 0 for key in _entrants(results)}
    return Contest("throughput", f"requests/s with {slo.describe()}", merits, gain, missing, capacities=capacities)


def _hardest(capacities: list[dict[VariantKey, Capacity]]) -> dict[VariantKey, Capacity]:
    """Each variant's capacity at the shape of request that it finds hardest, so that it would do for any of them."""
    everywhere = [key for key in capacities[0] if all(key in found for found in capacities)]

    def order(capacity: Capacity) -> tuple[Interval, bool]:
        return capacity.rate, not capacity.is_at_least  # of equal rates, the one that is only a lower bound

    return {key: min((found[key] for found in capacities), key=order) for key in everywhere}


def _throughputs(results: Results) -> dict[VariantKey, Capacity]:
    """Without an SLO, a server is taken to be full at the heaviest load."""
    assert results.heaviest
    rows = results.pick(results.heaviest.name, "request_throughput").itertuples()
    rates = {VariantKey(row.scheme, row.mode): Interval(row.value, row.low, row.high) for row in rows}
    return {key: Capacity(rate, is_at_least=False) for key, rate in rates.items()}


def _cost(results: Results, capacities: dict[VariantKey, Capacity], missing: set[VariantKey]) -> Contest:
    target = results.study.target_rate or 0
    counts = {key: replicas(capacity.rate, target) for key, capacity in capacities.items() if key in _entrants(results)}

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        if key not in counts or other not in counts:
            return None
        ours = counts[key]
        theirs = counts[other]
        ratio = Interval(theirs.value / ours.value, theirs.low / ours.high, theirs.high / ours.low)
        return ratio.map(lambda value: value * results.devices(other) / results.devices(key))

    merits = dict.fromkeys(missing, 0.0) | {
        key: 1 / (count.value * results.devices(key)) for key, count in counts.items()
    }
    merits = {key: merits[key] for key in _entrants(results) if key in merits}
    never_saturated = {key for key in counts if capacities[key].is_at_least}
    measure = f"for {target:g} requests/s"
    return Contest("cost", measure, merits, gain, missing, replicas=counts, never_saturated=never_saturated)


def _memory(results: Results, capacities: dict[VariantKey, Capacity], missing: set[VariantKey]) -> Contest:
    sizes = {key: proof.weight_bytes for key in _entrants(results) if (proof := results.proof(key))}

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval:
        """Sizes are exact, but a difference of under 2% decides nothing."""
        ratio = sizes[other] / sizes[key]
        return Interval(ratio, ratio if ratio > _SAME_SIZE else min(ratio, 1), ratio)

    merits = {key: 1 / size for key, size in sizes.items()}
    return Contest("memory", "bytes of weights", merits, gain, missing, tolerance=_SAME_SIZE, capacities=capacities)
