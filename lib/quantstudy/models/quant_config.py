"""What a checkpoint that someone else quantized says of itself, in its `quantization_config`."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

_UNQUANTIZED_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules", "exclude_modules")


def format_of(config: dict[str, Any]) -> str:
    """The name of the checkpoint's format, such as `awq` or `compressed-tensors`."""
    if method := config.get("quant_method"):
        return str(method).lower()
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    if is_bitsandbytes:
        return "bitsandbytes"
    return "compressed-tensors" if "config_groups" in config else "foreign"


def from_side_file(settings: dict[str, Any]) -> dict[str, Any]:
    """The config in a file of AutoAWQ's or AutoGPTQ's own, in the words that config.json would have."""
    if "w_bit" not in settings:
        return {"quant_method": "gptq"} | settings
    return {"quant_method": "awq", "bits": settings["w_bit"], "group_size": settings.get("q_group_size")} | settings


def weight_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings for weights in each of a compressed-tensors checkpoint's `config_groups`."""
    config_groups = config.get("config_groups") or {}
    return [group.get("weights") or {} for group in config_groups.values() if isinstance(group, dict)]


def bits_of(config: dict[str, Any]) -> float | None:
    """The bits of a weight in the widest layers, or None if the config does not say."""
    name = format_of(config)
    if name == "bitsandbytes":
        return 8 if config.get("load_in_8bit") else 4.5
    stated = config.get("bits") or max((weights.get("num_bits", 0) for weights in weight_settings(config)), default=0)
    if stated:
        return float(stated)
    settings = config | (config.get("quantization") or {})
    type_names = f"{name} {settings.get('quant_type', '')} {settings.get('quant_algo', '')}".lower()
    return bits_in_name(type_names)


def bits_in_name(name: str) -> float | None:
    """The bits of a weight by a format's name, such as W4A16, FP8_DYNAMIC or Int8WeightOnlyConfig."""
    name = name.lower()
    for pattern in (r"w(\d+)a", r"(?:int|fp|float)(\d+)weight", r"(?:int|fp|float)(4)", r"(?:int|fp|float)(\d+)"):
        if found := re.search(pattern, name):
            return int(found[1])
    return None


def microscaling_bits(config: dict[str, Any]) -> float | None:
    """The bits of a weight in FP4, with its share of an 8-bit scale. None for other formats."""
    settings = config | (config.get("quantization") or {})
    names = f"{format_of(config)} {settings.get('format', '')} {settings.get('quant_algo', '')}".lower()
    if "mxfp4" in names:
        return 4 + 8 / 32
    return 4 + 8 / 16 if "nvfp4" in names else None


def leaves_unquantized(config: dict[str, Any], layer: str) -> bool:
    """Whether the checkpoint lists the layer among those that it left alone, in any format's way."""
    settings = config | (config.get("quantization") or {})
    for pattern in (str(pattern) for key in _UNQUANTIZED_KEYS for pattern in settings.get(key) or []):
        if pattern.startswith("re:"):
            if re.match(pattern.removeprefix("re:"), layer):
                return True
        elif fnmatch.fnmatchcase(f".{layer}.", f"*.{pattern}.*"):
            return True
    return False


def group_size_of(config: dict[str, Any]) -> int | None:
    """The largest group size, or None if the weights are not quantized in groups."""
    sizes = [config.get("group_size"), *(weights.get("group_size") for weights in weight_settings(config))]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def describe_quantization(config: dict[str, Any], layer_bits: Iterable[float] = ()) -> str:
    """A checkpoint's label. `layer_bits` are those of the layers that vLLM builds for it, which can be mixed."""
    parts = [f"{format_of(config)} checkpoint"]
    widths = sorted({int(bits) for bits in layer_bits})
    if len(widths) > 1:
        return f"{parts[0]}, {' and '.join(f'{width}-bit' for width in widths)} weights"
    if bits := bits_of(config):
        parts.append(f"{int(bits)}-bit weights")
    if group_size := group_size_of(config):
        parts.append(f"groups of {group_size}")
    return ", ".join(parts)
