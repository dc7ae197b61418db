"""A study's entries become schemes here, with every choice made for one model on one machine."""

from pathlib import Path

from quantstudy.config.fields import AUTO
from quantstudy.config.flags import with_files
from quantstudy.config.scope import Scope
from quantstudy.config.study import BASELINE, FLOAT32, SchemeEntry, repeated
from quantstudy.config.tasks import BUILTIN, LOG
from quantstudy.data.calibration import calibration_revision, can_be_written
from quantstudy.data.log import CALIBRATION, is_the_log, log_of
from quantstudy.errors import BadInputError, at_place
from quantstudy.files import fingerprint
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint, Inspect, describe_quantization, find_checkpoint
from quantstudy.models.shape import Linear, Table, has_part
from quantstudy.models.thinking import thinking_budget
from quantstudy.planning.entries import with_best_that_fits
from quantstudy.planning.memory import loads_on_gpus
from quantstudy.schemes.catalogue import (
    CATALOGUE,
    FP8_CAPABILITY,
    GROUP_SIZES,
    LIBRARIES,
    library_of,
    quantized_linears,
)
from quantstudy.schemes.library import Change, Making, Method
from quantstudy.schemes.llm_compressor import can_rotate
from quantstudy.schemes.own_code import function_settings
from quantstudy.schemes.recipes import Target
from quantstudy.schemes.scheme import Packing, Scheme, Weights
from quantstudy.schemes.server_spec import Settings

_FLOAT32_CALIBRATION_PARAMETERS = 2e9  # beyond this, twice the memory costs more than emulating 16 bits does
FEWEST_SAMPLES = 32
MOST_SAMPLES = 256
_TOKENS_FOR_AN_INPUT = 10
_ABOUT_WEIGHTS = (
    *("checkpoint", "recipe", "function", "torchao_config", "group_size", "load"),
    *("bits", "size", "embeddings", "head", "rotate", "kv_scales"),
)


def resolve_schemes(entries: list[SchemeEntry], scope: Scope, inspect: Inspect) -> list[Scheme]:
    """The study's schemes, with the baseline first."""
    study = scope.study
    model = find_checkpoint(study.model, study.revision, inspect)
    if study.schemes is None and not model.quantization:
        entries = [SchemeEntry(name=name, scheme=name) for name in _usual_schemes(scope.machine)]
    entries = with_best_that_fits(entries, study.max_size)
    baseline = next((entry for entry in entries if entry.name == BASELINE), SchemeEntry(name=BASELINE, scheme=BASELINE))
    entries = _in_each_layout([baseline, *(entry for entry in entries if entry is not baseline)], scope)
    dtype = _common_dtype(scope, model)
    schemes = []
    for entry in entries:
        source = find_checkpoint(entry.checkpoint, entry.revision, inspect) if entry.checkpoint else model
        schemes.append(_resolve(entry, source, dtype, scope))
    if _needs_fair_baseline(scope, schemes):
        in_float32 = {"name": FLOAT32, "engine_args": baseline.engine_args | {"dtype": FLOAT32}}
        fair = _resolve(entries[0].model_copy(update=in_float32), model, dtype, scope)
        schemes.append(fair.model_copy(update={"is_fair_baseline": True}))
    thinking_tokens = thinking_budget(scope, model, bool(scope.machine.gpus))
    return [scheme.model_copy(update={"thinking_tokens": thinking_tokens}) for scheme in schemes]


def _usual_schemes(machine: Machine) -> list[str]:
    """The schemes of a study that names none: the main ones, and those that this hardware would rather be given."""
    main = [name for name, method in CATALOGUE.items() if method.is_main]
    if not machine.gpus:
        return [*main, *([] if machine.lacks_vnni else ["w8a8"])]
    return [*main, "gptq", "fp8" if machine.capability >= FP8_CAPABILITY else "w8a8"]


def _in_each_layout(entries: list[SchemeEntry], scope: Scope) -> list[SchemeEntry]:
    """Makes an entry for each of a list's degrees of tensor parallelism. The first keeps the plain name."""
    swept = []
    for entry in entries:
        degrees = entry.tensor_parallel or scope.inherited.tensor_parallel
        for place, degree in enumerate(degrees if isinstance(degrees, list) else [degrees]):
            name = f"{entry.name}-tp{degree}" if place else entry.name
            swept.append(entry.model_copy(update={"tensor_parallel": degree, "name": name}))
    if twice := repeated(entry.name for entry in swept):
        place_of_schemes = scope.study.place("schemes")
        raise BadInputError(f"{place_of_schemes}a layout and a scheme are both called `{twice[0]}`. Rename it.")
    return swept


