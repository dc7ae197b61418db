"""This module words a run's decision, for the terminal, the page, the model card, the index and verdict.json."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quantstudy.analysis.accuracy import is_right_or_wrong
from quantstudy.analysis.budget import Judgement, passes_on_kl
from quantstudy.analysis.closeness import BEHAVIOURS, NEAR_IDENTICAL, slice_counts, worst_slice
from quantstudy.analysis.criteria import Criterion
from quantstudy.analysis.decision import Decision, Pick
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import is_from_log
from quantstudy.report.deploying import describe_change, server_of
from quantstudy.report.wording import GRADES, describe_task, in_unit, is_too_wide, name_some, number, with_interval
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
    "cost": "the requests/s per device of",
    "throughput": "the throughput of",
    "latency": "as fast as",
    "memory": "smaller in weights than",
}
_LOADS = {"on-the-fly": ", quantized while loading", "checkpoint": ", from a saved checkpoint"}
_AHEAD = {"cost": "may be cheaper", "throughput": "may be faster", "latency": "may be faster", "memory": "are smaller"}
_BETTER = {"throughput": "as fast", "latency": "as fast", "memory": "smaller in weights"}
_MODES = {"eager": "without torch.compile", "graphs": "in CUDA graphs", "compiled": "with torch.compile"}
_MISSED = {"outside": "outside the accuracy budget", "open": "accuracy undecided", "unchecked": "accuracy not checked"}
_AMONG_EQUALS = " Of weights of one size, the faster wins, unless its peak is far higher."
_SIZE_FIRST = (
    "This goal takes the least KL within the size, even outside the accuracy budget. "
    "The other goals keep that budget, and ignore the size."
)
_HEADLINES = {
    "switch": "Serve {best}",
    "narrow": "Serve {best}, which is probably better than {against}",
    "tie": "No clear difference: serve {best}, or keep {against}",
    "keep": "Keep {best}",
    "no reference": "{best} leads, with no reference to compare with",
    "none": "No variant qualifies",
}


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
            if pick.contest.goal == "cost" and pick.best and pick.best not in pick.contest.replicas:
                headline += "; its cost is not established"
            if pick.best in pick.contest.missing_slo:  # only the pick for a size can
                headline += "; it misses the SLO"
            if pick.best and self.decision.grades.get(pick.best.scheme) == "outside":  # likewise
                headline += "; it is outside the accuracy budget"
            goals.append(GoalAdvice(pick, GOALS[pick.contest.goal], headline, self._facts(pick)))
        return goals

    @property
    def lead(self) -> GoalAdvice | None:
        """The goal that matters most."""
        return min(self.goals, key=lambda goal: list(GOALS).index(goal.pick.contest.goal), default=None)

    def _facts(self, pick: Pick) -> dict[str, str]:
        if pick.best:
            facts = self._about(pick, pick.best)
        else:
            reasons = [f"{name} ({'; '.join(conditions)})" for name, conditions in self.missed(pick).items()]
            facts = {"Why": f"{name_some(reasons, 8) or 'None was measured'}."}
        if safest := pick.safest:
            gain = _gain(pick, safest, pick.against)
            facts["Closer"] = f"{safest} changes the answers less, with a KL under {NEAR_IDENTICAL:g}. {gain}"
        if hopeful := pick.hopeful:
            facts["May be better"] = f"{hopeful}: {_gain(pick, hopeful, pick.best)} {self.accuracy(hopeful.scheme)}"
        return {label: text.strip() for label, text in facts.items() if text.strip()}

    def _about(self, pick: Pick, key: VariantKey) -> dict[str, str]:
        results = self.results
        others = [other for other in (pick.against, pick.fair_baseline) if other and other.scheme != key.scheme]
        said = None if pick.contest.goal == "fit" else pick.against  # whose tie the headline tells
        ties = [other for other in pick.ties if other != said or other.scheme == key.scheme]
        peaks = pick.contest.peaks  # which may differ where the weights are equal
        tied = [f"{tie}, at a peak of {format_bytes(peaks[tie])}" if tie in peaks else str(tie) for tie in ties]
        return {
            "What it is": f"{describe_scheme(results, key.scheme)}, {_MODES[key.mode]}.",
            "Your command": describe_change(results, key),
            "Closeness": _closeness(results, pick, key),
            "Gain": " ".join(_gain(pick, key, other) for other in others),
            "Why": self._why(pick, key),
            "Speed": _speed(results, pick, key),
            "Capacity": _capacity(results, pick, key),
            "Size": _size(results, key, others[:1]),
            "But": _lower_peak(results, peaks, key),
            "Other goals": self._at_other_goals(pick, key),
            "Accuracy": " ".join([self.accuracy(key.scheme, key.mode), *thinking_changes(results, key.scheme)]),
            "Worst on": self.worst_slice(key.scheme),
            "Tied with": f"{name_some(tied)}.{_AMONG_EQUALS if peaks else ''}" if tied else "",
        }

    def _why(self, pick: Pick, key: VariantKey) -> str:
        """Says why the pick is not a scheme that a chart may show ahead of it."""
        merits, grades = pick.contest.merits, self.decision.grades
        if pick.contest.goal == "fit":
            is_outside = grades.get(key.scheme) == "outside"
            return _SIZE_FIRST if is_outside else ""
        ahead = sorted((other for other in merits if merits[other] > merits[key]), key=merits.__getitem__)
        passed_over = defaultdict(list)
        for name, other in reversed({other.scheme: other for other in ahead if other.scheme != key.scheme}.items()):
            if other in pick.contest.missing_slo:
                passed_over["too slow for the SLO"].append(name)
            elif other in pick.ties:
                is_less_sure = grades[name] == "no-loss-found"
                passed_over["about level" + ", with weaker evidence of accuracy" * is_less_sure].append(name)
            elif grades[name] in _MISSED:
                passed_over[f"{GRADES[grades[name]]} in accuracy"].append(name)
        if passed_over:
            clauses = [f"{name_some(names)} {'are' if names[1:] else 'is'} {why}" for why, names in passed_over.items()]
            return f"Others {_AHEAD[pick.contest.goal]}, but {'; '.join(clauses)}."
        if pick.contest.goal == "cost" and pick.hopeful:
            return "No other scheme needs fewer replicas at this rate."
        if pick.contest.goal == "cost" and any(search.is_skipped for search in self.results.searches):
            return "The variants that could no longer win were not load-tested."
        return "No other scheme does better." if pick.outcome == "keep" and len(self.results.schemes) > 1 else ""

    def _at_other_goals(self, pick: Pick, key: VariantKey) -> str:
        """Holds the pick against the best for each other goal, where that is clearly better."""
        if not self.results.workloads:
            return "Its speed was not measured."
        costs = []
        for other in self.decision.picks:
            contest, best = other.contest, other.best
            if other is pick or contest.goal in ("fit", "cost") or not best:
                continue
            gain = other.gain(best, key) if key in contest.merits else None
            heaviest = self.results.heaviest
            if not gain and contest.goal == "throughput" and heaviest:  # no rate was searched for the pick
                ratio = self.results.scale(heaviest).work.speedup(best, key)
                gain = ratio.interval if ratio else None
            if gain and gain.low > 1:
                costs.append(f"For {contest.goal}, {best} is {in_unit(gain.value, 'x')} {_BETTER[contest.goal]}.")
        return " ".join(costs)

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
        untimed = [name for name in grades if name not in {key.scheme for key in pick.contest.merits}]
        return missed | {name: [_MISSED["outside"]] for name in untimed if grades[name] == "outside"}

    @property
    def budget(self) -> str:
        """What the budget is, and which schemes have each grade."""
        results, budget = self.results, self.decision.budget
        if not results.plan.tasks:
            return "Accuracy was not measured, so it rules nothing out."
        if not budget:
            return "There is no accuracy budget, so accuracy rules nothing out."
        sentences = [f"The accuracy budget asks for {budget.describe()}, with 95% confidence."]
        if passes_on_kl("near-identical", budget) and results.own_answers(results.reference):
            sentences.append(
                f"A scheme with a KL under {NEAR_IDENTICAL:g} need not prove that recovery: "
                "it passes unless it clearly misses a part of the budget."
            )
        if not budget.recovery:
            sentences.append("It cannot judge a task whose answers are generated.")
        for grade, label in GRADES.items():
            if names := [name for name, each in self.judgements.items() if each.grade == grade]:
                sentences.append(f"{label.capitalize()}: {name_some(names, 8)}.")
        return " ".join(sentences)

    @property
    def rejections(self) -> list[str]:
        """A line for each scheme that is outside the budget or undecided, with the reason."""
        rejected = [name for name, each in self.judgements.items() if each.grade in ("outside", "open")]
        return [f"{name}: {self.accuracy(name)} {self.remedy(name)}".strip() for name in rejected]

    @property
    def untested(self) -> str:
        phrases = not_tested(self.results)
        return f"Not tested: {'; '.join(phrases)}." if phrases else ""

    def accuracy(self, scheme: str, mode: str | None = None) -> str:
        """Gives a scheme's grade and its one reason. With a mode, it also says if another mode was scored."""
        judgement, reference = self.judgements.get(scheme), self.results.reference
        if scheme == reference:
            return "It is the reference, which the others are compared with."
        if not judgement or judgement.grade == "unchecked":
            return "Not checked."
        sentence = f"{GRADES[judgement.grade].capitalize()}: {_reason(judgement, str(reference))}."
        if mode and (other := scored_otherwise(self.results, VariantKey(scheme, mode))):
            return f"{sentence} That was measured {_MODES[other]}, and this mode may differ."
        return sentence

    def remedy(self, scheme: str) -> str:
        """Says what would decide a scheme, or what is wrong with one that is outside the budget, if that is known."""
        judgement = self.judgements[scheme]
        if judgement.grade == "open":
            return _what_would_settle(judgement, self.results)
        return _likely_cause(scheme, self.results) if judgement.grade == "outside" else ""

    def worst_slice(self, scheme: str) -> str:
        if not (worst := worst_slice_of(scheme, self.results)):
            return ""
        name, kl = worst
        return f"Requests of the kind `{name}`" + ("." if is_too_wide(kl, "nats") else f": KL {with_interval(kl)}.")

    def warning(self, name: str) -> str:
        """Says why a scheme should not be shipped as it is, if the accuracy budget says so."""
        budget, grade = self.decision.budget, self.decision.grades.get(name)
        if not (budget and grade in ("outside", "open")):
            return ""
        return f"Warning about {name}. {self.accuracy(name)} The budget asks for {budget.describe()}."


