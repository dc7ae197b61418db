"""The record of the decision. The page, the summary, the terminal and verdict.json all word it from here."""

from collections import defaultdict
from typing import NamedTuple

from quantstudy.analysis.billing import Capacity
from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import Pick, Verdict
from quantstudy.report.deploying import describe_change
from quantstudy.report.evidence import describe_accuracy, describe_worst_slice, thinking_changes, what_would_settle
from quantstudy.report.wording import in_unit, name_some, number, with_interval
from quantstudy.runs.records import VariantKey
from quantstudy.units import format_bytes


class Goal(NamedTuple):
    name: str
    gain: str  # with a place for its size


GOALS = {  # the one that matters most is first
    "cost": Goal("Cost", "{} the load per device of"),
    "throughput": Goal("Throughput per device", "{} the throughput of"),
    "latency": Goal("Latency", "{} as fast as"),
    "memory": Goal("Memory", "{} smaller than"),
}
_MODES = {"eager": "without torch.compile", "graphs": "in CUDA graphs", "compiled": "with torch.compile"}
_MISSED = {"outside": "outside the accuracy budget", "open": "accuracy still open", "unchecked": "accuracy not checked"}


class Advice(NamedTuple):
    """One goal. The headline, the facts and the command are all of `pick.best`, at the goal's own workload."""

    pick: Pick
    goal: str
    headline: str
    facts: dict[str, str]

    @property
    def details(self) -> list[str]:
        return [f"{label}: {text}" for label, text in self.facts.items()]


def advise(results: Results, verdict: Verdict) -> list[Advice]:
    return [
        Advice(pick, GOALS[pick.contest.goal].name, _headline(pick), _facts(results, verdict, pick))
        for pick in verdict.picks
    ]


def leading(advice: list[Advice]) -> Advice | None:
    return min(advice, key=lambda own: list(GOALS).index(own.pick.contest.goal), default=None)


def describe_scheme(results: Results, name: str) -> str:
    """What a scheme is, with the server settings that its own entry gives it."""
    scheme = results.plan.scheme(name)
    shared = results.study.engine_args | results.study.env
    settings = scheme.settings.flags | scheme.settings.env
    own = [f"{key}={value}" for key, value in settings.items() if shared.get(key) != value]
    return f"{scheme.summary}; with {', '.join(own)}" if own else scheme.summary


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


def _headline(pick: Pick) -> str:
    return {
        "switch": f"Serve {pick.best}",
        "narrow": f"Serve {pick.best}, though as the best of many it may lead by luck",
        "tie": f"No clear difference: serve {pick.best}, or keep {pick.against}",
        "keep": f"Keep {pick.best}",
        "no reference": f"{pick.best} leads, with no reference to compare with",
        "none": "No variant qualifies",
    }[pick.outcome]


def _facts(results: Results, verdict: Verdict, pick: Pick) -> dict[str, str]:
    facts = _about(results, verdict, pick, pick.best) if pick.best else {"Why": _why_none(verdict, pick)}
    if safest := pick.safest:
        facts["Near-identical"] = f"{safest} is the best that is. {_gain(pick, safest, pick.against)}"
    if hopeful := pick.hopeful:
        accuracy = describe_accuracy(hopeful.scheme, results, verdict)
        settle = what_would_settle(verdict.judgements[hopeful.scheme], results)
        facts["Still open"] = f"{hopeful}. {_gain(pick, hopeful, pick.best)} {accuracy} {settle}"
    return {label: text.strip() for label, text in facts.items() if text.strip()}


