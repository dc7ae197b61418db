"""The speed steps of measure.ipynb: warming up, timing in rounds, searching for the highest rate, and profiling."""

import functools

import pandas as pd

from quantstudy.analysis.ratios import is_precise, samples_frame
from quantstudy.config.workloads import Workload, searched_workloads
from quantstudy.planning.memory import search_concurrency
from quantstudy.runs.records import Block, Effort, Profile, Stop, TimedRounds, VariantKey
from quantstudy.serving.server import Server, ServerError
from quantstudy.speed.search import RateFinder
from quantstudy.speed.traffic import Traffic, busy_period_of
from quantstudy.speed.turns import BlockTimer, profile_operators
from quantstudy.stages.measure import Measurement


class Timing:
    """Warms a group's servers up, and times them."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._plan = plan = measurement.plan
        self._group = group = measurement.group
        speculating = {scheme.name for scheme in plan.schemes if scheme.settings.speculates}
        traffic = Traffic(plan, plan.model, plan.parses_calls)
        self._timer = BlockTimer(traffic, group.number, group.repeat, group.bundle, speculating)
        measurement.warm_up = self._warm_up

    @property
    def workloads(self) -> list[Workload]:
        """The workloads that this group has yet to time."""
        timed = self._measurement.missing.part_of(self._group).timed
        return [workload for workload in self._plan.workloads if workload.name in timed]

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each request that this group has timed and stored."""
        blocks = self._measurement.missing.evidence.blocks
        return samples_frame([block for block in blocks if block.group == self._group.number])

    def warm_up(self) -> None:
        for key in list(self._measurement.servers):
            self._warm_up(key)

    def _warm_up(self, key: VariantKey) -> None:
        measurement = self._measurement
        timed = measurement.missing.part_of(self._group).timed
        workloads = [workload for workload in self._plan.workloads if key in timed.get(workload.name, [])]
        if not (workloads or self._group.only_scores):
            workloads = measurement.missing.searches(key) or measurement.missing.profiles(key)
        if workloads:
            measurement.announce("warming", "warming up")
            measurement.outcomes[key].became_steady = measurement.attempt(
                key, "timing", lambda server: self._timer.warm_up(server.endpoint, workloads)
            )

    def rounds(self, workload: Workload) -> "Rounds":
        """Begins a workload's rounds."""
        return Rounds(self._measurement, self._timer, workload)

    def search_rates(self) -> pd.DataFrame:
        """Finds and confirms the highest rate of each variant that can still be cheapest. Gives a row per probe."""
        for workload in [] if self._group.only_scores else searched_workloads(self._plan.workloads):
            self._search_in_turns(workload)
        return pd.DataFrame(
            search.key._asdict() | {"workload": search.workload} | probe.model_dump(exclude={"ttft_ms", "tpot_ms"})
            for search in self._measurement.missing.evidence.searches
            if search.group == self._group.number
            for probe in search.probes
        )

    def _search_in_turns(self, workload: Workload) -> None:
        measurement = self._measurement
        keys = [key for key in measurement.servers if workload in measurement.missing.searches(key)]
        searches = {key: self._search(key, workload) for key in keys}
        lost = measurement.missing.cannot_win(keys, workload, at_cost=True) if keys else []
        most_in_flight = search_concurrency(self._plan)
        unfinished = {key: search.steps(most_in_flight) for key, search in searches.items() if key not in lost}
        while live := [key for key in unfinished if key in measurement.servers]:
            for key in live:
                try:
                    next(unfinished[key])
                except (StopIteration, ServerError):
                    del unfinished[key]
        for key in (key for key in searches if key in measurement.servers):
            skipping = {"is_skipped": key in lost, "rivalry": self._plan.rivalry}
            measurement.add(searches[key].record.model_copy(update=skipping))

    def _search(self, key: VariantKey, workload: Workload) -> RateFinder:
        measurement = self._measurement
        blocks = [block for block in measurement.missing.evidence.blocks if block.key == key]
        usual_seconds = max((block.seconds for block in blocks), default=0)

        def serve(load: Workload, round: int) -> Block:
            offer = f"{load.rate:.3g} requests/s for {load.requests / load.rate:.0f} s" if load.rate else "a full load"
            measurement.announce("searching", f"offering {key} {offer} of {workload.name}")
            timing = functools.partial(self._timer.time_block, workload=load, round=round)
            block = measurement.attempt(key, "timing", timing, usual_seconds)
            if not block:
                raise ServerError(f"{key} failed in the middle of its search")
            return block

        return RateFinder(key, workload, serve, self._plan.study.confirm_seconds, busy_period_of(workload, self._plan))

    def profile(self) -> pd.DataFrame:
        """Runs vLLM's profiler, if the study asks for it. Returns the operators that took the most time."""
        measurement = self._measurement

        def profile_of(workload: Workload, server: Server) -> Profile:
            return profile_operators(server.variant, server.endpoint, workload, self._timer.traffic)

        for key in [] if self._group.only_scores else list(measurement.servers):
            for workload in measurement.missing.profiles(key):
                measurement.announce("searching", "profiling")
                if profile := measurement.attempt(key, "timing", functools.partial(profile_of, workload)):
                    measurement.add(profile)
        return pd.DataFrame(
            profile.key._asdict() | {"workload": profile.workload} | operator.model_dump()
            for profile in measurement.missing.evidence.profiles
            if profile.group == self._group.number
            for operator in profile.operators[:3]
        )


