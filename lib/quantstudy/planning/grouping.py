"""Which variants are up together, and in what order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quantstudy.runs.plan import Members
from quantstudy.runs.records import VariantKey

_MOST_NEWCOMERS = 8  # beside a group's anchors: more would stretch a round, in which the machine should not drift far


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
    one_anchor = reference_modes[:1]
    other_modes = reference_modes[1:]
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
