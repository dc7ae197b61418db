"""How to serve a variant for real: what shapes its results, and none of a benchmark's settings."""

import math
from typing import Any

from quantstudy.config.study import Study
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning import memory
from quantstudy.planning.engine_args import server_args, server_env
from quantstudy.planning.lengths import caches_prefixes
from quantstudy.runs.plan import Deployment
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.command import int4_settings, preloaded_libraries, serve_command, thread_settings

_LEAST_CPU_KV_GIB = 4


def plan_deployment(scheme: Scheme, mode: str, study: Study, machine: Machine) -> Deployment:
    """The command that serves a variant in production."""
    is_pinned = scheme.source.on_hub and scheme.weights.load != "checkpoint"
    args: dict[str, Any] = {"revision": scheme.source.revision if is_pinned else None}
    args |= server_args(scheme, mode, study, machine, deployed=True)
    env = server_env(scheme, mode, machine, deployed=True)
    cache = "" if caches_prefixes(study) else "with the prefix cache off, and "
    differences = f"{cache}with only the context that the study needed"
    if not machine.gpus:
        if scheme.weights.may_pack_in_int32:
            env = int4_settings(machine) | env
        env = thread_settings(machine) | env
        if "kv_cache_memory_bytes" not in args:  # left alone, vLLM takes most of a machine's memory for its cache
            env = {"VLLM_CPU_KVCACHE_SPACE": str(_cpu_kv_gib(scheme, study, machine))} | env
        differences = f"{cache}with only the context and KV cache that the study needed"
        if libraries := [path.name for path in preloaded_libraries()]:
            differences += f", and with {' and '.join(libraries)} in LD_PRELOAD"
    return Deployment(
        env=env,
        arguments=serve_command(scheme.folder, args)[3:],  # those after `vllm serve FOLDER`
        source=_source(scheme),
        needs=_needs(scheme),
        differences=f"This is the server that was measured, except that it ran {differences}.",
    )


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
