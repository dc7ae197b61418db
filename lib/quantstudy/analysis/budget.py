"""Whether a scheme keeps enough accuracy, and how well that is known."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from quantstudy.analysis.accuracy import Pair, is_right_or_wrong, leading_metric, mean_kl, pair_with, recovery
from quantstudy.analysis.closeness import Closeness, assess
from quantstudy.analysis.criteria import Criterion, Status, against
from quantstudy.analysis.intervals import Interval, normal_quantile
from quantstudy.config.tasks import Budget
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.records import Metric, Scores, ScoringEnd, TaskScore

Grade = Literal["shown", "no-loss-found", "open", "outside", "unchecked"]

RECOMMENDABLE: tuple[Grade, ...] = ("shown", "no-loss-found")
_BANDS: tuple[Closeness, ...] = ("outside", "changed", "near-identical")
_STATUSES: dict[Grade, Status] = {"shown": "within", "outside": "outside"}
_RECOVERY_OF_NEAR_IDENTICAL = 99  # the most that such a KL stands in for; docs/method.md gives the grounds
_NO_INTERVAL = Interval(math.nan, math.nan, math.nan)


class Judgement(NamedTuple):
    """A scheme's grade. Its reason is the `deciding` criterion, or else what the evidence `lacks`."""

    grade: Grade
    criteria: list[Criterion]
    closeness: Closeness | None = None
    lacks: Literal["conversations", "right answers"] | None = None

    @property
    def status(self) -> Status:
        """The grade in the words of `fail_on` and of the data files."""
        return _STATUSES.get(self.grade, "undecided")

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
        decided = [criterion for criterion in self.criteria if criterion.status == status]
        behaviours = [criterion for criterion in decided if criterion.measure not in ("recovery", "kl")]
        by_kl = [criterion for criterion in decided if criterion.measure == "kl"]
        if status == "outside" and behaviours:
            return behaviours[0]
        if self.closeness in ("near-identical", "outside") and by_kl:
            return by_kl[0]
        of_whole_tasks = [criterion for criterion in decided if criterion not in behaviours and not criterion.slice]
        return min(of_whole_tasks or decided, key=_how_good, default=None)


def _distance_from_decision(criterion: Criterion) -> tuple[bool, float]:
    return not criterion.can_resolve, criterion.items_needed or math.inf


def _how_good(criterion: Criterion) -> tuple[bool, bool, float]:
    is_recovery = criterion.measure == "recovery"
    value = criterion.interval.value
    return not criterion.can_resolve, not is_recovery, value if is_recovery else -value


def judge_scheme(scheme: str, evidence: Evidence, budget: Budget) -> Judgement:
    plan = evidence.plan
    reference = evidence.scores.get(plan.reference or "")
    if scheme == plan.reference or (reference and plan.predicts_like_reference(scheme)):
        return Judgement("shown", [])
    is_finished = not any(unscored(name, evidence) for name in (scheme, plan.reference or scheme))
    scores = evidence.scores.get(scheme)
    judgement = judge(scores, reference, budget, is_finished)
    if scores and reference and judgement.grade != "outside" and plan.scheme(scheme).prompts_skip_quantized_cache:
        return judge(_only_generated(scores), _only_generated(reference), budget, is_finished)
    return judgement


def unscored(scheme: str, evidence: Evidence) -> list[str]:
    """The entries of `tasks` on which the scheme has not been scored as far as the study wants."""
    plan = evidence.plan
    endings = evidence.endings(scheme)
    entries = []
    for task in plan.tasks:
        wanted = plan.limit_of(task)
        key = plan.cache_keys.tasks[task.name]
        reached = [ending.limits[key] for ending in endings if key in ending.limits]
        if wanted != "auto" and not any(_reaches(limit, wanted) for limit in reached):
            entries.append(task.name)
    if plan.auto_entries and not any(_ends_growing(ending, scheme, evidence) for ending in endings):
        entries += plan.auto_entries
    return entries


def _reaches(limit: int | str | None, wanted: int | None) -> bool:
    return limit is None or (isinstance(limit, int) and wanted is not None and limit >= wanted)


def _ends_growing(ending: ScoringEnd, scheme: str, evidence: Evidence) -> bool:
    """Whether `limit: auto` has nothing more to ask. If it ended on other terms, its scores must decide these too."""
    plan = evidence.plan
    budget = plan.study.accuracy_budget
    assert budget
    wanted = {plan.cache_keys.tasks[entry] for entry in plan.auto_entries}
    if not wanted <= ending.limits.keys() or (plan.fits(scheme) and not ending.fitted):
        return False
    grown = {key for key, limit in ending.limits.items() if limit == "auto"}
    has_same_budget = (ending.recovery, ending.kl) == (budget.recovery, budget.kl)
    if has_same_budget and ending.seconds >= plan.study.accuracy_seconds and wanted == grown:
        return True
    scores, reference = evidence.scores.get(scheme), evidence.scores.get(plan.reference or "")
    return plan.predicts_like_reference(scheme) or judge(scores, reference, budget, True).status != "undecided"


