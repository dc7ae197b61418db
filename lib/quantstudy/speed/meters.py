"""Measuring the machine: the energy that a block draws, who else was busy meanwhile, and the memory's bandwidth."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pynvml

from quantstudy.hardware import gpu_handles
from quantstudy.serving.server import processes_of

_PROBE_BYTES_PER_THREAD = 2**26
_LEAST_PROBE_BYTES = 2**29  # well beyond the processor's caches
_POWERCAP = Path("/sys/class/powercap")


@dataclass
class Reading:
    """What `metering` measured. It is filled in when the block ends."""

    joules: float | None = None  # None where no counter can be read
    other_cpu_seconds: float = 0
    foreign_gpu_processes: int = 0


@contextlib.contextmanager
def metering(server_pid: int, gpus: list[int]) -> Iterator[Reading]:
    """Measures the energy drawn, and the load of other programs, while it is open.

    Energy is that of the server's GPUs or, with none, of all the machine's processor packages.
    """
    reading = Reading()
    ours = list({psutil.Process(), *processes_of(server_pid)})
    energy_before = _energy_counters(gpus)
    others_before = _cpu_seconds_of_others(ours)
    yield reading
    reading.other_cpu_seconds = max(0.0, _cpu_seconds_of_others(ours) - others_before)
    energy_after = _energy_counters(gpus)
    if energy_before and len(energy_after) == len(energy_before):
        pairs = zip(energy_before, energy_after, strict=True)
        reading.joules = sum((after - before) % wrap for (before, wrap), (after, _) in pairs)
    reading.foreign_gpu_processes = _foreign_gpu_processes(gpus, {process.pid for process in ours})


def _cpu_seconds_of_others(ours: list[psutil.Process]) -> float:
    """The processor time of other programs on this study's cores, counting time that a hypervisor took away."""
    allowed = os.sched_getaffinity(0)
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    busy = sum(times.user + times.nice + times.system + times.steal for times in cores)
    for process in ours:
        with contextlib.suppress(psutil.Error):
            used = process.cpu_times()
            busy -= used.user + used.system
    return busy


def _energy_counters(gpus: list[int]) -> list[tuple[float, float]]:
    """Each counter's joules, and the value at which it wraps around."""
    with contextlib.suppress(pynvml.NVMLError, OSError, ValueError):
        if gpus:
            with gpu_handles(gpus) as handles:
                return [(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3, 2**64 / 1e3) for handle in handles]
        zones = sorted(_POWERCAP.glob("intel-rapl:*"))
        return [
            (int((zone / "energy_uj").read_text()) / 1e6, int((zone / "max_energy_range_uj").read_text()) / 1e6)
            for zone in zones
            if (zone / "name").read_text().startswith("package")
        ]
    return []


def _foreign_gpu_processes(gpus: list[int], ours: set[int]) -> int:
    """The most processes of other programs on any one of these GPUs."""
    if not gpus:
        return 0
    with contextlib.suppress(pynvml.NVMLError), gpu_handles(gpus) as handles:
        counts = []
        for handle in handles:
            pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            if pids & ours:
                counts.append(len(pids - ours))
            else:  # in a container NVML gives the host's process ids, so none is known as ours, though one must be
                counts.append(max(0, len(pids) - 1))
        return max(counts)
    return 0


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