def with_change(scheme: Scheme, change: Change, model: Checkpoint, scope: Scope) -> Scheme:
    """The scheme as it would be if the user made this change to its entry."""
    assert scheme.entry
    update = {key: value for key, value in change.items() if key in SchemeEntry.model_fields}
    dtype = change.get("dtype", scheme.weights.dtype)
    update["engine_args"] = scheme.entry.engine_args | change.get("engine_args", {}) | {"dtype": dtype}
    source = scheme.source
    if "scheme" in change:
        update = dict.fromkeys(_ABOUT_WEIGHTS) | update
        source = model
    changed = _resolve(scheme.entry.model_copy(update=update), source, dtype, scope)
    changed.settings.context = scheme.settings.context
    return changed.model_copy(update={"thinking_tokens": scheme.thinking_tokens, "given_mode": scheme.given_mode})


def _needs_fair_baseline(scope: Scope, schemes: list[Scheme]) -> bool:
    """Whether the baseline is timed in 16 bits that the processor only emulates, where float32 can be far faster."""
    machine = scope.machine
    if not (scope.study.fair_baseline and scope.study.workloads) or machine.gpus or machine.has_native_bfloat16:
        return False
    has_one = any(
        scheme.name == FLOAT32 or (scheme.weights.dtype == FLOAT32 and not scheme.is_quantized) for scheme in schemes
    )
    return not has_one and not schemes[0].is_quantized


def _common_dtype(scope: Scope, model: Checkpoint) -> str:
    if scope.study.dtype != "auto":
        return scope.study.dtype
    lacks_bfloat16 = scope.machine.gpus and scope.machine.capability < (8, 0)
    return "float16" if lacks_bfloat16 or model.dtype == "float16" else "bfloat16"


def _resolve(entry: SchemeEntry, source: Checkpoint, dtype: str, scope: Scope) -> Scheme:
    study = scope.study
    flags = scope.inherited.engine_args | entry.engine_args
    if study.from_serve and entry.scheme != BASELINE and "quantization" not in entry.engine_args:
        for flag in ("quantization", "quantization_config"):  # the command's is the reference, which this replaces
            flags.pop(flag, None)
    files: dict[str, str] = {}
    with_files(flags, lambda path: files.setdefault(path, fingerprint(Path(path))))
    asked = str(flags.pop("dtype", "auto"))
    dtype = {"auto": dtype, "half": "float16", "float": "float32"}.get(asked, asked)
    kv_cache_dtype = flags.pop("kv_cache_dtype", "auto")
    weights = Weights(
        source=source,
        packing=Packing.of_checkpoint(source.quantization or {}),
        ignore=[name for name in entry.ignore if name != "lm_head"],  # which only a search must be told
        dtype=dtype,
        working_dtype=dtype,
        trust_remote_code=study.trust_remote_code,
    )
    assert isinstance(entry.tensor_parallel, int)  # a list has become an entry for each degree
    settings = Settings(
        kv_cache_dtype=str(entry.kv_cache_dtype or kv_cache_dtype).lower(),
        tensor_parallel=entry.tensor_parallel,
        pipeline_parallel=entry.pipeline_parallel or scope.inherited.pipeline_parallel or 1,
        flags=flags,
        files=files,
        env=study.env | entry.env,
    )
    scheme = Scheme(
        name=str(entry.name),
        summary=describe_quantization(source.quantization) if source.quantization else f"unquantized, {dtype}",
        weights=weights,
        settings=settings,
        modes=[],  # the planner chooses them, once vLLM has read the flags
        entry=entry,
    )
    method = CATALOGUE.get(entry.scheme or "")
    if method:
        _apply_method(scheme, method, entry, scope.machine)
    with at_place(f"{study.place('schemes')}in `{scheme.name}`, "):
        for library in LIBRARIES.values():
            if given := library.read_entry(entry, weights, target_of(weights, scope.machine)):
                scheme.weights, scheme.summary = given
    scheme.weights = library_of(scheme.weights).laid_out(scheme.weights)
    reads_hessians = function_settings(scheme.recipe).get("requires_calibration_data")
    if entry.recipe or reads_hessians or entry.kv_scales or (method and method.is_calibrated):
        _calibrate(scheme.weights, entry, scope)
    if settings.quantization and not source.quantization and not scheme.recipe:
        scheme.summary = f"vLLM's own {settings.quantization}, on the fly"
    if settings.kv_cache_dtype != "auto":
        scheme.summary += f"; KV cache in {settings.kv_cache_dtype}"
    return scheme


def _calibrate(weights: Weights, entry: SchemeEntry, scope: Scope) -> None:
    """Sets the weights' calibration: the study's, with the entry's own settings over it."""
    overrides = entry.calibration.model_dump(exclude_unset=True) if entry.calibration else {}
    weights.calibration = scope.study.calibration.model_copy(update=overrides)
    source = weights.calibration.source
    names_log = scope.kept_log and (source.lower() in (AUTO, LOG) or is_the_log(source, scope.study))
    if names_log and log_of(scope).calibration_share:  # the rest of the log judges
        share = {"source": str(Path(str(scope.kept_log)).with_name(CALIBRATION)), "column": None}
        weights.calibration = weights.calibration.model_copy(update=share)
    elif names_log or source.lower() in (AUTO, BUILTIN) or (source.lower() == LOG and scope.study.log):
        weights.calibration = weights.calibration.model_copy(update={"source": BUILTIN})
    if not weights.calibration.samples:
        samples = _usual_samples(weights, scope.machine)
        weights.calibration = weights.calibration.model_copy(update={"samples": samples})
    weights.calibration_revision = calibration_revision(weights.calibration)
    weights.seed = scope.study.seed
    weights.add_bos = scope.study.add_bos
    weights.working_dtype = working_dtype(weights, scope.machine)


