"""The chart of the first screen: each scheme's gain at the goal that matters most."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.verdict import Pick, Verdict
from quantstudy.report.advice import GOALS
from quantstudy.report.chart import Chart, plot_style, short_label
from quantstudy.report.colours import colours
from quantstudy.runs.records import VariantKey

_MOST_ROWS = 9


def gain_chart(results: Results, verdict: Verdict, pick: Pick) -> Chart | None:
    """Each scheme's best mode against the reference's, with the verdict's own estimates."""
    if pick.contest.goal == "cost":  # whole replicas would hide the differences
        pick = next((other for other in verdict.picks if other.contest.goal == "throughput"), pick)
    gains = _gains(pick)
    if len(gains) < 2:
        return None
    colour = colours(results.schemes)
    label = f"{GOALS[pick.contest.goal].gain.format('times')} {pick.against}"
    with plot_style():
        figure = Figure(figsize=(4.1, 1.5 + 0.26 * len(gains)), layout="constrained")
        axes: Any = figure.subplots()
        for row, (key, gain) in enumerate(gains.items()):
            high = gain.high if math.isfinite(gain.high) else gain.value
            axes.plot([gain.low, high], [row, row], color=colour[key.scheme], linewidth=2)
            axes.plot(gain.value, row, color=colour[key.scheme], **_marker(verdict.grades[key.scheme]))
        axes.axvline(1, color="black", linewidth=1, linestyle="--", zorder=1)
        axes.set_yticks(range(len(gains)), [short_label(key.scheme, 14) for key in gains])
        axes.set(ylim=(len(gains) - 0.5, -0.5), xlim=(0, None), xlabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", visible=False)
        kinds = {_marker(verdict.grades[key.scheme])["label"]: _marker(verdict.grades[key.scheme]) for key in gains}
        keys = [Line2D([], [], color="#555555", linestyle="", **style) for style in kinds.values()]
        figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False, fontsize=8)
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
