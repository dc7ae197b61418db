"""This module writes numbers, lists and tables for people: on the page, in the terminal, in Markdown and in LaTeX."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from quantstudy.analysis.accuracy import WIDEST_SHOWN
from quantstudy.analysis.closeness import NEAR_IDENTICAL
from quantstudy.config.tasks import BUILTIN_CHAT, LAST_WORD, LOG, PERPLEXITY

MISSING = "–"
GRADES = {
    "shown": "within budget",
    "no-loss-found": "within budget where tested",
    "open": "undecided",
    "outside": "outside budget",
    "unchecked": "not checked",
}

_UNIT_FORMATS = {"count": "{:,.0f}", "x": "{:.2f}×", "%": "{:.1f}%", "share": "{:.1%}"}
_WIDEST_RATIO = 4  # of an interval's two ends
_TASKS = {
    LOG: "your requests",
    BUILTIN_CHAT: "the built-in requests",
    PERPLEXITY: "the built-in perplexity task",
    LAST_WORD: "the built-in last-word task",
}


def number(value: float) -> str:
    """Writes three significant digits, without an exponent for anything of ordinary size."""
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if abs(value) >= 1e9:
        return f"{value:.2e}"
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(decimals, 6)}f}"


def in_unit(value: float, unit: str) -> str:
    if unit not in _UNIT_FORMATS or not math.isfinite(value):
        return number(value)
    return _UNIT_FORMATS[unit].format(value)


def bounds(interval: Any, unit: str = "") -> str:
    if math.isnan(interval.low):
        return "no interval"
    if interval.low == interval.high:
        return ""
    low, high = (in_unit(end, unit).rstrip("×%") for end in (interval.low, interval.high))
    return f"{low} to {high}"


def with_interval(interval: Any, unit: str = "") -> str:
    value = in_unit(interval.value, unit)
    ends = bounds(interval, unit)
    return f"{value} ({ends})" if ends else value


def is_too_wide(interval: Any, unit: str) -> bool:
    """Whether a figure is known too roughly to act on. Then only results.csv has it."""
    if unit in ("%", "share"):
        return (interval.high - interval.low) * (100 if unit == "share" else 1) > WIDEST_SHOWN
    return unit in ("x", "nats") and interval.high > _WIDEST_RATIO * interval.low > 0


def describe_task(name: str) -> str:
    return _TASKS.get(name, name)


def name_some(names: list[str], most: int = 4) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    leading = ", ".join(names[:-1])
    return f"{leading} and {names[-1]}" if leading else "".join(names)


def as_markdown(text: object) -> str:
    """Escapes the text, so that it stays text."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(text))


def markdown_table(table: pd.DataFrame) -> str:
    rows = [list(map(as_markdown, table.columns)), ["---"] * len(table.columns), *table.map(as_markdown).to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@functools.total_ordering
@dataclass(frozen=True)
class Cell:
    """A figure as text, which sorts, compares and converts as its number. One without a number sorts last."""

    text: str
    number: float
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text

    def __float__(self) -> float:
        return float(self.number)

    def __lt__(self, other: "Cell | float") -> bool:
        return (math.isnan(self.number), self.number) < (math.isnan(float(other)), float(other))


def exact(values: pd.Series, form: Callable[[Any], str]) -> pd.Series:
    """Turns numbers that have no interval into a column of cells."""
    cells = [Cell(form(value), float(value)) if pd.notna(value) else math.nan for value in values]
    return pd.Series(cells, index=values.index, dtype=object)


def estimated(rows: pd.DataFrame, by_mode: bool = True) -> pd.Series:
    """Turns rows of `Results.figures` into a column of cells, by variant or by scheme."""
    index = rows.set_index(["scheme", "mode"] if by_mode else "scheme").index
    return pd.Series(map(_cell, rows.itertuples()), index=index, dtype=object)


def _cell(row: Any) -> Cell:
    if not is_too_wide(row, row.unit):
        return Cell(in_unit(row.value, row.unit), row.value, bounds(row, row.unit))
    if row.unit == "nats" and row.high < NEAR_IDENTICAL:  # a divergence that is surely tiny needs no more precision
        return Cell(f"under {number(row.high)}", row.high)
    return Cell("too uncertain", math.nan)


def side_by_side(columns: dict[str, pd.Series], index: pd.Index) -> pd.DataFrame:
    """Joins columns into a table, without empty columns and rows. A column by scheme repeats for each mode."""
    filled = {}
    for name, column in columns.items():
        if column.notna().any():
            labels = index if column.index.nlevels == index.nlevels else index.get_level_values(0)
            filled[name] = column.reindex(labels).set_axis(index)
    if not filled:
        return pd.DataFrame()
    return pd.DataFrame(filled, dtype=object).dropna(how="all").fillna(MISSING).reset_index()
