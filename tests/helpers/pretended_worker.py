"""A job's process on pretended GPUs, of which the second is busy. It stores made-up groups, and dies once."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from helpers.made_up_runs import ROUNDS, block, outcome, store_group
from quantstudy import hardware
from quantstudy.executors import jobs
from quantstudy.executors.local import Executor
from quantstudy.speed.turns import this_machine

BUSY = 1
NVML = {
    "nvmlDeviceGetCount": lambda: 3,
    "nvmlDeviceGetCpuAffinity": lambda handle, words: [0] * words,
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
    "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=30 * 10**9 if handle == BUSY else 3 * 10**8),
    "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=0),
}


class Pretending(Executor):
    """Each GPU has a speed of its own, and every scheme is twice as fast as the baseline."""

    def quantize(self, group):
        pass

    def measure(self, group):
        notes = Path(os.environ["QUANTSTUDY_LOCKS"])
        (key,), (gpu,) = group.variants, self.plan.machine.gpus
        if key.scheme == "int4wo" and not (notes / "died").exists():
            (notes / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        began = time.time()
        time.sleep(1)
        seconds = (1 + gpu.index) * (2 if key.scheme == "baseline" else 1)
        place = {"gpus": [gpu.index], "bundle": group.bundle, "machine": this_machine()}
        blocks = [block(*key, seconds, round, group.number, **place) for round in range(ROUNDS)]
        store_group(self.run, group, [outcome(*key)], blocks)
        with (notes / "turns").open("a") as file:
            print(json.dumps([began, time.time(), gpu.index, sorted(os.sched_getaffinity(0))]), file=file)


if __name__ == "__main__":
    with mock.patch.multiple(hardware.pynvml, **NVML), mock.patch.object(jobs, "Executor", Pretending):
        jobs.main()
