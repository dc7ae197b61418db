"""Quantities as people read them."""

from decimal import ROUND_CEILING, Context

GB = 10**9
MB = 10**6


def format_bytes(count: float) -> str:
    if count >= 10 * GB:
        return f"{count / GB:.0f} GB"
    if count >= GB:
        return f"{count / GB:.1f} GB"
    if count >= 10 * MB or count == 0:
        return f"{count / MB:.0f} MB"
    return f"{count / MB:.2g} MB"


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def format_limit(count: float) -> str:
    """A size as a study takes it, rounded up to four digits, so that the model which it describes is within it."""
    unit, name = (GB, "GB") if count >= GB else (MB, "MB")
    return f"{Context(prec=4, rounding=ROUND_CEILING).divide(round(count), unit).normalize():f}{name}"
