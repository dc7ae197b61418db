"""Is a server as fast beside eight that wait for their turn as it is alone? And if those are left running?"""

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
from quantstudy.serving.launcher import ADDRESS_VARIABLE, Launcher
from quantstudy.serving.pausing import paused
from quantstudy.speed.client import time_requests
from quantstudy.stages.measure import Measurement
from quantstudy.stages.start import start_run

WAITING = 8


def start(variants: list[VariantKey]) -> list:
    group = plan.groups[0].model_copy(update={"variants": variants})
    measurement = Measurement(run, plan.model_copy(update={"groups": [group]}), group.number)
    measurement.start_servers()
    return list(measurement.servers.values())


def request_seconds() -> float:
    return time_requests(timed.endpoint, [list(range(1000, 1016))], 8, 1).seconds


def beside_stopped() -> float:
    with paused(server.pid for server in others):
        return request_seconds()


def processor_seconds_of_others() -> float:
    roots = [psutil.Process(server.pid) for server in others]
    return sum(sum(process.cpu_times()[:2]) for root in roots for process in [root, *root.children(recursive=True)])


def share_of_a_core(seconds: float = 3) -> float:
    before = processor_seconds_of_others()
    time.sleep(seconds)
    return (processor_seconds_of_others() - before) / seconds


def log_seconds(count: int) -> list[float]:
    return [np.log(request_seconds()) for _ in range(count)]


def ratio(estimate: Estimate) -> str:
    return with_interval(estimate.interval().map(np.exp), "x")


chosen = options(__doc__, model=MODEL, requests=60)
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
with Launcher(plan.machine, run.log("launcher")) as launcher:
    os.environ[ADDRESS_VARIABLE] = launcher.address
    (timed,) = start(plan.ready_variants[:1])
    log_seconds(10)
    before = log_seconds(chosen.requests // 2)

    others = start(plan.ready_variants[1:])
    assert len(others) == WAITING
    running_share = share_of_a_core()
    with paused(server.pid for server in others):
        stopped_share = share_of_a_core()
    turns = np.log([(beside_stopped(), request_seconds()) for _ in range(chosen.requests)])

    launcher.stop([str(key) for key in plan.ready_variants[1:]])
    time.sleep(3)
    after = log_seconds(chosen.requests // 2)

alone = Estimate.of_middle(before + after)
print(f"Eight waiting servers take {stopped_share:.1%} of a core when stopped, and {running_share:.1%} when running")
print(f"A request beside stopped servers, over alone (unpaired): {ratio(Estimate.of_middle(turns[:, 0]) + -alone)}")
print(f"Beside running ones, over stopped ones (paired): {ratio(Estimate.of_middle(turns[:, 1] - turns[:, 0]))}")
drift = Estimate.of_middle(after) + -Estimate.of_middle(before)
print(f"Alone afterwards, over alone before: {ratio(drift)}")
