"""The rules of compatibility say, before any server starts, why a variant cannot run and what might let it.

A rule is written here only for what vLLM and the libraries would not refuse by themselves while they are asked.
"""

import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from quantstudy.accuracy.task_configs import read_rows
from quantstudy.config.scope import Scope
from quantstudy.config.study import BASELINE
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import calibration_entries, count_shared, flatters, is_from_log, is_on_hub
from quantstudy.data.documents import plain_text
from quantstudy.data.log import log_of
from quantstudy.data.requests import prompt_of
from quantstudy.errors import BadInputError, at_place
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint, describe_quantization, group_size_of, read_by_transformers
from quantstudy.models.shape import Footprint
from quantstudy.paths import COMMAND
from quantstudy.planning import memory
from quantstudy.planning.library_checks import LibraryChecks, advice_on
from quantstudy.planning.schemes import fitting_group_sizes, possible_loads, undivided_layer
from quantstudy.processes.inspector import Answer
from quantstudy.schemes.catalogue import (
    FP8_CAPABILITY,
    GROUP_SIZES,
    library_of,
    method_like,
    method_of,
    quantized_linears,
)
from quantstudy.schemes.library import Change, Rule, layouts, setting
from quantstudy.schemes.scheme import Reach, Scheme
from quantstudy.schemes.server_spec import QUEUE_LIMITS
from quantstudy.units import GB, format_bytes, format_count, format_limit

_OLDEST_GPU = (7, 5)
_ONE_ENGINE = setting("engine_args", {"data_parallel_size": 1})
_CPU_KV_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
_CPU_INT4_TILE = 32
_MESSAGE_QUEUE_BYTES = 160 * 2**20
_GPU_COUNTS = (1, 2, 4, 8, 16, 32)


def check_variant(
    scheme: Scheme, mode: str, scope: Scope, libraries: LibraryChecks, must_fit: bool = True
) -> tuple[Scheme, Rule | None]:
    """Returns the scheme with all that the libraries found out about it, and the first rule that stops it, if any."""
    scheme = scheme.model_copy()
    tables = [_serving_rules(scheme, mode, scope, libraries)]
    if must_fit:
        memory_rules = _gpu_memory_rules if scope.machine.gpus else _main_memory_rules
        tables += [memory_rules(scheme, mode, scope), _search_rules(scheme, scope)]
    return scheme, next((rule for rule in itertools.chain(*tables) if rule.applies), None)


def _serving_rules(scheme: Scheme, mode: str, scope: Scope, libraries: LibraryChecks) -> Iterator[Rule]:
    """Yields the rules in order, and puts into the scheme what the libraries find out on the way.

    No rule is read after one that applies, so each may rely on those before it having passed.
    """
    machine = scope.machine
    library = library_of(scheme.weights)
    fault = scheme.source.incompleteness() or libraries.check_files(scheme.source).refusal
    yield Rule(fault, str(fault))
    yield from _checkpoint_rules(scheme, machine)
    yield from _overlap_rules(scheme, scope)

    refusals = []
    if library.has_question(scheme.weights):
        answer = libraries.reach_of(scheme)
        if answer.facts:
            scheme.weights = library.with_reach(scheme.weights, Reach.model_validate(answer.facts))
        else:
            with at_place(scope.study.place("schemes")):
                refusals.append(library.rule_for_refusal(scheme, answer))
    yield from _gpu_rules(scheme, machine) if machine.gpus else _cpu_rules(scheme, mode, machine)
    yield from _layout_rules(scheme, machine)
    yield from _front_end_rules(scheme, scope)
    stored = libraries.check_files(scheme.source).facts or []
    yield from library.rules(scheme, method_of(scheme.weights), mode, machine, stored)
    yield from _method_rules(scheme, machine)
    yield from _group_rules(scheme)
    yield from refusals

    answer = libraries.server_facts(scheme, mode, scope)
    if not answer.facts:
        yield _refused_by_vllm(scheme, answer)
    scheme.footprint = Footprint.model_validate(answer.facts["footprint"])
    if (by_bits := answer.facts["parameters_by_bits"]) is not None:
        scheme.weights = scheme.weights.model_copy(update={"reach": Reach(parameters_by_bits=by_bits)})
        if given := scheme.source.quantization:
            scheme.summary = scheme.labelled(describe_quantization(given, by_bits)).summary
    yield from _mode_rules(mode, answer.facts["mode"], scheme.footprint)


