"""From the entries of `schemes` to schemes with every choice made."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from quantstudy.config.fields import AUTO as AUTO_SOURCE
from quantstudy.config.flags import with_files
from quantstudy.config.scope import Scope
from quantstudy.config.study import BASELINE, FLOAT32, MODES, SchemeEntry
from quantstudy.config.tasks import BUILTIN, LOG
from quantstudy.config.yaml_reader import read_yaml
from quantstudy.data.calibration import calibration_revision
from quantstudy.data.log import CALIBRATION, is_the_log, log_of
from quantstudy.errors import BadInputError, at_place
from quantstudy.files import fingerprint, parse_json, read_text
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint, Inspect, find_checkpoint
from quantstudy.models.quant_config import bits_in_name, describe_quantization
from quantstudy.models.thinking import thinking_budget
from quantstudy.planning.estimates.layers import fitting_group_sizes
from quantstudy.planning.estimates.memory import loads_on_gpus
from quantstudy.planning.incompatibility import Change
from quantstudy.planning.resolving.entries import complete_entries, degrees_of, in_each_layout
from quantstudy.schemes import recipes, torchao
from quantstudy.schemes.catalogue import CATALOGUE, FP4_CAPABILITY, FP8_CAPABILITY, GROUP_SIZES, MAIN_SCHEMES, Method
from quantstudy.schemes.recipes import Target
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.settings import Settings
from quantstudy.schemes.torchao_layers import check_keys, config_of, is_by_layer, parts_of
from quantstudy.schemes.weights import Packing, Weights

_FLOAT32_CALIBRATION_PARAMETERS = 2e9  # beyond this, twice the memory costs more than emulated bfloat16 does


def resolve_schemes(scope: Scope, machine: Machine, inspect: Inspect) -> list[Scheme]:
    """The study's schemes for this machine, with the baseline first."""
    entries = complete_entries(scope.study)
    checkpoints = _find_checkpoints(scope, entries, inspect)
    model = checkpoints[scope.study.model, scope.study.revision]
    if scope.study.schemes is None and not model.quantization:
        entries = [SchemeEntry(name=name, scheme=name) for name in [*MAIN_SCHEMES, *_suited_to(machine)]]
    dtype = _common_dtype(scope, model, machine)
    schemes = []
    entries = in_each_layout(_with_baseline_first(entries), scope.study)
    for entry in entries:
        source = checkpoints[entry.checkpoint, entry.revision] if entry.checkpoint else model
        schemes.append(_resolve(entry, source, dtype, scope, machine))
    if _needs_fair_baseline(scope, machine, schemes):
        baseline = entries[0]
        entry = baseline.model_copy(update={"name": FLOAT32, "engine_args": baseline.engine_args | {"dtype": FLOAT32}})
        schemes.append(_resolve(entry, model, dtype, scope, machine).model_copy(update={"is_fair_baseline": True}))
    thinking_tokens = thinking_budget(scope, model, bool(machine.gpus))
    return [scheme.model_copy(update={"thinking_tokens": thinking_tokens}) for scheme in schemes]


def _suited_to(machine: Machine) -> list[str]:
    """The 8-bit schemes that this hardware has arithmetic for."""
    if not machine.gpus:
        return [] if machine.lacks_vnni else ["w8a8"]
    return ["fp8"] * (machine.capability >= FP8_CAPABILITY) + ["w8a8"] * (machine.capability < FP4_CAPABILITY)


def with_change(scheme: Scheme, change: Change, baseline: Scheme, scope: Scope, machine: Machine) -> Scheme:
    """The scheme as it would be if the user made this change to its entry."""
    assert scheme.entry
    update = {key: value for key, value in change.items() if key in SchemeEntry.model_fields}
    dtype = change.get("dtype", scheme.weights.dtype)
    update["engine_args"] = scheme.entry.engine_args | change.get("engine_args", {}) | {"dtype": dtype}
    source = scheme.source
    if "scheme" in change:
        own_options = ["checkpoint", "recipe", "torchao_config", "group_size", "load", "bits", "rotate", "kv_scales"]
        update = dict.fromkeys(own_options) | update
        source = baseline.source
    changed = _resolve(scheme.entry.model_copy(update=update), source, dtype, scope, machine)
    changed.settings.context = scheme.settings.context
    return changed.model_copy(update={"thinking_tokens": scheme.thinking_tokens, "given_mode": scheme.given_mode})


def _needs_fair_baseline(scope: Scope, machine: Machine, schemes: list[Scheme]) -> bool:
    """Whether the baseline is timed in 16 bits that the processor only emulates, where float32 can be far faster."""
    baseline = schemes[0]
    if not (scope.study.fair_baseline and scope.study.workloads) or machine.gpus or machine.has_native_bfloat16:
        return False
    has_one = any(
        scheme.name == FLOAT32 or (scheme.weights.dtype == FLOAT32 and not scheme.is_quantized) for scheme in schemes
    )
    return not has_one and not baseline.is_quantized


