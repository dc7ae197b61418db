"""These charts have a row for each scheme. Each function returns as many as the run has data for, which may be none.

A title claims only what the intervals support.
"""

import itertools
from operator import attrgetter

import numpy as np
import pandas as pd

from quantstudy.analysis.closeness import slice_counts
from quantstudy.analysis.decision import Pick
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.workloads import Workload
from quantstudy.report.advice import GAINS, worst_slice_of
from quantstudy.report.chart import Axis, Chart, Charts, Panel, by_mode, displayed, metric_axis, point_chart, row_chart
from quantstudy.report.curves import attainment_charts, banded_kl_axis
from quantstudy.report.wording import number
from quantstudy.runs.records import Metric, TaskScore, VariantKey
from quantstudy.units import GB, MB, format_bytes

_MOST_TASKS = 8
_MOST_GAINS = 9
_ENDS = ["value", "low", "high"]
_GRADE_SHAPES: dict[str, dict[str, object]] = {
    "may be served": {"marker": "o", "markersize": 7},
    "accuracy unknown": {"marker": "o", "markersize": 7, "markerfacecolor": "white"},
    "outside the budget": {"marker": "X", "markersize": 8},
}
_FIT_SHAPES = {"fits": _GRADE_SHAPES["may be served"], "too large": _GRADE_SHAPES["accuracy unknown"]}


def gain_chart(results: Results, pick: Pick) -> Chart | None:
    """Draws the first screen's chart: each scheme's best mode against the reference, by the decision's estimates."""
    if pick.contest.goal == "fit":
        return _fit_chart(results, pick)
    if pick.contest.goal == "cost":  # whole replicas would hide the differences
        pick = next((other for other in results.decision.picks if other.contest.goal == "throughput"), pick)
    merits = pick.contest.merits
    best_modes: dict[str, VariantKey] = {}
    for key in sorted(merits, key=lambda key: (key not in (pick.best, pick.against), -merits[key])):
        best_modes.setdefault(key.scheme, key)
    shapes = {"outside": "outside the budget", "open": "accuracy unknown", "unchecked": "accuracy unknown"}
    rows = []
    for key in sorted(list(best_modes.values())[:_MOST_GAINS], key=lambda key: -merits[key]):
        if gain := Interval.exactly(1) if key == pick.against else pick.gain(key, pick.against):
            shape = shapes.get(results.decision.grades[key.scheme], "may be served")
            rows.append((key.scheme, key.scheme, shape, *gain))
    if len(rows) < 2:
        return None
    axis = Axis(f"times {GAINS[pick.contest.goal]} {pick.against}", from_zero=True, dashed=1)
    panel = Panel(pd.DataFrame(rows, columns=["scheme", "row", "shape", *_ENDS]), axis)
    return row_chart("Each scheme in its best mode", [panel], results.schemes, _GRADE_SHAPES, width=4.1).untitled()


def _fit_chart(results: Results, pick: Pick) -> Chart | None:
    """Draws the KL of the smallest schemes, each with its size."""
    kl = pick.contest.kl
    keys = {key.scheme: key for key in pick.contest.merits if key.scheme != results.reference}
    if not (kl and keys):
        return None
    rows = []
    for name in sorted(keys, key=lambda name: results.sizes[name])[:_MOST_GAINS]:
        shape = "too large" if keys[name] in pick.contest.too_large else "fits"
        rows.append((name, f"{name}, {format_bytes(results.sizes[name])}", shape, *kl.mean(name)))
    points = pd.DataFrame(rows, columns=["scheme", "row", "shape", *_ENDS])
    panel = Panel(points, metric_axis("kl", from_zero=True))
    return row_chart("Each scheme's KL, by size", [panel], results.schemes, _FIT_SHAPES, width=4.1).untitled()


def _featured(results: Results) -> list[Workload]:
    """Returns the workloads that get a chart: of a sweep, its first and last, as the curves show the rest."""
    sweeps = [list(sweep) for _, sweep in itertools.groupby(results.workloads, attrgetter("entry"))]
    return [workload for sweep in sweeps for workload in sweep if workload in (sweep[0], sweep[-1])]


