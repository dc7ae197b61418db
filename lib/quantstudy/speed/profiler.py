"""Evidence for why a variant is as fast as it is: what the memory can deliver, and where the time goes."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quantstudy.config.workloads import Workload
from quantstudy.runs.records import Operator, Profile, VariantKey
from quantstudy.serving.endpoint import Endpoint
from quantstudy.speed.client import time_requests
from quantstudy.speed.traffic import WARM_UP, Traffic

_PROBE_BYTES_PER_THREAD = 2**26
_LEAST_PROBE_BYTES = 2**29  # well beyond the processor's caches
_PROFILED_TOKENS = 32  # a trace grows by megabytes with each
_OPERATORS = 12


def main_memory_bandwidth(threads: int) -> float:
    """Measures the bytes that this many threads read in a second, at best."""
    bytes_per_thread = max(_PROBE_BYTES_PER_THREAD, _LEAST_PROBE_BYTES // threads)
    with ThreadPoolExecutor(threads) as pool:
        arrays = list(pool.map(lambda _: np.ones(bytes_per_thread // 4, np.int32), range(threads)))
        times = []
        for _ in range(8):
            began = time.perf_counter()
            list(pool.map(np.max, arrays))
            times.append(time.perf_counter() - began)
    return sum(array.nbytes for array in arrays) / min(times)


def profile_operators(key: VariantKey, endpoint: Endpoint, workload: Workload, traffic: Traffic) -> Profile:
    """Runs one wave of requests under vLLM's profiler, and returns the first worker's slowest operators."""
    prompts = traffic.requests(workload, WARM_UP).prompts
    wave = prompts[: workload.concurrency]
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