def _find_checkpoints(
    scope: Scope, entries: list[SchemeEntry], inspect: Inspect
) -> dict[tuple[str, str | None], Checkpoint]:
    """The model and the given checkpoints, by source and revision. The hub is asked for all of them at once."""
    sources: list[tuple[str, str | None]] = [(scope.study.model, scope.study.revision)]
    sources += [(entry.checkpoint, entry.revision) for entry in entries if entry.checkpoint]
    with ThreadPoolExecutor() as threads:
        checkpoints = threads.map(lambda source: find_checkpoint(source[0], source[1], inspect), sources)
        return dict(zip(sources, checkpoints, strict=True))


def _with_baseline_first(entries: list[SchemeEntry]) -> list[SchemeEntry]:
    listed = [entry for entry in entries if entry.name == BASELINE]
    others = [entry for entry in entries if entry.name != BASELINE]
    baseline = listed[0] if listed else SchemeEntry(name=BASELINE, scheme=BASELINE)
    return [baseline, *others]


def _common_dtype(scope: Scope, model: Checkpoint, machine: Machine) -> str:
    if scope.study.dtype != "auto":
        return scope.study.dtype
    lacks_bfloat16 = machine.gpus and machine.capability < (8, 0)
    return "float16" if lacks_bfloat16 or model.dtype == "float16" else "bfloat16"


def _resolve(entry: SchemeEntry, source: Checkpoint, dtype: str, scope: Scope, machine: Machine) -> Scheme:
    engine_args = scope.study.engine_args | entry.engine_args
    if scope.study.from_serve and entry.scheme != BASELINE and "quantization" not in entry.engine_args:
        for flag in ("quantization", "quantization_config"):  # the command's is the reference, which this replaces
            engine_args.pop(flag, None)
    files: dict[str, str] = {}
    with_files(engine_args, lambda path: files.setdefault(path, fingerprint(Path(path))))
    asked = str(engine_args.pop("dtype", "auto"))
    dtype = {"auto": dtype, "half": "float16", "float": "float32"}.get(asked, asked)
    kv_cache_dtype = engine_args.pop("kv_cache_dtype", "auto")
    weights = Weights(
        source=source,
        packing=Packing.of_checkpoint(source.quantization or {}),
        ignore=[name for name in entry.ignore if name != "lm_head"],  # no scheme touches it
        dtype=dtype,
        working_dtype=dtype,
        trust_remote_code=scope.study.trust_remote_code,
    )
    server = Settings(
        kv_cache_dtype=str(entry.kv_cache_dtype or kv_cache_dtype).lower(),
        tensor_parallel=degrees_of(entry, scope.study)[0],
        pipeline_parallel=entry.pipeline_parallel or scope.study.pipeline_parallel,
        flags=engine_args,
        files=files,
        env=scope.study.env | entry.env,
    )
    modes = entry.modes or scope.study.modes or _default_modes(machine)
    scheme = Scheme(
        name=str(entry.name),
        summary=describe_quantization(source.quantization) if source.quantization else f"unquantized, {dtype}",
        weights=weights,
        settings=server,
        modes=[mode for mode in MODES if mode in modes],
        entry=entry,
    )
    method = CATALOGUE.get(entry.scheme or "")
    if method:
        _apply_method(scheme, method, entry, machine)
    elif entry.torchao_config:
        weights.library = "torchao"
        weights.recipe = _read_torchao_config(entry.torchao_config)
        weights.bits = bits_in_name(json.dumps(weights.recipe))
        weights.load = entry.load or "on-the-fly"
        scheme.summary = f"torchao {weights.recipe['_type']}"
    elif entry.recipe:
        weights.library = "llmcompressor"
        weights.recipe = recipes.with_ignored(_read_recipe(Path(entry.recipe).expanduser()), weights.ignore)
        weights.bits = recipes.stated_bits(weights.recipe)
        weights.load = "checkpoint"
        scheme.summary = f"llm-compressor recipe {Path(entry.recipe).name}"
    if config := config_of(weights):
        if entry.torchao_config and is_by_layer(config):
            with at_place(f"{scope.study.place('schemes')}in the torchao config of `{scheme.name}`, "):
                check_keys(config, source.shape)
        weights.packing = torchao.packing_of(config)
        weights.parts = parts_of(weights)
    if entry.recipe or entry.kv_scales or (method and method.calibration_passes):
        _calibrate(weights, entry, scope, machine)
    if server.quantization and not source.quantization and not scheme.recipe:
        scheme.summary = f"vLLM's own {server.quantization}, on the fly"
    if server.kv_cache_dtype != "auto":
        scheme.summary += f"; KV cache in {server.kv_cache_dtype}"
    return scheme


def _default_modes(machine: Machine) -> list[str]:
    return ["eager", "graphs", "compiled"] if machine.gpus else ["eager", "compiled"]


