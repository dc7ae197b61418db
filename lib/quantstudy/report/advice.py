"""This module words a run's decision, for the terminal, the page, the model card, the index and verdict.json."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from quantstudy.analysis.accuracy import is_right_or_wrong
from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.closeness import BEHAVIOURS, slice_counts, worst_slice
from quantstudy.analysis.criteria import Criterion
from quantstudy.analysis.decision import Decision, Pick
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.fields import AUTO
from quantstudy.config.tasks import Budget
from quantstudy.report.deploying import describe_change
from quantstudy.report.wording import in_unit, name_some, number, with_interval
from quantstudy.runs.records import TaskScore, VariantKey
from quantstudy.units import format_bytes, format_count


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
_HEADLINES = {
    "switch": "Serve {best}",
    "narrow": "Serve {best}, though as the best of many it may lead by luck",
    "tie": "No clear difference: serve {best}, or keep {against}",
    "keep": "Keep {best}",
    "no reference": "{best} leads, with no reference to compare with",
    "none": "No variant qualifies",
}
_GRADES = {
    "shown": "Shown within it",
    "no-loss-found": "Not shown to be outside it",
    "open": "Open",
    "outside": "Outside",
    "unchecked": "Unchecked",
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
            goals.append(GoalAdvice(pick, GOALS[pick.contest.goal].name, headline, self._facts(pick)))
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
        ties = [str(other) for other in pick.ties if other != pick.against and other.scheme != key.scheme]
        grades = {each.grade for name, each in self.judgements.items() if not results.plan.scheme(name).is_control}
        why = "No other scheme that qualifies does better." if pick.outcome == "keep" else ""
        return {
            "What it is": f"{describe_scheme(results, key.scheme)}, {_MODES[key.mode]}.",
            "Your command": describe_change(results, key),
            "Gain": " ".join(_gain(pick, key, other) for other in others),
            "Why": "Every other scheme is outside the accuracy budget." if grades == {"outside"} else why,
            "Speed": _speed(results, pick, key),
            "Capacity": _capacity(results, pick, key),
            "Size": _size(results, key, others[:1]),
            "Accuracy": " ".join([self.accuracy(key.scheme), *thinking_changes(results, key.scheme)]),
            "Worst slice": self.worst_slice(key.scheme),
            "Tied with": f"{name_some(ties)}." if ties else "",
        }

    def missed(self, pick: Pick) -> dict[str, list[str]]:
        """Lists the conditions that each candidate missed, for a goal at which nothing qualifies."""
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
        variants = defaultdict(list)
        for name, conditions in self.missed(pick).items():
            variants["; ".join(conditions)].append(name)
        sentences = [f"{why[:1].upper()}{why[1:]}: {name_some(names, 12)}." for why, names in variants.items()]
        return " ".join(sentences) or "None was measured."

    @property
    def budget(self) -> str:
        """What the budget is, and which schemes have each grade."""
        results, budget = self.results, self.decision.budget
        if not results.plan.tasks:
            return "Accuracy was not measured, so it rules nothing out."
        if not budget:
            return "There is no accuracy budget, so accuracy rules nothing out."
        scope = "" if results.own_answers(results.reference) else f" on {_judged_tasks(results, budget)}"
        sentences = [f"The accuracy budget is {budget.describe()}{scope}."]
        for grade, label in _GRADES.items():
            bands = {name: each.closeness for name, each in self.judgements.items() if each.grade == grade}
            names = [f"{name} ({band})" if band and grade != "outside" else name for name, band in bands.items()]
            if names:
                sentences.append(f"{label}: {name_some(names, 8)}.")
        return " ".join(sentences)

    @property
    def rejections(self) -> list[str]:
        """A sentence for each scheme that is outside or open: by what, where it is worst, and any likely cause."""
        sentences = []
        for name, judgement in self.judgements.items():
            if judgement.grade in ("outside", "open") and (deciding := judgement.deciding):
                worst = worst_slice_of(name, self.results) if deciding.measure == "kl" and not deciding.slice else None
                where = f", and {number(worst[1].value)} on its worst slice, `{worst[0]}`" if worst else ""
                is_open = judgement.grade == "open"
                cause = self.next_step(name) if is_open else _likely_cause(name, self.results, judgement)
                sentences.append(f"{name} is {judgement.grade}: {describe_criterion(deciding)}{where}. {cause}".strip())
        return sentences

    @property
    def coverage(self) -> dict[str, str]:
        """What the study's evidence covers, and what it does not."""
        phrases = {"Tested": _tested(self.results), "Not tested": not_tested(self.results)}
        return {label: f"{'; '.join(parts)}." for label, parts in phrases.items() if parts}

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
        if not judgement.deciding:
            if judgement.grade == "shown":
                return "It has the reference's weights, and so its accuracy."
            return "Its accuracy is open: no task gives what the budget limits."
        evidence = describe_criterion(judgement.deciding)
        if judgement.grade == "shown" and judgement.closeness == "near-identical":
            return f"It is near-identical to the reference: {evidence}, and no task rules it out."
        pooled = next((each for each in judgement.criteria if each.measure == "kl" and not each.slice), None)
        is_changed = judgement.closeness == "changed" and pooled != judgement.deciding
        opening = f"Its answers are changed, with {describe_criterion(pooled)}. " if pooled and is_changed else ""
        if judgement.grade == "shown":
            return f"{opening}Its accuracy is shown within the budget: at worst, {evidence}."
        if judgement.grade == "no-loss-found":
            return f"{opening}It is not shown to be outside the budget: {evidence}. {self.next_step(scheme)}"
        return f"{opening}Its accuracy is {judgement.grade}: {evidence}."

    def next_step(self, scheme: str) -> str:
        """Says what is left of a scheme's accuracy: what would settle it, what could be missed, or what to try."""
        judgement = self.judgements[scheme]
        if judgement.grade == "open":
            return _what_would_settle(judgement, self.results)
        if judgement.grade == "no-loss-found":
            return ". ".join(map(_blind_spot, judgement.undecided)) + "."
        if judgement.grade == "outside":
            return _likely_cause(scheme, self.results, judgement) or self._what_to_try(scheme)
        return ""

    def _what_to_try(self, name: str) -> str:
        """Names a scheme that this run shows to keep the budget, or else a recipe that it has not tried."""
        plan, sizes = self.results.plan, self.results.sizes
        if not plan.scheme(name).is_quantized:
            return "Its weights are not quantized, so check that they are the model's, and its dtype."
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
        if budget and grade == "outside":
            return f"Warning: {name} is outside the accuracy budget, {budget.describe()}. {self.next_step(name)}"
        if budget and grade == "open":
            return f"Warning: {name} was not shown to be within the accuracy budget, {budget.describe()}."
        return ""


