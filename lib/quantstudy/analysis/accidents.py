"""A block that was held up once, by something that is no part of the variant's speed."""

import math
import statistics
from collections import defaultdict

from quantstudy.analysis.ratios import block_cost
from quantstudy.runs.records import Block

_FEWEST_BLOCKS = 4
_LEAST_FACTOR = math.log(2)
_LEAST_SECONDS = 1
_TIMES_THE_SPREAD = 3  # of the variant's other blocks, from the fastest to the slowest


def held_up(blocks: list[Block]) -> list[Block]:
    """For each variant and workload, the one block that lies far beyond all its others, if there is one.

    A round whose requests took every variant longer is no accident, and neither is a delay that comes again.
    """
    series: dict[object, list[Block]] = defaultdict(list)
    for block in blocks:
        series[block.key, block.workload, block.group].append(block)
    slowness: dict[int, float] = {}  # by block, against its variant's usual
    for own in series.values():
        usual = statistics.median(map(_log_cost, own))
        slowness |= {id(block): _log_cost(block) - usual for block in own}
    rounds: dict[object, list[Block]] = defaultdict(list)
    variants: dict[object, list[Block]] = defaultdict(list)
    for block in blocks:
        rounds[block.workload, block.repeat, block.round].append(block)
        variants[block.key, block.workload].append(block)

    def excess(block: Block) -> float:
        others = [
            slowness[id(other)] for other in rounds[block.workload, block.repeat, block.round] if other is not block
        ]
        return slowness[id(block)] - max(0, statistics.median(others or [0]))

    found = []
    for own in (own for own in variants.values() if len(own) >= _FEWEST_BLOCKS):
        fastest, *_, second, slowest = sorted(own, key=excess)
        gap = excess(slowest) - excess(second)
        is_far = gap > max(_LEAST_FACTOR, _TIMES_THE_SPREAD * (excess(second) - excess(fastest)))
        if is_far and slowest.seconds * (1 - math.exp(-gap)) > _LEAST_SECONDS:
            found.append(slowest)
    return found


def _log_cost(block: Block) -> float:
    return math.log(max(block_cost(block), 1e-9))
