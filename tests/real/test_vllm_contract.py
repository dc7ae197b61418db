"""Every vLLM internal that the plugin uses is there. Run this first on a new release: it takes seconds."""

import ast
import inspect
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from quantstudy import vllm_plugin
from quantstudy.vllm_plugin import logprobs
from quantstudy.vllm_plugin.meta_engine import has_cache_planning

# What the plugin reads of objects, which no import shows: a class or a function, and words that its source must hold.
SHAPES = {
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": [
        *(hook.partition(".")[0] for hook in logprobs.FIRST_RUNNER_HOOKS),
        *["execute_model", "kv_cache_config", "req_id_to_index"],
    ],
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": ["prompt_logprobs_worker", "kv_cache_config"],
    "vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker": ["compute_prompt_logprobs"],
    "vllm.v1.worker.gpu.input_batch:InputBatch": logprobs.SECOND_RUNNER_FIELDS,
    "vllm.v1.worker.gpu_worker:Worker": ["get_model", "model_runner", "profiler"],
    "vllm.v1.kv_cache_interface:KVCacheConfig": ["kv_cache_tensors"],
    "vllm.v1.core.sched.output:SchedulerOutput": ["num_scheduled_tokens"],
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader": ["process_weights_after_loading"],
    "vllm.model_executor.layers.linear:LinearBase": ["quant_method", "quant_config", "input_size", "output_size"],
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig": [
        "hidden_dim_unpadded",
        "intermediate_size_per_partition_unpadded",
        "is_act_and_mul",
        "num_local_experts",
    ],
    "vllm.compilation.counter:CompilationCounter": [
        "num_aot_compiles",
        "num_aot_artifacts_loaded",
        "num_backend_compilations",
        "num_cudagraph_captured",
    ],
    "vllm.config.cache:CacheConfig": ["kv_cache_size_tokens", "cache_dtype"],
    "vllm.engine.protocol:EngineClient": ["collective_rpc"],
    "vllm.v1.metrics.loggers:PrometheusStatLogger": [
        "vllm:num_preemptions",
        "vllm:prefix_cache_hits",
        "vllm:prompt_tokens",
        "vllm:generation_tokens",
    ],
    "vllm.envs": [
        "VLLM_USE_BREAKABLE_CUDAGRAPH",
        "VLLM_USE_DEEP_GEMM",
        "VLLM_USE_FLASHINFER_SAMPLER",
        "VLLM_DISABLED_KERNELS",
    ],
}
OTHER_LAYOUT = "_lay_out_by_specs" if has_cache_planning() else "_lay_out_by_planning"
# A release that has dropped its first model runner needs none of these.
FIRST_RUNNER = ("vllm.v1.worker.gpu_model_runner", "vllm.v1.sample.sampler", "vllm.config.vllm.HAS_TRITON")


def imported_names():
    """All that the plugin's source imports from vLLM, and the attributes that it names on those."""
    names = set()
    for path in Path(vllm_plugin.__file__).parent.glob("*.py"):
        parts = [part for part in ast.parse(path.read_text()).body if getattr(part, "name", "") != OTHER_LAYOUT]
        nodes = [node for part in parts for node in ast.walk(part)]
        fallbacks = [node for each in nodes if isinstance(each, ast.ExceptHandler) for node in each.body]
        nodes = [node for node in nodes if node not in fallbacks]  # what other releases call it
        imports = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")
            for alias in node.names
        }
        names.update(imports.values())
        names.update(alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names)
        names.update(
            f"{imports[node.value.id]}.{node.attr}"
            for node in nodes
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imports
        )
    # That platform cannot be imported without a driver. test_gpu_commands.py runs it.
    return sorted(name for name in names if name.startswith("vllm.") and ".platforms.cuda." not in name)


def missing_internals():
    missing = []
    for name in [*imported_names(), *SHAPES]:
        if name.startswith(FIRST_RUNNER) and not find_spec(FIRST_RUNNER[0]):
            continue
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
            continue
        source = inspect.getsource(found) if name in SHAPES else ""
        missing += [f"{name}: {word}" for word in SHAPES.get(name, []) if not re.search(rf"\b{word}\b", source)]
    return missing


def test_every_internal_is_there():
    assert len(imported_names()) > 40
    assert missing_internals() == []


@pytest.mark.parametrize(
    "hook",
    [
        "vllm.compilation.decorators.monitor_torch_compile",
        "vllm.model_executor.model_loader.base_loader.process_weights_after_loading",
    ],
)
def test_a_renamed_hook_is_noticed(monkeypatch, hook):
    monkeypatch.delattr(hook)
    assert missing_internals() == [hook]
