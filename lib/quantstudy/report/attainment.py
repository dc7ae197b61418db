"""The share of requests within the SLO against the offered rate, with the rates that were confirmed."""

from quantstudy.analysis.billing import Capacity
from quantstudy.analysis.capacity import attainment, usable
from quantstudy.analysis.frames import Results
from quantstudy.report.chart import Chart, add_legend, marker, new_figure, plot_style
from quantstudy.report.colours import colours
from quantstudy.report.wording import number
from quantstudy.runs.records import VariantKey


def attainment_charts(results: Results) -> list[Chart]:
    kinds = [
        {key: own for key, own in found.items() if own.search and own.workload.slo and usable(own.search)}
        for found in results.capacities()
    ]
    return [_chart(results, searched) for searched in kinds if searched]


def _chart(results: Results, searched: dict[VariantKey, Capacity]) -> Chart:
    best, most = max(searched.items(), key=lambda pair: (bool(pair[1].confirmation), pair[1].rate))
    found = f"{best} held {number(most.rate)} requests/s" if most.confirmation else "no rate was confirmed"
    title = f"{most.workload.entry}: {found}, with {most.slo.describe()}"
    colour = colours(results.schemes)
    with plot_style():
        figure = new_figure(title, 3.8)
        axes = figure.subplots()
        for key, own in searched.items():
            assert own.search
            probes = usable(own.search)
            rates = [probe.rate for probe in probes]
            shares, lows, highs = zip(
                *(attainment(probe, own.slo).map(lambda x: 100 * x) for probe in probes), strict=True
            )
            axes.plot(rates, shares, color=colour[key.scheme], linewidth=1, **marker(key.mode))
            axes.vlines(rates, lows, highs, color=colour[key.scheme], alpha=0.3)
            if held := own.confirmation:
                axes.plot(held.rate, 100 * held.attainment.value, "*", color=colour[key.scheme], markersize=18)
        axes.axhline(most.slo.percentile, color="black", linewidth=1, linestyle="--")
        axes.set(xlabel="offered requests/s; a star is a confirmed rate", ylabel="within the SLO (%), higher is better")
        schemes, modes = (list(dict.fromkeys(part)) for part in zip(*searched, strict=True))
        add_legend(figure, schemes, modes, results.schemes)
    return Chart(figure, title, "The share of requests within the SLO against the offered rate.")
