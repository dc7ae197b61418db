"""How far from 1 is the speedup of a second, identical server? Every other pair of starts has a bursty neighbour."""

import contextlib
import os
import subprocess
import sys

import numpy as np
from common import MODEL, options
from quantstudy.analysis.ratios import Comparison
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.records import VariantKey
from quantstudy.serving.launcher import Launcher
from quantstudy.speed.turns import order_of_turns
from quantstudy.stages.measure import Measurement
from quantstudy.stages.start import start_run
from quantstudy.stages.timing import Timing

# One core, busy for 1 s and then idle for 3 s, both on average and at random.
BURSTS = """
import random, time
while True:
    time.sleep(random.expovariate(1 / 3))
    end = time.monotonic() + random.expovariate(1)
    while time.monotonic() < end: pass
"""
PAIR = VariantKey("control", "eager"), VariantKey("baseline", "eager")

chosen = options(__doc__, model=MODEL, starts=10, seconds=60)
settings = {
    "name": "noise-floor",
    "output_dir": str(chosen.folder),
    "model": chosen.model,
    "schemes": [],
    "control": True,
    "fair_baseline": False,
    "modes": "eager",
    "workloads": [{"name": "latency", "input_tokens": 64, "output_tokens": 16, "requests": 1}],
    "tasks": [],
    "restarts": chosen.starts - 1,
    "timing_seconds": chosen.seconds,
    "precision": 1e-6,  # so that the time is always used up
}
run, plan = start_run(make_plan(check_study(settings)))
with Launcher(run, plan) as launcher:
    os.environ |= launcher.invitation
    for group in plan.groups:
        measurement = Measurement(run, plan, group.number)
        measurement.start_servers()
        measurement.prove()
        with contextlib.ExitStack() as stack:
            if group.repeat % 2:
                stack.callback(subprocess.Popen([sys.executable, "-c", BURSTS]).kill)
            timing = Timing(measurement)
            timing.warm_up()
            rounds = timing.rounds(*timing.workloads)
            while not rounds.are_enough():
                for variant in order_of_turns(rounds.variants, rounds.number):
                    rounds.time_block(variant)
                rounds.advance()
            rounds.store()
        measurement.finish()

intervals = []
for timed in Evidence(run).timings:
    intervals.append(Comparison(timed.blocks).speedup(*PAIR).interval)
    load = "bursty" if timed.repeat % 2 else "quiet"
    print("{}: {:.3f} ({:.3f} to {:.3f}) in {} rounds".format(load, *intervals[-1], len(timed.blocks) // 2))
error, held = (
    np.sqrt(np.mean([(it.value - 1) ** 2 for it in intervals])),
    sum(it.low <= 1 <= it.high for it in intervals),
)
print(f"Root mean square error {error:.1%}; the interval holds 1 in {held} of {len(intervals)}")
