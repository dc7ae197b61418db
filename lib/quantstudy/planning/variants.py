"""One variant: its command and environment, or why it cannot run and what would let it."""

from quantstudy.config.study import Study
from quantstudy.hardware import Machine
from quantstudy.planning.checks.compatibility import find_incompatibility
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.checks.remedies import find_remedy
from quantstudy.planning.estimates import memory
from quantstudy.planning.estimates.lengths import server_length
from quantstudy.planning.estimates.limits import Limits
from quantstudy.planning.incompatibility import Change, Incompatibility
from quantstudy.planning.notes import scheme_notes
from quantstudy.planning.resolving.schemes import with_change
from quantstudy.planning.servers import describe_server
from quantstudy.runs.plan import Variant
from quantstudy.schemes.scheme import Scheme


def plan_variant(
    scheme: Scheme, mode: str, baseline: Scheme, study: Study, machine: Machine, libraries: LibraryChecks
) -> Variant:
    def problem_after(change: Change) -> Incompatibility | None:
        count = change.get("gpus")
        other = machine.model_copy(update={"gpus": machine.gpus[:1] * count}) if count else machine
        changed = with_change(scheme, change, baseline, study, other)
        with libraries.only_trying():
            return find_incompatibility(changed, change.get("modes", [mode])[0], study, other, libraries)

    problem = find_incompatibility(scheme, mode, study, machine, libraries)
    variant = Variant(
        scheme=scheme.name,
        mode=mode,
        status="skipped" if problem else "ready",
        summary=scheme.summary,
        notes=[] if problem else scheme_notes(scheme, mode, baseline, study, machine),
        dtype=scheme.weights.dtype,
        group_size=scheme.weights.group_size,
        load=scheme.weights.load,
        devices=scheme.devices,
        weight_bytes=memory.weight_bytes(scheme),
        load_peak_bytes=memory.load_peak_bytes(scheme),
    )
    if problem:
        variant.remedy = find_remedy(problem, problem_after)
        variant.reason = f"{problem.reason} {variant.remedy}".strip()
        return variant
    footprint = memory.footprint(scheme, study, machine)
    length = server_length(scheme, study)
    variant.kv_bytes_per_token = footprint.kv_bytes_per_token
    variant.kv_cache_tokens = int(
        length * footprint.requests_in(memory.cache_bytes(scheme, mode, study, machine), length)
    )
    for workload in study.swept if machine.card else []:
        limits = Limits(scheme, mode, workload, study, machine)
        variant.least_tpot_ms[workload.name] = limits.least_tpot_ms
        variant.most_tokens_per_second[workload.name] = limits.most_tokens_per_second
        variant.notes += limits.out_of_reach()
    variant.server = describe_server(scheme, mode, baseline.source, study, machine)
    return variant
