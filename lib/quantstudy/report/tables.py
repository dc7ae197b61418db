"""The run's figures as tables: two CSV files for programs, and formatted frames for people."""

from typing import Any

import pandas as pd

from quantstudy.analysis.findings import leading_metrics, number, with_interval
from quantstudy.analysis.results import Results
from quantstudy.runs.files import write_atomically
from quantstudy.units import format_bytes


def write_csv_files(results: Results) -> None:
    variants = results.variants.assign(compiled=results.variants["compiled"].map({True: "true", False: "false"}))
    for name, frame in [("results.csv", results.figures), ("variants.csv", variants)]:
        texts = {column: frame[column].map(_as_text) for column in frame.select_dtypes(exclude="number")}
        write_atomically(results.run.folder / name, frame.assign(**texts).to_csv(index=False, lineterminator="\n"))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name such as `=cmd()` as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _cells(rows: pd.DataFrame, keys: list[str], signed: bool = False) -> pd.Series:
    cells = [with_interval(row, signed) for row in rows.itertuples()]
    return rows.assign(cell=cells).set_index(keys)["cell"]


def _side_by_side(columns: dict[str, pd.Series]) -> pd.DataFrame:
    filled = {name: column for name, column in columns.items() if not column.empty}
    return pd.concat(filled, axis=1, sort=False).fillna("–").reset_index() if filled else pd.DataFrame()


def variants_table(results: Results) -> pd.DataFrame:
    rows = [
        {
            "scheme": row.scheme,
            "mode": row.mode,
            "status": row.status,
            "quantized layers": f"{row.quantized_layers} of {row.linear_layers}",
            "of parameters": f"{row.quantized_share:.0%}",
            "kernel": row.kernel,
            "compiled": "yes" if row.compiled else "no",
            "weights": format_bytes(row.weight_bytes),
            "KV cache (tokens)": f"{row.kv_cache_tokens:,}" if pd.notna(row.kv_cache_tokens) else "–",
            "peak memory": format_bytes(row.peak_bytes) if pd.notna(row.peak_bytes) else "–",
            "start-up (s)": f"{row.startup_seconds:.0f}",
        }
        if pd.notna(row.linear_layers)
        else {"scheme": row.scheme, "mode": row.mode, "status": row.status}
        for row in results.variants.itertuples()
    ]
    return pd.DataFrame(rows).fillna("–")


def problems_table(results: Results) -> pd.DataFrame:
    rows = results.variants[results.variants["status"].isin(["skipped", "failed"])]
    reasons = [
        reason.removesuffix(remedy).strip() for reason, remedy in zip(rows["reason"], rows["remedy"], strict=True)
    ]
    return rows.assign(reason=reasons)[["scheme", "mode", "status", "reason", "remedy", "log"]]


def speed_table(results: Results, workload: str) -> pd.DataFrame:
    metrics = {
        "median_ttft_ms": "median TTFT (ms)",
        "median_tpot_ms": "median TPOT (ms)",
        "median_e2el_ms": "median end to end (ms)",
        "request_throughput": "requests/s",
        "output_throughput": "output tokens/s",
        "total_token_throughput": "total tokens/s",
        "energy_per_output_token": "J per output token",
        "speedup": "speedup",
        "compile_speedup": "from compiling",
    }
    return _side_by_side(
        {name: _cells(results.pick(workload, metric), ["scheme", "mode"]) for metric, name in metrics.items()}
    )


def percentiles_table(results: Results, workload: str, kind: str) -> pd.DataFrame:
    names = ["p10", "p25", "p50", "p75", "p90", "p99"]
    return _side_by_side(
        {name: _cells(results.pick(workload, f"{name}_{kind}_ms"), ["scheme", "mode"]) for name in names}
    )


def accuracy_table(results: Results) -> pd.DataFrame:
    tables = []
    for task, metric in results.task_metrics():
        columns = {
            "score": _cells(results.pick(task.task, metric.name), ["scheme"]),
            "change": _cells(results.pick(task.task, f"delta_{metric.name}"), ["scheme"], signed=True),
        }
        if metric is task.metrics[0]:
            columns["answers flipped"] = _cells(results.pick(task.task, "flip_rate"), ["scheme"])
        about = {"task": task.task, "metric": metric.name, "items": len(task.items)}
        cells = _side_by_side(columns)
        tables.append(cells.assign(**about)[[*about, *cells.columns]])
    return pd.concat(tables).fillna("–") if tables else pd.DataFrame()


def summary_table(results: Results) -> pd.DataFrame:
    """Short enough for a terminal: point values of the first two workloads and tasks."""
    table = results.variants[["scheme", "mode", "status"]].copy()

    def add(name: str, rows: pd.DataFrame, keys: list[str]) -> None:
        values = table[keys].merge(rows, on=keys, how="left")["value"]
        if values.notna().any():
            table[name] = [number(value) if pd.notna(value) else "–" for value in values]

    for workload in results.study["workloads"][:2]:
        metric, name = (
            ("median_tpot_ms", "ms/token") if workload["concurrency"] == 1 else ("output_throughput", "tokens/s")
        )
        add(f"{workload['name']} {name}", results.pick(workload["name"], metric), ["scheme", "mode"])
    for task, leading in leading_metrics(results, most=2):
        name = leading.name if leading.name not in table else f"{task.task} {leading.name}"
        add(name, results.pick(task.task, leading.name), ["scheme"])
    table["weights"] = [format_bytes(size) if pd.notna(size) else "–" for size in results.variants["weight_bytes"]]
    return table
