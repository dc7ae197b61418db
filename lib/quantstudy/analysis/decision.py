"""This module decides what to serve for each goal: the best variant that meets the SLO and keeps enough accuracy."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from quantstudy.analysis.budget import RECOMMENDABLE, Grade, Judgement
from quantstudy.analysis.capacity import BOUNDED, Capacity, timed_capacity
from quantstudy.analysis.intervals import Interval, safe_exp
from quantstudy.analysis.observations import Observations
from quantstudy.analysis.paired_kl import PairedKl, paired_kl
from quantstudy.analysis.ratios import Comparison
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import VariantKey
from quantstudy.units import format_limit

Gain = Callable[[VariantKey, VariantKey, int], Interval | None]  # of one over another, among so many comparisons
Capacities = dict[VariantKey, Capacity]
Conclusion = Literal["switch", "narrow", "keep", "tie", "no reference", "none"]

_UNCONFIRMED = 0.8  # about what confirming would leave of a rate, so that the lack of it is no advantage
_SAME_SIZE = 1.02
_SAME_SPEED = 1 + 1e-9
_SAME_PEAK = 1.25  # compiling alone can add a tenth


@dataclass(frozen=True)
class Contest:
    """How the variants rank at one goal. `merits` has all that were measured for it, and more is better."""

    goal: Literal["latency", "throughput", "memory", "cost", "fit"]
    measure: str
    merits: dict[VariantKey, float]
    gain: Gain
    missing_slo: set[VariantKey]
    workload: Workload | None = None  # whose timings decide it
    capacities: Capacities = field(default_factory=dict)
    replicas: dict[VariantKey, int] = field(default_factory=dict)  # of those whose rate is confirmed
    peaks: dict[VariantKey, int] = field(default_factory=dict)  # bytes, which tell equal weights apart
    too_large: set[VariantKey] = field(default_factory=set)
    kl: PairedKl | None = None

    def clearly_beats(self, key: VariantKey, other: VariantKey, among: int = 1) -> bool:
        """Whether the variant's gain is clear, by an interval that holds for `among` pairs at once."""
        gain = self.gain(key, other, among)
        return gain.low > 1 if gain else self.merits[key] > self.merits[other]


@dataclass(frozen=True)
class Pick:
    """The variant to serve for one goal, and those that it is held against."""

    contest: Contest
    best: VariantKey | None  # None if nothing qualifies
    outcome: Conclusion
    ties: list[VariantKey]  # those that it does not clearly beat
    against: VariantKey | None = None  # the reference, in its best mode
    fair_baseline: VariantKey | None = None  # in its best mode, if that beats the reference
    hopeful: VariantKey | None = None  # is clearly better still, and its accuracy is open
    safest: VariantKey | None = None  # the best that is near-identical, where the best of all is changed

    def gain(self, key: VariantKey | None, over: VariantKey | None) -> Interval | None:
        return self.contest.gain(key, over, 1) if key and over and key != over else None


@dataclass(frozen=True)
class Decision:
    """All that a run decides. The terminal, the page, the model card and verdict.json read this one record."""

    budget: Budget | None  # None if accuracy is not judged
    judgements: dict[str, Judgement]
    grades: dict[str, Grade]  # of every scheme that ran
    picks: list[Pick]


def decide(run: Observations, budget: Budget | None, slo: Slo | None = None) -> Decision:
    """Decides a run for any budget and SLO. `Results.decision` keeps the decision for those of the study."""
    judgements = run.judgements(budget)
    grades: dict[str, Grade] = dict.fromkeys((key.scheme for key in run.measured), "unchecked")
    grades |= {name: judgement.grade for name, judgement in judgements.items()}
    if run.reference in grades:
        grades[run.reference] = "shown"
    # Accuracy that could not be checked rules nothing out.
    can_check = bool(judgements) and run.reference in run.scores
    servable = RECOMMENDABLE if can_check else ("shown", "unchecked")
    allowed = {name for name, grade in grades.items() if grade in servable}
    contests = _contests(run, slo)
    picks = [_pick(run, contest, contests, allowed, judgements) for contest in contests]
    if run.study.max_size:
        picks.insert(0, _closest_that_fits(run, run.study.max_size, contests))
    return Decision(budget if run.plan.tasks else None, judgements, grades, picks)


