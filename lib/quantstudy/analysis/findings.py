"""The results in a few sentences, each of which claims only what its interval supports."""

import math
from typing import Any

import pandas as pd

from quantstudy.analysis.results import Results
from quantstudy.runs.records import Metric, TaskScore


def number(value: float, signed: bool = False) -> str:
    """Three significant digits, without an exponent for anything of ordinary size."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else str(value)
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:{'+' if signed and value else ''},.{min(decimals, 5)}f}" if abs(value) < 1e9 else f"{value:.2e}"


def with_interval(row: Any, signed: bool = False) -> str:
    times = "×" if row.unit == "x" else ""
    value, low, high = (f"{each:.2f}" if times else number(each, signed) for each in (row.value, row.low, row.high))
    basis = f", {row.basis}" if row.basis in ("chained", "unpaired") else ""
    return f"{value}{times} (no interval)" if math.isnan(row.low) else f"{value}{times} ({low} to {high}{basis})"


def name_some(names: list[str], most: int = 4) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _variants(rows: pd.DataFrame, among: pd.DataFrame) -> str:
    """A scheme goes by its name alone when all its modes are meant."""
    names = []
    for scheme, own in rows.groupby("scheme", sort=False):
        is_whole = len(own) == (among["scheme"] == scheme).sum()
        names += [str(scheme)] if is_whole else [f"{scheme} ({mode})" for mode in own["mode"]]
    return name_some(names)


def speed_finding(results: Results, workload: str) -> str:
    rows = results.pick(workload, "speedup")
    if rows.empty:
        return f"{workload}: no scheme could be compared with a reference"
    faster, slower = rows[rows["low"] > 1], rows[rows["high"] < 1]
    if not faster.empty:
        most = faster["value"].max()
        return f"{workload}: faster than {results.reference} with {_variants(faster, rows)}, by up to {most:.2f}×"
    if not slower.empty:
        return f"{workload}: nothing clearly beats {results.reference}; slower with {_variants(slower, rows)}"
    return f"{workload}: no clear difference from {results.reference}"


def compile_finding(results: Results) -> str:
    rows = results.figures[results.figures["metric"] == "compile_speedup"]
    helps, hurts = int((rows["low"] > 1).sum()), int((rows["high"] < 1).sum())
    if not helps + hurts:
        return "torch.compile makes no clear difference"
    return f"torch.compile clearly helps in {helps} of {len(rows)} comparisons, and hurts in {hurts or 'none'}"


def accuracy_finding(results: Results, task: TaskScore, metric: Metric) -> str:
    rows = results.pick(task.task, f"delta_{metric.name}")
    if rows.empty or metric.higher_is_better is None:
        return f"{task.task}: {metric.name} on {len(task.items)} items"
    worse = rows[rows["high"] < 0] if metric.higher_is_better else rows[rows["low"] > 0]
    if worse.empty:
        return f"{task.task}: no clear loss in {metric.name} on {len(task.items)} items"
    level = abs(metric.value)
    losses = [f"{row.scheme} ({row.value / level:+.1%})" if level else row.scheme for row in worse.itertuples()]
    return f"{task.task}: {metric.name} is clearly worse with {name_some(losses)}"


def size_finding(results: Results) -> str:
    sizes = measured_sizes(results)
    smallest = sizes.idxmin()
    if results.reference not in sizes or smallest == results.reference:
        return f"{smallest} has the smallest weights"
    share = sizes[smallest] / sizes[results.reference]
    return f"{smallest} has the smallest weights, {share:.0%} of {results.reference}'s"


def measured_sizes(results: Results) -> pd.Series:
    measured = results.variants[results.variants["status"] == "measured"]
    return measured.groupby("scheme", sort=False)["weight_bytes"].first().astype(float)


def leading_metrics(results: Results, most: int = 6) -> list[tuple[TaskScore, Metric]]:
    """The first metric of each task. A group stands for its members."""
    pairs = results.task_metrics()
    members = {item.partition("/")[0] for task, _ in pairs for item in task.items if "/" in item}
    firsts = {task.task: (task, metric) for task, metric in reversed(pairs) if task.task not in members}
    return list(reversed(firsts.values()))[:most]


def all_findings(results: Results) -> list[str]:
    timed = dict.fromkeys(block.workload for block in results.blocks)
    findings = [speed_finding(results, workload) for workload in timed if not results.pick(workload, "speedup").empty]
    if (results.figures["metric"] == "compile_speedup").any():
        findings.append(compile_finding(results))
    findings += [accuracy_finding(results, task, metric) for task, metric in leading_metrics(results)]
    return findings + ([size_finding(results)] if len(measured_sizes(results)) > 1 else [])