def _calibrate(weights: Weights, entry: SchemeEntry, scope: Scope, machine: Machine) -> None:
    """Sets the weights' calibration: the study's, with the entry's own settings over it."""
    own = entry.calibration.model_dump(exclude_unset=True) if entry.calibration else {}
    weights.calibration = scope.study.calibration.model_copy(update=own)
    source = weights.calibration.source
    names_log = scope.kept_log and (source.lower() in (AUTO_SOURCE, LOG) or is_the_log(source, scope.study))
    if names_log and log_of(scope).calibration_share:  # the rest of the log judges
        share = {"source": str(Path(str(scope.kept_log)).with_name(CALIBRATION)), "column": None}
        weights.calibration = weights.calibration.model_copy(update=share)
    elif names_log or source.lower() in (AUTO_SOURCE, BUILTIN) or (source.lower() == LOG and scope.study.log):
        weights.calibration = weights.calibration.model_copy(update={"source": BUILTIN})
    weights.calibration_revision = calibration_revision(weights.calibration)
    weights.seed = scope.study.seed
    weights.add_bos = scope.study.add_bos
    emulates_bfloat16 = not machine.gpus and not machine.has_native_bfloat16
    if emulates_bfloat16 and weights.source.shape.parameters < _FLOAT32_CALIBRATION_PARAMETERS:
        weights.working_dtype = "float32"


def _apply_method(scheme: Scheme, method: Method, entry: SchemeEntry, machine: Machine) -> None:
    """Fills in the scheme from its entry in the catalogue."""
    weights = scheme.weights
    weights.method = entry.scheme
    weights.library = method.library
    weights.bits = method.bits
    scheme.summary = method.summary
    if method.grouped:
        weights.group_size = _choose_group_size(scheme) if entry.group_size is None else entry.group_size
        scheme.summary += f", groups of {weights.group_size}"
    weights.recipe = method.recipe(target_of(weights, machine))
    if entry.rotate:
        weights.recipe = recipes.with_rotations(weights.recipe, weights.source.shape)
        weights.is_rotated = True
        scheme.summary += ", rotated"
    if entry.kv_scales:
        weights.recipe = recipes.with_kv_scales(weights.recipe)
        scheme.summary += ", with calibrated KV scales"
    if method.library == "torchao":
        weights.packing = torchao.packing_of(weights.recipe)
    else:
        weights.packing = Packing(in_int32=method.packs_in_int32)
    if entry.load:
        weights.load = entry.load
    else:
        _choose_load(scheme, method, machine)


def target_of(weights: Weights, machine: Machine) -> Target:
    shape = weights.source.shape
    return Target(
        on_gpu=bool(machine.gpus),
        dtype=weights.dtype,
        group_size=weights.group_size,
        ignore=[*weights.ignore, *shape.fixed_parts],
        has_experts=shape.has_experts,
        lacks_vnni=machine.lacks_vnni,
    )


def _choose_group_size(scheme: Scheme) -> int:
    """The largest size that divides every layer, with a note if it is not the usual one."""
    fitting = fitting_group_sizes(scheme, scheme.settings.tensor_parallel)
    if not fitting:
        return GROUP_SIZES[-1]  # the variant is skipped, with the layer that even this does not divide
    if fitting[0] != GROUP_SIZES[0]:
        scheme.notes.append(f"group size {fitting[0]}, the largest that divides every layer")
    return fitting[0]


def _choose_load(scheme: Scheme, method: Method, machine: Machine) -> None:
    """Sets the method's usual way of loading, or a checkpoint where quantizing on the fly would not work."""
    weights = scheme.weights
    loads = method.gpu_loads if machine.gpus else method.cpu_loads
    weights.load = (loads or method.gpu_loads)[0]
    weights.parts = parts_of(weights)  # which decide what it takes to load
    if weights.load == "checkpoint" or "checkpoint" not in loads:
        return
    if method.library == "bitsandbytes" and weights.ignore:
        weights.load = "checkpoint"
    elif machine.gpus and not loads_on_gpus(scheme, machine) and loads_on_gpus(scheme.saved(), machine):
        weights.load = "checkpoint"
        scheme.notes.append("saved as a checkpoint first, since the unquantized model does not fit")


def _read_torchao_config(given: dict[str, Any] | str) -> dict[str, Any]:
    config = given if isinstance(given, dict) else parse_json(read_text(Path(given).expanduser()), given)
    if not isinstance(config, dict) or not {"_type", "_data"} <= config.keys():
        raise BadInputError("A `torchao_config` needs `_type` and `_data`. Write it with torchao's `config_to_dict`.")
    return config


def _read_recipe(path: Path) -> dict[str, Any]:
    recipe = read_yaml(path)
    if not isinstance(recipe, dict) or not any(str(key).endswith("_stage") for key in recipe):
        raise BadInputError(f"The recipe {path} has no `..._stage` key. Write it as an llm-compressor YAML recipe.")
    return recipe
