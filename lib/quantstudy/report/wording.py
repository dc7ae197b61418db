"""Numbers and lists as the report and the terminal write them."""

import math
from typing import Any


def number(value: float, signed: bool = False) -> str:
    """Three significant digits, without an exponent for anything of ordinary size."""
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if abs(value) >= 1e9:
        return f"{value:.2e}"
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    sign = "+" if signed and value else ""
    return f"{value:{sign},.{min(decimals, 6)}f}"


def in_unit(value: float, unit: str, signed: bool = False) -> str:
    if unit == "count" and math.isfinite(value):
        return f"{value:,.0f}"
    if unit not in ("x", "%", "share") or not math.isfinite(value):
        return number(value, signed)
    sign = "+" if signed and value else ""
    if unit == "x":
        return f"{value:{sign}.2f}×"
    percent = 100 * value if unit == "share" else value
    return f"{percent:{sign}.1f}%"


def bounds(interval: Any, unit: str = "", signed: bool = False) -> str:
    if math.isnan(interval.low):
        return "no interval"
    if interval.low == interval.high:  # as where both ends need as many replicas
        return ""
    low, high = (in_unit(end, unit, signed).rstrip("×%") for end in (interval.low, interval.high))
    basis = getattr(interval, "basis", "")
    return f"{low} to {high}" + (f", {basis}" if basis in ("chained", "unpaired") else "")


def with_interval(interval: Any, unit: str = "") -> str:
    value = in_unit(interval.value, unit)
    ends = bounds(interval, unit)
    return f"{value} ({ends})" if ends else value


def name_some(names: list[str], most: int = 4) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    leading = ", ".join(names[:-1])
    return f"{leading} and {names[-1]}" if leading else names[-1]
