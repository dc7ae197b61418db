"""This module words a run's decision, for the terminal, the page, the model card, the index and verdict.json."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quantstudy.analysis.accuracy import is_right_or_wrong
from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.closeness import BEHAVIOURS, slice_counts, worst_slice
from quantstudy.analysis.criteria import Criterion
from quantstudy.analysis.decision import Decision, Pick
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.fields import AUTO
from quantstudy.report.deploying import describe_change
from quantstudy.report.wording import in_unit, name_some, number, with_interval
from quantstudy.runs.records import TaskScore, VariantKey
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import format_bytes, format_count

# The goal that matters most is first.
GOALS = {
    "fit": "Best that fits",
    "cost": "Cost",
    "throughput": "Throughput per device",
    "latency": "Latency",
    "memory": "Memory",
}
GAINS = {
    "fit": "less KL than",
    "cost": "the load per device of",
    "throughput": "the throughput of",
    "latency": "as fast as",
    "memory": "smaller than",
}
_MODES = {"eager": "without torch.compile", "graphs": "in CUDA graphs", "compiled": "with torch.compile"}
_MISSED = {"outside": "outside the accuracy budget", "open": "accuracy still open", "unchecked": "accuracy not checked"}
_HEADLINES = {
    "switch": "Serve {best}",
    "narrow": "Serve {best}, though as the best of many it may lead by luck",
    "tie": "No clear difference: serve {best}, or keep {against}",
    "keep": "Keep {best}",
    "no reference": "{best} leads, with no reference to compare with",
    "none": "No variant qualifies",
}
_GRADES = {
    "shown": "within the accuracy budget",
    "no-loss-found": "not shown to be outside the accuracy budget",
    "open": "still open against the accuracy budget",
    "outside": "outside the accuracy budget",
    "unchecked": "unchecked for accuracy",
}
_FEW_BITS = 5


class GoalAdvice(NamedTuple):
    """The words for one pick. The headline and the facts are all of `pick.best`, at the goal's workload."""

    pick: Pick
    goal: str
    headline: str
    facts: dict[str, str]

    @property
    def details(self) -> list[str]:
        return [f"{label}: {text}" for label, text in self.facts.items()]


