"""What to serve. The best of many is a tied set, by intervals that hold for all its comparisons at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from quantstudy.analysis.budget import Judgement, judge_schemes
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Estimate, Interval, safe_exp
from quantstudy.analysis.ratios import Comparison
from quantstudy.analysis.speed import rate_bracket, slo_attainment
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import VariantKey

Gain = Callable[[VariantKey, VariantKey, int], Interval | None]  # of one over another, among so many comparisons

_SAME_SIZE = 1.02


@dataclass(frozen=True)
class Contest:
    """The variants that compete for one goal, and how two of them compare."""

    goal: Literal["latency", "throughput", "memory"]
    measure: str
    gain: Gain
    entrants: list[VariantKey]
    hopeless: frozenset[VariantKey] = frozenset()  # they meet the SLO at no rate


@dataclass(frozen=True)
class Pick:
    """The outcome of one contest."""

    contest: Contest
    outcome: Literal["switch", "keep", "tie", "no reference", "none"]
    best: VariantKey | None = None
    ties: list[VariantKey] = field(default_factory=list)
    against: VariantKey | None = None  # the reference, in its best mode
    gain: Interval | None = None
    hopeful: VariantKey | None = None  # would be better still, but its accuracy is undecided
    hopeful_gain: Interval | None = None


@dataclass(frozen=True)
class Verdict:
    """Each scheme's accuracy against the budget, and a pick for each goal."""

    budget: Budget | None  # None if accuracy is not judged
    judgements: dict[str, Judgement]
    picks: list[Pick]


def decide(results: Results, budget: Budget | None, slo: Slo | None = None) -> Verdict:
    """Judges accuracy, and picks a variant for each goal. `slo` replaces the study's own."""
    judgements = judge_schemes(results, budget)
    contests = [_latency(results), _throughput(results, slo), _memory(results)]
    picks = [_pick(contest, results.reference, judgements) for contest in contests if contest]
    return Verdict(budget if results.study.tasks else None, judgements, picks)


def _pick(contest: Contest, reference: str | None, judgements: dict[str, Judgement]) -> Pick:
    def status(key: VariantKey) -> str:
        return judgements[key.scheme].status if key.scheme in judgements else "within"

    against = _best([key for key in contest.entrants if key.scheme == reference], contest.gain)
    # With no reference, accuracy cannot be judged, and so rules nothing out.
    allowed = [key for key in contest.entrants if status(key) == "within" or (not against and status(key) != "outside")]
    if not (best := _best(allowed, contest.gain)) or best in contest.hopeless:
        return Pick(contest, "none")
    among = max(1, math.comb(len(allowed), 2))
    rivals = [key for key in allowed if key != best and key not in contest.hopeless]
    ties = [key for key in rivals if not _beats(contest.gain(best, key, among))]
    if not against:
        return Pick(contest, "no reference", best, ties)
    undecided = [key for key in contest.entrants if status(key) == "undecided"]
    hopeful = _best(undecided, contest.gain)
    hopeful_gain = hopeful and contest.gain(hopeful, best, len(undecided) * len(allowed))  # the pairs it could be
    if not _beats(hopeful_gain):
        hopeful = hopeful_gain = None
    outcome: Literal["switch", "keep", "tie"]
    if best.scheme == reference:
        outcome = "keep"
    elif any(key.scheme == reference for key in ties):
        outcome = "tie"
    else:
        outcome = "switch"
    gain = None if best.scheme == reference or against in contest.hopeless else contest.gain(best, against, among)
    return Pick(contest, outcome, best, ties, against, gain, hopeful, hopeful_gain)


def _beats(gain: Interval | None) -> bool:
    return gain is not None and gain.low > 1


def _best(keys: list[VariantKey], gain: Gain) -> VariantKey | None:
    best = keys[0] if keys else None
    for key in keys[1:]:
        if best and (found := gain(key, best, 1)) and found.value > 1:
            best = key
    return best


def _entrants(results: Results, workload: Workload) -> list[VariantKey]:
    timed = {block.key for block in results.blocks_of(workload.name)}
    return [key for key in results.measured if key in timed and key.scheme in results.candidates]


