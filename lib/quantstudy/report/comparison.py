"""Several runs side by side: other models, machines or library versions."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from quantstudy.analysis import joined
from quantstudy.analysis.frames import Results
from quantstudy.files import digest
from quantstudy.report import joint, sections
from quantstudy.report.cells import MISSING, estimated, side_by_side
from quantstudy.report.chart import Panel, interval_chart
from quantstudy.report.page import page_of, part_of
from quantstudy.report.sections import render

Runs = dict[str, Results]

_UNPAIRED = (
    "Figures from different runs are not paired: they were measured at other times, and perhaps on other machines or "
    "items, so they can differ by more than their intervals. Each run's speedups and recoveries, which are against its "
    "own reference, compare best."
)
_METRICS = {"output_throughput": "output tokens/s", "speedup": "speedup", "median_tpot_ms": "median TPOT (ms)"}


def comparison_page(together: joined.Runs) -> str:
    runs = together.results
    title = f"Comparing {', '.join(runs)}"
    differences = differences_table(runs)
    finding = (
        f"These runs differ in {len(differences)} settings" if len(differences) else "These runs have the same settings"
    )
    shown: list[Any] = [render("title", title, _UNPAIRED)]
    for topic, charts in {
        "Accuracy against size": joint.size_charts(together),
        "Speed against accuracy": joint.tradeoff_charts(together),
        "The gain from torch.compile": joint.compile_charts(together),
    }.items():
        shown += [render("heading", topic, topic, ""), *charts] if charts else []
    shown.append(render("heading", "What differs", finding, ""))
    if len(differences):
        shown.append(render("folded", "The settings", differences))
    for name, run in runs.items():
        shown += [render("heading", f"Verdict of {name}", run.study.model, ""), sections.verdict(run)]
    shown += _speed(runs)
    shown += _accuracy(runs)
    parts = [part_of(item) for item in shown]
    return page_of([part for part in parts if part], title)


def differences_table(runs: Runs) -> pd.DataFrame:
    shared = set.intersection(*(set(results.schemes) for results in runs.values()))
    frame = pd.DataFrame({name: _settings(results, shared) for name, results in runs.items()}).fillna(MISSING)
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


def _speed(runs: Runs) -> Iterator[Any]:
    """A section for each workload. Workloads go by what they send, as the same name can mean another."""
    names: dict[tuple[str, object], dict[str, str]] = {}
    for run, results in runs.items():
        for workload in results.workloads:  # speeds from two machines are no pair
            names.setdefault((workload.describe(), results.machine.hardware), {}).setdefault(run, workload.name)
    keys = list(dict.fromkeys(key for results in runs.values() for key in results.keys))
    schemes = list(dict.fromkeys(key.scheme for key in keys))
    for (work, _), own in names.items():
        first = next(iter(own))
        about = f"On {runs[first].machine.describe()}" + ("." if len(own) > 1 else f", only {first} timed this.")
        yield render("heading", work, work, about)
        panels = [
            Panel(runs[run].pick(name, "speedup"), f"{run}: speedup\nhigher is better", 1) for run, name in own.items()
        ]
        if any(len(panel.rows) for panel in panels):
            yield interval_chart("Speedups over each run's own reference", panels, schemes)
        columns = {
            f"{run}: {label}": estimated(runs[run].pick(name, metric))
            for metric, label in _METRICS.items()
            for run, name in own.items()
        }
        variants = pd.MultiIndex.from_tuples(keys, names=["scheme", "mode"])
        yield render("folded", "The figures", side_by_side(columns, variants))


def _accuracy(runs: Runs) -> Iterator[Any]:
    schemes = pd.Index(
        list(dict.fromkeys(name for results in runs.values() for name in results.schemes)), name="scheme"
    )
    tasks = {task.task: metric.name for results in runs.values() for task, metric in results.leading_metrics()}
    for task, metric in tasks.items():
        columns = {
            f"{run}: {label}": estimated(results.pick(task, name), by_mode=False)
            for name, label in [(metric, metric), (f"recovery_{metric}", "recovery"), ("kl", "mean KL")]
            for run, results in runs.items()
        }
        yield render("heading", task, task, "")
        yield render("folded", "The scores", side_by_side(columns, schemes))
