"""This module puts the timed blocks of a workload on one scale, and says how much faster one variant is than another.

In a round all variants do the same work, so their times compare. Only ratios are fitted, and never a time itself.
"""

import functools
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from quantstudy.analysis.intervals import (
    FEWEST_TO_TRIM,
    Estimate,
    Interval,
    Z,
    clustered_share,
    ratio_over_blocks,
    safe_exp,
)
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.records import Block, VariantKey

Cost = Callable[[Block], float]
_FEWEST_ROUNDS_TO_STOP = 20
_DISTURBING_LOAD = 0.1  # of a core
_CLOCK_TICKS = 0.03  # seconds: the system counts processor time too coarsely to show less
# What another start of the same server changes in a log time. benchmarks/noise_floor.py measured it over ten starts.
_BETWEEN_STARTS = Estimate(0, 0.014**2, degrees=9)


def block_cost(block: Block) -> float:
    """A block costs its seconds or, at a fixed rate, where arrivals set its length, its requests' latency."""
    return request_cost(block) if block.rate else block.seconds


def request_cost(block: Block) -> float:
    return statistics.median(block.e2el_ms)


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


class _Link(NamedTuple):
    """A link is the log ratio that two variants' blocks show, and its weight in the fit."""

    variant: VariantKey
    other: VariantKey
    log_speedup: float
    weight: float


