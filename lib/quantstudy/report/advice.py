"""The verdict in words, for the page, the summary and the terminal alike."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import heaviest, lightest
from quantstudy.analysis.verdict import Pick, Verdict
from quantstudy.config.study import BASELINE
from quantstudy.report.evidence import describe_accuracy, thinking_changes, what_would_settle
from quantstudy.report.next_steps import what_to_try
from quantstudy.report.wording import in_unit, name_some, number, with_interval
from quantstudy.runs.records import VariantKey
from quantstudy.units import format_bytes

_GOALS = {"latency": "Latency", "throughput": "Throughput per device", "memory": "Memory", "cost": "Cost"}
_GAINS = {
    "latency": "is {} as fast as",
    "throughput": "has {} the throughput of",
    "memory": "is {} smaller than",
    "cost": "is {} cheaper than",
}
_MISSED = {
    "outside": "outside the accuracy budget",
    "open": "accuracy still open",
    "unchecked": "accuracy not checked",
}


class Advice(NamedTuple):
    goal: str
    measure: str
    headline: str
    details: list[str]
    serve: VariantKey | None


def advise(results: Results, verdict: Verdict) -> list[Advice]:
    advice = []
    for pick in verdict.picks:
        details = list(_details(results, verdict, pick))
        advice.append(
            Advice(_GOALS[pick.contest.goal], pick.contest.measure, _headline(verdict, pick), details, pick.best)
        )
    return advice


def variant_facts(results: Results, key: VariantKey) -> dict[str, float]:
    """A variant's speed at the lightest and the heaviest load, and its size, as the table has them."""
    facts = {}
    for workload, metric in [(lightest(results), "median_e2el_ms"), (heaviest(results), "output_throughput")]:
        for row in results.pick(workload.name, metric).itertuples() if workload else []:
            if (row.scheme, row.mode) == key:
                facts[metric] = float(row.value)
    if proof := results.proof(key):
        facts["weight_bytes"] = proof.weight_bytes
    return facts


def missed_conditions(verdict: Verdict, pick: Pick) -> dict[str, list[str]]:
    """For a goal at which nothing qualifies, the conditions that each candidate missed."""
    missed = {}
    for key in pick.contest.merits:
        conditions = ["misses the SLO"] if key in pick.contest.missing_slo else []
        if verdict.budget and verdict.grades[key.scheme] in _MISSED:
            conditions.append(_MISSED[verdict.grades[key.scheme]])
        missed[str(key)] = conditions
    timed = {key.scheme for key in pick.contest.merits}
    untimed = [name for name, grade in verdict.grades.items() if grade == "outside" and name not in timed]
    return missed | {name: [_MISSED["outside"]] for name in untimed}


def _headline(verdict: Verdict, pick: Pick) -> str:
    if not pick.hopeful:
        return _recommendation(pick)
    if verdict.judgements[pick.hopeful.scheme].is_promising:
        return f"{pick.hopeful} is best, if its accuracy holds"
    return f"{pick.hopeful} is best but probably misses the budget, so {_as_clause(_recommendation(pick))}"


def _as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _recommendation(pick: Pick) -> str:
    reference = f"the {pick.against}" if pick.against and pick.against.scheme == BASELINE else pick.against
    return {
        "switch": f"Serve {pick.best}",
        "keep": f"Keep {reference}",
        "tie": f"No clear difference: serve {pick.best}, or keep {reference}",
        "no reference": f"{pick.best} leads, with no reference to compare with",
        "none": "No variant qualifies",
    }[pick.outcome]


def _details(results: Results, verdict: Verdict, pick: Pick) -> Iterator[str]:
    if pick.hopeful:
        yield from _about(results, verdict, pick, pick.hopeful, [pick.best])
        yield what_would_settle(verdict.judgements[pick.hopeful.scheme], results)
        yield f"Until then, {_as_clause(_recommendation(pick))}."
    if not pick.best:
        yield from _why_none(verdict, pick)
        return
    yield from _about(results, verdict, pick, pick.best, [pick.against, pick.fair_baseline])
    yield from filter(None, [why_tied(pick)])
    if ties := _ties(results, pick):
        yield f"Tied with {name_some(ties)}."
    if pick.outcome == "keep" and not pick.hopeful:
        yield _why_keep(results, verdict)