def _panel(results: Results, workload: Workload, metric: str) -> Panel:
    return Panel(by_mode(results.pick(workload.name, metric)), metric_axis(metric, from_zero=True))


def _speed_chart(results: Results, workload: Workload, metric: str) -> Chart:
    over, speedups = results.speedups(workload, of_requests=metric == "median_e2el_ms")
    panel = Panel(by_mode(speedups), Axis(f"speedup over {over}\nhigher is better", dashed=1))
    title = speed_finding(results, workload, over, speedups)
    return row_chart(title, [_panel(results, workload, metric), panel], results.schemes)


def speed_finding(results: Results, workload: Workload, over: VariantKey | None, speedups: pd.DataFrame) -> str:
    rivals = speedups[speedups["scheme"].isin({key.scheme for key in results.candidates} - {results.reference})]
    where = f"In the {workload.name} workload"
    if rivals.empty:
        best = results.pick(workload.name, "median_e2el_ms").sort_values("value").iloc[0]
        return f"{where}, {best['scheme']} ({best['mode']}) answers in {number(best['value'])} ms"
    faster = rivals[rivals["low"] > 1]
    if faster.empty:
        return f"{where}, no scheme is clearly faster than {over}"
    best = faster.loc[faster["value"].idxmax()]
    but = ", but outside the accuracy budget" if results.decision.grades[best["scheme"]] == "outside" else ""
    return f"{where}, {best['scheme']} ({best['mode']}) is {best['value']:.2f}× as fast as {over}{but}"


@displayed
def latency_charts(results: Results) -> list[Chart]:
    """Draws the time of a request, at the lightest load first, and then its first and later tokens apart."""
    workloads = [workload for workload in _featured(results) if workload.is_single_user or workload.rate]
    workloads.sort(key=lambda workload: workload != results.lightest)
    charts = [_speed_chart(results, workload, "median_e2el_ms") for workload in workloads]
    for workload in workloads:
        panels = [_panel(results, workload, metric) for metric in ("median_ttft_ms", "median_tpot_ms")]
        charts.append(row_chart(f"{workload.name}: the first token, and each later one", panels, results.schemes))
    return charts


@displayed
def throughput_charts(results: Results) -> list[Chart]:
    """Draws the rates at an SLO, and then the throughput, at the heaviest load first."""
    loaded = [workload for workload in _featured(results) if workload.concurrency > 1 and not workload.rate]
    loaded.sort(key=lambda workload: workload != results.heaviest)
    return attainment_charts(results) + [_speed_chart(results, workload, "output_throughput") for workload in loaded]


@displayed
def compile_charts(results: Results) -> list[Chart]:
    rows = results.figures[results.figures["metric"] == "compile_speedup"]
    panels = [
        Panel(results.pick(each.name, "compile_speedup"), metric_axis("compile_speedup", f"{each.name}: ", dashed=1))
        for each in results.workloads
        if each in (results.lightest, results.heaviest)
    ]
    if all(panel.points.empty for panel in panels):
        return []
    clauses = []
    for best in rows[rows["low"] > 1].nlargest(1, "value").itertuples():
        clauses.append(f"helps {best.scheme} most, by {best.value:.2f}× in the {best.workload} workload")
    for worst in rows[rows["high"] < 1].nsmallest(1, "value").itertuples():
        clauses.append(f"slows {worst.scheme} to {worst.value:.2f}× in the {worst.workload} workload")
    finding = ", and ".join(clauses) or "makes no clear difference"
    return [row_chart(f"torch.compile {finding}", panels, results.schemes)]


