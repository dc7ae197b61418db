"""Runs inside each vLLM worker, and measures what only it can: its weights, memory and operators."""

import resource
import time
from typing import Any, NamedTuple

import torch

_PROBE_BYTES = 2**29  # ten times a large GPU's cache
_PROBE_READS = 20  # in each timing
_PYTHON = "Python, between operators"

_peak_before_probe = 0


class Size(NamedTuple):
    values: int
    bytes: int


as_loaded: dict[int, dict[str, Size]] = {}  # by the model's id, then by module. A draft model comes second


def install_weighing() -> None:
    """Patches vLLM to weigh a model before kernels repack it into memory that PyTorch cannot see."""
    from vllm.model_executor.model_loader import base_loader

    repack = base_loader.process_weights_after_loading

    def weigh_then_repack(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        as_loaded[id(model)] = _weigh(model)
        repack(model, *args, **kwargs)

    base_loader.process_weights_after_loading = weigh_then_repack


def sizes_of(model: torch.nn.Module) -> dict[str, Size]:
    """Returns each module's size as it was weighed at loading or, if it was not weighed then, as it is now."""
    now = _weigh(model)
    loaded = as_loaded.get(id(model)) or next(iter(as_loaded.values()), None)  # a wrapped model has another id
    if not loaded:
        return now
    # On the fly, torchao quantizes a layer after the weighing.
    late = {name for name, module in model.named_modules() if is_torchao(getattr(module, "weight", None))}
    # LoRA moves each layer into a wrapper, after the weighing.
    return loaded | {name.removesuffix(".base_layer"): now[name] for name in late}


def draft_bytes() -> int:
    return sum(size.bytes for sizes in list(as_loaded.values())[1:] for size in sizes.values())


def _weigh(model: torch.nn.Module) -> dict[str, Size]:
    """The size of each module without its children. A tied weight counts once."""
    sizes = {}
    seen: set[int] = set()
    for name, module in model.named_modules():
        weights = [weight for weight in module.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, weights))
        sizes[name] = Size(sum(weight.numel() for weight in weights), sum(map(tensor_bytes, weights)))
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


def peak_bytes(device: torch.device) -> int:
    """The most memory that this worker has held on its device, apart from the bandwidth probe's."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(_peak_before_probe, torch.cuda.max_memory_allocated(device))


def gpu_bandwidth(device: torch.device) -> float | None:
    """Measures the bytes that the GPU reads in a second, at best. None if there is no room to try."""
    global _peak_before_probe
    _peak_before_probe = peak_bytes(device)
    try:
        values = torch.ones(_PROBE_BYTES // 4, device=device)
    except torch.OutOfMemoryError:
        return None
    times = []
    for _ in range(5):
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        for _ in range(_PROBE_READS):
            values.sum()
        torch.cuda.synchronize(device)
        times.append((time.perf_counter() - began) / _PROBE_READS)
    del values
    torch.cuda.reset_peak_memory_stats(device)
    return _PROBE_BYTES / min(times)


def operators(profiler: Any, device: torch.device) -> dict[str, tuple[float, int]]:
    """Each operator's own seconds and calls in the last profile. On a GPU, each kernel's."""
    totals: dict[str, tuple[float, int]] = {}
    for event in profiler.key_averages():
        if device.type == "cpu":
            name = _PYTHON if event.is_user_annotation else event.key
            micros = event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            name = event.key
            micros = event.self_device_time_total
        else:
            continue
        seconds, calls = totals.get(name, (0.0, 0))
        totals[name] = (seconds + micros / 1e6, calls + event.count)
    return totals
