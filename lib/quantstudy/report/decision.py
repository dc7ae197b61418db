"""The first screen: the one pick that matters most, with all that a decision needs."""

import math
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.verdict import Pick, Verdict
from quantstudy.report import phone
from quantstudy.report.advice import advise, describe_capacity, describe_gain, describe_replicas, why_tied
from quantstudy.report.chart import Chart, colours, plot_style, short_label
from quantstudy.report.evidence import describe_accuracy
from quantstudy.runs.records import VariantKey
from quantstudy.units import format_bytes

_GOALS_FIRST = ("cost", "throughput", "latency", "memory")
_MOST_ROWS = 9
_AXES = {
    "cost": "times as cheap as",
    "throughput": "times the throughput of",
    "latency": "times as fast as",
    "memory": "times smaller than",
}
_MODES = {
    "eager": "without torch.compile",
    "graphs": "in CUDA graphs, without torch.compile",
    "compiled": "with torch.compile",
}


class Decision(NamedTuple):
    goal: str
    headline: str
    facts: dict[str, str]
    serve: VariantKey | None
    chart: Chart | None


def decision(results: Results, verdict: Verdict) -> Decision | None:
    """For cost if the study has a price and a target, and else for throughput, latency or memory."""
    if not verdict.picks:
        return None
    pick, advice = min(
        zip(verdict.picks, advise(results, verdict), strict=True),
        key=lambda pair: _GOALS_FIRST.index(pair[0].contest.goal),
    )
    facts = _facts(results, verdict, pick, pick.best) if pick.best else {"Why": " ".join(advice.details)}
    if pick.hopeful:
        facts["Still open"] = f"{pick.hopeful}: {describe_accuracy(pick.hopeful.scheme, results, verdict)}"
    throughput = next((other for other in verdict.picks if other.contest.goal == "throughput"), pick)
    charted = throughput if pick.contest.goal == "cost" else pick  # whole replicas would hide the differences
    return Decision(
        f"{advice.goal}: {advice.measure}", advice.headline, facts, pick.best, _chart(results, verdict, charted)
    )


def describe_scheme(results: Results, name: str) -> str:
    """What a scheme is, with the server settings that its own entry gives it."""
    scheme = results.plan.scheme(name)
    shared = results.study.engine_args | results.study.env
    settings = scheme.server.engine_args | scheme.server.env
    own = [f"{key}={value}" for key, value in settings.items() if shared.get(key) != value]
    return f"{scheme.summary}; with {', '.join(own)}" if own else scheme.summary


def _facts(results: Results, verdict: Verdict, pick: Pick, key: VariantKey) -> dict[str, str]:
    others = [other for other in (pick.against, pick.fair_baseline) if other and other.scheme != key.scheme]
    capacities = (describe_capacity(other, key) for other in verdict.picks)
    slos = dict.fromkeys(workload.slo.describe() for workload in results.workloads if workload.slo)
    facts = {
        "What it is": f"{describe_scheme(results, key.scheme)}, {_MODES[key.mode]}.",
        "Gain": " ".join([*(describe_gain(pick, key, other) for other in others), why_tied(pick)]).strip(),
        "Size": _size(results, key, pick.against),
        "Accuracy": describe_accuracy(key.scheme, results, verdict),
        "SLO": " ".join([*(f"{slo}." for slo in slos), next(filter(None, capacities), "")]).strip(),
        "Cost": describe_replicas(results, pick, key),
    }
    return {label: text for label, text in facts.items() if text}


def _size(results: Results, key: VariantKey, against: VariantKey | None) -> str:
    ours = results.proof(key)
    theirs = results.proof(against) if against and against.scheme != key.scheme else None
    if not ours:
        return ""
    comparison = f", against {format_bytes(theirs.weight_bytes)}" if theirs else ""
    return f"{format_bytes(ours.weight_bytes)} of weights{comparison}."


def _chart(results: Results, verdict: Verdict, pick: Pick) -> Chart | None:
    """Each scheme's best mode against the reference's, with the verdict's own estimates."""
    gains = _gains(pick)
    if len(gains) < 2:
        return None
    colour = colours(results.schemes)
    label = f"{_AXES[pick.contest.goal]} {pick.against}"
    with plot_style():
        figure = Figure(figsize=(phone.WIDTH_INCHES, 1.5 + 0.26 * len(gains)), layout="constrained")
        axes: Any = figure.subplots()
        for row, (key, gain) in enumerate(gains.items()):
            axes.plot(
                [gain.low, gain.high if math.isfinite(gain.high) else gain.value],
                [row, row],
                color=colour[key.scheme],
                linewidth=2,
            )
            axes.plot(gain.value, row, color=colour[key.scheme], **_marker(verdict.grades[key.scheme]))
        axes.axvline(1, color="black", linewidth=1, linestyle="--", zorder=1)
        axes.set_yticks(range(len(gains)), [short_label(key.scheme, 14) for key in gains])
        axes.set(ylim=(len(gains) - 0.5, -0.5), xlim=(0, None), xlabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", visible=False)
        kinds = {_marker(verdict.grades[key.scheme])["label"]: _marker(verdict.grades[key.scheme]) for key in gains}
        keys = [Line2D([], [], color="#555555", linestyle="", **style) for style in kinds.values()]
        figure.legend(
            handles=keys,
            loc="outside lower center",
            ncols=len(keys),
            frameon=False,
            fontsize=8,
            columnspacing=0.6,
            handletextpad=0,
        )
    return Chart(figure, "Each scheme in its best mode", f"With 95% intervals: {label}.")


def _gains(pick: Pick) -> dict[VariantKey, Interval]:
    """Of the best schemes, the pick and the reference, best first."""
    merits = pick.contest.merits
    if not pick.against:
        return {}
    ranked = sorted(merits, key=lambda key: (key not in (pick.best, pick.against), -merits[key]))
    best_modes: dict[str, VariantKey] = {}
    for key in ranked:
        best_modes.setdefault(key.scheme, key)
    shown = sorted(list(best_modes.values())[:_MOST_ROWS], key=lambda key: -merits[key])
    gains = {key: Interval(1, 1, 1) if key == pick.against else pick.gain(key, pick.against) for key in shown}
    return {key: gain for key, gain in gains.items() if gain}


def _marker(grade: str) -> dict[str, Any]:
    if grade == "outside":
        return {"marker": "X", "markersize": 8, "label": "outside the budget"}
    if grade in ("open", "unchecked"):
        return {"marker": "o", "markersize": 7, "markerfacecolor": "white", "label": "accuracy unknown"}
    return {"marker": "o", "markersize": 7, "label": "may be served"}
