"""The report's plots. Each function returns as many as the run has data for, which may be none."""

import textwrap
from typing import Any

import pandas as pd
import seaborn as sns

from quantstudy.analysis import findings
from quantstudy.analysis.results import Results
from quantstudy.report.chart import Chart, Panel, colours, interval_chart, new_figure, plot_style
from quantstudy.units import GB, MB, format_bytes

_MOST_PANELS = 3


def _timed_workloads(results: Results) -> dict[str, int]:
    """Their names and concurrencies."""
    timed = {block.workload for block in results.blocks}
    return {each["name"]: each["concurrency"] for each in results.study["workloads"] if each["name"] in timed}


def _speed_chart(results: Results, workload: str, metrics: dict[str, str]) -> Chart:
    panels = [Panel(results.pick(workload, metric), label) for metric, label in metrics.items()]
    panels.append(
        Panel(results.pick(workload, "speedup"), f"speedup over {results.reference}, same mode\nhigher is better", 1)
    )
    return interval_chart(findings.speed_finding(results, workload), panels, results.schemes)


def latency_charts(results: Results) -> list[Chart]:
    metrics = {
        "median_ttft_ms": "median time to first token (ms)\nlower is better",
        "median_tpot_ms": "median time per output token (ms)\nlower is better",
    }
    return [_speed_chart(results, name, metrics) for name, users in _timed_workloads(results).items() if users == 1]


def throughput_charts(results: Results) -> list[Chart]:
    metrics = {
        "output_throughput": "output tokens/s\nhigher is better",
        "median_e2el_ms": "median time per request (ms)\nlower is better",
    }
    return [_speed_chart(results, name, metrics) for name, users in _timed_workloads(results).items() if users > 1]


def compile_charts(results: Results) -> list[Chart]:
    panels = [
        Panel(rows, f"{workload}: speedup from compiling\nhigher is better", 1)
        for workload in _timed_workloads(results)
        if not (rows := results.pick(workload, "compile_speedup")).empty
    ]
    return [
        interval_chart(findings.compile_finding(results), panels[start : start + _MOST_PANELS], results.schemes, False)
        for start in range(0, len(panels), _MOST_PANELS)
    ]


def accuracy_charts(results: Results) -> list[Chart]:
    charts = []
    for task, metric in findings.leading_metrics(results):
        better = {True: "\nhigher is better", False: "\nlower is better", None: ""}[metric.higher_is_better]
        panels = [
            Panel(results.pick(task.task, metric.name), f"{metric.name}{better}"),
            Panel(
                results.pick(task.task, f"delta_{metric.name}"),
                f"change from {results.reference}, same items{better}",
                0,
            ),
        ]
        charts.append(interval_chart(findings.accuracy_finding(results, task, metric), panels, results.schemes, False))
    return charts


def size_charts(results: Results) -> list[Chart]:
    sizes = findings.measured_sizes(results)
    if sizes.empty:
        return []
    title = findings.size_finding(results)
    unit, unit_name = (GB, "GB") if sizes.max() >= GB else (MB, "MB")
    with plot_style():
        figure = new_figure(title, 1.3 + 0.32 * len(sizes))
        axes: Any = figure.subplots()
        sns.barplot(
            x=sizes / unit, y=sizes.index, hue=sizes.index, palette=colours(results.schemes), saturation=1, ax=axes
        )
        for bars, size in zip(axes.containers, sizes, strict=True):
            axes.bar_label(bars, [format_bytes(size)], padding=4)
        axes.set_yticks(range(len(sizes)), [textwrap.fill(scheme, 28) for scheme in sizes.index])
        axes.set(xlabel=f"weights ({unit_name}), counted exactly, so with no interval\nlower is better", ylabel="")
        axes.margins(x=0.1)
    return [Chart(figure, f"{title}. Bars of each scheme's weights in {unit_name}.")]


def sample_charts(samples: pd.DataFrame, schemes: list[str]) -> list[Chart]:
    """Every request by round, where drift shows as lines that move together."""
    charts = []
    for workload, rows in samples.groupby("workload", sort=False):
        title = f"{workload}: every timed request, round by round"
        with plot_style():
            figure = new_figure(title, 4)
            axes = figure.subplots()
            common = {
                "data": rows,
                "x": "round",
                "y": "e2el_ms",
                "hue": "scheme",
                "palette": colours(schemes),
                "ax": axes,
            }
            sns.scatterplot(**common, alpha=0.4, legend=False)
            sns.lineplot(**common, style="mode", errorbar=None)
            sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), frameon=False)
            axes.set(ylabel="time per request (ms), lower is better", ylim=(0, None), xticks=sorted(set(rows["round"])))
        charts.append(Chart(figure, title))
    return charts
