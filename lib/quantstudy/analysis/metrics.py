"""This module holds the table of metrics, and computes every row of results.csv.

To add a metric of the timed blocks, add its row to `METRICS`, and its name to a table of report/tables.py.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from quantstudy.analysis import accuracy, closeness
from quantstudy.analysis.capacity import Capacity, around, attainment, usable
from quantstudy.analysis.intervals import (
    Estimate,
    Interval,
    clustered_share,
    percentiles_over_blocks,
    proportion,
    ratio_of_totals,
)
from quantstudy.analysis.observations import Observations
from quantstudy.analysis.paired_kl import paired_kl
from quantstudy.analysis.ratios import Scale, resampled_units, slo_attainment, total_over_total
from quantstudy.config.workloads import Slo, Workload
from quantstudy.models.shape import dtype_bytes, kv_value_bytes
from quantstudy.runs.records import Block, Divergence, Proof, TaskScore, VariantKey

MODE_CHECK = "mode-check"  # the `workload` of the rows that compare a scheme's modes
PERCENTILES = {"p10": 10, "p25": 25, "p50": 50, "median": 50, "p75": 75, "p90": 90, "p99": 99}
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2el": "time per request"}

NamedFigure = tuple[str, Interval, str, str]  # a metric's name, interval, unit and basis


class MetricRow(NamedTuple):
    """What a metric is called on the page, its unit, and which way is better."""

    label: str
    unit: str
    better: Literal["higher", "lower", ""] = ""
    of_blocks: Callable[[list[Block]], Interval | None] | None = None  # computes it, from one variant at one workload


def _per_second(blocks: list[Block], of_request: Callable[[Block], float] = lambda block: 1) -> Interval:
    return total_over_total(blocks, lambda block: of_request(block) * len(block.e2el_ms), lambda block: block.seconds)


def _output_throughput(blocks: list[Block]) -> Interval:
    return _per_second(blocks, lambda block: block.output_tokens)


def _total_throughput(blocks: list[Block]) -> Interval:
    return _per_second(blocks, lambda block: block.input_tokens + block.output_tokens)


def _energy(blocks: list[Block]) -> Interval | None:
    joules = [block.joules for block in blocks]
    # A GPU's counter moves in steps, so a short block may see none. Their total is right all the same.
    if None in joules or joules.count(0) >= len(blocks) / 2:
        return None
    return total_over_total(blocks, lambda each: each.joules or 0, lambda each: len(each.e2el_ms) * each.output_tokens)


def _acceptance(blocks: list[Block]) -> Interval | None:
    if not all(block.drafted_tokens for block in blocks):
        return None
    return total_over_total(blocks, lambda block: block.accepted_tokens, lambda block: block.drafted_tokens)


def _offered_rate(blocks: list[Block]) -> Interval | None:
    if not all(block.rate for block in blocks):
        return None
    return total_over_total(blocks, lambda each: len(each.e2el_ms), lambda each: len(each.e2el_ms) / (each.rate or 1))


# Speeds have the names and definitions of `vllm bench serve`. The metrics of lm-eval's tasks describe themselves.
METRICS = {
    **{
        f"{statistic}_{kind}_ms": MetricRow(f"{statistic} {label} (ms)", "ms", "lower")
        for kind, label in LATENCIES.items()
        for statistic in [*PERCENTILES, "mean"]
    },
    "request_throughput": MetricRow("requests/s", "requests/s", "higher", _per_second),
    "output_throughput": MetricRow("output tokens/s", "tokens/s", "higher", _output_throughput),
    "total_token_throughput": MetricRow("total tokens/s", "tokens/s", "higher", _total_throughput),
    "energy_per_output_token": MetricRow("J per output token", "J", "lower", _energy),
    "acceptance_rate": MetricRow("drafts accepted", "share", "higher", _acceptance),
    "offered_rate": MetricRow("offered (requests/s)", "requests/s", "", _offered_rate),
    "slo_attainment": MetricRow("within the SLO", "share", "higher"),
    "request_goodput": MetricRow("goodput (requests/s)", "requests/s", "higher"),
    "prefix_hit_rate": MetricRow("prefix cache hits", "share"),
    "cost_per_million_output_tokens": MetricRow("cost of 1M output tokens, at the timed load", "price", "lower"),
    "prefill_throughput": MetricRow("prefill tokens/s", "tokens/s", "higher"),
    "decode_throughput": MetricRow("decode tokens/s", "tokens/s", "higher"),
    "decode_bandwidth": MetricRow("decode GB/s", "GB/s", "higher"),
    "bandwidth_utilization": MetricRow("memory bandwidth used", "share", "higher"),
    "overall_speedup": MetricRow("speedup", "x", "higher"),
    "overall_latency_speedup": MetricRow("speedup of a request", "x", "higher"),
    "speedup": MetricRow("speedup over the reference in the same mode", "x", "higher"),
    "latency_speedup": MetricRow("speedup of a request over the reference in the same mode", "x", "higher"),
    "prefill_speedup": MetricRow("prefill speedup", "x", "higher"),
    "decode_speedup": MetricRow("decode speedup", "x", "higher"),
    "compile_speedup": MetricRow("speedup from compiling", "x", "higher"),
    "compile_payback_tokens": MetricRow("pays back after (output tokens)", "tokens", "lower"),
    "max_request_rate": MetricRow("highest requests/s, estimated from short tests", "requests/s", "higher"),
    "confirmed_rate": MetricRow("requests/s held in a long test", "requests/s", "higher"),
    "confirmed_attainment": MetricRow("within the SLO at that rate", "share", "higher"),
    "replicas": MetricRow("replicas", "count", "lower"),
    "cost_per_hour": MetricRow("cost an hour", "price", "lower"),
    "flip_rate": MetricRow("answers that flipped", "share", "lower"),
    "flips_to_right": MetricRow("turned right", "share"),
    "flips_to_wrong": MetricRow("turned wrong", "share", "lower"),
    "thinking_tokens": MetricRow("thinking (tokens)", "tokens"),
    "thinking_ratio": MetricRow("thinking against the reference", "x"),
    "kl": MetricRow("mean KL", "nats", "lower"),
    "common_kl": MetricRow("mean KL", "nats", "lower"),
    "median_kl": MetricRow("median KL", "nats", "lower"),
    "p99_kl": MetricRow("p99 KL", "nats", "lower"),
    "top1_agreement": MetricRow("same top token", "share", "higher"),
    **{name: MetricRow(behaviour.does, "share") for name, behaviour in closeness.BEHAVIOURS.items()},
    "length_ratio": MetricRow("length against the reference", "x"),
    "decode_kl": MetricRow("KL between its decoding and its prefill", "nats", "lower"),
    "mode_kl": MetricRow("KL between its modes", "nats", "lower"),
}


def _figure(metric: str, interval: Interval, basis: str = "") -> NamedFigure:
    return metric, interval, METRICS[metric].unit, basis


def figure_rows(run: Observations) -> Iterator[tuple[VariantKey, str, NamedFigure]]:
    """Yields every figure of a run, with its variant and its workload or task."""
    for workload in run.workloads:
        for key in (key for key in run.keys if run.blocks_of(workload.name, key)):
            yield from ((key, workload.name, figure) for figure in _timed_figures(run, key, workload))
    for capacities in run.capacities():
        for key, capacity in run.contenders(capacities).items():
            yield from ((key, capacity.workload.name, figure) for figure in _capacity_figures(run, key, capacity))
            for probe in usable(capacity.search) if capacity.search and capacity.workload.slo else []:
                share = _figure("slo_attainment", attainment(probe, capacity.slo))
                yield key, f"{capacity.workload.name}/{probe.rate:.4g}", share
    for scores in (run.scores[scheme] for scheme in run.schemes if scheme in run.scores):
        for task in scores.tasks:
            if task.own:
                for name in [None, *closeness.slice_counts(task)]:
                    if kl := closeness.slice_kl(task, name, task.looks):
                        where = task.task if name is None else f"{task.task}/{name}"
                        yield scores.key, where, _figure("kl", kl, "paired")
                yield from ((scores.key, task.task, figure) for figure in _request_figures(task))
            else:
                pair = None if scores.scheme == run.reference else run.pair(task)
                yield from ((scores.key, task.task, figure) for figure in task_figures(task, pair))
    if common := paired_kl(run):
        for scheme in (scheme for scheme in common.totals if scheme != run.reference):
            yield run.scores[scheme].key, common.task, _figure("common_kl", common.mean(scheme), "paired")
    for key in run.measured:
        if (check := run.check(key)) and check.kl:
            value, low, high = Estimate.of_mean(check.kl).interval()
            yield key, MODE_CHECK, _figure("mode_kl", Interval(value, max(low, 0), high), "paired")


def speed_metrics(blocks: list[Block], slo: Slo | None = None) -> list[tuple[str, Interval, str]]:
    """Returns the name, interval and unit of each metric that the blocks of one variant at one workload give."""
    found: dict[str, Interval | None] = {}
    for kind in LATENCIES:
        samples = resampled_units(blocks, [np.array(getattr(block, f"{kind}_ms")) for block in blocks])
        names = [f"{statistic}_{kind}_ms" for statistic in [*PERCENTILES, "mean"]]
        found.update(zip(names, percentiles_over_blocks(samples, list(PERCENTILES.values())), strict=True))
    found |= {name: row.of_blocks(blocks) for name, row in METRICS.items() if row.of_blocks}
    if slo:
        share, rate = slo_attainment(blocks, slo), _per_second(blocks)
        goodput = sum(block.count_within(slo) for block in blocks) / sum(block.seconds for block in blocks)
        low, high = min(goodput, share.low * rate.low), max(goodput, share.high * rate.high)
        found |= {"slo_attainment": share, "request_goodput": Interval(goodput, low, high)}
    return [(name, interval, METRICS[name].unit) for name, interval in found.items() if interval]


def _timed_figures(run: Observations, key: VariantKey, workload: Workload) -> Iterator[NamedFigure]:
    scale = run.scale(workload)
    blocks = run.blocks_of(workload.name, key)
    speeds = {}
    for name, interval, unit in speed_metrics(blocks, workload.slo):
        follows_machine = unit == "ms" or (name.endswith("throughput") and not workload.rate)
        speeds[name] = scale.work.on_any_occasion(interval) if follows_machine else interval
    yield from itertools.starmap(_figure, speeds.items())
    throughput = speeds["output_throughput"]
    if workload.uses_prefix_cache:
        hits = total_over_total(blocks, lambda each: each.cached_tokens, lambda each: each.prompt_tokens)
        yield _figure("prefix_hit_rate", hits)
    if price := run.server_price(key):
        yield _figure("cost_per_million_output_tokens", throughput.map_falling(lambda rate: price / 3600 / rate * 1e6))
    if workload.is_single_user and (proof := run.proof(key)):
        yield from _single_user_figures(run, key, run.blocks_of(workload.name), speeds, proof)
    yield from _overall_speedups(run, key, scale)
    if run.reference and key.scheme != run.reference:
        for name, comparison in scale.speedups.items():
            if ratio := comparison.speedup(key, VariantKey(run.reference, key.mode)):
                yield _figure(name, ratio.interval, ratio.basis)
    if (uncompiled := _uncompiled(run, key)) and (ratio := scale.work.speedup(key, uncompiled)):
        yield _figure("compile_speedup", ratio.interval, ratio.basis)
        if (seconds := run.compile_seconds(key)) and not workload.rate:
            forgone = seconds * throughput.value  # the tokens that it could have served while it compiled
            payback = ratio.interval.map_falling(lambda speedup: forgone / (speedup - 1) if speedup > 1 else math.inf)
            yield _figure("compile_payback_tokens", payback, ratio.basis)


def _overall_speedups(run: Observations, key: VariantKey, scale: Scale) -> Iterator[NamedFigure]:
    for name, comparison in {"overall_speedup": scale.work, "overall_latency_speedup": scale.request}.items():
        over = run.fastest_reference(comparison)
        if key == over:
            yield _figure(name, Interval.exactly(1), "exact")
        elif over and key in run.measured and (ratio := comparison.speedup(key, over)):
            yield _figure(name, ratio.interval, ratio.basis)


def _uncompiled(run: Observations, key: VariantKey) -> VariantKey | None:
    """Finds the mode that differs from this one in compiling alone, by what vLLM resolved."""
    proofs = {other: proof for other in run.keys if other.scheme == key.scheme and (proof := run.proof(other))}
    ours = proofs.pop(key, None)
    if not (ours and ours.compiled):
        return None
    return next((other for other, proof in proofs.items() if proof.cudagraph_mode == ours.cudagraph_mode), None)


def _single_user_figures(
    run: Observations, key: VariantKey, blocks: list[Block], speeds: dict[str, Interval], proof: Proof
) -> Iterator[NamedFigure]:
    """Yields the speeds of prefill and of decoding, which only a single user's requests keep apart."""
    prompt = statistics.median(block.input_tokens for block in blocks)
    cached = statistics.median(block.cached_tokens for block in blocks if block.key == key) / len(blocks[0].ttft_ms)
    prefill = speeds["median_ttft_ms"].map_falling(lambda ms: 1000 * (prompt - cached) / ms if ms else math.inf)
    decode = speeds["median_tpot_ms"].map_falling(lambda ms: 1000 / ms if ms else math.inf)
    yield _figure("prefill_throughput", prefill)
    yield _figure("decode_throughput", decode)
    scheme = run.plan.scheme(key.scheme)
    shape = scheme.source.shape
    if shape.has_experts:  # it is unknown which experts a step reads
        return
    # Of embeddings that are not tied to the head, a step reads only one row.
    looked_up = shape.embedding_parameters - shape.vocabulary * shape.hidden_size
    token_bytes = shape.kv_values_per_token * kv_value_bytes(proof.kv_cache_dtype, proof.dtype)
    if scheme.footprint:
        token_bytes = scheme.footprint.kv_bytes_per_token * scheme.devices
    kv_bytes = token_bytes * (prompt + blocks[0].output_tokens / 2)
    step_bytes = proof.weight_bytes - looked_up * dtype_bytes(proof.dtype) + kv_bytes
    yield _figure("decode_bandwidth", decode.map(lambda rate: rate * step_bytes / 1e9))
    if bandwidth := run.memory_bandwidth:
        working = scheme.settings.tensor_parallel if run.machine.gpus else 1  # in a pipeline, one stage at a time
        yield _figure("bandwidth_utilization", decode.map(lambda rate: rate * step_bytes / (bandwidth * working)))


