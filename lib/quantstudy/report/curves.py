"""These charts set one quantity against another. Each function returns as many as the run has data for, or none."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import pandas as pd

from quantstudy.analysis.capacity import attainment, usable
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.paired_kl import paired_kl
from quantstudy.config.workloads import Workload
from quantstudy.models.shape import dtype_bytes, has_part, in_both_spellings
from quantstudy.report.advice import chart_labels
from quantstudy.report.chart import Axis, Chart, Panel, by_mode, displayed, metric_axis, plotted_against, point_chart
from quantstudy.report.wording import describe_task, name_some, number
from quantstudy.schemes.scheme import Scheme

_MOST_PANELS = 4
_FEWEST_FOR_A_TREND = 6
# For each chart of lengths: the setting that varies, the one that stays, and what the first is the length of.
_LENGTHS = [("input_tokens", "output_tokens", "prompt"), ("output_tokens", "input_tokens", "answer")]


def by_items(results: Results, task: str, rows: pd.DataFrame) -> list[tuple[int, pd.DataFrame]]:
    """Splits rows of figures so that schemes share an axis only if they answered the same items, the most first."""
    items = {name: tuple(score.items) for name in rows["scheme"] if (score := results.scores[name].task(task))}
    sets = sorted(set(items.values()), key=lambda each: (-len(each), each))
    return [(len(each), rows[[items[name] == each for name in rows["scheme"]]]) for each in sets]


def divergences(results: Results) -> tuple[Axis, pd.DataFrame]:
    """Returns an axis of KL, and each scheme's KL on the items that all of them have read."""
    common = paired_kl(results)
    axis = banded_kl_axis(results, len(common.tokens), common.task) if common else Axis("")
    return axis, results.figures.query("metric == 'common_kl' and value > 0")


def banded_kl_axis(results: Results, count: int, task: str = "") -> Axis:
    """Returns an axis of KL, with a dotted line where the budget ends."""
    budget = results.decision.budget
    items = f"{count:,} items of {describe_task(task)}" if task else f"{count:,} requests"
    limit = budget.kl if budget else None
    return Axis(f"KL on {items}\nlower is better{'; dotted: the KL limit' if limit else ''}", is_log=True, dotted=limit)


@displayed
def tradeoff_charts(results: Results) -> list[Chart]:
    """Draws each variant's speedup against its scheme's KL."""
    across, kl = divergences(results)
    loads = {each.name: each for each in (results.lightest, results.heaviest) if each and not each.rate}
    labels = chart_labels(results)
    panels, leaders = [], []
    for workload in loads.values():
        over, speedups = results.speedups(workload)
        points = plotted_against(by_mode(speedups), kl, ["scheme"])
        if not points.empty:
            axis = Axis(f"{workload.name}: speedup over\n{over}", from_zero=True, dashed=1)
            panels.append(Panel(points, axis, across))
            fastest = points.loc[points["value"].idxmax()]
            leaders.append(f"{labels[fastest['scheme']]} at “{workload.name}”, with {fastest['value']:.2f}×")
    title = f"Against {results.reference}, the fastest of these schemes is {', and '.join(leaders)}"
    return [point_chart(title, panels, labels)] if panels else []


@displayed
def divergence_charts(results: Results) -> list[Chart]:
    axis, points = divergences(results)
    if points.empty:
        return []
    labels = chart_labels(results)
    bits = results.variants.groupby("scheme")["bits_per_weight"].first().astype(float)
    for scheme in (scheme for scheme in results.plan.schemes if scheme.is_simulated and scheme.weights.bits):
        bits[scheme.name] = _stated_bits(scheme)
        labels[scheme.name] += ", at its stated bits"
    points = points.assign(x=points["scheme"].map(bits))
    least, most = points.loc[points["value"].idxmin(), "scheme"], points.loc[points["value"].idxmax(), "scheme"]
    title = f"{labels[least]} stays closest to {results.reference}"
    if len(points) > 1:
        title += f", and {most} strays furthest"
    across = Axis("bits per weight of the whole model, embeddings included", least_span=1)
    return [point_chart(title, [Panel(points, axis, across)], labels)]


def _stated_bits(scheme: Scheme) -> float:
    """The bits that a weight of the whole model would take, if the layers had those that the user states."""
    weights, shape = scheme.weights, scheme.source.shape
    ignored = in_both_spellings(weights.ignore)
    layers = [linear.only(name for name in linear.names if not has_part(name, ignored)) for linear in shape.linears]
    share = sum(linear.parameters for linear in layers) / shape.parameters
    return share * (weights.bits or 0) + (1 - share) * 8 * dtype_bytes(weights.dtype)


