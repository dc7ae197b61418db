"""Plots of one quantity against another. Each function returns as many as the run has data for, which may be none."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import lightest
from quantstudy.config.workloads import Workload
from quantstudy.report.chart import (
    MARKERS,
    OTHER_SCHEMES,
    Chart,
    add_legend,
    displayed,
    draw_bands,
    marker,
    new_figure,
    plain_log_scale,
    plot_style,
)
from quantstudy.report.colours import colours
from quantstudy.report.ratios import speedups
from quantstudy.report.wording import name_some, number

_MOST_SWEEPS = 4
_MOST_NAMED = 20
_FEWEST_FOR_A_TREND = 6
_ENDS = ["value", "low", "high"]


@displayed
def tradeoff_charts(results: Results) -> list[Chart]:
    """Speed against each scheme's worst recovery, with the variants that no other beats in both."""
    recoveries = [results.pick(task.task, f"recovery_{metric.name}") for task, metric in results.leading_metrics()]
    extremes = [lightest(results), results.heaviest]
    workloads = {workload.name: workload for workload in extremes if workload and not workload.rate}
    if not workloads or all(rows.empty for rows in recoveries):
        return []
    worst = pd.concat(recoveries).sort_values("value").drop_duplicates("scheme")[["scheme", *_ENDS]]
    own = pd.DataFrame([[results.reference, 100.0, 100.0, 100.0]], columns=worst.columns)
    speeds = {name: speedups(results, workload) for name, workload in workloads.items()}
    points = {
        name: pd.concat([own, worst]).merge(speed.rows, on="scheme", suffixes=("_x", "_y"))
        for name, speed in speeds.items()
    }
    if any(rows.empty for rows in points.values()):
        return []
    fronts = {name: pareto_front(rows) for name, rows in points.items()}
    leaders = list(dict.fromkeys(scheme for front in fronts.values() for scheme in front["scheme"]))
    title = _tradeoff_finding(results, *list(points.items())[-1])
    shown = _shown(results, pd.concat(points.values()), leaders)
    with plot_style():
        figure = new_figure(title, 0.7 + 3 * len(points))
        for axes, (name, rows) in zip(figure.subplots(len(points), squeeze=False).flat, points.items(), strict=True):
            axes.plot(fronts[name]["value_x"], fronts[name]["value_y"], color="black", linewidth=1, linestyle="--")
            _scatter(axes, rows, results, shown)
            axes.set(xlabel="recovery on its worst task (%), higher is better", ylim=(0, None))
            axes.set_ylabel(f"{name}: speed over\n{speeds[name].over}, higher is better")
        add_legend(figure, shown, _modes(pd.concat(points.values())), results.schemes)
    return [Chart(figure, title, "Relative speed against recovery, with the Pareto front dashed.")]


def _tradeoff_finding(results: Results, workload: str, points: pd.DataFrame) -> str:
    """Names the fastest variant, and the fastest that may be served if that is another."""

    def describe(row: Any) -> str:
        return f"{row.scheme} ({row.mode}) is fastest and keeps {row.value_x:.1f}%"

    ranked = list(points.sort_values("value_y", ascending=False).itertuples())
    judgements = results.judgements(results.study.accuracy_budget)
    outside = {name for name, judgement in judgements.items() if judgement.grade == "outside"}
    title = f"In the {workload} workload, {describe(ranked[0])}"
    if ranked[0].scheme in outside:
        runner_up = next(row for row in ranked if row.scheme not in outside)
        title += f", which is outside the budget; of the rest, {describe(runner_up)}"
    return title


def pareto_front(points: pd.DataFrame) -> pd.DataFrame:
    ordered = points.sort_values(["value_x", "value_y"], ascending=False)
    return ordered[ordered["value_y"] > ordered["value_y"].cummax().shift(fill_value=-np.inf)]


def divergence_points(results: Results) -> tuple[str, pd.DataFrame] | None:
    """Each scheme's KL on the reference's own answers, or else on the task with the most schemes and tokens."""
    rows = results.figures[(results.figures["metric"] == "kl") & (results.figures["value"] > 0)]
    if rows.empty:
        return None
    tokens: dict[str, list[int]] = defaultdict(list)
    for scores in results.scores.values():
        for task in scores.tasks:
            if task.divergence and scores.scheme != results.reference:
                tokens[task.task].append(sum(task.divergence.tokens))
    own = {task.task for task in results.own_answers(results.reference)}
    name = max(rows["workload"], key=lambda task: (task in own, len(tokens[task]), sum(tokens[task])))
    points = rows[rows["workload"] == name].rename(columns={end: f"{end}_y" for end in _ENDS})
    return name, points.assign(mode="graphs")


