"""Which task a scheme answers more of next, until it has reached its limits and the budget is decided.

With `limit: auto` a task is judged only at sizes that are fixed beforehand, and its intervals allow for all of them.
So stopping at the first size that decides keeps the error rate of a single look.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from quantstudy.analysis.accuracy import WIDEST_SHOWN, leading_metric, pair_with, recovery
from quantstudy.analysis.budget import Judgement, judge, passes_on_kl
from quantstudy.analysis.closeness import FIRST_LOOK, assess, looks_at
from quantstudy.config.study import Study
from quantstudy.runs.records import Scores, TaskScore

# From the kind that decides soonest for its cost to the one that costs most.
Kind = Literal["requests", "perplexity", "choices", "generation"]

_FIRST_PASSAGES = 16
_FIRST_QUESTIONS = 32
_LAST_STEP = 3  # a task that has at most this many times the items of a step goes to its end in the next


@dataclass(frozen=True)
class GrowingTask:
    """A set of requests, one of lm-eval's tasks, or a group of those that is judged as one."""

    name: str
    sizes: list[int]  # the items that each of its members has
    kind: Kind = "choices"
    entry: str = ""  # of the study's `tasks`
    covering: int = 0  # how many requests give every major slice its conversations
    first_look: int = FIRST_LOOK  # of a set of requests

    @property
    def limits(self) -> list[int]:
        """The items of each member at each look. They double."""
        largest = max(self.sizes)
        if self.kind == "requests":
            return looks_at(largest, self.covering, self.first_look)
        first = _FIRST_PASSAGES if self.kind == "perplexity" else _FIRST_QUESTIONS
        limits = [min(largest, math.ceil(first / len(self.sizes)))]
        while limits[-1] < largest:
            limits.append(largest if largest <= _LAST_STEP * limits[-1] else 2 * limits[-1])
        return limits

    def items_at(self, limit: int) -> int:
        return sum(min(limit, size) for size in self.sizes)

    def fixed_step(self, limit: int | None) -> "Step":
        """The one step of a task whose `limit` is a number, or None for all its items."""
        largest = max(self.sizes)
        return Step(self, min(limit or largest, largest), looks=1)

    def step_to(self, items: int) -> "Step":
        """The first of the growing steps that has so many items, or else the last."""
        limit = next((limit for limit in self.limits if self.items_at(limit) >= items), self.limits[-1])
        return Step(self, limit, len(self.limits))


class Step(NamedTuple):
    """Scoring a task up to a limit."""

    task: GrowingTask
    limit: int
    looks: int  # at how many sizes the task may be judged

    def is_covered_by(self, scores: Scores) -> bool:
        return _asked(scores.task(self.task.name)) >= self.task.items_at(self.limit)

    def seconds_for(self, scores: Scores) -> float:
        """How long it would take, at the pace so far."""
        score = scores.task(self.task.name)
        return score.seconds / score.asked * (self.task.items_at(self.limit) - score.asked) if score else 0


