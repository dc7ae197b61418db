"""The arguments and variables of a variant's server."""

from typing import Any

from quantstudy.config.study import Study
from quantstudy.files import file_name
from quantstudy.hardware import Machine
from quantstudy.planning.gpu_kernels import kernel_args, kernel_environment
from quantstudy.planning.lengths import most_requests, server_length
from quantstudy.schemes import bitsandbytes, torchao
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.weights import Weights
from quantstudy.serving.command import cpu_threads, device_environment, mode_args
from quantstudy.serving.endpoint import HOST


def server_args(scheme: Scheme, mode: str, study: Study, machine: Machine) -> dict[str, Any]:
    on_gpu = bool(machine.gpus)
    args: dict[str, Any] = {
        "host": HOST,
        "max_model_len": server_length(scheme, study),
        "max_num_seqs": most_requests(study, on_gpu),
        "enable_prefix_caching": False,
        "generation_config": "vllm",  # a checkpoint's own sampling defaults would change its answers
        "disable_uvicorn_access_log": True,
        "worker_extension_cls": "quantstudy.vllm_plugin.worker_extension.WorkerExtension",
        "gpu_memory_utilization": study.gpu_memory_utilization if on_gpu else None,
    }
    if study.profile:
        traces = study.run_folder / "traces" / file_name(f"{scheme.name}-{mode}")
        options = {"torch_profiler_with_stack": False, "ignore_frontend": True}
        args["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": str(traces)} | options
    args |= mode_args(mode, on_gpu) | scheme_args(scheme)
    if on_gpu:
        max_num_seqs = scheme.server.engine_args.get("max_num_seqs", args["max_num_seqs"])
        args |= kernel_args(scheme, mode, max_num_seqs, machine)
    return with_users_args(args, scheme)


def scheme_args(scheme: Scheme) -> dict[str, Any]:
    """The arguments that make a server this scheme. Those that are None are left to vLLM."""
    server = scheme.server
    return {
        "dtype": scheme.weights.dtype,
        "tensor_parallel_size": server.tensor_parallel if server.tensor_parallel > 1 else None,
        "pipeline_parallel_size": server.pipeline_parallel if server.pipeline_parallel > 1 else None,
        "kv_cache_dtype": None if server.kv_cache_dtype == "auto" else server.kv_cache_dtype,
        "trust_remote_code": scheme.weights.trust_remote_code or None,
        "language_model_only": scheme.source.shape.is_multimodal or None,  # the traffic is text
    } | _quantizing_args(scheme.weights)


def with_users_args(args: dict[str, Any], scheme: Scheme) -> dict[str, Any]:
    """Adds the user's `engine_args`. Theirs replace plain values; within a mapping, the plan's keys stay."""
    for name, value in scheme.server.engine_args.items():
        if isinstance(args.get(name), dict):
            args[name] = value | args[name]
        else:
            args[name] = value
    return args


def without_quantizing(args: dict[str, Any], scheme: Scheme) -> dict[str, Any]:
    """The arguments for the same server with unquantized weights."""
    return args | {"quantization": None, "hf_overrides": scheme.server.engine_args.get("hf_overrides")}


def _quantizing_args(weights: Weights) -> dict[str, Any]:
    """The arguments that quantize on the fly. A checkpoint needs none: vLLM reads its config and picks the kernel."""
    if weights.load != "on-the-fly":
        return {}
    if weights.library == "torchao":
        return torchao.on_the_fly_args(weights)
    if weights.library == "bitsandbytes":
        return bitsandbytes.on_the_fly_args(weights)
    return {"quantization": CATALOGUE[str(weights.method)].online_quantization}


def server_env(scheme: Scheme, machine: Machine) -> dict[str, str]:
    return _environment(scheme, machine) | scheme.server.env


def _environment(scheme: Scheme, machine: Machine) -> dict[str, str]:
    if machine.gpus:
        return device_environment(machine, scheme.devices) | kernel_environment(machine)
    if scheme.devices == 1:
        return {}
    threads_per_worker = max(1, cpu_threads(machine) // scheme.devices)
    return {"OMP_NUM_THREADS": str(threads_per_worker)}
