"""Quantities as people read them."""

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
