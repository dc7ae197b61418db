"""Latency and throughput, under the names and definitions of `vllm bench serve`."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis.intervals import Interval, over_blocks
from quantstudy.runs.records import Block

PERCENTILES = {"p10": 10, "p25": 25, "p50": 50, "median": 50, "p75": 75, "p90": 90, "p99": 99}


def tpot_ms(block: Block) -> NDArray:
    """Time per output token, after the first."""
    return (np.array(block.e2el_ms) - np.array(block.ttft_ms)) / (block.output_tokens - 1)


def speed_metrics(blocks: list[Block]) -> Iterator[tuple[str, Interval, str]]:
    """For the blocks of one variant at one workload: each metric's name, interval and unit."""
    latencies = {
        "ttft": [np.array(block.ttft_ms) for block in blocks],
        "tpot": [tpot_ms(block) for block in blocks],
        "e2el": [np.array(block.e2el_ms) for block in blocks],
    }
    for kind, samples in latencies.items():
        intervals = over_blocks(samples, lambda ms: np.append(np.percentile(ms, list(PERCENTILES.values())), ms.mean()))
        for statistic, interval in zip([*PERCENTILES, "mean"], intervals, strict=True):
            yield f"{statistic}_{kind}_ms", interval, "ms"

    work = [np.array([[len(block.e2el_ms), block.seconds]]) for block in blocks]
    (rate,) = over_blocks(work, _ratio_of_totals)
    output_tokens, total_tokens = blocks[0].output_tokens, blocks[0].input_tokens + blocks[0].output_tokens
    yield "request_throughput", rate, "requests/s"
    yield "output_throughput", rate.map(lambda requests: requests * output_tokens), "tokens/s"
    yield "total_token_throughput", rate.map(lambda requests: requests * total_tokens), "tokens/s"

    if all(block.joules for block in blocks):
        drawn = [np.array([[block.joules, len(block.e2el_ms) * output_tokens]]) for block in blocks]
        yield "energy_per_output_token", over_blocks(drawn, _ratio_of_totals)[0], "J"


def _ratio_of_totals(rows: NDArray) -> NDArray:
    return rows[:, :1].sum(axis=0) / rows[:, 1].sum()
