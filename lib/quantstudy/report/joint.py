"""Charts across models and runs. A colour is a scheme, and a marker is a model. Each takes one run too."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import lightest
from quantstudy.analysis.joined import Runs
from quantstudy.report.chart import Chart, Charts, legend_below, new_figure, plain_log_scale, plot_style, short_label
from quantstudy.report.colours import colours
from quantstudy.report.wording import number
from quantstudy.units import MB

_MARKERS = "o^sDvP*X"
_ENDS = ["value", "low", "high"]
_MOST_TASKS = 6


def size_charts(runs: Runs | Results) -> Charts:
    """KL on own answers, and then each task's score or recovery, against the size of the weights."""
    runs = _as_runs(runs)
    charts = Charts()
    for task, metric, label in _measures(runs):
        if metric != "kl" and not _has_same_items(runs, task):
            metric, label = f"recovery_{metric}", "recovery (%), higher is better"
        rows = runs.pick(task, metric).dropna(subset="weight_bytes")
        rows = rows[rows["value"] > 0] if metric == "kl" else rows
        if not rows.empty:
            sizes = rows["weight_bytes"].astype(float) / MB
            points = rows.assign(value_x=sizes, low_x=sizes, high_x=sizes)
            title = f"{task}: {metric} runs from {number(rows['value'].min())} to {number(rows['value'].max())}"
            is_wide = {"x": sizes.max() > 4 * sizes.min(), "y": metric == "kl"}
            charts.append(_scatter(runs, points, title, "weights (MB), lower is better", label, is_wide))
    return charts


def tradeoff_charts(runs: Runs | Results) -> Charts:
    """Each run's speedups in its last mode, at its heaviest load, against accuracy. Each machine has its own chart."""
    runs = _as_runs(runs)
    task, metric, label = next(_measures(runs), ("", "", ""))
    if metric != "kl":
        metric, label = f"recovery_{metric}", f"{task}: recovery (%), higher is better"
    accuracy = runs.pick(task, metric).query("value > 0")[["run", "scheme", *_ENDS]]
    loads = {name: own.heaviest or lightest(own) for name, own in runs.results.items()}
    speedups = _at(runs, "speedup", loads).drop_duplicates(["run", "scheme"], keep="last")
    charts = Charts()
    for machine, points in _by_machine(runs, speedups.merge(accuracy, on=["run", "scheme"], suffixes=("", "_x"))):
        best = points.loc[points["value"].idxmax()]
        title = (
            f"On {machine}, the best speedup is {best['value']:.2f}×, by {best['scheme']} of {_short(best['model'])}"
        )
        up = "speedup over its own reference\nhigher is better"
        charts.append(_scatter(runs, points, title, label, up, {"x": metric == "kl"}, neutral=1))
    return charts


def compile_charts(runs: Runs | Results) -> Charts:
    """The gain from torch.compile at each run's lightest load, against size. Each machine has its own chart."""
    runs = _as_runs(runs)
    rows = _at(runs, "compile_speedup", {name: lightest(own) for name, own in runs.results.items()})
    sizes = rows["weight_bytes"].astype(float) / MB
    charts = Charts()
    for machine, points in _by_machine(runs, rows.assign(value_x=sizes, low_x=sizes, high_x=sizes)):
        title = f"On {machine}, torch.compile gives from {points['value'].min():.2f}× to {points['value'].max():.2f}×"
        up = "speedup from compiling, higher is better"
        charts.append(_scatter(runs, points, title, "weights (MB)", up, {"x": True}, neutral=1))
    return charts


def _as_runs(given: Runs | Results) -> Runs:
    return given if isinstance(given, Runs) else Runs([given.run])


def _has_same_items(runs: Runs, task: str) -> bool:
    """Scores on different items do not compare, and schemes stop as soon as they are decided."""
    scored = [scores.task(task) for results in runs.results.values() for scores in results.scores.values()]
    return len({tuple(own.items) for own in scored if own}) == 1


def _measures(runs: Runs) -> Iterator[tuple[str, str, str]]:
    """Each task with its metric and its axis's label."""
    own = [task.task for results in runs.results.values() for task in results.own_answers(results.reference)]
    yield from ((task, "kl", f"{task}: KL (nats), lower is better") for task in dict.fromkeys(own))
    leading = {task.task: metric for results in runs.results.values() for task, metric in results.leading_metrics()}
    for task, metric in list(leading.items())[:_MOST_TASKS]:
        yield task, metric.name, f"{task}: {metric.name}, {'higher' if metric.higher_is_better else 'lower'} is better"


def _at(runs: Runs, metric: str, loads: dict[str, Any]) -> pd.DataFrame:
    rows = runs.figures[runs.figures["metric"] == metric]
    return rows[rows["workload"] == rows["run"].map({name: load and load.name for name, load in loads.items()})]


def _by_machine(runs: Runs, rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    hardware = rows["run"].map({name: str(run.plan.machine.hardware) for name, run in runs.runs.items()})
    for _, own in rows.groupby(hardware, sort=False):
        yield own["machine"].iloc[0], own


def _short(model: str) -> str:
    return Path(model).name


def _scatter(
    runs: Runs, points: pd.DataFrame, title: str, across: str, up: str, is_log: dict[str, bool], neutral: float = 0
) -> Chart:
    colour = colours(runs.schemes)
    marker = dict(zip(runs.figures["model"].unique(), itertools.cycle(_MARKERS)))
    with plot_style():
        figure = new_figure(title, 4)
        axes = figure.subplots()
        for row in points.replace([np.inf, -np.inf], np.nan).itertuples():
            whiskers: dict[str, Any] = {"color": colour[row.scheme], "linewidth": 1, "alpha": 0.5}
            axes.plot([row.low_x, row.high_x], [row.value] * 2, **whiskers)
            axes.plot([row.value_x] * 2, [row.low, row.high], **whiskers)
            axes.plot(
                row.value_x, row.value, color=colour[row.scheme], marker=marker[row.model], markersize=7, zorder=3
            )
        if neutral:
            axes.axhline(neutral, color="black", linewidth=1, linestyle="--")
        for which in (which for which, is_on in is_log.items() if is_on):
            plain_log_scale(axes, which)
        axes.set(xlabel=across, ylabel=up)
        keys = [
            Line2D([], [], color=colour[name], linewidth=5, label=short_label(name))
            for name in points["scheme"].unique()
        ]
        for model in points["model"].unique():
            keys.append(Line2D([], [], color="black", linestyle="", marker=marker[model], label=_short(model)))
        legend_below(figure, keys)
    return Chart(figure, title, f"With 95% intervals: {up}, against {across}.")
