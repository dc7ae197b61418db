"""How much of a study its records already cover. More rounds or items add to that, and never replace it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from quantstudy.config.study import Study
from quantstudy.config.tasks import Task
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Goal, GroupResult, Scores, VariantKey


class TimingKey(NamedTuple):
    variant: VariantKey
    workload: str
    repeat: int


class Done:
    """What has been timed, searched, profiled, checked and scored."""

    def __init__(self, groups: Iterable[GroupResult] = (), scores: Iterable[Scores] = ()) -> None:
        groups = sorted(groups, key=lambda group: group.number)
        self.last_group = groups[-1].number if groups else 0
        self.scores = {record.scheme: record for record in scores}
        self.searched = {(search.key, search.workload) for group in groups for search in group.searches}
        self.profiled = {(profile.key, profile.workload) for group in groups for profile in group.profiles}
        outcomes = [outcome for group in groups for outcome in group.outcomes]
        self.checks = {outcome.key: outcome.check for outcome in outcomes if outcome.check and not outcome.failure}
        self._rounds: dict[TimingKey, int] = defaultdict(int)
        self._timed_in: dict[TimingKey, set[int]] = defaultdict(set)
        self._groups = {group.number: group for group in groups}
        for group in groups:
            for block in group.blocks:
                timing = TimingKey(block.key, block.workload, block.repeat)
                self._rounds[timing] = max(self._rounds[timing], block.round + 1)
                self._timed_in[timing].add(group.number)

    @classmethod
    def in_run(cls, run: Run) -> "Done":
        return cls(run.groups(), run.scores().values())

    def rounds(self, timing: TimingKey) -> int:
        return self._rounds[timing]

    def forget(self, timing: TimingKey) -> None:
        self._rounds[timing] = 0

    def is_timed(self, timing: TimingKey, study: Study) -> bool:
        """Whether the rounds so far are all that this study would have served."""
        if self._rounds[timing] < study.rounds:
            return False
        if not study.precision:
            return True
        groups = [self._groups[number] for number in self._timed_in[timing]]
        return any(_ended_late_enough(group, timing, study) for group in groups)

    def scores_for(self, scheme: str, plan: Plan) -> Scores | None:
        """The fullest record among the schemes that predict like this one, and of equal ones its own."""
        records = [self.scores[name] for name in plan.predicting_like(scheme) if name in self.scores]
        return max(records, key=lambda record: (record.item_count, record.scheme == scheme), default=None)

    def unscored(self, scheme: str, plan: Plan) -> list[str]:
        """The entries of `tasks` in which the scheme lacks some items."""
        scores = self.scores_for(scheme, plan)
        return [task.name for task in plan.study.tasks if not (scores and _is_scored(scores, task, plan))]


def _is_scored(scores: Scores, task: Task, plan: Plan) -> bool:
    limit = plan.limit_of(task)
    if limit != "auto":
        return scores.reaches(task.name, limit)
    return task.name in scores.seconds and scores.goal is not None and scores.goal.covers(Goal.of(plan.study))


def _ended_late_enough(group: GroupResult, timing: TimingKey, study: Study) -> bool:
    stop = group.stopped_by.get(timing.workload)
    if stop == "decided" or timing.variant in group.settled.get(timing.workload, []):
        return True
    effort = group.effort
    if not (effort and effort.precision and study.precision):
        return False
    if stop == "precision":
        return effort.precision <= study.precision
    return stop == "time" and effort.timing_seconds >= study.timing_seconds
