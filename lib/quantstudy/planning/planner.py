"""The plan of a study: every variant with its command, or why it cannot run."""

import math
import re
from importlib.util import find_spec
from pathlib import Path

from quantstudy.config.flags import without_mode
from quantstudy.config.named_files import with_files_renamed
from quantstudy.config.scope import Scope
from quantstudy.config.study import CONTROL, Study
from quantstudy.data.calibration import calibration_revision
from quantstudy.data.log import KEPT, read_log
from quantstudy.errors import BadInputError, Mistakes, suggest
from quantstudy.hardware import Machine, detect_machine, vllm_build
from quantstudy.models.checkpoint import find_files
from quantstudy.planning.cache_keys import make_cache_keys
from quantstudy.planning.checks.compatibility import require_sound
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.estimates.lengths import check_lengths, scoring_context
from quantstudy.planning.mixed_precision import plan_searches, take_choice
from quantstudy.planning.notes import study_notes
from quantstudy.planning.resolving.flags import with_flags_read
from quantstudy.planning.resolving.inputs import check_inputs
from quantstudy.planning.resolving.schemes import resolve_schemes
from quantstudy.planning.resolving.tasks import gaps_in, spelt_out_tasks, tasks_for
from quantstudy.planning.resolving.workloads import target_rate_for, workloads_for
from quantstudy.planning.scheduler import with_groups
from quantstudy.planning.servers import describe_server
from quantstudy.planning.variants import plan_variant
from quantstudy.processes.inspector import inspecting, require_vllm
from quantstudy.runs.plan import Plan, Variant
from quantstudy.schemes.mixed.search import Search
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.devices import free_gpus
from quantstudy.vllm_plugin.other_apis import as_chat_requests

MAX_VARIANTS = 500


@inspecting()
def make_plan(study: Study, machine: Machine | None = None) -> Plan:
    """Plans a study for a machine, by default this one. Bad input is refused here, before anything runs."""
    require_vllm()
    machine = _with_places(study, _choose_devices(study, machine or detect_machine()))
    if study.tasks and not machine.assumed and not find_spec("lm_eval"):
        raise BadInputError("Tasks need lm-eval. Install quantstudy with its extra, `[measure]`, or set `tasks: []`.")
    scope = Scope(study=study, folder=study.run_folder)
    libraries = LibraryChecks(scope, machine)
    _read_inputs(scope, machine, libraries)
    schemes = resolve_schemes(scope, machine, libraries.shape_of)
    model = schemes[0].source
    require_sound(model, libraries)
    for scheme in schemes:
        libraries.resolve_settings(scheme)
    _choose_given_modes(scope.study, schemes)
    shortest = min(schemes, key=lambda scheme: scheme.settings.context or schemes[0].context or math.inf)
    context = shortest.settings.context or schemes[0].context
    scope.tasks = tasks_for(scope, model, machine, context)
    scope.workloads = workloads_for(scope, model, machine, context)
    scope.target_rate = target_rate_for(scope)
    for workload in scope.workloads:
        workload.is_billed = bool(scope.target_rate)
    check_lengths(scope, shortest, context)
    plan_searches(schemes, scope, machine, libraries)
    reference = _find_reference(study, schemes)
    scope.untested |= gaps_in(scope, reference)
    if reference.weights.search and not reference.weights.search.bits:
        raise BadInputError(
            f"{study.place('reference')}`{reference.name}` is chosen by comparison with the reference. "
            "Give it `bits`, or name another."
        )
    if study.control:
        schemes.insert(1, _control_for(reference))
    count = sum(len(scheme.modes) for scheme in schemes)
    if count > MAX_VARIANTS:
        raise BadInputError(
            f"{study.place('schemes')}{count} variants are more than the limit of {MAX_VARIANTS}. Split the study."
        )
    variants = [
        plan_variant(scheme, mode, schemes[0], scope, machine, libraries) for scheme in schemes for mode in scheme.modes
    ]
    ready = [variant.key for variant in variants if variant.status == "ready"]
    if not any(key.scheme == reference.name for key in ready):  # it may fit in another of the layouts
        names = [key.scheme for key in ready if re.fullmatch(rf"{re.escape(reference.name)}-tp\d+", key.scheme)]
        reference = next((scheme for scheme in schemes if scheme.name in names), reference)
    can_compare = any(key.scheme == reference.name for key in ready)
    skipped_reference = reference.name if ready and not can_compare else None
    if not can_compare or reference.weights.search:
        variants = [_without_reference(variant, schemes) for variant in variants]
    context_length = scoring_context(scope, context)
    scope.study = study  # as it was written, since the schemes now hold what vLLM made of its flags
    plan = Plan(
        **dict(scope),
        machine=machine,
        schemes=schemes,
        variants=variants,
        cache_keys=make_cache_keys(scope, machine, schemes, reference.name, context_length),
        reference=reference.name if can_compare else None,
        context_length=context_length,
        notes=libraries.notes() + study_notes(scope, machine, schemes, skipped_reference),
    )
    return with_groups(plan, run=None)


def _read_inputs(scope: Scope, machine: Machine, libraries: LibraryChecks) -> None:
    """Reads the study's log, tasks and flags. All the mistakes that need no model are named at once."""
    study = scope.study
    mistakes = Mistakes()
    with mistakes.noted():
        check_inputs(study)
    with mistakes.noted():
        scope.kept_log = read_log(scope, as_chat_requests) if study.log else None
    with mistakes.noted():
        libraries.check_tasks()
    with mistakes.noted():
        scope.tasks, scope.untested = spelt_out_tasks(study)
    if mistakes.messages:  # they do not wait for vLLM's imports
        with mistakes.noted():
            find_files(study.model, study.revision)
    mistakes.refuse()
    scope.study = with_flags_read(study, on_gpu=bool(machine.gpus))
    scope.chat_template_kwargs = scope.study.chat_template_kwargs