def chart_labels(results: Results) -> dict[str, str]:
    """Names each scheme for a chart or its title. One that the accuracy budget rules out bears its grade."""
    grades = results.decision.grades
    return {
        name: f"{name} ({GRADES[grades[name]]})" if grades.get(name) in ("outside", "open") else name
        for name in results.schemes
    }


def scored_otherwise(results: Results, key: VariantKey) -> str | None:
    """The mode in which the variant's scheme was scored, if that is not the variant's own."""
    scores = results.scores.get(key.scheme)
    is_reference = results.plan.predicts_like_reference(key.scheme)
    return scores.mode if scores and scores.mode != key.mode and not is_reference else None


def describe_scheme(results: Results, name: str) -> str:
    """Says what a scheme is, with the server settings that its entry adds to the study's."""
    scheme = results.plan.scheme(name)
    shared = results.study.engine_args | results.study.env
    settings = scheme.settings.flags | scheme.settings.env
    added = [f"{key}={value}" for key, value in settings.items() if shared.get(key) != value]
    twins = [other for other in results.plan.schemes if other.summary == scheme.summary]
    loading = _LOADS.get(scheme.weights.load, "") if len({each.weights.load for each in twins}) > 1 else ""
    steps = []
    if scheme.weights.search:
        steps.append("a search chose the formats by their predicted KL, and GPTQ rounded the weights")
    if scheme.weights.is_rotated:
        steps.append("a Hadamard rotation is folded in")
    if scheme.weights.is_rotated and scheme.source.shape.is_tied:
        steps.append("the head is stored apart from the embeddings")
    making = f" ({'; '.join(steps)})" if steps else ""
    return f"{scheme.summary}{making}{loading}" + (f"; with {', '.join(added)}" if added else "")


