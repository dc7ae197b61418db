"""Opening a run for a plan: what is still valid stays, and what the plan replaces is set aside."""

from collections.abc import Callable, Sequence

from quantstudy.accuracy.answers import sketch_folder
from quantstudy.accuracy.lm_eval_files import keep_only
from quantstudy.analysis.budget import current_grades, judge
from quantstudy.analysis.contenders import cannot_win
from quantstudy.data.log import forget_other_logs
from quantstudy.planning.planner import with_work_left
from quantstudy.runs.done import Done, TimingKey
from quantstudy.runs.folder import MANIFEST, Run
from quantstudy.runs.plan import CacheKeys, Plan
from quantstudy.runs.records import Block, Goal, GroupResult, Record, Scores, VariantKey

_LATE_STAGES = ("timing", "scoring", "measuring")  # a variant that fails in these had started and proved itself


class Carryover:
    """What a plan can take over from the run in its folder. Nothing whole is changed before `open`."""

    def __init__(self, plan: Plan, reference_starts: Callable[[], bool]) -> None:
        self._plan = plan
        self._folder = plan.study.run_folder
        self._run = run = Run(self._folder) if (self._folder / MANIFEST).exists() else None
        if run:
            run.set_aside_damaged()
        self._ready = set(plan.ready_variants)
        self._stored_groups = run.groups() if run else []
        self._stored_scores = list(run.scores().values()) if run else []
        self._unchanged = run.plan.cache_keys.shared_with(plan.cache_keys) if run else CacheKeys()
        self._groups = [self._valid_part(group) for group in self._stored_groups]
        self._scores = [self._valid_scores(scores) for scores in self._stored_scores]
        self._why_replaced = "The study has changed"
        if run and plan.reference:
            self._drop_what_has_no_pair(plan.reference, reference_starts)
            self._keep_what_is_decided()
            self._reopen_timings(run.plan)
            self._ask_again_what_lacks_answers(run, plan.reference)

    def remaining_plan(self) -> Plan:
        done = Done(map(self._without_failures, self._groups), self._scores)
        for timing in _unclosed(self._groups, self._plan.reference):
            done.forget(timing)
        return with_work_left(self._plan, done)

    def open(self, plan: Plan) -> Run:
        """Writes the plan into the run. Stale records go first, so a run that is cut off here is never wrong."""
        run = self._run
        forget_other_logs(plan.study)
        if not run:
            return Run.create(self._folder, plan)
        if _dumped([*self._groups, *self._scores]) != _dumped([*self._stored_groups, *self._stored_scores]):
            print(f"{self._why_replaced}. The run as it was is now in {run.set_aside()}", flush=True)
        for group in self._groups:
            run.save(self._without_failures(group))
        for scores in self._scores:
            keep_only(run, scores.scheme, {task.task for task in scores.tasks})
            if scores.seconds:
                run.save(scores)
            else:
                run.forget(scores)
        for quantized in run.quantized().values():
            if quantized.failure or quantized.scheme not in self._unchanged.predictions:
                run.forget(quantized)
        is_carried_on = any(group.outcomes for group in self._groups)
        return Run.create(self._folder, plan, created=run.manifest.created if is_carried_on else "")

    def _drop_what_has_no_pair(self, reference: str, reference_starts: Callable[[], bool]) -> None:
        """What was measured while the reference had failed is measured again, if it can now be done beside it."""
        groups = [
            group.model_copy(update={"blocks": _paired_blocks(group, self._groups, reference)})
            for group in self._groups
        ]
        theirs = Done(scores=self._scores).scores_for(reference, self._plan)
        paired_entries = theirs.seconds if theirs else {}
        scores = [own.only([entry for entry in own.seconds if entry in paired_entries]) for own in self._scores]
        if _count(groups, scores) < _count(self._groups, self._scores) and reference_starts():
            self._groups = groups
            self._scores = scores
            self._why_replaced = "What lacks its reference is measured again"

    def _keep_what_is_decided(self) -> None:
        """Under a new budget or more time, a scheme that its stored scores already decide needs no server."""
        plan = self._plan
        budget = plan.study.accuracy_budget
        if not (budget and plan.reference and plan.auto_entries):
            return
        reference = Done(scores=self._scores).scores_for(plan.reference, plan)
        failed = {outcome.scheme for group in self._groups for outcome in group.outcomes if outcome.failure}
        goal = Goal.of(plan.study)
        for scores in self._scores:
            if plan.reference in failed and scores is not reference:  # it may have been left short of items
                scores.goal = None
            if scores.goal and scores.goal.covers(goal):
                continue
            if scores is reference or judge(scores, reference, budget, is_finished=True).status != "undecided":
                scores.goal = goal

    def _reopen_timings(self, earlier: Plan) -> None:
        """A variant that left the timing goes on, if under a new budget or without its rival it could win."""
        plan = self._plan
        has_same_rivals = all(self._is_valid(key) for key in earlier.ready_variants)
        if has_same_rivals and earlier.study.accuracy_budget == plan.study.accuracy_budget:
            return
        grades = current_grades(plan, Done(scores=self._scores))
        for group in self._groups:
            group.searches = [search for search in group.searches if not search.is_skipped]
        for workload in plan.workloads:
            blocks = [block for group in self._groups for block in group.blocks if block.workload == workload.name]
            for group in self._groups:
                settled = [key for key in group.settled.get(workload.name, []) if self._is_valid(key)]
                still_settled = cannot_win(settled, workload, blocks, plan, grades) if settled else []
                if still_settled != settled:
                    group.settled[workload.name] = still_settled
                    group.stopped_by[workload.name] = "rounds"

    def _ask_again_what_lacks_answers(self, run: Run, reference: str) -> None:
        """A run whose sketches are gone, as a published one's are, has the reference answer its items again."""
        plan = self._plan
        done = Done(scores=self._scores)
        growing = {entry for scheme in plan.ready_schemes for entry in done.unscored(scheme.name, plan)}
        lacking = {entry for entry in growing if not sketch_folder(run, plan, entry).exists()}
        for scores in self._scores:
            for task in scores.tasks:
                if task.entry in lacking and scores.scheme in plan.predicting_like(reference):
                    scores.limits[task.entry] = 0
                    scores.goal = None
                    self._why_replaced = "The run lacks the reference's predictions, so some items are asked again"

    def _is_valid(self, key: VariantKey) -> bool:
        return key in self._ready and key.scheme in self._unchanged.schemes

    def _valid_part(self, group: GroupResult) -> GroupResult:
        if group.repeat > self._plan.study.restarts:
            return GroupResult(number=group.number, outcomes=[], effort=group.effort)

        def valid(records: list, workloads: dict[str, str]) -> list:
            return [record for record in records if self._is_valid(record.key) and record.workload in workloads]

        unchanged = self._unchanged
        return group.model_copy(
            update={
                "outcomes": [outcome for outcome in group.outcomes if self._is_valid(outcome.key)],
                "blocks": valid(group.blocks, unchanged.timings),
                "searches": valid(group.searches, unchanged.searches),
                "profiles": valid(group.profiles, unchanged.timings),
                "settled": {name: keys for name, keys in group.settled.items() if name in unchanged.timings},
                "stopped_by": {name: why for name, why in group.stopped_by.items() if name in unchanged.timings},
            }
        )

    def _valid_scores(self, scores: Scores) -> Scores:
        is_valid = scores.key in self._ready and scores.scheme in self._unchanged.predictions
        # Scores on windows say nothing of the whole documents that a fixed `limit` asks for.
        unwanted = {task.entry for task in scores.tasks if task.in_windows} - set(self._plan.auto_entries)
        entries = [entry for entry in scores.seconds if entry in self._unchanged.tasks and entry not in unwanted]
        return scores.only(entries if is_valid else [])

    def _without_failures(self, group: GroupResult) -> GroupResult:
        """A failed variant is tried again. What it had finished stays, but for its checks, so that it has to start."""
        failed = {outcome.key for other in self._groups for outcome in other.outcomes if outcome.failure}
        outcomes = [
            outcome.model_copy(update={"failure": None, "check": None}) if outcome.key in failed else outcome
            for outcome in group.outcomes
            if not outcome.failure or (outcome.proof and outcome.failure.stage in _LATE_STAGES)
        ]
        return group.model_copy(update={"outcomes": outcomes, "finished": True})