def _pick(
    run: Observations, contest: Contest, contests: list[Contest], allowed: set[str], judgements: dict[str, Judgement]
) -> Pick:
    def best_of(keys: list[VariantKey]) -> VariantKey | None:
        return _best(keys, contest, contests) if keys else None

    grades = {name: judgement.grade for name, judgement in judgements.items()}
    meeting_slo = [key for key in contest.merits if key not in contest.missing_slo]
    qualified = [key for key in meeting_slo if key.scheme in allowed]
    best = best_of(qualified)
    if best and grades.get(best.scheme) == "no-loss-found":
        shown = [key for key in qualified if grades.get(key.scheme) == "shown"]
        best = best_of([key for key in shown if not contest.clearly_beats(best, key)]) or best
    best = best and _as_scored(run, best, qualified, contests)
    ties = [key for key in qualified if best and key != best and not contest.clearly_beats(best, key)]

    references = [key for key in contest.merits if key.scheme == run.reference]
    against = best_of([key for key in references if key in qualified] or references)
    fair = best_of([key for key in qualified if run.plan.scheme(key.scheme).is_fair_baseline])
    if fair and against and contest.merits[fair] <= contest.merits[against]:
        fair = None

    rivals = [key for key in meeting_slo if grades.get(key.scheme) == "open" and judgements[key.scheme].criteria]
    rivals = [key for key in rivals if not best or contest.clearly_beats(key, best)]
    hopeful = best_of([key for key in rivals if judgements[key.scheme].is_promising] or rivals)

    changed = {name for name, judgement in judgements.items() if judgement.closeness == "changed"}
    safest = best_of([key for key in qualified if key.scheme not in changed])
    if not (best and best.scheme in changed and safest and safest.scheme != run.reference):
        safest = None
    outcome = _outcome(contest, best, against, ties, len(qualified))
    return Pick(contest, best, outcome, ties, against, fair, hopeful, safest)


def _as_scored(run: Observations, best: VariantKey, qualified: list[VariantKey], contests: list[Contest]) -> VariantKey:
    """Prefers the optimized mode in which a scheme was scored to a plainer one that is clearly better at no goal."""
    scored = run.scores[best.scheme].key if best.scheme in run.scores else best
    if scored not in qualified or scored.optimization <= best.optimization:
        return best
    comparing = [contest for contest in contests if {best, scored} <= contest.merits.keys()]
    return best if any(contest.clearly_beats(best, scored) for contest in comparing) else scored


def _closest_that_fits(run: Observations, max_size: int, contests: list[Contest]) -> Pick:
    """Picks the least KL within the size, whatever its grade, and holds it against the next scheme that fits."""
    kl = paired_kl(run)
    sizes = {key: proof.weight_bytes for key in run.candidates if (proof := run.proof(key))}
    merits = {key: 1 / (1 + kl.mean(key.scheme).value) for key in sizes if kl and key.scheme in kl.totals}
    merits = {key: merit if math.isfinite(merit) else 0 for key, merit in merits.items()}  # the model gives NaN

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        return kl.times_closer(key.scheme, other.scheme, among) if kl else None

    # Several devices each hold a copy of some small weights, which the model has only once.
    sizes |= {key: run.plan.variant(key).weight_bytes for key in sizes if run.plan.variant(key).devices > 1}
    too_large = {key for key, size in sizes.items() if size > max_size}
    measure = f"the least KL within {format_limit(max_size)}"
    missing_slo = {key for other in contests if other.goal == "memory" for key in other.missing_slo}  # at every load
    contest = Contest("fit", measure, merits, gain, missing_slo, too_large=too_large, kl=kl)
    fitting = [key for key in merits if key not in too_large]
    if not fitting:  # without a KL, as when the reference is too large for the machine, the search's choice stands
        searched = [key for key in sizes.keys() - too_large if not kl and run.plan.scheme(key.scheme).weights.search]
        unranked = max(searched, key=lambda key: (sizes[key], key.optimization, key), default=None)
        return Pick(contest, unranked, "no reference" if unranked else "none", [])
    best = _as_scored(run, _best(fitting, contest, contests), fitting, contests)
    others = [key for key in fitting if key.scheme != best.scheme]
    ties = [key for key in others if not contest.clearly_beats(best, key)]
    outcome: Conclusion = "keep" if best.scheme == run.reference else "switch"
    return Pick(contest, best, outcome, ties, _best(others, contest, contests) if others else None)


def _outcome(
    contest: Contest, best: VariantKey | None, against: VariantKey | None, ties: list[VariantKey], qualified: int
) -> Conclusion:
    if not best:
        return "none"
    if not against:
        return "no reference"
    if best.scheme == against.scheme:
        return "keep"
    if against in ties:
        return "tie"
    is_sure = against in contest.missing_slo or contest.clearly_beats(best, against, math.comb(qualified, 2) or 1)
    return "switch" if is_sure else "narrow"


def _best(keys: list[VariantKey], contest: Contest, contests: list[Contest]) -> VariantKey:
    """The variant with the most merit. Ties go by peak memory, by speed at the other goals, and by size."""
    tolerance = _SAME_SIZE if contest.goal == "memory" else _SAME_SPEED
    most = max(contest.merits[key] for key in keys)
    equals = [key for key in keys if contest.merits[key] * tolerance >= most]
    lowest = min(contest.peaks.get(key, math.inf) for key in equals)
    equals = [key for key in equals if contest.peaks.get(key, lowest) <= _SAME_PEAK * lowest]

    def standing(key: VariantKey) -> tuple[float, float, int, str]:
        merits = {other.goal: other.merits.get(key, 0) for other in contests if other is not contest}
        memory = merits.pop("memory", 0)
        speed = float(f"{math.prod(merits.values()):.9g}")  # the last digits of a fit depend on the variants' order
        return speed, memory, key.optimization, key.scheme

    return max(equals, key=standing)


