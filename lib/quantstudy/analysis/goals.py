"""What a variant can be best at, and whether it meets the SLO. All of it is read from the workloads' scales."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from quantstudy.analysis.billing import Capacity
from quantstudy.analysis.capacity import BOUNDED
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval, safe_exp
from quantstudy.analysis.ratios import Comparison
from quantstudy.analysis.speed import slo_attainment
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import VariantKey

Gain = Callable[[VariantKey, VariantKey, int], Interval | None]  # of one over another, among so many comparisons

_UNCONFIRMED = 0.8  # about what confirming would leave of a rate, so that the lack of it is no advantage
_SAME_SIZE = 1.02
_SAME_SPEED = 1 + 1e-9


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
    replicas: dict[VariantKey, int] = field(default_factory=dict)
    peaks: dict[VariantKey, float] = field(default_factory=dict)  # bytes, which tell equal weights apart


def lightest(results: Results) -> Workload | None:
    """The workload with the least load, which decides latency."""
    return min(results.workloads, key=lambda load: (load.rate or 0, load.weight), default=None)


def contests(results: Results, slo: Slo | None) -> list[Contest]:
    """One for each goal that the run can decide. `slo` replaces the study's own."""
    light = lightest(results)
    kinds = results.capacities(slo)
    missing = {key for found in kinds for key in _entrants(results) if key not in found}
    hardest = {
        key: min((found[key] for found in kinds), key=lambda own: (own.rate, own.workload.weight))
        for key in _entrants(results)
        if kinds and key not in missing
    }
    given = [slo] if slo else [load.slo for load in results.workloads]
    slos = sorted({own.describe() for own in given if own and own != BOUNDED})
    found = []
    if light:
        found.append(_latency(results, light, slo or light.slo, missing))
    heavy = results.heaviest
    if slos and kinds:
        found.append(_throughput_at(results, f"requests/s with {'; '.join(slos)}", hardest, missing))
    elif heavy and (heavy.concurrency > 1 or results.machine.gpus):
        found.append(_throughput(results, heavy))
    if _entrants(results):
        found.append(_memory(results, hardest if slos else {}, missing))
    if results.plan.target_rate and kinds:
        found.append(_cost(results, hardest, missing))
    return found


def _entrants(results: Results) -> list[VariantKey]:
    return [key for key in results.measured if not results.plan.scheme(key.scheme).is_control]


def _meets(results: Results, key: VariantKey, workload: Workload, slo: Slo) -> bool:
    blocks = results.scale(workload).blocks_of(key)
    return bool(blocks) and 100 * slo_attainment(blocks, slo).value >= slo.percentile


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


def _contenders(results: Results, capacities: dict[VariantKey, Capacity]) -> dict[VariantKey, Capacity]:
    """Without those that were not searched, as they had lost already."""
    skipped = {search.key for search in results.searches if search.is_skipped}
    return {key: own for key, own in capacities.items() if own.search or key not in skipped}


def _gain_at(results: Results, capacities: dict[VariantKey, Capacity]) -> Gain:
    """In the rate of one device. Loads that were merely timed give a ratio only if they are the same."""

    @functools.cache
    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        if key not in capacities or other not in capacities:
            return None
        ours, theirs = capacities[key], capacities[other]
        if ratio := ours.gain_over(theirs):
            return ratio.map(lambda value: value * results.devices(other) / results.devices(key))
        if ours.workload != theirs.workload or ours.workload.rate:
            return None
        timed = _gain_in(results.scale(ours.workload).work, results.devices)(key, other, among)
        return timed and timed.map(lambda value: value * theirs.longer / ours.longer)

    return gain


def _throughput_at(
    results: Results, measure: str, capacities: dict[VariantKey, Capacity], missing: set[VariantKey]
) -> Contest:
    rates = {key: own.estimate / results.devices(key) for key, own in _contenders(results, capacities).items()}
    merits = {key: rates.get(key, 0) for key in _entrants(results) if key in rates or key in missing}
    return Contest("throughput", measure, merits, _gain_at(results, capacities), missing, capacities=capacities)


def _cost(results: Results, capacities: dict[VariantKey, Capacity], missing: set[VariantKey]) -> Contest:
    target = results.plan.target_rate or 0
    contenders = _contenders(results, capacities)
    has_confirmed = any(own.confirmation for own in contenders.values())
    merits = {key: 0.0 for key in _entrants(results) if key in missing}
    for key, own in contenders.items():
        needed = own.replicas(target / _UNCONFIRMED if has_confirmed and not own.confirmation else target)
        merits[key] = 1 / (needed * results.devices(key))
    counts = {key: own.replicas(target) for key, own in capacities.items()}
    gain = _gain_at(results, capacities)
    return Contest("cost", f"for {target:g} requests/s", merits, gain, missing, capacities=capacities, replicas=counts)


def _memory(results: Results, capacities: dict[VariantKey, Capacity], missing: set[VariantKey]) -> Contest:
    sizes = {key: proof.weight_bytes for key in _entrants(results) if (proof := results.proof(key))}

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval:
        """Sizes are exact, but a difference of under 2% decides nothing."""
        ratio = sizes[other] / sizes[key]
        return Interval(ratio, ratio if ratio > _SAME_SIZE else min(ratio, 1), ratio)

    merits = {key: 1 / size for key, size in sizes.items()}
    known = results.variants.set_index(["scheme", "mode"])["peak_bytes"].dropna()
    peaks = {} if results.machine.gpus else {key: known[key] for key in sizes if key in known}  # a GPU is always full
    return Contest("memory", "bytes of weights", merits, gain, missing, None, _SAME_SIZE, capacities, peaks=peaks)