class Advice:
    """The sentences for a run's decision or, in a notebook's controls, for one under another budget or SLO."""

    def __init__(self, results: Results, decision: Decision | None = None) -> None:
        self.results = results
        self.decision = decision or results.decision
        self.judgements = self.decision.judgements

    @functools.cached_property
    def goals(self) -> list[GoalAdvice]:
        goals = []
        for pick in self.decision.picks:
            headline = _HEADLINES[pick.outcome].format(best=pick.best, against=pick.against)
            goals.append(GoalAdvice(pick, GOALS[pick.contest.goal], headline, self._facts(pick)))
        return goals

    @property
    def lead(self) -> GoalAdvice | None:
        """The goal that matters most."""
        return min(self.goals, key=lambda goal: list(GOALS).index(goal.pick.contest.goal), default=None)

    def _facts(self, pick: Pick) -> dict[str, str]:
        facts = self._about(pick, pick.best) if pick.best else {"Why": self._why_none(pick)}
        if pick.safest:
            facts["Near-identical"] = f"{pick.safest} is the best that is. {_gain(pick, pick.safest, pick.against)}"
        if hopeful := pick.hopeful:
            evidence = f"{self.accuracy(hopeful.scheme)} {self.next_step(hopeful.scheme)}"
            facts["Still open"] = f"{hopeful}. {_gain(pick, hopeful, pick.best)} {evidence}"
        return {label: text.strip() for label, text in facts.items() if text.strip()}

    def _about(self, pick: Pick, key: VariantKey) -> dict[str, str]:
        results = self.results
        others = [other for other in (pick.against, pick.fair_baseline) if other and other.scheme != key.scheme]
        said = None if pick.contest.goal == "fit" else pick.against  # whose tie the headline tells
        ties = [str(other) for other in pick.ties if other != said and other.scheme != key.scheme]
        grades = {each.grade for name, each in self.judgements.items() if not results.plan.scheme(name).is_control}
        why = "No other scheme that qualifies does better." if pick.outcome == "keep" else ""
        if grades == {"outside"} and pick.contest.goal != "fit":
            why = "Every other scheme is outside the accuracy budget."
        return {
            "What it is": f"{describe_scheme(results, key.scheme)}, {_MODES[key.mode]}.",
            "Your command": describe_change(results, key),
            "Closeness": _closeness(pick, key),
            "Gain": " ".join(_gain(pick, key, other) for other in others),
            "Why": why,
            "Speed": _speed(results, pick, key),
            "Capacity": _capacity(results, pick, key),
            "Size": _size(results, key, others[:1]),
            "Accuracy": " ".join([self.accuracy(key.scheme), *thinking_changes(results, key.scheme)]),
            "Worst slice": self.worst_slice(key.scheme),
            "Tied with": f"{name_some(ties)}." if ties else "",
        }

    def missed(self, pick: Pick) -> dict[str, list[str]]:
        """Lists the conditions that each candidate missed, for a goal at which nothing qualifies."""
        if pick.contest.goal == "fit":
            too_large = pick.contest.too_large
            return {str(key): ["too large" if key in too_large else "no KL"] for key in self.results.candidates}
        grades = self.decision.grades
        missed = {}
        for key in pick.contest.merits:
            missed[str(key)] = ["misses the SLO"] if key in pick.contest.missing_slo else []
            if self.decision.budget and grades[key.scheme] in _MISSED:
                missed[str(key)].append(_MISSED[grades[key.scheme]])
        timed = {key.scheme for key in pick.contest.merits}
        return missed | {
            name: [_MISSED["outside"]] for name in grades if grades[name] == "outside" and name not in timed
        }

    def _why_none(self, pick: Pick) -> str:
        reasons = [f"{name} ({'; '.join(conditions)})" for name, conditions in self.missed(pick).items()]
        return f"{name_some(reasons, 8)}." if reasons else "None was measured."

    @property
    def budget(self) -> str:
        """What the budget is, and which schemes have each grade."""
        results, budget = self.results, self.decision.budget
        if not results.plan.tasks:
            return "Accuracy was not measured, so it rules nothing out."
        if not budget:
            return "There is no accuracy budget, so accuracy rules nothing out."
        sentences = [f"The accuracy budget is {budget.describe()}."]
        if not budget.recovery:
            sentences.append("It cannot judge a task whose answers are generated.")
        for grade, label in _GRADES.items():
            if names := [name for name, each in self.judgements.items() if each.grade == grade]:
                sentences.append(f"{label.capitalize()}: {name_some(names, 8)}.")
        return " ".join(sentences)

    @property
    def rejections(self) -> list[str]:
        """A line for each scheme that is outside or open, with the reason and the next step."""
        rejected = [name for name, each in self.judgements.items() if each.grade in ("outside", "open")]
        return [f"{name}: {self.accuracy(name)} {self.next_step(name)}" for name in rejected]

    @property
    def untested(self) -> str:
        phrases = not_tested(self.results)
        return f"Not tested: {'; '.join(phrases)}." if phrases else ""

    def worst_slice(self, scheme: str) -> str:
        worst = worst_slice_of(scheme, self.results)
        return f"`{worst[0]}`, with KL {with_interval(worst[1])}." if worst else ""

    def accuracy(self, scheme: str) -> str:
        """Says what grade a scheme has, and what that rests on."""
        judgement = self.judgements.get(scheme)
        if scheme == self.results.reference:
            return "It is the reference for accuracy."
        if not judgement or judgement.grade == "unchecked":
            return "Its accuracy is unchecked."
        if judgement.grade == "shown" and not judgement.deciding:
            return "It has the reference's weights, and so its accuracy."
        reason = describe_criterion(judgement.deciding) if judgement.deciding else "no task can tell"
        sentences = [f"It is {_GRADES[judgement.grade]}: {reason}."]
        if judgement.closeness == "near-identical":
            sentences.append("Its answers are near-identical to the reference's.")
        elif judgement.closeness == "changed":
            sentences.append("Its answers are changed.")
        if judgement.grade == "no-loss-found":
            sentences.append(self.next_step(scheme))
        return " ".join(sentences)

    def next_step(self, scheme: str) -> str:
        """Says what is left of a scheme's accuracy: what would settle it, what could be missed, or what to try."""
        judgement = self.judgements[scheme]
        if judgement.grade == "open":
            return _what_would_settle(judgement, self.results)
        if judgement.grade == "no-loss-found":
            return f"Too few items to decide: {'; '.join(map(describe_criterion, judgement.undecided))}."
        if judgement.grade == "outside":
            return _likely_cause(scheme, self.results) or self._what_to_try(scheme)
        return ""

    def _what_to_try(self, name: str) -> str:
        """Names a scheme that this run shows to keep the budget, or else a recipe that it has not tried."""
        plan, sizes = self.results.plan, self.results.sizes
        kept = [other for other, each in self.judgements.items() if each.grade in ("shown", "no-loss-found")]
        if kept := [other for other in kept if plan.scheme(other).is_quantized and other in sizes]:
            smallest = sizes[kept].idxmin()
            return f"`{smallest}` keeps the budget, in {format_bytes(sizes[smallest])}."
        better = "gptq" if (plan.scheme(name).weights.stored_bits or 8) < _FEW_BITS else "smoothquant"
        tried = {other.weights.method for other in plan.schemes}
        untried = [f"`{method}`" for method in (better, AUTO) if method not in tried]
        return f"Try {' or '.join(untried)}." if untried else "Try `auto` with more `bits`, or a lower budget."

    def warning(self, name: str) -> str:
        """Says why a scheme should not be shipped as it is, if the accuracy budget says so."""
        budget, grade = self.decision.budget, self.decision.grades.get(name)
        if budget and grade in ("outside", "open"):
            return f"Warning: {name} is {_GRADES[grade]}, {budget.describe()}. {self.next_step(name)}"
        return ""


