"""The run's figures for programs and spreadsheets."""

from typing import Any

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.analysis.items import items_frame


def csv_files(results: Results) -> dict[str, str]:
    variants = results.variants.assign(compiled=results.variants["compiled"].map({True: "true", False: "false"}))
    return {"results.csv": _as_csv(results.figures), "variants.csv": _as_csv(variants)}


def items_csv(results: Results) -> str:
    """Without the texts, which may be private."""
    return _as_csv(items_frame(results.scores, results.reference))


def _as_csv(frame: pd.DataFrame) -> str:
    texts = {column: frame[column].map(_as_text) for column in frame.select_dtypes(exclude="number")}
    return frame.assign(**texts).to_csv(index=False, lineterminator="\n")


def _as_text(cell: Any) -> Any:
    """Quotes a name such as `=cmd()`, which a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
