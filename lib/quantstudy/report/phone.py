"""A figure laid out again for a phone, where panels side by side would be too small to read."""

import copy
import re
import textwrap
from typing import Any

from matplotlib.figure import Figure

WIDTH_INCHES = 4.1
_TITLE_CHARACTERS = 42
_LABEL_CHARACTERS = 34
_LINE_INCHES = 0.2
_FRAME_INCHES = 0.6  # of a wide figure's height, for its title and legend
_TALLEST_CURVE_INCHES = 3.4


def stacked(figure: Figure) -> Figure:
    """A narrow copy, with each panel under the last, its own labels, and the legend at the foot."""
    narrow: Any = copy.deepcopy(figure)
    panels = [axes for axes in narrow.axes if axes.get_label() != "<colorbar>"]
    panel_inches = figure.get_figheight() - _FRAME_INCHES
    if panels[0].get_ylabel():  # a curve, and not a row for each scheme
        panel_inches = min(panel_inches, _TALLEST_CURVE_INCHES)
    if len(panels) > 1:
        for axes, place in zip(panels, narrow.add_gridspec(len(panels), 1), strict=True):
            axes.set_subplotspec(place)
            axes.tick_params(labelleft=True)
    for axes in narrow.axes:
        axes.xaxis.label.set_text(_wrapped(axes.get_xlabel(), _LABEL_CHARACTERS))
        axes.yaxis.label.set_text(_wrapped(axes.get_ylabel(), _LABEL_CHARACTERS))
        axes.tick_params(labelsize=9)
    for axes in panels:
        if legend := axes.get_legend():
            _move_to_foot(legend, narrow)
    title = _wrapped(narrow.get_suptitle(), _TITLE_CHARACTERS)
    narrow.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=10.5)
    lines = len(title.splitlines()) + sum(len(legend.get_texts()) + 1 for legend in narrow.legends) // 2
    narrow.set_size_inches(WIDTH_INCHES, len(panels) * panel_inches + (lines + 2) * _LINE_INCHES)
    return narrow


def _move_to_foot(legend: Any, figure: Figure) -> None:
    labels = [text.get_text() for text in legend.get_texts()]
    legend.remove()
    figure.legend(legend.legend_handles, labels, loc="outside lower center", ncols=2, frameon=False, fontsize=8)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(re.sub(r"\n(?=(higher|lower) is better)", "; ", text), width)
