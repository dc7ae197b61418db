"""Which variants are up together, and in what order."""

from collections.abc import Mapping

from quantstudy.runs.plan import Members
from quantstudy.runs.records import VariantKey

_MOST_NEWCOMERS = 8  # beside a group's anchors: more would stretch a round, in which the machine should not drift far


def one_at_a_time(variants: Members, reference: str) -> list[Members]:
    """The reference runs first and again last, which shows how far the machine drifted."""
    references = [key for key in variants if key.scheme == reference]
    others = [key for key in variants if key.scheme != reference]
    return [[key] for key in references + others + (references if others else [])]


def taking_turns(
    server_bytes: Mapping[VariantKey, int], quantizer_bytes: Mapping[str, int], reference: str, budget: int
) -> list[Members]:
    """Every group holds the same anchors, which stay up, and through which any two variants can be compared.

    As memory gets tighter, the anchors shrink from all the reference's modes to one, then a scheme's modes part, and
    then the servers run one at a time.
    """
    by_scheme: dict[str, list[VariantKey]] = {}
    for key in sorted(server_bytes, key=lambda key: key.scheme != reference):
        by_scheme.setdefault(key.scheme, []).append(key)
    if not by_scheme:
        return []
    first, *others = by_scheme.values()
    singles = [[key] for keys in by_scheme.values() for key in keys][1:]

    def fits(anchors: list[VariantKey], keys: list[VariantKey]) -> bool:
        serving = sum(server_bytes[key] for key in keys)
        quantizing = max((quantizer_bytes.get(key.scheme, 0) for key in keys), default=0)
        return sum(server_bytes[key] for key in anchors) + max(serving, quantizing) <= budget

    for anchors, units in [(first, others), (first[:1], [first[1:], *others]), (first[:1], singles)]:
        units = [unit for unit in units if unit]
        if all(fits(anchors, unit) for unit in units or [[]]):
            # The first group is the smallest possible, so that there is a report to read early.
            members = [units[0] if units else []]
            for unit in units[1:]:
                joined = members[-1] + unit
                if len(members) > 1 and fits(anchors, joined) and len(joined) <= _MOST_NEWCOMERS:
                    members[-1] = joined
                else:
                    members.append(unit)
            return [anchors + keys for keys in members]
    return one_at_a_time(list(server_bytes), reference)
