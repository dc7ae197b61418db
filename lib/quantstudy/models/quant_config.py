"""What a checkpoint that someone else quantized says of itself, in its `quantization_config`."""

from typing import Any


def format_of(config: dict[str, Any]) -> str:
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    return str(config.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "compressed-tensors")).lower()


def weight_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of each group of layers in a compressed-tensors checkpoint."""
    return [
        group.get("weights") or {} for group in (config.get("config_groups") or {}).values() if isinstance(group, dict)
    ]


def bits_of(config: dict[str, Any]) -> float | None:
    name = format_of(config)
    if name == "bitsandbytes":
        return 8 if config.get("load_in_8bit") else 4.5
    if stated := config.get("bits") or max(
        (weights.get("num_bits", 0) for weights in weight_settings(config)), default=0
    ):
        return float(stated)
    spelt = f"{name} {config.get('quant_type', '')} {config.get('quantization', '')}".lower()
    return next((bits for bits in (4, 8) if any(f"{kind}{bits}" in spelt for kind in ("int", "fp", "float"))), None)


def group_size_of(config: dict[str, Any]) -> int | None:
    sizes = [config.get("group_size"), *(weights.get("group_size") for weights in weight_settings(config))]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def describe_quantization(config: dict[str, Any]) -> str:
    bits, group_size = bits_of(config), group_size_of(config)
    parts = [
        f"{format_of(config)} checkpoint",
        bits and f"{int(bits)}-bit weights",
        group_size and f"groups of {group_size}",
    ]
    return ", ".join(str(part) for part in parts if part)