def draw_points(axes: Any, points: pd.DataFrame, results: Results, first: list[str]) -> None:
    """Draws a point for each scheme, and the legend. In a long study, those in `first` are sure of a colour."""
    shown = _shown(results, points, first)
    _scatter(axes, points, results, shown)
    add_legend(axes.figure, shown, [], results.schemes)


@displayed
def divergence_charts(results: Results) -> list[Chart]:
    measured = divergence_points(results)
    if not measured:
        return []
    task, points = measured
    bits = results.variants.groupby("scheme")["bits_per_weight"].first()
    points = points.assign(**{f"{end}_x": points["scheme"].map(bits) for end in _ENDS})
    least = points.loc[points["value_y"].idxmin()]
    most = points.loc[points["value_y"].idxmax()]
    title = f"On {task}, {least['scheme']} stays closest to {results.reference} (KL {number(least['value_y'])})"
    if len(points) > 1:
        title += f" and {most['scheme']} strays furthest ({number(most['value_y'])})"
    with plot_style():
        figure = new_figure(title, 3.8)
        axes = figure.subplots()
        draw_points(axes, points, results, first=[least["scheme"], most["scheme"]])
        plain_log_scale(axes, "y")
        axes.set(
            xlabel="bits per weight, embeddings included; lower is smaller", ylabel="mean KL (nats), lower is better"
        )
    return [Chart(figure, title, "Mean KL divergence against bits per weight, on a logarithmic scale.")]


@displayed
def harm_charts(results: Results) -> list[Chart]:
    """Each task's recovery against the KL on own answers, which tests the bands of the judge."""
    measured = divergence_points(results)
    if not (measured and results.own_answers(results.reference)):
        return []
    kl = measured[1].rename(columns={f"{end}_y": end for end in _ENDS})[["scheme", "mode", *_ENDS]]
    panels = {
        task.task: kl.merge(results.pick(task.task, f"recovery_{metric.name}")[["scheme", *_ENDS]], on="scheme")
        for task, metric in results.leading_metrics()[:_MOST_SWEEPS]
    }
    if not (panels := {task: points for task, points in panels.items() if len(points) >= _FEWEST_FOR_A_TREND}):
        return []
    ranks = {task: points["value_x"].rank().corr(-points["value_y"].rank()) for task, points in panels.items()}
    title = "The rank correlation of KL and loss is " + name_some(
        [f"{own:.2f} on {task}" for task, own in ranks.items()]
    )
    budget = results.study.accuracy_budget
    shown = _shown(results, pd.concat(panels.values()), [])
    with plot_style():
        figure = new_figure(title, 1.2 + 2.2 * len(panels))
        all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (task, points) in zip(all_axes, panels.items(), strict=True):
            _scatter(axes, points, results, shown)
            draw_bands(axes, budget)
            axes.set_ylabel(f"{task}\nrecovery (%)")
        plain_log_scale(all_axes[-1], "x")
        all_axes[-1].set_xlabel(f"mean KL on {measured[0]} (nats), lower is better")
        add_legend(figure, shown, [], results.schemes)
    return [Chart(figure, title, "Each task's recovery against the KL on the reference's own answers.")]


@displayed
def load_charts(results: Results) -> list[Chart]:
    """Total throughput against each user's speed, over the loads of one shape of request."""
    charts = []
    sweeps = _sweeps(results, lambda workload: None if workload.rate else workload.shape, attrgetter("concurrency"))
    for workloads in sweeps:
        rows = pd.concat(
            results.pick(workload.name, "median_tpot_ms").merge(
                results.pick(workload.name, "output_throughput"), on=["scheme", "mode"], suffixes=("_x", "_y")
            )
            for workload in workloads
        )
        rows = rows.assign(value_x=1000 / rows["value_x"], low_x=1000 / rows["high_x"], high_x=1000 / rows["low_x"])
        top = rows.iloc[int(rows["value_y"].argmax())]
        title = (
            f"The most throughput is {number(top['value_y'])} tokens/s, from {top['scheme']} ({top['mode']}), "
            f"where each user gets {number(top['value_x'])}"
        )
        users = ", ".join(str(workload.concurrency) for workload in workloads)
        labels = (
            f"tokens/s for each user at a concurrency of {users}\nhigher is better",
            "total output tokens/s, higher is better",
        )
        charts.append(_lines(results, title, [(rows, *labels)]))
    return charts