def describe_calibration(scheme: Scheme) -> str:
    if not (text := scheme.calibration):
        return ""
    source = "built-in conversations, which no task holds" if text.source == BUILTIN else Path(text.source).name
    if is_from_log(text):
        source = "text that includes conversations of the log, which are held out from judging"
    return f"{text.samples} samples of {text.length} tokens of {source}"


def _gain(pick: Pick, key: VariantKey, other: VariantKey | None) -> str:
    contest = pick.contest
    if gain := pick.gain(key, other):
        size = in_unit(gain.value, "x") if contest.goal == "memory" else with_interval(gain, "x")
        estimated = "By short tests, an estimated " if contest.capacities and contest.goal != "memory" else ""
        but = ", which misses the SLO" if other in contest.missing_slo else ""
        return f"{estimated}{size} {GAINS[contest.goal]} {other}{but}."
    if contest.goal == "fit":
        return ""
    if other in contest.missing_slo:
        return f"{other} meets the SLO at no load that was tried."
    return f"It was not timed at the load of {other}." if other else ""


def _closeness(results: Results, pick: Pick, key: VariantKey) -> str:
    """Says what the pick for a size loses: its KL, and each task's recovery where it has answered enough items."""
    if pick.contest.goal != "fit" or pick.outcome == "keep":
        return ""
    if not (kl := pick.contest.kl):
        return "No KL was measured, so this is only the search's choice for the size."
    items = f"{len(kl.tokens):,} items of {describe_task(kl.task)}"
    kept = [
        f"{with_interval(row, '%')} on {describe_task(task.task)}"
        for task, metric in results.leading_metrics()
        for row in results.pick(task.task, f"recovery_{metric.name}").itertuples()
        if row.scheme == key.scheme and not is_too_wide(row, "%")
    ]
    losses = f"Of that model's scores it keeps {name_some(kept, 5)}." if kept else ""
    return f"KL {with_interval(kl.mean(key.scheme))} from {results.reference}, on {items}. {losses}"