def require_sound(model: Checkpoint, libraries: LibraryChecks) -> None:
    """Refuses a model whose files are whole, and are not that model. The first that is checked is the study's."""
    libraries.model = libraries.model or model
    if not model.incompleteness() and (fault := libraries.check_files(model).refusal):
        raise BadInputError(f"{model.source} cannot be studied. {fault}")


def _checkpoint_rules(scheme: Scheme, machine: Machine) -> Iterator[Rule]:
    weights = scheme.weights
    source = scheme.source
    given = source.quantization or {}
    is_here = source.weight_files and not source.missing_files()
    yield Rule(
        weights.load == "checkpoint" and is_here and not read_by_transformers(source.folder, source.file_bytes),
        f"The quantizers do not look for weights in {min(source.weight_files, default='')}.",
        "Rename it to model.safetensors, or use a scheme that quantizes on the fly.",
    )
    yield Rule(
        given and weights.library,
        f"The model is already quantized ({weights.stored_format}).",
        "Name the unquantized model as `model`, and give this one as a `checkpoint`.",
    )
    may_name_format = source.must_name_format or (scheme.entry and scheme.entry.scheme == BASELINE)
    yield Rule(
        scheme.settings.quantization and (given or weights.library) and not may_name_format,
        "`engine_args` pass --quantization for a quantized model, causing a mismatch error or a slower kernel.",
        "Remove it: vLLM picks the kernel from the checkpoint.",
    )
    yield Rule(
        weights.stored_format == "foreign",
        "Its config names no `quant_method`, as those of Apple's MLX do, and vLLM cannot read such a format.",
        "Choose a checkpoint in compressed-tensors, AWQ, GPTQ or FP8.",
    )
    version = str(given.get("version", "gemm")).lower()
    zero_point = given.get("zero_point", True)
    yield Rule(
        weights.stored_format == "awq" and (version != "gemm" or not zero_point),
        f"This AutoAWQ checkpoint has version `{version}` and zero_point {zero_point}, which vLLM cannot load.",
        "Remake it as a regular AWQ checkpoint with zero points (version GEMM), or use the scheme `awq`; "
        "vLLM converts it to Marlin itself.",
    )
    missing = " ".join(package for module, package in library_of(weights).packages.items() if not find_spec(module))
    yield Rule(
        missing and not machine.assumed,  # another machine has its own
        f"It needs {missing}, which is not installed.",
        f"Run: {sys.executable} -m pip install {missing}",
    )


def _overlap_rules(scheme: Scheme, scope: Scope) -> Iterator[Rule]:
    """The calibration text must not hold the requests or the items that judge the scheme."""
    calibration = scheme.calibration
    if not calibration or calibration.source.lower() == BUILTIN or is_on_hub(calibration):
        return
    if scope.study.log and not is_from_log(calibration):
        asked = {turn for entry in calibration_entries(calibration) for turn in prompt_of(entry).user_turns}
        judging = log_of(scope).request_set.items
        shared = sum(asked.issuperset(item.prompt.user_turns) for item in judging)
        yield Rule(
            flatters(shared, len(judging)),
            f"The calibration text holds {shared:,} of the {len(judging):,} requests of the log that judge it.",
            "Leave out `calibration.source`, and a part of the log that never judges will calibrate.",
        )
    for task in (task for task in scope.tasks if task.file):
        rows = read_rows(task)
        shared = count_shared((plain_text(entry.document) for entry in calibration_entries(calibration)), rows)
        yield Rule(
            flatters(shared, len(rows)),
            f"{shared:,} of the {len(rows):,} items of `{task.name}` are in the calibration text, so "
            "that task would flatter a scheme that is calibrated on it.",
            "Split the text into one file that calibrates and one that judges.",
        )


