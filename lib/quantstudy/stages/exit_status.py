"""Ending a study in an error, so that a script can tell."""

from quantstudy.analysis.budget import judge_schemes
from quantstudy.analysis.frames import Results
from quantstudy.errors import OverBudgetError, VariantsFailedError


def require_success(results: Results) -> None:
    if failed := [str(key) for key in results.keys if results.failure(key)]:
        raise VariantsFailedError(f"{len(failed)} of {len(results.keys)} variants failed: {', '.join(failed)}.")
    budget = results.study.accuracy_budget
    refused = {"never": (), "outside": ("outside",), "undecided": ("outside", "undecided")}[
        budget.fail_on if budget else "never"
    ]
    if over := [
        f"{name} is {each.status}" for name, each in judge_schemes(results, budget).items() if each.status in refused
    ]:
        raise OverBudgetError(f"Against the accuracy budget, {', '.join(over)}.")