def next_step(
    tasks: list[GrowingTask], scores: Scores, reference: Scores, study: Study, reference_is_up: bool, fits: bool = False
) -> Step | None:
    """The step that a scheme takes next. The reference has to take it first, unless it has those items.

    A scheme that is outside the budget sizes its loss on one task, or on all if it `fits` and so may yet be picked.
    """
    assert study.accuracy_budget
    for task in (task for task in tasks if task.kind == "requests"):
        step = _next_of_requests(task, scores.task(task.name), study)
        if step and (reference_is_up or step.is_covered_by(reference)):
            return step
    judgement = judge(scores, reference, study.accuracy_budget, is_finished=False)
    is_decided = judgement.status == "outside" or passes_on_kl(judgement.closeness, study.accuracy_budget)
    begun = [task for task in tasks if task.kind != "requests" and scores.task(task.name)]
    if judgement.status == "outside" and not fits and any(task.metrics for task in scores.tasks):
        tasks = sorted(begun, key=lambda task: task.kind != "perplexity")[:1]
    steps = [
        step
        for step in _following_steps(tasks, scores)
        if step.task.kind != "requests"
        if step.is_covered_by(reference) or (reference_is_up and _has_time(step, reference, study))
    ]
    first_steps = [step for step in steps if not scores.task(step.task.name)]
    spent = sum(score.seconds for score in scores.tasks if score.own or score.task in {task.name for task in tasks})
    seconds = study.accuracy_seconds / 2 if first_steps else study.accuracy_seconds  # leaves the others their share
    further_steps = [
        step
        for step in steps
        if (score := scores.task(step.task.name))
        and ((not is_decided and _is_open(score, judgement, study)) or _can_size_loss(score, reference, study))
        and spent + step.seconds_for(scores) <= seconds
    ]

    def priority(step: Step) -> tuple[bool, float, bool]:
        score = scores.task(step.task.name)
        return step.task.kind != "perplexity", score.seconds if score else 0, step.task.kind == "generation"

    return min(first_steps + further_steps, key=priority, default=None)


def _next_of_requests(task: GrowingTask, score: TaskScore | None, study: Study) -> Step | None:
    assert study.accuracy_budget
    if not (score and score.own):
        return task.step_to(1)
    found = assess(score, study.accuracy_budget)
    if found.is_outside:
        return None
    has_more_to_generate = not score.own.behaviours or (found.is_kl_within and not score.own.has_generated_all)
    if score.items and has_more_to_generate:  # a stricter budget kept it from generating
        return Step(task, score.asked, len(task.limits))
    if not found.can_pass:
        share_of_time = 1.0
    elif found.is_suspect:
        share_of_time = 1 / 2
    elif found.may_be_closer and study.accuracy_budget.kl:
        share_of_time = 1 / 4
    else:
        return None
    step = task.step_to(score.asked + 1)
    has_time = score.seconds * step.limit / score.asked <= share_of_time * study.accuracy_seconds
    return step if has_time and step.limit > score.asked else None


def step_ahead(tasks: list[GrowingTask], reference: Scores, study: Study) -> Step | None:
    """The reference's next step where it will not be up beside the others, and so answers all that they may need."""
    return next((step for step in _following_steps(tasks, reference) if _has_time(step, reference, study)), None)


def _following_steps(tasks: list[GrowingTask], scores: Scores) -> Iterator[Step]:
    steps = (task.step_to(_asked(scores.task(task.name)) + 1) for task in tasks)
    return (step for step in steps if not step.is_covered_by(scores))


def _asked(score: TaskScore | None) -> int:
    return score.asked if score else 0


def _has_time(step: Step, reference: Scores, study: Study) -> bool:
    """The reference answers for every scheme's sake, so it has `accuracy_seconds` for each task."""
    score = reference.task(step.task.name)
    return not score or score.seconds + step.seconds_for(reference) <= study.accuracy_seconds


def _is_open(score: TaskScore, judgement: Judgement, study: Study) -> bool:
    """Whether more items of this task could change what is known."""
    measures = {criterion.measure for criterion in judgement.undecided if criterion.task == score.task}
    has_positions_left = score.divergence is not None and sum(score.divergence.tokens) < study.divergence_tokens
    return "recovery" in measures or ("kl" in measures and has_positions_left)


def _can_size_loss(score: TaskScore, reference: Scores, study: Study) -> bool:
    """Whether the task's recovery is too wide to show, and the task has the items and the time to narrow it."""
    pair = pair_with(score, reference)
    if not (pair and score.metrics):
        return False
    interval = recovery(leading_metric(pair.ours), leading_metric(pair.reference), score.looks)
    if not interval:
        return False
    growth = ((interval.high - interval.low) / WIDEST_SHOWN) ** 2
    has_items = growth * len(score.items) <= (score.available or math.inf)
    return growth > 1 and has_items and growth * score.seconds <= study.accuracy_seconds / 2
