"""This module sets runs side by side, in charts and on a page. A marker is a model, and one run is a set of one."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis.frames import Results, Runs
from quantstudy.analysis.metrics import METRICS
from quantstudy.config.workloads import Workload
from quantstudy.files import digest
from quantstudy.report.chart import (
    Axis,
    Chart,
    Charts,
    Panel,
    by_mode,
    metric_axis,
    plotted_against,
    point_chart,
    row_chart,
)
from quantstudy.report.page import page_of, part_of
from quantstudy.report.sections import render, verdict
from quantstudy.report.wording import MISSING, estimated, name_some, number, side_by_side
from quantstudy.runs.records import Metric
from quantstudy.units import MB

_MARKERS = "o^sDvP*X"
_MOST_TASKS = 6
_UNPAIRED = (
    "Figures from different runs are not paired: they were measured at other times, and perhaps on other machines or "
    "items, so they can differ by more than their intervals. Each run's speedups and recoveries, which are against its "
    "own reference, compare best."
)


def size_charts(runs: Runs | Results) -> Charts:
    """Draws the KL on the reference's answers, and then each task's score or recovery, against the weights' size."""
    runs = _as_runs(runs)
    charts = Charts()
    for task, metric, axis in _measures(runs):
        scored = [scores.task(task) for results in runs.results.values() for scores in results.scores.values()]
        if metric != "kl" and len({tuple(each.items) for each in scored if each}) > 1:  # those scores do not compare
            metric, axis = f"recovery_{metric}", Axis("recovery (%), higher is better")
        points = _against_size(runs.pick(task, metric))
        points = points[points["value"] > 0] if metric == "kl" else points
        if not points.empty:
            title = f"{task}: {metric} runs from {number(points['value'].min())} to {number(points['value'].max())}"
            across = Axis("weights (MB), lower is better", is_log=points["x"].max() > 4 * points["x"].min())
            charts.append(_chart(runs, title, Panel(points, axis, across), list(runs.results)))
    return charts


def tradeoff_charts(runs: Runs | Results) -> Charts:
    """Draws each run's speedups, in its last mode and at its heaviest load, against accuracy."""
    runs = _as_runs(runs)
    task, metric, across = next(_measures(runs), ("", "", Axis("")))
    if metric != "kl":
        metric, across = f"recovery_{metric}", Axis(f"{task}: recovery (%), higher is better")
    speedups = _at(runs, "speedup", lambda results: results.heaviest or results.lightest)
    speedups = speedups.drop_duplicates(["run", "scheme"], keep="last")
    rows = plotted_against(speedups, runs.pick(task, metric).query("value > 0"), ["run", "scheme"])
    axis = Axis("speedup over its own reference\nhigher is better", dashed=1)
    charts = Charts()
    for names, points in _by_machine(runs, rows):
        best = points.loc[points["value"].idxmax()]
        by = f"{best['scheme']} of {Path(best['model']).name}"
        title = f"On {best['machine']}, the best speedup is {best['value']:.2f}×, by {by}"
        charts.append(_chart(runs, title, Panel(points, axis, across), names))
    return charts


def compile_charts(runs: Runs | Results) -> Charts:
    """Draws the gain from torch.compile, at each run's lightest load, against the weights' size."""
    runs = _as_runs(runs)
    charts = Charts()
    for names, points in _by_machine(runs, _against_size(_at(runs, "compile_speedup", attrgetter("lightest")))):
        span = f"from {points['value'].min():.2f}× to {points['value'].max():.2f}×"
        panel = Panel(points, metric_axis("compile_speedup", dashed=1), Axis("weights (MB)", is_log=True))
        charts.append(_chart(runs, f"On {points['machine'].iloc[0]}, torch.compile gives {span}", panel, names))
    return charts


def _as_runs(given: Runs | Results) -> Runs:
    return given if isinstance(given, Runs) else Runs([given.run])


def _measures(runs: Runs) -> Iterator[tuple[str, str, Axis]]:
    """Yields each task that any run scored, with its metric and its axis."""
    requests = [task.task for results in runs.results.values() for task in results.own_answers(results.reference)]
    yield from ((task, "kl", metric_axis("kl", f"{task}: ", is_log=True)) for task in dict.fromkeys(requests))
    for task, metric in list(_leading_metrics(runs).items())[:_MOST_TASKS]:
        better = "higher" if metric.higher_is_better else "lower"
        yield task, metric.name, Axis(f"{task}: {metric.name}, {better} is better")


def _leading_metrics(runs: Runs) -> dict[str, Metric]:
    return {task.task: metric for results in runs.results.values() for task, metric in results.leading_metrics()}


