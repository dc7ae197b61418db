"""This module shows what a search for mixed precision found: the sensitive layers, its choice, and the front."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from quantstudy.analysis.frames import Results
from quantstudy.report.advice import chart_labels
from quantstudy.report.chart import Axis, Chart, Panel, displayed, legend_below, new_figure, plot_style, point_chart
from quantstudy.report.curves import divergences
from quantstudy.report.wording import in_unit, number
from quantstudy.schemes.search import Search
from quantstudy.units import GB, MB, format_bytes

_FORMAT_COLOURS = ["#dbe9f6", "#9ecae1", "#4292c6", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#f0e442", "#08519c"]
_UNQUANTIZED_COLOUR = "#333333"
_MAP_DECADES = 3


def _searches(results: Results) -> dict[str, Search]:
    searches = {scheme.name: scheme.weights.search for scheme in results.plan.schemes if not scheme.is_control}
    return {name: search for name, search in searches.items() if search and search.choice}


def sensitivity_table(search: Search) -> pd.DataFrame:
    """A row for each unit, with the KL that each format would add. The most sensitive come first."""
    units = search.layer_units
    rows = [{"block": unit.block, "unit": unit.label, "parameters": unit.parameters} | unit.kl for unit in units]
    return pd.DataFrame(rows).sort_values(search.formats[0].name, ascending=False, ignore_index=True)


def sensitivity_chart(search: Search) -> Chart:
    """Draws each unit's share of the divergence that the smallest format would cause."""
    smallest = search.formats[0].name
    kl = np.array([unit.kl[smallest] for unit in search.layer_units])
    shares = kl / (kl.sum() or 1)
    return _share_map(f"At {smallest},", "units", _cells_of(search).assign(share=shares))


def layer_map(errors: pd.DataFrame) -> Chart:
    """Draws the frame of `layer_errors`: each layer's share of the divergence that the scheme causes."""
    tables = errors[errors["block"].isna() & (errors["share"] >= 0.01)]
    beside = "".join(f"; {row.kind} causes {row.share:.0%}" for row in tables.itertuples())
    cells = errors.dropna(subset="block").sort_index().astype({"block": int})
    return _share_map(f"With {errors.attrs.get('scheme', 'this scheme')},", "layers", cells, beside)


