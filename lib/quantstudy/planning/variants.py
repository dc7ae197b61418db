"""One variant: its command and environment, or why it cannot run and what would let it."""

import json
from collections.abc import Callable, Sequence

from quantstudy.config.scope import Scope
from quantstudy.hardware import Machine
from quantstudy.planning.checks.compatibility import find_incompatibility
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.estimates import memory
from quantstudy.planning.estimates.lengths import server_length
from quantstudy.planning.estimates.limits import Limits
from quantstudy.planning.incompatibility import Change, Incompatibility
from quantstudy.planning.notes import scheme_notes
from quantstudy.planning.resolving.schemes import with_change
from quantstudy.planning.servers import describe_server
from quantstudy.runs.plan import Variant
from quantstudy.schemes.scheme import Scheme

_MOST_STEPS = 3  # one change often uncovers the need for another


def plan_variant(
    scheme: Scheme, mode: str, baseline: Scheme, scope: Scope, machine: Machine, libraries: LibraryChecks
) -> Variant:
    def problem_after(change: Change) -> Incompatibility | None:
        count = change.get("gpus")
        other = machine.model_copy(update={"gpus": machine.gpus[:1] * count}) if count else machine
        changed = with_change(scheme, change, baseline, scope, other)
        with libraries.only_trying():
            return find_incompatibility(changed, change.get("modes", [mode])[0], scope, other, libraries)

    problem = find_incompatibility(scheme, mode, scope, machine, libraries)
    variant = Variant(
        scheme=scheme.name,
        mode=mode,
        status="skipped" if problem else "ready",
        summary=scheme.summary,
        notes=[] if problem else scheme_notes(scheme, mode, baseline, scope, machine),
        dtype=scheme.weights.dtype,
        group_size=scheme.weights.group_size,
        load=scheme.weights.load,
        devices=scheme.devices,
        weight_bytes=memory.weight_bytes(scheme),
        load_peak_bytes=memory.load_peak_bytes(scheme),
    )
    if problem:
        variant.remedy = _find_remedy(problem, problem_after)
        variant.reason = f"{problem.reason} {variant.remedy}".strip()
        return variant
    footprint = memory.footprint(scheme)
    length = server_length(scheme, scope)
    variant.kv_bytes_per_token = footprint.kv_bytes_per_token
    variant.kv_cache_tokens = int(
        length * footprint.requests_in(memory.cache_bytes(scheme, mode, scope, machine), length)
    )
    for workload in scope.workloads if machine.card else []:
        limits = Limits(scheme, mode, workload, machine)
        variant.least_tpot_ms[workload.name] = limits.least_tpot_ms
        variant.most_tokens_per_second[workload.name] = limits.most_tokens_per_second
        variant.notes += limits.out_of_reach()
    variant.server = describe_server(scheme, mode, baseline.source, scope, machine)
    return variant


def _find_remedy(problem: Incompatibility, problem_after: Callable[[Change], Incompatibility | None]) -> str:
    """What to do about a problem. Each change that is offered has been planned, and was ready.

    `problem_after` plans the variant again with a change.
    """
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
