"""What all plots share: one colour for each scheme, one marker for each mode, and a title that states a finding."""

import base64
import copy
import functools
import io
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib
import matplotlib.style
import pandas as pd
from IPython.display import display
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from quantstudy.analysis.closeness import NEAR_IDENTICAL
from quantstudy.analysis.joined import Runs
from quantstudy.config.tasks import Budget
from quantstudy.report.colours import GREY, colours

MARKERS = {"eager": "o", "graphs": "s", "compiled": "D"}
OTHER_SCHEMES: dict[str, Any] = {"color": "#bbbbbb", "linestyle": "", "marker": ".", "label": "other schemes"}
_WIDTH_INCHES = 5.6  # so that its type is still 9 pixels high on a phone
_DOTS_PER_INCH = 130
_TITLE_WIDTH = 54
_LABEL_WIDTH = 16
_COLUMN_INCHES = 3.3
_PAPER_POINTS = 7

Arguments = ParamSpec("Arguments")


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
        """Names its run in the title."""
        self.title = f"{run}: {self.title}"
        _set_title(self.figure, self.title)
        return self

    @property
    def alt(self) -> str:
        return f"{self.title}. {self.description}"

    def png(self) -> str:
        """The picture, in base64."""
        image = io.BytesIO()
        with plot_style():
            self.figure.set_dpi(_DOTS_PER_INCH)
            FigureCanvasAgg(self.figure).print_png(image)  # `savefig` would draw it twice
        return base64.b64encode(image.getvalue()).decode()

    def save(self, path: str | Path, width: float = _COLUMN_INCHES) -> None:
        """For a paper, as PDF or SVG: so many inches wide, with 7-point type and no title."""
        with plot_style(), matplotlib.rc_context({"pdf.fonttype": 42, "font.size": _PAPER_POINTS}):
            _for_paper(copy.deepcopy(self.figure), width).savefig(path, dpi=300)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        return {"image/png": self.png(), "text/plain": self.title}, {"image/png": {"alt": self.alt}}


def _for_paper(figure: Figure, width: float) -> Figure:
    """Panels that would be too narrow go one above the other, and the legend below them."""
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    is_stacked = len(panels) > 1 and width / len(panels) < 1.6
    height = max(1.6, 0.55 * figure.get_figheight()) * (0.8 * len(panels) if is_stacked else 1)
    if is_stacked:
        grid = figure.add_gridspec(len(panels), 1)
        for row, axes in enumerate(panels):
            axes.set_subplotspec(grid[row])
            axes.tick_params(labelleft=True)
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in panels))]
    keys: list[Any] = [key for legend in legends for key in legend.legend_handles]
    labels = [text.get_text() for legend in legends for text in legend.get_texts()]
    figure.legends = []
    if keys:
        columns = max(1, int(width / (0.35 + 0.055 * max(map(len, labels)))))
        figure.legend(keys, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1)
        height += 0.14 * math.ceil(len(keys) / columns)
    figure.suptitle("")
    for axes in panels:
        label = re.sub(r"\n(?=(lower|higher) is)", ", ", axes.get_xlabel())
        axes.set_xlabel(textwrap.fill(label, int(16 * width / (is_stacked or len(panels)))))
        axes.set_ylabel(textwrap.fill(axes.get_ylabel(), 36).replace("is\nbetter", "is better"))
        axes.tick_params(labelsize=_PAPER_POINTS)
        axes.legend_ = None  # its `remove` would reach the original
        for line in axes.lines:
            line.set(markersize=0.7 * line.get_markersize(), linewidth=0.7 * line.get_linewidth())
    for text in figure.findobj(Text):
        text.set_fontsize(_PAPER_POINTS)
    figure.set_size_inches(width, height)
    return figure


class Charts(list[Chart]):
    """A list that shows its charts, as the value of a notebook's cell."""

    def _ipython_display_(self) -> None:
        display(*self)


def displayed(function: Callable[Arguments, list[Chart]]) -> Callable[Arguments, Charts]:
    """For a function that returns a run's charts. Given several runs, it returns those of each."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Charts:
        if not (args and isinstance(args[0], Runs)):
            return Charts(function(*args, **kwargs))
        each: Any = function
        runs = args[0].results.items()
        return Charts(chart.of(name) for name, results in runs for chart in each(results, *args[1:], **kwargs))

    return wrapper


@dataclass(frozen=True)
class Panel:
    """One set of axes in an interval chart."""

    rows: pd.DataFrame  # scheme, mode, value, low, high
    label: str
    neutral: float | None = None  # where a comparison would show no difference
    limit: float | None = None  # of the budget


@contextmanager
def plot_style() -> Iterator[None]:
    """Applies the report's style. A name with two dollar signs in it is not mathematics."""
    own = {"text.parse_math": False, "font.size": 10, "font.sans-serif": ["DejaVu Sans"]}
    with matplotlib.style.context(["seaborn-v0_8-whitegrid", own]):
        yield


def short_label(name: str, width: int = _LABEL_WIDTH) -> str:
    """A name on two lines at most. What does not fit goes from the middle, as names often differ at the end."""
    name = name if len(name) <= 2 * width else f"{name[:width]}…{name[1 - width :]}"
    return "\n".join(name[start : start + width] for start in range(0, len(name), width))


