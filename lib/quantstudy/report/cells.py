"""Tables for people, whose cells keep their numbers for sorting."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from quantstudy.report.wording import bounds, in_unit

MISSING = "–"


@dataclass(frozen=True)
class Cell:
    """A figure as text, with the number that it sorts by."""

    text: str
    number: float
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


def exact(values: pd.Series, form: Callable[[Any], str]) -> pd.Series:
    cells = [Cell(form(value), float(value)) if pd.notna(value) else math.nan for value in values]
    return pd.Series(cells, index=values.index, dtype=object)


def estimated(rows: pd.DataFrame, by_mode: bool = True, signed: bool = False) -> pd.Series:
    """Rows of `Results.figures` as cells, by variant or by scheme."""
    cells = [
        Cell(f"at least {in_unit(row.value, row.unit)}", row.value)
        if row.basis == "at least"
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
