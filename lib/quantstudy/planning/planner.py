"""The planner makes the plan of a study: every variant with its command, or why it cannot run."""

import math
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from quantstudy.config.flags import without_mode
from quantstudy.config.named_files import with_files_renamed
from quantstudy.config.scope import Scope
from quantstudy.config.study import CONTROL, MODES, SchemeEntry, Study
from quantstudy.data.calibration import calibration_revision
from quantstudy.data.log import KEPT, read_log
from quantstudy.errors import BadInputError, Mistakes, suggest
from quantstudy.hardware import Machine, detect_machine, vllm_build
from quantstudy.models.checkpoint import find_files
from quantstudy.planning.cache_keys import make_cache_keys
from quantstudy.planning.compatibility import require_sound
from quantstudy.planning.entries import TEMPLATE_KWARGS, check_inputs, read_entries
from quantstudy.planning.library_checks import LibraryChecks
from quantstudy.planning.memory import scoring_context
from quantstudy.planning.scheduler import with_groups
from quantstudy.planning.schemes import resolve_schemes
from quantstudy.planning.scoping import (
    check_calibration,
    check_lengths,
    gaps_in,
    spelt_out_tasks,
    target_rate_for,
    tasks_for,
    workloads_for,
)
from quantstudy.planning.searches import check_max_size, with_choice, with_search
from quantstudy.planning.servers import describe_server
from quantstudy.planning.variants import plan_variant
from quantstudy.processes.inspector import inspecting, require_vllm
from quantstudy.runs.plan import Plan, Variant
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import Search
from quantstudy.serving.devices import free_gpus
from quantstudy.versions import TESTED_VLLM, untested_vllm
from quantstudy.vllm_plugin.other_apis import as_chat_requests

MAX_VARIANTS = 500


@inspecting()
def make_plan(study: Study, machine: Machine | None = None) -> Plan:
    """Plans a study for a machine, by default this one. Bad input is refused here, before anything runs."""
    require_vllm()
    machine = _with_places(study, _choose_devices(study, machine or detect_machine()))
    if study.tasks and not machine.assumed and not find_spec("lm_eval"):
        raise BadInputError("Tasks need lm-eval. Install quantstudy with its extra, `[measure]`, or set `tasks: []`.")
    scope = Scope(study=study, machine=machine, folder=study.run_folder)
    libraries = LibraryChecks(scope)
    entries = _read_inputs(scope, libraries)
    schemes = resolve_schemes(entries, scope, libraries.shape_of)
    require_sound(schemes[0].source, libraries)
    for scheme in schemes:
        _read_settings(scheme, libraries)
    context_length = _fill_in_work(scope, schemes)
    schemes = [with_search(scheme, scope, libraries) for scheme in schemes]
    reference = _find_reference(study, schemes)
    for scheme in schemes:
        is_compared = scheme.name in (schemes[0].name, reference.name)
        scheme.modes = _asked_modes(scheme, schemes[0], scope) or _usual_modes(scheme, is_compared, machine)
    scope.untested |= gaps_in(scope, reference)
    if reference.weights.search and not reference.weights.search.bits:
        raise BadInputError(
            f"{study.place('reference')}`{reference.name}` is chosen by comparison with the reference. "
            "Give it a `size` or `bits`, or name another."
        )
    if study.control:
        summary = f"a second server of {reference.name}, for the noise floor"
        schemes.insert(1, reference.model_copy(update={"name": CONTROL, "is_control": True, "summary": summary}))
    count = sum(len(scheme.modes) for scheme in schemes)
    if count > MAX_VARIANTS:
        raise BadInputError(
            f"{study.place('schemes')}{count} variants are more than the limit of {MAX_VARIANTS}. Split the study."
        )
    variants = []
    for place, scheme in enumerate(schemes):
        schemes[place], planned = _plan_modes(scheme, schemes[0], scope, libraries)
        variants += planned
    _check_simulated(scope, schemes, reference.name)
    check_max_size(scope, schemes, variants, _find_reference(study, schemes))
    ready = {variant.scheme for variant in variants if variant.status == "ready"}
    if reference.name not in ready:  # it may fit in another of the layouts
        layouts = [scheme for scheme in schemes if re.fullmatch(rf"{re.escape(reference.name)}-tp\d+", scheme.name)]
        reference = next((scheme for scheme in layouts if scheme.name in ready), reference)
    can_compare = reference.name in ready
    if not can_compare or reference.weights.search:
        variants = [_without_reference(variant, schemes) for variant in variants]
    for scheme in schemes:
        if scheme.calibration and scheme.name in ready:
            check_calibration(scheme.calibration, scheme.source)
    notes = [*libraries.notes(), *_study_notes(scope, schemes)]
    if ready and not can_compare:
        notes.append(f"`{reference.name}` is skipped, so there will be no ratios. Name another scheme as `reference`.")
    plan = Plan(
        **dict(scope),
        schemes=schemes,
        variants=variants,
        cache_keys=make_cache_keys(scope, schemes, reference.name, context_length),
        reference=reference.name if can_compare else None,
        context_length=context_length,
        notes=notes,
    )
    return with_groups(plan, run=None)


