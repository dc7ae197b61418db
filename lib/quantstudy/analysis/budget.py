"""Whether a scheme keeps enough accuracy, and how well that is known."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from quantstudy.analysis.accuracy import Pair, is_right_or_wrong, leading_metric, mean_kl, pair_with, recovery
from quantstudy.analysis.intervals import Interval, normal_quantile
from quantstudy.config.tasks import Budget
from quantstudy.data.task_sizes import known_size
from quantstudy.runs.done import Done
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Metric, Scores, TaskScore

Status = Literal["within", "outside", "undecided"]
Grade = Literal["shown", "no-loss-found", "open", "outside", "unchecked"]

_NO_INTERVAL = Interval(math.nan, math.nan, math.nan)


class Criterion(NamedTuple):
    """One limit of the budget, held against one task."""

    task: str
    measure: Literal["recovery", "kl"]
    interval: Interval
    status: Status
    items: int
    items_needed: int | None  # to decide it, if the estimate stayed where it is
    available: int | None = None  # the items that the task has
    can_resolve: bool = True  # with these items, a model that changed nothing would be within
    is_beyond: bool = False  # its estimate is, whatever its interval

    @property
    def shows_loss(self) -> bool:
        """Whether the estimate is beyond the budget, and no loss at all is ruled out."""
        return self.is_beyond and (self.measure == "kl" or self.interval.high < 100)


class Judgement(NamedTuple):
    """`status` is strict: within means on every task. `grade` also weighs what the tasks could show."""

    status: Status
    grade: Grade
    criteria: list[Criterion]

    @property
    def undecided(self) -> list[Criterion]:
        return [criterion for criterion in self.criteria if criterion.status == "undecided"]

    @property
    def is_promising(self) -> bool:
        """Whether it is open, and would be within if the estimates that count held."""
        is_doubtful = any(
            criterion.shows_loss or (criterion.is_beyond and criterion.can_resolve) for criterion in self.criteria
        )
        return self.grade == "open" and not is_doubtful

    @property
    def deciding(self) -> Criterion | None:
        """The criterion that the grade rests on and, of several, the one that looks worst."""
        if self.grade == "open":
            # One that shows a loss has to be settled. Otherwise any will do, so the nearest to a decision.
            blocking = [criterion for criterion in self.undecided if criterion.shows_loss]
            return min(blocking or self.undecided or self.criteria, key=_distance_from_decision, default=None)
        status = "outside" if self.grade == "outside" else "within"
        own = [criterion for criterion in self.criteria if criterion.status == status]
        return min(own, key=_how_good, default=None)


def _distance_from_decision(criterion: Criterion) -> tuple[bool, float]:
    return not criterion.can_resolve, criterion.items_needed or math.inf


def _how_good(criterion: Criterion) -> tuple[bool, bool, float]:
    is_recovery = criterion.measure == "recovery"
    value = criterion.interval.value
    return not criterion.can_resolve, not is_recovery, value if is_recovery else -value


def judge_scheme(scheme: str, plan: Plan, done: Done, budget: Budget) -> Judgement:
    reference = done.scores_for(plan.reference, plan) if plan.reference else None
    if scheme == plan.reference or (reference and plan.reference in plan.predicting_like(scheme)):
        return Judgement("within", "shown", [])
    is_finished = not any(done.unscored(name, plan) for name in (scheme, plan.reference or scheme))
    scores = done.scores_for(scheme, plan)
    judgement = judge(scores, reference, budget, is_finished)
    if scores and reference and judgement.grade != "outside" and plan.scheme(scheme).prompts_skip_quantized_cache:
        return judge(_only_generated(scores), _only_generated(reference), budget, is_finished)
    return judgement


def _only_generated(scores: Scores) -> Scores:
    entries = {task.entry for task in scores.tasks if task.answer_tokens is not None}
    return scores.model_copy(update={"tasks": [task for task in scores.tasks if task.entry in entries]})


def current_grades(plan: Plan, done: Done) -> dict[str, Grade]:
    """What is known by now of each scheme's accuracy. With no budget or no tasks, nothing counts against any."""
    budget = plan.study.accuracy_budget
    if not (budget and plan.study.tasks):
        return {}
    return {scheme.name: judge_scheme(scheme.name, plan, done, budget).grade for scheme in plan.ready_schemes}


