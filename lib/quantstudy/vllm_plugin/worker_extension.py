"""Runs inside each vLLM worker (`--worker-extension-cls`) and reports what it really serves."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.compilation.counter import compilation_counter
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import base_loader

from quantstudy.vllm_plugin import logprobs, worker_metrics

_as_loaded: dict[str, tuple[int, int]] = {}  # module name: its own values and bytes
_repack = base_loader.process_weights_after_loading


def _weigh_then_repack(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Kernels repack weights into memory that PyTorch cannot see, so they are weighed just before."""
    seen: set[int] = set()
    for name, module in model.named_modules():
        own = [weight for weight in module.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, own))
        _as_loaded[name] = (sum(weight.numel() for weight in own), sum(map(_bytes, own)))
    _repack(model, *args, **kwargs)


# vLLM imports this module before it loads the model.
base_loader.process_weights_after_loading = _weigh_then_repack


def _is_torchao(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao")


def _bytes(tensor: torch.Tensor) -> int:
    if _is_torchao(tensor):
        return sum(_bytes(getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0])
    states = getattr(tensor, "bnb_quant_state", {})  # bitsandbytes keeps its scales outside the parameter
    scales: list[Any] = [
        getattr(state, "absmax", state) for state in (states.values() if isinstance(states, dict) else [states])
    ]
    return sum(part.numel() * part.element_size() for part in (tensor, *scales))


def _kernel(layer: torch.nn.Module) -> tuple[bool, str]:
    """Whether the layer is quantized, and by which kernel."""
    method = layer.quant_method
    name = type(method).__name__
    if name == "TorchAOLinearMethod":  # it leaves a layer as it is when the group size does not divide it
        return _is_torchao(layer.weight), f"torchao {type(layer.weight).__name__}"
    if name == "BitsAndBytesLinearMethod":
        states = list(getattr(layer.weight, "bnb_quant_state", {}).values())
        return bool(states), f"bitsandbytes {getattr(states[0], 'quant_type', 'int8') if states else 'unquantized'}"
    if any(base.__name__.startswith("Unquantized") for base in type(method).__mro__):
        return False, "unquantized"
    if experts := getattr(method, "experts_cls", None):
        return True, experts.__name__
    holder = getattr(layer, "scheme", None) or method
    kernel = next(
        filter(None, (getattr(holder, slot, None) for slot in ("kernel", "fp8_linear", "linear_kernel"))), None
    )
    return True, type(kernel or holder).__name__


def _parameters(layer: torch.nn.Module) -> int:
    """Counted from shapes: packed weights hold several in each value."""
    if isinstance(layer, LinearBase):
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        return inputs * getattr(layer, "output_size_per_partition", layer.output_size)
    config = layer.moe_config
    hidden = config.hidden_dim_unpadded or config.hidden_dim
    width = config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    return config.num_local_experts * hidden * width * (3 if config.is_act_and_mul else 2)


def _modules(model: torch.nn.Module) -> Iterator[dict[str, Any]]:
    for name, module in model.named_modules():
        values, size = _as_loaded.get(name) or (0, 0)
        if not isinstance(module, LinearBase | RoutedExperts):
            yield {"parameters": values, "bytes": size}
            continue
        quantized, kernel = _kernel(module)
        if _is_torchao(getattr(module, "weight", None)):  # on the fly, it is quantized after the weighing
            size = sum(map(_bytes, module.parameters(recurse=False)))
        layer = {
            "name": name,
            "is_experts": isinstance(module, RoutedExperts),
            "quantized": quantized,
            "kernel": kernel,
        }
        yield layer | {"parameters": _parameters(module), "bytes": size}


class WorkerExtension:
    def quantstudy_peak_bytes(self: Any) -> int:
        return worker_metrics.peak_bytes(self.device)

    def quantstudy_gpu_bandwidth(self: Any) -> float | None:
        return worker_metrics.gpu_bandwidth(self.device)

    def quantstudy_operators(self: Any) -> dict[str, tuple[float, int]]:
        return worker_metrics.operators(self.profiler.profiler, self.device)

    def quantstudy_expect(self: Any, **batch: Any) -> None:
        logprobs.watch(self.model_runner)
        logprobs.expect(**batch)

    def quantstudy_collect(self: Any, name: str) -> dict[str, Any] | None:
        return logprobs.collect(name)

    def quantstudy_proof(self: Any) -> dict[str, Any]:
        if not _as_loaded:
            raise RuntimeError("This load format gives quantstudy no chance to weigh the model; use the default one.")
        config, counter = self.vllm_config, compilation_counter
        compilations = counter.num_aot_compiles + counter.num_aot_artifacts_loaded + counter.num_backend_compilations
        if not compilations and config.compilation_config.mode:  # with vLLM's compile cache off, only Dynamo counts
            compilations = (
                any(getattr(module, "compiled", False) for module in self.get_model().modules())
                and (torch._dynamo.utils.counters["stats"]["unique_graphs"])
            )
        modules = list(_modules(self.get_model()))
        return {
            "layers": [module for module in modules if "name" in module],
            "parameters": sum(module["parameters"] for module in modules),
            "weight_bytes": sum(module["bytes"] for module in modules),
            "compiled": bool(compilations) and config.compilation_config.backend != "eager",
            "cudagraph_mode": config.compilation_config.cudagraph_mode.name if self.device.type != "cpu" else "NONE",
            "compile_seconds": None if counter.num_aot_artifacts_loaded else worker_metrics.compile_seconds() or None,
            "graphs_captured": counter.num_cudagraph_captured,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "kv_cache_dtype": config.cache_config.cache_dtype,
        }
