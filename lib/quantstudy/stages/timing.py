"""The speed steps of measure.ipynb."""

import itertools
from collections.abc import Iterator
from typing import Literal

import pandas as pd

from quantstudy.analysis.ratios import is_precise
from quantstudy.analysis.speed import samples_frame
from quantstudy.config.workloads import Workload, profiled_workloads, searched_workloads
from quantstudy.planning.lengths import most_requests
from quantstudy.planning.scheduler import Done
from quantstudy.runs.records import Block, RateSearch, VariantKey
from quantstudy.serving.command import cpu_threads
from quantstudy.speed.profiler import main_memory_bandwidth, profile_operators
from quantstudy.speed.search import search_rate
from quantstudy.speed.traffic import Traffic
from quantstudy.speed.turns import BlockTimer, order_of_turns
from quantstudy.stages.measure import Measurement

Stop = Literal["precision", "time", "rounds"]


class Timing:
    def __init__(self, measurement: Measurement) -> None:
        self._measurement, self._plan, self._group = measurement, measurement.plan, measurement.group
        self._study, self._result = self._plan.study, measurement.result
        traffic = Traffic(self._study, self._plan.model)
        self._timer = BlockTimer(traffic, self._group.number, self._group.repeat, self._group.bundle)
        self._done = Done.by_other_groups(measurement.run, self._group.number)

    def warm_up(self) -> None:
        measurement = self._measurement
        for key, server in measurement.each_server():
            workloads = [each for each in self._plan.workloads if key in self._group.timed.get(each.name, [])]
            if workloads := workloads or self._searches_for(key) or self._profiles_for(key):
                measurement.announce("warming", "warming up")
                with measurement.dropping_on_error(key, "timing"):
                    measurement.outcomes[key].became_steady = self._timer.warm_up(server.endpoint, workloads)

    def take_turns(self) -> pd.DataFrame:
        """Returns a row for each timed request."""
        measurement = self._measurement
        workloads = [each for each in self._plan.workloads if each.name in self._group.timed]
        for index, workload in enumerate(workloads):
            blocks: list[Block] = []
            for round in itertools.count():
                players = [key for key in self._group.timed[workload.name] if key in measurement.servers]
                blocks = [block for block in blocks if block.key in players]
                if not players or (stop := self._reason_to_stop(blocks, round)):
                    break
                done = (index + self._share_done(blocks, round)) / len(workloads)
                measurement.announce("timing", f"timing {workload.name}", done)
                for key in order_of_turns(players, round):
                    with measurement.dropping_on_error(key, "timing"):
                        blocks.append(self._timer.time_block(self._measurement.timed_server(key), workload, round))
            if blocks and stop:
                self._result.blocks += blocks
                self._result.stopped_by[workload.name] = stop
                self._gauge_memory()
                measurement.save()
        return samples_frame(self._result.blocks)

    def search_rates(self) -> pd.DataFrame:
        """Returns a row for each probe. The variants take turns at these too."""
        measurement, most = self._measurement, most_requests(self._study, bool(self._plan.machine.gpus))
        for workload in searched_workloads(self._plan.workloads):
            keys = [key for key in measurement.servers if workload in self._searches_for(key)]
            searches, found = {key: self._search(key, workload, most) for key in keys}, {}
            while searches := {key: steps for key, steps in searches.items() if key in measurement.servers}:
                measurement.announce("searching", f"searching the highest rate for {workload.name}")
                for key in list(searches):
                    with measurement.dropping_on_error(key, "timing"):
                        if search := next(searches[key], None):
                            found[key] = search
                        else:
                            del searches[key]
            self._result.searches += [search for key, search in found.items() if key in measurement.servers]
            measurement.save()
        return pd.DataFrame(
            search.key._asdict() | {"workload": search.workload} | probe.model_dump()
            for search in self._result.searches
            for probe in search.probes
        )

    def profile(self) -> pd.DataFrame:
        """Returns the operators that took the most time."""
        measurement = self._measurement
        for key, server in measurement.each_server():
            with measurement.dropping_on_error(key, "timing"):
                for workload in self._profiles_for(key):
                    measurement.announce("searching", "profiling")
                    self._result.profiles.append(profile_operators(key, server.endpoint, workload, self._timer.traffic))
                    measurement.save()
        return pd.DataFrame(
            profile.key._asdict() | {"workload": profile.workload} | operator.model_dump()
            for profile in self._result.profiles
            for operator in profile.operators[:3]
        )

    def _reason_to_stop(self, blocks: list[Block], rounds: int) -> Stop | None:
        study = self._study
        if rounds < study.rounds:
            return None
        if not study.precision:
            return "rounds"
        if is_precise(blocks, self._plan.reference, study.precision):
            return "precision"
        return "time" if self._seconds_each(blocks) >= study.timing_seconds else None

    def _share_done(self, blocks: list[Block], rounds: int) -> float:
        by_time = self._seconds_each(blocks) / self._study.timing_seconds if self._study.precision else 1
        return min(1, rounds / self._study.rounds, by_time)

    @staticmethod
    def _seconds_each(blocks: list[Block]) -> float:
        return sum(block.seconds for block in blocks) / max(1, len({block.key for block in blocks}))

    def _gauge_memory(self) -> None:
        measurement, machine = self._measurement, self._plan.machine
        for key, server in measurement.each_server():
            with measurement.dropping_on_error(key, "timing"):
                measurement.outcomes[key].peak_bytes = sum(server.endpoint.ask_workers("peak_bytes"))
                if machine.gpus and not self._result.memory_bandwidth:
                    self._result.memory_bandwidth = server.endpoint.ask_workers("gpu_bandwidth")[0]
        if not machine.gpus and not self._result.memory_bandwidth:
            self._result.memory_bandwidth = main_memory_bandwidth(cpu_threads(machine))

    def _searches_for(self, key: VariantKey) -> list[Workload]:
        return [
            each for each in searched_workloads(self._plan.workloads) if (key, each.name) not in self._done.searched
        ]

    def _profiles_for(self, key: VariantKey) -> list[Workload]:
        workloads = profiled_workloads(self._plan.workloads) if self._study.profile else []
        return [each for each in workloads if (key, each.name) not in self._done.profiled]

    def _search(self, key: VariantKey, workload: Workload, most_in_flight: int) -> Iterator[RateSearch]:
        timed_server = self._measurement.timed_server(key)
        return search_rate(key, workload, most_in_flight, lambda load: self._timer.time_block(timed_server, load, 0))
