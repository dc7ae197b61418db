"""What the machine says about a block while it runs: the energy drawn, and who else was busy."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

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
    ours = _our_processes(server_pid)
    energy_before = _energy_counters(gpus)
    others_before = _cpu_seconds_of_others(ours)
    yield reading
    reading.other_cpu_seconds = max(0.0, _cpu_seconds_of_others(ours) - others_before)
    energy_after = _energy_counters(gpus)
    if energy_before and len(energy_after) == len(energy_before):
        pairs = zip(energy_before, energy_after, strict=True)
        reading.joules = sum((after - before) % wrap for (before, wrap), (after, _) in pairs)
    reading.foreign_gpu_processes = _foreign_gpu_processes(gpus, {process.pid for process in ours})


def _our_processes(server_pid: int) -> list[psutil.Process]:
    """This process, the server, and the server's children."""
    with contextlib.suppress(psutil.Error):  # if it has died, its requests will say so
        server = psutil.Process(server_pid)
        return list({psutil.Process(), server, *server.children(recursive=True)})
    return []


def _cpu_seconds_of_others(ours: list[psutil.Process]) -> float:
    """The processor time of other programs on this study's cores, counting time that a hypervisor took away."""
    allowed = os.sched_getaffinity(0)
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    busy = sum(times.user + times.nice + times.system + times.steal for times in cores)
    for process in ours:
        with contextlib.suppress(psutil.Error):
            own = process.cpu_times()
            busy -= own.user + own.system
    return busy


def _energy_counters(gpus: list[int]) -> list[tuple[float, float]]:
    """Each counter's joules, and the value at which it wraps around."""
    with contextlib.suppress(pynvml.NVMLError, OSError, ValueError):
        if gpus:
            with _gpu_handles(gpus) as handles:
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
    with contextlib.suppress(pynvml.NVMLError), _gpu_handles(gpus) as handles:
        counts = []
        for handle in handles:
            pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            if pids & ours:
                counts.append(len(pids - ours))
            else:  # in a container NVML gives the host's process ids, so none is known as ours, though one must be
                counts.append(max(0, len(pids) - 1))
        return max(counts)
    return 0


@contextlib.contextmanager
def _gpu_handles(gpus: list[int]) -> Iterator[list[object]]:
    pynvml.nvmlInit()
    try:
        yield [pynvml.nvmlDeviceGetHandleByIndex(index) for index in gpus]
    finally:
        pynvml.nvmlShutdown()
