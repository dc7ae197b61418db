"""This module makes tables for a paper, which are data frames that write themselves in LaTeX and in Markdown."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.report.wording import MISSING, Cell, markdown_table

_LABELS = ("model", "run", "machine", "scheme", "mode", "workload")  # which say what a row is about
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "×": r"$\times$"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "∞": r"$\infty$", "−": "$-$", MISSING: "--"}
# In points, at the size of a footnote in a document of 10 or 11 points. A character's is generous for a mean.
_PAGE_WIDTH = 470
_CHARACTER = 4.6
_TINY_CHARACTER = 3.4
_COLUMN_GAP = 8


class Table(pd.DataFrame):
    """A data frame whose figures keep their intervals. Rows and columns that are taken from it are one too."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def _repr_html_(self) -> str | None:
        return pd.DataFrame(self).fillna(MISSING)._repr_html_()

    def to_latex(
        self, buf: Any = None, columns: list[str] | None = None, width: float = _PAGE_WIDTH, **options: Any
    ) -> str | None:
        """Writes the table for the package booktabs, with each interval under its figure.

        Columns that would pass `width` points go on in a further table below. `options` are those of pandas.
        """
        is_labelled = any(name in _LABELS for name in self.index.names)  # as after `set_index`
        table = pd.DataFrame(self.reset_index() if is_labelled else self)
        table = table[columns] if columns else table
        parts = [_in_latex(part, options) for part in _parts_within(table, width)]
        return _written(
            "{\\footnotesize\\setlength{\\tabcolsep}{4pt}\n" + "\\par\\medskip\n".join(parts) + "\\par}\n", buf
        )

    def to_markdown(self, buf: Any = None) -> str | None:
        return _written(markdown_table(pd.DataFrame(self).fillna(MISSING)) + "\n", buf)


def _written(text: str, buf: Any) -> str | None:
    """Returns the text, or writes it to a path or an open file."""
    if buf is None:
        return text
    if hasattr(buf, "write"):
        buf.write(text)
    else:
        Path(buf).expanduser().write_text(text, encoding="utf-8")
    return None


def _parts_within(table: pd.DataFrame, width: float) -> Iterator[pd.DataFrame]:
    """Deals the columns out to tables of that width. Each has the labels, and only the rows that it has figures of."""
    labels = [name for name in table if name in _LABELS]
    room = width - sum(_width_of(table[name]) for name in labels)
    parts: list[list[str]] = [[]]
    for name in (name for name in table if name not in labels):
        if parts[-1] and sum(_width_of(table[each]) for each in [*parts[-1], name]) > room:
            parts.append([])
        parts[-1].append(name)
    for part in parts:
        yield _without_repeats(table.dropna(subset=part, how="all")[labels + part], labels) if parts[1:] else table


def _without_repeats(table: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """A scheme's accuracy is the same in the rows of all its modes."""
    once = table.drop(columns="mode", errors="ignore").drop_duplicates()
    others = [name for name in labels if name != "mode"]
    return once if others and len(once) < len(table) and not once.duplicated(others).any() else table


def _width_of(column: pd.Series) -> float:
    texts = [cell.text if isinstance(cell, Cell) else str(cell) for cell in column] + _heading_lines(column.name)
    intervals = [cell.interval for cell in column if isinstance(cell, Cell)]
    widths = [_CHARACTER * len(text) for text in texts] + [_TINY_CHARACTER * len(text) for text in intervals]
    return max(widths) + _COLUMN_GAP


def _in_latex(table: pd.DataFrame, options: dict[str, Any]) -> str:
    plain = table.map(_latex_cell).rename(columns=_latex_heading)
    aligned = "".join("r" if any(isinstance(cell, Cell) for cell in table[name]) else "l" for name in table)
    text = plain.to_latex(**{"index": False, "column_format": aligned} | options)
    # A float resets the size of the text, so that is set again within it.
    return text.replace("\\begin{tabular}{", "\\noindent\\footnotesize\\begin{tabular}{", 1)


def _escaped(text: object) -> str:
    return re.sub(r"[&%$#_{}\\~^×<>|∞−–]", lambda found: _LATEX.get(found[0], rf"\{found[0]}"), str(text))


def _latex_cell(cell: object) -> str:
    if not (isinstance(cell, Cell) and cell.interval):
        return _escaped(MISSING if isinstance(cell, float) and math.isnan(cell) else cell)
    lines = rf"{_escaped(cell.text)}\\[-0.6ex]\tiny {_escaped(cell.interval)}"
    return r"\begin{tabular}[t]{@{}r@{}}" + lines + r"\end{tabular}"


def _heading_lines(name: object) -> list[str]:
    return re.split(r"(?<=[:,]) | (?=\()", str(name))


def _latex_heading(name: object) -> str:
    lines = r"\\".join(map(_escaped, _heading_lines(name)))
    return rf"\shortstack{{{lines}}}"