def _against_size(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(x=rows["weight_bytes"].astype(float) / MB).dropna(subset="x")


def _at(runs: Runs, metric: str, load_of: Callable[[Results], Workload | None]) -> pd.DataFrame:
    loads = {name: load.name for name, results in runs.results.items() if (load := load_of(results))}
    rows = runs.figures[runs.figures["metric"] == metric]
    return rows[rows["workload"] == rows["run"].map(loads)]


def _by_machine(runs: Runs, rows: pd.DataFrame) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """Yields each machine's runs and their rows, since speeds from two machines never share a chart."""
    hardware = {name: str(results.machine.hardware) for name, results in runs.results.items()}
    for machine, points in rows.groupby(rows["run"].map(hardware), sort=False):
        yield [name for name in hardware if hardware[name] == machine], points


def _chart(runs: Runs, title: str, panel: Panel, expected: list[str]) -> Chart:
    """Draws a panel with a marker for each model. Its title names the expected runs that have no point in it."""
    if absent := [name for name in expected if name not in set(panel.points["run"])]:
        title += f"; not measured in {name_some(absent)}"
    models = dict.fromkeys(results.study.model for results in runs.results.values())
    names = {model: Path(model).name for model in models}
    names = names if len(set(names.values())) == len(names) else {model: model for model in models}
    markers = zip(names.values(), itertools.cycle(_MARKERS))
    shapes = {name: {"marker": marker, "markersize": 7} for name, marker in markers}
    points = panel.points.assign(shape=panel.points["model"].map(names))
    return point_chart(title, [replace(panel, points=points)], runs.schemes, shapes)


def comparison_page(runs: Runs) -> str:
    """Returns the page that compares runs of other models, machines or versions of the libraries."""
    title = f"Comparing {', '.join(runs.results)}"
    shown: list[Any] = [render("title", title, _UNPAIRED)]
    for topic, charts in {
        "Accuracy against size": size_charts(runs),
        "Speed against accuracy": tradeoff_charts(runs),
        "The gain from torch.compile": compile_charts(runs),
    }.items():
        shown += [render("heading", topic, topic, ""), *charts] if charts else []
    differences = _differences(runs)
    if differences.empty:
        shown.append(render("heading", "What differs", "These runs have the same settings", ""))
    else:
        shown.append(render("heading", "What differs", f"These runs differ in {len(differences)} settings", ""))
        shown.append(render("folded", "The settings", differences))
    for name, results in runs.results.items():
        shown += [render("heading", f"Verdict of {name}", results.study.model, ""), verdict(results)]
    parts = map(part_of, [*shown, *_speed_sections(runs), *_accuracy_sections(runs)])
    return page_of(list(filter(None, parts)), title)


def _differences(runs: Runs) -> pd.DataFrame:
    shared = set.intersection(*(set(results.schemes) for results in runs.results.values()))
    frame = pd.DataFrame({name: _settings(results, shared) for name, results in runs.results.items()}).fillna(MISSING)
    return frame[frame.nunique(axis=1) > 1].rename_axis("setting").reset_index()


def _settings(results: Results, shared: set[str]) -> dict[str, str]:
    about = results.run.manifest.provenance
    settings = results.study.model_dump(mode="json", exclude={"name", "output_dir", "data_dir", "found"}) | {
        "revision": results.plan.model.revision[:12],
        "schemes": ", ".join(results.schemes),
        "workloads": "; ".join(workload.describe() for workload in results.workloads),
        "tasks": ", ".join(task.name for task in results.plan.tasks),
        "machine": results.machine.describe(),
        "driver": results.machine.driver,
        "python": about.python,
        "commit": about.commit,
        **{f"{task.task}: items": digest(task.items)[:8] for task, _ in results.leading_metrics()},
        **about.packages,
    }
    for scheme in results.plan.schemes:
        if scheme.name in shared:
            facts = {"summary": scheme.summary}
            facts |= scheme.weights.model_dump(include={"load", "ignore", "calibration"})
            facts |= scheme.settings.model_dump(exclude={"kv_cache_dtype"})  # the summary has it
            facts["revision"] = scheme.source.revision[:12]
            settings |= {f"{scheme.name}: {name}": value for name, value in facts.items()}
    stated = results.study.model_dump(mode="json", exclude_defaults=True)
    settings |= {f"{entry['name']}: settings": entry for entry in stated.get("tasks", []) + stated.get("workloads", [])}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}


def _speed_sections(runs: Runs) -> Iterator[Any]:
    """Yields a section for each workload and machine. Workloads go by what they send, and not by their names."""
    names: dict[tuple[str, object], dict[str, str]] = defaultdict(dict)
    for run, results in runs.results.items():
        for workload in results.workloads:
            names[workload.describe(), results.machine.hardware].setdefault(run, workload.name)
    variants = pd.MultiIndex.from_frame(runs.variants[["scheme", "mode"]].drop_duplicates())
    for (work, _), timed in names.items():
        first = next(iter(timed))
        ending = "." if len(timed) > 1 else f", only {first} timed this."
        yield render("heading", work, work, f"On {runs.results[first].machine.describe()}{ending}")
        panels = [
            Panel(by_mode(runs.results[run].pick(name, "speedup")), metric_axis("speedup", f"{run}: ", dashed=1))
            for run, name in timed.items()
        ]
        if any(len(panel.points) for panel in panels):
            yield row_chart("Speedups over each run's own reference", panels, runs.schemes)
        columns = {
            f"{run}: {METRICS[metric].label}": estimated(runs.results[run].pick(name, metric))
            for metric in ("output_throughput", "speedup", "median_tpot_ms")
            for run, name in timed.items()
        }
        yield render("folded", "The figures", side_by_side(columns, variants))


def _accuracy_sections(runs: Runs) -> Iterator[Any]:
    for task, metric in _leading_metrics(runs).items():
        labels = {metric.name: metric.name, f"recovery_{metric.name}": "recovery", "kl": METRICS["kl"].label}
        columns = {
            f"{run}: {label}": estimated(results.pick(task, name), by_mode=False)
            for name, label in labels.items()
            for run, results in runs.results.items()
        }
        yield render("heading", task, task, "")
        yield render("folded", "The scores", side_by_side(columns, pd.Index(runs.schemes, name="scheme")))