def _cpu_rules(scheme: Scheme, mode: str, machine: Machine) -> Iterator[Rule]:
    weights = scheme.weights
    kv_cache_dtype = scheme.settings.kv_cache_dtype
    elsewhere = "Use a processor that has it, or a GPU."
    if method := method_like(weights):
        name = weights.method or method.summary
        gpu = f"Use a GPU of capability {_dotted(method.min_capability)} or more."
        yield Rule(not method.cpu_loads, f"vLLM has no CPU kernel for {name}.", gpu)
        yield Rule(method.needs_amx_on_cpu and not machine.has_amx, f"On a CPU, {name} needs AMX.", elsewhere)
    yield Rule(mode == "graphs", "CUDA graphs need an NVIDIA GPU.", "Use eager and compiled on a CPU.")
    caches = [setting("kv_cache_dtype", "fp8", "auto")]
    yield Rule(kv_cache_dtype not in _CPU_KV_DTYPES, f"A CPU has no KV cache in {kv_cache_dtype}.", tries=caches)
    lacks_avx512 = "avx512f" not in machine.cpu_flags
    yield Rule(kv_cache_dtype != "auto" and lacks_avx512, "An FP8 KV cache on a CPU needs AVX-512.", elsewhere)
    has_packed_experts = machine.lacks_amx and library_of(weights).quantizes_experts(scheme)
    is_by_plugin = weights.packing.in_int32 and (machine.has_only_avx2 or has_packed_experts)
    yield Rule(
        (is_by_plugin or weights.packing.needs_plugin) and weights.dtype != "bfloat16",
        f"It runs on PyTorch's int4 kernel here, which is a hundred times slower in {weights.dtype} than in bfloat16.",
        tries=[setting("dtype", "bfloat16")],
    )
    group_size = group_size_of(scheme.source.quantization or {}) or 0
    yield Rule(
        weights.packing.in_int32 and machine.has_only_avx2 and group_size % _CPU_INT4_TILE,
        f"Without AVX-512, int4 groups must be a multiple of {_CPU_INT4_TILE}, and these are of {group_size}.",
        elsewhere,
    )


def _gpu_rules(scheme: Scheme, machine: Machine) -> Iterator[Rule]:
    weights = scheme.weights
    capability = machine.capability

    def needs(least: tuple[int, int]) -> str:
        return f"needs a GPU of capability {_dotted(least)}; this one has {_dotted(capability)}."

    fewer = _ONE_ENGINE if scheme.settings.data_parallel > 1 else layouts(scheme, len(machine.gpus))
    yield Rule(
        scheme.devices > len(machine.gpus),
        f"It needs {scheme.devices} GPUs, and the study has {len(machine.gpus)}.",
        tries=[setting("gpus", scheme.devices), fewer],
    )
    yield Rule(capability < _OLDEST_GPU, f"vLLM {needs(_OLDEST_GPU)}", "Use a newer GPU, or QUANTSTUDY_DEVICE=cpu.")
    yield Rule(
        machine.triton_lacks,
        f"vLLM runs Triton in every mode, which builds a module as it starts and finds no {machine.triton_lacks}.",
        "Install gcc and Python's headers, and put the driver's library on LD_LIBRARY_PATH; or use `./run`.",
    )
    is_old = capability < (8, 0)
    yield Rule(is_old and weights.dtype == "bfloat16", f"bfloat16 {needs((8, 0))}", tries=[setting("dtype", "float16")])
    if method := method_like(weights):
        yield Rule(
            weights.method and method.needs_bfloat16_on_gpu and weights.dtype != "bfloat16",
            f"On a GPU its packing needs bfloat16, and the study runs in {weights.dtype}.",
            tries=[[{"dtype": "bfloat16"}, {"scheme": "w4a16"}]],
        )
        others = [setting("scheme", "fp8" if method.bits == 8 else "w4a16")]
        yield Rule(capability < method.min_capability, f"It {needs(method.min_capability)}", tries=others)
        yield Rule(
            weights.load == "on-the-fly" and capability < (method.weight_only_below or capability),
            f"On the fly it needs FP8 arithmetic, from capability 8.9; this one has {_dotted(capability)}.",
            tries=[setting("load", "checkpoint")],
        )
    needs_16_bits = library_of(weights).needs_16_bits_on_gpu or weights.stored_format == "compressed-tensors"
    yield Rule(
        needs_16_bits and weights.dtype == "float32",
        "Its GPU kernels take 16-bit activations.",
        "Use a GPU that has bfloat16.",
        [setting("dtype", "bfloat16", "float16")],
    )
    if scheme.settings.has_fp8_kv_cache:
        yield Rule(is_old, f"An FP8 KV cache {needs((8, 0))}", tries=[setting("kv_cache_dtype", "auto")])
        yield Rule(
            capability < FP8_CAPABILITY and not machine.can_build_kernels,
            "On this GPU an FP8 KV cache needs FlashInfer, and there is no nvcc of 12.9 or newer to build it.",
            f"Install the CUDA toolkit, or run `{COMMAND} exec vllm download-kernels`.",
        )


