"""This module finds the one thing to try after a study, as keys to lay over that study, and how long it may take."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from quantstudy.analysis.accuracy import leading_metric
from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.frames import Results
from quantstudy.config.fields import AUTO
from quantstudy.config.tasks import BUILTIN, LAST_WORD, STANDARD
from quantstudy.paths import COMMAND
from quantstudy.planning.study_file import pinned_study, values_of
from quantstudy.planning.work import calibrating_seconds, forecast_seconds
from quantstudy.redaction import references_in
from quantstudy.report.advice import scored_otherwise
from quantstudy.report.deploying import run_name
from quantstudy.report.wording import GRADES
from quantstudy.runs.folder import FORMAT
from quantstudy.schemes.search import MOST_TRIALS
from quantstudy.units import format_limit

_SERVABLE = ("shown", "no-loss-found")
_FIRST_FORMAT_WITH_STUDY_FILE = 3
_FEW_BITS = 5
_SEARCHING = 1.5  # times as long as calibrating alone
_ONE_MORE_BIT = 1.2  # times the size, at about five bits
_SLO_ROOM = 1.5  # over the times that were measured, since a server that is offered a rate also queues


class NextStep(NamedTuple):
    sentence: str
    keys: dict[str, Any]
    seconds: float  # a rough forecast
    command: str = ""

    def __str__(self) -> str:
        minutes = math.ceil(self.seconds / 60)
        duration = f"{minutes / 60:.1f} hours" if minutes > 100 else f"{minutes} min"
        return f"{self.sentence} It takes roughly {duration}."


def next_step(results: Results) -> NextStep | None:
    """The first step that applies. There is none if the study has decided all that it can."""
    kinds = [_finishing, _checking_accuracy, _meeting_slo, _scoring_picked_mode, _settling, _making_a_better_model]
    step = next((step for kind in kinds for step in kind(results)), None)
    manifest = results.run.manifest
    if not step or manifest.measured_in < _FIRST_FORMAT_WITH_STUDY_FILE:
        return None
    if manifest.published_as and step.keys.keys() & {"schemes", "tasks", "workloads"}:  # whose files it has renamed
        return None
    keys = step.keys | ({} if results.study.output_dir == "runs" else {"output_dir": results.study.output_dir})
    words = [word for key, value in keys.items() for word in ("--set", f"{key}={_as_yaml(value)}")]
    starts_afresh = manifest.published_as or manifest.format != FORMAT
    repeated = results.schemes if starts_afresh or "name" in keys else []
    earlier_work = sum(_measuring_seconds(results, name) for name in repeated)
    command = shlex.join([COMMAND, "study", run_name(results), *words])
    variables = references_in(_written(results))
    sentence = f"{step.sentence} Export {', '.join(variables)} first." if variables else step.sentence
    return NextStep(sentence, step.keys, round(step.seconds + earlier_work), command)


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./][\w./-]*", value) else json.dumps(value)


def _finishing(results: Results) -> Iterator[NextStep]:
    if not results.is_finished:
        yield NextStep("Finish the study, if it is not running.", {}, forecast_seconds(results.plan))


def _checking_accuracy(results: Results) -> Iterator[NextStep]:
    if not results.plan.tasks and any(scheme.is_quantized for scheme in results.plan.ready_schemes):
        seconds = results.study.accuracy_seconds * len(results.plan.ready_schemes) / 4
        yield NextStep("Measure accuracy before you serve a quantized model.", {"tasks": [BUILTIN]}, seconds)


def _meeting_slo(results: Results) -> Iterator[NextStep]:
    """Where nothing meets the SLO, finds one that the reference did meet, at every kind of request."""
    picks = results.decision.picks
    if not picks or any(key not in pick.contest.missing_slo for pick in picks for key in pick.contest.merits):
        return
    samples = results.samples[results.samples["scheme"] == results.reference]
    slowest = samples.groupby("mode")[["ttft_ms", "tpot_ms"]].max()
    if slowest.empty or any(block.refused for block in results.blocks):  # no looser limit mends a refusal
        return
    limits = slowest.loc[slowest["tpot_ms"].idxmin()] * _SLO_ROOM
    earlier = next((load.slo.model_dump(exclude_defaults=True) for load in results.workloads if load.slo), {})
    slo = earlier | {name: _rounded_up(max(limit, _SLO_ROOM * earlier.get(name, 0))) for name, limit in limits.items()}
    keys = _for_all(results, "workloads", "slo", slo)
    sentence = (
        f"This machine cannot meet that SLO. Use a faster one, or allow {slo['ttft_ms']:,} ms to the first token and "
        f"{slo['tpot_ms']:,} ms for each later one, which {results.reference} kept."
    )
    yield NextStep(sentence, keys, results.study.confirm_seconds * len(results.candidates) / 4)


def _scoring_picked_mode(results: Results) -> Iterator[NextStep]:
    for pick in results.decision.picks:
        if (key := pick.best) and scored_otherwise(results, key):
            keys = {"name": f"{results.run.folder.name}-{key.mode}"} | _for_all(results, "schemes", "modes", key.mode)
            yield NextStep(
                f"For {pick.contest.goal}, the pick is {key}, but another mode was scored. Check this one's accuracy.",
                keys,
                0,
            )


def _settling(results: Results) -> Iterator[NextStep]:
    """Gets the evidence that an undecided scheme lacks, if it would then be a pick."""
    decision = results.decision
    fitting = [pick.best for pick in decision.picks if pick.contest.goal == "fit"]
    for name in dict.fromkeys(key.scheme for key in [*fitting, *(pick.hopeful for pick in decision.picks)] if key):
        judgement = decision.judgements.get(name)
        if not judgement or judgement.grade != "open":
            continue
        if judgement.lacks == "right answers":
            tasks = _written(results).get("tasks", [])
            added = [task for task in (LAST_WORD, STANDARD) if {"name": task} not in tasks]
            sentence = f"Add tasks with right answers, to see whether the changes of {name} do harm."
            yield NextStep(sentence, {"tasks": tasks + added}, results.study.accuracy_seconds * len(results.scores) / 2)
        elif seconds := _seconds_to_settle(results, name, judgement):
            spent = sum(task.seconds for task in results.scores[name].tasks)
            allowed = _rounded_up(max(2 * results.study.accuracy_seconds, 4 * (spent + seconds)))
            keys: dict[str, Any] = {"accuracy_seconds": allowed} if results.study.limit == AUTO else {"limit": AUTO}
            criterion = judgement.deciding
            if criterion and criterion.measure == "kl" and not results.own_answers(name):  # positions limit a task's KL
                keys["divergence_tokens"] = 4 * results.study.divergence_tokens
            yield NextStep(f"Score {name} on more items, which may decide it.", keys, 2 * seconds)


def _seconds_to_settle(results: Results, name: str, judgement: Judgement) -> float:
    """The time that the scheme's further items would take. It is 0 if no task that can grow has enough of them."""
    criterion = judgement.deciding
    deciding_score = results.evidence.score(name, criterion.task) if criterion else None
    score = results.own_answers(name)[0] if judgement.lacks else deciding_score
    entry = next((task for task in results.plan.tasks if score and task.name == score.entry), None)
    if not (score and entry and entry.limit in (None, AUTO)):
        return 0
    if score.metrics and leading_metric(score).aggregation == "other":  # a metric of the whole corpus never grows
        return 0
    needed = score.own.covering if judgement.lacks and score.own else criterion and criterion.items_needed
    available = score.available or (criterion and criterion.available) or 0
    if not needed or needed > available or score.asked >= available:
        return 0
    return max(1, score.seconds * (min(2 * max(needed, score.asked), available) / score.asked - 1))


