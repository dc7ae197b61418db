"""How to serve a variant for real: what shapes its results, and none of a benchmark's settings."""

import math
from typing import Any

from quantstudy.hardware import Machine
from quantstudy.planning import memory
from quantstudy.runs.plan import Deployment
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.command import mode_args, serve_command

_LEAST_CPU_KV_GIB = 4


def plan_deployment(
    scheme: Scheme, mode: str, machine: Machine, args: dict[str, Any], env: dict[str, str]
) -> Deployment:
    """`args` are the scheme's and the user's own. Compiling is vLLM's default, so only the other modes take a flag."""
    modes: dict[str, dict[str, Any]] = {
        "eager": {"enforce_eager": True},
        "graphs": mode_args("graphs", True),
        "compiled": {},
    }
    is_saved = scheme.weights.load == "checkpoint"
    pinned = {"revision": scheme.source.revision} if scheme.source.on_hub and not is_saved else {}
    args = pinned | args
    for name, value in modes[mode].items():
        args[name] = args.get(name, {}) | value if isinstance(value, dict) else value
    if machine.gpus:  # a model's whole context may need more KV cache than the GPUs have, and vLLM then exits
        args.setdefault("max_model_len", "auto")
    elif "kv_cache_memory_bytes" not in args:
        # left alone, vLLM takes most of a machine's memory for its cache
        longest = memory.kv_bytes(scheme, scheme.source.shape.max_context or 0) / 2**30
        env = {"VLLM_CPU_KVCACHE_SPACE": str(max(_LEAST_CPU_KV_GIB, math.ceil(longest) + 1))} | env
    return Deployment(
        env=env,
        arguments=serve_command(scheme.folder, args)[3:],
        source=None if is_saved else scheme.source.source if scheme.source.on_hub else str(scheme.source.folder),
        needs=_needs(scheme),
    )


def _needs(scheme: Scheme) -> str:
    if scheme.weights.packing.needs_plugin:
        return "torchao, and quantstudy for its plugin: without it torchao refuses its own int4 config for CPUs"
    library = scheme.weights.library or (scheme.source.quantization or {}).get("quant_method")
    return {"torchao": "torchao", "bitsandbytes": "bitsandbytes and vllm-bnb-plugin"}.get(library or "", "")
