"""Checks that the machine has kernels and memory for a scheme."""

import math
from collections.abc import Iterator
from importlib.util import find_spec

from quantstudy.config.scope import Scope
from quantstudy.hardware import Machine
from quantstudy.models.quant_config import group_size_of
from quantstudy.paths import COMMAND
from quantstudy.planning.checks.sharding import layouts
from quantstudy.planning.estimates import memory
from quantstudy.planning.estimates.layers import quantized_linears, quantizes_experts, shard_of
from quantstudy.planning.estimates.lengths import server_length
from quantstudy.planning.incompatibility import Change, Incompatibility, setting
from quantstudy.schemes.catalogue import FP8_CAPABILITY, method_like
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import GB, format_bytes, format_count

_OLDEST_GPU = (7, 5)
_FORMATS_WITHOUT_FLOAT32 = ("llmcompressor", "compressed-tensors", "awq", "gptq", "fp8")  # on a GPU
_CPU_KV_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
_CPU_INT4_TILE = 32
_MESSAGE_QUEUE_BYTES = 160 * 2**20
_GPU_COUNTS = (1, 2, 4, 8, 16, 32)


def _dotted(capability: tuple[int, int]) -> str:
    major, minor = capability
    return f"{major}.{minor}"


def check_cpu_kernels(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    weights = scheme.weights
    kv_cache_dtype = scheme.settings.kv_cache_dtype
    flags = machine.cpu_flags
    method = method_like(weights)
    if method and not method.cpu_loads:
        yield Incompatibility(
            f"vLLM has no CPU kernel for {weights.method or method.summary}.",
            f"Use a GPU of capability {_dotted(method.min_capability)} or more.",
        )
    if method and method.needs_amx_on_cpu and not machine.has_amx:
        yield Incompatibility(
            f"On a CPU, vLLM's kernel for {weights.method} needs AMX.", "Use a processor that has it, or a GPU."
        )
    if kv_cache_dtype not in _CPU_KV_DTYPES:
        yield Incompatibility(
            f"A CPU has no KV cache in {kv_cache_dtype}.", tries=[setting("kv_cache_dtype", "fp8", "auto")]
        )
    if kv_cache_dtype != "auto" and "avx512f" not in flags:
        yield Incompatibility("An FP8 KV cache on a CPU needs AVX-512.", "Use a processor that has it, or a GPU.")
    is_beyond_plugin = method and method.library == "llmcompressor" and (method.has_zero_points or method.bits != 4)
    if is_beyond_plugin and machine.lacks_amx and not find_spec("zentorch") and quantizes_experts(scheme):
        yield Incompatibility(
            "On x86-64, vLLM's kernels for such experts need AMX, which this processor lacks.",
            "Use a GPU or a processor with AMX.",
            [setting("scheme", "w4a16"), setting("ignore", [*weights.ignore, "experts"])],
        )
    folds_its_weights = any(linear.short_name == "kv_b_proj" for linear in quantized_linears(scheme))
    if method and method.overflows_without_vnni and folds_its_weights:
        yield Incompatibility(
            "Latent attention reads the weights of kv_b_proj, which vLLM's int8 kernel for CPUs has given to oneDNN.",
            tries=[setting("ignore", [*weights.ignore, "kv_b_proj"])],
        )
    if weights.packing.in_int32:
        yield from _check_cpu_int4_kernel(scheme, machine)


def _check_cpu_int4_kernel(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    bits = scheme.weights.stored_bits
    if bits != 4 and not scheme.weights.search:
        yield Incompatibility(
            f"vLLM's CPU kernel for packed weights takes 4 bits, not {bits:g}.",
            "Use a GPU.",
            [setting("scheme", "w8a8")],
        )
    group_size = group_size_of(scheme.source.quantization or {})
    if machine.has_only_avx2 and group_size and group_size % _CPU_INT4_TILE:
        yield Incompatibility(
            f"Without AVX-512, int4 groups must be a multiple of {_CPU_INT4_TILE}, and these are of {group_size}.",
            "Use a processor that has it, a GPU, or another checkpoint.",
        )
    for linear in quantized_linears(scheme):
        if any(width % _CPU_INT4_TILE for width in shard_of(linear, scheme, scheme.settings.tensor_parallel)):
            yield Incompatibility(
                f"vLLM's int4 kernel for CPUs needs widths that are multiples of {_CPU_INT4_TILE}, and "
                f"{linear.short_name} is {linear.inputs} × {linear.outputs}.",
                tries=[setting("ignore", [*scheme.weights.ignore, linear.short_name]), setting("scheme", "w8a8")],
            )


def check_gpu_kernels(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    weights = scheme.weights
    method = method_like(weights)
    capability = machine.capability
    has = f"this one has {_dotted(capability)}"
    if scheme.devices > len(machine.gpus):
        yield Incompatibility(
            f"It needs {scheme.devices} GPUs, and the study has {len(machine.gpus)}.",
            tries=[setting("gpus", scheme.devices), _on_fewer_gpus(scheme, len(machine.gpus))],
        )
    if capability < _OLDEST_GPU:
        yield Incompatibility(
            f"vLLM needs a GPU of capability 7.5; {has}.", "Use a newer GPU, or QUANTSTUDY_DEVICE=cpu."
        )
    if machine.triton_lacks:
        yield Incompatibility(
            f"vLLM runs Triton in every mode, which builds a module as it starts and finds no {machine.triton_lacks}.",
            "Install gcc and Python's headers, and put the driver's library on LD_LIBRARY_PATH; or use `./run`.",
        )
    if weights.dtype == "bfloat16" and capability < (8, 0):
        yield Incompatibility(f"bfloat16 needs a GPU of capability 8.0; {has}.", tries=[setting("dtype", "float16")])
    if method and weights.method and method.needs_bfloat16_on_gpu and weights.dtype != "bfloat16":
        yield Incompatibility(
            f"On a GPU its packing needs bfloat16, and the study runs in {weights.dtype}.",
            tries=[[{"dtype": "bfloat16"}, {"scheme": "w4a16"}]],
        )
    if method and capability < method.min_capability:
        yield Incompatibility(
            f"It needs a GPU of capability {_dotted(method.min_capability)}; {has}.",
            tries=[setting("scheme", "fp8" if method.bits == 8 else "w4a16")],
        )
    if weights.dtype == "float32" and weights.stored_format in _FORMATS_WITHOUT_FLOAT32:
        yield Incompatibility(
            "Its GPU kernels take 16-bit activations.",
            "Use a GPU that has bfloat16.",
            [setting("dtype", "bfloat16", "float16")],
        )
    is_weight_only = method and method.weight_only_below and capability < method.weight_only_below
    if is_weight_only and weights.load == "on-the-fly":
        yield Incompatibility(
            f"On the fly it needs FP8 arithmetic, from capability 8.9; {has}.", tries=[setting("load", "checkpoint")]
        )
    if scheme.settings.has_fp8_kv_cache and capability < (8, 0):
        yield Incompatibility(
            f"An FP8 KV cache needs a GPU of capability 8.0; {has}.", tries=[setting("kv_cache_dtype", "auto")]
        )
    if scheme.settings.has_fp8_kv_cache and capability < FP8_CAPABILITY and not machine.can_build_kernels:
        yield Incompatibility(
            "On this GPU an FP8 KV cache needs FlashInfer, and there is no nvcc of 12.9 or newer to build it.",
            f"Install the CUDA toolkit, or run `{COMMAND} exec vllm download-kernels`.",
        )


def _on_fewer_gpus(scheme: Scheme, count: int) -> list[Change]:
    if scheme.settings.data_parallel > 1:
        return setting("engine_args", {"data_parallel_size": 1})
    return layouts(scheme, count)


def check_gpu_memory(scheme: Scheme, mode: str, scope: Scope, machine: Machine) -> Iterator[Incompatibility]:
    has = f"{format_bytes(memory.gpu_bytes(scheme, machine) * scheme.devices)} on {format_count(scheme.devices, 'GPU')}"
    footprint = memory.footprint(scheme)
    cache = memory.gpu_cache_bytes(scheme, mode, machine)
    length = server_length(scheme, scope)
    needed = footprint.request_bytes(length) + footprint.block_bytes  # vLLM keeps one block empty
    weights = f"About {format_bytes(memory.weight_bytes(scheme))} of weights"
    if extra := memory.extra_bytes(scheme) * scheme.devices:
        weights += f" and {format_bytes(extra)} for a draft model or LoRA slots"
    if offloaded := scheme.settings.offloaded_bytes * scheme.devices:
        weights += f", of which {format_bytes(offloaded)} are offloaded,"
    taken = memory.gpu_bytes_taken(scheme, mode)
    if scheme.settings.kv_cache_bytes and not needed <= cache <= memory.gpu_bytes(scheme, machine) - taken:
        yield Incompatibility(
            f"`kv_cache_memory_bytes` is {format_bytes(cache)}. One request needs {format_bytes(needed)}, and "
            f"{weights[0].lower()}{weights[1:]} must fit beside it in {has}.",
            "Change it, or remove it.",
        )
    if cache < needed:
        yield Incompatibility(
            f"{weights} leave no room for a KV cache of {length:,} tokens "
            f"({format_bytes(needed * scheme.devices)}) in {has}.",
            "Use larger GPUs, fewer bits or a smaller model.",
            [_larger_layouts(scheme, machine)],
        )
    if not memory.loads_on_gpus(scheme, machine):
        yield Incompatibility(
            f"On the fly, torchao first loads the model unquantized, and then takes "
            f"{format_bytes(memory.load_peak_bytes(scheme))} at its peak, against {has}.",
            tries=[setting("load", "checkpoint")],
        )
    blocks = footprint.blocks_in(cache)
    planned = memory.max_num_seqs(scheme, scope, machine) or footprint.most_requests
    sequences = scheme.settings.max_num_seqs or planned
    if mode != "eager" and footprint.has_recurrent_state and blocks < sequences:
        yield Incompatibility(
            f"CUDA graphs need a block of recurrent state for each of {sequences} sequences, and there "
            f"is room for about {blocks}.",
            tries=[setting("engine_args", {"max_num_seqs": blocks * 9 // 10}), setting("modes", ["eager"])],
        )


def _larger_layouts(scheme: Scheme, machine: Machine) -> list[Change]:
    """Those on more GPUs that at least hold the weights, smallest first. They may need more than the machine has."""
    room = memory.gpu_bytes(scheme, machine) * memory.footprint(scheme).memory_share
    counts = sorted({*_GPU_COUNTS, len(machine.gpus)})
    return [
        layout | ({"gpus": count} if count > len(machine.gpus) else {})
        for count in counts
        if count > scheme.devices and count * room > memory.weight_bytes(scheme)
        for layout in layouts(scheme, count)
    ]


def check_search_memory(scheme: Scheme, scope: Scope, machine: Machine) -> Iterator[Incompatibility]:
    if not scheme.weights.awaits_search:
        return
    needs = memory.sensitivity_bytes(scheme)
    main = needs.model if machine.gpus else needs.model + needs.working
    has = min(machine.memory_bytes, (scope.study.memory_gb or math.inf) * GB)
    if main > has and not machine.assumed:  # another machine has its own
        yield Incompatibility(
            f"Scoring its layers needs {format_bytes(main)} of main memory, against {format_bytes(has)}.",
            "Search on a larger machine, and give its export as a `checkpoint`.",
        )
    if machine.gpus and needs.working > machine.gpus[0].memory_bytes:
        yield Incompatibility(
            f"Scoring its layers needs {format_bytes(needs.working)} on one GPU.", "Use a larger GPU, or `gptq`."
        )


def check_shared_memory(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    has = machine.shared_memory_bytes
    if scheme.devices > 1 and has is not None and has < _MESSAGE_QUEUE_BYTES:
        yield Incompatibility(
            f"Its workers need {format_bytes(_MESSAGE_QUEUE_BYTES)} of /dev/shm, which has {format_bytes(has)}.",
            "Start the container with `--ipc=host` or `--shm-size=8g`.",
        )


def check_main_memory(scheme: Scheme, mode: str, scope: Scope, machine: Machine) -> Iterator[Incompatibility]:
    has = min(machine.memory_bytes, (scope.study.memory_gb or math.inf) * GB)
    needs = memory.STUDY_BYTES + max(memory.cpu_server_bytes(scheme, mode, scope), memory.quantizer_bytes(scheme))
    if needs > has:
        yield Incompatibility(
            f"With about {format_bytes(memory.weight_bytes(scheme))} of weights it needs {format_bytes(needs)} of "
            f"memory, against {format_bytes(has)}.",
            "Use a smaller model, a ready-made quantized `checkpoint`, or more memory.",
        )
    if scheme.is_fair_baseline:
        baseline_server = memory.cpu_server_bytes(scheme, mode, scope) - memory.weight_bytes(scheme) // 2
        if needs + baseline_server > has:
            yield Incompatibility(
                "It does not fit in memory beside the baseline, and no server could then take turns with another.",
                "To measure it all the same, add `float32` to `schemes`.",
            )