@displayed
def accuracy_charts(results: Results) -> list[Chart]:
    """Draws each task's scores. Tasks with a clear loss come first, as the first chart heads its section."""
    least = results.decision.budget.recovery if results.decision.budget else None
    tasks = [(task, each, results.pick(task.task, f"recovery_{each.name}")) for task, each in results.leading_metrics()]
    tasks.sort(key=lambda found: not (found[2]["high"] < 100).any())
    recovery = Axis("recovery on the same items (%)\nhigher is better", dashed=100, dotted=least)
    charts = []
    for task, metric, recoveries in tasks[:_MOST_TASKS]:
        better = {True: "\nhigher is better", False: "\nlower is better", None: ""}[metric.higher_is_better]
        scores, flips = results.pick(task.task, metric.name), results.pick(task.task, "flip_rate")
        panels = [
            Panel(scores, Axis(f"{metric.name}{better}", from_zero=scores["low"].min() >= 0)),
            Panel(recoveries, recovery),
            Panel(flips.assign(**100 * flips[_ENDS]), metric_axis("flip_rate", from_zero=True)),
        ]
        charts.append(row_chart(_accuracy_finding(task, metric, recoveries), panels, results.schemes))
    return charts


def _accuracy_finding(task: TaskScore, metric: Metric, rows: pd.DataFrame) -> str:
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


@displayed
def slice_charts(results: Results) -> list[Chart]:
    """Draws each scheme's KL on the reference's answers: on all requests, and on each slice from the worst."""
    divergent = results.figures.query("metric == 'kl' and value > 0")
    charts = []
    for task in results.own_answers(results.reference):
        pooled = divergent[divergent["workload"] == task.task].assign(row="all requests")
        if pooled.empty:
            continue
        slices = divergent.assign(row=divergent["workload"].map({f"{task.task}/{n}": n for n in slice_counts(task)}))
        harm = slices.assign(harm=np.log(slices["value"])).groupby("row")["harm"].transform("mean").dropna()
        rows = pd.concat([pooled, slices.loc[harm.sort_values(ascending=False, kind="stable").index]])
        # Two requests give hardly any bound, so a whisker is drawn up to a factor of ten.
        rows = rows.assign(
            low=rows["low"].clip(lower=rows["value"] / 10), high=rows["high"].clip(upper=rows["value"] * 10)
        )
        closest = pooled.loc[pooled["value"].idxmin()]
        title = f"On {task.task}, {closest['scheme']} is closest, with a KL of {number(closest['value'])}"
        if worst := worst_slice_of(closest["scheme"], results):
            title += f", and {number(worst[1].value)} on its worst slice, {worst[0]}"
        charts.append(row_chart(title, [Panel(rows, banded_kl_axis(results, task.task))], results.schemes))
    return charts


@displayed
def size_charts(results: Results) -> list[Chart]:
    sizes = results.sizes
    if sizes.empty:
        return []
    smallest = sizes.idxmin()
    title = f"{smallest} has the smallest weights"
    if results.reference in sizes and smallest != results.reference:
        title += f", {sizes[smallest] / sizes[results.reference]:.0%} of {results.reference}'s"
    unit, unit_name = (GB, "GB") if sizes.max() >= GB else (MB, "MB")
    bars = pd.DataFrame({"value": sizes / unit, "text": sizes.map(format_bytes)}).reset_index()
    axis = Axis(f"weights ({unit_name}), counted exactly, so with no interval\nlower is better")
    return [row_chart(title, [Panel(bars, axis)], results.schemes)]


def sample_charts(samples: pd.DataFrame, schemes: list[str]) -> Charts:
    """Draws the requests of each round, in which drift shows as lines that move together."""
    charts = Charts()
    for workload, rows in samples.groupby("workload", sort=False):
        rounds = rows.groupby(["scheme", "mode", "round"])["e2el_ms"].agg(value="mean", low="min", high="max")
        points = by_mode(rounds.reset_index().rename(columns={"round": "x"}))
        panel = Panel(points, metric_axis("mean_e2el_ms", from_zero=True), Axis("round"), is_joined=True)
        charts.append(point_chart(f"{workload}: each round, from its fastest request to its slowest", [panel], schemes))
    return charts