def describe_scheme(results: Results, name: str) -> str:
    """Says what a scheme is, with the server settings that its entry adds to the study's."""
    scheme = results.plan.scheme(name)
    shared = results.study.engine_args | results.study.env
    settings = scheme.settings.flags | scheme.settings.env
    added = [f"{key}={value}" for key, value in settings.items() if shared.get(key) != value]
    return f"{scheme.summary}; with {', '.join(added)}" if added else scheme.summary


def describe_calibration(scheme: Scheme) -> str:
    text = scheme.calibration
    return f"{text.samples} samples of {text.length} tokens of {Path(text.source).name}" if text else ""


def _gain(pick: Pick, key: VariantKey, other: VariantKey | None) -> str:
    contest = pick.contest
    if gain := pick.gain(key, other):
        size = in_unit(gain.value, "x") if contest.goal == "memory" else with_interval(gain, "x")
        but = ", which misses the SLO" if other in contest.missing_slo else ""
        return f"{size} {GAINS[contest.goal]} {other}{but}."
    if contest.goal == "fit":
        return ""
    if other in contest.missing_slo:
        return f"{other} meets the SLO at no load that was tried."
    return f"It was not timed at the load of {other}." if other else ""


def _closeness(pick: Pick, key: VariantKey) -> str:
    if pick.contest.goal != "fit" or pick.outcome == "keep":
        return ""
    if not (kl := pick.contest.kl):
        return "No KL was measured, so this is only the search's choice for the size."
    items = f"the {len(kl.tokens):,} items of {kl.task} that every scheme read"
    return f"KL {with_interval(kl.mean(key.scheme))} from the reference, on {items}."


def _speed(results: Results, pick: Pick, key: VariantKey) -> str:
    if not (workload := pick.contest.workload):
        return ""
    milliseconds, tokens = (results.value(key, workload, name) for name in ("median_e2el_ms", "output_throughput"))
    return f"{number(milliseconds)} ms a request and {number(tokens)} tokens/s at `{workload.name}`."


def _capacity(results: Results, pick: Pick, key: VariantKey) -> str:
    """Says what rate one server held. Only a confirmed rate gives a number of replicas."""
    if not (capacity := pick.contest.capacities.get(key)):
        return ""
    has_slo = capacity.slo.ttft_ms or capacity.slo.tpot_ms
    if not (held := capacity.confirmation):
        none = "No rate is confirmed at this SLO" if has_slo else "No rate is confirmed"
        if pick.contest.goal != "cost":
            return f"{none}."
        remedy = "a search for its rate, at this `slo` and with enough `confirm_seconds`"
        return f"{none}, so no replicas are counted. For a count, run the study with {remedy}."
    offered = f"One server held {number(held.rate)} requests/s for {held.seconds:.0f} s and {held.requests:,} requests"
    if has_slo:
        sentences = [f"{offered}, with {with_interval(held.attainment, 'share')} within the SLO."]
    else:
        sentences = [f"{offered} with a bounded queue. No `slo` was given, so that says nothing of latency."]
    replicas = pick.contest.replicas
    if key in replicas:
        cost = replicas[key] * results.server_price(key)
        sentences.append(f"Replicas: {replicas[key]:,}" + (f", at {number(cost)} an hour." if cost else "."))
        if capacity.longer > 1:
            sentences.append(f"That counts its answers, which are {in_unit(capacity.longer, 'x')} as long.")
        if pick.against in replicas and pick.against != key:
            sentences.append(f"{pick.against} needs {replicas[pick.against]:,}.")
    return " ".join(sentences)


def _size(results: Results, key: VariantKey, against: list[VariantKey]) -> str:
    """Gives the weights' size and, on a CPU, the peak. On a GPU the KV cache fills whatever the weights leave."""
    variants = results.variants.set_index(["scheme", "mode"]).loc[[key, *against]]
    columns = {"of weights": "weight_bytes"} | ({} if results.machine.gpus else {"at its peak": "peak_bytes"})
    sizes = {noun: list(map(format_bytes, variants[column].dropna())) for noun, column in columns.items()}
    return " ".join(f"{' against '.join(texts)} {noun}." for noun, texts in sizes.items() if texts)


