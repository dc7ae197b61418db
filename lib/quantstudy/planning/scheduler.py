"""From the work that is left to groups. Whatever a run already holds is not done again."""

import math
from collections.abc import Iterator

from quantstudy.analysis.budget import lost_race
from quantstudy.config.workloads import profiled_workloads, searched_workloads
from quantstudy.planning.estimates import memory
from quantstudy.planning.grouping import one_at_a_time, taking_turns
from quantstudy.runs.done import Done, TimingKey
from quantstudy.runs.plan import Group, Members, Plan
from quantstudy.runs.records import VariantKey

_MOST_SCHEMES_IN_BUNDLE = 4  # on several GPUs: fewer would repeat the reference more, and more would spread worse

Untimed = dict[VariantKey, dict[str, int]]  # the workloads that each variant lacks, and the rounds that it has of each


class Scheduler:
    """Deals a plan's remaining work out to groups."""

    def __init__(self, plan: Plan, done: Done) -> None:
        self._plan = plan
        self._done = done
        losers = lost_race(plan, done)
        self._ready = [key for key in plan.ready_variants if key.scheme not in losers]
        self._scoring = self._scoring_variants()
        self._groups: list[Group] = []

    def groups(self) -> list[Group]:
        study = self._plan.study
        raced = self._scoring if study.race else []
        self._add(raced, {key: {} for key in self._ready}, repeat=0)
        for group in self._groups:
            group.only_scores = True
        for repeat in range(study.restarts + 1):
            untimed = {key: self._untimed(key, repeat) for key in self._ready}
            needed = [key for key in self._ready if untimed[key] or (repeat == 0 and self._has_other_work(key, raced))]
            self._add(needed, untimed, repeat)
        return self._groups

    def _add(self, needed: Members, untimed: Untimed, repeat: int) -> None:
        for bundle in self._bundles(needed, is_timing=any(untimed.values())):
            first = self._done.last_group + len(self._groups) + 1
            for number, group in enumerate(self._with_timings(bundle, untimed), start=first):
                self._groups.append(group.model_copy(update={"number": number, "repeat": repeat, "bundle": first}))

    def _untimed(self, key: VariantKey, repeat: int) -> dict[str, int]:
        timings = [TimingKey(key, workload.name, repeat) for workload in self._plan.workloads]
        return {
            timing.workload: self._done.rounds(timing)
            for timing in timings
            if not self._done.is_timed(timing, self._plan.study)
        }

    def _has_other_work(self, key: VariantKey, raced: Members) -> bool:
        """Whether the variant's server is needed for a check, a score, a search or a profile."""
        plan = self._plan
        done = self._done
        profiled = profiled_workloads(plan.workloads) if plan.study.profile else []
        return (
            (key not in raced and (key not in done.checks or key in self._scoring))
            or any((key, workload.name) not in done.searched for workload in searched_workloads(plan.workloads))
            or any((key, workload.name) not in done.profiled for workload in profiled)
        )

    def _scoring_variants(self) -> Members:
        """The variants that have items to answer. With `limit: auto`, the reference may have to answer more too."""
        plan = self._plan
        schemes = {key.scheme for key in self._ready if self._done.unscored(key.scheme, plan)}
        if schemes and plan.auto_entries and plan.reference:
            schemes.add(plan.reference)
        scoring = {self._scoring_variant(scheme) for scheme in schemes}
        return [key for key in self._ready if key in scoring]

    def _scoring_variant(self, scheme: str) -> VariantKey:
        """The one that answers for all the schemes that predict alike: the first that is known to work, if any is."""
        alike = self._plan.predicting_like(scheme)
        variants = [key for key in self._ready if key.scheme in alike]
        variants.sort(key=lambda key: key.scheme != self._plan.reference)
        return next((key for key in variants if key in self._done.checks), variants[0])

    def _bundles(self, needed: Members, is_timing: bool) -> list[list[Members]]:
        """The members of each group, in bundles. With one place there is one; with more, each has the reference."""
        reference = self._plan.reference
        keys = [key for key in self._ready if key in needed or (is_timing and key.scheme == reference)]
        others = list(dict.fromkeys(key.scheme for key in keys if key.scheme != reference))
        machine = self._plan.machine
        places = machine.places // max((self._plan.scheme(name).devices for name in others), default=1)
        if (self._plan.study.executor == "local" and places < 2) or not others:
            return [self._members(keys)] if keys else []
        size = math.ceil(len(others) / max(1, places)) if machine.gpus else 1
        size = min(size, _MOST_SCHEMES_IN_BUNDLE)
        bundles = []
        for start in range(0, len(others), size):
            schemes = others[start : start + size]
            if reference and (is_timing or self._plan.auto_entries or start == 0):
                schemes.append(reference)
            # The reference's starts in the machine's other bundles show its drift, if this one is short.
            ends_with_reference = size > 1 or len(machine.gpus) == 1 or len(others) == 1
            bundles.append(self._members([key for key in keys if key.scheme in schemes], ends_with_reference))
        return bundles

    def _members(self, keys: Members, ends_with_reference: bool = True) -> list[Members]:
        plan = self._plan
        if plan.machine.gpus:
            return one_at_a_time(keys, plan.reference or "", ends_with_reference)
        servers = {key: memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan.study) for key in keys}
        quantizers = {key.scheme: memory.quantizer_bytes(plan.scheme(key.scheme)) for key in keys}
        return taking_turns(servers, quantizers, plan.reference or "", memory.usable_bytes(plan.study, plan.machine))

    def _with_timings(self, bundle: list[Members], untimed: Untimed) -> Iterator[Group]:
        """Says who is timed at what in each group. Anchors, which are in every one, are timed beside each newcomer."""
        everyone = [key for members in bundle for key in members]
        anchors = set(bundle[0]).intersection(*bundle)
        if len(bundle) == 1 or not anchors:
            anchors = {key for key in everyone if key.scheme == self._plan.reference}
        is_one_at_a_time = all(len(members) == 1 for members in bundle)
        seen: set[VariantKey] = set()
        for members in bundle:
            newcomers = [key for key in members if key not in seen]
            # A server that is alone is compared with the whole bundle, so an anchor then serves for all of it.
            serves_all = is_one_at_a_time and members[0] in anchors
            group = Group(number=0, variants=members)
            for workload in self._plan.workloads:
                name = workload.name
                lacking = [key for key in (everyone if serves_all else newcomers) if name in untimed[key]]
                if lacking:
                    group.timed[name] = [key for key in members if key in anchors or name in untimed[key]]
                    group.first_rounds[name] = min(untimed[key][name] for key in lacking)
            if group.timed or newcomers:
                yield group
            seen.update(members)