def _dotted(capability: tuple[int, int]) -> str:
    return ".".join(map(str, capability))


def _front_end_rules(scheme: Scheme, scope: Scope) -> Iterator[Rule]:
    settings = scheme.settings
    yield Rule(
        (os.environ | settings.env).get("VLLM_USE_RUST_FRONTEND", "0") != "0",
        "vLLM's Rust front end has no route by which a study can check what the server runs.",
        "Unset VLLM_USE_RUST_FRONTEND for the study.",
    )
    requests, tokens = (settings.flags.get(name) or math.inf for name in QUEUE_LIMITS)
    for load in (load for load in scope.workloads if not load.rate):
        yield Rule(
            load.concurrency > requests or load.concurrency * load.mean_input_tokens > tokens,
            f"The limit on its queue would refuse some of the {load.concurrency} requests of `{load.name}`.",
            "Lower that workload's `concurrency`, or raise the limit.",
        )


def _layout_rules(scheme: Scheme, machine: Machine) -> Iterator[Rule]:
    shape = scheme.source.shape
    degree = scheme.settings.tensor_parallel
    yield Rule(
        scheme.settings.data_parallel > 1,
        "With `data_parallel_size` a server has several engines, and only one of them can be proved and scored.",
        tries=[_ONE_ENGINE],
    )
    yield Rule(
        not scheme.splits_across(degree),
        f"The model's {shape.heads} heads, {shape.kv_heads} KV heads and widths do not split {degree} ways.",
        tries=[setting("tensor_parallel", *range(degree - 1, 0, -1)), layouts(scheme, scheme.devices)],
    )
    yield Rule(
        scheme.settings.pipeline_parallel > shape.layers,
        f"The model has only {shape.layers} layers to share out.",
        tries=[setting("pipeline_parallel", 1)],
    )
    if (shared := machine.shared_memory_bytes) is not None:
        yield Rule(
            scheme.devices > 1 and shared < _MESSAGE_QUEUE_BYTES,
            f"Its workers need {format_bytes(_MESSAGE_QUEUE_BYTES)} of /dev/shm, which has {format_bytes(shared)}.",
            "Start the container with `--ipc=host` or `--shm-size=8g`.",
        )


def _method_rules(scheme: Scheme, machine: Machine) -> Iterator[Rule]:
    weights = scheme.weights
    is_plain = any(linear.is_plain for linear in scheme.source.shape.linears)
    why = "by its targets and `ignore`" if is_plain else "as they are not of torch's class Linear"
    yield Rule(
        weights.library and not (quantized_linears(scheme) or scheme.is_simulated),
        f"It would quantize none of this model's layers, {why}.",
        "Compare its targets with the layers that quantize.ipynb lists.",
        [setting("ignore", []) if is_plain else setting("scheme", "int8wo")],
    )
    if method := method_of(weights):
        loads = possible_loads(weights, method, machine)
        what = f"{weights.method} with `ignore`" if weights.ignore else weights.method
        reason = f"On a {'GPU' if machine.gpus else 'CPU'}, {what} has no `load: {weights.load}`."
        yield Rule(weights.load not in loads, reason, tries=[setting("load", *loads)])