def describe_criterion(criterion: Criterion) -> str:
    if math.isnan(criterion.interval.value):
        return f"{criterion.task} gives no {criterion.measure} (the reference scores nothing to compare with)"
    if criterion.measure == "recovery":
        return f"recovery {with_interval(criterion.interval, '%')} on {criterion.task}"
    if criterion.measure == "length_ratio":
        return f"answers {with_interval(criterion.interval, 'x')} as long as the reference's on {criterion.task}"
    if behaviour := BEHAVIOURS.get(criterion.measure):
        change = f"{with_interval(criterion.interval, 'share')} of the requests of {criterion.task}"
        return f"against the reference, how often it {behaviour.does} changes by {change}"
    if criterion.measure == "decode_kl":
        return f"KL {with_interval(criterion.interval)} between what it generates and what it then reads back"
    where = f"the slice `{criterion.slice}` of {criterion.task}" if criterion.slice else criterion.task
    return f"KL {with_interval(criterion.interval)} on {where}"


def worst_slice_of(scheme: str, results: Results) -> tuple[str, Interval] | None:
    return next(filter(None, map(worst_slice, results.own_answers(scheme))), None)


def _what_would_settle(judgement: Judgement, results: Results) -> str:
    """Says what an open scheme needs: more items of a task that has enough, a larger task, or another budget."""
    criterion = judgement.deciding
    entries = {task.task: task.entry for scores in results.scores.values() for task in scores.tasks}
    grows = entries[criterion.task] in results.plan.auto_entries if criterion else results.plan.auto_entries
    setting = "`accuracy_seconds`" if grows else "`limit`"
    if judgement.lacks == "right answers":
        return "Only a task with right answers can say whether that change does harm: add one to `tasks`."
    if judgement.lacks:
        return f"More requests would settle it: raise {setting}."
    if not criterion or criterion.status != "undecided":
        return "Running the study with this budget would finish its scoring, and settle it."
    needed = criterion.items_needed
    if needed and criterion.available and needed <= criterion.available:
        return f"About {needed:,} of that task's {criterion.available:,} items would settle it: raise {setting}."
    return f"It needs more items: raise {setting} if that task has more, or add a longer `log` or a larger task."


def thinking_changes(results: Results, scheme: str) -> list[str]:
    """Returns a sentence for each task in which the scheme clearly thinks longer or shorter than the reference."""
    rows = results.figures.query("metric == 'thinking_ratio' and scheme == @scheme and (low > 1 or high < 1)")
    return [
        f"In `{row.workload}`, {scheme} thinks {with_interval(row, 'x')} as long as {results.reference}. "
        "No speedup includes that."
        for row in rows.itertuples()
    ]


def _likely_cause(name: str, results: Results) -> str:
    """Says what is wrong with a scheme, where that is something other than the rounding of its weights."""
    for task in results.own_answers(name):
        assert task.own
        if count := task.own.other_prompts:
            return f"It makes another prompt of {count:,} of {len(task.items):,} requests: check its chat template."
        if task.own.would_not_end >= max(2, task.own.ended / 2):
            return "It would not end where the reference ends: check the weights of its end-of-sequence token."
    scheme, reference = results.plan.scheme(name), results.plan.scheme(results.reference or name)
    if not scheme.is_quantized:
        return "Its weights are not quantized, so check its files, its dtype and its server's settings."
    if scheme.settings.kv_cache_dtype != reference.settings.kv_cache_dtype:
        return f"Check its KV cache, which is `{scheme.settings.kv_cache_dtype}`."
    return ""


def not_tested(results: Results) -> list[str]:
    if not results.plan.tasks:
        return ["accuracy (the study has no `tasks`)"]
    requests = results.own_answers(results.reference)
    phrases = [] if results.study.log else ["your own requests (give a `log`)"]
    phrases += results.plan.untested_phrases
    phrases += [phrase for task in requests for phrase in _beyond(task, results)]
    if not requests:
        phrases.append("the model's own answers, through its chat template and tool parser")
    if not any(is_right_or_wrong(metric) for _, metric in results.leading_metrics()):
        phrases.append("any task with right answers")
    return phrases


def _beyond(score: TaskScore, results: Results) -> Iterator[str]:
    """Lists what a set of requests leaves untested."""
    answers = score.own
    assert answers
    task = next(task for task in results.plan.tasks if task.name == score.task)
    if not answers.is_users:
        yield f"prompts of over {task.input_tokens:,} tokens"
    if refused := answers.asked - len(score.items):
        yield f"{format_count(refused, 'request')} that the reference refused, as too long or malformed"
    if answers.ended < len(score.items):
        yield f"answers past their first {task.max_gen_tokens:,} tokens"
    if not answers.ended:
        yield "whether answers end"
    if unseen := [name for name in answers.sizes if name not in slice_counts(score)]:
        yield f"the slices {name_some(unseen)}"
