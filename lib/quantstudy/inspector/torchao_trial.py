"""A trial applies a torchao config to small layers, as vLLM will, to learn what it needs and what it makes."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.core.config import config_from_dict, config_to_dict
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import quantize_

from quantstudy.models.shape import Linear, served_names, within_stack
from quantstudy.schemes.scheme import Reach, Weights
from quantstudy.schemes.torchao import UNREADABLE
from quantstudy.vllm_plugin import pretended_gpu
from quantstudy.vllm_plugin.patches import allow_torchao_cpu_int4
from quantstudy.vllm_plugin.worker_metrics import describe_tensor, is_torchao, tensor_bytes

_LARGEST_BLOCK = 128  # of rows that share scales or a tile, so a layer cut to this divides as the whole one does


class _WithoutCuda(TorchDispatchMode):
    """Gives an operator that only CUDA has a result of the right shape."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is not torch.ops.aten._convert_weight_to_int4pack.default:
            return operator(*args, **kwargs or {})
        values, tiles = args
        return torch.zeros_like(operator(values.to("meta"), tiles), device="cpu")


@contextlib.contextmanager
def on_planned_device() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._inductor.config.patch(torch._inductor.config.get_config_copy()))  # torchao sets it
        if pretended_gpu.gpus:
            capability = pretended_gpu.gpus[0].capability
            stack.enter_context(mock.patch.object(torch.cuda, "is_available", lambda: True))
            stack.enter_context(mock.patch.object(torch.cuda, "get_device_capability", lambda device=0: capability))
            stack.enter_context(mock.patch.object(torch.version, "cuda", torch.version.cuda or "13.0"))
            stack.enter_context(_WithoutCuda())
        yield


def read_config(config: dict[str, Any]) -> Any:
    allow_torchao_cpu_int4()
    try:
        return config_from_dict(config)
    except Exception as error:
        raise ValueError(f"{UNREADABLE}: {str(error).partition(' in any of')[0]}") from error


def reach_of(weights: Weights, tensor_parallel: int) -> Reach:
    """The size and kind of each quantized layer. Raises a ValueError for a config that would not be served."""
    shape = weights.source.shape
    served = served_names(shape)
    bits: dict[str, float] = {}
    tensors: dict[str, str] = {}
    for part in weights.parts:
        config = read_config(part.config)
        for linear in (linear.only(part.layers) for linear in shape.linears):
            if linear.count:
                layer_bits, tensor = _try(config, linear, served[linear.names[0]], weights, tensor_parallel)
                bits |= dict.fromkeys(linear.names, layer_bits)
                tensors |= {within_stack(served[name]): tensor for name in linear.names}
    return Reach(bits=bits, tensors=tensors)


def _try(config: Any, linear: Linear, served_as: str, weights: Weights, tensor_parallel: int) -> tuple[float, str]:
    """Quantizes a few rows of a layer and then twice as many. Returns the bits of a weight, and the kind of tensor."""
    inputs, outputs = linear.shard(tensor_parallel)
    rows = outputs % _LARGEST_BLOCK + _LARGEST_BLOCK
    layer = f"{linear.short_name}, which is {inputs} wide{' on each device' if inputs != linear.inputs else ''}"
    try:
        with on_planned_device():
            single, double = (_quantized(config, inputs, count, weights.dtype) for count in (rows, 2 * rows))
            if is_torchao(single):
                _use_as_vllm_does(single, double, weights)
    except Exception as error:
        said = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"torchao cannot apply {type(config).__name__} to {layer}: {said}") from error
    if not is_torchao(single):
        raise ValueError(f"{type(config).__name__} would leave {layer}, unquantized")
    growth = tensor_bytes(double) - tensor_bytes(single)
    rows_share_scales = growth != tensor_bytes(single)
    if rows_share_scales and weights.load != "on-the-fly" and served_as != linear.names[0]:
        raise ValueError(
            f"The rows of {linear.short_name} share their scales, and as vLLM joins saved layers into "
            f"{served_as.rpartition('.')[2]} each overwrites those of the others"
        )
    whole = tensor_bytes(single) + growth * (outputs - rows) / rows
    return 8 * whole / (inputs * outputs), describe_tensor(single)


def _quantized(config: Any, inputs: int, outputs: int, dtype: str) -> Any:
    layers = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias=False, dtype=getattr(torch, dtype)))
    quantize_(layers.requires_grad_(False), config)
    return layers[0].weight


def _use_as_vllm_does(single: Any, double: Any, weights: Weights) -> None:
    outputs, inputs = single.shape
    if weights.load == "checkpoint":
        flatten_tensor_state_dict({"layer.weight": single})
    if weights.load != "on-the-fly" and tensor_bytes(double) == 2 * tensor_bytes(single):
        double.data.narrow(0, outputs, outputs).copy_(single.narrow(0, 0, outputs).narrow(1, 0, inputs))
    if not pretended_gpu.gpus:
        torch.nn.functional.linear(torch.ones(2, inputs, dtype=single.dtype), single)


def check_names(model: torch.nn.Module, quantization: dict[str, Any], weights: Weights) -> None:
    """Refuses a config by which vLLM would give a layer of its own `model` something else than torchao does."""
    from quantstudy.vllm_plugin.layers import torchao_configs

    served = served_names(weights.source.shape)
    asked = {layer: config_to_dict(read_config(part.config)) for part in weights.parts for layer in part.layers}
    read = {within_stack(name): config for name, config in torchao_configs(model, quantization).items()}
    for layer, fused in served.items():
        if within_stack(fused) not in read and not (layer in asked and weights.recipe):
            continue  # vLLM has another name for it, and the proof is left to judge
        config = read.get(within_stack(fused))
        if (config and config_to_dict(config)) != asked.get(layer):
            piece, whole = (name.rpartition(".")[2] for name in (layer, fused))
            if piece == whole:
                raise ValueError(f"vLLM does not read its config as torchao does for {layer}")
            raise ValueError(f"Its config names {piece} and not {whole}, which vLLM fuses that into and looks for")
