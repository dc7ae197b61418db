"""Latency and throughput, under the names and definitions of `vllm bench serve`."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quantstudy.analysis.intervals import (
    Interval,
    clustered_share,
    percentiles_over_blocks,
    ratio_over_blocks,
)
from quantstudy.config.workloads import Slo
from quantstudy.runs.records import Block

PERCENTILES = {"p10": 10, "p25": 25, "p50": 50, "median": 50, "p75": 75, "p90": 90, "p99": 99}

Figure = tuple[str, Interval, str]  # a metric's name, interval and unit


def speed_metrics(blocks: list[Block], slo: Slo | None = None) -> Iterator[Figure]:
    """Latency, throughput, energy and goodput, from the blocks of one variant at one workload."""
    for kind in ("ttft", "tpot", "e2el"):
        samples = _units(blocks, [np.array(getattr(block, f"{kind}_ms")) for block in blocks])
        intervals = percentiles_over_blocks(samples, list(PERCENTILES.values()))
        for statistic, interval in zip([*PERCENTILES, "mean"], intervals, strict=True):
            yield f"{statistic}_{kind}_ms", interval, "ms"

    def per_second(amount: Callable[[Block], float]) -> Interval:
        return total_over_total(blocks, lambda block: amount(block) * len(block.e2el_ms), lambda block: block.seconds)

    yield "request_throughput", per_second(lambda block: 1), "requests/s"
    yield "output_throughput", per_second(lambda block: block.output_tokens), "tokens/s"
    yield "total_token_throughput", per_second(lambda block: block.input_tokens + block.output_tokens), "tokens/s"
    joules = [block.joules for block in blocks if block.joules is not None]
    # A GPU's counter moves in steps, so a short block may see none. Their total is right all the same.
    if len(joules) == len(blocks) and np.count_nonzero(joules) > len(blocks) / 2:
        energy = total_over_total(
            blocks, lambda block: block.joules or 0, lambda block: len(block.e2el_ms) * block.output_tokens
        )
        yield "energy_per_output_token", energy, "J"
    if all(block.drafted_tokens for block in blocks):
        accepted = total_over_total(blocks, lambda block: block.accepted_tokens, lambda block: block.drafted_tokens)
        yield "acceptance_rate", accepted, "share"
    if all(block.rate for block in blocks):
        offered = total_over_total(
            blocks, lambda block: len(block.e2el_ms), lambda own: len(own.e2el_ms) / (own.rate or 1)
        )
        yield "offered_rate", offered, "requests/s"
    if slo:
        share = slo_attainment(blocks, slo)
        rate = per_second(lambda block: 1)
        goodput = sum(block.count_within(slo) for block in blocks) / sum(block.seconds for block in blocks)
        low = min(goodput, share.low * rate.low)
        high = max(goodput, share.high * rate.high)
        yield "slo_attainment", share, "share"
        yield "request_goodput", Interval(goodput, low, high), "requests/s"


def slo_attainment(blocks: list[Block], slo: Slo) -> Interval:
    sent = [len(block.e2el_ms) + block.refused for block in blocks]
    return clustered_share([block.count_within(slo) for block in blocks], sent)


def total_over_total(blocks: list[Block], above: Callable[[Block], float], below: Callable[[Block], float]) -> Interval:
    rows = _units(blocks, [np.array([[above(block), below(block)]]) for block in blocks])
    return ratio_over_blocks(np.array([own.sum(axis=0) for own in rows], dtype=float))


def samples_frame(blocks: list[Block]) -> pd.DataFrame:
    rows = [
        (*block.key, block.workload, block.group, block.round, *times)
        for block in blocks
        for times in zip(block.ttft_ms, block.tpot_ms, block.e2el_ms, strict=True)
    ]
    return pd.DataFrame(rows, columns=["scheme", "mode", "workload", "group", "round", "ttft_ms", "tpot_ms", "e2el_ms"])


def _units(blocks: list[Block], samples: list[NDArray]) -> list[NDArray]:
    """What is resampled: whole starts if the study has restarts, or else blocks."""
    starts: dict[int, list[NDArray]] = defaultdict(list)
    for block, own in zip(blocks, samples, strict=True):
        starts[block.repeat].append(own)
    return [np.concatenate(start) for start in starts.values()] if len(starts) > 1 else samples