def _count(groups: list[GroupResult], scores: list[Scores]) -> int:
    return sum(len(group.blocks) for group in groups) + sum(len(own.seconds) for own in scores)


def _paired_blocks(group: GroupResult, groups: list[GroupResult], reference: str) -> list[Block]:
    """The blocks beside which the reference was timed: in this group if it belongs to it, or else on that machine."""
    has_reference = any(outcome.scheme == reference for outcome in group.outcomes)
    timed = {
        (block.workload, block.repeat, block.machine)
        for other in ([group] if has_reference else groups)
        for block in other.blocks
        if block.scheme == reference
    }
    return [block for block in group.blocks if (block.workload, block.repeat, block.machine) in timed]


def _unclosed(groups: list[GroupResult], reference: str | None) -> list[TimingKey]:
    """The reference's timings that did not come last, as they must where servers run one at a time.

    Without that closing one, the machine's drift would count as none.
    """
    blocks = [block for group in sorted(groups, key=lambda group: group.number) for block in group.blocks]
    its_blocks = [block for block in blocks if block.scheme == reference]
    its_groups = {block.group for block in its_blocks}
    its_last = {TimingKey(block.key, block.workload, block.repeat): block.group for block in its_blocks}
    last_without_it = {(block.workload, block.repeat): block.group for block in blocks if block.group not in its_groups}
    return [
        timing for timing, group in its_last.items() if last_without_it.get((timing.workload, timing.repeat), 0) > group
    ]


def _dumped(records: Sequence[Record]) -> list[str]:
    """The records as text, in which NaN equals itself."""
    return [
        record.model_dump_json(exclude={"goal", "settled", "stopped_by", "searches"})
        + "".join(search.model_dump_json() for search in getattr(record, "searches", []) if not search.is_skipped)
        for record in records
    ]
