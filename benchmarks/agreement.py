"""Do a study's figures agree with `vllm bench serve`, and does it serve as fast as vLLM's stock launch?"""

import contextlib
import io
import os
import signal
import subprocess
import time
from unittest import mock

import numpy as np
from common import MODEL, options, stock_environment
from helpers.studies import free_port
from quantstudy.analysis.intervals import Estimate
from quantstudy.api import serve
from quantstudy.processes import HOST
from quantstudy.report.wording import with_interval
from quantstudy.serving.server import Endpoint
from quantstudy.speed.client import time_requests
from vllm.benchmarks import serve as bench
from vllm.utils.argparse_utils import FlexibleArgumentParser

LENGTHS = (128, 16)


def our_turn(endpoint: Endpoint, concurrency: int, round: int) -> list[float]:
    prompts = np.random.default_rng(round).integers(1000, 9000, (concurrency, LENGTHS[0])).tolist()
    timings = time_requests(endpoint, prompts, LENGTHS[1], concurrency)
    tpot_ms = np.subtract(timings.e2el_ms, timings.ttft_ms) / (LENGTHS[1] - 1)
    return [np.median(timings.ttft_ms), np.median(tpot_ms), concurrency * LENGTHS[1] / timings.seconds]


def their_turn(endpoint: Endpoint, concurrency: int, round: int) -> list[float]:
    """Calls `vllm bench serve` in this process, so that a turn does not cost an import."""
    parser = FlexibleArgumentParser()
    bench.add_cli_args(parser)
    arguments = parser.parse_args(
        f"--base-url {endpoint.url} --model {chosen.model} --served-model-name {endpoint.name} --dataset-name random "
        f"--random-input-len {LENGTHS[0]} --random-output-len {LENGTHS[1]} --num-prompts {concurrency} --seed {round} "
        f"--max-concurrency {concurrency} --ignore-eos --temperature 0 --disable-tqdm --save-detailed "
        "--ready-check-timeout-sec 0".split()
    )
    with mock.patch.dict(os.environ, OPENAI_API_KEY=endpoint.key), contextlib.redirect_stdout(io.StringIO()):
        result = bench.main(arguments)
    if result["total_output_tokens"] != concurrency * LENGTHS[1]:
        raise RuntimeError(f"vllm bench serve lost requests: {set(result['errors'])}")
    return [result[name] for name in ("median_ttft_ms", "median_tpot_ms", "output_throughput")]


def compare(title: str, players: list, rounds: int, pause: float) -> None:
    for concurrency in (1, 4) if rounds else ():
        ratios = []
        for round in range(rounds + 1):
            step, figures = -1 if round % 2 else 1, []
            for turn, endpoint in players[::step]:
                time.sleep(pause)
                figures.append(turn(endpoint, concurrency, round))
            ratios.append(np.log(np.divide(*figures[::step])))
        estimates = [Estimate.of_middle(each).interval().map(np.exp) for each in np.transpose(ratios[1:])]
        parts = zip(["median TTFT", "median TPOT", "throughput"], estimates, strict=True)
        print(f"{title}, {concurrency} at a time:", "; ".join(f"{name} {with_interval(it, 'x')}" for name, it in parts))


chosen = options(__doc__, model=MODEL, rounds=48, launch_rounds=16)
stock = Endpoint(free_port(), chosen.model, "unused")
command = f"vllm serve {chosen.model} --host {HOST} --port {stock.port} --enforce-eager --no-enable-prefix-caching"
environment, log = stock_environment() | {"VLLM_CPU_KVCACHE_SPACE": "1"}, (chosen.folder / "stock.log").open("w")
process = subprocess.Popen(command.split(), env=environment, stdout=log, stderr=log, start_new_session=True)
try:
    with serve(chosen.model) as server:
        while process.poll() is None and not stock.is_ready():
            time.sleep(1)
        ours = Endpoint(server.port, server.name, server.key)
        compare("Our client over vllm bench serve", [(our_turn, ours), (their_turn, ours)], chosen.rounds, 0.1)
        # The stock launch's worker spins for a second after its turn.
        compare("Our launch over the stock one", [(our_turn, ours), (our_turn, stock)], chosen.launch_rounds, 1.2)
finally:
    os.killpg(process.pid, signal.SIGKILL)