def _speed(results: Results, pick: Pick, key: VariantKey) -> str:
    if not (workload := pick.contest.workload):
        return ""
    milliseconds, tokens = (results.value(key, workload, name) for name in ("median_e2el_ms", "output_throughput"))
    measured = f"A request took {number(milliseconds)} ms, and the server wrote {number(tokens)} tokens/s."
    drift = " The machine's speed changed during the study, so compare variants by their speedups."
    return measured + drift * results.has_drifted(workload)


def _capacity(results: Results, pick: Pick, key: VariantKey) -> str:
    """Says what rate one server held. Only a confirmed rate gives a number of replicas."""
    if not (capacity := pick.contest.capacities.get(key)):
        return ""
    has_slo = capacity.slo.ttft_ms or capacity.slo.tpot_ms
    if not (held := capacity.confirmation):
        none = "No rate is confirmed at this SLO" if has_slo else "No rate is confirmed"
        if pick.contest.goal != "cost":
            return f"{none}." if capacity.search else f"{none}, since none was searched for."
        remedy = "a search for its rate, at this `slo` and with enough `confirm_seconds`"
        return f"{none}, so no replicas are counted. For a count, run the study with {remedy}."
    offered = f"One server held {number(held.rate)} requests/s for {held.seconds:.0f} s and {held.requests:,} requests"
    if has_slo:
        sentences = [f"{offered}, with {with_interval(held.attainment, 'share')} within the SLO."]
    else:
        sentences = [f"{offered} with a bounded queue. No `slo` was given, so that says nothing of latency."]
    sentences.append("It may hold more.")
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
    if not (proof := results.proof(key)):
        return ""
    theirs = {other.scheme: found.weight_bytes for other in against if (found := results.proof(other))}
    rivals = [f", against {format_bytes(size)} for {name}" for name, size in theirs.items()]
    sentences = [f"{format_bytes(proof.weight_bytes)} of weights{''.join(rivals)}."]
    if results.plan.scheme(key.scheme).weights.search and proof.layers:  # whose label counts only its layers
        bits = results.variants.set_index(["scheme", "mode"]).loc[key, "bits_per_weight"]
        sentences.append(f"That is {bits:.2f} bits for each weight of the original, with the embeddings and the head.")
    if not results.machine.gpus and (peak := results.peak_bytes(key)) and proof.kv_cache_tokens:
        sentences.append(f"It peaked at {format_bytes(peak)}, with a KV cache of {proof.kv_cache_tokens:,} tokens.")
        if gibibytes := server_of(results, key).deploying.env.get("VLLM_CPU_KVCACHE_SPACE"):
            sentences.append(f"Its command gives that cache {gibibytes} GiB, so allow for that much more.")
    return " ".join(sentences)


def _lower_peak(results: Results, peaks: dict[VariantKey, int], key: VariantKey) -> str:
    """Says so if the smallest weights save no memory, as where a small model's are the lesser part of its server."""
    if key not in peaks or key.scheme == results.reference:
        return ""
    lower = [other for other in peaks if other.scheme == results.reference and peaks[other] < peaks[key]]
    return f"{lower[0]} peaks lower, at {format_bytes(peaks[lower[0]])}." if lower else ""


