"""From the work that is left to groups. Whatever a run already holds is not done again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic import BaseModel

from quantstudy.config.study import Study
from quantstudy.config.workloads import profiled_workloads, searched_workloads
from quantstudy.hardware import Machine
from quantstudy.planning import memory
from quantstudy.planning.grouping import Members, one_at_a_time, taking_turns
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Check, GroupResult, Scores, VariantKey
from quantstudy.schemes.scheme import Scheme

_MOST_SCHEMES_IN_BUNDLE = 4  # on a cluster's GPUs: fewer would repeat the reference more, and more would spread worse


class Group(BaseModel):
    number: int
    repeat: int = 0  # of the whole study, with new starts
    bundle: int = 1  # the first of the groups that run in a row on one machine
    variants: Members
    timed: dict[str, Members] = {}  # by workload

    @property
    def schemes(self) -> list[str]:
        return list(dict.fromkeys(key.scheme for key in self.variants))


@dataclass
class Done:
    timed: set[tuple[VariantKey, str, int]] = field(default_factory=set)  # with the workload and the repeat
    searched: set[tuple[VariantKey, str]] = field(default_factory=set)
    profiled: set[tuple[VariantKey, str]] = field(default_factory=set)
    scored: set[tuple[str, str]] = field(default_factory=set)  # a scheme and an entry of `tasks`
    checks: dict[VariantKey, Check] = field(default_factory=dict)
    groups: int = 0

    @classmethod
    def in_run(cls, run: Run) -> "Done":
        return cls.of(run.groups(), list(run.scores().values()))

    @classmethod
    def by_other_groups(cls, run: Run, number: int) -> "Done":
        return cls.of([each for each in run.groups() if each.number != number], [])

    @classmethod
    def of(cls, groups: list[GroupResult], scores: list[Scores]) -> "Done":
        return cls(
            timed={(each.key, each.workload, each.repeat) for group in groups for each in group.blocks},
            searched={(each.key, each.workload) for group in groups for each in group.searches},
            profiled={(each.key, each.workload) for group in groups for each in group.profiles},
            scored={(each.scheme, entry) for each in scores for entry in each.seconds},
            checks={
                each.key: each.check for group in groups for each in group.outcomes if each.check and not each.failure
            },
            groups=max((group.number for group in groups), default=0),
        )

    def unscored(self, scheme: Scheme, study: Study) -> list[str]:
        tasks = [] if scheme.is_control else study.tasks
        return [task.name for task in tasks if (scheme.name, task.name) not in self.scored]


@dataclass(frozen=True)
class Scheduler:
    study: Study
    machine: Machine
    schemes: dict[str, Scheme]
    ready: Members
    reference: str

    def groups(self, done: Done) -> list[Group]:
        groups: list[Group] = []
        for repeat in range(self.study.restarts + 1):
            lacking = {
                key: {each.name for each in self.study.swept if (key, each.name, repeat) not in done.timed}
                for key in self.ready
            }
            needed = [key for key in self.ready if lacking[key] or (repeat == 0 and self._has_other_work(key, done))]
            for bundle in self._bundles(needed, lacking):
                first = done.groups + len(groups) + 1
                for number, (members, timed) in enumerate(self._with_timings(bundle, lacking), start=first):
                    groups.append(Group(number=number, repeat=repeat, bundle=first, variants=members, timed=timed))
        return groups

    def _has_other_work(self, key: VariantKey, done: Done) -> bool:
        swept, modes = self.study.swept, [each for each in self.ready if each.scheme == key.scheme]
        is_first_mode = key == next((each for each in modes if each in done.checks), modes[0])  # of those that work
        return bool(
            key not in done.checks
            or (is_first_mode and done.unscored(self.schemes[key.scheme], self.study))
            or any((key, each.name) not in done.searched for each in searched_workloads(swept))
            or (self.study.profile and any((key, each.name) not in done.profiled for each in profiled_workloads(swept)))
        )

    def _bundles(self, needed: Members, lacking: dict[VariantKey, set[str]]) -> list[list[Members]]:
        """On one machine all groups are one bundle. On a cluster each bundle brings its own reference."""
        is_timed = any(lacking[key] for key in needed)
        keys = [key for key in self.ready if key in needed or (is_timed and key.scheme == self.reference)]
        others = list(dict.fromkeys(key.scheme for key in keys if key.scheme != self.reference))
        parts = [keys]
        if self.study.executor == "ray" and others:
            size = math.ceil(len(others) / max(1, self.machine.places)) if self.machine.gpus else 1
            size = min(size, _MOST_SCHEMES_IN_BUNDLE)
            shares = [others[start : start + size] for start in range(0, len(others), size)]
            parts = [
                [
                    key
                    for key in keys
                    if key.scheme in share or (key.scheme == self.reference and (is_timed or not index))
                ]
                for index, share in enumerate(shares)
            ]
        return [self._members(part) for part in parts if part]

    def _members(self, keys: Members) -> list[Members]:
        if self.machine.gpus:
            return one_at_a_time(keys, self.reference)
        servers = {key: memory.cpu_server_bytes(self.schemes[key.scheme], key.mode, self.study) for key in keys}
        quantizers = {key.scheme: memory.quantizer_bytes(self.schemes[key.scheme]) for key in keys}
        return taking_turns(servers, quantizers, self.reference, memory.usable_bytes(self.study, self.machine))

    def _with_timings(
        self, bundle: list[Members], lacking: dict[VariantKey, set[str]]
    ) -> Iterator[tuple[Members, dict[str, Members]]]:
        """Anchors, which are in every group, are timed again beside each newcomer."""
        anchors = set(bundle[0]).intersection(*bundle)
        if len(bundle) == 1 or not anchors:
            anchors = {key for members in bundle for key in members if key.scheme == self.reference}
        is_alone = all(len(members) == 1 for members in bundle)
        wanted = set().union(*(lacking[key] for members in bundle for key in members))
        seen: set[VariantKey] = set()
        for members in bundle:
            due = wanted if is_alone else set().union(*(lacking[key] for key in members if key not in seen))
            timed = {
                each.name: players
                for each in self.study.swept
                if each.name in due
                and (players := [key for key in members if key in anchors or each.name in lacking[key]])
            }
            if timed or not seen.issuperset(members):
                yield members, timed
            seen.update(members)
