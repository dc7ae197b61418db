"""Runs inside each vLLM worker, and weighs the model before kernels repack it into memory that PyTorch cannot see."""

from typing import Any, NamedTuple

import torch


class Size(NamedTuple):
    values: int
    bytes: int


as_loaded: dict[int, dict[str, Size]] = {}  # by model, of which a draft is a second, and by module


def install() -> None:
    from vllm.model_executor.model_loader import base_loader

    repack = base_loader.process_weights_after_loading

    def weigh_then_repack(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        as_loaded[id(model)] = _weigh(model)
        repack(model, *args, **kwargs)

    base_loader.process_weights_after_loading = weigh_then_repack


def sizes_of(model: torch.nn.Module) -> dict[str, Size]:
    """Each module's own values and bytes, as it was loaded or, if that was not seen, as it is now."""
    now = _weigh(model)
    loaded = as_loaded.get(id(model)) or next(iter(as_loaded.values()), None)  # vLLM may have wrapped the first
    if not loaded:
        return now
    # On the fly, torchao quantizes a layer after the weighing.
    late = {name for name, module in model.named_modules() if is_torchao(getattr(module, "weight", None))}
    # LoRA moves each layer into a wrapper, after the weighing.
    return loaded | {name.removesuffix(".base_layer"): now[name] for name in late}


def draft_bytes() -> int:
    return sum(size.bytes for sizes in list(as_loaded.values())[1:] for size in sizes.values())


def _weigh(model: torch.nn.Module) -> dict[str, Size]:
    """A tied weight counts once."""
    sizes = {}
    seen: set[int] = set()
    for name, module in model.named_modules():
        own = [weight for weight in module.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, own))
        sizes[name] = Size(sum(weight.numel() for weight in own), sum(map(tensor_bytes, own)))
    return sizes


def is_torchao(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao")


def describe_tensor(tensor: Any) -> str:
    """What torchao has made of a weight."""
    words = [type(tensor).__name__]
    if values := getattr(tensor, "target_dtype", None):
        words.append(f"of {str(values).removeprefix('torch.')}")
    if (group := getattr(tensor, "block_size", tensor.shape)[-1]) < tensor.shape[-1]:
        words.append(f"in groups of {group}")
    if getattr(tensor, "act_quant_kwargs", None) or getattr(tensor, "activation_quantization", None):
        words.append("with quantized activations")
    return " ".join(words)


def tensor_bytes(tensor: torch.Tensor) -> int:
    """The size of a weight, with its scales."""
    if is_torchao(tensor):
        part_names = tensor.__tensor_flatten__()[0]
        return sum(tensor_bytes(getattr(tensor, name)) for name in part_names)
    quant_state = getattr(tensor, "bnb_quant_state", {})  # bitsandbytes keeps its scales outside the parameter
    states = quant_state.values() if isinstance(quant_state, dict) else [quant_state]
    scales: list[Any] = [getattr(state, "absmax", state) for state in states]
    return sum(part.numel() * part.element_size() for part in (tensor, *scales))
