"""What a study still has to measure. This is the one place that decides it, from the plan and the run's records.

Opening a run, a stage's notebook and a worker all ask here, so a study that was cut off or changed simply goes on.
"""

import functools
from collections.abc import Sequence

from quantstudy.analysis.budget import RECOMMENDABLE, Grade, judge_scheme, unscored
from quantstudy.analysis.ratios import Comparison, request_cost
from quantstudy.config.workloads import Workload, profiled_workloads, searched_workloads
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Block, TimedRounds, VariantKey

_LOOKS = 10  # a variant is held against the others again and again, and its interval allows for about this many


def missing(plan: Plan, run: Run | None) -> "Missing":
    """What the run lacks at this moment for the plan."""
    return Missing(Evidence(run, plan))


class Missing:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.plan = evidence.plan

    @functools.cached_property
    def grades(self) -> dict[str, Grade]:
        """What is known by now of each scheme's accuracy. With no budget or no tasks, nothing counts against any."""
        budget = self.plan.study.accuracy_budget
        if not (budget and self.plan.tasks):
            return {}
        return {each.name: judge_scheme(each.name, self.evidence, budget).grade for each in self.plan.ready_schemes}

    @functools.cached_property
    def losers(self) -> set[str]:
        """The schemes that `race` takes no further, since they are outside the budget. `fit` may pick any that fits."""
        outside = {name for name, grade in self.grades.items() if grade == "outside"}
        return {name for name in outside if self.plan.study.race and not self.plan.fits(name)}

    def entries(self, scheme: str) -> list[str]:
        """The entries of `tasks` that the scheme has to answer.

        The reference answers again where others need its predictions and the run has lost them.
        """
        plan = self.plan
        entries = unscored(scheme, self.evidence)
        if plan.predicts_like_reference(scheme):
            needed = {entry for other in plan.ready_schemes for entry in unscored(other.name, self.evidence)}
            entries += sorted(filter(self.evidence.lacks_predictions, needed - set(entries)))
        return entries

    def searches(self, key: VariantKey) -> list[Workload]:
        """The workloads whose highest rate has yet to be found on the variant."""
        done = {search.workload for search in self.evidence.searches if search.key == key}
        wanted = searched_workloads(self.plan.workloads_of(key.scheme))
        return [workload for workload in wanted if workload.name not in done]

    def profiles(self, key: VariantKey) -> list[Workload]:
        done = {profile.workload for profile in self.evidence.profiles if profile.key == key}
        wanted = profiled_workloads(self.plan.workloads_of(key.scheme)) if self.plan.study.profile else []
        return [workload for workload in wanted if workload.name not in done]

    def timings(self, key: VariantKey, repeat: int) -> dict[str, int]:
        """The workloads that the variant has yet to be timed at, each with the rounds that it has already."""
        study = self.plan.study
        of_repeat = [timing for timing in self.evidence.timings if timing.repeat == repeat]
        lacking = {}
        for workload in self.plan.workloads_of(key.scheme):
            timings = [each for each in of_repeat if each.workload == workload.name]
            if key.scheme == self.plan.reference and self._lacks_closing_turn(key, timings):
                timings = []
            timings = [timing for timing in timings if any(block.key == key for block in timing.blocks)]
            blocks = [block for timing in timings for block in timing.blocks if block.key == key]
            rounds = 1 + max((block.round for block in blocks), default=-1)
            is_precise = not study.precision or any(self._went_far_enough(each, key, workload) for each in timings)
            if rounds < study.rounds or not is_precise:
                lacking[workload.name] = rounds
        return lacking

    def _lacks_closing_turn(self, reference: VariantKey, timings: list[TimedRounds]) -> bool:
        """Where servers run one at a time, the reference must come last, or the machine's drift would count as none."""
        bundles = {block.bundle for timing in timings for block in timing.blocks if block.key == reference}
        if self.plan.machine.places > 1 and len(bundles) > 1:  # its starts in the other bundles show the drift
            return False
        variants = [{block.key for block in timing.blocks} for timing in timings]
        telling = [
            keys for keys in variants if reference in keys or all(key.scheme != reference.scheme for key in keys)
        ]
        return bool(telling) and reference not in telling[-1]

    def _went_far_enough(self, timing: TimedRounds, key: VariantKey, workload: Workload) -> bool:
        """Whether this study would have stopped the variant's rounds where that timing did."""
        study = self.plan.study
        settled = [other for other in timing.settled if other in {block.key for block in timing.blocks}]
        still_settled = settled
        if settled and not self.plan.keeps(timing.rivalry):
            still_settled = self.cannot_win(settled, workload)
        if key in still_settled:
            return True
        if still_settled != settled or not (timing.effort.precision and study.precision):
            return False
        if timing.stopped_by == "precision":
            return timing.effort.precision <= study.precision
        if timing.stopped_by == "time":
            return timing.effort.timing_seconds >= study.timing_seconds
        return timing.stopped_by == "decided"

    def needs_server(self, key: VariantKey, repeat: int) -> bool:
        """Whether the variant lacks anything but scores, which another variant of its scheme could give."""
        is_first_start = repeat == 0
        lacks_the_rest = key not in self.evidence.checks or self.searches(key) or self.profiles(key)
        return bool(self.timings(key, repeat) or (is_first_start and lacks_the_rest))

    def part_of(self, group: Group) -> Group:
        """What is left of a group that was dealt out earlier. It has no variants if nothing is."""
        if self.evidence.has_finished(group):
            return group.model_copy(update={"variants": [], "timed": {}})
        reference = self.plan.reference
        rivals = [key for key in group.variants if key.scheme != reference]
        variants = [key for key in group.variants if key.scheme not in self.losers]
        if rivals and all(key.scheme in self.losers for key in rivals):  # the reference came only for their sake
            variants = [key for key in variants if not group.only_scores and self.needs_server(key, group.repeat)]
        stored = {timing.workload for timing in self.evidence.timings if timing.group == group.number}
        timed = {}
        for name in (name for name in group.timed if name not in stored):
            present = [key for key in group.timed[name] if key in variants]
            # The reference is timed beside every rival, however many rounds it has.
            if keys := [key for key in present if key.scheme == reference or name in self.timings(key, group.repeat)]:
                timed[name] = keys
        return group.model_copy(update={"variants": variants, "timed": timed})

    @property
    def groups(self) -> list[Group]:
        """The plan's groups that still have work."""
        return [group for group in self.plan.groups if self.part_of(group).variants]

    def cannot_win(
        self, variants: list[VariantKey], workload: Workload, unstored: Sequence[Block] = (), at_cost: bool = False
    ) -> list[VariantKey]:
        """The variants that are outside the budget, or clearly slower than one that may be served, in any group.

        The reference links the groups and the control measures the noise, so neither is among them. Only when it
        comes to the bill (`at_cost`) is the control left out, and so are the reference's slower modes.
        """
        plan = self.plan
        blocks = [*self.evidence.blocks_of(workload.name), *unstored]
        comparisons = [Comparison(blocks), Comparison(blocks, request_cost)]
        accurate = [key for key in comparisons[0].log_costs if self.grades.get(key.scheme, "shown") in RECOMMENDABLE]
        allowed = [key for key in accurate if not plan.scheme(key.scheme).is_control]

        def is_beaten(key: VariantKey, rival: VariantKey) -> bool:
            if rival == key or plan.variant(rival).devices > plan.variant(key).devices:
                return False
            ratios = [comparison.speedup(rival, key) for comparison in comparisons]
            return all(ratio and ratio.logarithm.interval(_LOOKS * len(allowed)).low > 0 for ratio in ratios)

        def has_lost(key: VariantKey) -> bool:
            if plan.scheme(key.scheme).is_control:
                return at_cost
            if key.scheme == plan.reference:
                return at_cost and any(is_beaten(key, rival) for rival in allowed if rival.scheme == key.scheme)
            if self.grades.get(key.scheme) == "outside":
                return True
            # With an SLO, a slower variant can still be the smallest that meets it.
            return (at_cost or not workload.slo) and any(is_beaten(key, rival) for rival in allowed)

        return list(filter(has_lost, variants))
