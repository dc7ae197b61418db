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
from quantstudy.report.advice import GAINS, chart_labels, worst_slice_of
from quantstudy.report.chart import Axis, Chart, Charts, Panel, by_mode, displayed, metric_axis, point_chart, row_chart
from quantstudy.report.curves import attainment_charts, banded_kl_axis, by_items
from quantstudy.report.wording import describe_task, is_too_wide, name_some, number
from quantstudy.runs.records import Metric, TaskScore, VariantKey
from quantstudy.units import GB, MB

_MOST_TASKS = 8
_MOST_GAINS = 9


def gain_chart(results: Results, pick: Pick) -> Chart | None:
    """Draws the first screen's chart: each scheme's gain in its best mode, by the decision's estimates."""
    if pick.contest.goal == "cost":  # whole replicas would hide the differences
        pick = next((other for other in results.decision.picks if other.contest.goal == "throughput"), pick)
    merits = {key: merit for key, merit in pick.contest.merits.items() if key not in pick.contest.too_large}
    best_modes: dict[str, VariantKey] = {}
    for key in sorted(merits, key=lambda key: (key not in (pick.best, pick.against), -merits[key])):
        best_modes.setdefault(key.scheme, key)
    labels = chart_labels(results)
    labels |= {name: f"{name} (misses the SLO)" for name, key in best_modes.items() if key in pick.contest.missing_slo}
    rows = []
    for key in sorted(list(best_modes.values())[:_MOST_GAINS], key=lambda key: -merits[key]):
        if gain := Interval.exactly(1) if key == pick.against else pick.gain(key, pick.against):
            rows.append((key.scheme, *gain))
    if len(rows) < 2:
        return None
    points = pd.DataFrame(rows, columns=["scheme", "value", "low", "high"])
    unranked = [name for name in results.sizes.index if name not in set(points["scheme"])]
    why = "no rate was searched for" if pick.contest.capacities and len(best_modes) <= _MOST_GAINS else "not shown"
    absent = f"\n{why}: {name_some(unranked)}" if unranked else ""
    axis = Axis(f"times {GAINS[pick.contest.goal]} {pick.against}{absent}", from_zero=True, dashed=1)
    return row_chart("Each scheme in its best mode", [Panel(points, axis)], labels, width=4.1).untitled()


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
    times_compare = not (over and results.has_drifted(workload))
    panels = [_panel(results, workload, metric), panel] if times_compare else [panel]
    return row_chart(title, panels, chart_labels(results))


def speed_finding(results: Results, workload: Workload, over: VariantKey | None, speedups: pd.DataFrame) -> str:
    rivals = speedups[speedups["scheme"].isin({key.scheme for key in results.candidates} - {results.reference})]
    where = f"At {workload.describe()}"
    if rivals.empty:
        best = results.pick(workload.name, "median_e2el_ms").sort_values("value").iloc[0]
        return f"{where}, {best['scheme']} ({best['mode']}) answers in {number(best['value'])} ms"
    faster = rivals[rivals["low"] > 1]
    if faster.empty:
        return f"{where}, no scheme is clearly faster than {over}"
    best = faster.loc[faster["value"].idxmax()]
    buts = {"outside": ", but outside the accuracy budget", "open": ", but its accuracy is undecided"}
    but = buts.get(results.decision.grades[best["scheme"]], "")
    return f"{where}, {best['scheme']} ({best['mode']}) is {best['value']:.2f}× as fast as {over}{but}"


@displayed
def latency_charts(results: Results) -> list[Chart]:
    """Draws the time of a request, at the lightest load first, and then its first and later tokens apart."""
    workloads = [workload for workload in _featured(results) if workload.is_single_user or workload.rate]
    workloads.sort(key=lambda workload: workload != results.lightest)
    charts = [_speed_chart(results, workload, "median_e2el_ms") for workload in workloads]
    for workload in workloads:
        panels = [_panel(results, workload, metric) for metric in ("median_ttft_ms", "median_tpot_ms")]
        charts.append(row_chart(f"{workload.name}: the first token, and each later one", panels, chart_labels(results)))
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
        clauses.append(f"helps {best.scheme} most, by {best.value:.2f}× for {best.workload}")
    for worst in rows[rows["high"] < 1].nsmallest(1, "value").itertuples():
        clauses.append(f"slows {worst.scheme} to {worst.value:.2f}× for {worst.workload}")
    finding = ", and ".join(clauses) or "makes no clear difference"
    return [row_chart(f"torch.compile {finding}", panels, chart_labels(results), is_one_scale=True)]


