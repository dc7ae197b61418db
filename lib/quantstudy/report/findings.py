"""The results in sentences, each of which claims only what its interval supports."""

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.report.ratios import Speedups
from quantstudy.report.wording import in_unit, number
from quantstudy.runs.records import Metric, TaskScore


def variants_finding(results: Results) -> str:
    counts = results.variants["status"].value_counts()
    return f"{counts.get('measured', 0)} of {counts.sum()} variants were measured"


def speed_finding(results: Results, workload: str, speed: Speedups) -> str:
    rows = speed.rows[speed.rows["scheme"].isin(results.candidates) & (speed.rows["scheme"] != results.reference)]
    if rows.empty:
        best = results.pick(workload, "median_e2el_ms").sort_values("value").iloc[0]
        return f"In the {workload} workload, {best['scheme']} ({best['mode']}) answers in {number(best['value'])} ms"
    faster = rows[rows["low"] > 1]
    if faster.empty:
        return f"In the {workload} workload, no scheme is clearly faster than {speed.over}"
    best = faster.loc[faster["value"].idxmax()]
    judgement = results.judgements(results.study.accuracy_budget).get(best["scheme"])
    but = ", but outside the accuracy budget" if judgement and judgement.grade == "outside" else ""
    gain = f"{best['value']:.2f}× as fast as {speed.over}"
    return f"In the {workload} workload, {best['scheme']} ({best['mode']}) is {gain}{but}"


def compile_finding(results: Results) -> str:
    rows = results.figures[results.figures["metric"] == "compile_speedup"]
    helps = int((rows["low"] > 1).sum())
    hurts = int((rows["high"] < 1).sum())
    if not helps and not hurts:
        return "torch.compile makes no clear difference"
    clauses = []
    if helps:
        best = rows.loc[rows[rows["low"] > 1]["value"].idxmax()]
        clauses.append(f"helps {best['scheme']} most, by {best['value']:.2f}× in the {best['workload']} workload")
    if hurts:
        worst = rows.loc[rows[rows["high"] < 1]["value"].idxmin()]
        clauses.append(f"slows {worst['scheme']} to {worst['value']:.2f}× in the {worst['workload']} workload")
    return f"torch.compile {', and '.join(clauses)}"


def accuracy_finding(results: Results, task: TaskScore, metric: Metric) -> str:
    rows = results.pick(task.task, f"recovery_{metric.name}")
    if rows.empty:
        return f"{task.task}: {metric.name} on {len(task.items)} items"
    worse = rows[rows["high"] < 100].sort_values("value")
    if worse.empty:
        return f"On up to {len(task.items):,} items of {task.task}, no scheme shows a clear loss"
    best = rows.loc[rows["value"].idxmax()]
    worst = worse.iloc[0]
    if best["scheme"] == worst["scheme"]:
        return f"On {task.task}, {worst['scheme']} keeps {worst['value']:.1f}%"
    least = f"{worst['scheme']} keeps least, {worst['value']:.1f}%"
    return f"On {task.task}, {best['scheme']} keeps {best['value']:.1f}%, and {least}"


def measured_sizes(results: Results) -> pd.Series:
    measured = results.variants.query("status in ('measured', 'dropped')").dropna(subset="weight_bytes")
    controls = [scheme.name for scheme in results.plan.schemes if scheme.is_control]
    measured = measured[~measured["scheme"].isin(controls)]
    return measured.groupby("scheme", sort=False)["weight_bytes"].first().astype(float)


def size_finding(results: Results) -> str:
    sizes = measured_sizes(results)
    smallest = sizes.idxmin()
    if results.reference not in sizes or smallest == results.reference:
        return f"{smallest} has the smallest weights"
    share = sizes[smallest] / sizes[results.reference]
    return f"{smallest} has the smallest weights, {share:.0%} of {results.reference}'s"


def cause_finding(results: Results) -> str:
    rows = results.figures[results.figures["metric"] == "bandwidth_utilization"]
    if rows.empty:
        return "Each variant's speed comes from its kernel"
    low = in_unit(rows["value"].min(), "share")
    high = in_unit(rows["value"].max(), "share")
    span = low if low == high else f"{low} to {high}"
    return f"Decoding uses {span} of the memory's {number((results.memory_bandwidth or 0) / 1e9)} GB/s"


def problems_finding(results: Results) -> str:
    counts = results.variants["status"].value_counts()
    parts = [f"{counts[status]} {status}" for status in ("skipped", "failed", "dropped") if status in counts]
    return f"Of {counts.sum()} variants, {' and '.join(parts)}" if parts else "No variant was skipped or failed"
