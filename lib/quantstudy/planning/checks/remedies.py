"""Remedies that are known to work: each change that is offered has been planned, and was ready."""

import json
from collections.abc import Callable, Sequence

from quantstudy.planning.incompatibility import Change, Incompatibility

_MOST_STEPS = 3  # one change often uncovers the need for another


def find_remedy(problem: Incompatibility, problem_after: Callable[[Change], Incompatibility | None]) -> str:
    """What to do about a problem. `problem_after` plans the variant again with a change."""
    seen: list[Change] = []

    def first_that_works(tries: Sequence[Change], earlier: Change, steps: int) -> Change | None:
        failed = []
        for change in (earlier | change for change in tries):
            if change not in seen:
                seen.append(change)
                further = problem_after(change)
                if not further:
                    return change
                failed.append((change, further))
        for change, further in failed if steps < _MOST_STEPS else []:
            # Another scheme on top of other changes would no longer be this variant's remedy.
            later = [step for options in further.tries for step in options if "scheme" not in step]
            if found := first_that_works(later, change, steps + 1):
                return found
        return None

    working = [change for tries in problem.tries if (change := first_that_works(tries, {}, 1))]
    if working:
        options = ", or ".join(map(_describe, working))
        return f"{options[0].upper()}{options[1:]}."
    if problem.tries:
        return f"No setting makes it run on this machine. {problem.advice}".strip()
    return problem.advice


def _describe(change: Change) -> str:
    as_yaml = {key: json.dumps(value).replace('"', "") for key, value in change.items()}
    settings = [f"`{key}: {value}`" for key, value in as_yaml.items() if key not in ("scheme", "gpus")]
    parts = []
    if "gpus" in change:
        parts.append(f"use {change['gpus']} such GPUs")
    if "scheme" in change:
        parts.append(f"use the scheme `{change['scheme']}`")
    if settings:
        parts.append(f"{'with' if parts else 'set'} {' and '.join(settings)}")
    return " ".join(parts)