class Rounds:
    """One workload's rounds in one group. In a round, every variant serves one block of the same requests.

    They go on from the rounds that the run holds.
    """

    def __init__(self, measurement: Measurement, timer: BlockTimer, workload: Workload) -> None:
        group = measurement.group
        self.workload = workload
        self.number = self._first = group.first_rounds.get(workload.name, 0)
        self._measurement = measurement
        self._timer = timer
        self._plan = measurement.plan
        self._study = measurement.plan.study
        self._missing = measurement.missing
        self._timed = self._missing.part_of(group).timed.get(workload.name, [])
        self._stored = [each for each in self._missing.evidence.blocks_of(workload.name) if each.repeat == group.repeat]
        self._new: list[Block] = []
        self._settled: list[VariantKey] = []

    @property
    def variants(self) -> list[VariantKey]:
        """The variants that this group times, and that have not failed and could still win."""
        return [key for key in self._timed if key in self._measurement.servers and key not in self._settled]

    def are_enough(self) -> bool:
        """Whether the study's `rounds` are served, and then its `precision`, its time or a decision is reached."""
        self._measurement.announce("timing", f"timing {self.workload.name}")
        return not self.variants or (self.number > self._first and self._reason_to_stop() is not None)

    def time_block(self, key: VariantKey) -> None:
        """Gives one variant its turn in this round."""
        usual_seconds = max((block.seconds for block in self._new if block.key == key), default=0)
        timing = functools.partial(self._timer.time_block, workload=self.workload, round=self.number)
        if block := self._measurement.attempt(key, "timing", timing, usual_seconds):
            self._new.append(block)

    def advance(self) -> None:
        """Ends the round. Once the study's `rounds` are served, the variants that cannot win serve no more."""
        self.number += 1
        study = self._study
        if study.precision and self.number >= study.rounds and self.number % 2 == 0:  # a pair has both orders
            self._settled += self._missing.cannot_win(self.variants, self.workload, self._new)

    def store(self) -> None:
        """Adds the blocks to the run, but for those of a variant that failed midway."""
        measurement = self._measurement
        blocks = [block for block in self._new if block.key in measurement.servers]
        if not blocks:
            return
        reference = self._plan.reference
        # A reference that is in another group ran before this one, on the same machine.
        beside = blocks if reference in measurement.group.schemes else self._stored
        timing = TimedRounds(
            workload=self.workload.name,
            repeat=measurement.group.repeat,
            blocks=blocks,
            stopped_by=self._reason_to_stop() or "rounds",
            effort=Effort.of(self._study),
            settled=self._settled,
            rivalry=self._plan.rivalry,
            scheme_keys={block.scheme: self._plan.cache_keys.schemes[block.scheme] for block in blocks},
            is_paired=any(block.scheme == reference and block.machine == blocks[0].machine for block in beside),
        )
        measurement.read_memory()
        measurement.save()
        measurement.add(timing)

    def _reason_to_stop(self) -> Stop | None:
        study = self._study
        if self.number < study.rounds:
            return None
        if not study.precision:
            return "rounds"
        if self._settled and all(key.scheme == self._plan.reference for key in self.variants):
            return "decided"
        earlier = [block for block in self._stored if block.round < self._first]
        variants = self.variants
        blocks = [block for block in earlier + self._new if block.key in variants]
        if is_precise(blocks, self._plan.reference, study.precision):
            return "precision"
        return "time" if _seconds_each(blocks) >= study.timing_seconds else None


def _seconds_each(blocks: list[Block]) -> float:
    """How long a variant has served, on average."""
    seconds = pd.Series([block.seconds for block in blocks], [block.round for block in blocks], dtype=float)
    return seconds.groupby(level=0).mean().sum()
