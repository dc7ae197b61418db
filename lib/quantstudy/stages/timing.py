"""The speed steps of measure.ipynb."""

import functools

import pandas as pd

from quantstudy.analysis.budget import current_grades
from quantstudy.analysis.contenders import cannot_win
from quantstudy.analysis.speed import samples_frame
from quantstudy.config.workloads import Workload, profiled_workloads, searched_workloads
from quantstudy.planning.estimates.lengths import search_concurrency
from quantstudy.runs.done import Done
from quantstudy.runs.records import Block, Profile, RateSearch, VariantKey
from quantstudy.speed.profiler import profile_operators
from quantstudy.speed.search import Search
from quantstudy.speed.traffic import Traffic, busy_period_of
from quantstudy.speed.turns import BlockTimer
from quantstudy.stages.measure import Measurement
from quantstudy.stages.rounds import Rounds


class _DroppedOutError(Exception):
    """The variant failed in the middle of its search."""


class Timing:
    """Warms a group's servers up, and times them."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._plan = plan = measurement.plan
        self._group = group = measurement.group
        self._result = measurement.result
        traffic = Traffic(plan.study, plan.model, plan.parses_calls)
        speculating = {scheme.name for scheme in plan.schemes if scheme.settings.speculates}
        self._timer = BlockTimer(traffic, group.number, group.repeat, group.bundle, speculating)
        self._done = Done([*measurement.run.groups(but=group.number), measurement.result])
        measurement.warm_up = self._warm_up

    @property
    def workloads(self) -> list[Workload]:
        """Those that this group times."""
        return [workload for workload in self._plan.workloads if workload.name in self._group.timed]

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each request that this group has timed and stored."""
        return samples_frame(self._result.blocks)

    def warm_up(self) -> None:
        for key in list(self._measurement.servers):
            self._warm_up(key)

    def _warm_up(self, key: VariantKey) -> None:
        measurement = self._measurement
        timed = [workload for workload in self.workloads if key in self._group.timed[workload.name]]
        if workloads := timed or self._searches_for(key) or self._profiles_for(key):
            measurement.announce("warming", "warming up")
            measurement.outcomes[key].became_steady = measurement.attempt(
                key, "timing", lambda key: self._timer.warm_up(measurement.servers[key].endpoint, workloads)
            )

    def rounds(self, workload: Workload) -> Rounds:
        """Begins a workload's rounds. If the group has some already, as when a cell is run again, they are replaced."""
        self._result.blocks = [block for block in self._result.blocks if block.workload != workload.name]
        return Rounds(self._measurement, self._timer, workload)

    def search_rates(self) -> pd.DataFrame:
        """Finds and confirms the highest rate of those that can still be the cheapest. Gives a row for each probe."""
        for workload in searched_workloads(self._plan.workloads):
            self._result.searches += self._search_in_turns(workload)
            self._measurement.save()
        return pd.DataFrame(
            search.key._asdict() | {"workload": search.workload} | probe.model_dump(exclude={"ttft_ms", "tpot_ms"})
            for search in self._result.searches
            for probe in search.probes
        )

    def _search_in_turns(self, workload: Workload) -> list[RateSearch]:
        measurement = self._measurement
        searched = {search.key for search in self._result.searches if search.workload == workload.name}
        keys = [key for key in measurement.servers if workload in self._searches_for(key) and key not in searched]
        groups = [*measurement.run.groups(but=self._group.number), self._result]
        blocks = [block for group in groups for block in group.blocks if block.workload == workload.name]
        grades = current_grades(self._plan, Done(scores=measurement.run.scores().values()))
        lost = cannot_win(keys, workload, blocks, self._plan, grades, at_cost=True)
        searches = {key: self._search(key, workload) for key in keys}
        most_in_flight = search_concurrency(self._plan.study, self._plan.machine)
        unfinished = {key: search.steps(most_in_flight) for key, search in searches.items() if key not in lost}
        while keys := [key for key in unfinished if key in measurement.servers]:
            for key in keys:
                try:
                    next(unfinished[key])
                except (StopIteration, _DroppedOutError):
                    del unfinished[key]
        return [
            search.record.model_copy(update={"is_skipped": key in lost})
            for key, search in searches.items()
            if key in measurement.servers
        ]

    def profile(self) -> pd.DataFrame:
        """Runs vLLM's profiler, if the study asks for it. Returns the operators that took the most time."""
        measurement = self._measurement

        def profile_of(workload: Workload, key: VariantKey) -> Profile:
            return profile_operators(key, measurement.servers[key].endpoint, workload, self._timer.traffic)

        for key in list(measurement.servers):
            for workload in self._profiles_for(key):
                measurement.announce("searching", "profiling")
                if profile := measurement.attempt(key, "timing", functools.partial(profile_of, workload)):
                    self._result.profiles.append(profile)
                    measurement.save()
        return pd.DataFrame(
            profile.key._asdict() | {"workload": profile.workload} | operator.model_dump()
            for profile in self._result.profiles
            for operator in profile.operators[:3]
        )

    def _searches_for(self, key: VariantKey) -> list[Workload]:
        workloads = [] if self._group.only_scores else searched_workloads(self._plan.workloads)
        return [workload for workload in workloads if (key, workload.name) not in self._done.searched]

    def _profiles_for(self, key: VariantKey) -> list[Workload]:
        is_profiling = self._plan.study.profile and not self._group.only_scores
        workloads = profiled_workloads(self._plan.workloads) if is_profiling else []
        return [workload for workload in workloads if (key, workload.name) not in self._done.profiled]

    def _search(self, key: VariantKey, workload: Workload) -> Search:
        measurement = self._measurement
        usual_seconds = max((block.seconds for block in self._result.blocks if block.key == key), default=0)

        def serve(load: Workload, round: int) -> Block:
            offer = f"{load.rate:.3g} requests/s for {load.requests / load.rate:.0f} s" if load.rate else "a full load"
            measurement.announce("searching", f"offering {key} {offer} of {workload.name}")
            block = measurement.attempt(
                key, "timing", lambda key: self._timer.time_block(measurement.servers[key], load, round), usual_seconds
            )
            if not block:
                raise _DroppedOutError
            return block

        study = self._plan.study
        return Search(key, workload, serve, study.confirm_seconds, busy_period_of(workload, study))
