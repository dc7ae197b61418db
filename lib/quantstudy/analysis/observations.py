"""This module sorts a run's records by variant, scheme and workload. Its figures and decision come from them."""

import dataclasses
import functools
import math
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from quantstudy.analysis.accuracy import Pair, leading_metric, pair_with
from quantstudy.analysis.budget import Judgement, judge_scheme, unscored
from quantstudy.analysis.capacity import BOUNDED, Capacity, searched_capacity, timed_capacity
from quantstudy.analysis.closeness import length_ratio
from quantstudy.analysis.missing import Missing
from quantstudy.analysis.ratios import Comparison, Scale, block_cost
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Block, Check, Failure, Metric, Outcome, Proof, Scores, TaskScore, VariantKey

DRIFT = 1.1  # a change in the machine's speed beyond which times from different moments do not compare

_ACCIDENTS = ("starting", "timing", "scoring", "measuring")  # stages whose failure says nothing against the figures
_FEWEST_BLOCKS = 4
_LEAST_FACTOR = math.log(2)
_LEAST_SECONDS = 1
_TIMES_THE_SPREAD = 3  # of the variant's other blocks, from the fastest to the slowest


class Observations:
    """What a run holds at the moment of opening. Opening it needs neither the model nor torch."""

    def __init__(self, run: Run | str | Path) -> None:
        self.run = run if isinstance(run, Run) else Run(run)
        self.plan = self.run.plan
        self.study = self.plan.study
        self.machine = self.plan.machine
        self.reference = self.plan.reference
        self.evidence = Evidence(self.run)
        self.quantized = self.evidence.quantized
        self.searches = self.evidence.searches
        self.held_up = _held_up(self.evidence.blocks)  # which count in no figure
        self.blocks = [block for block in self.evidence.blocks if not any(block is other for other in self.held_up)]
        self.keys = [variant.key for variant in self.plan.variants]
        self.schemes = list(dict.fromkeys(key.scheme for key in self.keys))
        timed = {block.workload for block in self.blocks}
        self.workloads = [workload for workload in self.plan.workloads if workload.name in timed]
        self.outcomes: dict[VariantKey, list[Outcome]] = defaultdict(list)
        for outcome in self.evidence.outcomes:
            self.outcomes[outcome.key].append(outcome)
        self.scores = self._scores_by_scheme()
        self._scales: dict[str, Scale] = {}

    @property
    def is_finished(self) -> bool:
        return not Missing(self.evidence).groups

    @property
    def environment(self) -> dict[str, str]:
        """The machine, the code and the packages that measured the run."""
        about = self.run.manifest.provenance
        machine = {"machine": self.machine.describe(), "driver": self.machine.driver or "none"}
        return machine | {"code": (about.commit or "unknown")[:12], "Python": about.python} | about.packages

    @property
    def memory_bandwidth(self) -> float | None:
        """The most bytes a second that one device was seen to read."""
        return max((each.memory_bandwidth for each in self.evidence.outcomes if each.memory_bandwidth), default=None)

    @functools.cached_property
    def statuses(self) -> dict[VariantKey, str]:
        """Each variant is skipped, failed, dropped by the race, measured or, until its group is done, pending."""
        losers = Missing(self.evidence).losers
        timed = {block.key for block in self.blocks}

        def status(key: VariantKey) -> str:
            if self.plan.variant(key).status == "skipped":
                return "skipped"
            if self.failure(key):
                return "failed"
            if key.scheme in losers and key not in timed:
                return "dropped"
            return "measured" if any(outcome.is_finished for outcome in self.outcomes[key]) else "pending"

        return {key: status(key) for key in self.keys}

    @property
    def measured(self) -> list[VariantKey]:
        return [key for key, status in self.statuses.items() if status == "measured"]

    @property
    def candidates(self) -> list[VariantKey]:
        """The measured variants that one could serve, which are all but the control's and the simulated ones."""
        unservable = {scheme.name for scheme in self.plan.schemes if scheme.is_control or scheme.is_simulated}
        return [key for key in self.measured if key.scheme not in unservable]

    @property
    def lightest(self) -> Workload | None:
        """The workload with the least load, which decides latency."""
        return min(self.workloads, key=lambda workload: (workload.rate or 0, workload.weight), default=None)

    @property
    def heaviest(self) -> Workload | None:
        """The workload with the most users. At a fixed rate all that keep up have one throughput, so none counts."""
        closed = [workload for workload in self.workloads if not workload.rate]
        return max(closed, key=lambda workload: workload.weight, default=None)

    def devices(self, key: VariantKey) -> int:
        """How many devices the variant uses. A CPU's server has the one machine, however many workers share it."""
        return self.plan.variant(key).devices if self.machine.gpus else 1

    def server_price(self, key: VariantKey) -> float:
        """The price of an hour on all the variant's devices, or 0 if the study gives none."""
        return (self.study.price_per_hour or 0) * self.devices(key)

    def failure(self, key: VariantKey) -> Failure | None:
        """Why the variant has no figures. A server that died in one group does not undo what it finished in others."""
        failures = [outcome.failure for outcome in self.outcomes[key] if outcome.failure]
        is_excused = failures and all(failure.stage in _ACCIDENTS for failure in failures) and self._is_whole(key)
        return None if is_excused else next(iter(failures), None)

    def deaths(self, key: VariantKey) -> list[Failure]:
        """Lists the deaths of its server that a variant came through with its figures."""
        found = [each for outcome in self.outcomes[key] for each in (*outcome.deaths, outcome.failure) if each]
        return [] if self.failure(key) else found

    def _is_whole(self, key: VariantKey) -> bool:
        return (
            any(outcome.is_finished and not outcome.failure for outcome in self.outcomes[key])
            and all(self.blocks_of(workload.name, key) for workload in self.plan.workloads_of(key.scheme))
            and not unscored(key.scheme, self.evidence)
        )

    def proof(self, key: VariantKey) -> Proof | None:
        return next((outcome.proof for outcome in self.outcomes[key] if outcome.proof), None)

    def check(self, key: VariantKey) -> Check | None:
        return next((outcome.check for outcome in self.outcomes[key] if outcome.check), None)

    def peak_bytes(self, key: VariantKey) -> int | None:
        return max((outcome.peak_bytes for outcome in self.outcomes[key] if outcome.peak_bytes), default=None)

    def compile_seconds(self, key: VariantKey) -> float | None:
        """How long compiling took, at a start that did not find the graph in the cache."""
        proofs = [outcome.proof for outcome in self.outcomes[key] if outcome.proof]
        return next((proof.compile_seconds for proof in proofs if proof.compile_seconds), None)

    def blocks_of(self, workload: str, key: VariantKey | None = None) -> list[Block]:
        return [block for block in self.blocks if block.workload == workload and key in (None, block.key)]

    def scale(self, workload: Workload) -> Scale:
        if workload.name not in self._scales:
            self._scales[workload.name] = Scale(workload, self.blocks_of(workload.name))
        return self._scales[workload.name]

    def has_drifted(self, workload: Workload) -> bool:
        """Whether the machine was clearly faster for some variants than for others."""
        slowness = [self.scale(workload).work.slowness(key) for key in self.measured]
        return max(slowness) > DRIFT * min(slowness)

    def fastest_reference(self, comparison: Comparison) -> VariantKey | None:
        """The reference in its fastest mode, which the page's speedups are over."""
        keys = [key for key in self.measured if key.scheme == self.reference and key in comparison.log_costs]
        return min(keys, key=lambda key: (round(comparison.log_costs[key], 9), -key.optimization), default=None)

    def capacities(self, slo: Slo | None = None) -> list[dict[VariantKey, Capacity]]:
        """Finds each variant's capacity at each kind of request with an SLO or a bill. `slo` replaces the study's."""
        with_slo = {workload.shape for workload in self.workloads if workload.slo}
        kinds = {
            (workload.shape, workload.slo): workload
            for workload in sorted(self.workloads, key=lambda workload: workload.weight)
            if workload.slo or (workload.shape not in with_slo and (self.plan.target_rate or (slo and not with_slo)))
        }
        return [
            {key: found for key in self.measured if (found := self._capacity(key, kind, slo or kind.slo))}
            for kind in kinds.values()
        ]

    def _capacity(self, key: VariantKey, kind: Workload, slo: Slo | None) -> Capacity | None:
        loads = {workload.name: workload for workload in self.workloads if workload.shape == kind.shape}
        timed = [timed_capacity(load, self.blocks_of(load.name, key), slo) for load in loads.values()]
        found = max(filter(None, timed), key=lambda each: (each.rate, each.workload.weight), default=None)
        for search in self.searches:
            load = loads.get(search.workload)
            if search.key == key and not search.is_skipped and load and load.slo == kind.slo:
                found = searched_capacity(load, search, slo or BOUNDED, found)
                break
        if not found:
            return None
        is_offered = found.workload.rate and not found.search  # then the load sets the rate, and not the machine
        group = found.search.group if found.search else None
        slowness = 1 if is_offered else self.scale(found.workload).work.slowness(key, group)
        # A scheme pays for answers that are clearly longer than the reference's.
        ratios = [length_ratio(task.own, task.looks) for task in self.own_answers(key.scheme) if task.own]
        longer = max((ratio.value for ratio in ratios if ratio and ratio.low > 1), default=1)
        return dataclasses.replace(found, slowness=slowness, longer=longer)

    def contenders(self, capacities: dict[VariantKey, Capacity]) -> dict[VariantKey, Capacity]:
        """Leaves out the variants whose rate was not searched for, as they had lost already."""
        skipped = {search.key for search in self.searches if search.is_skipped}
        return {key: capacity for key, capacity in capacities.items() if capacity.search or key not in skipped}

    def pair(self, task: TaskScore) -> Pair | None:
        """A scheme's score and the reference's, on the items that both have answered."""
        return pair_with(task, self.scores.get(self.reference or ""))

    def judgements(self, budget: Budget | None) -> dict[str, Judgement]:
        """Holds every scheme that ran, but the reference, against a budget."""
        if not budget or not self.plan.tasks:
            return {}
        ran = {key.scheme for key, status in self.statuses.items() if status in ("measured", "dropped")}
        unscored_controls = {scheme.name for scheme in self.plan.schemes if scheme.is_control} - set(self.scores)
        names = [name for name in self.schemes if name in ran - unscored_controls and name != self.reference]
        return {name: judge_scheme(name, self.evidence, budget) for name in names}

    def _scores_by_scheme(self) -> dict[str, Scores]:
        """The scores of each scheme. One that only shares another's has them if a server of its own has worked."""
        found = {}
        for scheme, scores in self.evidence.scores.items():
            working = [key for key in self.keys if key.scheme == scheme and self.check(key) and not self.failure(key)]
            if scores.scheme == scheme:
                found[scheme] = scores
            elif working:
                key = next((key for key in working if key.mode == scores.mode), working[-1])
                found[scheme] = scores.model_copy(update=key._asdict())
        return found

    def own_answers(self, scheme: str | None) -> list[TaskScore]:
        """The scheme's scores on the log or on the built-in requests."""
        scores = self.scores.get(scheme or "")
        return [task for task in scores.tasks if task.own] if scores else []

    def leading_metrics(self) -> list[tuple[TaskScore, Metric]]:
        """Returns each task with the metric that stands for it.

        The tasks are the reference's or, if it has none, any scheme's. A task group stands for its members.
        """
        scores = self.scores.get(self.reference or "") or next(iter(self.scores.values()), None)
        tasks = scores.tasks if scores else []
        return [(task, leading_metric(task)) for task in tasks if task.metrics and not task.is_member]