def _group_rules(scheme: Scheme) -> Iterator[Rule]:
    method = method_of(scheme.weights)
    size = (method and method.fixed_group_size) or scheme.weights.stored_group_size
    # A given checkpoint may have left the awkward layers alone, so it is judged only by how it is split.
    if not size or (scheme.source.quantization and undivided_layer(scheme, size, 1)):
        return
    other_sizes = []
    if method and method.grouped:
        other_sizes = setting("group_size", *fitting_group_sizes(scheme))
        yield Rule(size not in GROUP_SIZES, f"Its kernels take no groups of {size}.", tries=[other_sizes])
    degree = scheme.settings.tensor_parallel
    if layer := undivided_layer(scheme, size, degree):
        yield Rule(
            layer.inputs % size,
            f"A group size of {size} does not divide {layer.inputs}, the width of {layer.short_name}.",
            tries=[[*other_sizes, {"scheme": "w8a8"}]],
        )
        shard = f"{layer.inputs} / {degree} = {layer.inputs // degree}"
        tries = [other_sizes, _whole_experts(scheme), layouts(scheme, scheme.devices)]
        yield Rule(True, f"A shard of {layer.short_name}, {shard}, is no multiple of {size}.", tries=tries)


def _whole_experts(scheme: Scheme) -> list[Change]:
    """Expert parallelism, if the model has experts that tensor parallelism now splits."""
    can_help = scheme.source.shape.has_experts and scheme.settings.tensor_parallel > 1
    return setting("engine_args", {"enable_expert_parallel": True}) if can_help else []


def _refused_by_vllm(scheme: Scheme, answer: Answer) -> Rule:
    """The rule gives vLLM's own words, and the settings to try that they point to."""
    tries = []
    if re.search(r"kv.cache", answer.reason, re.IGNORECASE):
        tries = [setting("kv_cache_dtype", "fp8_e4m3", "auto")]
    elif "find a kernel" in answer.reason:
        tries = [setting("scheme", "w8a8")]
    elif re.search(r"dtype|float\d\d", answer.reason):
        tries = [setting("dtype", "bfloat16", "float16", "float32")]
    elif scheme.devices > 1 and re.search(r"divisible|parallel|partition|aligned", answer.reason):
        tries = [_whole_experts(scheme), layouts(scheme, scheme.devices)]
    advice = advice_on(answer.reason, "Choose another checkpoint or scheme, or other `engine_args`.")
    what = "refuses it" if answer.refusal else "cannot say what it would take to serve it"
    return Rule(True, f"vLLM {what}: {answer.reason}", advice, tries)


def _mode_rules(mode: str, served_as: str, footprint: Footprint) -> Iterator[Rule]:
    what = "turns torch.compile off" if mode == "compiled" else f"serves it as `{served_as}`"
    tries = [setting("modes", [served_as])]
    yield Rule(served_as != mode, f"vLLM {what} for this architecture or these settings.", tries=tries)
    yield Rule(
        mode == "graphs" and not footprint.allows_whole_graphs,
        "This model's attention cannot be in a CUDA graph, and vLLM captures the rest only if it compiles.",
        tries=[setting("modes", ["eager", "compiled"])],
    )


