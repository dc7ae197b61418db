"""Runs inside each vLLM worker, and finds which of its layers are quantized, and by which kernel."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantstudy.vllm_plugin.worker_metrics import describe_tensor, is_torchao


def _kernel(layer: torch.nn.Module) -> tuple[bool, str]:
    """Whether the layer is quantized, and by which kernel."""
    method = layer.quant_method
    name = type(method).__name__
    if name == "TorchAOLinearMethod":  # it leaves a layer as it is when the group size does not divide it
        return is_torchao(layer.weight), f"torchao {type(layer.weight).__name__}"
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
            rounding = " with int8 activations" if getattr(layer, "use_w4a8", False) else ""
            return True, f"{type(kernel).__name__}{rounding}"
    return True, type(holder).__name__


def _format(layer: torch.nn.Module) -> dict[str, Any]:
    """The tensor that torchao made, or the format that vLLM built a compressed-tensors layer for."""
    if is_torchao(getattr(layer, "weight", None)):
        return {"tensor": describe_tensor(layer.weight)}
    holder = getattr(layer, "scheme", None) or layer.quant_method
    name = type(holder).__name__
    if not name.startswith("CompressedTensors"):
        return {}
    if "WNA16" in name:
        return {"weight_bits": holder.num_bits, "group_size": max(0, holder.group_size or 0) or None}
    if "W4A4Fp4" in name:
        return {"weight_bits": 4, "group_size": 16, "activation_type": None if holder.use_a16 else "float"}
    if "W8A8" in name:
        return {"weight_bits": 8, "activation_type": "int" if "Int8" in name else "float"}
    return {}


def _parameters(layer: torch.nn.Module) -> int:
    """Counts a layer's parameters from its shape, as packed weights hold several in each value."""
    if isinstance(layer, VocabParallelEmbedding):
        return layer.num_embeddings_per_partition * layer.embedding_dim
    if isinstance(layer, LinearBase):
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        outputs = getattr(layer, "output_size_per_partition", layer.output_size)
        return inputs * outputs
    config = layer.moe_config
    hidden = config.hidden_dim_unpadded or config.hidden_dim
    width = config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    matrices = 3 if config.is_act_and_mul else 2
    return config.num_local_experts * hidden * width * matrices


def describe_layers(model: torch.nn.Module, is_quantized: bool) -> Iterator[dict[str, Any]]:
    """The fields of a `Layer`, for each linear layer, each block of experts and each table that is quantized."""
    for name, module in model.named_modules():
        is_table = isinstance(module, VocabParallelEmbedding) and _kernel(module)[0]
        if is_table or isinstance(module, LinearBase | RoutedExperts):
            table = "head" if isinstance(module, ParallelLMHead) else "embeddings"
            quantized, kernel = _kernel(module)
            yield {
                "name": name.removesuffix(".base_layer"),  # as LoRA calls it
                "is_experts": isinstance(module, RoutedExperts),
                "table": table if is_table else None,
                "quantized": quantized,
                "kernel": kernel,
                "is_fixed": is_quantized and isinstance(module, LinearBase) and module.quant_config is None,
                "parameters": _parameters(module),
            } | _format(module)


def parameters_by_bits(model: torch.nn.Module) -> dict[float, int]:
    """How many of the whole model's parameters are quantized, by the bits that each takes with its scales."""
    counts: Counter[float] = Counter()
    for layer in model.modules():
        if not (isinstance(layer, LinearBase | RoutedExperts) and _kernel(layer)[0]):
            continue
        if isinstance(layer, LinearBase):
            held = _parameters(layer)
            whole = layer.input_size * layer.output_size
        else:
            config = layer.moe_config
            matrices = (3 if config.is_act_and_mul else 2) * config.num_local_experts
            held = matrices * config.hidden_dim * config.intermediate_size_per_partition  # with a kernel's padding
            whole = _parameters(layer) * config.tp_size * config.ep_size
        stored = sum(tensor.nbytes for name, tensor in layer.named_parameters(recurse=False) if "bias" not in name)
        counts[round(_bits_once_loaded(layer.quant_method) or 8 * stored / held, 4)] += whole
    return dict(counts)


def _bits_once_loaded(method: Any) -> float | None:
    """The bits of a weight, if the method is one of those that quantize only as the weights arrive."""
    from vllm.model_executor.layers.quantization.online import base

    for format, method_class in [*base._ONLINE_LINEAR_METHODS.items(), *base._ONLINE_MOE_METHODS.items()]:
        if type(method) is method_class:
            bits = 4 if format.dtype == torch.uint8 else 8  # FP4 is packed two to a byte
            rows, columns = format.scale.group_shape  # negative for a whole row or tensor
            return bits + (8 * format.scale.dtype.itemsize / (rows * columns) if min(rows, columns) > 0 else 0)
    return None


def torchao_configs(model: torch.nn.Module, quantization: dict[str, Any]) -> dict[str, Any]:
    """The config, or None, that vLLM would give each linear layer that it can quantize."""
    from vllm.model_executor.layers.quantization.torchao import TorchAOConfig

    reader = TorchAOConfig.from_config(copy.deepcopy(quantization))  # it adds to the list of layers to leave
    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase) and layer.quant_config]
    methods = {layer.prefix: reader.get_quant_method(layer, layer.prefix) for layer in layers}
    return {
        name: method.quant_config.torchao_config if hasattr(method, "quant_config") else None
        for name, method in methods.items()
    }
