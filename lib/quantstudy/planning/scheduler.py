"""Dealing a study's missing work out to groups: which variants are up together, and in what order."""

import itertools
import math
from collections.abc import Callable, Iterator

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
    groups: list[Group] = []
    for needed, untimed, about in _passes(missing(plan, run)):
        for bundle in _bundles(plan, needed, is_timing=any(untimed.values())):
            first = (run.last_group if run else 0) + len(groups) + 1
            for number, group in enumerate(_with_timings(plan, bundle, untimed), start=first):
                groups.append(group.model_copy(update=about | {"number": number, "bundle": first}))
    return plan.model_copy(update={"groups": groups})


def _passes(work: Missing) -> Iterator[tuple[Members, Untimed, dict[str, int]]]:
    """Yields each pass over the variants: those that need a server, the timings that they lack, and its groups' fields.

    There is a pass for each restart. In a race, one that only scores comes first.
    """
    plan = work.plan
    ready = [key for key in plan.ready_variants if key.scheme not in work.losers]
    scoring = _scoring_variants(work, ready)
    if plan.study.race:
        plainest = [key for key in ready if scoring and key.scheme == plan.reference][:1]
        scoring += [key for key in plainest if key not in work.evidence.checks]  # which checks the others
        yield scoring, {key: {} for key in ready}, {"only_scores": True}
    for repeat in range(plan.study.restarts + 1):
        untimed = {key: work.timings(key, repeat) for key in ready}
        needed = [key for key in ready if work.needs_server(key, repeat)]
        if plan.study.race:  # a variant that was scored has been checked, so it starts again only for other work
            done = [key for key in scoring if not (untimed[key] or work.searches(key) or work.profiles(key))]
            needed = [key for key in needed if key not in done]
        elif repeat == 0:
            needed += scoring
        yield needed, untimed, {"repeat": repeat}


def _scoring_variants(work: Missing, ready: Members) -> Members:
    """The variants that have items to answer. Of schemes that predict alike, the most optimized one answers for all."""
    plan = work.plan
    schemes = {key.scheme for key in ready if work.entries(key.scheme)}
    if schemes and plan.auto_entries and plan.reference:  # with `limit: auto`, it may have to answer more too
        schemes.add(plan.reference)
    scoring = []
    for alike in map(plan.predicting_like, schemes):
        variants = [key for key in ready if key.scheme in alike]
        scoring.append(max(variants, key=lambda key: (key.optimization, key.scheme == plan.reference)))
    return scoring


def _bundles(plan: Plan, needed: Members, is_timing: bool) -> list[list[Members]]:
    """The members of each group, in bundles. With one place there is one bundle; with more, each has the reference."""
    reference = plan.reference
    machine = plan.machine
    keys = [key for key in plan.ready_variants if key in needed or (is_timing and key.scheme == reference)]
    others = list(dict.fromkeys(key.scheme for key in keys if key.scheme != reference))
    places = machine.places // max((plan.scheme(name).devices for name in others), default=1)
    if (plan.study.executor == "local" and places < 2) or not others:
        return [_members(plan, keys)] if keys else []
    size = math.ceil(len(others) / max(1, places)) if machine.gpus else 1
    size = min(size, _MOST_SCHEMES_IN_BUNDLE)
    # The reference's starts in the machine's other bundles show its drift, if this one is short.
    ends_with_reference = size > 1 or len(machine.gpus) <= 1 or len(others) == 1
    bundles = []
    for start in range(0, len(others), size):
        schemes = others[start : start + size]
        if reference and (is_timing or plan.auto_entries or start == 0):
            schemes.append(reference)
        bundles.append(_members(plan, [key for key in keys if key.scheme in schemes], ends_with_reference))
    return bundles


def _members(plan: Plan, keys: Members, ends_with_reference: bool = True) -> list[Members]:
    """The members of a bundle's groups. On GPUs, and where memory is short, the servers run one at a time."""
    references = [key for key in keys if key.scheme == plan.reference]
    others = [key for key in keys if key.scheme != plan.reference]
    order = references + others
    if not plan.machine.gpus and (groups := _taking_turns(plan, order)):
        return groups
    if others and ends_with_reference:  # which shows how far the machine drifted
        order += references
    return [[key] for key in order]


def _taking_turns(plan: Plan, keys: Members) -> list[Members] | None:
    """Groups of variants that fit in main memory together, and take turns to be timed. None if there are no such.

    Every group holds the same anchors, which stay up, and through which any two variants can be compared. They are all
    the modes of the first scheme. As memory gets tighter they shrink to one, and then a scheme's modes part.
    """
    server_bytes = {key: memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan) for key in keys}
    quantizer_bytes = {key: memory.quantizer_bytes(plan.scheme(key.scheme)) for key in keys}

    def fits(anchors: Members, newcomers: Members) -> bool:
        """Whether the newcomers can be quantized, one after another, and then served, all beside the anchors."""
        staying = sum(server_bytes[key] for key in anchors)
        serving = sum(server_bytes[key] for key in newcomers)
        quantizing = max((quantizer_bytes[key] for key in newcomers), default=0)
        return staying + max(serving, quantizing) <= memory.usable_bytes(plan)

    first_scheme, *other_schemes = [list(modes) for _, modes in itertools.groupby(keys, lambda key: key.scheme)]
    *other_modes, scored_mode = first_scheme
    whole_schemes = [modes for modes in [other_modes, *other_schemes] if modes]
    single_variants = [[key] for modes in whole_schemes for key in modes]
    return (
        _pack(first_scheme, other_schemes, fits)
        or _pack([scored_mode], whole_schemes, fits)
        or _pack([scored_mode], single_variants, fits)
    )


def _pack(anchors: Members, units: list[Members], fits: Callable[[Members, Members], bool]) -> list[Members] | None:
    """Fills groups with the anchors and as many whole units as fit. None if some unit fits in no group."""
    first, *rest = units or [[]]  # the first group takes one unit, so that there is a report to read early
    if not all(fits(anchors, unit) for unit in [first, *rest]):
        return None
    later: list[Members] = []
    for unit in rest:
        if later and len(later[-1] + unit) <= _MOST_NEWCOMERS and fits(anchors, later[-1] + unit):
            later[-1] = later[-1] + unit
        else:
            later.append(unit)
    return [anchors + newcomers for newcomers in [first, *later]]


def _with_timings(plan: Plan, bundle: list[Members], untimed: Untimed) -> Iterator[Group]:
    """Says who is timed at what in each group. Anchors, which are in every one, are timed beside each newcomer."""
    everyone = [key for members in bundle for key in members]
    anchors = set(bundle[0]).intersection(*bundle)
    if len(bundle) == 1 or not anchors:
        anchors = {key for key in everyone if key.scheme == plan.reference}
    is_one_at_a_time = all(len(members) == 1 for members in bundle)
    seen: set[VariantKey] = set()
    for members in bundle:
        newcomers = [key for key in members if key not in seen]
        # A server that is alone is compared with the whole bundle, so an anchor then serves for all of it.
        served = everyone if is_one_at_a_time and members[0] in anchors else newcomers
        group = Group(number=0, variants=members)
        for name in (workload.name for workload in plan.workloads):
            if lacking := [key for key in served if name in untimed[key]]:
                group.timed[name] = [key for key in members if key in anchors or name in untimed[key]]
                group.first_rounds[name] = min(untimed[key][name] for key in lacking)
        if group.timed or newcomers:
            yield group
        seen.update(members)