@displayed
def harm_charts(results: Results) -> list[Chart]:
    """Draws each task's recovery against the KL on the reference's own answers, which tests the judge's bands."""
    across, kl = divergences(results)
    panels, correlations = [], []
    for task, metric in results.leading_metrics()[:_MOST_PANELS]:
        for count, rows in by_items(results, task.task, results.pick(task.task, f"recovery_{metric.name}")):
            points = plotted_against(rows, kl, ["scheme"])
            if len(points) >= _FEWEST_FOR_A_TREND and results.own_answers(results.reference):
                panels.append(Panel(points, Axis(f"{task.task}, {count:,} items\n% of the score kept"), across))
                correlations.append(f"{points['x'].rank().corr(-points['value'].rank()):.2f} on {task.task}")
    if not panels:
        return []
    title = f"The rank correlation of KL and loss is {name_some(correlations)}"
    return [point_chart(title, panels, chart_labels(results))]


def attainment_charts(results: Results) -> list[Chart]:
    """Draws the share of requests within the SLO against the offered rate, with the rates that were confirmed."""
    labels = chart_labels(results)
    charts = []
    for capacities in results.capacities():
        searched = {key: each for key, each in capacities.items() if each.search and each.workload.slo}
        rows = []
        for key, capacity in searched.items():
            assert capacity.search
            for probe in usable(capacity.search):
                rows.append((*key, probe.rate, *attainment(probe, capacity.slo).map(lambda share: 100 * share)))
            if held := capacity.confirmation:
                rows.append((key.scheme, "confirmed", held.rate, *Interval.exactly(100 * held.attainment.value)))
        if not rows:
            continue
        best, most = max(searched.items(), key=lambda pair: (bool(pair[1].confirmation), pair[1].rate))
        found = f"{labels[best.scheme]} held {number(most.rate)} requests/s"
        finding = found if most.confirmation else "no rate was confirmed"
        title = f"In a long test, {finding}, with {most.slo.describe()}. Other points are short tests"
        points = pd.DataFrame(rows, columns=["scheme", "shape", "x", "value", "low", "high"])
        axis = metric_axis("slo_attainment", dashed=most.slo.percentile)
        charts.append(point_chart(title, [Panel(points, axis, Axis("offered requests/s"), is_joined=True)], labels))
    return charts


@displayed
def load_charts(results: Results) -> list[Chart]:
    """Draws total throughput against each user's speed, over the loads of one shape of request."""
    charts = []
    for sweep in _sweeps([each for each in results.workloads if not each.rate], "concurrency", attrgetter("shape")):
        totals, times = (_along(results, sweep, metric) for metric in ("output_throughput", "median_tpot_ms"))
        speeds = times.assign(value=1000 / times["value"], low=1000 / times["high"], high=1000 / times["low"])
        points = plotted_against(totals, speeds, ["scheme", "mode", "workload"])
        title = "What more users add in total, and cost each of them"
        users = ", ".join(str(workload.concurrency) for workload in sweep)
        across = Axis(
            f"each user's tokens/s after the first token, for {users} users\nhigher is better", from_zero=True
        )
        panel = Panel(points, metric_axis("output_throughput", "total ", from_zero=True), across, is_joined=True)
        charts.append(point_chart(title, [panel], chart_labels(results)))
    return charts


@displayed
def length_charts(results: Results) -> list[Chart]:
    """Draws the first and the later tokens' times against the length of the prompts, and of the answers."""
    charts = []
    for swept, fixed, noun in _LENGTHS:
        family = attrgetter(fixed, "concurrency", "rate", "prompts", "trace", "prefix_tokens")
        across = Axis(f"{noun} length (tokens)", from_zero=True)
        for sweep in _sweeps(results.workloads, swept, family):
            lengths = {workload.name: getattr(workload, swept) for workload in sweep}
            panels = []
            for metric in ("median_ttft_ms", "median_tpot_ms"):
                rows = _along(results, sweep, metric)
                points = rows.assign(x=rows["workload"].map(lengths))
                panels.append(Panel(points, metric_axis(metric, from_zero=True), across, is_joined=True))
            first, *_, last = (results.pick(name, "median_e2el_ms")["value"].median() for name in lengths)
            span = f"{noun}s of {min(lengths.values()):,} to {max(lengths.values()):,} tokens"
            title = f"From {span}, a typical variant's latency grows {last / first:.1f}×"
            charts.append(point_chart(title, panels, chart_labels(results)))
    return charts


def _along(results: Results, sweep: list[Workload], metric: str) -> pd.DataFrame:
    return by_mode(pd.concat(results.pick(workload.name, metric) for workload in sweep))


def _sweeps(workloads: list[Workload], swept: str, family: Callable[[Workload], object]) -> list[list[Workload]]:
    """Finds the series of workloads that are of one family and differ in one setting, in that setting's order."""
    families: dict[object, dict[int, Workload]] = defaultdict(dict)
    for workload in workloads:
        families[family(workload)].setdefault(getattr(workload, swept), workload)
    sweeps = [sorted(members.values(), key=attrgetter(swept)) for members in families.values() if len(members) > 1]
    return sweeps[:_MOST_PANELS]
