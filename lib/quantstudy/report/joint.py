"""This module sets runs side by side, in charts and on a page. A marker is a model, and one run is a set of one."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import pandas as pd

from quantstudy.analysis.frames import Results, Runs
from quantstudy.config.workloads import Workload
from quantstudy.files import digest
from quantstudy.report.advice import Advice, describe_calibration, describe_scheme
from quantstudy.report.chart import Axis, Chart, Charts, Panel, metric_axis, plotted_against, point_chart
from quantstudy.report.page import page_of
from quantstudy.report.sections import definitions, render
from quantstudy.report.tables import table_of
from quantstudy.report.wording import MISSING, describe_task, name_some
from quantstudy.units import MB

_MARKERS = "o^sDvP*X"
_MOST_TASKS = 6
_RECOVERY = Axis("% of its own reference's score\nhigher is better")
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
            metric, axis = f"recovery_{metric}", _RECOVERY
        rows = runs.pick(task, metric)
        rows = rows[rows["value"] > 0] if metric == "kl" else rows
        points = _against_size(rows)
        if not points.empty:
            title = f"Accuracy against size, on {describe_task(task)}"
            if sizeless := sorted(set(rows["scheme"]) - set(points["scheme"])):  # such as a function that gives floats
                title += f"; no size was measured for {name_some(sizeless)}"
            across = Axis("weights (MB), lower is better", is_log=points["x"].max() > 4 * points["x"].min())
            charts.append(_chart(runs, title, Panel(points, axis, across), list(runs.results)))
    return charts


def tradeoff_charts(runs: Runs | Results) -> Charts:
    """Draws each run's speedups, in its best mode and at its heaviest load, against accuracy."""
    runs = _as_runs(runs)
    task, metric, across = next(_measures(runs), ("", "", Axis("")))
    if metric != "kl":
        metric, across = f"recovery_{metric}", Axis(f"{task}: recovery (%), higher is better")
    speedups = _at(runs, "overall_speedup", lambda results: results.heaviest or results.lightest)
    speedups = speedups.sort_values("value").drop_duplicates(["run", "scheme"], keep="last")
    rows = plotted_against(speedups, runs.pick(task, metric).query("value > 0"), ["run", "scheme"])
    axis = Axis("speedup over its own reference,\nat the heaviest load", dashed=1)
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


def model_size_chart(runs: Runs) -> Chart | None:
    """Draws each scheme's KL against the size of the model. Its title compares only runs that read the same task."""
    parameters = {name: results.plan.model.shape.parameters / 1e9 for name, results in runs.results.items()}
    rows = runs.figures.query("metric == 'common_kl' and value > 0")
    rows = rows.assign(x=rows["run"].map(parameters), shape="on " + rows["workload"].map(describe_task))
    rows = rows[rows.groupby("scheme")["x"].transform("nunique") > 1].sort_values("x")
    if rows.empty:
        return None
    alike = rows.groupby(["scheme", "workload"])
    smallest, largest = alike.first(), alike.last()
    trends = {"less": largest["high"] < smallest["low"], "more": largest["low"] > smallest["high"]}
    names = {word: list(is_so[is_so].index.unique("scheme")) for word, is_so in trends.items()}
    clauses = [f"{word} with {name_some(schemes)}" for word, schemes in names.items() if schemes]
    title = f"A larger model changes {', and '.join(clauses)}" if clauses else "No scheme's KL clearly depends on size"
    shapes = {name: {"marker": marker} for name, marker in zip(rows["shape"].unique(), itertools.cycle(_MARKERS))}
    panel = Panel(rows, metric_axis("kl", is_log=True), Axis("billions of parameters", is_log=True), is_joined=True)
    return point_chart(title, [panel], {name: name for name in runs.schemes}, shapes)


def _what_each_picks(runs: Runs) -> str:
    leads = {name: Advice(results).lead for name, results in runs.results.items()}
    picks = [f"In `{name}`, {lead.goal.lower()}: {lead.headline}." for name, lead in leads.items() if lead]
    budgets = {results.decision.budget and results.decision.budget.describe() for results in runs.results.values()}
    return " ".join(picks) + " Their accuracy budgets differ, and so their grades do not compare." * (len(budgets) > 1)


def _as_runs(given: Runs | Results) -> Runs:
    return given if isinstance(given, Runs) else Runs([given.run])


def _measures(runs: Runs) -> Iterator[tuple[str, str, Axis]]:
    """Yields each task that any run scored, with its metric and its axis."""
    requests = [task.task for results in runs.results.values() for task in results.own_answers(results.reference)]
    yield from ((task, "kl", metric_axis("kl", f"{task}: ", is_log=True)) for task in dict.fromkeys(requests))
    leading = {task.task: metric for results in runs.results.values() for task, metric in results.leading_metrics()}
    for task, metric in list(leading.items())[:_MOST_TASKS]:
        better = "higher" if metric.higher_is_better else "lower"
        yield task, metric.name, Axis(f"{task}: {metric.name}, {better} is better")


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
    return point_chart(title, [replace(panel, points=points)], {name: name for name in runs.schemes}, shapes)


def comparison_page(runs: Runs) -> str:
    """Returns the page that compares runs of other models, machines or versions of the libraries."""
    title = f"Comparing {', '.join(runs.results)}"
    shown = [render("title", title, _what_each_picks(runs))]
    if leading := model_size_chart(runs):
        shown += [render("heading", leading.title, leading.title, ""), render("picture", leading.untitled())]
    shown.append(render("note", _UNPAIRED))
    topics = {
        "Accuracy against size": size_charts(runs),
        "Speed against accuracy": tradeoff_charts(runs),
        "The gain from torch.compile": compile_charts(runs),
    }
    for topic, charts in topics.items():
        if pictures := [render("picture", chart).data for chart in charts]:
            shown.append(render("section", topic, topic, pictures, bool(leading)))
    settings = pd.DataFrame({name: _settings(results) for name, results in runs.results.items()}).fillna(MISSING)
    tables = {
        "What differs between the runs": settings[settings.nunique(axis=1) > 1].reset_index(names="setting"),
        "All variants": table_of(runs.results, "overview").fillna(MISSING),
    }
    shown += [render("folded", caption, table) for caption, table in tables.items() if not table.empty]
    shown.append(render("section", "Method and definitions", "Method and definitions", [definitions().data], True))
    return page_of([part.data for part in shown], title)


def _settings(results: Results) -> dict[str, str]:
    """Returns what shaped a run: its study, what planning made of that, and its machine and code."""
    spelt_out_below = {"schemes", "workloads", "tasks"}
    settings = results.study.model_dump(mode="json", exclude={"name", "output_dir", "data_dir", *spelt_out_below})
    settings["revision"] = results.plan.model.revision[:12]
    settings |= {f"workload {workload.name}": workload.describe() for workload in results.workloads}
    for scheme in results.plan.schemes:
        facts = [describe_scheme(results, scheme.name), scheme.weights.load, describe_calibration(scheme)]
        settings[f"scheme {scheme.name}"] = "; ".join(filter(None, [*facts, scheme.source.revision[:12]]))
    settings |= {
        f"task {task.task}": f"{len(task.items):,} items, with the checksum {digest(task.items)[:8]}"
        for task, _ in results.leading_metrics()
    }
    settings |= results.environment
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