@inspecting()
def with_searches_found(plan: Plan, found: dict[str, Search]) -> Plan:
    """The plan once these `auto` schemes have their recipes. Only their own variants are checked again."""
    plan = plan.model_copy(deep=True)
    libraries = LibraryChecks(plan, plan.machine)
    libraries.model = plan.model
    for scheme in plan.schemes:
        if search := found.get(str(plan.reference) if scheme.is_control else scheme.name):
            take_choice(scheme, search, plan.machine)
            for place, variant in enumerate(plan.variants):
                if variant.scheme == scheme.name and variant.status == "ready":
                    plan.variants[place] = plan_variant(
                        scheme, variant.mode, plan.schemes[0], plan, plan.machine, libraries
                    )
    return with_keys_renewed(plan)


def with_keys_renewed(plan: Plan) -> Plan:
    """The plan, with keys and commands for what has become known since: a recipe, or a data set's content."""
    plan = plan.model_copy(deep=True)
    for weights in (scheme.weights for scheme in plan.schemes):
        if weights.calibration:
            weights.calibration_revision = calibration_revision(weights.calibration)
    reference = plan.reference or _find_reference(plan.study, plan.schemes).name
    plan.cache_keys = make_cache_keys(plan, plan.machine, plan.schemes, reference, plan.context_length)
    return with_groups(with_servers_described(plan), run=None)


def moved_to(plan: Plan, folder: Path) -> Plan:
    """The plan for a run in another folder than it was made for, with all that lies in the run."""
    if folder == plan.folder:
        return plan
    kept = f"{plan.folder / KEPT}/"
    moved = with_files_renamed(plan, lambda file: file.name.replace(kept, f"{folder / KEPT}/"))
    return with_servers_described(moved.model_copy(update={"folder": folder}))


def with_servers_described(plan: Plan) -> Plan:
    """The plan with each server's command made afresh, after its folders or its machine have changed."""
    plan = plan.model_copy(deep=True)
    for variant in (variant for variant in plan.variants if variant.server):
        variant.server = describe_server(plan.scheme(variant.scheme), variant.mode, plan.model, plan, plan.machine)
    return plan


def _choose_given_modes(study: Study, schemes: list[Scheme]) -> None:
    """Where the user gave a command or flags that choose a mode, and no `modes`, that mode is the one to measure."""
    modes = list[str](study.modes or [])
    if not modes and (study.from_serve or without_mode(study.engine_args) != study.engine_args):
        modes = [schemes[0].given_mode]
    for scheme in schemes:
        entry = scheme.entry
        assert entry
        if not entry.modes and without_mode(entry.engine_args) != entry.engine_args:
            scheme.modes = [scheme.given_mode]
        elif not entry.modes and modes:
            scheme.modes = [mode for mode in scheme.modes if mode in modes]


def _without_reference(variant: Variant, schemes: list[Scheme]) -> Variant:
    """The variant, skipped if it needs a search for the budget, whose candidates have nothing to be compared with."""
    search = next(scheme for scheme in schemes if scheme.name == variant.scheme).weights.search
    if variant.status == "skipped" or not search or search.bits:
        return variant
    remedy = "Give it `bits`, or name a fixed scheme that runs here as `reference`."
    reason = f"A search for the accuracy budget needs a reference to compare its candidates with. {remedy}"
    return variant.model_copy(update={"status": "skipped", "reason": reason, "remedy": remedy, "server": None})


def _find_reference(study: Study, schemes: list[Scheme]) -> Scheme:
    """The scheme that `reference` names, as it was written or as the catalogue would spell it."""
    by_name = {scheme.name: scheme for scheme in schemes}
    for name in (study.reference, study.reference.lower().replace("_", "-")):
        if name in by_name:
            return by_name[name]
    if len(alike := [scheme for scheme in schemes if scheme.weights.method == study.reference.lower()]) == 1:
        return alike[0]
    advice = suggest(study.reference, list(by_name))
    raise BadInputError(f"{study.place('reference')}the reference `{study.reference}` is not a scheme. {advice}")


def _control_for(reference: Scheme) -> Scheme:
    summary = f"a second server of {reference.name}, for the noise floor"
    return reference.model_copy(update={"name": CONTROL, "is_control": True, "summary": summary})


def _with_places(study: Study, machine: Machine) -> Machine:
    """On this machine, each free GPU that can have two cores to itself. A cluster has counted its own."""
    if len(machine.gpus) < 2 or (study.executor == "ray" and not machine.assumed):
        return machine
    free = len(machine.gpus) if machine.assumed or study.devices else free_gpus(machine)
    return machine.model_copy(update={"places": free if machine.assumed else max(1, min(free, machine.cores // 2))})


def _choose_devices(study: Study, machine: Machine) -> Machine:
    """The machine with only the GPUs that the study names, if the installed vLLM can use it."""
    if not machine.gpus and vllm_build() == "gpu":
        raise BadInputError(
            "This vLLM is built for NVIDIA GPUs, and none is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or set QUANTSTUDY_DEVICE=cpu."
        )
    if not study.devices:
        return machine
    visible = {gpu.index: gpu for gpu in machine.gpus}
    missing = [index for index in study.devices if index not in visible]
    if missing:
        remedy = f"Choose from {', '.join(map(str, visible))}." if visible else "On a CPU, remove `devices`."
        raise BadInputError(f"{study.place('devices')}there is no GPU {missing[0]}. {remedy}")
    return machine.model_copy(update={"gpus": [visible[index] for index in study.devices]})