@displayed
def length_charts(results: Results) -> list[Chart]:
    charts = []
    for swept, other, words in [
        ("input_tokens", "output_tokens", "prompt"),
        ("output_tokens", "input_tokens", "answer"),
    ]:

        def family(workload: Workload, other: str = other) -> object:
            return (
                getattr(workload, other),
                workload.concurrency,
                workload.rate,
                workload.prompts or workload.trace,
                workload.prefix_tokens,
            )

        for workloads in _sweeps(results, family, attrgetter(swept)):
            panels = [
                (_over(results, workloads, swept, metric), f"{words} length (tokens)", f"{label} (ms), lower is better")
                for metric, label in [("median_ttft_ms", "median TTFT"), ("median_tpot_ms", "median TPOT")]
            ]
            first = results.pick(workloads[0].name, "median_e2el_ms")["value"].median()
            last = results.pick(workloads[-1].name, "median_e2el_ms")["value"].median()
            lengths = [getattr(workload, swept) for workload in workloads]
            span = f"{words}s of {lengths[0]:,} to {lengths[-1]:,} tokens"
            title = f"From {span}, a typical variant's latency grows {last / first:.1f}×"
            charts.append(_lines(results, title, panels))
    return charts


def _over(results: Results, workloads: list[Workload], swept: str, metric: str) -> pd.DataFrame:
    return pd.concat(
        results.pick(workload.name, metric)
        .rename(columns={end: f"{end}_y" for end in _ENDS})
        .assign(**{f"{end}_x": getattr(workload, swept) for end in _ENDS})
        for workload in workloads
    )


def _sweeps(
    results: Results, family: Callable[[Workload], object], along: Callable[[Workload], int]
) -> list[list[Workload]]:
    """Series of workloads that are of one family and differ along one setting, in that setting's order."""
    families: dict[object, dict[int, Workload]] = defaultdict(dict)
    for workload in results.workloads:
        if family(workload) is not None:
            families[family(workload)].setdefault(along(workload), workload)
    sweeps = [sorted(members.values(), key=along) for members in families.values() if len(members) > 1]
    return sweeps[:_MOST_SWEEPS]


def _lines(results: Results, title: str, panels: list[tuple[pd.DataFrame, str, str]]) -> Chart:
    first_rows = panels[0][0]
    shown = _shown(results, first_rows, [])
    colour = colours(results.schemes)
    with plot_style():
        figure = new_figure(title, 0.7 + 3.2 * len(panels))
        for axes, (rows, across, up) in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
            for (scheme, mode), own in rows[rows["scheme"].isin(shown)].groupby(["scheme", "mode"]):
                style = ":" if mode == "eager" else "-"
                axes.plot(own["value_x"], own["value_y"], color=colour[scheme], linewidth=1, linestyle=style)
            _scatter(axes, rows, results, shown)
            axes.set(xlabel=across, ylabel=up, xlim=(0, None), ylim=(0, None))
        add_legend(figure, shown, _modes(first_rows), results.schemes)
    return Chart(figure, title, "; ".join(f"{up} against {across}" for _, across, up in panels) + ".")


def _scatter(axes: Any, rows: pd.DataFrame, results: Results, shown: list[str]) -> None:
    """Draws points with their whiskers. Schemes beyond those shown are small grey dots."""
    colour = colours(results.schemes)
    for row in rows.replace([np.inf, -np.inf], np.nan).itertuples():
        if row.scheme not in shown:
            axes.plot(row.value_x, row.value_y, zorder=1, **OTHER_SCHEMES)
            continue
        whiskers = {"color": colour[row.scheme], "linewidth": 1, "alpha": 0.45}
        axes.plot([row.low_x, row.high_x], [row.value_y] * 2, **whiskers)
        axes.plot([row.value_x] * 2, [row.low_y, row.high_y], **whiskers)
        axes.plot(row.value_x, row.value_y, color=colour[row.scheme], zorder=3, **marker(row.mode))


def _shown(results: Results, rows: pd.DataFrame, first: list[str]) -> list[str]:
    """In a very long study, the schemes that matter most."""
    present = set(rows["scheme"])
    ranked = [results.reference, *first, *rows.sort_values("value_y", ascending=False)["scheme"]]
    chosen = [name for name in dict.fromkeys(ranked) if name in present][:_MOST_NAMED]
    return [name for name in results.schemes if name in chosen]


def _modes(rows: pd.DataFrame) -> list[str]:
    return [mode for mode in MARKERS if mode in set(rows["mode"])]