def describe_scheme(results: Results, name: str) -> str:
    """Says what a scheme is, with the server settings that its entry adds to the study's."""
    scheme = results.plan.scheme(name)
    shared = results.study.engine_args | results.study.env
    settings = scheme.settings.flags | scheme.settings.env
    added = [f"{key}={value}" for key, value in settings.items() if shared.get(key) != value]
    return f"{scheme.summary}; with {', '.join(added)}" if added else scheme.summary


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
    """Says what rate one server held. Only a confirmed rate gives a number of replicas."""
    if not (capacity := pick.contest.capacities.get(key)):
        return ""
    has_slo = capacity.slo.ttft_ms or capacity.slo.tpot_ms
    if not (held := capacity.confirmation):
        none = "No rate is confirmed at this SLO" if has_slo else "No rate is confirmed"
        if pick.contest.goal != "cost":
            return f"{none}."
        searched = "with this `slo` and more `confirm_seconds`" if has_slo else "with more `confirm_seconds`"
        remedy = searched if capacity.search else "with a search for its rate, which `search: false` turns off"
        return f"{none}, so no replicas are counted. For a count, run the study {remedy}."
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


def _judged_tasks(results: Results, budget: Budget) -> str:
    """Names the tasks that the budget covers. One whose answers are generated has no KL."""
    if budget.recovery:
        return "every task"
    scored = [task for scores in results.scores.values() if scores.scheme != results.reference for task in scores.tasks]
    judged = {task.task for task in scored if task.divergence}
    others = list(dict.fromkeys(task.task for task in scored if task.task not in judged and not task.is_member))
    return f"every task but {name_some(others)}, which it cannot judge" if judged and others else "every task"


def describe_criterion(criterion: Criterion) -> str:
    if math.isnan(criterion.interval.value):
        return f"{criterion.task} gives no {criterion.measure} (the reference scores nothing to compare with)"
    if criterion.measure == "recovery":
        return f"recovery {with_interval(criterion.interval, '%')} on {criterion.task}"
    if criterion.measure == "length_ratio":
        return (
            f"its answers on {criterion.task} are {with_interval(criterion.interval, 'x')} as long as the reference's"
        )
    if behaviour := BEHAVIOURS.get(criterion.measure):
        value, low, high = criterion.interval
        size = with_interval(criterion.interval if value >= 0 else Interval(-value, -high, -low), "share")
        often = f"{'more' if value >= 0 else 'less'} often than the reference"
        return f"it {behaviour.does} {often}, by {size} of {criterion.items:,} requests of {criterion.task}"
    if criterion.measure == "decode_kl":
        return f"KL {with_interval(criterion.interval)} between what it generates and what it then reads back"
    where = f"the slice `{criterion.slice}` of {criterion.task}" if criterion.slice else criterion.task
    return f"KL {with_interval(criterion.interval)} on {where}"


def worst_slice_of(scheme: str, results: Results) -> tuple[str, Interval] | None:
    return next(filter(None, map(worst_slice, results.own_answers(scheme))), None)


def _blind_spot(criterion: Criterion) -> str:
    """Says how large a loss an undecided task could have missed."""
    subject = f"The {criterion.items:,} items of {criterion.task}"
    if math.isnan(criterion.interval.low):
        return f"{subject} could have missed any loss"
    if criterion.measure != "recovery":
        return f"{subject} allow a KL of up to {number(criterion.interval.high)}"
    return f"{subject} could have missed a loss of up to {100 - criterion.interval.low:.1f}%"