def lost_race(plan: Plan, done: Done) -> set[str]:
    """The schemes that `race` takes no further."""
    grades = current_grades(plan, done) if plan.study.race else {}
    return {name for name, grade in grades.items() if grade == "outside"}


def judge(scores: Scores | None, reference: Scores | None, budget: Budget, is_finished: bool) -> Judgement:
    """`is_finished` says that every task is decided, or has used up its items or its time."""
    tasks = [task for task in scores.tasks if task.metrics and not task.is_member] if scores else []
    pairs = [pair_with(task, reference) for task in tasks]
    if not any(pairs):
        return Judgement("undecided", "unchecked", [])
    criteria = [criterion for pair in pairs if pair for criterion in _criteria(pair, budget)]
    statuses = {criterion.status for criterion in criteria}
    if "outside" in statuses:
        return Judgement("outside", "outside", criteria)
    assert scores and reference
    # A scheme that a stricter budget ruled out at once has not begun every task.
    has_begun_all = all(scores.task(task.task) for task in reference.tasks)
    if not (is_finished and has_begun_all and all(pairs)):
        return Judgement("undecided", "open", criteria)
    limited = {measure for measure in ("recovery", "kl") if getattr(budget, measure)}
    if statuses == {"within"} and limited == {criterion.measure for criterion in criteria}:
        return Judgement("within", "shown", criteria)
    shown = {criterion.measure for criterion in criteria if criterion.status == "within" and criterion.can_resolve}
    if shown == limited and not any(criterion.shows_loss for criterion in criteria):
        return Judgement("undecided", "no-loss-found", criteria)
    return Judgement("undecided", "open", criteria)


def items_to_show(recovery: float, accuracy: float, looks: int = 1) -> float:
    """The fewest right-or-wrong items that can show this recovery, which they do if no answer changes."""
    allowed_loss = accuracy * (1 - recovery / 100)
    return normal_quantile(looks) * math.sqrt(2) / allowed_loss - 2 if allowed_loss > 0 else math.inf


def _criteria(pair: Pair, budget: Budget) -> Iterator[Criterion]:
    task = pair.ours
    if budget.recovery:
        metric = leading_metric(task)
        theirs = next((other for other in pair.reference.metrics if other.name == metric.name), None)
        interval = _recovery(metric, theirs, task.looks)
        criterion = _against(task, "recovery", interval, budget.recovery)
        if theirs and is_right_or_wrong(metric):
            can_resolve = criterion.items >= items_to_show(budget.recovery, theirs.value, task.looks)
        else:
            can_resolve = metric.aggregation != "other"
        yield criterion._replace(can_resolve=can_resolve, is_beyond=interval.value < budget.recovery)
    if budget.kl and task.divergence:
        criterion = _against(task, "kl", mean_kl(task.divergence, task.looks), budget.kl)
        yield criterion._replace(is_beyond=criterion.interval.value > budget.kl)


def _recovery(metric: Metric, reference: Metric | None, looks: int) -> Interval:
    if not reference:
        return _NO_INTERVAL
    if not math.isfinite(metric.value) and math.isfinite(reference.value):
        return Interval(0, 0, 0)  # the model gives NaN or infinity
    return recovery(metric, reference, looks) or _NO_INTERVAL


def _against(task: TaskScore, measure: Literal["recovery", "kl"], interval: Interval, limit: float) -> Criterion:
    items = len(task.items)
    size = known_size(task.task)
    available = task.available or (size.items if size else None)
    good_side = 1 if measure == "recovery" else -1
    margin, *ends = (good_side * (point - limit) for point in interval)
    if all(end >= 0 for end in ends):
        return Criterion(task.task, measure, interval, "within", items, None, available)
    if all(end < 0 for end in ends):
        return Criterion(task.task, measure, interval, "outside", items, None, available)
    # An interval narrows with the root of the items.
    reach = margin - min(ends) if margin > 0 else max(ends) - margin
    needed = items * (reach / margin) ** 2 if margin else math.inf
    rounded = max(items + 1, int(float(f"{needed:.2g}"))) if needed < 1e7 else None
    return Criterion(task.task, measure, interval, "undecided", items, rounded, available)
