"""What all plots share: one colour for each scheme, one marker for each mode, and a title that states a finding."""

import base64
import functools
import io
import math
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec

import matplotlib
import pandas as pd
import seaborn as sns
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

MARKERS = {"eager": "o", "graphs": "s", "compiled": "D"}
OTHER_SCHEMES: dict[str, Any] = {"color": "#bbbbbb", "linestyle": "", "marker": ".", "label": "other schemes"}
_GREY = "#555555"
_COLOUR_BLIND_SAFE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#882255", "#999933", "#332288"]
_COLOUR_BLIND_SAFE += ["#44AA99", "#AA4499", "#117733", "#661100"]
_WIDTH_INCHES = 10
_DOTS_PER_INCH = 110
_LABEL_WIDTH = 24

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

    @property
    def alt(self) -> str:
        return f"{self.title}. {self.description}"

    def png(self) -> str:
        """The picture, in base64."""
        image = io.BytesIO()
        with plot_style():
            self.figure.savefig(image, format="png", dpi=_DOTS_PER_INCH)
        return base64.b64encode(image.getvalue()).decode()

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        return {"image/png": self.png(), "text/plain": self.title}, {"image/png": {"alt": self.alt}}


class Charts(list[Chart]):
    """A list that shows its charts, as the value of a notebook's cell."""

    def _ipython_display_(self) -> None:
        display(*self)


def displayed(function: Callable[Arguments, list[Chart]]) -> Callable[Arguments, Charts]:
    """For a function that returns charts."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Charts:
        return Charts(function(*args, **kwargs))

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
    with sns.axes_style("whitegrid"), matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        yield


def colours(schemes: list[str]) -> dict[str, str]:
    """Each scheme's colour.

    The baseline, which is first, is grey. Rows are labelled, so colours may repeat in a long study.
    """
    palette = _COLOUR_BLIND_SAFE
    return {name: palette[(index - 1) % len(palette)] if index else _GREY for index, name in enumerate(schemes)}


def short_label(name: str, width: int = _LABEL_WIDTH) -> str:
    """A name on two lines at most. What does not fit goes from the middle, as names often differ at the end."""
    name = name if len(name) <= 2 * width else f"{name[:width]}…{name[1 - width :]}"
    return "\n".join(name[start : start + width] for start in range(0, len(name), width))


def new_figure(title: str, height: float) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 95), x=0.01, ha="left", fontweight="bold", fontsize=12)
    return figure


def interval_chart(title: str, panels: list[Panel], all_schemes: list[str], show_modes: bool = True) -> Chart:
    """Panels side by side, with a row for each scheme and a whisker for each 95% interval."""
    panels = [panel for panel in panels if not panel.rows.empty]
    rows = pd.concat(panel.rows for panel in panels)
    schemes = [scheme for scheme in all_schemes if scheme in set(rows["scheme"])]
    modes = [mode for mode in MARKERS if mode in set(rows["mode"])] if show_modes else []
    with plot_style():
        figure = new_figure(title, 1.5 + len(schemes) * (0.16 + 0.13 * max(len(modes), 1)))
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, panel in zip(all_axes, panels, strict=True):
            _draw_panel(axes, panel, schemes, modes, colours(all_schemes))
            room = (110 - min(_LABEL_WIDTH, max(map(len, schemes)))) // len(panels)
            axes.set_xlabel("\n".join(textwrap.fill(line, room) for line in panel.label.splitlines()))
        all_axes[0].set_yticks(range(len(schemes)), [short_label(scheme) for scheme in schemes])
        all_axes[0].set_ylim(len(schemes) - 0.5, -0.5)
        if modes:
            keys = [Line2D([], [], color=_GREY, linestyle="", label=mode, **marker(mode)) for mode in modes]
            figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    labels = "; ".join(panel.label for panel in panels).replace("\n", ", ")
    return Chart(figure, title, f"By scheme, with 95% intervals: {labels}.")


def add_legend(figure: Figure, schemes: list[str], modes: list[str], all_schemes: list[str]) -> None:
    colour = colours(all_schemes)
    keys = [Line2D([], [], color=colour[name], linewidth=5, label=short_label(name)) for name in schemes]
    if len(modes) > 1:
        keys += [Line2D([], [], color=_GREY, linestyle="", label=mode, **marker(mode)) for mode in modes]
    if any(line.get_label() == OTHER_SCHEMES["label"] for axes in figure.axes for line in axes.lines):
        keys.append(Line2D([], [], **OTHER_SCHEMES))
    figure.axes[-1].legend(handles=keys, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)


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
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", visible=False)