def _about(results: Results, verdict: Verdict, pick: Pick, key: VariantKey) -> dict[str, str]:
    others = [other for other in (pick.against, pick.fair_baseline) if other and other.scheme != key.scheme]
    ties = [str(other) for other in pick.ties if other != pick.against and other.scheme != key.scheme]
    grades = [own.grade for name, own in verdict.judgements.items() if not results.plan.scheme(name).is_control]
    why = "Every other scheme is outside the accuracy budget." if set(grades) == {"outside"} else ""
    return {
        "What it is": f"{describe_scheme(results, key.scheme)}, {_MODES[key.mode]}.",
        "Your command": describe_change(results, key),
        "Gain": " ".join(_gain(pick, key, other) for other in others),
        "Why": why or ("No other scheme that qualifies does better." if pick.outcome == "keep" else ""),
        "Speed": _speed(results, pick, key),
        "Capacity": _capacity(results, pick, key),
        "Size": _size(results, key, others[:1]),
        "Accuracy": " ".join([describe_accuracy(key.scheme, results, verdict), *thinking_changes(results, key.scheme)]),
        "Worst slice": describe_worst_slice(key.scheme, results),
        "Tied with": f"{name_some(ties)}." if ties else "",
    }


def _gain(pick: Pick, key: VariantKey, other: VariantKey | None) -> str:
    contest = pick.contest
    if gain := pick.gain(key, other):
        size = in_unit(gain.value, "x") if contest.goal == "memory" else with_interval(gain, "x")
        but = ", which misses the SLO" if other in contest.missing_slo else ""
        return f"{GOALS[contest.goal].gain.format(size)} {other}{but}."
    if other in contest.missing_slo:
        return f"{other} meets the SLO at no load that was tried."
    return f"It was not timed at the load of {other}." if other else ""


def _speed(results: Results, pick: Pick, key: VariantKey) -> str:
    if not (workload := pick.contest.workload):
        return ""
    milliseconds, tokens = (results.value(key, workload, name) for name in ("median_e2el_ms", "output_throughput"))
    return f"{number(milliseconds)} ms a request and {number(tokens)} tokens/s at `{workload.name}`."


def _capacity(results: Results, pick: Pick, key: VariantKey) -> str:
    if not (capacity := pick.contest.capacities.get(key)):
        return ""
    sentences = [_describe_rate(capacity)]
    if count := pick.contest.replicas.get(key):
        price = results.server_price(key)
        bill = f"{count:,}" + f", at {number(count * price)} an hour" * bool(price)
        sentences.append(
            f"Replicas: {bill}." if capacity.confirmation else f"Replicas: at least {bill}; more may be needed."
        )
        if capacity.longer > 1:
            sentences.append(f"That counts its answers, which are {in_unit(capacity.longer, 'x')} as long.")
        against = pick.contest.capacities.get(pick.against) if pick.against and pick.against != key else None
        if against and pick.against:
            least = "" if against.confirmation else "at least "
            sentences.append(f"{pick.against} needs {least}{pick.contest.replicas[pick.against]:,}.")
    return " ".join(sentences)


def _describe_rate(capacity: Capacity) -> str:
    has_slo = capacity.slo.ttft_ms or capacity.slo.tpot_ms
    if not (held := capacity.confirmation):
        return "No rate is confirmed" + (" at this SLO." if has_slo else ".")
    offered = f"One server held {number(held.rate)} requests/s for {held.seconds:.0f} s and {held.requests:,} requests"
    if has_slo:
        return f"{offered}, with {with_interval(held.attainment, 'share')} within the SLO."
    return f"{offered} with a bounded queue. No `slo` was given, so that says nothing of latency."


def _size(results: Results, key: VariantKey, against: list[VariantKey]) -> str:
    """On a GPU the KV cache fills what the weights leave, so only a CPU's peak says anything."""
    variants = results.variants.set_index(["scheme", "mode"]).loc[[key, *against]]
    columns = {"of weights": "weight_bytes"} | ({} if results.machine.gpus else {"at its peak": "peak_bytes"})
    sizes = {noun: list(map(format_bytes, variants[column].dropna())) for noun, column in columns.items()}
    return " ".join(f"{' against '.join(own)} {noun}." for noun, own in sizes.items() if own)


def _why_none(verdict: Verdict, pick: Pick) -> str:
    names = defaultdict(list)
    for name, conditions in missed_conditions(verdict, pick).items():
        names["; ".join(conditions)].append(name)
    sentences = [f"{missed[:1].upper()}{missed[1:]}: {name_some(own, 12)}." for missed, own in names.items()]
    return " ".join(sentences) or "None was measured."
