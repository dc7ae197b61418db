"""Dealing a study's missing work out to groups: which variants are up together, and in what order."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from quantstudy.analysis.missing import Missing, missing
from quantstudy.planning import memory
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Members, Plan
from quantstudy.runs.records import VariantKey

_MOST_SCHEMES_IN_BUNDLE = 4  # on several GPUs: fewer would repeat the reference more, and more would spread worse
_MOST_NEWCOMERS = 8  # beside a group's anchors: more would stretch a round, in which the machine should not drift far

Untimed = dict[VariantKey, dict[str, int]]  # the workloads that each variant lacks, and the rounds that it has of each


def with_groups(plan: Plan, run: Run | None) -> Plan:
    """The plan, with groups for all that the run lacks. They are numbered after those that the run has."""
    plan = plan.model_copy(update={"groups": []})
    groups = _Scheduler(missing(plan, run), run.last_group if run else 0).groups()
    return plan.model_copy(update={"groups": groups})


class _Scheduler:
    def __init__(self, work: Missing, last_group: int) -> None:
        self._plan = work.plan
        self._missing = work
        self._last_group = last_group
        self._ready = [key for key in work.plan.ready_variants if key.scheme not in work.losers]
        self._groups: list[Group] = []

    def groups(self) -> list[Group]:
        """In a race, every scheme is scored in groups of their own before any is timed."""
        study = self._plan.study
        scoring = self._scoring_variants()
        if study.race:
            plainest = [key for key in self._ready if scoring and key.scheme == self._plan.reference][:1]
            scoring += [key for key in plainest if key not in self._missing.evidence.checks]  # which checks the others
            self._add(scoring, {key: {} for key in self._ready}, repeat=0)
            for group in self._groups:
                group.only_scores = True
        for repeat in range(study.restarts + 1):
            untimed = {key: self._missing.timings(key, repeat) for key in self._ready}
            needed = [key for key in self._ready if self._missing.needs_server(key, repeat)]
            if study.race:  # those were checked as they were scored
                needed = [key for key in needed if key not in scoring or untimed[key] or self._has_later_work(key)]
            elif repeat == 0:
                needed += scoring
            self._add(needed, untimed, repeat)
        return self._groups

    def _has_later_work(self, key: VariantKey) -> bool:
        return bool(self._missing.searches(key) or self._missing.profiles(key))

    def _add(self, needed: Members, untimed: Untimed, repeat: int) -> None:
        for bundle in self._bundles(needed, is_timing=any(untimed.values())):
            first = self._last_group + len(self._groups) + 1
            for number, group in enumerate(self._with_timings(bundle, untimed), start=first):
                self._groups.append(group.model_copy(update={"number": number, "repeat": repeat, "bundle": first}))

    def _scoring_variants(self) -> Members:
        """The variants that have items to answer. With `limit: auto`, the reference may have to answer more too."""
        plan = self._plan
        schemes = {key.scheme for key in self._ready if self._missing.entries(key.scheme)}
        if schemes and plan.auto_entries and plan.reference:
            schemes.add(plan.reference)
        scoring = {self._scoring_variant(scheme) for scheme in schemes}
        return [key for key in self._ready if key in scoring]

    def _scoring_variant(self, scheme: str) -> VariantKey:
        """The one that answers for all the schemes that predict alike, which is in the most optimized mode."""
        alike = self._plan.predicting_like(scheme)
        variants = [key for key in self._ready if key.scheme in alike]
        return max(variants, key=lambda key: (key.optimization, key.scheme == self._plan.reference))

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
        servers = {key: memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan) for key in keys}
        quantizers = {key.scheme: memory.quantizer_bytes(plan.scheme(key.scheme)) for key in keys}
        return taking_turns(servers, quantizers, plan.reference or "", memory.usable_bytes(plan))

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


def one_at_a_time(variants: Members, reference: str, ends_with_reference: bool = True) -> list[Members]:
    """A group for each variant. The reference runs first and again last, which shows how far the machine drifted."""
    references = [key for key in variants if key.scheme == reference]
    others = [key for key in variants if key.scheme != reference]
    order = references + others
    if others and ends_with_reference:
        order += references
    return [[key] for key in order]


def taking_turns(
    server_bytes: Mapping[VariantKey, int], quantizer_bytes: Mapping[str, int], reference: str, budget: int
) -> list[Members]:
    """Groups of variants that fit in `budget` bytes together, and take turns to be timed.

    Every group holds the same anchors, which stay up, and through which any two variants can be compared. As memory
    gets tighter, the anchors shrink from all the reference's modes to one, then a scheme's modes part, and then the
    servers run one at a time.
    """
    if not server_bytes:
        return []
    room = _Room(server_bytes, quantizer_bytes, budget)
    reference_modes, *other_schemes = _by_scheme(server_bytes, reference)
    *other_modes, scored_mode = reference_modes
    one_anchor = [scored_mode]
    whole_schemes = [keys for keys in [other_modes, *other_schemes] if keys]
    single_variants = [[key] for keys in whole_schemes for key in keys]
    return (
        _pack(reference_modes, other_schemes, room)
        or _pack(one_anchor, whole_schemes, room)
        or _pack(one_anchor, single_variants, room)
        or one_at_a_time(list(server_bytes), reference)
    )


@dataclass(frozen=True)
class _Room:
    """The memory that there is, and what each server and each scheme's quantizer takes of it."""

    server_bytes: Mapping[VariantKey, int]
    quantizer_bytes: Mapping[str, int]
    budget: int

    def holds(self, anchors: Members, newcomers: Members) -> bool:
        """Whether the newcomers can be quantized, one after another, and then served, all beside the anchors."""
        staying = sum(self.server_bytes[key] for key in anchors)
        serving = sum(self.server_bytes[key] for key in newcomers)
        quantizing = max((self.quantizer_bytes.get(key.scheme, 0) for key in newcomers), default=0)
        return staying + max(serving, quantizing) <= self.budget


def _by_scheme(variants: Iterable[VariantKey], reference: str) -> list[Members]:
    """Each scheme's variants, with the reference's first."""
    by_scheme: dict[str, Members] = {}
    for key in sorted(variants, key=lambda key: key.scheme != reference):
        by_scheme.setdefault(key.scheme, []).append(key)
    return list(by_scheme.values())


def _pack(anchors: Members, units: list[Members], room: _Room) -> list[Members] | None:
    """Fills groups with the anchors and as many whole units as fit. None if some unit fits in no group."""
    if not units:
        return [anchors] if room.holds(anchors, []) else None
    if not all(room.holds(anchors, unit) for unit in units):
        return None
    first, *rest = units  # the first group takes one unit, so that there is a report to read early
    later: list[Members] = []
    for unit in rest:
        if later and len(later[-1] + unit) <= _MOST_NEWCOMERS and room.holds(anchors, later[-1] + unit):
            later[-1] = later[-1] + unit
        else:
            later.append(unit)
    return [anchors + newcomers for newcomers in [first, *later]]
