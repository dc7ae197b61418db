"""How to serve a variant for real: what shapes its results, and none of a benchmark's settings."""

import math
from typing import Any

from quantstudy.config.study import Study
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning import memory
from quantstudy.planning.engine_args import scheme_args, with_users_args
from quantstudy.planning.gpu_kernels import kernel_args, kernel_environment
from quantstudy.runs.plan import Deployment
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.command import mode_args, serve_command

_LEAST_CPU_KV_GIB = 4


def plan_deployment(scheme: Scheme, mode: str, study: Study, machine: Machine) -> Deployment:
    """The command that serves a variant in production."""
    args: dict[str, Any] = scheme_args(scheme) | {"default_chat_template_kwargs": study.chat_template_kwargs or None}
    env = scheme.server.env
    if machine.gpus:
        args |= kernel_args(scheme, mode, most_requests=0, machine=machine)
        env = kernel_environment(machine) | env
    args = with_users_args(args, scheme)
    is_pinned = scheme.source.on_hub and scheme.weights.load != "checkpoint"
    revision = {"revision": scheme.source.revision} if is_pinned else {}
    args = revision | args
    for name, value in _mode_flags(mode).items():
        if isinstance(value, dict):
            args[name] = args.get(name, {}) | value
        else:
            args[name] = value
    if machine.gpus:  # a model's whole context may need more KV cache than the GPUs have, and vLLM then exits
        args.setdefault("max_model_len", "auto")
    elif "kv_cache_memory_bytes" not in args:  # left alone, vLLM takes most of a machine's memory for its cache
        env = {"VLLM_CPU_KVCACHE_SPACE": str(_cpu_kv_gib(scheme, study, machine))} | env
    return Deployment(
        env=env,
        arguments=serve_command(scheme.folder, args)[3:],  # those after `vllm serve FOLDER`
        source=_source(scheme),
        needs=_needs(scheme),
    )


def _mode_flags(mode: str) -> dict[str, Any]:
    """The arguments that choose a mode. Compiling is vLLM's default, so it takes none."""
    flags: dict[str, dict[str, Any]] = {
        "eager": {"enforce_eager": True},
        "graphs": mode_args("graphs", True),
        "compiled": {},
    }
    return flags[mode]


def _cpu_kv_gib(scheme: Scheme, study: Study, machine: Machine) -> int:
    """The size of a KV cache that holds one request of the model's whole context, without which vLLM exits."""
    longest = memory.footprint(scheme, study, machine).request_bytes(_context_length(scheme.source)) / 2**30
    return max(_LEAST_CPU_KV_GIB, math.ceil(longest) + 1)


def _context_length(model: Checkpoint) -> int:
    """The model's context in tokens, or 0 if its config gives none. With RoPE scaling its shape leaves that open."""
    if model.shape.max_context:
        return model.shape.max_context
    config = model.config | (model.config.get("text_config") or {})
    return config.get("max_position_embeddings") or 0


def _source(scheme: Scheme) -> str | None:
    """The hub id or folder that vLLM loads. None stands for the exported checkpoint."""
    if scheme.weights.load == "checkpoint":
        return None
    return scheme.source.source if scheme.source.on_hub else str(scheme.source.folder)


def _needs(scheme: Scheme) -> str:
    """The packages that serving needs beside vLLM."""
    if scheme.weights.packing.needs_plugin:
        return "torchao, and quantstudy for its plugin: without it torchao refuses its own int4 config for CPUs"
    library = scheme.weights.library or (scheme.source.quantization or {}).get("quant_method")
    return {"torchao": "torchao", "bitsandbytes": "bitsandbytes and vllm-bnb-plugin"}.get(library or "", "")
