"""What a search for mixed precision found: the map of sensitivity, the formats that it chose, and the front."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from quantstudy.analysis.frames import Results
from quantstudy.report.chart import Chart, displayed, new_figure, plain_log_scale, plot_style
from quantstudy.report.curves import divergence_points, draw_points
from quantstudy.report.wording import in_unit, number
from quantstudy.schemes.mixed.search import Search
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import GB, MB, format_bytes

_FORMAT_COLOURS = ["#dbe9f6", "#9ecae1", "#4292c6", "#e69f00", "#d55e00", "#009e73"]
_UNQUANTIZED_COLOUR = "#333333"
_MAP_DECADES = 3


def searched_schemes(results: Results) -> list[Scheme]:
    schemes = [scheme for scheme in results.plan.schemes if not scheme.is_control]
    return [scheme for scheme in schemes if scheme.weights.search and scheme.weights.search.choice]


def _searches(results: Results) -> dict[str, Search]:
    return {scheme.name: scheme.weights.search for scheme in searched_schemes(results) if scheme.weights.search}


def sensitivity_table(search: Search) -> pd.DataFrame:
    """A row for each unit, with the KL that each format would add. The most sensitive come first."""
    rows = [{"block": unit.block, "unit": unit.label, "parameters": unit.parameters} | unit.kl for unit in search.units]
    return pd.DataFrame(rows).sort_values(search.formats[0].name, ascending=False, ignore_index=True)


def sensitivity_chart(search: Search) -> Chart:
    """Each unit's share of the divergence that the smallest format would cause."""
    smallest = search.formats[0].name
    kl = np.array([unit.kl[smallest] for unit in search.units])
    shares = 100 * kl / (kl.sum() or 1)
    worst = search.units[int(shares.argmax())]
    tenth = max(1, len(shares) // 10)
    title = (
        f"At {smallest}, {tenth} of {len(shares)} units cause {np.sort(shares)[-tenth:].sum():.0f}% of the "
        f"divergence; the worst is block {worst.block}, {worst.label}"
    )
    top = max(shares.max(), 1)
    with plot_style():
        axes = _draw_map(title, search, shares, cmap="magma_r", norm=LogNorm(top / 10**_MAP_DECADES, top, clip=True))
        bar = axes.figure.colorbar(axes.images[0], location="bottom", aspect=40, shrink=0.8)
        bar.set_label("share of the predicted KL (%); darker is more sensitive")
        bar.ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        bar.minorticks_off()
    return Chart(axes.figure, title, "A map of blocks by projections, shaded by sensitivity.")


def choice_chart(search: Search, name: str = "The search") -> Chart:
    """The format that the search chose for each unit."""
    names = [stored_as.name for stored_as in search.formats]
    colours = [*_FORMAT_COLOURS[: len(names) - 1], _UNQUANTIZED_COLOUR]
    title = f"{name} chose {search.describe()}"
    with plot_style():
        places = list(map(names.index, search.choice))
        axes = _draw_map(title, search, places, cmap=ListedColormap(colours), vmin=-0.5, vmax=len(names) - 0.5)
        keys = [
            Patch(color=colour, label=own) for own, colour in zip(names, colours, strict=True) if own in search.choice
        ]
        axes.figure.legend(handles=keys, loc="outside lower center", ncols=min(3, len(keys)), frameon=False)
    return Chart(axes.figure, title, "A map of blocks by projections, coloured by format.")


def _draw_map(title: str, search: Search, values: Any, **style: Any) -> Any:
    cells = pd.DataFrame({"block": unit.block, "unit": unit.label} for unit in search.units).assign(value=values)
    grid = cells.pivot(index="unit", columns="block", values="value")
    grid = grid.reindex(index=cells["unit"].unique(), columns=range(cells["block"].max() + 1))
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
    """The least predicted divergence at each size."""
    bits = [point.bits for point in search.front]
    kl = [point.predicted_kl for point in search.front]
    one_more = np.interp(bits[0] + 1, bits, kl) / (kl[0] or 1)
    title = f"One more bit a weight is predicted to leave {one_more:.0%} of the divergence"
    with plot_style():
        axes: Any = new_figure(title, 4).subplots()
        axes.plot(bits, kl, color="black", linestyle="--", marker=".")
        plain_log_scale(axes, "y")
        axes.set(xlabel="bits a quantizable weight, with its scales", ylabel="predicted KL (nats), lower is better")
    return Chart(axes.figure, title, "Predicted KL against bits, on a logarithmic scale.")


@displayed
def front_charts(results: Results) -> list[Chart]:
    """Every scheme's measured divergence against its size, over the front that the search predicts."""
    measured = divergence_points(results)
    if not measured:
        return []
    task, points = measured
    sizes = results.variants.groupby("scheme")["weight_bytes"].first().astype(float)
    searches = {name: search for name, search in _searches(results).items() if name in set(points["scheme"])}
    if not searches:
        return []
    name, search = next(iter(searches.items()))
    kl = points.set_index("scheme")["value_y"]
    own = search.point(search.choice)
    parameters = sum(unit.parameters for unit in search.units)
    # The front goes through this scheme, as predictions are right only up to a factor.
    front_bytes = np.array([sizes[name] + (point.bits - own.bits) * parameters / 8 for point in search.front])
    front_kl = [point.predicted_kl * kl[name] / (own.predicted_kl or 1) for point in search.front]
    unit, unit_name = (GB, "GB") if sizes.max() >= GB else (MB, "MB")
    points = points[points["scheme"].map(sizes) <= front_bytes.max()]  # the unquantized ones lie far off
    points = points.assign(**dict.fromkeys(["value_x", "low_x", "high_x"], points["scheme"].map(sizes) / unit))
    if points.empty:
        return []
    title = _front_finding(name, sizes, kl.drop(list(set(searches) - {name})))
    with plot_style():
        axes: Any = new_figure(title, 4.2).subplots()
        axes.plot(front_bytes / unit, front_kl, color="black", linewidth=1, linestyle="--")
        draw_points(axes, points, results, first=list(searches))
        plain_log_scale(axes, "y")
        axes.set(xlabel=f"weights ({unit_name}); lower is smaller", ylabel=f"mean KL on {task} (nats)\nlower is better")
    return [Chart(axes.figure, title, "Measured KL against size, with the predicted front dashed.")]


def _front_finding(name: str, sizes: pd.Series, kl: pd.Series) -> str:
    no_larger = [other for other in kl.index if other != name and sizes[other] <= sizes[name]]
    title = f"{name} has a KL of {number(kl[name])} in {format_bytes(sizes[name])}"
    if not no_larger:
        return title
    best = kl[no_larger].idxmin()
    return f"{title}; the best fixed scheme that is no larger, {best}, has {number(kl[best])}"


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
    """How each search found the formats' speeds, with a model wholly in each."""
    rows = [
        {"scheme": name, "format": kernel, "time against the fastest": in_unit(slowness, "x")}
        for name, search in _searches(results).items()
        for kernel, slowness in search.slowness.items()
    ]
    return pd.DataFrame(rows)
