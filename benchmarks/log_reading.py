"""The processor time and memory of planning a study on a large log, here and in a checkout of another release."""

import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

from common import MODEL, options
from helpers import logs

chosen = options(__doc__, other="", requests=200_000, rounds=3)
if not (Path(chosen.other) / "lib/quantstudy").is_dir() or not chosen.other:
    sys.exit("Give --other, the folder of another checkout, such as one that `git worktree add` has made.")


def gateway_rows(count):
    """A gateway's log at 20 requests a second, in which one request in three continues the one before it."""
    generator = random.Random(0)
    system = {"role": "system", "content": "You answer the customers of a small shop, briefly and kindly. " * 6}
    answer = {"role": "assistant", "content": "That is a good question, and here is a short answer to it. " * 3}
    response = {"choices": [{"message": answer}], "usage": {"completion_tokens": 42}}
    seconds = 1_800_000_000.0
    turns = []
    for number, request in enumerate(logs.requests(count, russian=0.1, long=0.02, tools=0.1)):
        turns = [*turns, answer, *request["messages"]] if number % 3 == 2 else [system, *request["messages"]]
        seconds += generator.expovariate(20)
        yield {"timestamp": seconds, "request": request | {"messages": turns}, "response": response}


def write_log(count):
    """Writes it in another process, since a plan's peak memory would begin at that of this one."""
    writer = multiprocessing.get_context("fork").Process(target=logs.write, args=(log, gateway_rows(count)))
    writer.start()
    writer.join()


def plan(checkout, name):
    """The seconds of processor time and the peak megabytes of one `plan`, which finds no earlier reading."""
    study = chosen.folder / f"{name}.yaml"
    settings = {"model": MODEL, "log": str(log), "name": name, "output_dir": str(chosen.folder)}
    study.write_text(json.dumps(settings | {"schemes": ["gptq"], "modes": "eager", "tasks": ["log"]}))
    command = [sys.executable, "-m", "quantstudy", "plan", study]
    with (chosen.folder / f"{name}.log").open("w") as output:
        environment = os.environ | {"PYTHONPATH": str(checkout / "lib")}
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The plan failed; see {output.name}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


checkouts = {"this": Path(__file__).resolve().parents[1], "other": Path(chosen.other).resolve()}
log = chosen.folder / "requests.jsonl"
write_log(100)
for name, checkout in checkouts.items():
    plan(checkout, f"{name}-warm-up")  # so that what the plan asks of vLLM is in the cache
write_log(chosen.requests)
print(f"{chosen.requests:,} requests in {log.stat().st_size / 1e6:.0f} MB")
ratios = []
for number in range(chosen.rounds):
    costs = {name: plan(checkout, f"{name}-{number}") for name, checkout in checkouts.items()}
    print("; ".join(f"{name}: {seconds:.1f} s, {peak:.0f} MB" for name, (seconds, peak) in costs.items()), flush=True)
    ratios.append(costs["this"][0] / costs["other"][0])
print(f"Processor time against the other: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
