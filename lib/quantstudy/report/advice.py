"""The verdict in words, for the page, the summary and the terminal alike."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from quantstudy.analysis.budget import Criterion, Judgement
from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import Pick, Verdict
from quantstudy.report.wording import in_unit, name_some, with_interval
from quantstudy.runs.records import VariantKey

_GOALS = {"latency": "Latency", "throughput": "Throughput per device", "memory": "Memory"}
_GAINS = {"latency": "as fast as", "throughput": "the throughput of", "memory": "smaller than"}


class Advice(NamedTuple):
    """What to serve for one goal, and why."""

    goal: str
    measure: str
    headline: str
    details: list[str]
    serve: VariantKey | None


def advise(results: Results, verdict: Verdict) -> list[Advice]:
    return [_advice(results, verdict, pick) for pick in verdict.picks]


def describe_budget(results: Results, verdict: Verdict) -> str:
    if not results.study.tasks:
        return "Accuracy was not measured, so it rules nothing out."
    if not verdict.budget:
        return "There is no accuracy budget, so accuracy rules nothing out."
    parts = []
    for status in ("within", "undecided", "outside"):
        names = [name for name, judgement in verdict.judgements.items() if judgement.status == status]
        if names:
            parts.append(f"{status.capitalize()}: {name_some(names, 8)}.")
    return " ".join([f"The accuracy budget is {verdict.budget.describe()} on {_judged(results, verdict)}.", *parts])


def _judged(results: Results, verdict: Verdict) -> str:
    """The tasks that the budget judges, in words. A task whose answers are generated has no KL."""
    judged = {criterion.task for judgement in verdict.judgements.values() for criterion in judgement.criteria}
    if judged and (others := [task.task for task, _ in results.leading_metrics() if task.task not in judged]):
        return f"every task but {name_some(others)}, which it cannot judge"
    return "every task"


def describe_criterion(criterion: Criterion) -> str:
    if math.isnan(criterion.interval.value):
        return f"{criterion.task} gives no {criterion.measure} (the reference scores nothing to compare with)"
    name, unit = ("recovery", "%") if criterion.measure == "recovery" else ("KL", "")
    return f"{name} {with_interval(criterion.interval, unit)} on {criterion.task}"


def _advice(results: Results, verdict: Verdict, pick: Pick) -> Advice:
    goal = pick.contest.goal

    def label(key: VariantKey | None) -> str:
        if key is None:
            return ""
        return key.scheme if goal == "memory" else str(key)

    article = "the " if results.reference == "baseline" else ""
    headline = {
        "switch": f"Serve {label(pick.best)}",
        "keep": f"Keep {article}{label(pick.best)}",
        "tie": f"No clear difference: keep {article}{label(pick.against)}",
        "no reference": f"{label(pick.best)} leads, with no reference to compare with",
        "none": "No variant qualifies",
    }[pick.outcome]

    def details() -> Iterator[str]:
        if pick.gain:
            size = in_unit(pick.gain.value, "x") if goal == "memory" else with_interval(pick.gain, "x")
            subject = f"{label(pick.best)} {'has' if goal == 'throughput' else 'is'} " if pick.outcome == "tie" else ""
            yield f"{subject}{size} {_GAINS[goal]} {label(pick.against)}."
        if pick.against in pick.contest.hopeless:
            yield f"{label(pick.against)} meets the SLO at no rate that was tried."
        if pick.best and pick.outcome == "switch" and (cost := _cost(verdict.judgements.get(pick.best.scheme))):
            yield f"Its accuracy where it does worst: {cost}."
        if pick.outcome == "no reference":
            yield "Its gain and its cost in accuracy are unknown."
        if pick.outcome == "none":
            yield "None was measured, or none met the SLO and the budget."
        if ties := [label(key) for key in pick.ties if pick.outcome != "tie" or key != pick.against]:
            yield f"Tied with {name_some(ties)}."
        if pick.outcome == "keep" and not pick.hopeful:
            others = verdict.judgements.values()
            if others and all(other.status == "outside" for other in others):
                yield "Every other scheme is outside the accuracy budget."
            elif others:
                yield "No scheme within the budget does better."
            else:
                yield f"No other scheme {'does better' if len(results.candidates) > 1 else 'was measured'}."
        if pick.hopeful and pick.hopeful_gain:
            size = in_unit(pick.hopeful_gain.value, "x") if goal == "memory" else with_interval(pick.hopeful_gain, "x")
            doubt = _doubt(verdict.judgements[pick.hopeful.scheme])
            verb = "have" if goal == "throughput" else "be"
            yield f"{label(pick.hopeful)} would {verb} {size} {_GAINS[goal]} {label(pick.best)}, but {doubt}."

    serve = pick.against if pick.outcome == "tie" else pick.best
    return Advice(_GOALS[goal], pick.contest.measure, headline, list(details()), serve)


def _cost(judgement: Judgement | None) -> str:
    return describe_criterion(judgement.deciding) if judgement and judgement.deciding else ""


def _doubt(judgement: Judgement) -> str:
    if not judgement.deciding:
        return "its accuracy has not been measured against the reference"
    remedy = f"; about {needed:,} items would decide it" if (needed := judgement.items_needed) else ""
    return f"its accuracy is undecided: {describe_criterion(judgement.deciding)}{remedy}"
