"""Runs inside each vLLM worker (`--worker-extension-cls`) and reports what it really serves.

Importing it installs two hooks in vLLM: one weighs the model as it loads, and one times compiling.
"""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.compilation.counter import compilation_counter
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import base_loader

from quantstudy.vllm_plugin import logprobs, worker_metrics

_as_loaded: dict[str, tuple[int, int]] = {}  # module name: its own values and bytes


def install_weighing() -> None:
    """Patches vLLM to weigh the model just before kernels repack its weights into memory that PyTorch cannot see."""
    repack = base_loader.process_weights_after_loading

    def weigh_then_repack(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        _weigh(model)
        repack(model, *args, **kwargs)

    base_loader.process_weights_after_loading = weigh_then_repack


# vLLM imports this module before it loads the model, and calls nothing in it until after.
worker_metrics.install_compile_timer()
install_weighing()


def _weigh(model: torch.nn.Module) -> None:
    """Notes each module's own values and bytes. A tied weight counts once."""
    seen: set[int] = set()
    for name, module in model.named_modules():
        own = [weight for weight in module.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, own))
        _as_loaded[name] = (sum(weight.numel() for weight in own), sum(map(_bytes, own)))


def _is_torchao(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao")


def _bytes(tensor: torch.Tensor) -> int:
    """The size of a weight, with its scales."""
    if _is_torchao(tensor):
        part_names = tensor.__tensor_flatten__()[0]
        return sum(_bytes(getattr(tensor, name)) for name in part_names)
    quant_state = getattr(tensor, "bnb_quant_state", {})  # bitsandbytes keeps its scales outside the parameter
    states = quant_state.values() if isinstance(quant_state, dict) else [quant_state]
    scales: list[Any] = [getattr(state, "absmax", state) for state in states]
    return sum(part.numel() * part.element_size() for part in (tensor, *scales))


def _kernel(layer: torch.nn.Module) -> tuple[bool, str]:
    """Whether the layer is quantized, and by which kernel."""
    method = layer.quant_method
    name = type(method).__name__
    if name == "TorchAOLinearMethod":  # it leaves a layer as it is when the group size does not divide it
        return _is_torchao(layer.weight), f"torchao {type(layer.weight).__name__}"
    if name == "BitsAndBytesLinearMethod":
        states = list(getattr(layer.weight, "bnb_quant_state", {}).values())
        if not states:
            return False, "bitsandbytes unquantized"
        return True, f"bitsandbytes {getattr(states[0], 'quant_type', 'int8')}"
    if any(base.__name__.startswith("Unquantized") for base in type(method).__mro__):
        return False, "unquantized"
    if experts := getattr(method, "experts_cls", None):
        return True, experts.__name__
    holder = getattr(layer, "scheme", None) or method
    for attribute in ("kernel", "fp8_linear", "linear_kernel"):
        if kernel := getattr(holder, attribute, None):
            return True, type(kernel).__name__
    return True, type(holder).__name__


def _parameters(layer: torch.nn.Module) -> int:
    """Counts a layer's parameters from its shape, as packed weights hold several in each value."""
    if isinstance(layer, LinearBase):
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        outputs = getattr(layer, "output_size_per_partition", layer.output_size)
        return inputs * outputs
    config = layer.moe_config
    hidden = config.hidden_dim_unpadded or config.hidden_dim
    width = config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    matrices = 3 if config.is_act_and_mul else 2
    return config.num_local_experts * hidden * width * matrices


def _modules(model: torch.nn.Module, is_quantized: bool) -> Iterator[dict[str, Any]]:
    """Each module's parameters and bytes and, for a linear or expert layer, its name and kernel."""
    for name, module in model.named_modules():
        values, size = _as_loaded.get(name) or (0, 0)
        if not isinstance(module, LinearBase | RoutedExperts):
            yield {"parameters": values, "bytes": size}
            continue
        quantized, kernel = _kernel(module)
        if _is_torchao(getattr(module, "weight", None)):  # on the fly, it is quantized after the weighing
            size = sum(map(_bytes, module.parameters(recurse=False)))
        yield {
            "name": name,
            "is_experts": isinstance(module, RoutedExperts),
            "quantized": quantized,
            "kernel": kernel,
            "is_fixed": is_quantized and isinstance(module, LinearBase) and module.quant_config is None,
            "parameters": _parameters(module),
            "bytes": size,
        }


def _is_compiled(worker: Any) -> bool:
    """Whether the worker compiled its model or loaded a compiled one, whatever it was asked to do."""
    config = worker.vllm_config.compilation_config
    counter = compilation_counter
    compilations = counter.num_aot_compiles + counter.num_aot_artifacts_loaded + counter.num_backend_compilations
    if not compilations and config.mode:  # with vLLM's compile cache off, only Dynamo counts
        has_compiled_module = any(getattr(module, "compiled", False) for module in worker.get_model().modules())
        if has_compiled_module:
            compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return bool(compilations) and config.backend != "eager"


def _compile_seconds() -> float | None:
    """How long compiling took. None if nothing was compiled, or the graph came from the cache."""
    if compilation_counter.num_aot_artifacts_loaded:
        return None
    return worker_metrics.compile_seconds() or None


class WorkerExtension:
    """Methods that vLLM mixes into its worker, so `self` is the worker. `Endpoint.ask_workers` calls them."""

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
        """What this worker serves: its layers and their kernels, its size, and how it was compiled."""
        if not _as_loaded:
            raise RuntimeError("This load format gives quantstudy no chance to weigh the model; use the default one.")
        config = self.vllm_config
        modules = list(_modules(self.get_model(), config.quant_config is not None))
        return {
            "layers": [module for module in modules if "name" in module],
            "parameters": sum(module["parameters"] for module in modules),
            "weight_bytes": sum(module["bytes"] for module in modules),
            "compiled": _is_compiled(self),
            "cudagraph_mode": config.compilation_config.cudagraph_mode.name if self.device.type != "cpu" else "NONE",
            "compile_seconds": _compile_seconds(),
            "graphs_captured": compilation_counter.num_cudagraph_captured,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "kv_cache_dtype": config.cache_config.cache_dtype,
        }
