"""`limit: auto`: which task a scheme answers more of next, until the budget is decided or nothing more can be had.

A task is judged only at sizes that are fixed beforehand, and its intervals allow for all of them. So stopping at the
first that decides keeps the error rate of a single look.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from quantstudy.analysis.budget import Judgement, judge
from quantstudy.analysis.closeness import assess
from quantstudy.config.study import Study
from quantstudy.runs.records import Scores, TaskScore

_FIRST_PASSAGES = 16
_FIRST_QUESTIONS = 32
_LAST_STEP = 3  # a task that has at most this many times the items of a step goes to its end in the next


@dataclass(frozen=True)
class GrowingTask:
    """A task, or a group that is judged as one."""

    name: str
    sizes: list[int]  # the items that each of its members has
    is_perplexity: bool = False  # which costs least, and shows a small loss soonest
    generates: bool = False  # which costs most

    @property
    def limits(self) -> list[int]:
        """For each member, at each look. They double."""
        first = _FIRST_PASSAGES if self.is_perplexity else _FIRST_QUESTIONS
        largest = max(self.sizes)
        limits = [min(largest, math.ceil(first / len(self.sizes)))]
        while limits[-1] < largest:
            limits.append(largest if largest <= _LAST_STEP * limits[-1] else 2 * limits[-1])
        return limits

    def items_at(self, limit: int) -> int:
        return sum(min(limit, size) for size in self.sizes)


class Step(NamedTuple):
    """Scoring a task up to a limit."""

    task: GrowingTask
    limit: int

    def is_covered_by(self, scores: Scores) -> bool:
        return _items(scores.task(self.task.name)) >= self.task.items_at(self.limit)

    def seconds_for(self, scores: Scores) -> float:
        """How long it would take, at the pace so far."""
        score = scores.task(self.task.name)
        if not score:
            return 0
        return score.seconds / len(score.items) * (self.task.items_at(self.limit) - len(score.items))


def next_step(
    tasks: list[GrowingTask], scores: Scores, reference: Scores, study: Study, reference_is_up: bool
) -> Step | None:
    """The step that a scheme takes next. The reference has to take it first, unless it has those items."""
    assert study.accuracy_budget
    judgement = judge(scores, reference, study.accuracy_budget, is_finished=False)
    if judgement.status == "outside" and any(task.metrics for task in scores.tasks):  # one task says how large a harm
        return None
    is_near = judgement.closeness == "near-identical" and study.accuracy_budget.kl
    steps = [
        step
        for step in _next_steps(tasks, scores)
        if step.is_covered_by(reference) or (reference_is_up and _has_time(step, reference, study))
    ]
    first_steps = [step for step in steps if not scores.task(step.task.name)]
    spent = sum(score.seconds for task in tasks if (score := scores.task(task.name)))
    spent += sum(score.seconds for score in scores.tasks if score.own)
    seconds = study.accuracy_seconds / 2 if first_steps else study.accuracy_seconds  # leaves the others their share
    further_steps = [
        step
        for step in steps
        if (score := scores.task(step.task.name))
        and not is_near
        and _is_open(score, judgement, study)
        and spent + step.seconds_for(scores) <= seconds
    ]

    def priority(step: Step) -> tuple[bool, float, bool]:
        score = scores.task(step.task.name)
        return not step.task.is_perplexity, score.seconds if score else 0, step.task.generates

    return min(first_steps + further_steps, key=priority, default=None)


def next_look(score: TaskScore | None, looks: list[int], study: Study) -> int | None:
    """How many requests a scheme is judged on next. What it needs in order to pass may take all its time."""
    assert study.accuracy_budget
    if not (score and score.own):
        return looks[0]
    following = next((look for look in looks if look > score.own.asked), None)
    found = assess(score, study.accuracy_budget)
    if found.is_outside:
        return None
    if score.items and not score.own.behaviours:  # a stricter budget ruled it out before it generated
        return score.own.asked
    if not following:
        return None
    may_be_closer = found.may_be_closer and study.accuracy_budget.kl
    share = max(not found.can_pass, found.is_suspect / 2, bool(may_be_closer) / 4)  # of its time
    is_due = share and score.seconds * following / score.own.asked <= share * study.accuracy_seconds
    return following if is_due else None


def steps_up_to(counts: dict[str, int], tasks: list[GrowingTask]) -> Iterator[Step]:
    """Those that give each task as many items as an earlier run had."""
    for task in (task for task in tasks if task.name in counts):
        enough = (limit for limit in task.limits if task.items_at(limit) >= counts[task.name])
        yield Step(task, next(enough, task.limits[-1]))


def step_ahead(tasks: list[GrowingTask], reference: Scores, study: Study) -> Step | None:
    """The reference's next step where it will not be up beside the others, and so answers all that they may need."""
    return next((step for step in _next_steps(tasks, reference) if _has_time(step, reference, study)), None)


def _next_steps(tasks: list[GrowingTask], scores: Scores) -> Iterator[Step]:
    for task in tasks:
        items = _items(scores.task(task.name))
        limit = next((limit for limit in task.limits if task.items_at(limit) > items), None)
        if limit:
            yield Step(task, limit)


def _items(score: TaskScore | None) -> int:
    return len(score.items) if score else 0


def _has_time(step: Step, reference: Scores, study: Study) -> bool:
    """The reference answers for every scheme's sake, so it has `accuracy_seconds` for each task."""
    score = reference.task(step.task.name)
    return not score or score.seconds + step.seconds_for(reference) <= study.accuracy_seconds


def _is_open(score: TaskScore, judgement: Judgement, study: Study) -> bool:
    """Whether more items of this task could change what is known."""
    measures = {criterion.measure for criterion in judgement.undecided if criterion.task == score.task}
    has_positions_left = score.divergence is not None and sum(score.divergence.tokens) < study.divergence_tokens
    return "recovery" in measures or ("kl" in measures and has_positions_left)