def _plan_modes(
    scheme: Scheme, baseline: Scheme, scope: Scope, libraries: LibraryChecks
) -> tuple[Scheme, list[Variant]]:
    """Plans a scheme's variants. A simulated one is not timed, so it needs only the mode in which it is scored."""
    variants = []
    for mode in scheme.modes:
        scheme, variant = plan_variant(scheme, mode, baseline, scope, libraries)
        variants.append(variant)
    if [variant.status for variant in variants] == ["skipped"] and not _asked_modes(scheme, baseline, scope):
        for mode in ("graphs", "eager"):  # a scheme that vLLM does not compile would be deployed in the next best mode
            changed, variant = plan_variant(scheme, mode, baseline, scope, libraries)
            if variant.status == "ready":
                return changed.model_copy(update={"modes": [mode]}), [variant]
    return scheme, variants[-1:] if scheme.is_simulated else variants


def _check_simulated(scope: Scope, schemes: list[Scheme], reference: str) -> None:
    for scheme in (scheme for scheme in schemes if scheme.is_simulated):
        only_judged = f"`{scheme.name}` can only be judged, since {scheme.weights.reach.simulated_because}"
        if not scope.tasks:
            raise BadInputError(f"{scope.study.place('tasks')}{only_judged}. Give the study `tasks`.")
        if scheme.name == reference and scope.workloads:
            raise BadInputError(f"{scope.study.place('reference')}{only_judged}. Name another reference.")


def _read_inputs(scope: Scope, libraries: LibraryChecks) -> list[SchemeEntry]:
    """Reads the study's log, tasks and flags, and returns its entries. Mistakes that need no model come at once."""
    study = scope.study
    mistakes = Mistakes()
    with mistakes.noted():
        check_inputs(study)
    with mistakes.noted():
        scope.kept_log = read_log(scope, as_chat_requests) if study.log else None
    with mistakes.noted():
        libraries.check_tasks()
    with mistakes.noted():
        scope.tasks, scope.untested = spelt_out_tasks(study, bool(scope.machine.gpus))
    if mistakes.messages:  # they do not wait for vLLM's imports
        with mistakes.noted():
            find_files(study.model, study.revision)
    mistakes.refuse()
    scope.inherited, entries = read_entries(study, on_gpu=bool(scope.machine.gpus))
    # The study puts its prompts into the chat template as its servers do, and so thinks if they do.
    scope.chat_template_kwargs = scope.inherited.engine_args.get(TEMPLATE_KWARGS) or study.chat_template_kwargs
    return entries


def _read_settings(scheme: Scheme, libraries: LibraryChecks) -> None:
    """Gives the scheme the mode and the context that vLLM makes of the user's flags."""
    settings = scheme.settings
    settings.context = settings.max_model_len
    if facts := libraries.read_settings(scheme):  # if there are none, the check of each variant gives the reason
        scheme.given_mode = facts["mode"]
        scheme.compiles_without_graphs = facts["mode"] == "compiled" and not facts["has_graphs"]
        if settings.flags.get("hf_overrides"):
            settings.context = settings.max_model_len or facts["context"]


def _asked_modes(scheme: Scheme, baseline: Scheme, scope: Scope) -> list[str]:
    """The modes that the entry or else the study asks for: by `modes`, or by a command or flags that choose one."""
    assert scheme.entry
    own_flags, study_flags = scheme.entry.engine_args, scope.inherited.engine_args
    if not scheme.entry.modes and without_mode(own_flags) != own_flags:
        return [scheme.given_mode]
    if named := scheme.entry.modes or scope.study.modes:
        return [mode for mode in MODES if mode in named]
    return [baseline.given_mode] if scope.study.from_serve or without_mode(study_flags) != study_flags else []


def _usual_modes(scheme: Scheme, is_compared: bool, machine: Machine) -> list[str]:
    """On a GPU, only the main schemes and those that others are compared with also run without torch.compile."""
    if not machine.gpus:
        return ["eager", "compiled"]
    method = method_of(scheme.weights)
    return ["graphs", "compiled"] if is_compared or (method and method.is_main) else ["compiled"]


def _fill_in_work(scope: Scope, schemes: list[Scheme]) -> int:
    """Gives the scope tasks and workloads that fit every scheme's context, and returns the context of the tasks."""
    baseline = schemes[0]
    shortest = min(schemes, key=lambda scheme: scheme.settings.context or baseline.context or math.inf)
    context = shortest.settings.context or baseline.context
    scope.tasks = tasks_for(scope, baseline, context)
    scope.workloads = workloads_for(scope, schemes, context)
    scope.target_rate = target_rate_for(scope)
    for workload in scope.workloads:
        workload.is_billed = bool(scope.target_rate)
    check_lengths(scope, shortest, context)
    return scoring_context(scope, context)