def _capacity_figures(run: Observations, key: VariantKey, capacity: Capacity) -> Iterator[NamedFigure]:
    as_measured = capacity.estimate / capacity.slowness
    if capacity.resampled is not None:
        yield _figure("max_request_rate", around(as_measured, capacity.resampled / capacity.slowness))
    elif capacity.search:
        yield _figure("max_request_rate", Interval(as_measured, math.nan, math.nan))
    if not (confirmed := capacity.confirmation):
        return
    yield _figure("confirmed_rate", Interval.exactly(confirmed.rate), "confirmed")
    yield _figure("confirmed_attainment", confirmed.attainment, "confirmed")
    if run.plan.target_rate:
        replicas = capacity.replicas(run.plan.target_rate)
        yield _figure("replicas", Interval.exactly(replicas), "confirmed")
        if price := run.server_price(key):
            yield _figure("cost_per_hour", Interval.exactly(replicas * price), "confirmed")


def _request_figures(task: TaskScore) -> Iterator[NamedFigure]:
    """Yields how a scheme behaved on a set of requests, and how that differs from the reference."""
    answers = task.own
    assert answers
    if task.divergence:
        yield from _token_figures(task.divergence)
    for metric in closeness.BEHAVIOURS:
        if values := [value for value in answers.behaviours.get(metric, []) if value is not None]:
            yield _figure(metric, proportion(math.fsum(values), len(values)))
        if change := closeness.change_in_share(answers, metric, task.looks):
            yield f"delta_{metric}", change, "share", "paired"
    if ratio := closeness.length_ratio(answers, task.looks):
        yield _figure("length_ratio", ratio, "paired")
    if decoding := closeness.decode_kl(answers, task.looks):
        yield _figure("decode_kl", decoding, "paired")