class Comparison:
    """The variants of one workload on one scale, so that their speedups agree with each other.

    Each pair that took turns gives a log ratio, in which the round's effect cancels. One log cost for each variant is
    then fitted to all of those by least squares. No link spans two machines.
    """

    def __init__(self, blocks: list[Block], cost: Cost = block_cost, for_any_start: bool = False) -> None:
        """With `for_any_start`, intervals hold for another start of each server too, as they do with restarts."""
        self._lacks_restarts = for_any_start and len({block.repeat for block in blocks}) == 1
        self._costs: dict[VariantKey, dict[_Turn, float]] = defaultdict(dict)
        self._disturbed: set[tuple[VariantKey, _Turn]] = set()
        for block in blocks:
            turn = _Turn(block.machine, block.repeat, block.bundle, block.group, block.round)
            self._costs[block.key][turn] = math.log(max(cost(block), 1e-9))
            if block.other_cpu_seconds > max(_DISTURBING_LOAD * block.seconds, _CLOCK_TICKS):
                self._disturbed.add((block.key, turn))
        self._linked = DisjointSet(self._costs)
        self._hubs: dict[VariantKey, VariantKey] = {}  # what each variant that took no turns was linked to
        self.log_costs = self._fit(self._paired_links() + self._unpaired_links())

    def speedup(self, variant: VariantKey, reference: VariantKey) -> Ratio | None:
        """The variant's speed over the reference's, from the fit. Above 1, the variant is faster.

        Its uncertainty is that of their own evidence: paired if they took turns, or else chained through a third.
        """
        if variant not in self._costs or reference not in self._costs or not self._linked.connected(variant, reference):
            return None
        value = self.log_costs[reference] - self.log_costs[variant]
        ways = {"paired": self._paired, "chained": self._chained, "unpaired": self._unpaired_or_through_hub}
        for basis, estimate_of in ways.items():
            if estimate := estimate_of(variant, reference):
                estimate = estimate + _BETWEEN_STARTS if self._lacks_restarts else estimate
                return Ratio(Estimate(value, estimate.variance, estimate.degrees), basis)
        return Ratio(Estimate(value, math.nan, 0), "chained")

    def slowness(self, variant: VariantKey, group: int | None = None) -> float:
        """How much slower than is typical the machine was while the variant was timed, in one group or in all."""
        costs = [cost for turn, cost in self._costs.get(variant, {}).items() if group in (None, turn.group)]
        return math.exp(Estimate.of_middle(costs).value - self.log_costs[variant]) if costs else 1

    def on_any_occasion(self, measured: Interval) -> Interval:
        """Widens the interval of a time or a throughput by what another start, and the machine's drift, can change."""
        if not (self._lacks_restarts and measured.low > 0):
            return measured
        margin = Z * math.sqrt(_BETWEEN_STARTS.variance + self._drift.variance / 2)
        factor = safe_exp(math.hypot(math.log(measured.high / measured.value), margin))
        return Interval(measured.value, measured.value / factor, measured.value * factor)

    def _paired_links(self) -> list[_Link]:
        """A link for each pair that took turns. Weighing a round of n by 1/n fits variant and round effects."""
        players = Counter(turn for costs in self._costs.values() for turn in costs)
        links = []
        for variant, other in itertools.combinations(self._costs, 2):
            if estimate := self._paired(variant, other):
                weight = sum(1 / players[turn] for turn in self._costs[variant] if turn in self._costs[other])
                links.append(_Link(variant, other, estimate.value, weight))
                self._linked.merge(variant, other)
        return links

    def _unpaired_links(self) -> list[_Link]:
        """Links whatever is still apart to the earliest variant that served the same rounds on the same machine.

        One of its own mode and bundle goes first: on a GPU, an eager server's speed follows the host's cores.
        """
        bundles = {key: {(turn.machine, turn.bundle) for turn in costs} for key, costs in self._costs.items()}

        def remoteness(pair: tuple[VariantKey, VariantKey]) -> tuple[bool, bool]:
            return bundles[pair[0]].isdisjoint(bundles[pair[1]]), pair[0].mode != pair[1].mode

        links = []
        for hub, variant in sorted(itertools.combinations(self._costs, 2), key=remoteness):
            if not self._linked.connected(variant, hub) and (estimate := self._unpaired(variant, hub)):
                links.append(_Link(variant, hub, estimate.value, 1))
                self._linked.merge(variant, hub)
                self._hubs[variant] = hub
        return links

    def _fit(self, links: list[_Link]) -> dict[VariantKey, float]:
        """Fits each variant's log cost at the machine's typical speed."""
        columns = {key: index for index, key in enumerate(self._costs)}
        design = np.zeros((len(links), len(columns)))
        for row, link in enumerate(links):
            design[row, columns[link.other]] = 1
            design[row, columns[link.variant]] = -1
        roots = np.sqrt([link.weight for link in links])
        targets = roots * [link.log_speedup for link in links]
        effects = np.linalg.lstsq(design * roots[:, None], targets, rcond=None)[0] if links else np.zeros(len(columns))
        log_costs: dict[VariantKey, float] = {}
        for keys in self._linked.subsets():
            residuals = [cost - effects[columns[key]] for key in keys for cost in self._costs[key].values()]
            level = Estimate.of_middle(residuals).value
            log_costs |= {key: float(effects[columns[key]]) + level for key in keys}
        return log_costs

    def alone(self, variant: VariantKey) -> Estimate:
        return Estimate.of_middle(list(self._costs[variant].values()))

    def _paired(self, variant: VariantKey, reference: VariantKey) -> Estimate | None:
        ours = self._costs[variant]
        theirs = self._costs[reference]
        differences: dict[int, list[float]] = defaultdict(list)
        calm: dict[int, list[float]] = defaultdict(list)
        for turn in ours:
            if turn in theirs:
                differences[turn.repeat].append(theirs[turn] - ours[turn])
                if self._disturbed.isdisjoint([(variant, turn), (reference, turn)]):
                    calm[turn.repeat].append(theirs[turn] - ours[turn])
        starts = [repeat for repeat in differences if len(differences[repeat]) > 1]
        return _over_starts([_of_rounds(differences[repeat], calm[repeat]) for repeat in starts])

    def _chained(self, variant: VariantKey, reference: VariantKey) -> Estimate | None:
        links = [(self._paired(variant, via), self._paired(via, reference)) for via in self._costs]
        chains = [first + second for first, second in links if first and second]
        return min(chains, key=lambda chain: chain.variance, default=None)

    def _unpaired_or_through_hub(self, variant: VariantKey, reference: VariantKey) -> Estimate | None:
        """Compares variants of different machines through each one's gain over the reference on its machine."""
        if direct := self._unpaired(variant, reference):
            return direct
        hub = self._hubs.get(variant) or self._hubs.get(reference)
        first = self._unpaired(variant, hub) if hub else None
        second = self._unpaired(hub, reference) if hub else None
        return first + second if first and second else None

    def _unpaired(self, variant: VariantKey, reference: VariantKey) -> Estimate | None:
        """The log ratio of variants that never took turns.

        Against the reference's starts in the same bundle if it had any, and on the rounds that both served.
        """
        ours = self._costs[variant]
        theirs = self._costs[reference]
        estimates: dict[int, Estimate] = {}
        for machine, repeat in dict.fromkeys((turn.machine, turn.repeat) for turn in ours):
            our_turns = [turn for turn in ours if turn.machine == machine and turn.repeat == repeat]
            other = [turn for turn in theirs if turn.machine == machine and turn.repeat == repeat]
            bundles = {turn.bundle for turn in our_turns} & {turn.bundle for turn in other}
            if bundles:
                our_turns = [turn for turn in our_turns if turn.bundle in bundles]
                other = [turn for turn in other if turn.bundle in bundles]
            rounds = {turn.round for turn in our_turns} & {turn.round for turn in other}
            if len(rounds) > 1:
                our_cost = Estimate.of_middle([ours[turn] for turn in our_turns if turn.round in rounds])
                their_cost = Estimate.of_middle([theirs[turn] for turn in other if turn.round in rounds])
                estimates.setdefault(repeat, their_cost + -our_cost)
        by_repeat = list(estimates.values())
        return by_repeat[0] + self._drift if len(by_repeat) == 1 else _over_starts(by_repeat)

    @functools.cached_property
    def _drift(self) -> Estimate:
        """The spread between one occasion and another, as the variants that were timed in several groups show it."""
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