def new_figure(title: str, height: float) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    _set_title(figure, title)
    return figure


def _set_title(figure: Figure, title: str) -> None:
    figure.suptitle(textwrap.fill(title, _TITLE_WIDTH), x=0.01, ha="left", fontweight="bold", fontsize=11)


def interval_chart(title: str, panels: list[Panel], all_schemes: list[str], show_modes: bool = True) -> Chart:
    """Panels, two abreast, with a row for each scheme and a whisker for each 95% interval."""
    panels = [panel for panel in panels if not panel.rows.empty]
    rows = pd.concat(panel.rows for panel in panels)
    schemes = [scheme for scheme in all_schemes if scheme in set(rows["scheme"])]
    modes = [mode for mode in MARKERS if mode in set(rows["mode"])] if show_modes else []
    with plot_style():
        columns = min(2, len(panels))
        tiers = math.ceil(len(panels) / columns)
        figure = new_figure(title, 0.8 + tiers * (0.9 + len(schemes) * (0.12 + 0.09 * max(len(modes), 1))))
        all_axes = figure.subplots(tiers, columns, sharey=True, squeeze=False).flatten()
        for axes, panel in zip(all_axes, panels, strict=False):
            _draw_panel(axes, panel, schemes, modes, colours(all_schemes))
            room = (68 - min(_LABEL_WIDTH, max(map(len, schemes)))) // columns
            axes.set_xlabel("\n".join(textwrap.fill(line, room) for line in panel.label.splitlines()))
        for axes in all_axes[len(panels) :]:
            axes.remove()
        all_axes[0].set_yticks(range(len(schemes)), [short_label(scheme) for scheme in schemes])
        all_axes[0].set_ylim(len(schemes) - 0.5, -0.5)
        if modes:
            keys = [Line2D([], [], color=GREY, linestyle="", label=mode, **marker(mode)) for mode in modes]
            figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    labels = "; ".join(panel.label for panel in panels).replace("\n", ", ")
    return Chart(figure, title, f"By scheme, with 95% intervals: {labels}.")


def add_legend(figure: Figure, schemes: list[str], modes: list[str], all_schemes: list[str]) -> None:
    colour = colours(all_schemes)
    keys = [Line2D([], [], color=colour[name], linewidth=5, label=short_label(name)) for name in schemes]
    if len(modes) > 1:
        keys += [Line2D([], [], color=GREY, linestyle="", label=mode, **marker(mode)) for mode in modes]
    if any(line.get_label() == OTHER_SCHEMES["label"] for axes in figure.axes for line in axes.lines):
        keys.append(Line2D([], [], **OTHER_SCHEMES))
    legend_below(figure, keys)


def draw_bands(axes: Any, budget: Budget | None) -> None:
    """Marks on an axis of KL where near-identical ends, and where the budget does."""
    axes.axvline(NEAR_IDENTICAL, color="black", linewidth=1, linestyle="--")
    if budget and budget.kl:
        axes.axvline(budget.kl, color="#D55E00", linewidth=1, linestyle=":")


def legend_below(figure: Figure, keys: list[Line2D]) -> None:
    columns = max(1, 66 // (6 + max(min(len(str(key.get_label())), 30) for key in keys)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(keys) / columns))
    spacing: dict[str, Any] = {"handlelength": 1, "columnspacing": 1.2}
    figure.legend(handles=keys, loc="outside lower center", ncols=columns, frameon=False, fontsize=9, **spacing)


def plain_log_scale(axes: Any, which: str) -> None:
    """Makes an axis logarithmic, with ticks that read 0.01 and 20, as mathtext is switched off."""
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    low, high = getattr(axes, f"get_{which}lim")()
    span = high / low
    if span < 4:
        axis.set_major_locator(MaxNLocator(5))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 300 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def marker(mode: str) -> dict[str, Any]:
    return {"marker": MARKERS[mode], "markersize": 6} | ({"markerfacecolor": "white"} if mode == "eager" else {})


def _draw_panel(axes: Any, panel: Panel, schemes: list[str], modes: list[str], colour: dict[str, str]) -> None:
    for row in panel.rows.replace([math.inf, -math.inf], math.nan).itertuples():
        offset = 0.28 * (modes.index(row.mode) - (len(modes) - 1) / 2) if modes else 0
        y = schemes.index(row.scheme) + offset
        axes.plot([row.low, row.high], [y, y], color=colour[row.scheme], linewidth=2)
        axes.plot(row.value, y, color=colour[row.scheme], **marker(row.mode if modes else "graphs"))
    if panel.neutral is not None:
        axes.axvline(panel.neutral, color="black", linewidth=1, linestyle="--", zorder=1)
    elif panel.rows["low"].min() >= 0:
        axes.set_xlim(left=0, right=axes.get_xlim()[1] * 1.03)
    if panel.limit is not None:
        axes.axvline(panel.limit, color="#D55E00", linewidth=1, linestyle=":", zorder=1)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", visible=False)