def working_dtype(weights: Weights, machine: Machine) -> str:
    """The type in which transformers runs the model: float32, for a small one on a processor that emulates its own."""
    is_emulated = not machine.gpus and not (weights.dtype == "bfloat16" and machine.has_native_bfloat16)
    is_small = weights.source.shape.parameters < _FLOAT32_CALIBRATION_PARAMETERS
    return "float32" if is_emulated and is_small else weights.dtype


def _usual_samples(weights: Weights, machine: Machine) -> int:
    """On a GPU, the widest layer gets ten tokens for each input, unless the text is the user's and may be too short."""
    assert weights.calibration
    if not (machine.gpus and can_be_written(weights.calibration)):
        return FEWEST_SAMPLES
    widest = max((linear.inputs for linear in weights.source.shape.linears), default=0)
    return max(FEWEST_SAMPLES, min(MOST_SAMPLES, _TOKENS_FOR_AN_INPUT * widest // weights.calibration.length))


def _apply_method(scheme: Scheme, method: Method, entry: SchemeEntry, machine: Machine) -> None:
    """Fills in a new scheme from its entry in the catalogue."""
    weights = scheme.weights
    library = LIBRARIES[method.library]
    weights.method = entry.scheme
    weights.library = library.name
    weights.bits = method.bits
    weights.packing = Packing(in_int32=method.packs_in_int32 or entry.head == "int4")
    if method.is_searched and entry.rotate is None:
        entry = entry.model_copy(update={"rotate": _gains_by_rotating(scheme)})
    weights.is_rotated = bool(entry.rotate)
    scheme.summary = method.summary
    if method.grouped:
        # If no size fits, the variant is skipped, with the layer that even the smallest does not divide.
        weights.group_size = entry.group_size or max(fitting_group_sizes(scheme), default=min(GROUP_SIZES))
        scheme.summary += f", groups of {weights.group_size}"
    target = target_of(weights, machine)
    weights.recipe = library.recipe_for(entry, method.recipe(target), target, weights.source.shape)
    for table, bits in entry.tables.items():
        scheme.summary += f", {table} in {bits}"
    if entry.rotate:
        scheme.summary += ", rotated"
    if entry.kv_scales:
        scheme.summary += ", with calibrated KV scales"
    loads = possible_loads(weights, method, machine)
    weights.load = entry.load or (loads or method.gpu_loads)[0]
    if machine.gpus and not entry.load and weights.load == "on-the-fly" and "checkpoint" in loads:
        on_the_fly = scheme.model_copy(update={"weights": library_of(weights).laid_out(weights)})
        saved = on_the_fly.with_weights(load="checkpoint")
        if not loads_on_gpus(on_the_fly, machine) and loads_on_gpus(saved, machine):
            weights.load = "checkpoint"


def possible_loads(weights: Weights, method: Method, machine: Machine) -> list[Making]:
    """The ways to load these weights here, the usual one first. Few libraries can ignore layers on the fly."""
    loads = method.gpu_loads if machine.gpus else method.cpu_loads
    must_be_saved = weights.ignore and not library_of(weights).ignores_on_the_fly
    return [load for load in loads if load == "checkpoint" or not must_be_saved]


def searched_tables(scheme: Scheme) -> list[Table]:
    """The tables whose formats a search chooses. Untying a head can pay only if both may then be quantized."""
    entry, shape = scheme.entry, scheme.source.shape
    assert entry
    if entry.bits or scheme.settings.has_adapters:
        return []
    names = {"embeddings": shape.tables[0], "head": shape.tables[-1]}
    tables = [table for table in shape.quantizable_tables if not has_part(f"{names[table]}.{table}", entry.ignore)]
    return tables if len(tables) == 2 or not shape.is_tied else []


def _gains_by_rotating(scheme: Scheme) -> bool:
    """Whether a search rotates the model. That unties its tables, which pays only if they are then quantized."""
    shape = scheme.source.shape
    may_untie = bool(searched_tables(scheme)) or not shape.is_tied
    return may_untie and can_rotate(shape) and not scheme.settings.has_adapters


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


def undivided_layer(scheme: Scheme, group_size: int, tensor_parallel: int) -> Linear | None:
    """The first quantized layer whose inputs on one device do not divide into whole groups."""
    linears = quantized_linears(scheme)
    return next((linear for linear in linears if scheme.shard_of(linear, tensor_parallel)[0] % group_size), None)


def fitting_group_sizes(scheme: Scheme) -> list[int]:
    """The group sizes that divide every quantized layer on its device, largest first."""
    return [size for size in GROUP_SIZES if not undivided_layer(scheme, size, scheme.settings.tensor_parallel)]
