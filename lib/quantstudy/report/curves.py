"""These charts set one quantity against another. Each function returns as many as the run has data for, or none."""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import pandas as pd

from quantstudy.analysis.capacity import attainment, usable
from quantstudy.analysis.closeness import NEAR_IDENTICAL
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.workloads import Workload
from quantstudy.report.chart import (
    MODE_SHAPES,
    Axis,
    Chart,
    Panel,
    by_mode,
    displayed,
    metric_axis,
    plotted_against,
    point_chart,
)
from quantstudy.report.wording import name_some, number

_MOST_PANELS = 4
_FEWEST_FOR_A_TREND = 6


@displayed
def tradeoff_charts(results: Results) -> list[Chart]:
    """Draws speed against each scheme's worst recovery, with the variants that no other beats in both."""
    recoveries = [results.pick(task.task, f"recovery_{metric.name}") for task, metric in results.leading_metrics()]
    workloads = {each.name: each for each in (results.lightest, results.heaviest) if each and not each.rate}
    if not workloads or all(rows.empty for rows in recoveries):
        return []
    reference = pd.DataFrame([{"scheme": results.reference, "value": 100.0, "low": 100.0, "high": 100.0}])
    worst = pd.concat([reference, *recoveries]).sort_values("value").drop_duplicates("scheme")
    across = Axis("recovery on its worst task (%), higher is better")
    panels = []
    for name, workload in workloads.items():
        over, speedups = results.speedups(workload)
        points = plotted_against(by_mode(speedups), worst, ["scheme"]).sort_values(["x", "value"], ascending=False)
        if points.empty:
            return []
        front = points[points["value"] > points["value"].cummax().shift(fill_value=-math.inf)]
        axis = Axis(f"{name}: speed over\n{over}, higher is better", from_zero=True)
        panels.append(Panel(points, axis, across, front=front))
    return [point_chart(_tradeoff_finding(results, panels[-1].points), panels, results.schemes)]


def _tradeoff_finding(results: Results, points: pd.DataFrame) -> str:
    """Names the fastest variant, and the fastest that may be served if that is another."""

    def describe(row: Any) -> str:
        return f"{row.scheme} ({row.mode}) is fastest and keeps {row.x:.1f}%"

    ranked = list(points.sort_values("value", ascending=False).itertuples())
    within = next(row for row in ranked if results.decision.grades[row.scheme] != "outside")
    title = f"In the {within.workload} workload, {describe(ranked[0])}"
    return title if within is ranked[0] else f"{title}, which is outside the budget; of the rest, {describe(within)}"


def divergences(results: Results) -> tuple[str, pd.DataFrame]:
    """Returns a task and each scheme's KL on it: the reference's own answers, or else the most widely compared task."""
    rows = results.figures.query("metric == 'kl' and value > 0")
    tokens: dict[str, list[int]] = defaultdict(list)
    for scores in results.scores.values():
        for task in scores.tasks:
            if task.divergence and scores.scheme != results.reference:
                tokens[task.task].append(sum(task.divergence.tokens))
    requests = {task.task for task in results.own_answers(results.reference)}
    name = max(rows["workload"], key=lambda task: (task in requests, len(tokens[task]), sum(tokens[task])), default="")
    return name, rows[rows["workload"] == name]


def banded_kl_axis(results: Results, task: str) -> Axis:
    """Returns an axis of KL that marks where near-identical ends, and where the budget does."""
    budget = results.decision.budget
    return metric_axis("kl", f"{task}: ", is_log=True, dashed=NEAR_IDENTICAL, dotted=budget and budget.kl)


@displayed
def divergence_charts(results: Results) -> list[Chart]:
    task, points = divergences(results)
    if points.empty:
        return []
    points = points.assign(x=points["scheme"].map(results.variants.groupby("scheme")["bits_per_weight"].first()))
    least, most = points.loc[points["value"].idxmin()], points.loc[points["value"].idxmax()]
    title = f"On {task}, {least['scheme']} stays closest to {results.reference} (KL {number(least['value'])})"
    if len(points) > 1:
        title += f" and {most['scheme']} strays furthest ({number(most['value'])})"
    across = Axis("bits per weight, embeddings included; lower is smaller")
    return [point_chart(title, [Panel(points, metric_axis("kl", is_log=True), across)], results.schemes)]


@displayed
def harm_charts(results: Results) -> list[Chart]:
    """Draws each task's recovery against the KL on the reference's own answers, which tests the judge's bands."""
    requests, kl = divergences(results)
    panels, correlations = [], []
    for task, metric in results.leading_metrics()[:_MOST_PANELS]:
        points = plotted_against(results.pick(task.task, f"recovery_{metric.name}"), kl, ["scheme"])
        if len(points) >= _FEWEST_FOR_A_TREND and results.own_answers(results.reference):
            panels.append(Panel(points, Axis(f"{task.task}\nrecovery (%)"), banded_kl_axis(results, requests)))
            correlations.append(f"{points['x'].rank().corr(-points['value'].rank()):.2f} on {task.task}")
    if not panels:
        return []
    return [point_chart(f"The rank correlation of KL and loss is {name_some(correlations)}", panels, results.schemes)]