@displayed
def accuracy_charts(results: Results) -> list[Chart]:
    """Draws what each scheme keeps of each task's score. Tasks with a clear loss come first."""
    least = results.decision.budget.recovery if results.decision.budget else None
    tasks = [(task, each, results.pick(task.task, f"recovery_{each.name}")) for task, each in results.leading_metrics()]
    tasks.sort(key=lambda found: not (found[2]["high"] < 100).any())
    charts = []
    for task, metric, recoveries in tasks[:_MOST_TASKS]:
        better = {True: "\nhigher is better", False: "\nlower is better", None: ""}[metric.higher_is_better]
        panels = [
            Panel(rows, Axis(f"% of the score of {results.reference}, on {count:,} items", dashed=100, dotted=least))
            for count, rows in by_items(results, task.task, recoveries)
        ] or [
            Panel(rows, Axis(f"{metric.name}, on {count:,} items{better}", from_zero=rows["low"].min() >= 0))
            for count, rows in by_items(results, task.task, results.pick(task.task, metric.name))
        ]
        title = _accuracy_finding(task, metric, recoveries)
        charts.append(row_chart(title, panels, chart_labels(results), is_one_scale=True))
    return charts


def _accuracy_finding(task: TaskScore, metric: Metric, rows: pd.DataFrame) -> str:
    name = describe_task(task.task)
    if rows.empty:
        return f"The {metric.name} on {len(task.items)} items of {name}"
    worse = list(rows[rows["high"] < 100].sort_values("value").itertuples())
    if not worse:
        is_unsized = all(is_too_wide(row, "%") for row in rows.itertuples())
        finding = "there were too few items to measure a loss" if is_unsized else "no scheme shows a clear loss"
        return f"On {name}, {finding}"
    worst = worse[0]
    kept = f"at most {worst.high:.0f}%" if is_too_wide(worst, "%") else f"{worst.value:.1f}%"
    return f"On {name}, {worst.scheme} loses most, and keeps {kept} of the score"


@displayed
def slice_charts(results: Results) -> list[Chart]:
    """Draws each scheme's KL on the reference's answers: on all requests, and on each slice from the worst."""
    divergent = results.figures.query("metric == 'kl' and value > 0")
    labels = chart_labels(results)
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
        closest = pooled.loc[pooled["value"].idxmin(), "scheme"]
        title = f"On {describe_task(task.task)}, {labels[closest]} is closest to {results.reference}"
        if worst := worst_slice_of(closest, results):
            title += f"; its weakest kind of request is “{worst[0]}”"
        panels = [Panel(alike, banded_kl_axis(results, count)) for count, alike in by_items(results, task.task, rows)]
        charts.append(row_chart(title, panels, labels, is_one_scale=True))
    return charts


@displayed
def size_charts(results: Results) -> list[Chart]:
    sizes = results.sizes
    if sizes.empty:
        return []
    smallest = sizes.idxmin()
    title = f"{chart_labels(results)[smallest]} has the smallest weights"
    if results.reference in sizes and smallest != results.reference:
        title += f", {sizes[smallest] / sizes[results.reference]:.0%} of {results.reference}'s"
    unit, unit_name = (GB, "GB") if sizes.max() >= GB else (MB, "MB")
    points = pd.DataFrame(dict.fromkeys(["value", "low", "high"], sizes / unit)).reset_index()
    axis = Axis(f"weights ({unit_name}), counted exactly, so with no interval\nlower is better", from_zero=True)
    return [row_chart(title, [Panel(points, axis)], chart_labels(results))]


def sample_charts(samples: pd.DataFrame, schemes: list[str]) -> Charts:
    """Draws the requests of each round, in which drift shows as lines that move together."""
    charts = Charts()
    labels = {name: name for name in schemes}
    for workload, rows in samples.groupby("workload", sort=False):
        rounds = rows.groupby(["scheme", "mode", "round"])["e2el_ms"].agg(value="mean", low="min", high="max")
        points = by_mode(rounds.reset_index().rename(columns={"round": "x"}))
        panel = Panel(points, metric_axis("mean_e2el_ms", from_zero=True), Axis("round"), is_joined=True)
        charts.append(point_chart(f"{workload}: each round, from its fastest request to its slowest", [panel], labels))
    return charts
