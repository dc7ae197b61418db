"""Warming servers up, timing them in turns so that the machine's drift falls on all alike, and profiling them."""

import os
import secrets
import socket
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from quantstudy.config.workloads import Workload
from quantstudy.files import digest
from quantstudy.runs.records import Block, Operator, Profile, VariantKey
from quantstudy.serving.server import Endpoint, Server, ServerError
from quantstudy.speed.client import GivesUp, time_requests
from quantstudy.speed.meters import metering
from quantstudy.speed.traffic import WARM_UP, Traffic

T = TypeVar("T")

NODE_VARIABLE = "QUANTSTUDY_NODE"

_COUNTERS = ("num_preemptions", "prefix_cache_hits")
_DRAFT_COUNTERS = ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
_STEADY = 1.15  # three requests in a row within 15% of each other
_MAX_WARM_REQUESTS = 15
_SHORT_ANSWER = 4
_MOST_REFUSED_BLOCKS = 20
_FAR_ROUND = 1009
_SETTLE_SECONDS = 0.02  # for the last server's threads to stop spinning
_PROFILED_TOKENS = 32  # a trace grows by megabytes with each
_OPERATORS = 12


def this_machine() -> str:
    return digest([socket.gethostname(), os.environ.get(NODE_VARIABLE)])


def _allowed_cores() -> str:
    return Path("/proc/thread-self/status").read_text().partition("Cpus_allowed_list:")[2].split()[0]


def order_of_turns(servers: Sequence[T], round: int) -> list[T]:
    """The order in which a round times the servers.

    Every other round runs backwards, and each pair of rounds starts one server later.
    """
    shift = round // 2 % max(len(servers), 1)
    order = [*servers[shift:], *servers[:shift]]
    return order[::-1] if round % 2 else order


def giving_up(probe: Workload) -> GivesUp | None:
    """Counts a probe's requests that miss the SLO, and says when they are more than its patience."""
    if not (probe.patience and (slo := probe.slo)):
        return None
    warming, most_misses = probe.patience
    misses = 0

    def gives_up(place: int, ttft_ms: float, tpot_ms: float) -> bool:
        nonlocal misses
        is_within = ttft_ms <= (slo.ttft_ms or 1e12) and tpot_ms <= (slo.tpot_ms or 1e12)
        misses += place >= warming and not is_within
        return misses > most_misses

    return gives_up


@dataclass(frozen=True)
class BlockTimer:
    """Warms up the servers of one group, and times blocks of requests on them."""

    traffic: Traffic
    group: int
    repeat: int = 0
    bundle: int = 1
    speculating: Container[str] = ()  # the schemes that have a draft

    def warm_up(self, endpoint: Endpoint, workloads: list[Workload]) -> bool:
        """Sends untimed requests, and returns whether their times became steady.

        Kernels are chosen and built for each new shape, so each workload is served once.
        """
        for workload in workloads:
            wave = self.traffic.requests(workload, WARM_UP).prompts[: workload.concurrency]
            time_requests(endpoint, wave, min(workload.output_tokens, _SHORT_ANSWER), workload.concurrency)
        shortest = min(workloads, key=lambda workload: workload.input_tokens)
        prompts = self.traffic.requests(shortest, WARM_UP).prompts
        output_tokens = min(shortest.output_tokens, _SHORT_ANSWER)
        times = []
        for _ in range(_MAX_WARM_REQUESTS):
            times.append(time_requests(endpoint, prompts[:1], output_tokens, 1).seconds)
            if len(times) >= 3 and max(times[-3:]) < _STEADY * min(times[-3:]):
                return True
        return False

    def time_block(self, server: Server, workload: Workload, round: int) -> Block:
        """Times one round's requests of a workload on one server. If it refuses them all, another round's are sent."""
        for attempt in range(_MOST_REFUSED_BLOCKS):
            block = self._time(server, workload, round + attempt * _FAR_ROUND)
            if block.ttft_ms:
                return block.model_copy(update={"round": round, "refused": block.refused + attempt * workload.requests})
        raise ServerError(f"the server refused every request of {_MOST_REFUSED_BLOCKS} blocks of `{workload.name}`")

    def _time(self, server: Server, workload: Workload, round: int) -> Block:
        key = server.variant
        endpoint = server.endpoint
        prompts, asked_lengths, cut, passes, prefixes = self.traffic.requests(workload, round)
        due = self.traffic.arrivals(workload, round)
        # A block can hit only what it cached itself, so every variant and round earns the same hits.
        salt = secrets.token_hex(8)
        salts = [f"{salt}-{number}" for number in passes] if workload.uses_prefix_cache else None
        if prefixes:
            time_requests(endpoint, prefixes, 2, workload.concurrency, cache_salts=[f"{salt}-0"] * len(prefixes))
        counters = _COUNTERS + _DRAFT_COUNTERS if key.scheme in self.speculating else _COUNTERS
        before = endpoint.counters(*counters)
        time.sleep(_SETTLE_SECONDS)
        began = time.time()
        with metering(server.pid, list(server.gpus)) as reading:
            at_once = len(prompts) if workload.rate and not workload.is_capped else workload.concurrency
            probing: dict[str, Any] = {"may_fail": workload.is_probe, "gives_up": giving_up(workload)}
            timings = time_requests(endpoint, prompts, asked_lengths, at_once, due, salts, **probing)
        preempted, cache_hits, *drafts = np.subtract(endpoint.counters(*counters), before)
        if cache_hits and not salts:
            raise ServerError(f"the prefix cache served {cache_hits:.0f} tokens, so the variants did unequal work")
        measured = vars(timings).copy()
        input_lengths = measured.pop("input_lengths")
        output_lengths = measured.pop("output_lengths")
        return Block(
            scheme=key.scheme,
            mode=key.mode,
            workload=workload.name,
            group=self.group,
            round=round,
            repeat=self.repeat,
            bundle=self.bundle,
            machine=this_machine(),
            gpus=list(server.gpus),
            cores=_allowed_cores(),
            start=endpoint.name,
            began=began,
            input_tokens=float(np.mean(input_lengths or [0])),
            output_tokens=float(np.mean(output_lengths or [0])),
            output_lengths=output_lengths if len(set(output_lengths)) > 1 else [],
            cached_tokens=int(cache_hits),
            rate=(len(due) - 1) / due[-1] if due and due[-1] and workload.trace else workload.rate,
            refused=len(timings.unserved),
            drafted_tokens=int(drafts[0]) if drafts else 0,
            accepted_tokens=int(drafts[1]) if drafts else 0,
            cut_prompts=cut,
            preemptions=int(preempted),
            **measured,
            **vars(reading),
        )


def profile_operators(key: VariantKey, endpoint: Endpoint, workload: Workload, traffic: Traffic) -> Profile:
    """Runs one wave of requests under vLLM's profiler, and returns the first worker's slowest operators."""
    wave = traffic.requests(workload, WARM_UP).prompts[: workload.concurrency]
    endpoint.call("/start_profile", {}, timeout=600)
    time_requests(endpoint, wave, min(workload.output_tokens, _PROFILED_TOKENS), workload.concurrency)
    endpoint.call("/stop_profile", {}, timeout=1800)
    totals = endpoint.ask_workers("operators")[0]
    operators = [Operator(name=name[:200], seconds=seconds, calls=calls) for name, (seconds, calls) in totals.items()]
    return Profile(
        scheme=key.scheme,
        mode=key.mode,
        workload=workload.name,
        seconds=sum(operator.seconds for operator in operators),
        operators=sorted(operators, key=lambda operator: -operator.seconds)[:_OPERATORS],
    )