def _only_generated(scores: Scores) -> Scores:
    entries = {task.entry for task in scores.tasks if task.answer_tokens is not None}
    return scores.model_copy(update={"tasks": [task for task in scores.tasks if task.entry in entries or task.own]})


def judge(scores: Scores | None, reference: Scores | None, budget: Budget, is_finished: bool) -> Judgement:
    """Grades a scheme by its answers to requests, and then by its tasks. The first rule that applies gives the grade.

    `is_finished` says that every task is decided, or has used up its items or its time.
    """
    tasks = scores.tasks if scores else []
    assessments = [assess(task, budget) for task in tasks if task.own]
    bands = {assessment.closeness for assessment in assessments}
    closeness = next((band for band in _BANDS if band in bands), None)
    has_log = any(task.own and task.own.is_users for task in tasks)
    if not ((closeness and budget.kl) or has_log):
        return _judge_tasks(tasks, reference, budget, is_finished)._replace(closeness=closeness)

    left_to_tasks = budget.model_copy(update={"kl": None}) if closeness else budget
    by_tasks = _judge_tasks(tasks, reference, left_to_tasks, is_finished)
    by_requests = [criterion for assessment in assessments for criterion in assessment.telling]
    criteria = by_requests + by_tasks.criteria
    has_right_answers = any(is_right_or_wrong(metric) for task in tasks for metric in task.metrics)

    if by_tasks.grade == "outside" or any(assessment.is_outside for assessment in assessments):
        return Judgement("outside", criteria, closeness)
    if not all(assessment.is_covered for assessment in assessments):
        return Judgement("open", criteria, closeness, lacks="conversations")
    if not (is_finished and all(assessment.can_pass for assessment in assessments)):
        return Judgement("open", by_requests if is_finished else criteria, closeness)
    if passes_on_kl(closeness, budget):
        return Judgement("shown", criteria, closeness)
    if any(criterion.shows_loss for criterion in by_requests):
        return Judgement("open", criteria, closeness)
    if closeness and not budget.recovery:
        return Judgement("shown", criteria, closeness)
    if closeness and budget.kl and not has_right_answers:
        return Judgement("open", criteria, closeness, lacks="right answers")
    return Judgement(by_tasks.grade, criteria, closeness)


def passes_on_kl(closeness: Closeness | None, budget: Budget) -> bool:
    """Whether a scheme is so close to the reference that its tasks need not show the recovery."""
    return closeness == "near-identical" and bool(budget.kl) and (budget.recovery or 0) <= _RECOVERY_OF_NEAR_IDENTICAL


def _judge_tasks(tasks: list[TaskScore], reference: Scores | None, budget: Budget, is_finished: bool) -> Judgement:
    pairs = [pair_with(task, reference) for task in tasks if task.metrics and not task.is_member]
    if not any(pairs):
        return Judgement("unchecked", [])
    criteria = [criterion for pair in pairs if pair for criterion in _criteria(pair, budget)]
    statuses = {criterion.status for criterion in criteria}
    if "outside" in statuses:
        return Judgement("outside", criteria)
    assert reference
    # A scheme that a stricter budget ruled out at once has not begun every task.
    has_begun_all = {task.task for task in reference.tasks} <= {task.task for task in tasks}
    if not (is_finished and has_begun_all and all(pairs)):
        return Judgement("open", criteria)
    measured = {criterion.measure for criterion in criteria}
    limited = measured | {"recovery"} if budget.recovery else {"kl"}  # tasks that only generate give no KL
    if statuses == {"within"} and limited == measured:
        return Judgement("shown", criteria)
    shown = {criterion.measure for criterion in criteria if criterion.status == "within" and criterion.can_resolve}
    if shown == limited and not any(criterion.shows_loss for criterion in criteria):
        return Judgement("no-loss-found", criteria)
    return Judgement("open", criteria)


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
        criterion = against(task, "recovery", interval, budget.recovery, good_side=1)
        if theirs and is_right_or_wrong(metric):
            can_resolve = criterion.items >= items_to_show(budget.recovery, theirs.value, task.looks)
        else:
            can_resolve = metric.aggregation != "other"
        yield criterion._replace(can_resolve=can_resolve)
    if budget.kl and task.divergence:
        yield against(task, "kl", mean_kl(task.divergence, task.looks), budget.kl)


def _recovery(metric: Metric, reference: Metric | None, looks: int) -> Interval:
    if not reference:
        return _NO_INTERVAL
    if not math.isfinite(metric.value) and math.isfinite(reference.value):
        return Interval(0, 0, 0)  # the model gives NaN or infinity
    return recovery(metric, reference, looks) or _NO_INTERVAL
