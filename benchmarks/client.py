"""Is the client the limit at a GPU's rates, and does it report known delays as they are?"""

import contextlib
import gc
import subprocess
import sys
import time
import tracemalloc
from importlib.util import find_spec
from unittest import mock

import numpy as np
from bench_serve import bench_serve
from common import MODEL, options
from helpers.scripted_server import Script, serve
from quantstudy.serving.server import Endpoint
from quantstudy.speed.client import time_requests

STREAMS, LENGTHS = 512, (128, 256)


def our_cpu_seconds(requests: int) -> float:
    began = time.process_time()
    time_requests(endpoint, [list(range(LENGTHS[0]))] * requests, LENGTHS[1], STREAMS)
    return time.process_time() - began


def our_peak_bytes(requests: int) -> int:
    tracemalloc.start()
    our_cpu_seconds(requests)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def collecting_seconds(requests: int) -> float:
    marks = []
    gc.callbacks.append(lambda *_: marks.append(time.process_time()))
    our_cpu_seconds(requests)
    gc.callbacks.pop()
    return sum(marks[1::2]) - sum(marks[::2])


chosen = options(__doc__, model=MODEL)
with serve(Script(first_seconds=0.2, next_seconds=0.05)) as scripted:
    timings = time_requests(scripted, [[1]] * 8, 11, 4)
tpot_ms = np.median(np.subtract(timings.e2el_ms, timings.ttft_ms)) / 10
print(f"Delays of 200 ms and 50 ms are read as {np.median(timings.ttft_ms):.1f} and {tpot_ms:.1f}")

with subprocess.Popen([sys.executable, find_spec("helpers.fast_server").origin], stdout=subprocess.PIPE) as server:
    try:
        endpoint, requests = Endpoint(int(server.stdout.readline()), "scripted", "unused"), 2 * STREAMS
        turns = [
            (our_cpu_seconds(requests), bench_serve(endpoint, chosen.model, LENGTHS, STREAMS, requests)["cpu_seconds"])
            for _ in range(3)
        ]
        ours, theirs = requests * LENGTHS[1] / np.median(turns, axis=0)
        print(f"Tokens/s per core: {ours:,.0f}, against {theirs:,.0f} of vllm bench serve: {ours / theirs:.1f}×")
        growths = [our_cpu_seconds(10 * STREAMS) / our_cpu_seconds(STREAMS) for _ in range(5)]
        print(f"At ten times the requests, processor time grows {np.median(growths):.1f}×, of", np.round(growths, 1))
        print(f"At ten times the requests, memory grows {our_peak_bytes(10 * STREAMS) / our_peak_bytes(STREAMS):.1f}×")
        due = np.random.default_rng(0).exponential(1 / 1000, 10_000).cumsum().tolist()
        late_ms = time_requests(endpoint, [list(range(LENGTHS[0]))] * len(due), 8, len(due), due).late_ms
        print(f"At 1,000 requests/s, 99% were sent within {late_ms:.1f} ms of their time")
        for is_frozen in (False, True):
            with contextlib.nullcontext() if is_frozen else mock.patch("gc.freeze"):
                shares = [collecting_seconds(count) for count in (STREAMS, 10 * STREAMS)]
            print(f"Seconds of garbage collection, {'as built' if is_frozen else 'unfrozen'}:", np.round(shares, 3))
    finally:
        server.kill()