def _by_time(results: Results, workload: Workload, per_device: bool) -> Gain:
    comparison = Comparison(results.blocks_of(workload.name))

    def direct(key: VariantKey, other: VariantKey) -> Estimate | None:
        return ratio.logarithm if (ratio := comparison.speedup(key, other)) else None

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        # On different machines of a cluster, each one's gain over its own machine's reference is what compares.
        references = [via for via in results.measured if via.scheme == results.reference]
        links = ((direct(key, via), direct(via, other)) for via in references)
        found = direct(key, other) or next((first + second for first, second in links if first and second), None)
        devices = results.devices(other) / results.devices(key) if per_device else 1
        return found.interval(among).map(lambda logarithm: devices * safe_exp(logarithm)) if found else None

    return gain


def _by_bounds(amounts: dict[VariantKey, Interval]) -> Gain:
    """A gain that is bounded by one variant's low end over the other's high end, and the reverse."""

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval:
        ours = amounts[key]
        theirs = amounts[other]
        return Interval(_ratio(ours.value, theirs.value), _ratio(ours.low, theirs.high), _ratio(ours.high, theirs.low))

    return gain


def _ratio(above: float, below: float) -> float:
    if below:
        return above / below
    return math.inf if above else 1


def lightest(results: Results) -> Workload | None:
    return min(
        results.workloads,
        key=lambda workload: (bool(workload.rate), workload.rate or workload.concurrency),
        default=None,
    )


def heaviest(results: Results) -> Workload | None:
    """The workload with the most users. At a fixed rate all that keep up have one throughput, so none such counts."""
    return max(
        (workload for workload in results.workloads if not workload.rate),
        key=lambda workload: workload.concurrency,
        default=None,
    )


def _latency(results: Results) -> Contest | None:
    if not (workload := lightest(results)):
        return None
    return Contest("latency", workload.describe(), _by_time(results, workload, False), _entrants(results, workload))


def _throughput(results: Results, slo: Slo | None) -> Contest | None:
    stated = next((workload for workload in results.workloads if workload.slo), None)
    if (slo := slo or (stated.slo if stated else None)) and results.workloads:
        return _throughput_at(results, slo, stated or results.workloads[0])
    if not (workload := heaviest(results)) or (workload.concurrency == 1 and not results.machine.gpus):
        return None
    return Contest("throughput", workload.describe(), _by_time(results, workload, True), _entrants(results, workload))


def _throughput_at(results: Results, slo: Slo, like: Workload) -> Contest:
    """The contest for the highest request rate within an SLO.

    From the search for this SLO if there was one, or else from the busiest workload at which a variant met it.
    """
    entrants = _entrants(results, like)
    rates = {}
    for search in results.searches:
        if search.workload == like.name and like.slo and like.slo.describe() == slo.describe():
            rates[search.key] = rate_bracket(search, slo)
    for key in entrants if not rates else []:
        met = [
            Interval(row.value, row.low, row.high)
            for workload in results.workloads
            if workload.shape == like.shape and (blocks := results.blocks_of(workload.name, key))
            if 100 * slo_attainment(blocks, slo).value >= slo.percentile
            for row in results.pick(workload.name, "request_throughput").itertuples()
            if (row.scheme, row.mode) == key
        ]
        rates[key] = max(met, default=Interval(0, 0, 0))
    per_device = {key: Interval(*(rate / results.devices(key) for rate in bracket)) for key, bracket in rates.items()}
    entrants = [key for key in entrants if key in rates]
    measure = f"requests/s with {slo.describe()}"
    hopeless = frozenset(key for key in entrants if not rates[key].value)
    return Contest("throughput", measure, _by_bounds(per_device), entrants, hopeless)


def _memory(results: Results) -> Contest | None:
    lasts = {key.scheme: key for key in results.measured if key.scheme in results.candidates}  # the most optimized mode
    # Entries that differ only in their servers' settings have one size, so the first of them stands for all.
    distinct: dict[str, VariantKey] = {}
    for scheme in sorted(lasts, key=lambda scheme: scheme != results.reference):
        distinct.setdefault(results.plan.cache_keys.predictions[scheme], lasts[scheme])
    sizes = {key: proof.weight_bytes for key in distinct.values() if (proof := results.proof(key))}

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval:
        """Sizes are exact, but a difference of under 2% decides nothing."""
        ratio = sizes[other] / sizes[key]
        return Interval(ratio, ratio if ratio > _SAME_SIZE else min(ratio, 1), ratio)

    return Contest("memory", "bytes of weights", gain, list(sizes)) if sizes else None
