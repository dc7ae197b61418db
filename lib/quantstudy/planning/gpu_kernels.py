"""Steering vLLM past GPU kernels that it would pick and then fail to build or run."""

from typing import Any

from quantstudy.hardware import Machine
from quantstudy.schemes.scheme import Scheme


def has_fp8_kv_cache(scheme: Scheme) -> bool:
    return scheme.settings.kv_cache_dtype.startswith("fp8")


def kernel_args(scheme: Scheme, machine: Machine) -> dict[str, Any]:
    if machine.can_build_kernels:
        return {}
    args: dict[str, Any] = {"attention_backend": _attention_without_flashinfer(scheme, machine)}
    if scheme.settings.tensor_parallel > 1:  # an nvcc that is too old to build the fused all-reduce still turns it on
        args["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    return args


def _attention_without_flashinfer(scheme: Scheme, machine: Machine) -> str | None:
    """The backend after FlashInfer in vLLM's order, or None where vLLM would not pick that anyway.

    It does pick it without checking that there is an nvcc to build it with.
    """
    shape = scheme.source.shape
    generation = machine.capability[0]
    if shape.has_latent_attention:
        return "CUTLASS_MLA" if generation == 10 else None
    kv_cache_dtype = scheme.footprint.kv_cache_dtype if scheme.footprint else scheme.settings.kv_cache_dtype
    takes_cache = not kv_cache_dtype.startswith("fp8") or (generation == 9 and kv_cache_dtype != "fp8_e5m2")
    widest_head = 512 if generation == 9 and not kv_cache_dtype.startswith("fp8") else 256  # the first by version 4
    takes_heads = shape.head_size <= widest_head and scheme.weights.dtype != "float32"
    if generation >= 8 and takes_cache and takes_heads:
        return "FLASH_ATTN" if generation == 10 else None
    return "TRITON_ATTN"


def kernel_environment(scheme: Scheme, machine: Machine) -> dict[str, str]:
    environment = {} if machine.can_build_kernels else {"VLLM_USE_FLASHINFER_SAMPLER": "0"}  # warm-up would build it
    if machine.capability >= (10, 0):  # CUTLASS claims int8 there and then raises; Triton is next in line
        environment["VLLM_DISABLED_KERNELS"] = "CutlassInt8ScaledMMLinearKernel"
    if machine.capability >= (9, 0) and not machine.has_cuda_toolkit:  # vLLM would pick it for block FP8
        environment["VLLM_USE_DEEP_GEMM"] = "0"
    if scheme.settings.tensor_parallel > 1 and not machine.can_build_kernels:  # it would build at the first all-reduce
        environment["VLLM_ALLREDUCE_USE_FLASHINFER"] = "0"
    if machine.library_path and scheme.is_quantized:  # Humming builds its kernels with NVRTC as the weights load
        environment["LD_LIBRARY_PATH"] = machine.library_path
    return environment
