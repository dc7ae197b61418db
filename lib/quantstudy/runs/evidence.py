"""Which of a run's records count for a plan.

Records lie under keys that digest all that shaped them, so a changed study simply finds fewer of them. Nothing is
deleted, and going back to the earlier study finds its records again.
"""

import functools
from collections.abc import Iterable
from typing import TypeVar

from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import (
    Block,
    Check,
    Outcome,
    Profile,
    Quantized,
    RateSearch,
    Scores,
    ScoringEnd,
    Stored,
    TaskScore,
    Texts,
    TimedRounds,
    VariantKey,
)

Kind = TypeVar("Kind", bound=Stored)

_LATE_STAGES = ("timing", "scoring", "measuring")  # a variant that fails in these had started and proved itself


class Evidence:
    """The records that a run holds for a plan, by default its own. Without a run there are none.

    A failure counts only in the groups of this plan. When a study is run again, what had failed is tried again.
    """

    def __init__(self, run: Run | None, plan: Plan | None = None) -> None:
        self.run = run
        if plan is None:
            assert run
            plan = run.plan
        self.plan = plan
        self._keys = plan.cache_keys
        self._groups = {group.number for group in plan.groups}

    def _read(self, kind: type[Kind], keys: Iterable[str]) -> list[Kind]:
        records = [record for key in dict.fromkeys(keys) for record in self.run.read(kind, key)] if self.run else []
        return sorted(records, key=lambda record: record.group)

    @functools.cached_property
    def _latest_outcomes(self) -> list[Outcome]:
        stored = self._read(Outcome, map(self._keys.of_variant, self.plan.ready_variants))
        latest = {(outcome.group, outcome.key): outcome for outcome in stored}
        return [outcome for outcome in latest.values() if outcome.repeat <= self.plan.study.restarts]

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        """One for each variant in each group that started it."""
        outcomes = []
        for outcome in self._latest_outcomes:
            if outcome.group in self._groups:
                outcomes.append(outcome)
            elif outcome.proof and (not outcome.failure or outcome.failure.stage in _LATE_STAGES):
                outcomes.append(outcome.model_copy(update={"failure": None, "is_finished": True}))
        return outcomes

    @functools.cached_property
    def checks(self) -> dict[VariantKey, Check]:
        """The variants that have passed their check, and have not failed since."""
        checks: dict[VariantKey, Check] = {}
        for outcome in self._latest_outcomes:
            if outcome.failure:
                checks.pop(outcome.key, None)
            elif outcome.check:
                checks[outcome.key] = outcome.check
        return checks

    def outcomes_in(self, group: Group) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.group == group.number]

    def has_finished(self, group: Group) -> bool:
        outcomes = self.outcomes_in(group)
        return bool(outcomes) and all(outcome.is_finished for outcome in outcomes)

    def _counts(self, record: Stored) -> bool:
        """What was measured without the reference is measured again beside it, unless the reference fails again."""
        if record.is_paired or record.group in self._groups or not self.plan.reference:
            return True
        tried = [each for each in self.outcomes if each.scheme == self.plan.reference and each.group in self._groups]
        return bool(tried) and all(outcome.failure for outcome in tried)

    @functools.cached_property
    def timings(self) -> list[TimedRounds]:
        """The timings of the plan's workloads, each with only the blocks of variants that have not changed since."""
        stored = self._read(TimedRounds, (self._keys.of_timing(load.name) for load in self.plan.workloads))
        # A group whose worker was lost is timed again elsewhere, under the same number.
        latest = {(timing.group, timing.workload): timing for timing in stored}.values()
        wanted = [timing for timing in latest if timing.repeat <= self.plan.study.restarts and self._counts(timing)]
        timings = list(map(self._without_stale_blocks, wanted))
        # A variant's blocks that were timed without the reference give way to any that were timed beside it.
        paired = {_series(block) for timing in timings if timing.is_paired for block in timing.blocks}
        for timing in timings:
            timing.blocks = [block for block in timing.blocks if timing.is_paired or _series(block) not in paired]
        return [timing for timing in timings if timing.blocks]

    def _without_stale_blocks(self, timing: TimedRounds) -> TimedRounds:
        unchanged = {name for name, key in timing.scheme_keys.items() if self._keys.schemes.get(name) == key}
        variants = {key for key in self.plan.ready_variants if key.scheme in unchanged}
        return timing.model_copy(update={"blocks": [block for block in timing.blocks if block.key in variants]})

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return [block for timing in self.timings for block in timing.blocks]

    def blocks_of(self, workload: str) -> list[Block]:
        return [block for block in self.blocks if block.workload == workload]

    @functools.cached_property
    def searches(self) -> list[RateSearch]:
        """For each variant and workload, the first search that was made, or else that it was skipped."""
        stored = self._read(RateSearch, (self._keys.of_search(*pair) for pair in self._variants_and_workloads))
        standing = [search for search in stored if not search.is_skipped or self.plan.keeps(search.rivalry)]
        first: dict[object, RateSearch] = {}
        for search in sorted(standing, key=lambda search: search.is_skipped):
            first.setdefault((search.key, search.workload), search)
        return sorted(first.values(), key=lambda search: search.group)

    @functools.cached_property
    def profiles(self) -> list[Profile]:
        stored = self._read(Profile, (self._keys.of_profile(*pair) for pair in self._variants_and_workloads))
        return list({(profile.key, profile.workload): profile for profile in stored}.values())

    @property
    def _variants_and_workloads(self) -> list[tuple[VariantKey, str]]:
        return [(key, workload.name) for key in self.plan.ready_variants for workload in self.plan.workloads]

    @functools.cached_property
    def quantized(self) -> dict[str, Quantized]:
        stored = self._read(Quantized, (self._keys.of_checkpoint(scheme.name) for scheme in self.plan.schemes))
        return {record.scheme: record for record in stored if not record.failure or record.group in self._groups}

    @functools.cached_property
    def scores(self) -> dict[str, Scores]:
        """For each scheme that has any, its score on the most items of each task.

        Schemes that predict alike have the same, whose `scheme` and `mode` say which server answered.
        """
        scores = {}
        reference = str(self.plan.reference)
        for scheme in self.plan.ready_schemes:
            passes = [one for task in self.plan.tasks for one in self._passes(scheme.name, task.name)]
            fullest: dict[str, TaskScore] = {}
            for task in (task for one in passes for task in one.tasks):
                if task.task not in fullest or task.asked >= fullest[task.task].asked:
                    fullest[task.task] = task
            if passes:
                latest = max(reversed(passes), key=lambda one: (one.scheme == scheme.name, one.group))
                scores[scheme.name] = latest.model_copy(update={"tasks": list(fullest.values())})
        best = {task.task: _best_filter(task) for task in scores[reference].tasks} if reference in scores else {}
        for record in scores.values():
            record.tasks = [
                task.model_copy(update={"headline": task.headline or best.get(task.task)}) for task in record.tasks
            ]
        return scores

    def _passes(self, scheme: str, entry: str) -> list[Scores]:
        passes = list(filter(self._counts, self._read(Scores, [self._keys.of_score(scheme, entry)])))
        paired = {task.task for one in passes if one.is_paired for task in one.tasks}
        passes = [one for one in passes if one.is_paired or one.tasks[0].task not in paired]
        if self.scores_windows(entry):
            return passes
        return [one for one in passes if not any(task.in_windows for task in one.tasks)]

    def scores_windows(self, entry: str) -> bool:
        """Whether long documents are cut: only for `limit: auto`, and not once the reference has scored them whole."""
        if entry not in self.plan.auto_entries:
            return False
        passes = self._read(Scores, [self._keys.of_score(str(self.plan.reference), entry)])
        tasks = [task for one in passes for task in one.tasks]
        whole = {task.task for task in tasks if not task.in_windows}
        return not tasks or any(task.task not in whole for task in tasks)

    def score(self, scheme: str | None, task: str) -> TaskScore | None:
        scores = self.scores.get(scheme or "")
        return scores.task(task) if scores else None

    def endings(self, scheme: str) -> list[ScoringEnd]:
        return list(filter(self._counts, self._read(ScoringEnd, [self._keys.predictions[scheme]])))

    def texts(self, scheme: str, task: str) -> Texts | None:
        """The requests and answers of a scheme's score on a set of requests, if the run holds them."""
        stored = self._read(Texts, [self._keys.of_score(scheme, task)])
        return max(reversed(stored), key=lambda texts: len(texts.items), default=None)

    def lacks_predictions(self, entry: str) -> bool:
        """Whether the run is without the reference's sketches on an entry of `tasks`, as a published one is."""
        return not (self.run and self.run.sketch_folder(self.plan, entry).exists())


def _series(block: Block) -> tuple[VariantKey, str, int]:
    return block.key, block.workload, block.repeat


def _best_filter(task: TaskScore) -> str | None:
    """Where filters take an answer out of a text in several ways, the one that suits the reference's way of writing."""
    filtered = [metric for metric in task.metrics if metric.name.startswith("exact_match,")]
    return max(reversed(filtered), key=lambda metric: metric.value).name if len(filtered) > 1 else None