def _contests(run: Observations, slo: Slo | None) -> list[Contest]:
    """Ranks the variants at each goal that the run can decide. `slo` replaces the study's."""
    kinds = run.capacities(slo)
    missing = {key for kind in kinds for key in run.candidates if key not in kind}
    hardest = {
        key: min((kind[key] for kind in kinds), key=lambda capacity: (capacity.rate, capacity.workload.weight))
        for key in run.candidates
        if kinds and key not in missing
    }
    given = [slo] if slo else [workload.slo for workload in run.workloads]
    slos = "; ".join(sorted({each.describe() for each in given if each and each != BOUNDED}))
    contests = []
    if run.lightest:
        contests.append(_latency(run, run.lightest, slo or run.lightest.slo, missing))
    if slos and kinds:
        rates = {key: each.estimate / run.devices(key) for key, each in run.contenders(hardest).items()}
        merits = {key: rates.get(key, 0) for key in run.candidates if key in rates or key in missing}
        gain = _gain_in_rate(run, hardest)
        contests.append(Contest("throughput", f"requests/s with {slos}", merits, gain, missing, capacities=hardest))
    elif run.heaviest and (run.heaviest.concurrency > 1 or run.machine.gpus):
        contests.append(_throughput(run, run.heaviest))
    if run.candidates:
        contests.append(_memory(run, hardest if slos else {}, missing))
    if run.plan.target_rate and kinds:
        contests.append(_cost(run, run.plan.target_rate, slos, hardest, missing))
    return contests


def _speeds(run: Observations, comparison: Comparison) -> dict[VariantKey, float]:
    return {key: math.exp(-comparison.log_costs[key]) for key in run.candidates if key in comparison.log_costs}


def _gain_in(comparison: Comparison, devices: Callable[[VariantKey], int] = lambda key: 1) -> Gain:
    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        ratio = comparison.speedup(key, other)
        if not ratio:
            return None
        return ratio.logarithm.interval(among).map(lambda power: safe_exp(power) * devices(other) / devices(key))

    return gain


def _latency(run: Observations, workload: Workload, slo: Slo | None, missing: set[VariantKey]) -> Contest:
    scale = run.scale(workload)
    speeds = _speeds(run, scale.request)
    too_slow = {key for key in speeds if slo and not timed_capacity(workload, run.blocks_of(workload.name, key), slo)}
    return Contest("latency", workload.describe(), speeds, _gain_in(scale.request), missing | too_slow, workload)


def _throughput(run: Observations, workload: Workload) -> Contest:
    comparison = run.scale(workload).work
    speeds = {key: speed / run.devices(key) for key, speed in _speeds(run, comparison).items()}
    return Contest("throughput", workload.describe(), speeds, _gain_in(comparison, run.devices), set(), workload)


def _gain_in_rate(run: Observations, capacities: Capacities) -> Gain:
    """Compares the rates of one device. Loads that were merely timed give a ratio only if they are the same."""

    @functools.cache
    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval | None:
        if key not in capacities or other not in capacities:
            return None
        ours, theirs = capacities[key], capacities[other]
        if ratio := ours.gain_over(theirs):
            return ratio.map(lambda value: value * run.devices(other) / run.devices(key))
        if ours.workload != theirs.workload or ours.workload.rate:
            return None
        timed = _gain_in(run.scale(ours.workload).work, run.devices)(key, other, among)
        return timed and timed.map(lambda value: value * theirs.longer / ours.longer)

    return gain


def _cost(run: Observations, target: float, slos: str, capacities: Capacities, missing: set[VariantKey]) -> Contest:
    contenders = run.contenders(capacities)
    replicas = {key: capacity.replicas(target) for key, capacity in contenders.items() if capacity.confirmation}
    merits = {key: 0.0 for key in run.candidates if key in missing}
    for key, capacity in contenders.items():
        needed = replicas.get(key) or capacity.replicas(target / _UNCONFIRMED if replicas else target)
        merits[key] = 1 / (needed * run.devices(key))
    gain = _gain_in_rate(run, capacities)
    source = "" if run.study.target_rate else ", the busiest rate in your file"
    measure = f"replicas for {target:g} requests/s{source}" + (f", with {slos}" if slos else "")
    return Contest("cost", measure, merits, gain, missing, None, capacities, replicas)


def _memory(run: Observations, capacities: Capacities, missing: set[VariantKey]) -> Contest:
    sizes = {key: proof.weight_bytes for key in run.candidates if (proof := run.proof(key))}

    def gain(key: VariantKey, other: VariantKey, among: int) -> Interval:
        """Sizes are exact, but a difference of under 2% decides nothing."""
        ratio = sizes[other] / sizes[key]
        return Interval(ratio, ratio if ratio > _SAME_SIZE else min(ratio, 1), ratio)

    merits = {key: 1 / size for key, size in sizes.items()}
    peaks = {} if run.machine.gpus else {key: run.peak_bytes(key) for key in sizes}  # a GPU is always full
    known = {key: peak for key, peak in peaks.items() if peak}
    return Contest("memory", "the size of the weights", merits, gain, missing, capacities=capacities, peaks=known)