def attainment_charts(results: Results) -> list[Chart]:
    """Draws the share of requests within the SLO against the offered rate, with the rates that were confirmed."""
    charts = []
    for capacities in results.capacities():
        rows, searched = [], {}
        for key, capacity in capacities.items():
            for probe in usable(capacity.search) if capacity.search and capacity.workload.slo else []:
                searched[key] = capacity
                rows.append((*key, probe.rate, *attainment(probe, capacity.slo).map(lambda share: 100 * share)))
            if key in searched and (held := capacity.confirmation):
                rows.append((key.scheme, "confirmed", held.rate, *Interval.exactly(100 * held.attainment.value)))
        if not searched:
            continue
        best, most = max(searched.items(), key=lambda pair: (bool(pair[1].confirmation), pair[1].rate))
        found = f"{best} held {number(most.rate)} requests/s" if most.confirmation else "no rate was confirmed"
        points = pd.DataFrame(rows, columns=["scheme", "shape", "x", "value", "low", "high"])
        axis = metric_axis("slo_attainment", dashed=most.slo.percentile)
        panel = Panel(points, axis, Axis("offered requests/s"), is_joined=True)
        shapes = MODE_SHAPES | {"confirmed": {"marker": "*", "markersize": 16}}
        title = f"{most.workload.entry}: {found}, with {most.slo.describe()}"
        charts.append(point_chart(title, [panel], results.schemes, shapes))
    return charts


@displayed
def load_charts(results: Results) -> list[Chart]:
    """Draws total throughput against each user's speed, over the loads of one shape of request."""
    charts = []
    for sweep in _sweeps([each for each in results.workloads if not each.rate], "concurrency", attrgetter("shape")):
        totals, times = (_along(results, sweep, metric) for metric in ("output_throughput", "median_tpot_ms"))
        speeds = times.assign(value=1000 / times["value"], low=1000 / times["high"], high=1000 / times["low"])
        points = plotted_against(totals, speeds, ["scheme", "mode", "workload"])
        top = points.loc[points["value"].idxmax()]
        title = (
            f"The most throughput is {number(top['value'])} tokens/s, from {top['scheme']} ({top['mode']}), "
            f"where each user gets {number(top['x'])}"
        )
        users = ", ".join(str(workload.concurrency) for workload in sweep)
        across = Axis(f"tokens/s for each user at a concurrency of {users}\nhigher is better", from_zero=True)
        panel = Panel(points, metric_axis("output_throughput", "total ", from_zero=True), across, is_joined=True)
        charts.append(point_chart(title, [panel], results.schemes))
    return charts


@displayed
def length_charts(results: Results) -> list[Chart]:
    """Draws the first and the later tokens' times against the length of the prompts, and of the answers."""
    charts = []
    for swept, fixed, noun in [
        ("input_tokens", "output_tokens", "prompt"),
        ("output_tokens", "input_tokens", "answer"),
    ]:
        family = attrgetter(fixed, "concurrency", "rate", "prompts", "trace", "prefix_tokens")
        across = Axis(f"{noun} length (tokens)", from_zero=True)
        for sweep in _sweeps(results.workloads, swept, family):
            lengths = {workload.name: getattr(workload, swept) for workload in sweep}
            panels = []
            for metric in ("median_ttft_ms", "median_tpot_ms"):
                rows = _along(results, sweep, metric)
                points = rows.assign(x=rows["workload"].map(lengths))
                panels.append(Panel(points, metric_axis(metric, from_zero=True), across, is_joined=True))
            first, *_, last = (results.pick(name, "median_e2el_ms")["value"].median() for name in lengths)
            span = f"{noun}s of {min(lengths.values()):,} to {max(lengths.values()):,} tokens"
            title = f"From {span}, a typical variant's latency grows {last / first:.1f}×"
            charts.append(point_chart(title, panels, results.schemes))
    return charts


def _along(results: Results, sweep: list[Workload], metric: str) -> pd.DataFrame:
    return by_mode(pd.concat(results.pick(workload.name, metric) for workload in sweep))


def _sweeps(workloads: list[Workload], swept: str, family: Callable[[Workload], object]) -> list[list[Workload]]:
    """Finds the series of workloads that are of one family and differ in one setting, in that setting's order."""
    families: dict[object, dict[int, Workload]] = defaultdict(dict)
    for workload in workloads:
        families[family(workload)].setdefault(getattr(workload, swept), workload)
    sweeps = [sorted(members.values(), key=attrgetter(swept)) for members in families.values() if len(members) > 1]
    return sweeps[:_MOST_PANELS]
