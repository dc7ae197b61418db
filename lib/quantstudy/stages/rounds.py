"""One workload's rounds in one group: the state behind the loop in measure.ipynb."""

from collections import defaultdict

import numpy as np

from quantstudy.analysis.budget import current_grades
from quantstudy.analysis.contenders import cannot_win
from quantstudy.analysis.ratios import is_precise
from quantstudy.config.workloads import Workload
from quantstudy.runs.done import Done
from quantstudy.runs.records import Block, Stop, VariantKey
from quantstudy.speed.turns import BlockTimer
from quantstudy.stages.measure import Measurement


class Rounds:
    """In a round, every variant serves one block of the same requests. They go on from those that the run holds."""

    def __init__(self, measurement: Measurement, timer: BlockTimer, workload: Workload) -> None:
        self.workload = workload
        self.number = self._first = measurement.group.first_rounds.get(workload.name, 0)
        self._measurement = measurement
        self._timer = timer
        self._study = measurement.plan.study
        self._new: list[Block] = []
        other_groups = measurement.run.groups(but=measurement.group.number)
        self._stored = [block for group in other_groups for block in group.blocks if block.workload == workload.name]
        self._earlier = [
            block for block in self._stored if block.repeat == measurement.group.repeat and block.round < self._first
        ]
        self._settled: list[VariantKey] = []
        self._grades = current_grades(measurement.plan, Done(scores=measurement.run.scores().values()))

    @property
    def variants(self) -> list[VariantKey]:
        """Those that are timed here, have not failed, and could still win."""
        measurement = self._measurement
        keys = measurement.group.timed[self.workload.name]
        return [key for key in keys if key in measurement.servers and key not in self._settled]

    def are_enough(self) -> bool:
        """Whether the study's `rounds` are served, and then its `precision`, its time or a decision is reached."""
        self._measurement.announce("timing", f"timing {self.workload.name}", self._share_done())
        return not self.variants or (self.number > self._first and self._reason_to_stop() is not None)

    def time_block(self, key: VariantKey) -> None:
        """Gives one variant its turn in this round."""
        measurement = self._measurement
        usual_seconds = max((block.seconds for block in self._new if block.key == key), default=0)

        def time_block(key: VariantKey) -> Block:
            return self._timer.time_block(measurement.servers[key], self.workload, self.number)

        if block := measurement.attempt(key, "timing", time_block, usual_seconds):
            self._new.append(block)

    def advance(self) -> None:
        """Ends the round. After the study's fewest, the variants that cannot win serve no more."""
        self.number += 1
        study = self._study
        if study.precision and self.number >= study.rounds and self.number % 2 == 0:  # a pair has both orders
            blocks = self._stored + self._new
            self._settled += cannot_win(self.variants, self.workload, blocks, self._measurement.plan, self._grades)

    def store(self) -> None:
        """Adds the blocks to the run, but for those of a variant that failed midway."""
        measurement = self._measurement
        if blocks := [block for block in self._new if block.key in measurement.servers]:
            measurement.result.settled[self.workload.name] = self._settled
            measurement.result.blocks += blocks
            measurement.result.stopped_by[self.workload.name] = self._reason_to_stop() or "rounds"
            measurement.read_memory()
            measurement.save()

    def _reason_to_stop(self) -> Stop | None:
        study = self._study
        if self.number < study.rounds:
            return None
        if not study.precision:
            return "rounds"
        if self._settled and all(key.scheme == self._measurement.plan.reference for key in self.variants):
            return "decided"
        blocks = self._of_live_variants(self._earlier + self._new)
        if is_precise(blocks, self._measurement.plan.reference, study.precision):
            return "precision"
        return "time" if self._seconds_each() >= study.timing_seconds else None

    def _of_live_variants(self, blocks: list[Block]) -> list[Block]:
        variants = self.variants
        return [block for block in blocks if block.key in variants]

    def _seconds_each(self) -> float:
        """How long a variant has served, on average."""
        seconds = defaultdict(list)
        for block in self._of_live_variants(self._earlier + self._new):
            seconds[block.round].append(block.seconds)
        return float(sum(map(np.mean, seconds.values())))

    def _share_done(self) -> float:
        """Of the group's timing, over all its workloads."""
        study = self._study
        by_time = self._seconds_each() / study.timing_seconds if study.precision else 1
        own = min(1, self.number / study.rounds, by_time)
        workloads = list(self._measurement.group.timed)
        return (workloads.index(self.workload.name) + own) / len(workloads)
