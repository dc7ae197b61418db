"""What a checkpoint that someone else quantized says of itself, in its `quantization_config`."""

from typing import Any


def format_of(config: dict[str, Any]) -> str:
    """The name of the checkpoint's format, such as `awq` or `compressed-tensors`."""
    if method := config.get("quant_method"):
        return str(method).lower()
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else "compressed-tensors"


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
    type_names = f"{name} {config.get('quant_type', '')} {config.get('quantization', '')}".lower()
    for bits in (4, 8):
        if any(f"{kind}{bits}" in type_names for kind in ("int", "fp", "float")):
            return bits
    return None


def group_size_of(config: dict[str, Any]) -> int | None:
    """The largest group size, or None if the weights are not quantized in groups."""
    sizes = [config.get("group_size"), *(weights.get("group_size") for weights in weight_settings(config))]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def describe_quantization(config: dict[str, Any]) -> str:
    parts = [f"{format_of(config)} checkpoint"]
    if bits := bits_of(config):
        parts.append(f"{int(bits)}-bit weights")
    if group_size := group_size_of(config):
        parts.append(f"groups of {group_size}")
    return ", ".join(parts)
