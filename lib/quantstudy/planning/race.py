"""`race: true`: every scheme is scored first, and one that is outside the budget goes no further."""

from quantstudy.analysis.budget import lost_race
from quantstudy.runs.done import Done
from quantstudy.runs.plan import Group, Members, Plan


def after_race(plan: Plan, group: Group, done: Done) -> Group:
    """The group without the schemes that have lost since it was planned."""
    losers = lost_race(plan, done)
    if losers.isdisjoint(group.schemes):
        return group

    def surviving(keys: Members) -> Members:
        return [key for key in keys if key.scheme not in losers]

    def has_rival(other: Group) -> bool:
        return any(key.scheme != plan.reference for key in surviving(other.variants))

    # The reference is timed beside its rivals. If none is left in any group, it is timed in the first.
    timing = [other for other in plan.groups if other.bundle == group.bundle and other.timed]
    is_needed = has_rival(group) or (timing[:1] == [group] and not any(map(has_rival, timing)))
    if group.timed and not is_needed:
        return group.model_copy(update={"variants": [], "timed": {}})
    timed = {name: surviving(keys) for name, keys in group.timed.items() if surviving(keys)}
    return group.model_copy(update={"variants": surviving(group.variants), "timed": timed})
