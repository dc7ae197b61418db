"""Quantities as people read them."""

GB = 10**9
MB = 10**6


def format_bytes(count: float) -> str:
    if count >= 10 * GB:
        return f"{count / GB:.0f} GB"
    if count >= GB:
        return f"{count / GB:.1f} GB"
    return f"{count / MB:.0f} MB" if count >= 10 * MB or count == 0 else f"{count / MB:.2g} MB"


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def format_clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02d}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
