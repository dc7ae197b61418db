"""Plots with a row for each scheme. Each function returns as many as the run has data for, which may be none."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from quantstudy.analysis.closeness import slice_counts
from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import lightest
from quantstudy.config.workloads import Workload
from quantstudy.report import findings
from quantstudy.report.attainment import attainment_charts
from quantstudy.report.chart import (
    Chart,
    Panel,
    add_legend,
    displayed,
    draw_bands,
    interval_chart,
    marker,
    new_figure,
    plain_log_scale,
    plot_style,
    short_label,
)
from quantstudy.report.colours import colours
from quantstudy.report.evidence import worst_slice_of
from quantstudy.report.ratios import speedups
from quantstudy.report.wording import number
from quantstudy.runs.records import Metric, TaskScore
from quantstudy.units import GB, MB, format_bytes

_MOST_TASKS = 8


def _featured(results: Results) -> list[Workload]:
    """The workloads that get a chart: of a sweep, its first and last, as the curves show the rest."""
    entries: dict[str, list[Workload]] = {}
    for workload in results.workloads:
        entries.setdefault(workload.entry, []).append(workload)
    featured = []
    for sweep in entries.values():
        featured.append(sweep[0])
        if len(sweep) > 1:
            featured.append(sweep[-1])
    return featured


def _scaled(rows: pd.DataFrame, factor: float) -> pd.DataFrame:
    return rows.assign(**{column: rows[column] * factor for column in ("value", "low", "high")})


def _speed_chart(results: Results, workload: Workload, metric: str, label: str) -> Chart:
    speed = speedups(results, workload, of_requests=metric == "median_e2el_ms")
    panels = [Panel(results.pick(workload.name, metric), label)]
    panels.append(Panel(speed.rows, f"speedup over {speed.over}\nhigher is better", 1))
    return interval_chart(findings.speed_finding(results, workload.name, speed), panels, results.schemes)


@displayed
def latency_charts(results: Results) -> list[Chart]:
    """The lightest load comes first."""
    workloads = [workload for workload in _featured(results) if workload.is_single_user or workload.rate]
    workloads.sort(key=lambda workload: workload != lightest(results))
    label = "median time per request (ms)\nlower is better"
    charts = [_speed_chart(results, workload, "median_e2el_ms", label) for workload in workloads]
    parts = {"median_ttft_ms": "median time to first token", "median_tpot_ms": "median time per output token"}
    for workload in workloads:
        panels = [
            Panel(results.pick(workload.name, own), f"{name} (ms)\nlower is better") for own, name in parts.items()
        ]
        charts.append(interval_chart(f"{workload.name}: the first token, and each later one", panels, results.schemes))
    return charts


@displayed
def throughput_charts(results: Results) -> list[Chart]:
    """The rates at an SLO come first, and then the heaviest load."""
    loaded = [workload for workload in _featured(results) if workload.concurrency > 1 and not workload.rate]
    loaded.sort(key=lambda workload: workload != results.heaviest)
    label = "output tokens/s\nhigher is better"
    return attainment_charts(results) + [_speed_chart(results, own, "output_throughput", label) for own in loaded]


@displayed
def compile_charts(results: Results) -> list[Chart]:
    extremes = {workload.name for workload in (lightest(results), results.heaviest) if workload}
    panels = []
    for workload in results.workloads:
        rows = results.pick(workload.name, "compile_speedup")
        if workload.name in extremes and not rows.empty:
            panels.append(Panel(rows, f"{workload.name}: speedup from compiling\nhigher is better", 1))
    if not panels:
        return []
    return [interval_chart(findings.compile_finding(results), panels, results.schemes, False)]


@displayed
def accuracy_charts(results: Results) -> list[Chart]:
    """Tasks with a clear loss come first, as the first chart heads its section."""
    budget = results.study.accuracy_budget
    least = budget.recovery if budget else None

    def shows_no_loss(pair: tuple[TaskScore, Metric]) -> bool:
        return not (results.pick(pair[0].task, f"recovery_{pair[1].name}")["high"] < 100).any()

    charts = []
    for task, metric in sorted(results.leading_metrics(), key=shows_no_loss)[:_MOST_TASKS]:
        better = {True: "\nhigher is better", False: "\nlower is better", None: ""}[metric.higher_is_better]
        recovery = results.pick(task.task, f"recovery_{metric.name}")
        panels = [
            Panel(results.pick(task.task, metric.name), f"{metric.name}{better}"),
            Panel(recovery, "recovery on the same items (%)\nhigher is better", 100, least),
            Panel(_scaled(results.pick(task.task, "flip_rate"), 100), "answers that flipped (%)\nlower is better"),
        ]
        charts.append(interval_chart(findings.accuracy_finding(results, task, metric), panels, results.schemes, False))
    return charts


@displayed
def slice_charts(results: Results) -> list[Chart]:
    """Each scheme's KL on the reference's own answers, on all requests and on each slice."""
    charts = []
    for task in results.own_answers(results.reference):
        names = {task.task: "all requests"} | {f"{task.task}/{name}": name for name in slice_counts(task)}
        rows = results.figures.query("metric == 'kl' and value > 0")
        rows = rows[rows["workload"].isin(names)]
        if not rows.empty:
            charts.append(_slice_chart(results, task.task, rows.assign(slice=rows["workload"].map(names))))
    return charts


def _slice_chart(results: Results, task: str, rows: pd.DataFrame) -> Chart:
    is_pooled = rows["workload"] == task
    schemes = list(rows["scheme"].unique())
    by_harm = np.log(rows[~is_pooled].set_index("slice")["value"]).groupby("slice").mean().sort_values(ascending=False)
    order = ["all requests", *by_harm.index]
    closest = rows.loc[rows[is_pooled]["value"].idxmin()]
    title = f"On {task}, {closest['scheme']} is closest, with a KL of {number(closest['value'])}"
    if worst := worst_slice_of(closest["scheme"], results):
        title += f", and {number(worst[1].value)} on its worst slice, {worst[0]}"
    colour = colours(results.schemes)
    budget = results.study.accuracy_budget
    with plot_style():
        figure = new_figure(title, 1.6 + 0.3 * len(order))
        axes = figure.subplots()
        for row in rows.itertuples():
            y = order.index(row.slice) + 0.6 * ((schemes.index(row.scheme) + 0.5) / len(schemes) - 0.5)
            ends = np.clip([row.low, row.high], row.value / 10, row.value * 10)  # two requests give hardly any bound
            axes.plot(ends, [y, y], color=colour[row.scheme], linewidth=1, alpha=0.5)
            axes.plot(row.value, y, "o", color=colour[row.scheme], markersize=5)
        draw_bands(axes, budget)
        plain_log_scale(axes, "x")
        axes.set_yticks(range(len(order)), [short_label(name, 22) for name in order])
        axes.set(ylim=(len(order) - 0.5, -0.5), xlabel="mean KL on the reference's answers (nats)\nlower is better")
        add_legend(figure, schemes, [], results.schemes)
    return Chart(figure, title, "KL by slice, with 95% intervals, which are drawn up to a factor of ten.")


@displayed
def size_charts(results: Results) -> list[Chart]:
    sizes = findings.measured_sizes(results)
    if sizes.empty:
        return []
    title = findings.size_finding(results)
    unit, unit_name = (GB, "GB") if sizes.max() >= GB else (MB, "MB")
    with plot_style():
        figure = new_figure(title, 1.3 + 0.3 * len(sizes))
        axes: Any = figure.subplots()
        palette = colours(results.schemes)
        bars = axes.barh(range(len(sizes)), sizes / unit, color=[palette[scheme] for scheme in sizes.index])
        axes.bar_label(bars, list(map(format_bytes, sizes)), padding=4)
        axes.invert_yaxis()
        axes.grid(axis="y", visible=False)
        axes.set_yticks(range(len(sizes)), [short_label(scheme) for scheme in sizes.index])
        axes.set(xlabel=f"weights ({unit_name}), counted exactly, so with no interval\nlower is better", ylabel="")
        axes.margins(x=0.25)
    return [Chart(figure, title, f"Bars of each scheme's weights in {unit_name}.")]


@displayed
def sample_charts(samples: pd.DataFrame, schemes: list[str]) -> list[Chart]:
    """Every request by round, where drift shows as lines that move together."""
    charts = []
    for workload, rows in samples.groupby("workload", sort=False):
        title = f"{workload}: every timed request, round by round"
        with plot_style():
            figure = new_figure(title, 4)
            axes = figure.subplots()
            for (scheme, mode), own in rows.groupby(["scheme", "mode"], sort=False):
                colour = colours(schemes)[str(scheme)]
                axes.plot(own["round"], own["e2el_ms"], ".", color=colour, alpha=0.4)
                axes.plot(own.groupby("round")["e2el_ms"].mean(), color=colour, **marker(str(mode)))
            add_legend(figure, list(rows["scheme"].unique()), list(rows["mode"].unique()), schemes)
            axes.set(xlabel="round", ylabel="time per request (ms), lower is better", ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        charts.append(Chart(figure, title, "Time per request against the round."))
    return charts
