"""What is known of a scheme's accuracy, and what would settle the rest, in words."""

import math

from quantstudy.analysis.budget import Criterion, Judgement
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.verdict import Verdict
from quantstudy.report.wording import name_some, number, with_interval

_GRADES = {
    "shown": "Shown within it",
    "no-loss-found": "No loss found",
    "open": "Open",
    "outside": "Outside",
    "unchecked": "Unchecked",
}


def describe_budget(results: Results, verdict: Verdict) -> str:
    if not results.study.tasks:
        return "Accuracy was not measured, so it rules nothing out."
    if not verdict.budget:
        return "There is no accuracy budget, so accuracy rules nothing out."
    sentences = [f"The accuracy budget is {verdict.budget.describe()} on {_judged_tasks(results, verdict)}."]
    for grade, label in _GRADES.items():
        names = [name for name, judgement in verdict.judgements.items() if judgement.grade == grade]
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
    return f"KL {with_interval(criterion.interval)} on {criterion.task}"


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
    if judgement.grade == "shown":
        return f"Its accuracy is shown within the budget: at worst, {describe_criterion(deciding)}."
    if judgement.grade == "no-loss-found":
        return f"No loss found: {describe_criterion(deciding)}. {describe_blind_spots(judgement)}."
    return f"Its accuracy is {judgement.grade}: {describe_criterion(deciding)}."


def describe_blind_spots(judgement: Judgement) -> str:
    """How large a loss each undecided task could have missed."""
    return ". ".join(map(_blind_spot, judgement.undecided))


def _blind_spot(criterion: Criterion) -> str:
    subject = f"The {criterion.items:,} items of {criterion.task}"
    if math.isnan(criterion.interval.low):
        return f"{subject} could have missed any loss"
    if criterion.measure == "kl":
        return f"{subject} allow a KL of up to {number(criterion.interval.high)}"
    return f"{subject} could have missed a loss of up to {100 - criterion.interval.low:.1f}%"


def what_would_settle(judgement: Judgement, results: Results) -> str:
    """For an open scheme: more of a task if it has enough, or else a larger task or another budget."""
    criterion = judgement.deciding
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
