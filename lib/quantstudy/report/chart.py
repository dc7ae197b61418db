"""This module draws the two kinds of chart: a row for each scheme, and points of one quantity against another.

Both show estimates with whiskers, under a title that states a finding. A colour means one scheme.
"""

import base64
import colorsys
import copy
import functools
import io
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd
from IPython.display import display
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from quantstudy.analysis.frames import Results, Runs
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.metrics import METRICS

Shapes = dict[str, dict[str, Any]]  # matplotlib's marker for each value of a panel's column `shape`
Labels = dict[str, str]  # what a chart calls each scheme

_SHAPES: Shapes = {
    "eager": {"marker": "o", "markerfacecolor": "white"},
    "graphs": {"marker": "s"},
    "compiled": {"marker": "D"},
    "confirmed": {"marker": "*", "markersize": 16},  # a rate that a long test held
}
_PLAIN_SHAPE = {"marker": "s", "markersize": 6}
_DASHED: dict[str, Any] = {"color": "black", "linewidth": 1, "linestyle": "--", "zorder": 1}
_DOTTED: dict[str, Any] = {"color": "#d55e00", "linewidth": 1, "linestyle": ":", "zorder": 1}
_WIDTH_INCHES = 5.6  # so that its type is still 9 pixels high on a phone
_DOTS_PER_INCH = 130
_TITLE_WIDTH = 54
_LABEL_WIDTH = 16
_COLUMN_INCHES = 3.3
_PAPER_POINTS = 7
_SAME_PLACE = 0.012  # of the axes

_GREY = "#555555"
# These schemes keep their colours on every page, and the colours are safe for colour-blind readers.
_COMMON = {
    "baseline": _GREY,
    "int8wo": "#0072b2",
    "int4wo": "#e69f00",
    "awq": "#009e73",
    "bnb-nf4": "#cc79a7",
    "w8a8": "#d55e00",
    "fp8": "#56b4e9",
    "gptq": "#882255",
    "w4a16": "#999933",
    "auto": "#332288",
}
_FURTHER = ["#87e", "#610", "#e37", "#6c3", "#000", "#a49", "#a75", "#173", "#b8860b", "#4a9"]
_GOLDEN_RATIO = 0.618  # steps of it round the hues never repeat, and lie far apart


def colours(schemes: Iterable[str]) -> dict[str, str]:
    hues = ((step * _GOLDEN_RATIO % 1, 0.3 + 0.1 * (step % 4), 0.6) for step in itertools.count())
    further = itertools.chain(_FURTHER, (to_hex(colorsys.hls_to_rgb(*hue)) for hue in hues))
    return {name: _COMMON.get(name) or next(further) for name in schemes}


@dataclass(frozen=True)
class Axis:
    label: str
    is_log: bool = False
    from_zero: bool = False
    least_span: float = 0  # so that a hair's difference does not fill the axis
    dashed: float | None = None  # a line, such as where a comparison would show no difference
    dotted: float | None = None  # a line at the limit of the budget


def metric_axis(metric: str, where: str = "", **options: Any) -> Axis:
    """Labels an axis with a metric's name, unit and direction."""
    row = METRICS[metric]
    unit = {"share": " (%)", "nats": " (nats)"}.get(row.unit, "")
    return Axis(f"{where}{row.label}{unit}\n{row.better} is better", **options)


@dataclass(frozen=True)
class Panel:
    """One set of axes. Its points have a `scheme`, and a `value` with its `low` and `high`, as figures do.

    A column `shape` gives them markers. Points of a point chart also have an `x`, and may have `x_low` and `x_high`.
    """

    points: pd.DataFrame
    axis: Axis  # of `value`
    across: Axis = Axis("")  # of `x`
    is_joined: bool = False  # by a line for each scheme and shape
    front: pd.DataFrame | None = None  # a dashed line through its `x` and `value`


