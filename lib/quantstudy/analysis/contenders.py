"""Which variants are still worth timing: those whose speed could yet change the verdict."""

from quantstudy.analysis.budget import Grade
from quantstudy.analysis.ratios import Comparison, request_cost
from quantstudy.config.workloads import Workload
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Block, VariantKey

_LOOKS = 10  # a variant is held against the others again and again, and its interval allows for about this many


def cannot_win(
    variants: list[VariantKey],
    workload: Workload,
    blocks: list[Block],
    plan: Plan,
    grades: dict[str, Grade],
    at_cost: bool = False,
) -> list[VariantKey]:
    """Those that are outside the budget, or clearly slower than one that may be served, in any group.

    The reference links the groups and the control measures the noise, so neither is ever among them. But no
    control is billed, and the reference only in its best mode.
    """
    comparisons = [Comparison(blocks), Comparison(blocks, request_cost)]

    def may_be_served(key: VariantKey) -> bool:
        grade = grades.get(key.scheme, "shown")
        return grade in ("shown", "no-loss-found") and not plan.scheme(key.scheme).is_control

    allowed = [key for key in comparisons[0].log_costs if may_be_served(key)]

    def is_beaten(key: VariantKey, rival: VariantKey) -> bool:
        if rival == key or plan.variant(rival).devices > plan.variant(key).devices:
            return False
        ratios = [comparison.speedup(rival, key) for comparison in comparisons]
        return all(ratio and ratio.logarithm.interval(_LOOKS * len(allowed)).low > 0 for ratio in ratios)

    def has_lost(key: VariantKey) -> bool:
        if plan.scheme(key.scheme).is_control:
            return at_cost
        if key.scheme == plan.reference:
            return at_cost and any(is_beaten(key, rival) for rival in allowed if rival.scheme == key.scheme)
        if grades.get(key.scheme) == "outside":
            return True
        # With an SLO, a slower variant can still be the smallest that meets it.
        return (at_cost or not workload.slo) and any(is_beaten(key, rival) for rival in allowed)

    return list(filter(has_lost, variants))
