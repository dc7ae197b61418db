"""How much faster one variant is than another. A workload's blocks are all the same work, so times compare."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from quantstudy.analysis.intervals import Estimate, Interval, safe_exp
from quantstudy.runs.records import Block, VariantKey


class Ratio(NamedTuple):
    interval: Interval
    basis: str


class Comparison:
    """Of the blocks of one workload."""

    def __init__(self, blocks: list[Block]) -> None:
        self._log_seconds: dict[VariantKey, dict[tuple[int, int], float]] = defaultdict(dict)
        for block in blocks:
            self._log_seconds[block.key][block.group, block.round] = math.log(block.seconds)

    def speedup(self, variant: VariantKey, reference: VariantKey) -> Ratio | None:
        """Above 1, the variant is faster. Paired if they took turns, or else chained through one that met both."""
        if variant not in self._log_seconds or reference not in self._log_seconds:
            return None
        if direct := self._paired(variant, reference):
            return _as_ratio(direct, "paired")
        links = [(self._paired(variant, via), self._paired(via, reference)) for via in self._log_seconds]
        if chains := [first + second for first, second in links if first and second]:
            return _as_ratio(min(chains, key=lambda chain: chain.variance), "chained")
        return _as_ratio(self._alone(reference) + -self._alone(variant) + self._drift(), "unpaired")

    def _paired(self, variant: VariantKey, reference: VariantKey) -> Estimate | None:
        ours, theirs = self._log_seconds[variant], self._log_seconds[reference]
        differences = [theirs[turn] - ours[turn] for turn in ours if turn in theirs]
        return Estimate.of_mean(differences) if len(differences) > 1 else None

    def _alone(self, variant: VariantKey) -> Estimate:
        return Estimate.of_mean(list(self._log_seconds[variant].values()))

    def _drift(self) -> Estimate:
        """What a variant that was timed in several groups shows of the spread between one occasion and another."""
        spreads, degrees = [], 0
        for times in self._log_seconds.values():
            groups = {group for group, _ in times}
            means = [np.mean([time for (its, _), time in times.items() if its == group]) for group in groups]
            if len(means) > 1:
                spreads.append(np.var(means, ddof=1))
                degrees += len(means) - 1
        # Both sides of the ratio had an occasion of their own.
        return Estimate(0, 2 * float(np.mean(spreads)) if spreads else 0, degrees)


def _as_ratio(log_ratio: Estimate, basis: str) -> Ratio:
    return Ratio(log_ratio.interval().map(safe_exp), basis)
