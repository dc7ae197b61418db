"""Steering vLLM 0.32 past GPU kernels that it would pick and then fail to run."""

from typing import Any

from quantstudy.hardware import Machine
from quantstudy.schemes.scheme import Scheme

_LARGEST_DEFAULT_GRAPH = 512


def has_fp8_kv_cache(scheme: Scheme) -> bool:
    return scheme.server.kv_cache_dtype.startswith("fp8")


def kernel_args(scheme: Scheme, mode: str, most_requests: int, machine: Machine) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if mode != "eager" and most_requests > _LARGEST_DEFAULT_GRAPH:  # a larger batch would run without a graph
        args["max_cudagraph_capture_size"] = most_requests
    # vLLM picks FlashInfer's attention for these without checking that there is an nvcc to build it with.
    if not machine.can_build_kernels:
        if has_fp8_kv_cache(scheme) and machine.capability[0] != 9:
            args["attention_backend"] = "TRITON_ATTN"
        elif machine.capability[0] == 10:
            args["attention_backend"] = "FLASH_ATTN"
    return args


def kernel_environment(machine: Machine) -> dict[str, str]:
    # Warm-up would build FlashInfer's sampler with nvcc. Greedy requests never use it, so no timing changes.
    environment = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    if machine.capability >= (10, 0):  # CUTLASS claims int8 there and then raises; Triton is next in line
        environment["VLLM_DISABLED_KERNELS"] = "CutlassInt8ScaledMMLinearKernel"
    return environment
