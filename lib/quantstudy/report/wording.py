"""This module writes numbers, lists and tables for people: on the page, in the terminal, in Markdown and in LaTeX."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis.accuracy import WIDEST_SHOWN
from quantstudy.config.tasks import BUILTIN_CHAT, LAST_WORD, LOG, PERPLEXITY

MISSING = "–"
TOO_WIDE = "too uncertain"
GRADES = {
    "shown": "within budget",
    "no-loss-found": "within budget where tested",
    "open": "undecided",
    "outside": "outside budget",
    "unchecked": "not checked",
}

_WIDEST_RATIO = 4  # of an interval's two ends
_TASKS = {
    LOG: "your requests",
    BUILTIN_CHAT: "the built-in requests",
    PERPLEXITY: "the built-in perplexity task",
    LAST_WORD: "the built-in last-word task",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "×": r"$\times$"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "∞": r"$\infty$", "−": "$-$", MISSING: "--"}


def number(value: float, signed: bool = False) -> str:
    """Writes three significant digits, without an exponent for anything of ordinary size."""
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
    if interval.low == interval.high:
        return ""
    low, high = (in_unit(end, unit, signed).rstrip("×%") for end in (interval.low, interval.high))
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
    return f"{leading} and {names[-1]}" if leading else names[-1]


def as_markdown(text: object) -> str:
    """Escapes the text, so that it stays text."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(text))


def markdown_table(table: pd.DataFrame) -> str:
    rows = [list(map(as_markdown, table.columns)), ["---"] * len(table.columns), *table.map(as_markdown).to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@dataclass(frozen=True)
class Cell:
    """A figure as text, with the number that it sorts by."""

    text: str
    number: float
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


def exact(values: pd.Series, form: Callable[[Any], str]) -> pd.Series:
    """Turns numbers that have no interval into a column of cells."""
    cells = [Cell(form(value), float(value)) if pd.notna(value) else math.nan for value in values]
    return pd.Series(cells, index=values.index, dtype=object)


def estimated(rows: pd.DataFrame, by_mode: bool = True, signed: bool = False) -> pd.Series:
    """Turns rows of `Results.figures` into a column of cells, by variant or by scheme."""
    cells = [
        Cell(TOO_WIDE, math.nan)
        if is_too_wide(row, row.unit)
        else Cell(in_unit(row.value, row.unit, signed), row.value, bounds(row, row.unit, signed))
        for row in rows.itertuples()
    ]
    return pd.Series(cells, index=rows.set_index(["scheme", "mode"] if by_mode else "scheme").index, dtype=object)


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


class Table(pd.DataFrame):
    """A data frame whose figures keep their intervals. Rows and columns that are taken from it are one too."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def to_latex(self, buf: Any = None, **options: Any) -> str | None:
        """Writes the table for the package booktabs, with each interval under its figure."""
        plain = pd.DataFrame(self).map(_latex_cell).rename(columns=_latex_heading)
        aligned = "".join("r" if any(isinstance(cell, Cell) for cell in self[name]) else "l" for name in self)
        return plain.to_latex(buf, **{"index": False, "column_format": aligned} | options)

    def to_markdown(self, buf: Any = None) -> str | None:
        text = markdown_table(pd.DataFrame(self))
        if buf is None:
            return text
        Path(buf).write_text(f"{text}\n", encoding="utf-8")
        return None


def _escaped(text: object) -> str:
    return re.sub(r"[&%$#_{}\\~^×<>|∞−–]", lambda found: _LATEX.get(found[0], rf"\{found[0]}"), str(text))


def _latex_cell(cell: object) -> str:
    if not (isinstance(cell, Cell) and cell.interval):
        return _escaped(cell)
    lines = rf"{_escaped(cell.text)}\\[-0.6ex]\tiny {_escaped(cell.interval)}"
    return r"\begin{tabular}[t]{@{}r@{}}" + lines + r"\end{tabular}"


def _latex_heading(name: str) -> str:
    lines = r"\\".join(map(_escaped, re.split(r"(?<=:) | (?=\()", name)))
    return rf"\shortstack{{{lines}}}"