def _what_would_settle(judgement: Judgement, results: Results) -> str:
    """Says what an open scheme needs: more of a task that has enough, a larger task, or another budget."""
    criterion = judgement.deciding
    if judgement.lacks == "right answers":
        return "Only a task with right answers can say whether that change does harm: add one to `tasks`."
    on_requests = criterion and any(task.is_requests and task.name == criterion.task for task in results.plan.tasks)
    if judgement.lacks or (criterion and on_requests and criterion.status == "undecided"):
        if criterion and not judgement.lacks and criterion.items == criterion.available:
            more = "a longer `log`" if results.study.log else "a `log` of your own"
            return f"All {criterion.items:,} requests are judged, so it needs {more} or another budget."
        return f"More requests would settle it: raise `{'accuracy_seconds' if results.plan.auto_entries else 'limit'}`."
    if not criterion or criterion.status != "undecided":
        return "Running the study with this budget would finish its scoring, and settle it."
    if criterion.measure == "kl":
        return "More positions would help: raise `divergence_tokens`, and the items or time that it may take."
    needed = criterion.items_needed
    if needed and criterion.available and needed <= criterion.available:
        entry = next(task.entry for scores in results.scores.values() if (task := scores.task(criterion.task)))
        remedy = "raise `accuracy_seconds`" if entry in results.plan.auto_entries else "raise `limit`"
        return f"About {needed:,} of that task's {criterion.available:,} items would settle it: {remedy}."
    larger = "a longer text" if criterion.task == "wikitext" else "a large perplexity task such as `wikitext`"
    if not criterion.available:
        return f"More items would help: set `limit: auto`, or add {larger}."
    remedies = f"add {larger}"
    if criterion.measure == "recovery" and criterion.can_resolve and criterion.interval.low > 0:
        remedies += f", or accept a recovery of {math.floor(10 * criterion.interval.low) / 10:g}%, which it shows"
    return f"That task's {criterion.available:,} items are too few to settle it: {remedies}."


def thinking_changes(results: Results, scheme: str) -> list[str]:
    """A sentence for each task in which the scheme clearly thinks longer or shorter than the reference."""
    rows = results.figures.query("metric == 'thinking_ratio' and scheme == @scheme and (low > 1 or high < 1)")
    sentences = []
    for row in rows.itertuples():
        ratio = with_interval(Interval(row.value, row.low, row.high), "x")
        effect = "costs as much as slower tokens" if row.value > 1 else "saves as much as faster tokens"
        sentences.append(
            f"In `{row.workload}`, {scheme} thinks {ratio} as long as {results.reference}. That {effect}, and no "
            "speedup includes it."
        )
    return sentences


def _likely_cause(name: str, results: Results, judgement: Judgement) -> str:
    """Says what is wrong with a scheme, where that is something other than the rounding of its weights."""
    missed = {criterion.measure for criterion in judgement.criteria if criterion.status == "outside"}
    for task in results.own_answers(name):
        assert task.own
        if count := task.own.other_prompts:
            return f"It makes another prompt of {count:,} of {len(task.items):,} requests: check its chat template."
        if task.own.would_not_end >= max(2, task.own.ended / 2):
            ends = f"{task.own.would_not_end:,} of the {task.own.ended:,} answers that the reference ended"
            return f"It would not end {ends}: check the weights of its end-of-sequence token."
    if "kl" not in missed and missed & {"tool_call_agreement", "valid_call_rate", "tool_argument_agreement"}:
        return "It predicts as the reference does, so check its server's tool parser, `tool_call_parser`."
    if "kl" not in missed and "unfinished_rate" in missed:
        return "It predicts its answers' ends, so check which end-of-sequence token its config and tokenizer name."
    ours, theirs = (results.plan.scheme(each).settings for each in (name, results.reference or name))
    if "decode_kl" in missed or ours.kv_cache_dtype != theirs.kv_cache_dtype:
        return f"Check its KV cache, which is `{ours.kv_cache_dtype}`."
    settings = [each.flags | each.env for each in (ours, theirs)]
    differing = [f"`{key}`" for key in settings[0] | settings[1] if settings[0].get(key) != settings[1].get(key)]
    return f"Its server differs from the reference's in {name_some(differing)}." if differing else ""


def _tested(results: Results) -> list[str]:
    """Lists what was asked. The reference has answered all that any scheme has."""
    phrases = []
    for task in results.own_answers(results.reference):
        assert task.own
        kind = "of your requests" if task.own.is_users else "built-in requests"
        slices = f" in {format_count(count, 'slice')}" if (count := len(slice_counts(task))) else ""
        phrases.append(f"up to {len(task.items):,} {kind}{slices}, read and generated")
    tasks = [f"{task.task} ({len(task.items):,})" for task, _ in results.leading_metrics()]
    return [*phrases, f"items of {name_some(tasks, 6)} at most"] if tasks else phrases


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
