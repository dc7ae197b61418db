"""What is known of a scheme's accuracy, and what would settle the rest, in words."""

import math

from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.closeness import BEHAVIOURS, worst_slice
from quantstudy.analysis.criteria import Criterion
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.verdict import Verdict
from quantstudy.report.wording import name_some, number, with_interval

_GRADES = {
    "shown": "Shown within it",
    "no-loss-found": "Not shown to be outside it",
    "open": "Open",
    "outside": "Outside",
    "unchecked": "Unchecked",
}


def name_grade(grade: str) -> str:
    """`no-loss-found` can stand beside a clear loss that is within the budget, so pages say what it means."""
    return "not shown outside" if grade == "no-loss-found" else grade


def describe_budget(results: Results, verdict: Verdict) -> str:
    if not results.plan.tasks:
        return "Accuracy was not measured, so it rules nothing out."
    if not verdict.budget:
        return "There is no accuracy budget, so accuracy rules nothing out."
    scope = "" if results.own_answers(results.reference) else f" on {_judged_tasks(results, verdict)}"
    sentences = [f"The accuracy budget is {verdict.budget.describe()}{scope}."]
    for grade, label in _GRADES.items():
        names = [
            f"{name} ({own.closeness})" if own.closeness and grade != "outside" else name
            for name, own in verdict.judgements.items()
            if own.grade == grade
        ]
        if names:
            sentences.append(f"{label}: {name_some(names, 8)}.")
    return " ".join(sentences)


def _judged_tasks(results: Results, verdict: Verdict) -> str:
    """Names the tasks that the budget covers. One whose answers are generated has no KL."""
    if not verdict.budget or verdict.budget.recovery:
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


def describe_worst_slice(scheme: str, results: Results) -> str:
    worst = worst_slice_of(scheme, results)
    return f"`{worst[0]}`, with KL {with_interval(worst[1])}." if worst else ""


def describe_accuracy(scheme: str, results: Results, verdict: Verdict) -> str:
    """One scheme's grade and what it rests on."""
    judgement = verdict.judgements.get(scheme)
    if scheme == results.reference:
        return "It is the reference for accuracy."
    if not judgement or judgement.grade == "unchecked":
        return "Its accuracy is unchecked."
    deciding = judgement.deciding
    if not deciding:
        if judgement.grade == "shown":
            return "It has the reference's weights, and so its accuracy."
        return "Its accuracy is open: no task gives what the budget limits."
    if judgement.grade == "shown" and judgement.closeness == "near-identical":
        return f"It is near-identical to the reference: {describe_criterion(deciding)}, and no task rules it out."
    pooled = next((each for each in judgement.criteria if each.measure == "kl" and not each.slice), None)
    is_changed = judgement.closeness == "changed" and pooled and pooled != deciding
    opening = f"Its answers are changed, with {describe_criterion(pooled)}. " if pooled and is_changed else ""
    if judgement.grade == "shown":
        return f"{opening}Its accuracy is shown within the budget: at worst, {describe_criterion(deciding)}."
    if judgement.grade == "no-loss-found":
        found = f"It is not shown to be outside the budget: {describe_criterion(deciding)}"
        return f"{opening}{found}. {describe_blind_spots(judgement)}."
    return f"{opening}Its accuracy is {judgement.grade}: {describe_criterion(deciding)}."


def describe_blind_spots(judgement: Judgement) -> str:
    """How large a loss each undecided task could have missed."""
    return ". ".join(map(_blind_spot, judgement.undecided))


def _blind_spot(criterion: Criterion) -> str:
    subject = f"The {criterion.items:,} items of {criterion.task}"
    if math.isnan(criterion.interval.low):
        return f"{subject} could have missed any loss"
    if criterion.measure != "recovery":
        return f"{subject} allow a KL of up to {number(criterion.interval.high)}"
    return f"{subject} could have missed a loss of up to {100 - criterion.interval.low:.1f}%"


def what_would_settle(judgement: Judgement, results: Results) -> str:
    """For an open scheme: more of a task if it has enough, or else a larger task or another budget."""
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