def _held_up(blocks: list[Block]) -> list[Block]:
    """Finds, for each variant and workload, the one block that took far longer than all its others, if any did.

    A round whose requests took every variant longer is no accident, and neither is a delay that comes again.
    """
    rows = [(str(each.key), each.workload, each.group, each.repeat, each.round, block_cost(each)) for each in blocks]
    table = pd.DataFrame(rows, columns=["variant", "workload", "group", "repeat", "round", "cost"])
    table["cost"] = np.log(table["cost"].astype(float).clip(lower=1e-9))
    table["slowness"] = table["cost"] - table.groupby(["variant", "workload", "group"])["cost"].transform("median")
    excess = {}  # by block, the slowness that the others of its round do not share
    for _, of_round in table.groupby(["workload", "repeat", "round"])["slowness"]:
        slowness = of_round.to_dict()
        for index in slowness:
            others = [slowness[other] for other in slowness if other != index]
            excess[index] = slowness[index] - max(0, statistics.median(others or [0]))
    found = []
    for _, of_variant in table.groupby(["variant", "workload"], sort=False):
        if len(of_variant) < _FEWEST_BLOCKS:
            continue
        fastest, *_, second, slowest = sorted(of_variant.index, key=excess.__getitem__)
        gap = excess[slowest] - excess[second]
        is_far = gap > max(_LEAST_FACTOR, _TIMES_THE_SPREAD * (excess[second] - excess[fastest]))
        if is_far and blocks[slowest].seconds * (1 - math.exp(-gap)) > _LEAST_SECONDS:
            found.append(blocks[slowest])
    return found
