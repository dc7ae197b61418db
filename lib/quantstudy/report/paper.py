"""Tables that go into a paper, with their intervals."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.errors import BadInputError, suggest
from quantstudy.report.cells import MISSING, Cell
from quantstudy.report.summary import markdown_table
from quantstudy.report.tables import bench_table, overview_table

_KINDS = {"overview": overview_table, "bench": bench_table}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "×": r"$\times$"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "∞": r"$\infty$", "−": "$-$", MISSING: "--"}


class Table(pd.DataFrame):
    """A data frame whose figures keep their intervals. Rows and columns that are taken from it are one too."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def to_latex(self, buf: Any = None, **options: Any) -> str | None:
        """Each interval stands under its figure. It needs the package booktabs."""
        plain = pd.DataFrame(self).map(_latex_cell).rename(columns=_latex_heading)
        aligned = "".join("r" if any(isinstance(cell, Cell) for cell in self[name]) else "l" for name in self)
        return plain.to_latex(buf, **{"index": False, "column_format": aligned} | options)

    def to_markdown(self, buf: Any = None) -> str | None:
        text = markdown_table(pd.DataFrame(self))
        if buf is None:
            return text
        Path(buf).write_text(f"{text}\n", encoding="utf-8")
        return None


def table_of(runs: dict[str, Results], kind: str) -> Table:
    """Of several runs, each row also has its model and, where that is not enough, its run and its machine."""
    if kind not in _KINDS:
        raise BadInputError(f"There is no table `{kind}`. {suggest(kind, _KINDS)}")
    tables = [_KINDS[kind](results) for results in runs.values()]
    labels = {
        "model": [Path(results.study.model).name for results in runs.values()],
        "run": list(runs),
        "machine": [results.machine.describe() for results in runs.values()],
    }
    is_shown = {
        "model": len(runs) > 1,
        "run": len(set(labels["model"])) < len(runs),
        "machine": len(set(labels["machine"])) > 1,
    }
    shown = [name for name in labels if is_shown[name]]
    joined = pd.concat(
        [table.assign(**{name: labels[name][at] for name in shown}) for at, table in enumerate(tables)],
        ignore_index=True,
    )
    return Table(joined[[*shown, *joined.columns.drop(shown)]].fillna(MISSING))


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
