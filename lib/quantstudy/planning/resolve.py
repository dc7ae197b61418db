"""From the entries of `schemes` to schemes with every choice made."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from quantstudy.config.study import BASELINE, CONTROL, MODES, SchemeEntry, Study, repeated
from quantstudy.data.calibration import calibration_revision
from quantstudy.errors import BadInputError, suggest
from quantstudy.files import read_text
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint, find_checkpoint
from quantstudy.models.quant_config import describe_quantization
from quantstudy.planning.memory import fits_on_gpus
from quantstudy.planning.sharding import fitting_group_sizes
from quantstudy.schemes import torchao
from quantstudy.schemes.catalogue import ALIASES, CATALOGUE, GROUP_SIZES, KV_FP8, MAIN_SCHEMES, Method, split_name
from quantstudy.schemes.layers import FUSED
from quantstudy.schemes.scheme import Scheme, ServerSettings
from quantstudy.schemes.weights import Packing, Target, Weights

_FLOAT32_CALIBRATION_PARAMETERS = 2e9  # beyond this, twice the memory costs more than emulated bfloat16 does

_SET_ELSEWHERE = {
    "tensor_parallel_size": "set `tensor_parallel`",
    "pipeline_parallel_size": "set `pipeline_parallel`",
    "trust_remote_code": "set the study's `trust_remote_code`",
    "revision": "set the study's `revision`",
    "enforce_eager": "choose `modes`",
    "enable_prefix_caching": "it stays off so that every variant does the same work",
    "disable_log_stats": "the counters are needed to check the timings",
} | dict.fromkeys(
    ["model", "host", "port", "uds", "served_model_name", "middleware", "worker_extension_cls"], "the study sets it"
)


def resolve_schemes(study: Study, machine: Machine) -> list[Scheme]:
    """The baseline comes first."""
    _check_engine_args(study.engine_args, study.place("engine_args"))
    entries = [_complete(entry, study.place("schemes", index)) for index, entry in enumerate(study.schemes or [])]
    if twice := repeated([entry.name for entry in entries] + [CONTROL] * study.control):
        raise BadInputError(f"{study.place('schemes')}two schemes are called `{twice[0]}`. Give one another `name`.")
    sources = [
        (study.model, study.revision),
        *((each.checkpoint, each.revision) for each in entries if each.checkpoint),
    ]
    with ThreadPoolExecutor() as threads:
        checkpoints = dict(zip(sources, threads.map(lambda source: find_checkpoint(*source), sources), strict=True))
    model = checkpoints[sources[0]]
    if study.schemes is None and not model.quantization:
        entries = [SchemeEntry(name=name, scheme=name) for name in MAIN_SCHEMES]
    baseline = next((entry for entry in entries if entry.name == BASELINE), SchemeEntry(name=BASELINE, scheme=BASELINE))
    dtype = _common_dtype(study, model, machine)
    return [
        _resolve(
            entry, checkpoints[entry.checkpoint, entry.revision] if entry.checkpoint else model, dtype, study, machine
        )
        for entry in [baseline, *(entry for entry in entries if entry is not baseline)]
    ]


def _complete(entry: SchemeEntry, place: str) -> SchemeEntry:
    """Fills in the name and the scheme, and refuses options that would do nothing."""
    _check_engine_args(entry.engine_args, place)
    scheme, size, kv_cache_dtype = entry.scheme, None, entry.kv_cache_dtype
    if not (scheme or entry.checkpoint or entry.torchao_config or entry.recipe):
        named = str(entry.name).lower().replace("_", "-")
        scheme = BASELINE if kv_cache_dtype and split_name(named)[0] not in CATALOGUE else named
    name = entry.name or _default_name(entry, scheme)
    if scheme == KV_FP8:
        scheme, kv_cache_dtype = BASELINE, kv_cache_dtype or "fp8"
    if scheme:
        scheme, size = split_name(scheme)
        if scheme not in (known := [BASELINE, *CATALOGUE, KV_FP8, *ALIASES]):
            advice = "For a checkpoint, write {checkpoint: ...}." if "/" in scheme else suggest(scheme, known)
            raise BadInputError(f"{place}unknown scheme `{scheme}`. {advice}")
    if size is not None and entry.group_size not in (None, size):
        raise BadInputError(f"{place}`{name}` has two group sizes, {size} and {entry.group_size}. Keep one.")
    if name == BASELINE and (scheme != BASELINE or kv_cache_dtype):
        raise BadInputError(f"{place}the name `baseline` is kept for the model as it is. Choose another.")
    size = entry.group_size if size is None else size
    entry = entry.model_copy(
        update={"name": name, "scheme": scheme, "group_size": size, "kv_cache_dtype": kv_cache_dtype}
    )
    _check_options(entry, place)
    return entry


def _default_name(entry: SchemeEntry, scheme: str | None) -> str:
    if entry.checkpoint:
        name = Path(entry.checkpoint).resolve().name
    else:
        name = scheme or (Path(entry.recipe).stem if entry.recipe else "torchao")
    return f"{name}-kv-{entry.kv_cache_dtype}".removeprefix("baseline-") if entry.kv_cache_dtype else name


def _check_options(entry: SchemeEntry, place: str) -> None:
    method = CATALOGUE.get(entry.scheme or "")
    applies = {
        "group_size": method and method.grouped,
        "calibration": (method and method.calibrated) or entry.recipe,
        "ignore": method or entry.torchao_config,
        "load": method or entry.torchao_config,
        "revision": entry.checkpoint,
    }
    for option, does_apply in applies.items():
        if getattr(entry, option) not in (None, []) and not does_apply:
            raise BadInputError(f"{place}`{option}` has no effect on `{entry.name}`. Remove it.")
    for name in entry.ignore:
        if name.startswith("re:") or "*" in name:
            raise BadInputError(
                f"{place}`ignore` takes parts of layer names, such as down_proj or layers.0, not `{name}`."
            )
        head, dot, last = name.rpartition(".")
        for pieces in FUSED.values():
            together = [f"{head}{dot}{piece}" for piece in pieces]
            if last in pieces and not set(together) <= set(entry.ignore):
                raise BadInputError(f"{place}vLLM fuses {', '.join(together)} into one layer. Ignore all or none.")


def _check_engine_args(engine_args: dict[str, Any], place: str) -> None:
    for name in engine_args.keys() & _SET_ELSEWHERE.keys():
        raise BadInputError(f"{place}`{name}` cannot be among the `engine_args`: {_SET_ELSEWHERE[name]}.")
    for name in ("compilation_config", "hf_overrides"):
        if not isinstance(engine_args.get(name, {}), dict):
            raise BadInputError(f"{place}`{name}` in `engine_args` must be a mapping.")
    if engine_args.get("compilation_config", {}).keys() & {"mode", "cudagraph_mode"}:
        raise BadInputError(f"{place}`compilation_config` cannot set `mode` or `cudagraph_mode`: choose `modes`.")
    for name in ("gpu_memory_utilization", "max_model_len", "max_num_seqs"):
        if not isinstance(engine_args.get(name, 0), int | float):
            raise BadInputError(f"{place}`{name}` in `engine_args` must be a plain number.")


def _common_dtype(study: Study, model: Checkpoint, machine: Machine) -> str:
    if study.dtype != "auto":
        return study.dtype
    lacks_bfloat16 = machine.gpus and machine.capability < (8, 0)
    return "float16" if lacks_bfloat16 or model.dtype == "float16" else "bfloat16"


def _resolve(entry: SchemeEntry, source: Checkpoint, dtype: str, study: Study, machine: Machine) -> Scheme:
    engine_args = study.engine_args | entry.engine_args
    asked = str(engine_args.pop("dtype", "auto"))
    dtype = {"auto": dtype, "half": "float16", "float": "float32"}.get(asked, asked)
    kv_cache_dtype = engine_args.pop("kv_cache_dtype", "auto")
    weights = Weights(
        source=source,
        packing=Packing.of_checkpoint(source.quantization or {}),
        ignore=[name for name in entry.ignore if name != "lm_head"],  # no scheme touches it
        dtype=dtype,
        working_dtype=dtype,
        trust_remote_code=study.trust_remote_code,
    )
    server = ServerSettings(
        kv_cache_dtype=str(entry.kv_cache_dtype or kv_cache_dtype).lower(),
        tensor_parallel=entry.tensor_parallel or study.tensor_parallel,
        pipeline_parallel=entry.pipeline_parallel or study.pipeline_parallel,
        engine_args=engine_args,
        env=study.env | entry.env,
    )
    scheme = Scheme(
        name=str(entry.name),
        summary=describe_quantization(source.quantization) if source.quantization else f"unquantized, {dtype}",
        weights=weights,
        server=server,
        modes=[mode for mode in MODES if mode in (entry.modes or study.modes or _default_modes(machine))],
    )
    method = CATALOGUE.get(entry.scheme or "")
    if method:
        _apply_method(scheme, method, entry, study, machine)
    elif entry.torchao_config:
        weights.library = "torchao"
        weights.recipe = _read_torchao_config(entry.torchao_config)
        weights.packing = torchao.packing_of(weights.recipe)
        weights.load = entry.load or "on-the-fly"
        scheme.summary = f"torchao {weights.recipe['_type']}"
    elif entry.recipe:
        weights.library = "llmcompressor"
        weights.recipe = _read_recipe(Path(entry.recipe).expanduser())
        weights.load = "checkpoint"
        scheme.summary = f"llm-compressor recipe {Path(entry.recipe).name}"
    if entry.recipe or (method and method.calibrated):
        _calibrate(weights, entry, study, machine)
    if engine_args.get("quantization") and not source.quantization and not scheme.recipe:
        scheme.summary = f"vLLM's own {engine_args['quantization']}, on the fly"
    if scheme.server.kv_cache_dtype != "auto":
        scheme.summary += f"; KV cache in {scheme.server.kv_cache_dtype}"
    return scheme


def _default_modes(machine: Machine) -> list[str]:
    return ["eager", "graphs", "compiled"] if machine.gpus else ["eager", "compiled"]


def _calibrate(weights: Weights, entry: SchemeEntry, study: Study, machine: Machine) -> None:
    own = entry.calibration.model_dump(exclude_unset=True) if entry.calibration else {}
    weights.calibration = study.calibration.model_copy(update=own)
    weights.calibration_revision = calibration_revision(weights.calibration)
    weights.seed = study.seed
    emulates_bfloat16 = not machine.gpus and not machine.has_native_bfloat16
    if emulates_bfloat16 and weights.source.shape.parameters < _FLOAT32_CALIBRATION_PARAMETERS:
        weights.working_dtype = "float32"


def _apply_method(scheme: Scheme, method: Method, entry: SchemeEntry, study: Study, machine: Machine) -> None:
    weights = scheme.weights
    weights.method = entry.scheme
    weights.library = method.library
    weights.bits = method.bits
    scheme.summary = method.summary
    if method.grouped:
        fitting = fitting_group_sizes(scheme, scheme.server.tensor_parallel)
        weights.group_size = next(iter(fitting), GROUP_SIZES[-1]) if entry.group_size is None else entry.group_size
        scheme.summary += f", groups of {weights.group_size}"
        if entry.group_size is None and fitting and fitting[0] != GROUP_SIZES[0]:
            scheme.notes.append(f"group size {fitting[0]}, the largest that divides every layer")
    weights.recipe = method.recipe(Target(bool(machine.gpus), weights.dtype, weights.group_size, weights.ignore))
    if method.library == "torchao":
        weights.packing = torchao.packing_of(weights.recipe)
    else:
        weights.packing = Packing(in_int32=method.packs_in_int32)
    loads = method.gpu_loads if machine.gpus else method.cpu_loads
    weights.load = entry.load or next(iter(loads), "on-the-fly")
    if not entry.load and weights.load == "on-the-fly" and "checkpoint" in loads:
        if method.library == "bitsandbytes" and weights.ignore:
            weights.load = "checkpoint"
        elif machine.gpus and not fits_on_gpus(scheme, study, machine) and fits_on_gpus(scheme.saved(), study, machine):
            weights.load = "checkpoint"
            scheme.notes.append("saved as a checkpoint first, since the unquantized model does not fit")


def _read_torchao_config(given: dict[str, Any] | str) -> dict[str, Any]:
    try:
        config = given if isinstance(given, dict) else json.loads(read_text(Path(given).expanduser()))
    except json.JSONDecodeError as error:
        raise BadInputError(f"{given}, line {error.lineno}: this is not valid JSON. Mend it.") from None
    if not isinstance(config, dict) or not {"_type", "_data"} <= config.keys():
        raise BadInputError("A `torchao_config` needs `_type` and `_data`. Write it with torchao's `config_to_dict`.")
    return config


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        recipe = YAML(typ="safe", pure=True).load(read_text(path))
    except YAMLError as error:
        raise BadInputError(f"The recipe {path} is not valid YAML. Mend it: {error}") from None
    if not isinstance(recipe, dict) or not any(str(key).endswith("_stage") for key in recipe):
        raise BadInputError(f"The recipe {path} has no `..._stage` key. Write it as an llm-compressor YAML recipe.")
    return recipe
