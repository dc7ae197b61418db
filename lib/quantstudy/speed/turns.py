"""Warming servers up, and timing them in turns so that the machine's drift falls on all alike."""

import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from quantstudy.runs.files import digest
from quantstudy.runs.records import Block, VariantKey
from quantstudy.serving.endpoint import Endpoint, ServerError
from quantstudy.speed.client import time_requests
from quantstudy.speed.meters import metering
from quantstudy.speed.prompts import WARM_UP, draw_prompts
from quantstudy.study.parameters import Workload

Player = TypeVar("Player")

_STEADY = 1.1  # two requests in a row within 10% of each other
_MAX_WARM_REQUESTS = 8
_SHORT_ANSWER = 4
_SETTLE_SECONDS = 0.02  # for the last server's threads to stop spinning


def rotate(players: Sequence[Player], rounds: int) -> Iterator[tuple[int, Player]]:
    """Each round starts one player later, and every other round runs backwards, so no one keeps a neighbour."""
    for round in range(rounds):
        shift = round // 2 % max(len(players), 1)
        order = [*players[shift:], *players[:shift]]
        for player in reversed(order) if round % 2 else order:
            yield round, player


class Contestant(NamedTuple):
    key: VariantKey
    endpoint: Endpoint
    pid: int
    gpus: list[int]


@dataclass(frozen=True)
class Timer:
    vocabulary: int
    seed: int
    group: int

    def warm_up(self, endpoint: Endpoint, workloads: list[Workload]) -> None:
        """Kernels are chosen and built for each new shape, so every workload's shape is served once untimed."""
        for workload in workloads:
            prompts = draw_prompts(workload, self.vocabulary, self.seed, WARM_UP)[: workload.concurrency]
            time_requests(endpoint, prompts, min(workload.output_tokens, _SHORT_ANSWER), workload.concurrency)
        shortest = min(workloads, key=lambda workload: workload.input_tokens)
        prompts = draw_prompts(shortest, self.vocabulary, self.seed, WARM_UP)[:1]
        previous = None
        for _ in range(_MAX_WARM_REQUESTS):
            seconds = time_requests(endpoint, prompts, min(shortest.output_tokens, _SHORT_ANSWER), 1).seconds
            if previous and max(seconds, previous) < _STEADY * min(seconds, previous):
                return
            previous = seconds

    def time_block(self, contestant: Contestant, workload: Workload, round: int) -> Block:
        key, endpoint = contestant.key, contestant.endpoint
        prompts = draw_prompts(workload, self.vocabulary, self.seed, round)
        (preempted_before,) = endpoint.counters("num_preemptions")
        time.sleep(_SETTLE_SECONDS)
        began = time.time()
        with metering(contestant.pid, contestant.gpus) as reading:
            timings = time_requests(endpoint, prompts, workload.output_tokens, workload.concurrency)
        preempted, cache_hits = endpoint.counters("num_preemptions", "prefix_cache_hits")
        if cache_hits:
            raise ServerError(f"the prefix cache served {cache_hits:.0f} tokens, so the variants did unequal work")
        return Block(
            scheme=key.scheme,
            mode=key.mode,
            workload=workload.name,
            group=self.group,
            round=round,
            machine=digest(socket.gethostname()),
            start=endpoint.name,
            began=began,
            input_tokens=workload.input_tokens,
            output_tokens=workload.output_tokens,
            preemptions=int(preempted - preempted_before),
            **vars(timings),
            **vars(reading),
        )