def by_mode(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(shape=rows["mode"])


def plotted_against(rows: pd.DataFrame, across: pd.DataFrame, on: list[str]) -> pd.DataFrame:
    """Gives each row the figure of `across` that matches it as its `x`."""
    ends = {"value": "x", "low": "x_low", "high": "x_high"}
    return rows.merge(across[[*on, *ends]].rename(columns=ends), on=on)


@dataclass
class Chart:
    """A plot that shows itself in a notebook, with alt text. `figure` is matplotlib's, to change or save."""

    figure: Figure
    title: str
    description: str

    def untitled(self) -> "Chart":
        """Removes the title, for a chart under a heading that says the same."""
        self.figure.suptitle("")
        return self

    def of(self, run: str) -> "Chart":
        """Names the chart's run in its title."""
        self.title = f"{run}: {self.title}"
        _set_title(self.figure, self.title)
        return self

    @property
    def alt(self) -> str:
        return f"{self.title}. {self.description}"

    def png(self) -> str:
        """Returns the picture, in base64."""
        image = io.BytesIO()
        with plot_style():
            self.figure.set_dpi(_DOTS_PER_INCH)
            FigureCanvasAgg(self.figure).print_png(image)  # `savefig` would draw it twice
        return base64.b64encode(image.getvalue()).decode()

    def save(self, path: str | Path, width: float = _COLUMN_INCHES) -> None:
        """Saves the chart for a paper, as PDF or SVG: so many inches wide, with 7-point type and no title."""
        with plot_style(), matplotlib.rc_context({"pdf.fonttype": 42, "font.size": _PAPER_POINTS}):
            _for_paper(copy.deepcopy(self.figure), width).savefig(path, dpi=300)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        return {"image/png": self.png(), "text/plain": self.title}, {"image/png": {"alt": self.alt}}


def _for_paper(figure: Figure, width: float) -> Figure:
    """Fits a figure to a width. Its panels keep their places, and their labels and the legend are laid out anew."""
    keys = [key for legend in figure.legends for key in legend.legend_handles]
    figure.legends = []
    figure.suptitle("")
    height = max(1.6, 0.62 * figure.get_figheight())
    figure.set_size_inches(width, height)
    legend_below(figure, keys, _PAPER_POINTS)
    grid: Any = figure.axes[0].get_gridspec()
    for axes in figure.axes:
        axes.set_xlabel(_rewrapped(axes.get_xlabel(), 0.75 * width / grid.ncols))
        axes.set_ylabel(_rewrapped(axes.get_ylabel(), 0.75 * height / grid.nrows))
        axes.tick_params(labelsize=_PAPER_POINTS)
        for line in axes.lines:
            line.set(markersize=0.7 * line.get_markersize(), linewidth=0.7 * line.get_linewidth())
    for text in figure.findobj(Text):
        text.set_fontsize(_PAPER_POINTS)
    return figure


def _rewrapped(label: str, inches: float) -> str:
    in_one_line = re.sub(r"\n(?=(lower|higher) is)", ", ", label).replace("\n", " ")
    return textwrap.fill(in_one_line, int(16 * inches))


class Charts(list[Chart]):
    """A list that shows its charts, as the value of a notebook's cell."""

    def _ipython_display_(self) -> None:
        display(*self)


def displayed(function: Callable[[Results], list[Chart]]) -> Callable[[Results | Runs], Charts]:
    """Makes a function of one run take several too, and return charts that show themselves in a notebook."""

    @functools.wraps(function)
    def wrapper(results: Results | Runs) -> Charts:
        if isinstance(results, Runs):
            return Charts(chart.of(name) for name, each in results.results.items() for chart in function(each))
        return Charts(function(results))

    return wrapper


@contextmanager
def plot_style() -> Iterator[None]:
    """Applies the report's style. A name with two dollar signs in it is not mathematics."""
    style = {"text.parse_math": False, "font.size": 10, "font.sans-serif": ["DejaVu Sans"]}
    with matplotlib.style.context(["seaborn-v0_8-whitegrid", style]):
        yield


def _set_title(figure: Figure, title: str) -> None:
    figure.suptitle(textwrap.fill(title, _TITLE_WIDTH), x=0.01, ha="left", fontweight="bold", fontsize=11)


def new_figure(title: str, height: float, width: float = _WIDTH_INCHES) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    _set_title(figure, title)
    return figure


@plot_style()
def row_chart(
    title: str, panels: list[Panel], schemes: Labels, width: float = _WIDTH_INCHES, is_one_scale: bool = False
) -> Chart:
    """Draws panels, two abreast, with a row for each scheme, or else for each value of the points' column `row`."""
    panels = [panel for panel in panels if not panel.points.empty]
    points = pd.concat(panel.points for panel in panels)
    by = "row" if "row" in points else "scheme"
    rows = list(points[by].unique())
    colour = colours(schemes)
    columns = min(2, len(panels))
    tiers = math.ceil(len(panels) / columns)
    figure = new_figure(title, 0.7 + tiers * (0.9 + 0.34 * len(rows)), width)
    all_axes = figure.subplots(tiers, columns, sharex=is_one_scale, sharey=True, squeeze=False).flatten()
    for axes, panel in zip(all_axes, panels, strict=False):
        for name, in_row in panel.points.groupby(by, sort=False):
            step = min(0.28, 0.6 / len(in_row))
            for lane, point in enumerate(in_row.to_dict("records")):
                x = Interval(point["value"], point["low"], point["high"])
                y = Interval.exactly(rows.index(name) + step * (lane - (len(in_row) - 1) / 2))
                _draw_estimate(axes, x, y, colour[point["scheme"]], _SHAPES.get(point.get("shape", ""), {}))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", visible=False)
        axes.tick_params(labelbottom=True)
    for axes, panel in zip(all_axes, panels, strict=False):  # once all are drawn, as they may share their limits
        _set_axis(axes, "x", panel.axis, (int(12.2 * width) - _LABEL_WIDTH) // columns)
    for axes in all_axes[len(panels) :]:
        axes.remove()
    all_axes[0].set_yticks(range(len(rows)), [_short_label(schemes.get(row, row)) for row in rows])
    all_axes[0].set_ylim(len(rows) - 0.5, -0.5)
    legend_below(figure, _legend_keys(points, schemes if by == "row" else {}, _SHAPES))
    return Chart(figure, title, _describe([panel.axis.label for panel in panels]))


@plot_style()
def point_chart(title: str, panels: list[Panel], schemes: Labels, shapes: Shapes = _SHAPES) -> Chart:
    """Draws panels of points, one above the other."""
    points = pd.concat(panel.points for panel in panels)
    colour = colours(schemes)
    figure = new_figure(title, 0.9 + 2.9 * len(panels))
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
        if panel.front is not None:
            axes.plot(panel.front["x"], panel.front["value"], **_DASHED)
        for point in panel.points.to_dict("records"):
            x = Interval(point["x"], point.get("x_low", point["x"]), point.get("x_high", point["x"]))
            y = Interval(point["value"], point["low"], point["high"])
            _draw_estimate(axes, x, y, colour[point["scheme"]], shapes.get(point.get("shape", ""), {}))
        for (scheme, shape), line in panel.points.groupby(["scheme", "shape"]) if panel.is_joined else []:
            style = ":" if shape == "eager" else "-"
            axes.plot(line["x"], line["value"], color=colour[str(scheme)], linewidth=1, linestyle=style)
        _set_axis(axes, "x", panel.across, 60)
        _set_axis(axes, "y", panel.axis, 40)
        _uncover_points(axes)
    legend_below(figure, _legend_keys(points, schemes, shapes))
    labels = [f"{panel.axis.label}, against {panel.across.label}" for panel in panels]
    if panels[0].front is not None:
        labels.append("the search's forecast is dashed")
    return Chart(figure, title, _describe(labels))


def _draw_estimate(axes: Any, x: Interval, y: Interval, colour: str, shape: dict[str, Any]) -> None:
    """Draws a point, and a whisker for each of its intervals."""
    axes.plot([x.low, x.high], [y.value, y.value], color=colour, linewidth=1.5, alpha=0.6)
    axes.plot([x.value, x.value], [y.low, y.high], color=colour, linewidth=1.5, alpha=0.6)
    axes.plot(x.value, y.value, color=colour, zorder=3, **_PLAIN_SHAPE | shape)


def _uncover_points(axes: Any) -> None:
    """Draws a point smaller for each earlier one that it lies on, so that those still show around it."""
    markers = [line for line in axes.lines if line.get_marker() != "None"]
    axes.autoscale_view()
    places = [(axes.transScale + axes.transLimits).transform(line.get_xydata())[0] for line in markers]
    for index, line in enumerate(markers):
        covered = sum(math.dist(places[index], place) < _SAME_PLACE for place in places[:index])
        if covered and line.get_marker() != "*":  # a star is meant to lie on a point
            line.set(markersize=line.get_markersize() * 0.6**covered, markeredgewidth=0.5)


def _set_axis(axes: Any, which: str, axis: Axis, room: int) -> None:
    """Gives the axis `x` or `y` its lines, its scale and a label of so many characters a line."""
    draw_line = axes.axvline if which == "x" else axes.axhline
    for place, style in [(axis.dashed, _DASHED), (axis.dotted, _DOTTED)]:
        if place is not None:
            draw_line(place, **style)
    axes.set(**{f"{which}label": "\n".join(textwrap.fill(line, room) for line in axis.label.splitlines())})
    low, high = getattr(axes, f"get_{which}lim")()
    if high - low < axis.least_span:
        axes.set(**{f"{which}lim": ((low + high - axis.least_span) / 2, (low + high + axis.least_span) / 2)})
    if axis.from_zero:
        axes.set(**{f"{which}lim": (0, 1.03 * getattr(axes, f"get_{which}lim")()[1])})
    if axis.is_log:
        axes.set(**{f"{which}scale": "log"})
        low, high = getattr(axes, f"get_{which}lim")()
        subs = (1, 2, 5) if high / low < 300 else (1,)
        ticks = getattr(axes, f"{which}axis")
        ticks.set_major_locator(MaxNLocator(5) if high / low < 4 else LogLocator(subs=subs))
        ticks.set_major_formatter("{x:g}")  # since mathtext is switched off
        ticks.set_minor_formatter(NullFormatter())


def _legend_keys(points: pd.DataFrame, schemes: Labels, shapes: Shapes) -> list[Line2D]:
    """Returns a key for each of these schemes and shapes that a point has."""
    drawn = {name: colour for name, colour in colours(schemes).items() if name in set(points["scheme"])}
    keys = [Line2D([], [], color=drawn[name], linewidth=5, label=_short_label(schemes[name])) for name in drawn]
    markers = [name for name in shapes if name in set(points.get("shape", []))]
    return keys + [Line2D([], [], color=_GREY, linestyle="", label=name, **shapes[name]) for name in markers]


def legend_below(figure: Figure, keys: Sequence[Any], points: int = 9) -> None:
    """Adds a legend in type of so many points, and makes the figure taller by its rows."""
    if keys:
        room = int(108 * figure.get_figwidth() / points)  # in characters
        widest = max(len(line) for key in keys for line in key.get_label().splitlines())
        columns = max(1, room // (6 + widest))
        figure.set_figheight(figure.get_figheight() + 0.028 * points * math.ceil(len(keys) / columns))
        style: dict[str, Any] = {"handlelength": 1, "columnspacing": 1.2, "frameon": False, "fontsize": points}
        figure.legend(handles=keys, loc="outside lower center", ncols=columns, **style)


def _short_label(name: str) -> str:
    """Wraps a name. What does not fit goes from the middle, as names often differ at the end."""
    name, bracket, remark = name.partition(" (")
    name = name if len(name) <= 2 * _LABEL_WIDTH else f"{name[:_LABEL_WIDTH]}…{name[1 - _LABEL_WIDTH :]}"
    return "\n".join(textwrap.wrap(name, _LABEL_WIDTH, break_on_hyphens=False) + [f"({remark}"] * bool(bracket))


def _describe(labels: list[str]) -> str:
    return f"By scheme, with any 95% intervals: {'; '.join(labels)}.".replace("\n", ", ")
