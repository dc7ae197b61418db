"""Ending a study in an error, so that a script can tell."""

from quantstudy.analysis.frames import Results
from quantstudy.errors import OverBudgetError, VariantsFailedError

_REFUSED_STATUSES = {"never": (), "outside": ("outside",), "undecided": ("outside", "undecided")}  # by `fail_on`


def require_success(results: Results) -> None:
    """Raises if a variant failed, or if a scheme misses the accuracy budget in a way that `fail_on` names."""
    asked_for = [key for key in results.keys if not results.plan.scheme(key.scheme).is_fair_baseline]
    failed = [str(key) for key in asked_for if results.failure(key)]
    if failed:
        raise VariantsFailedError(f"{len(failed)} of {len(results.keys)} variants failed: {', '.join(failed)}.")
    budget = results.study.accuracy_budget
    refused = _REFUSED_STATUSES[budget.fail_on if budget else "never"]
    judgements = results.judgements(budget)
    added = {scheme.name for scheme in results.plan.schemes if scheme.is_control or scheme.is_fair_baseline}
    over = [
        f"{name} is {judgement.status}"
        for name, judgement in judgements.items()
        if judgement.status in refused and name not in added
    ]
    if over:
        raise OverBudgetError(f"Against the accuracy budget, {', '.join(over)}.")