def _gpu_memory_rules(scheme: Scheme, mode: str, scope: Scope) -> Iterator[Rule]:
    machine = scope.machine
    gpu_bytes = memory.gpu_bytes(scheme, machine)
    has = f"{format_bytes(gpu_bytes * scheme.devices)} on {format_count(scheme.devices, 'GPU')}"
    footprint = memory.footprint(scheme)
    cache = memory.gpu_cache_bytes(scheme, mode, machine)
    length = memory.server_length(scheme, scope)
    needed = footprint.request_bytes(length) + footprint.block_bytes  # vLLM keeps one block empty
    weights = f"{format_bytes(memory.weight_bytes(scheme))} of weights"
    yield Rule(
        scheme.settings.kv_cache_bytes and not needed <= cache <= gpu_bytes - memory.gpu_bytes_taken(scheme, mode),
        f"`kv_cache_memory_bytes` is {format_bytes(max(0, cache))}. One request needs {format_bytes(needed)}, and "
        f"about {weights} must fit beside it in {has}.",
        "Change it, or remove it.",
    )
    yield Rule(
        cache < needed,
        f"About {weights} leave no room for a KV cache of {length:,} tokens "
        f"({format_bytes(needed * scheme.devices)}) in {has}.",
        "Use larger GPUs, fewer bits or a smaller model.",
        [_larger_layouts(scheme, machine)],
    )
    yield Rule(
        not memory.loads_on_gpus(scheme, machine),
        f"On the fly, {scheme.weights.library} first loads the model unquantized, and then takes "
        f"{format_bytes(memory.load_peak_bytes(scheme))} at its peak, against {has}.",
        tries=[setting("load", "checkpoint")],
    )
    blocks = footprint.blocks_in(cache)
    sequences = scheme.settings.max_num_seqs or memory.max_num_seqs(scheme, scope) or footprint.most_requests
    yield Rule(
        mode != "eager" and footprint.has_recurrent_state and blocks < sequences,
        f"CUDA graphs need a block of recurrent state for each of {sequences} sequences, and there "
        f"is room for about {blocks}.",
        tries=[setting("engine_args", {"max_num_seqs": blocks * 9 // 10}), setting("modes", ["eager"])],
    )


def _larger_layouts(scheme: Scheme, machine: Machine) -> list[Change]:
    """The layouts on more GPUs that hold the weights, smallest first. They may need more than the machine has."""
    room = memory.gpu_bytes(scheme, machine) * memory.footprint(scheme).memory_share
    counts = sorted({*_GPU_COUNTS, len(machine.gpus)})
    return [
        layout | ({"gpus": count} if count > len(machine.gpus) else {})
        for count in counts
        if count > scheme.devices and count * room > memory.weight_bytes(scheme)
        for layout in layouts(scheme, count)
    ]


def _main_memory_of(scope: Scope) -> float:
    return min(scope.machine.memory_bytes, (scope.study.memory_gb or math.inf) * GB)


def _main_memory_rules(scheme: Scheme, mode: str, scope: Scope) -> Iterator[Rule]:
    has = _main_memory_of(scope)
    server = memory.cpu_server_bytes(scheme, mode, scope)
    needs = memory.STUDY_BYTES + max(server, memory.quantizer_bytes(scheme))
    weights = memory.weight_bytes(scheme)
    yield Rule(
        needs > has,
        f"With about {format_bytes(weights)} of weights it needs {format_bytes(needs)} of memory, "
        f"against {format_bytes(has)}.",
        "Use a smaller model, a ready-made quantized `checkpoint`, or more memory.",
    )
    baseline_server = server - weights // 2
    yield Rule(
        scheme.is_fair_baseline and needs + baseline_server > has,
        "It does not fit in memory beside the baseline, and no server could then take turns with another.",
        "To measure it all the same, add `float32` to `schemes`.",
    )


def _search_rules(scheme: Scheme, scope: Scope) -> Iterator[Rule]:
    search = scheme.weights.search
    if not search:
        return
    yield Rule(
        scope.study.ray_address,
        "The search runs on the study's own machine, and not on a cluster.",
        "Run it on one node without `ray_address`, and give its export as a `checkpoint`.",
    )
    yield Rule(not search.units, "The model has no numbered blocks to choose formats for.", "Use `gptq`.")
    least = search.point(search.smallest).bits
    yield Rule(
        search.size and search.size < search.bytes_at(least),
        "Its smallest formats take more than its `size`.",
        f"Set `size` to {format_limit(search.bytes_at(least))} or more.",
    )
    yield Rule(
        search.size and search.size >= scheme.weights.unquantized_bytes,
        f"The model is within {format_bytes(search.size or 0)} as it is.",
        "Lower the size.",
    )
    yield Rule(
        search.bits and search.bits < least,
        f"The smallest format here, {search.formats[0].name}, takes {least:.2f} bits a weight with its scales.",
        f"Set `bits` to {math.ceil(100 * least) / 100:g} or more.",
    )
    if search.choice:
        return
    gpus = scope.machine.gpus
    main, on_gpu = memory.search_bytes(scheme, scope.machine)
    has = _main_memory_of(scope)
    yield Rule(
        main > has and not scope.machine.assumed,  # another machine has its own
        f"Its search needs {format_bytes(main)} of main memory, against {format_bytes(has)}.",
        "Search on a larger machine, and give its export as a `checkpoint`.",
    )
    yield Rule(
        gpus and on_gpu > gpus[0].memory_bytes,
        f"Its search needs {format_bytes(on_gpu)} on one GPU.",
        "Use a larger GPU, or `gptq`.",
    )
