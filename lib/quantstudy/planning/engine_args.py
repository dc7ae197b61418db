"""The arguments and variables of a variant's server. The one that is measured is the one that is deployed."""

from typing import Any

from quantstudy.config.study import Study
from quantstudy.files import file_name
from quantstudy.hardware import Machine
from quantstudy.planning import memory
from quantstudy.planning.gpu_kernels import kernel_args, kernel_environment
from quantstudy.planning.lengths import caches_prefixes, server_length
from quantstudy.schemes import bitsandbytes, torchao
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.weights import Weights
from quantstudy.serving.command import API_KEY, cpu_threads, device_environment, mode_args, mode_environment
from quantstudy.serving.endpoint import HOST


def server_args(scheme: Scheme, mode: str, study: Study, machine: Machine, deployed: bool = False) -> dict[str, Any]:
    """The variant's arguments. Those that are None are left to vLLM."""
    args = _scheme_args(scheme) | mode_args(mode, bool(machine.gpus))
    args["max_num_seqs"] = memory.max_num_seqs(scheme, study, machine)
    args["default_chat_template_kwargs"] = study.chat_template_kwargs or None
    if machine.gpus:
        args = _merged(kernel_args(scheme, machine), args) | {"gpu_memory_utilization": study.gpu_memory_utilization}
    if not deployed:
        args |= _benchmark_args(scheme, mode, study)
    elif machine.gpus:  # a model's whole context may need more KV cache than the GPUs have, and vLLM then exits
        args["max_model_len"] = "auto"
    return _merged(args, scheme.server.engine_args) | {
        "api_key": None
    }  # a key goes into a variable, and only to deploy


def _benchmark_args(scheme: Scheme, mode: str, study: Study) -> dict[str, Any]:
    """All that a measured server has and a deployed one does not. docs/method.md lists them."""
    args: dict[str, Any] = {
        "host": HOST,
        "max_model_len": server_length(scheme, study),
        "enable_prefix_caching": caches_prefixes(study),
        "disable_uvicorn_access_log": True,
        "worker_extension_cls": "quantstudy.vllm_plugin.worker_extension.WorkerExtension",
    }
    if study.profile:
        traces = study.run_folder / "traces" / file_name(f"{scheme.name}-{mode}")
        options = {"torch_profiler_with_stack": False, "ignore_frontend": True}
        args["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": str(traces)} | options
    return args


def _scheme_args(scheme: Scheme) -> dict[str, Any]:
    """The arguments that make a server this scheme."""
    server = scheme.server
    args = {
        "dtype": scheme.weights.dtype,
        "tensor_parallel_size": server.tensor_parallel if server.tensor_parallel > 1 else None,
        "pipeline_parallel_size": server.pipeline_parallel if server.pipeline_parallel > 1 else None,
        "kv_cache_dtype": None if server.kv_cache_dtype == "auto" else server.kv_cache_dtype,
        "trust_remote_code": scheme.weights.trust_remote_code or None,
        "language_model_only": scheme.source.shape.is_multimodal or None,  # the traffic is text
    }
    if scheme.source.has_mistral_layout_too and scheme.weights.load != "checkpoint":
        args |= dict.fromkeys(["config_format", "load_format", "tokenizer_mode"], "hf")  # vLLM prefers the other
    return args | _quantizing_args(scheme.weights)


def _merged(args: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Those of `more` replace plain values, and add to mappings."""
    both = [name for name in more if isinstance(args.get(name), dict) and isinstance(more[name], dict)]
    return args | more | {name: _merged(more[name], args[name]) for name in both}


def without_quantizing(args: dict[str, Any], scheme: Scheme) -> dict[str, Any]:
    """The arguments for the same server with unquantized weights."""
    return args | {"quantization": None, "hf_overrides": scheme.server.engine_args.get("hf_overrides")}


def _quantizing_args(weights: Weights) -> dict[str, Any]:
    """The arguments that quantize on the fly. A checkpoint needs none: vLLM reads its config and picks the kernel."""
    if weights.source.must_name_format:
        return {"quantization": weights.stored_format}
    if weights.load != "on-the-fly":
        return {}
    if weights.library == "torchao":
        return torchao.on_the_fly_args(weights)
    if weights.library == "bitsandbytes":
        return bitsandbytes.on_the_fly_args(weights)
    return {"quantization": CATALOGUE[str(weights.method)].online_quantization}


def server_env(scheme: Scheme, mode: str, machine: Machine, deployed: bool = False) -> dict[str, str]:
    """The variant's own variables, beyond those that all of a study's servers have."""
    env = mode_environment(mode)
    if machine.gpus:
        env |= kernel_environment(scheme, machine)
        if not deployed:
            env |= device_environment(machine, scheme.devices)
    elif scheme.devices > 1:
        env["OMP_NUM_THREADS"] = str(max(1, cpu_threads(machine) // scheme.devices))
    env |= scheme.server.env
    key = env.pop(API_KEY, None) or scheme.server.engine_args.get("api_key")
    return env | {API_KEY: key[0] if isinstance(key, list) else key} if key and deployed else env
