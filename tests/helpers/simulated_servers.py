"""Servers whose true capacity can be known, on a simulated clock."""

import functools
import heapq
from collections import deque
from typing import NamedTuple
from unittest import mock

import numpy as np
from helpers.made_up_runs import block
from quantstudy.analysis.capacity import BOUNDED, confirmation
from quantstudy.config.loader import check_study
from quantstudy.config.scope import Scope
from quantstudy.data.traces import busy_period
from quantstudy.runs.records import VariantKey
from quantstudy.speed import traffic
from quantstudy.speed.search import RateFinder
from quantstudy.speed.turns import giving_up

KEY = VariantKey("baseline", "eager")


class Kind(NamedTuple):
    """A step takes `step` seconds, and more for each running request and each token of a new prompt."""

    step: float
    per_request: float
    per_prompt_token: float
    slots: int
    cache_tokens: float
    slo: tuple[float, float]  # TTFT and TPOT, in ms
    output_tokens: int  # the mean; lengths vary from half to one and a half times that
    users: int  # of the study's heaviest workload
    most_in_flight: int
    input_tokens: int = 512


GPU = {
    "fixed slots": Kind(0.02, 0, 0, 128, np.inf, (500, 40), 128, 256, 1024),
    "continuous batching": Kind(0.008, 6e-5, 2e-5, 1024, np.inf, (500, 40), 128, 256, 1024),
    "a KV cache that fills": Kind(0.01, 4e-5, 1e-5, 1024, 80_000, (500, 40), 128, 256, 1024),
}
CPU = {
    "fixed slots": Kind(0.05, 0, 0, 8, np.inf, (1000, 80), 32, 8, 32, 128),
    "continuous batching": Kind(0.02, 0.004, 0.0004, 128, np.inf, (600, 80), 32, 8, 32, 128),
    "a KV cache that fills": Kind(0.02, 0.002, 0.0004, 128, 1600, (1000, 80), 32, 8, 32, 128),
}


def serve(kind, count, users, due, generator, gives_up=None):
    """Gives the seconds, and each request's TTFT and E2EL in ms and its length."""
    lengths = generator.integers(kind.output_tokens // 2, 3 * kind.output_tokens // 2 + 1, count).tolist()
    began, first, last = ([0.0] * count for _ in range(3))
    waiting, running = deque(), []
    now, step, sent, held = 0.0, 0, 0, 0
    while sent < count or running or waiting:
        if due and not (running or waiting):
            now = max(now, due[sent])
        while sent < count and (due[sent] <= now if due else len(running) + len(waiting) < users):
            began[sent] = due[sent] if due else now
            waiting.append(sent)
            sent += 1
        joined = []
        while (
            waiting
            and len(running) < kind.slots
            and held + kind.input_tokens + lengths[waiting[0]] <= kind.cache_tokens
        ):
            joined.append(index := waiting.popleft())
            held += kind.input_tokens + lengths[index]
            heapq.heappush(running, (step + lengths[index], index))
        now += kind.step + kind.per_request * len(running) + kind.per_prompt_token * kind.input_tokens * len(joined)
        step += 1
        for index in joined:
            first[index] = now
        while running and running[0][0] == step:
            index = heapq.heappop(running)[1]
            last[index] = now
            held -= kind.input_tokens + lengths[index]
            times = first[index] - began[index], (now - first[index]) / (lengths[index] - 1)
            if gives_up and gives_up(index, *(1000 * seconds for seconds in times)):
                count = sent
    ttft, e2el = (1000 * np.subtract(end, began)[:count] for end in (first, last))
    return now, ttft, e2el, lengths[:count]


def gaps(count, is_bursty, generator):
    """Bursty ones have twice the spread of a Poisson process's."""
    return generator.gamma(0.25, 4, count) if is_bursty else generator.exponential(size=count)


@functools.cache
def true_rate(kind, is_bursty, count=60_000):
    """The highest at which a very long run keeps the SLO for 95% of its requests."""
    low, high = 0.1, 200
    for _ in range(12):
        rate = np.sqrt(low * high)
        generator = np.random.default_rng(1)
        due = (gaps(count, is_bursty, generator).cumsum() / rate).tolist()
        _, ttft, e2el, lengths = serve(kind, count, count, due, generator)
        is_within = (ttft <= kind.slo[0]) & ((e2el - ttft) / np.subtract(lengths, 1) <= kind.slo[1])
        low, high = (rate, high) if is_within.mean() >= 0.95 else (low, rate)
    return low


def searched(kind, is_bursty, seed, has_slo=True, key=KEY):
    """The product's own search and arrivals. Gives its record, its confirmation and its simulated seconds."""
    slo = {"ttft_ms": kind.slo[0], "tpot_ms": kind.slo[1]} if has_slo else None
    study = check_study(
        {"model": "any", "workloads": [{"name": "chat", "concurrency": kind.users}], "slo": slo, "seed": seed}
    )
    (workload,) = study.swept
    generator = np.random.default_rng(seed)
    busy = busy_period(gaps(20_000, True, generator).cumsum() / 100) if is_bursty else None
    spent = []

    def timed(load, round):
        with mock.patch.object(traffic, "busy_period_of", lambda *_: busy):
            due = traffic.Traffic(Scope.model_construct(study=study), None).arrivals(load, round)
        seconds, ttft, e2el, lengths = serve(kind, load.requests, load.concurrency, due, generator, giving_up(load))
        spent.append(seconds)
        return block(*key, seconds, round, ttft_ms=ttft.tolist(), e2el_ms=e2el.tolist(), output_lengths=lengths)

    search = RateFinder(key, workload, timed, study.confirm_seconds, busy)
    for _ in search.steps(kind.most_in_flight):
        pass
    return search.record, confirmation(search.record, workload.slo or BOUNDED), sum(spent)