def _of_rounds(differences: list[float], calm: list[float]) -> Estimate:
    """A log ratio from all the rounds or, if that is more precise, from those in which no other program was busy.

    Those are chosen by the machine's load and not by their times, so a variant's own slow blocks still count.
    """
    candidates = [differences, calm] if len(calm) >= FEWEST_TO_TRIM else [differences]
    return min(map(Estimate.of_middle, candidates), key=lambda estimate: estimate.variance)


def _over_starts(estimates: list[Estimate]) -> Estimate | None:
    """Joins the estimates of a server's starts. With several, their spread holds every source of noise."""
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


class Scale:
    """A scale holds the comparisons of one workload: of the whole work, of a request, and of a request's two parts."""

    def __init__(self, workload: Workload, blocks: list[Block]) -> None:
        compare = functools.partial(Comparison, blocks, for_any_start=True)
        self.work = compare(block_cost)
        # For one user a block is its requests end to end, and at a rate it is judged by them.
        self.request = self.work if workload.is_single_user or workload.rate else compare(request_cost)
        self.speedups = {"speedup": self.work}
        if self.request is not self.work:
            self.speedups["latency_speedup"] = self.request
        if workload.is_single_user:
            self.speedups["prefill_speedup"] = compare(lambda block: statistics.median(block.ttft_ms))
            self.speedups["decode_speedup"] = compare(lambda block: statistics.median(block.tpot_ms))


def slo_attainment(blocks: list[Block], slo: Slo) -> Interval:
    sent = [len(block.e2el_ms) + block.refused for block in blocks]
    return clustered_share([block.count_within(slo) for block in blocks], sent)


def total_over_total(blocks: list[Block], above: Callable[[Block], float], below: Callable[[Block], float]) -> Interval:
    rows = resampled_units(blocks, [np.array([[above(block), below(block)]]) for block in blocks])
    return ratio_over_blocks(np.array([unit.sum(axis=0) for unit in rows], dtype=float))


def resampled_units(blocks: list[Block], samples: list[NDArray]) -> list[NDArray]:
    """The bootstrap resamples whole starts of a server if the study has restarts, and otherwise blocks."""
    starts: dict[int, list[NDArray]] = defaultdict(list)
    for block, of_block in zip(blocks, samples, strict=True):
        starts[block.repeat].append(of_block)
    return [np.concatenate(start) for start in starts.values()] if len(starts) > 1 else samples


def samples_frame(blocks: list[Block]) -> pd.DataFrame:
    rows = [
        (*block.key, block.workload, block.group, block.round, *times)
        for block in blocks
        for times in zip(block.ttft_ms, block.tpot_ms, block.e2el_ms, strict=True)
    ]
    return pd.DataFrame(rows, columns=["scheme", "mode", "workload", "group", "round", "ttft_ms", "tpot_ms", "e2el_ms"])