@inspecting()
def with_searches_found(plan: Plan, found: dict[str, Search]) -> Plan:
    """The plan once these `auto` schemes have their recipes. Only their own variants are checked again."""
    plan = plan.model_copy(deep=True)
    libraries = LibraryChecks(plan)
    libraries.model = plan.model
    for place, scheme in enumerate(plan.schemes):
        search = found.get(str(plan.reference) if scheme.is_control else scheme.name)
        if not search:
            continue
        scheme = with_choice(scheme, search, plan)
        for index, variant in enumerate(plan.variants):
            if variant.scheme == scheme.name and variant.status == "ready":
                scheme, plan.variants[index] = plan_variant(scheme, variant.mode, plan.schemes[0], plan, libraries)
        plan.schemes[place] = scheme
    return with_keys_renewed(plan)


def with_keys_renewed(plan: Plan) -> Plan:
    """The plan, with keys and commands for what has become known since: a recipe, or a data set's content."""
    plan = plan.model_copy(deep=True)
    for weights in (scheme.weights for scheme in plan.schemes):
        if weights.calibration:
            weights.calibration_revision = calibration_revision(weights.calibration)
    reference = plan.reference or _find_reference(plan.study, plan.schemes).name
    plan.cache_keys = make_cache_keys(plan, plan.schemes, reference, plan.context_length)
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
        variant.server = describe_server(plan.scheme(variant.scheme), variant.mode, plan.model, plan)
    return plan


def _without_reference(variant: Variant, schemes: list[Scheme]) -> Variant:
    """The variant, skipped if it needs a search for the budget, whose candidates have nothing to be compared with."""
    search = next(scheme for scheme in schemes if scheme.name == variant.scheme).weights.search
    if variant.status == "skipped" or not search or search.bits:
        return variant
    remedy = "Give it a `size` or `bits`, or name a fixed scheme that runs here as `reference`."
    reason = f"A search for the accuracy budget needs a reference to compare its candidates with. {remedy}"
    return variant.model_copy(update={"status": "skipped", "reason": reason, "remedy": remedy, "server": None})


def _find_reference(study: Study, schemes: list[Scheme]) -> Scheme:
    """The scheme that `reference` names, as it was written or as the catalogue would spell it."""
    by_name = {scheme.name: scheme for scheme in schemes}
    for name in (study.reference, study.reference.lower().replace("_", "-")):
        if name in by_name:
            return by_name[name]
    alike = [scheme for scheme in schemes if scheme.weights.method == study.reference.lower() and not scheme.is_control]
    if len(alike) == 1:
        return alike[0]
    advice = suggest(study.reference, list(by_name))
    raise BadInputError(f"{study.place('reference')}the reference `{study.reference}` is not a scheme. {advice}")


def _with_places(study: Study, machine: Machine) -> Machine:
    """Counts the places for servers: each free GPU that can have two cores to itself. A cluster counts its own."""
    if len(machine.gpus) < 2 or (study.executor == "ray" and not machine.assumed):
        return machine
    places = len(machine.gpus) if machine.assumed or study.devices else free_gpus(machine)
    if not machine.assumed:
        places = max(1, min(places, machine.cores // 2))
    return machine.model_copy(update={"places": places})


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


def _study_notes(scope: Scope, schemes: list[Scheme]) -> Iterator[str]:
    """Says what a reader of the results must know of the machine, and of the choices that the plan made."""
    machine = scope.machine
    baseline = schemes[0]
    asked = [scheme for scheme in schemes if not scheme.is_fair_baseline]
    if machine.gpus and machine.capability < (8, 0) and scope.study.dtype == "auto":
        yield "bfloat16 needs a GPU of capability 8.0, so all variants use float16."
    elif len({scheme.weights.dtype for scheme in asked}) > 1:
        yield f"The dtypes differ: {', '.join(f'{scheme.name} uses {scheme.weights.dtype}' for scheme in asked)}."
    if not machine.gpus and not machine.has_native_bfloat16 and baseline.weights.dtype == "bfloat16":
        yield "This processor emulates bfloat16, so its speeds say little about one that has it built in."
    if len(asked) < len(schemes):
        yield "The unquantized model also competes in float32, which is not emulated, unless `fair_baseline` is false."
    if len({gpu.name for gpu in machine.gpus}) > 1:
        yield "The GPUs are not all alike. Choose like ones with `devices`."
    if baseline.thinking_tokens:
        yield (
            f"The model thinks before it answers, so a generated answer gets {baseline.thinking_tokens:,} more tokens, "
            "and is judged without its thinking. `chat_template_kwargs: {enable_thinking: false}` may turn that off."
        )
    if baseline.source.hub_problem and baseline.source.missing_files():
        yield baseline.source.hub_problem
    if baseline.source.quantization:
        yield f"The model is quantized already ({baseline.summary}), and the baseline is that, as it is."
    if version := untested_vllm():
        yield (
            f"vLLM {version} is untested: quantstudy has run on {' and '.join(TESTED_VLLM)}. If it lacks a hook, the "
            "study goes on, and the report says what was not proved."
        )
    if machine.gpus and machine.capability >= (9, 0) and not machine.has_cuda_toolkit:
        yield "There is no nvcc of 12.9 or newer, so vLLM is kept from kernels that need it, which may be faster."
