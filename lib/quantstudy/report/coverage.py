"""What a study's evidence covers, and what it does not."""

from collections.abc import Iterator

from quantstudy.analysis.accuracy import is_right_or_wrong
from quantstudy.analysis.closeness import slice_counts
from quantstudy.analysis.frames import Results
from quantstudy.report.wording import name_some
from quantstudy.runs.records import TaskScore
from quantstudy.units import format_count


def describe_coverage(results: Results) -> dict[str, str]:
    phrases = {"Tested": tested(results), "Not tested": not_tested(results)}
    return {label: f"{'; '.join(own)}." for label, own in phrases.items() if own}


def tested(results: Results) -> list[str]:
    """The reference has answered all that any scheme has."""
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
    own = score.own
    assert own
    task = next(task for task in results.plan.tasks if task.name == score.task)
    if not own.is_users:
        yield f"prompts of over {task.input_tokens:,} tokens"
    if refused := own.asked - len(score.items):
        yield f"{format_count(refused, 'request')} that the reference refused, as too long or malformed"
    if own.ended < len(score.items):
        yield f"answers past their first {task.max_gen_tokens:,} tokens"
    if not own.ended:
        yield "whether answers end"
    if unseen := [name for name in own.sizes if name not in slice_counts(score)]:
        yield f"the slices {name_some(unseen)}"
