"""Opening a run for a plan: what is still valid stays, and what the plan replaces is set aside."""

import contextlib
from collections.abc import Callable, Sequence

from pydantic import ValidationError

from quantstudy.planning.cache_keys import CacheKeys
from quantstudy.planning.planner import Plan
from quantstudy.planning.scheduler import Done
from quantstudy.runs.folder import MANIFEST, Run
from quantstudy.runs.records import Block, GroupResult, Record, Scores, VariantKey
from quantstudy.versions import provenance


class Carryover:
    """What a plan can take over from the run in its folder. Nothing is changed before `open`."""

    def __init__(self, plan: Plan, reference_starts: Callable[[], bool]) -> None:
        self._plan, self._folder = plan, plan.study.run_folder
        self._run = Run(self._folder) if (self._folder / MANIFEST).exists() else None
        self._ready = {variant.key for variant in plan.variants if variant.status == "ready"}
        self._earlier = CacheKeys(schemes={}, timings={}, searches={}, tasks={})
        with contextlib.suppress(ValidationError):
            self._earlier = CacheKeys.model_validate(self._run and self._run.plan.get("cache_keys"))
        self._stored_groups = self._run.groups() if self._run else []
        self._stored_scores = list(self._run.scores().values()) if self._run else []
        self._groups = [self._valid_part(group) for group in self._stored_groups]
        self._scores = [self._valid_scores(scores) for scores in self._stored_scores]
        self._why_replaced = "The study has changed"
        if plan.reference:
            self._drop_what_has_no_pair(plan.reference, reference_starts)

    def remaining_plan(self) -> Plan:
        done = Done.of([self._without_failures(group) for group in self._groups], self._scores)
        done.timed -= _unclosed(self._groups, self._plan.reference)
        return self._plan.after(done)

    def open(self, plan: Plan) -> Run:
        """Stale records go before the new manifest comes, so a run that is cut off here is never wrong."""
        run = self._run
        if run and (
            _dumped(self._groups) != _dumped(self._stored_groups)
            or _dumped(self._scores) != _dumped(self._stored_scores)
        ):
            print(f"{self._why_replaced}. The run as it was is now in {run.set_aside()}", flush=True)
        if run:
            for group, stored in zip(map(self._without_failures, self._groups), self._stored_groups, strict=True):
                if group.model_dump_json() != stored.model_dump_json():
                    run.save(group)
            for scores, as_stored in zip(self._scores, self._stored_scores, strict=True):
                if not scores.seconds:
                    run.forget(scores)
                elif scores.seconds != as_stored.seconds:
                    run.save(scores)
            for quantized in run.quantized().values():
                if quantized.failure or not self._is_same("schemes", quantized.scheme):
                    run.forget(quantized)
        is_carried_on = run and any(group.outcomes for group in self._groups)
        created = run.manifest["created"] if run and is_carried_on else ""
        return Run.create(self._folder, plan.model_dump(mode="json"), provenance(), created)

    def _drop_what_has_no_pair(self, reference: str, reference_starts: Callable[[], bool]) -> None:
        """What was measured while the reference had failed is measured again, if it can now be done beside it."""
        groups = [
            group.model_copy(update={"blocks": _paired_blocks(group, self._groups, reference)})
            for group in self._groups
        ]
        scored = {entry for scores in self._scores if scores.scheme == reference for entry in scores.seconds}
        scores = [_only(each, [entry for entry in each.seconds if entry in scored]) for each in self._scores]
        if _count(groups, scores) < _count(self._groups, self._scores) and reference_starts():
            self._groups, self._scores = groups, scores
            self._why_replaced = "What lacks its reference is measured again"

    def _is_same(self, kind: str, name: str) -> bool:
        return getattr(self._earlier, kind).get(name, "") == getattr(self._plan.cache_keys, kind).get(name)

    def _is_valid(self, key: VariantKey) -> bool:
        return key in self._ready and self._is_same("schemes", key.scheme)

    def _valid_part(self, group: GroupResult) -> GroupResult:
        if group.repeat > self._plan.study.restarts:
            return GroupResult(number=group.number, outcomes=[])

        def valid(records: list, kind: str) -> list:
            return [each for each in records if self._is_valid(each.key) and self._is_same(kind, each.workload)]

        return group.model_copy(
            update={
                "outcomes": [each for each in group.outcomes if self._is_valid(each.key)],
                "blocks": valid(group.blocks, "timings"),
                "searches": valid(group.searches, "searches"),
                "profiles": valid(group.profiles, "timings"),
                "stopped_by": {name: why for name, why in group.stopped_by.items() if self._is_same("timings", name)},
            }
        )

    def _valid_scores(self, scores: Scores) -> Scores:
        entries = [entry for entry in scores.seconds if self._is_valid(scores.key) and self._is_same("tasks", entry)]
        return _only(scores, entries)

    def _without_failures(self, group: GroupResult) -> GroupResult:
        """A failed variant is tried again. What it had finished stays, but for its checks, so that it has to start."""
        failed = {each.key for other in self._groups for each in other.outcomes if each.failure}
        outcomes = [
            each.model_copy(update={"failure": None, "check": None}) if each.key in failed else each
            for each in group.outcomes
            if not each.failure or (each.proof and each.failure.stage in ("timing", "scoring", "measuring"))
        ]
        return group.model_copy(update={"outcomes": outcomes, "finished": True})


def _count(groups: list[GroupResult], scores: list[Scores]) -> int:
    return sum(len(group.blocks) for group in groups) + sum(len(each.seconds) for each in scores)


def _only(scores: Scores, entries: list[str]) -> Scores:
    tasks = [task for task in scores.tasks if task.entry in entries]
    return scores.model_copy(update={"tasks": tasks, "seconds": {entry: scores.seconds[entry] for entry in entries}})


def _paired_blocks(group: GroupResult, groups: list[GroupResult], reference: str) -> list[Block]:
    """The reference must have been timed in this group if it belongs to it, and otherwise on the same machine."""
    near = [group] if any(each.scheme == reference for each in group.outcomes) else groups
    timed = {
        (each.workload, each.repeat, each.machine)
        for other in near
        for each in other.blocks
        if each.scheme == reference
    }
    return [each for each in group.blocks if (each.workload, each.repeat, each.machine) in timed]


def _unclosed(groups: list[GroupResult], reference: str | None) -> set[tuple[VariantKey, str, int]]:
    """Where servers run one at a time, the reference also comes last: without that, drift would count as none."""
    blocks = [each for group in sorted(groups, key=lambda group: group.number) for each in group.blocks]
    latest = {(each.key, each.workload, each.repeat): each.group for each in blocks if each.scheme == reference}
    shared = {each.group for each in blocks if each.scheme == reference}
    alone = {(each.workload, each.repeat): each.group for each in blocks if each.group not in shared}
    return {timing for timing, group in latest.items() if alone.get(timing[1:], 0) > group}


def _dumped(records: Sequence[Record]) -> list[str]:
    """As text, in which NaN equals itself."""
    return [record.model_dump_json() for record in records]
