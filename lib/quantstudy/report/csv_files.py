"""The run's figures for programs and spreadsheets."""

from typing import Any

from quantstudy.analysis.frames import Results


def csv_files(results: Results) -> dict[str, str]:
    variants = results.variants.assign(compiled=results.variants["compiled"].map({True: "true", False: "false"}))
    files = {}
    for name, frame in [("results.csv", results.figures), ("variants.csv", variants)]:
        texts = {column: frame[column].map(_as_text) for column in frame.select_dtypes(exclude="number")}
        files[name] = frame.assign(**texts).to_csv(index=False, lineterminator="\n")
    return files


def _as_text(cell: Any) -> Any:
    """Quotes a name such as `=cmd()`, which a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
