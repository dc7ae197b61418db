"""Runs inside each vLLM worker (`--worker-extension-cls`) and reports what it really serves.

Importing it installs hooks in vLLM, which weigh the model as it loads, and time and share its compilation. A release
may have renamed what a part of the proof reads. That part then comes from vLLM's config, and is listed as unproved.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from quantstudy.vllm_plugin import compiling, logprobs, patches, worker_metrics

_GONE = (ImportError, AttributeError)

# vLLM imports this module before it loads the model, and calls nothing in it until after.
patches.apply(
    compiling.install_timer,
    compiling.install_sharing,
    compiling.install_kernel_sharing,
    worker_metrics.install_weighing,
)


@contextlib.contextmanager
def _proving(part: str, proof: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except _GONE:
        proof["unproved"].append(part)
        for line in traceback.format_exc().splitlines():
            print(f"Unproved, {part}: {line}")  # with a prefix, so that no diagnosis takes it for a failure's cause


def _observed_mode(worker: Any) -> dict[str, Any]:
    """Whether the worker compiled its model or loaded a compiled one, whatever it was asked to do, and its graphs."""
    from vllm.compilation.counter import compilation_counter as counter

    config = worker.vllm_config.compilation_config
    compilations = counter.num_aot_compiles + counter.num_aot_artifacts_loaded + counter.num_backend_compilations
    if not compilations and config.mode:  # with vLLM's compile cache off, only Dynamo counts
        has_compiled_module = any(getattr(module, "compiled", False) for module in worker.get_model().modules())
        if has_compiled_module:
            compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return {
        "compiled": bool(compilations) and config.backend != "eager",
        "compile_seconds": None if counter.num_aot_artifacts_loaded else compiling.first_compilation_seconds(),
        "graphs_captured": counter.num_cudagraph_captured,
    }


def _configured(worker: Any) -> dict[str, Any]:
    """A proof from vLLM's config alone."""
    config = worker.vllm_config
    return {
        "layers": [],
        "is_configured_quantized": config.quant_config is not None,
        "compiled": bool(config.compilation_config.mode),
        "cudagraph_mode": config.compilation_config.cudagraph_mode.name if worker.device.type != "cpu" else "NONE",
        "graphs_captured": 0,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "unproved": [] if worker_metrics.as_loaded else ["size"],
    }


class WorkerExtension:
    """Methods that vLLM mixes into its worker, so `self` is the worker. `Endpoint.ask_workers` calls them."""

    def quantstudy_peak_bytes(self: Any) -> int:
        return worker_metrics.peak_bytes(self.device)

    def quantstudy_gpu_bandwidth(self: Any) -> float | None:
        return worker_metrics.gpu_bandwidth(self.device)

    def quantstudy_operators(self: Any) -> dict[str, tuple[float, int]]:
        with contextlib.suppress(*_GONE):
            return worker_metrics.operators(self.profiler.profiler, self.device)
        return {}

    def quantstudy_expect(self: Any, **batch: Any) -> bool:
        """Makes ready to score a batch, and says whether it can."""
        with contextlib.suppress(*_GONE):
            logprobs.watch(self.model_runner)
            logprobs.expect(**batch)
            return True
        return False

    def quantstudy_collect(self: Any, name: str) -> dict[str, Any] | None:
        return logprobs.collect(name)

    def quantstudy_proof(self: Any) -> dict[str, Any]:
        """What this worker serves: its layers and their kernels, its size, and how it was compiled."""
        model = self.get_model()
        proof = _configured(self)
        with _proving("layers", proof):
            from quantstudy.vllm_plugin.layers import describe_layers

            proof["layers"] = list(describe_layers(model, proof["is_configured_quantized"]))
        with _proving("mode", proof):
            proof |= _observed_mode(self)
        with _proving("divergence", proof):
            logprobs.check_hooks(self.model_runner)
        with contextlib.suppress(*_GONE):  # the layers' tensors all lie in one allocation
            tensors = self.model_runner.kv_cache_config.kv_cache_tensors
            proof["kv_cache_bytes"] = max((tensor.size for tensor in tensors), default=0)
        sizes = worker_metrics.sizes_of(model)
        values = {name: size.values for name, size in sizes.items()}
        values |= {layer["name"]: layer["parameters"] for layer in proof["layers"]}
        proof["draft_bytes"] = worker_metrics.draft_bytes()
        return proof | {"parameters": sum(values.values()), "weight_bytes": sum(size.bytes for size in sizes.values())}
