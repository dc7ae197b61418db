"""How much faster one variant is than another. In a round all variants do the same work, so their times compare."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantstudy.analysis.intervals import Estimate, Interval, safe_exp
from quantstudy.runs.records import Block, VariantKey

Cost = Callable[[Block], float]

_FEWEST_ROUNDS_TO_STOP = 20


def block_cost(block: Block) -> float:
    """A block's seconds or, at a fixed rate, where arrivals set its length, its requests' mean latency."""
    return float(np.mean(block.e2el_ms)) if block.rate else block.seconds


def prefill_cost(block: Block) -> float:
    return float(np.mean(block.ttft_ms))


def decode_cost(block: Block) -> float:
    return float(np.mean(block.tpot_ms))


class Ratio(NamedTuple):
    """A speedup, and its basis: paired, chained or unpaired."""

    logarithm: Estimate
    basis: str

    @property
    def interval(self) -> Interval:
        return self.logarithm.interval().map(safe_exp)


class _Turn(NamedTuple):
    """Where and when a block was timed. Blocks of one turn are paired."""

    machine: str
    repeat: int
    bundle: int
    group: int
    round: int


class Comparison:
    """Speedups among the blocks of one workload. No ratio spans two machines."""

    def __init__(self, blocks: list[Block], cost: Cost = block_cost) -> None:
        self._costs: dict[VariantKey, dict[_Turn, float]] = defaultdict(dict)
        for block in blocks:
            turn = _Turn(block.machine, block.repeat, block.bundle, block.group, block.round)
            self._costs[block.key][turn] = math.log(max(cost(block), 1e-9))

    def speedup(self, variant: VariantKey, reference: VariantKey) -> Ratio | None:
        """The variant's speed over the reference's.

        Above 1, the variant is faster. Paired if they took turns, or else chained through one that met both.
        """
        if variant not in self._costs or reference not in self._costs:
            return None
        if direct := self._paired(variant, reference):
            return Ratio(direct, "paired")
        machines = {turn.machine for turn in self._costs[variant]} & {turn.machine for turn in self._costs[reference]}
        if chained := self._chained(variant, reference, machines):
            return Ratio(chained, "chained")
        unpaired = self._unpaired(variant, reference)
        return Ratio(unpaired, "unpaired") if unpaired else None

    def alone(self, variant: VariantKey) -> Estimate:
        return Estimate.of_middle(list(self._costs[variant].values()))

    def outliers(self, variant: VariantKey, reference: VariantKey) -> tuple[int, int]:
        """Rounds whose ratio lies beyond Tukey's outer fences, and all their rounds."""
        ours = self._costs.get(variant, {})
        theirs = self._costs.get(reference, {})
        ratios = np.array([theirs[turn] - ours[turn] for turn in ours if turn in theirs])
        if not len(ratios):
            return 0, 0
        low, high = np.percentile(ratios, [25, 75])
        reach = 3 * (high - low)
        is_outlier = (ratios < low - reach) | (ratios > high + reach)
        return int(is_outlier.sum()), len(ratios)

    def _paired(self, variant: VariantKey, reference: VariantKey, machines: set[str] | None = None) -> Estimate | None:
        ours = self._costs[variant]
        theirs = self._costs[reference]
        differences: dict[int, list[float]] = defaultdict(list)
        for turn in ours:
            if turn in theirs and (machines is None or turn.machine in machines):
                differences[turn.repeat].append(theirs[turn] - ours[turn])
        return _over_starts([Estimate.of_middle(start) for start in differences.values() if len(start) > 1])

    def _chained(self, variant: VariantKey, reference: VariantKey, machines: set[str]) -> Estimate | None:
        links = [(self._paired(variant, via, machines), self._paired(via, reference, machines)) for via in self._costs]
        chains = [first + second for first, second in links if first and second]
        return min(chains, key=lambda chain: chain.variance, default=None)

    def _unpaired(self, variant: VariantKey, reference: VariantKey) -> Estimate | None:
        """The log ratio of variants that never took turns.

        Against the reference's starts in the same bundle if it had any, and on the rounds that both served.
        """
        ours = self._costs[variant]
        theirs = self._costs[reference]
        estimates: dict[int, Estimate] = {}
        for machine, repeat in dict.fromkeys((turn.machine, turn.repeat) for turn in ours):
            own = [turn for turn in ours if turn.machine == machine and turn.repeat == repeat]
            other = [turn for turn in theirs if turn.machine == machine and turn.repeat == repeat]
            bundles = {turn.bundle for turn in own} & {turn.bundle for turn in other}
            if bundles:
                own = [turn for turn in own if turn.bundle in bundles]
                other = [turn for turn in other if turn.bundle in bundles]
            rounds = {turn.round for turn in own} & {turn.round for turn in other}
            if len(rounds) > 1:
                our_cost = Estimate.of_middle([ours[turn] for turn in own if turn.round in rounds])
                their_cost = Estimate.of_middle([theirs[turn] for turn in other if turn.round in rounds])
                estimates.setdefault(repeat, their_cost + -our_cost)
        by_repeat = list(estimates.values())
        return by_repeat[0] + self._drift() if len(by_repeat) == 1 else _over_starts(by_repeat)

    def _drift(self) -> Estimate:
        """What a variant that was timed in several groups shows of the spread between one occasion and another."""
        spreads = []
        degrees = 0
        for costs in self._costs.values():
            occasions: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
            for turn, cost in costs.items():
                occasions[turn.machine][turn.group].append(cost)
            for groups in occasions.values():
                if len(groups) > 1:
                    spreads.append(np.var([Estimate.of_middle(group).value for group in groups.values()], ddof=1))
                    degrees += len(groups) - 1
        # Both sides of the ratio had an occasion of their own.
        return Estimate(0, 2 * float(np.mean(spreads)) if spreads else 0, degrees)


def _over_starts(estimates: list[Estimate]) -> Estimate | None:
    """One estimate from those of each start. With several, their spread holds every source of noise."""
    if len(estimates) > 1:
        return Estimate.of_mean([estimate.value for estimate in estimates])
    return estimates[0] if estimates else None


def is_precise(blocks: list[Block], reference: str | None, precision: float) -> bool:
    """Whether each ratio among a group's blocks, or a lone variant's own time, is known to within this share.

    It must also hold without the last third of the rounds, or timing would tend to end on a lucky streak.
    """
    rounds = len({block.round for block in blocks})
    if rounds < _FEWEST_ROUNDS_TO_STOP or rounds % 2:  # a pair of rounds has both orders
        return False
    earlier = [block for block in blocks if block.round < rounds * 2 // 3]
    return all(_is_narrow(part, reference, precision) for part in (earlier, blocks))


def _is_narrow(blocks: list[Block], reference: str | None, precision: float) -> bool:
    keys = list(dict.fromkeys(block.key for block in blocks))
    comparison = Comparison(blocks)
    estimates = [comparison.alone(keys[0])] if len(keys) == 1 else []
    for key in keys[1:]:
        partner = VariantKey(reference or "", key.mode)
        if ratio := comparison.speedup(key, partner if partner in keys and partner != key else keys[0]):
            estimates.append(ratio.logarithm)
    return all(estimate.interval().high - estimate.value <= math.log1p(precision) for estimate in estimates)