@plot_style()
def _share_map(opening: str, noun: str, cells: pd.DataFrame, beside: str = "") -> Chart:
    shares = 100 * cells["share"]
    worst = cells.loc[shares.idxmax()]
    tenth = max(1, len(shares) // 10)
    title = (
        f"{opening} {tenth} of {len(shares)} {noun} cause {shares.nlargest(tenth).sum():.0f}% of the "
        f"divergence; the worst is block {worst['block']}, {worst['kind']}{beside}"
    )
    top = max(shares.max(), 1)
    axes = _draw_map(title, cells, shares, cmap="magma_r", norm=LogNorm(top / 10**_MAP_DECADES, top, clip=True))
    label = "share of the predicted KL (%); darker does more harm"
    bar = axes.figure.colorbar(axes.images[0], location="bottom", aspect=40, shrink=0.8, label=label, format="{x:g}")
    bar.minorticks_off()
    return Chart(axes.figure, title, "A map of blocks by projections, shaded by their share of the divergence.")


def _cells_of(search: Search) -> pd.DataFrame:
    return pd.DataFrame({"block": unit.block, "kind": unit.label} for unit in search.layer_units)


@plot_style()
def choice_chart(search: Search, name: str = "The search") -> Chart:
    """Draws the format that the search chose for each unit."""
    names = [stored_as.name for stored_as in search.formats]
    shades = [*_FORMAT_COLOURS[: len(names) - 1], _UNQUANTIZED_COLOUR]
    title = f"{name} chose {search.describe()}"
    places = [names.index(name) for unit, name in zip(search.units, search.choice, strict=True) if not unit.table]
    axes = _draw_map(title, _cells_of(search), places, cmap=ListedColormap(shades), vmin=-0.5, vmax=len(names) - 0.5)
    legend_below(axes.figure, [Patch(color=shades[place], label=names[place]) for place in sorted(set(places))])
    return Chart(axes.figure, title, "A map of blocks by projections, coloured by format.")


def _draw_map(title: str, cells: pd.DataFrame, values: Any, **style: Any) -> Any:
    grid = cells.assign(value=values).pivot(index="kind", columns="block", values="value")
    grid = grid.reindex(index=cells["kind"].unique(), columns=range(cells["block"].max() + 1))
    axes: Any = new_figure(title, 1.9 + 0.32 * len(grid)).subplots()
    axes.imshow(grid, aspect="auto", interpolation="nearest", **style)
    axes.set_yticks(range(len(grid)), grid.index)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("block")
    axes.grid(visible=False)
    return axes


@displayed
def map_charts(results: Results) -> list[Chart]:
    searches = _searches(results)
    charts = [choice_chart(search, name) for name, search in searches.items()]
    return [sensitivity_chart(next(iter(searches.values()))), *charts] if searches else []


def front_chart(search: Search) -> Chart:
    """Draws the least predicted divergence at each size."""
    front = pd.DataFrame({"x": point.bits, "value": point.predicted_kl} for point in search.front)
    one_more = np.interp(front["x"][0] + 1, front["x"], front["value"]) / (front["value"][0] or 1)
    axis = Axis("predicted KL (nats), lower is better", is_log=True)
    no_points = pd.DataFrame(columns=["scheme", "value"])
    panel = Panel(no_points, axis, Axis("bits a quantizable weight, with its scales"), front=front)
    return point_chart(f"One more bit a weight is predicted to leave {one_more:.0%} of the divergence", [panel], {})


@displayed
def front_charts(results: Results) -> list[Chart]:
    """Draws every scheme's measured divergence against its size, over the front that the search predicts."""
    axis, points = divergences(results)
    kl = points.set_index("scheme")["value"]
    searches = {name: search for name, search in _searches(results).items() if name in kl}
    if not searches:
        return []
    name, search = next(iter(searches.items()))
    sizes = results.variants.groupby("scheme")["weight_bytes"].first().astype(float)
    unit, unit_name = (GB, "GB") if sizes.max() >= GB else (MB, "MB")
    chosen = search.point(search.choice)
    parameters = sum(each.parameters for each in search.units)
    # The front goes through this scheme, as predictions are right only up to a factor.
    front = pd.DataFrame(
        {
            "x": [(sizes[name] + (point.bits - chosen.bits) * parameters / 8) / unit for point in search.front],
            "value": [point.predicted_kl * kl[name] / (chosen.predicted_kl or 1) for point in search.front],
        }
    )
    points = points.assign(x=points["scheme"].map(sizes) / unit)
    points = points[points["x"] <= front["x"].max()]  # the unquantized ones lie far off
    title = f"On the items that all schemes read, {name} has a KL of {number(kl[name])} in {format_bytes(sizes[name])}"
    if no_larger := [other for other in kl.index if other not in searches and sizes[other] <= sizes[name]]:
        best = kl[no_larger].idxmin()
        title += f"; the best fixed scheme that is no larger, {best}, has {number(kl[best])}"
    across = Axis(f"weights ({unit_name}); lower is smaller")
    panel = Panel(points, axis, across, front=front)
    return [point_chart(title, [panel], chart_labels(results))]


def trials_table(results: Results) -> pd.DataFrame:
    """The candidates that each search served, with their scores on held-out text."""
    rows = [
        {
            "scheme": name,
            "bits": f"{trial.bits:.2f}",
            "KL": "–" if trial.kl is None else number(trial.kl),
            "recovery": "too large to serve" if trial.recovery is None else in_unit(trial.recovery, "%"),
            "of the budget": "–" if trial.budget_used is None else f"{trial.budget_used:.0%}",
            "chosen": "yes" if trial.bits == search.point(search.choice).bits else "no",
        }
        for name, search in _searches(results).items()
        for trial in search.trials
    ]
    return pd.DataFrame(rows)


def slowness_table(results: Results) -> pd.DataFrame:
    """Lists the speed of each format, as each search measured it on a model wholly in that format."""
    rows = [
        {"scheme": name, "format": kernel, "time against the fastest": in_unit(slowness, "x")}
        for name, search in _searches(results).items()
        for kernel, slowness in search.slowness.items()
    ]
    return pd.DataFrame(rows)
