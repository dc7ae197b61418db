"""Checks that the machine has kernels and memory for a scheme."""

import math
from collections.abc import Iterator
from importlib.util import find_spec

from quantstudy.config.study import Study
from quantstudy.hardware import Machine
from quantstudy.models.quant_config import group_size_of
from quantstudy.paths import COMMAND
from quantstudy.planning import memory
from quantstudy.planning.gpu_kernels import has_fp8_kv_cache
from quantstudy.planning.incompatibility import Incompatibility
from quantstudy.planning.sharding import quantized_linears, quantizes_experts
from quantstudy.schemes.catalogue import FP8_CAPABILITY, method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import GB, format_bytes, format_count

_OLDEST_GPU = (7, 5)
_FORMATS_WITHOUT_FLOAT32 = ("llmcompressor", "compressed-tensors", "awq", "gptq", "fp8")  # on a GPU
_CPU_KV_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
_CPU_INT4_TILE = 32


def _dotted(capability: tuple[int, int]) -> str:
    major, minor = capability
    return f"{major}.{minor}"


def check_cpu_kernels(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    weights = scheme.weights
    kv_cache_dtype = scheme.server.kv_cache_dtype
    flags = machine.cpu_flags
    method = method_of(weights)
    if method and not method.cpu_loads:
        yield Incompatibility(
            f"vLLM has no CPU kernel for {weights.method}.",
            f"Use a GPU of capability {_dotted(method.min_capability)} or more.",
        )
    if kv_cache_dtype not in _CPU_KV_DTYPES:
        yield Incompatibility(f"A CPU has no KV cache in {kv_cache_dtype}.", f"Use {', '.join(_CPU_KV_DTYPES)}.")
    if kv_cache_dtype != "auto" and "avx512f" not in flags:
        yield Incompatibility("An FP8 KV cache on a CPU needs AVX-512.", "Use a processor that has it, or a GPU.")
    lacks_expert_kernels = "avx2" in flags and "amx_tile" not in flags and not find_spec("zentorch")
    if weights.method and weights.library == "llmcompressor" and lacks_expert_kernels and quantizes_experts(scheme):
        yield Incompatibility(
            "On x86-64, vLLM's kernels for quantized experts need AMX, which this processor lacks.",
            "Use a GPU or a processor with AMX, or put `experts` in `ignore`.",
        )
    if weights.packing.in_int32:
        yield from _check_cpu_int4_kernel(scheme, machine)


def _check_cpu_int4_kernel(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    bits = scheme.weights.stored_bits
    if bits != 4:
        yield Incompatibility(
            f"vLLM's CPU kernel for packed weights takes 4 bits, not {bits:g}.", "Use a GPU, or w8a8."
        )
    group_size = group_size_of(scheme.source.quantization or {})
    if machine.has_only_avx2 and group_size and group_size % _CPU_INT4_TILE:
        yield Incompatibility(
            f"Without AVX-512, int4 groups must be a multiple of {_CPU_INT4_TILE}, and these are of {group_size}.",
            "Use a processor that has it, a GPU, or another checkpoint.",
        )
    for linear in quantized_linears(scheme):
        if any(width % _CPU_INT4_TILE for width in linear.shard(scheme.server.tensor_parallel)):
            yield Incompatibility(
                f"vLLM's int4 kernel for CPUs needs widths that are multiples of {_CPU_INT4_TILE}, and "
                f"{linear.name} is {linear.inputs} × {linear.outputs}.",
                "Use an 8-bit scheme or bnb-nf4.",
            )


def check_gpu_kernels(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    weights = scheme.weights
    method = method_of(weights)
    capability = machine.capability
    has = f"this one has {_dotted(capability)}"
    if scheme.devices > len(machine.gpus):
        yield Incompatibility(
            f"It needs {scheme.devices} GPUs, and the study has {len(machine.gpus)}.",
            "Lower `tensor_parallel` or `pipeline_parallel`, or add `devices`.",
        )
    if capability < _OLDEST_GPU:
        yield Incompatibility(
            f"vLLM needs a GPU of capability 7.5; {has}.", "Use a newer GPU, or QUANTSTUDY_DEVICE=cpu."
        )
    if weights.dtype == "bfloat16" and capability < (8, 0):
        yield Incompatibility(f"bfloat16 needs a GPU of capability 8.0; {has}.", "Set `dtype` to auto or float16.")
    if method and method.needs_bfloat16_on_gpu and weights.dtype != "bfloat16":
        remedy = "Set `dtype: bfloat16`." if capability >= (8, 0) else "Use awq, gptq or w4a16 on this GPU."
        yield Incompatibility(f"On a GPU its packing needs bfloat16, and the study runs in {weights.dtype}.", remedy)
    if method and capability < method.min_capability:
        yield Incompatibility(
            f"It needs a GPU of capability {_dotted(method.min_capability)}; {has}.",
            "Use fp8, which runs weight-only there.",
        )
    if weights.dtype == "float32" and weights.stored_format in _FORMATS_WITHOUT_FLOAT32:
        yield Incompatibility("Its GPU kernels take 16-bit activations.", "Set `dtype` to auto.")
    is_weight_only = method and method.weight_only_below and capability < method.weight_only_below
    if is_weight_only and weights.load == "on-the-fly":
        yield Incompatibility(
            f"On the fly it needs FP8 arithmetic, from capability 8.9; {has}.", "Set `load: checkpoint`."
        )
    if has_fp8_kv_cache(scheme) and capability < (8, 0):
        yield Incompatibility(f"An FP8 KV cache needs a GPU of capability 8.0; {has}.", "Leave the KV cache as it is.")
    if has_fp8_kv_cache(scheme) and capability < FP8_CAPABILITY and not machine.can_build_kernels:
        yield Incompatibility(
            "On this GPU an FP8 KV cache needs FlashInfer, and there is no nvcc to build its kernels.",
            f"Install the CUDA toolkit, or run `{COMMAND} exec vllm download-kernels`.",
        )


def check_gpu_memory(scheme: Scheme, study: Study, machine: Machine) -> Iterator[Incompatibility]:
    if memory.fits_on_gpus(scheme, study, machine):
        return
    has = f"{format_bytes(memory.gpu_bytes(scheme, machine))} on {format_count(scheme.devices, 'GPU')}"
    if memory.fits_on_gpus(scheme.saved(), study, machine):
        peak = format_bytes(memory.load_peak_bytes(scheme))
        yield Incompatibility(
            f"On the fly, torchao first loads all {peak} unquantized, against {has}.", "Set `load: checkpoint`."
        )
    yield Incompatibility(
        f"About {format_bytes(memory.weight_bytes(scheme))} of weights leave no room for a KV cache in {has}.",
        "Use more GPUs (`tensor_parallel`), fewer bits or a smaller model.",
    )


def check_main_memory(scheme: Scheme, mode: str, study: Study, machine: Machine) -> Iterator[Incompatibility]:
    has = min(machine.memory_bytes, (study.memory_gb or math.inf) * GB)
    needs = memory.STUDY_BYTES + max(memory.cpu_server_bytes(scheme, mode, study), memory.quantizer_bytes(scheme))
    if needs > has:
        yield Incompatibility(
            f"With about {format_bytes(memory.weight_bytes(scheme))} of weights it needs {format_bytes(needs)} of "
            f"memory, against {format_bytes(has)}.",
            "Use a smaller model, a ready-made quantized `checkpoint`, or more memory.",
        )
    if scheme.is_fair_baseline:
        baseline_server = memory.cpu_server_bytes(scheme, mode, study) - memory.weight_bytes(scheme) // 2
        if needs + baseline_server > has:
            yield Incompatibility(
                "It does not fit in memory beside the baseline, and no server could then take turns with another.",
                "To measure it all the same, add `float32` to `schemes`.",
            )