def task_figures(task: TaskScore, pair: accuracy.Pair | None) -> Iterator[NamedFigure]:
    """Yields a task's scores and, given a pair with the reference, how they have changed."""
    our_metrics = {metric.name: metric for metric in pair.ours.metrics} if pair else {}
    their_metrics = {metric.name: metric for metric in pair.reference.metrics} if pair else {}
    for metric in task.metrics:
        unit = "share" if accuracy.is_right_or_wrong(metric) else {"bits": "bits/byte"}.get(metric.aggregation, "")
        yield metric.name, accuracy.score(metric), unit, ""
        if metric.name not in their_metrics:
            continue
        ours, theirs = our_metrics[metric.name], their_metrics[metric.name]
        change, basis = accuracy.difference(ours, theirs, task.looks)
        yield f"delta_{metric.name}", change, unit, basis
        if recovered := accuracy.recovery(ours, theirs, task.looks):
            yield f"recovery_{metric.name}", recovered, "%", basis
        if metric is accuracy.leading_metric(task) and all(map(accuracy.is_right_or_wrong, (ours, theirs))):
            gained, lost = accuracy.flips(ours, theirs)
            for name, count in [("flip_rate", gained + lost), ("flips_to_right", gained), ("flips_to_wrong", lost)]:
                yield _figure(name, proportion(count, len(ours.numerators)), "paired")
    if task.thinking_tokens:
        yield _figure("thinking_tokens", Estimate.of_mean(task.thinking_tokens).interval())
    if pair and any(pair.reference.thinking_tokens):
        tokens = pair.ours.thinking_tokens or [0] * len(pair.ours.items)
        ratio = Estimate.of_mean(ratio_of_totals(tokens, pair.reference.thinking_tokens)).interval()
        yield _figure("thinking_ratio", ratio.map(lambda value: float(np.maximum(0, value))), "paired")
    if task.divergence:
        yield _figure("kl", accuracy.mean_kl(task.divergence, task.looks), "paired")
        yield from _token_figures(task.divergence)


def _token_figures(divergence: Divergence) -> Iterator[NamedFigure]:
    yield _figure("median_kl", Interval(*divergence.median), "paired")
    yield _figure("p99_kl", Interval(*divergence.p99), "paired")
    yield _figure("top1_agreement", clustered_share(divergence.top1_agreements, divergence.tokens), "paired")