def _making_a_better_model(results: Results) -> Iterator[NextStep]:
    """Where the budget rules out the smallest schemes, asks the search for a better one."""
    plan, grades, sizes = results.plan, results.decision.grades, results.sizes
    refused = [
        name for name in sizes.index if grades.get(name) in ("outside", "open") and plan.scheme(name).is_quantized
    ]
    if not refused:
        return
    smallest = str(sizes[refused].idxmin())
    if plan.scheme(results.reference or smallest).is_quantized:  # which `max_size` may not reach
        return
    seconds = _SEARCHING * calibrating_seconds(plan) + _measuring_seconds(results, smallest)
    if max_size := results.study.max_size:
        best = results.decision.picks[0].best
        if not best or grades[best.scheme] == "outside":
            larger = format_limit(_rounded_up(max(_ONE_MORE_BIT * max_size, 0 if best else sizes.min())))
            reason = "is about one more bit a weight" if best else "the smallest scheme here fits in"
            sentence = f"Try {larger}, which {reason}. It may still miss the budget."
            yield NextStep(sentence, {"max_size": larger}, seconds)
        return
    servable = [name for name in sizes.index if grades.get(name) in _SERVABLE and plan.scheme(name).is_quantized]
    if servable and sizes[servable].min() <= sizes[smallest]:
        return
    has_many_bits = any((plan.scheme(name).weights.stored_bits or 0) > _FEW_BITS for name in refused)
    has_search = any(scheme.weights.method == AUTO for scheme in plan.schemes)
    if has_many_bits and not (servable or has_search):
        usual = list(dict.fromkeys(each.weights.method for each in plan.schemes if each.weights.method))
        sentence = "Add `auto`, which searches for the smallest mix of formats that keeps your budget."
        yield NextStep(sentence, {"schemes": [*_written(results).get("schemes", usual), AUTO]}, MOST_TRIALS * seconds)
    planned = max(variant.weight_bytes for variant in plan.variants if variant.scheme == smallest)
    size = format_limit(max(planned, sizes[smallest]))
    sentence = (
        f"{smallest} is the smallest scheme here, and is {GRADES[grades[smallest]]}. If you need a model that small, "
        "this searches for the most accurate one of its size, and judges it."
    )
    own_run = {"name": f"{results.run.folder.name}-{size}"} if has_search else {}  # or it would replace that search
    yield NextStep(sentence, {"max_size": size} | own_run, seconds)


def _written(results: Results) -> dict[str, Any]:
    return values_of(pinned_study(results.run))


def _for_all(results: Results, section: str, key: str, value: Any) -> dict[str, Any]:
    """Sets a key for the whole study, and takes it out of those entries of a section that have their own."""
    entries = _written(results).get(section, [])
    cleared = [{name: given for name, given in entry.items() if name != key} for entry in entries]
    return {key: value} | ({section: cleared} if cleared != entries else {})


def _measuring_seconds(results: Results, name: str) -> float:
    """How long this run took to start, score and time a scheme."""
    starts = [outcome.startup_seconds or 0 for outcome in results.evidence.outcomes if outcome.scheme == name]
    scoring = [task.seconds for task in results.scores[name].tasks] if name in results.scores else []
    timing = [block.seconds for block in results.blocks if block.scheme == name]
    return sum([max(starts, default=0), *scoring, *timing])


def _rounded_up(value: float) -> int:
    """Rounds up to two significant digits."""
    step = 10 ** max(0, int(math.log10(max(value, 1))) - 1)
    return math.ceil(value / step) * step