def _reason(judgement: Judgement, reference: str) -> str:
    if judgement.lacks == "conversations":
        return "it has not answered enough requests of each kind"
    if judgement.lacks == "right answers":
        return "it changes the answers, and no task with right answers says whether that does harm"
    if not judgement.deciding:
        return f"it has the weights of {reference}" if judgement.grade == "shown" else "no task can tell"
    reason = _describe_criterion(judgement.deciding, reference)
    if judgement.grade == "no-loss-found":
        tasks = dict.fromkeys(describe_task(criterion.task) for criterion in judgement.undecided)
        return f"{reason}, but there were too few items to tell on {name_some(list(tasks))}" if tasks else reason
    if judgement.closeness == "near-identical" and judgement.grade == "shown" and judgement.deciding.measure == "kl":
        return f"{reason}, which is next to no change"
    return reason


def _describe_criterion(criterion: Criterion, reference: str) -> str:
    interval, task = criterion.interval, describe_task(criterion.task)
    if math.isnan(interval.value):
        return f"{reference} scores nothing on {task}, so there is nothing to compare with"
    if criterion.measure == "recovery":
        return f"it keeps {_figure(interval, '%')} of the score of {reference} on {task}"
    if criterion.measure == "length_ratio":
        return f"its answers to {task} are {with_interval(interval, 'x')} as long as those of {reference}"
    if behaviour := BEHAVIOURS.get(criterion.measure):
        least = max(0, interval.low, -interval.high)
        how = f"{'more' if interval.value > 0 else 'less'} often than that of {reference}"
        return f"its answer to {task} {behaviour.does} {how}, by at least {100 * least:.0f} in 100 requests"
    kl = _figure(interval, "nats")
    if criterion.measure == "decode_kl":
        return f"its decoding disagrees with its own prefill of the same tokens, by a KL of {kl}"
    kind = f" of the kind `{criterion.slice}`" if criterion.slice else ""
    return f"its KL from {reference} is {kl} on {task}{kind}"


def _figure(interval: Interval, unit: str) -> str:
    """Writes a figure for a sentence. Of one that is known too roughly to act on, it gives only the range."""
    if is_too_wide(interval, unit):
        return f"anywhere from {in_unit(interval.low, unit)} to {in_unit(interval.high, unit)}"
    return with_interval(interval, unit)


def worst_slice_of(scheme: str, results: Results) -> tuple[str, Interval] | None:
    return next(filter(None, map(worst_slice, results.own_answers(scheme))), None)


def _what_would_settle(judgement: Judgement, results: Results) -> str:
    """Says what an open scheme needs: more items of a task that has enough, a larger task, or another budget."""
    criterion = judgement.deciding
    entries = {task.task: task.entry for scores in results.scores.values() for task in scores.tasks}
    grows = entries[criterion.task] in results.plan.auto_entries if criterion else results.plan.auto_entries
    setting = "`accuracy_seconds`" if grows else "`limit`"
    if judgement.lacks == "right answers":
        return "Add such a task to `tasks`."
    if judgement.lacks:
        return f"More requests would settle it: raise {setting}."
    if not criterion or criterion.status != "undecided":
        return "Running the study with this budget would finish its scoring, and settle it."
    needed, available = criterion.items_needed, criterion.available
    if not available:
        return f"More items may settle it: raise {setting}."
    if needed and needed <= available:
        return f"About {needed:,} of that task's {available:,} items would settle it: raise {setting}."
    return f"It lies so near the limit that settling it would take more than that task's {available:,} items."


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
            return "It would not stop where the reference does: check the weights of its end-of-sequence token."
    scheme, reference = results.plan.scheme(name), results.plan.scheme(results.reference or name)
    if scheme.settings.kv_cache_dtype != reference.settings.kv_cache_dtype:
        return f"Check its KV cache, which is `{scheme.settings.kv_cache_dtype}`."
    if not scheme.is_quantized:
        return "Its weights are not quantized, so check its files, its dtype and its server's settings."
    return ""


def not_tested(results: Results) -> list[str]:
    if not results.plan.tasks:
        return ["accuracy (the study has no `tasks`)"]
    requests = results.own_answers(results.reference)
    phrases = [] if results.study.log else ["your own requests (give a `log`)"]
    phrases += results.plan.untested_phrases
    phrases += [phrase for task in requests for phrase in _beyond(task, results)]
    if not requests:
        phrases.append("whole requests, through the chat template and the tool parser")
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
        longer = answers.behaviours.get("tool_call_agreement", []) + answers.behaviours.get("valid_json_rate", [])
        exception = ", or twice that for calls and JSON" if any(value is not None for value in longer) else ""
        yield f"answers past their first {task.max_gen_tokens:,} tokens{exception}"
    if not answers.ended:
        yield "whether answers end"
    if unseen := [name for name in answers.sizes if name not in slice_counts(score)]:
        yield f"requests of the kinds {name_some(unseen)}"