def _about(
    results: Results, verdict: Verdict, pick: Pick, key: VariantKey, others: list[VariantKey | None]
) -> Iterator[str]:
    """A variant's gain over the others, and its speed, size and accuracy together."""
    for other in others:
        if other and other.scheme != key.scheme:
            yield describe_gain(pick, key, other)
    yield from filter(None, [describe_capacity(pick, key), describe_replicas(results, pick, key)])
    facts = variant_facts(results, key)
    parts = []
    if "median_e2el_ms" in facts:
        parts.append(f"{number(facts['median_e2el_ms'])} ms a request")
    if "output_throughput" in facts:
        parts.append(f"{number(facts['output_throughput'])} tokens/s")
    if "weight_bytes" in facts:
        parts.append(f"{format_bytes(facts['weight_bytes'])} of weights")
    yield f"{', '.join(parts)}. {describe_accuracy(key.scheme, results, verdict)}"
    yield from thinking_changes(results, key.scheme)


def describe_capacity(pick: Pick, key: VariantKey) -> str:
    capacity = pick.contest.capacities.get(key)
    if not capacity:
        return ""
    rate = f"at least {number(capacity.rate.value)}" if capacity.is_at_least else with_interval(capacity.rate)
    return f"One server takes {rate} requests/s within the SLO."


def describe_replicas(results: Results, pick: Pick, key: VariantKey) -> str:
    replicas = pick.contest.replicas.get(key)
    if not replicas:
        return ""
    cost = replicas.map(lambda count: count * results.server_price(key))
    bill = f"Replicas: {with_interval(replicas, 'count')}, at {with_interval(cost)} an hour."
    if key in pick.contest.never_saturated and replicas.value > 1:
        return f"{bill} Fewer may do, as a server's highest rate was not found."
    return bill


def describe_gain(pick: Pick, key: VariantKey, other: VariantKey) -> str:
    contest = pick.contest
    if gain := pick.gain(key, other):
        if contest.goal == "cost" and gain.value == 1:
            return f"It costs the same as {other}."
        size = in_unit(gain.value, "x") if contest.goal == "memory" else with_interval(gain, "x")
        but = ", which misses the SLO" if other in contest.missing_slo else ""
        return f"It {_GAINS[contest.goal].format(size)} {other}{but}."
    if other in contest.missing_slo:
        return f"{other} meets the SLO at no load that was tried."
    loads = [contest.capacities[variant].workload for variant in (key, other) if variant in contest.capacities]
    if len(loads) == 2 and loads[0] and loads[1]:
        return f"It meets the SLO at `{loads[0].name}`, and {other} at `{loads[1].name}`; no load between was tried."
    return f"It was not timed where {other} was."


def why_tied(pick: Pick) -> str:
    """For a tie whose own interval looks like a clear gain."""
    gain = pick.gain(pick.best, pick.against)
    if pick.outcome != "tie" or not gain or not gain.low > 1:
        return ""
    return "Its lead counts as a tie, as the best of many can be so far ahead by luck. More `rounds` would settle it."


def _ties(results: Results, pick: Pick) -> list[str]:
    """Those that could be the best too, but for the reference, which the headline names."""
    ties = [key for key in pick.ties if key != pick.against]
    if pick.contest.goal != "memory" or not pick.best:
        return list(map(str, ties))
    same_weights = results.plan.predicting_like(pick.best.scheme)
    return list(dict.fromkeys(key.scheme for key in ties if key.scheme not in same_weights))


def _why_keep(results: Results, verdict: Verdict) -> str:
    grades = [
        judgement.grade for name, judgement in verdict.judgements.items() if not results.plan.scheme(name).is_control
    ]
    if grades and set(grades) == {"outside"}:
        nearest = what_to_try(_nearest_to_budget(verdict), results, verdict.judgements)
        return f"Every other scheme is outside the accuracy budget. {nearest}"
    if len(results.candidates) == 1:
        return "No other scheme was measured."
    return "No scheme that qualifies does better."


def _nearest_to_budget(verdict: Verdict) -> str:
    def merit(name: str) -> float:
        deciding = verdict.judgements[name].deciding
        assert deciding  # it is outside
        return deciding.interval.value if deciding.measure == "recovery" else -deciding.interval.value

    return max((name for name, judgement in verdict.judgements.items() if judgement.grade == "outside"), key=merit)


def _why_none(verdict: Verdict, pick: Pick) -> Iterator[str]:
    by_conditions = defaultdict(list)
    for name, conditions in missed_conditions(verdict, pick).items():
        by_conditions["; ".join(conditions)].append(name)
    for conditions_missed, names in by_conditions.items():
        yield f"{conditions_missed[:1].upper()}{conditions_missed[1:]}: {name_some(names, 12)}."
    if not by_conditions:
        yield "None was measured."
