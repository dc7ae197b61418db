"""A workload's timings on one scale, from which every table, chart and verdict reads. The stored blocks stay raw."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis.intervals import Estimate
from quantstudy.analysis.ratios import Comparison, decode_cost, prefill_cost, request_cost
from quantstudy.config.workloads import Workload
from quantstudy.runs.records import Block, VariantKey


class ScaledBlock(Block):
    """A block as it would have been at the machine's typical speed."""

    scaled_tpot_ms: list[float]

    @property
    def tpot_ms(self) -> list[float]:
        return self.scaled_tpot_ms


class Scale:
    """Takes each group's drift out of the samples, and sets each variant's typical value to its fitted one.

    The ratio of two variants' throughputs or median times is then their speedup, in whichever groups they ran.
    """

    def __init__(self, workload: Workload, blocks: list[Block]) -> None:
        self._raw = blocks
        self.work = Comparison(blocks)
        # For one user a block is its requests end to end, and at a rate it is judged by them.
        self.request = self.work if workload.is_single_user or workload.rate else Comparison(blocks, request_cost)
        self.speedups = {"speedup": self.work}
        e2el = ttft = tpot = self._factors(self.request, lambda block: block.e2el_ms, np.median)
        if self.request is not self.work:
            self.speedups["latency_speedup"] = self.request
        if workload.is_single_user:
            prefill = self.speedups["prefill_speedup"] = Comparison(blocks, prefill_cost)
            decode = self.speedups["decode_speedup"] = Comparison(blocks, decode_cost)
            ttft = self._factors(prefill, lambda block: block.ttft_ms, np.median)
            tpot = self._factors(decode, lambda block: block.tpot_ms, np.median)
        if workload.rate:
            seconds = np.ones(len(blocks))  # arrivals set its length, and not the machine
        else:
            seconds = self._factors(self.work, lambda block: [block.seconds], np.mean)
        self._blocks: dict[VariantKey, list[Block]] = defaultdict(list)
        self._slowness: dict[tuple[VariantKey, int], float] = {}
        for index, block in enumerate(blocks):
            scaled = {
                "seconds": block.seconds * seconds[index],
                "e2el_ms": np.multiply(block.e2el_ms, e2el[index]).tolist(),
                "ttft_ms": np.multiply(block.ttft_ms, ttft[index]).tolist(),
                "scaled_tpot_ms": np.multiply(block.tpot_ms, tpot[index]).tolist(),
            }
            self._blocks[block.key].append(ScaledBlock.model_construct(**dict(block) | scaled))
            self._slowness[block.key, block.group] = 1 / (e2el[index] if workload.rate else seconds[index])

    def blocks_of(self, key: VariantKey) -> list[Block]:
        return self._blocks.get(key, [])

    def slowness(self, key: VariantKey, group: int) -> float:
        """How much longer than is typical this variant's work took in that group."""
        return float(self._slowness.get((key, group), 1))

    def _factors(
        self, comparison: Comparison, samples_of: Callable[[Block], list[float]], statistic: Callable[[Any], Any]
    ) -> NDArray:
        """What each block's samples are multiplied by."""
        blocks = self._raw
        samples = [np.maximum(samples_of(block), 1e-9) for block in blocks]
        fitted = np.array([comparison.log_costs[block.key] for block in blocks])
        residuals = np.log([statistic(own) for own in samples]) - fitted
        level = Estimate.of_middle(residuals).value
        factors = np.ones(len(blocks))
        for indexes in _indexes_by(blocks, lambda block: block.group):
            factors[indexes] = np.exp(level - Estimate.of_middle(residuals[indexes]).value)
        for indexes in _indexes_by(blocks, lambda block: block.key):
            typical = statistic(np.concatenate([samples[index] * factors[index] for index in indexes]))
            factors[indexes] *= np.exp(fitted[indexes[0]] + level) / typical
        return factors


def _indexes_by(blocks: list[Block], label_of: Callable[[Block], object]) -> list[list[int]]:
    indexes = defaultdict(list)
    for index, block in enumerate(blocks):
        indexes[label_of(block)].append(index)
    return list(indexes.values())
