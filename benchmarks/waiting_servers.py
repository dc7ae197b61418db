"""Is a server as fast beside eight that wait for their turn as it is alone? And if those are left running?

The machine drifts, so in each cycle the eight start anew, and are ended just before the server is timed alone.
"""

import os
import time

import numpy as np
import psutil
from common import MODEL, options
from quantstudy.analysis.intervals import Estimate
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.report.wording import with_interval
from quantstudy.runs.records import VariantKey
from quantstudy.serving.launcher import Launcher
from quantstudy.serving.server import paused
from quantstudy.speed.client import time_requests
from quantstudy.stages.measure import Measurement
from quantstudy.stages.start import start_run

WAITING = 8


def start(variants: list[VariantKey]) -> list:
    group = plan.groups[0].model_copy(update={"variants": variants})
    measurement = Measurement(run, plan.model_copy(update={"groups": [group]}), group.number)
    measurement.start_servers()
    return list(measurement.servers.values())


def log_seconds() -> float:
    """Of a typical request, at this moment."""
    seconds = [time_requests(timed.endpoint, [list(range(1000, 1016))], 8, 1).seconds for _ in range(chosen.requests)]
    return float(np.log(np.median(seconds)))


def processor_seconds_of_others() -> float:
    roots = [psutil.Process(server.pid) for server in others]
    return sum(sum(process.cpu_times()[:2]) for root in roots for process in [root, *root.children(recursive=True)])


def share_of_a_core(seconds: float = 1) -> float:
    before = processor_seconds_of_others()
    time.sleep(seconds)
    return (processor_seconds_of_others() - before) / seconds


def ratio(logarithms: list[float]) -> str:
    return with_interval(Estimate.of_middle(logarithms).interval().map(np.exp), "x")


chosen = options(__doc__, model=MODEL, cycles=20, requests=9)
copies = [{"name": f"copy-{n}", "scheme": "baseline", "engine_args": {"max_num_seqs": n + 2}} for n in range(WAITING)]
settings = {
    "name": "waiting",
    "output_dir": str(chosen.folder),
    "model": chosen.model,
    "schemes": copies,
    "fair_baseline": False,
    "modes": "eager",
    "workloads": [{"name": "latency", "input_tokens": 16, "output_tokens": 8}],
    "tasks": [],
}
run, plan = start_run(make_plan(check_study(settings)))
with Launcher(run, plan) as launcher:
    os.environ |= launcher.invitation
    (timed,) = start(plan.ready_variants[:1])
    log_seconds()
    cycles = []
    for _ in range(chosen.cycles):
        others = start(plan.ready_variants[1:])
        assert len(others) == WAITING
        running = log_seconds(), share_of_a_core()
        with paused(server.pid for server in others):
            share = share_of_a_core()
            stopped = log_seconds(), share
        launcher.stop(plan.ready_variants[1:])
        cycles.append((running, stopped, log_seconds()))

running, stopped, alone = map(np.array, zip(*cycles, strict=True))
for name, beside in [("stopped", stopped), ("running", running)]:
    seconds, shares = beside.T
    print(f"Eight {name} servers take {shares.mean():.1%} of a core; a request is {ratio(seconds - alone)} as long")
