import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from quantstudy.speed import meters


def test_rapl_packages_are_summed_across_a_wrap(tmp_path, monkeypatch):
    def write(zone, name, microjoules):
        (tmp_path / zone).mkdir(exist_ok=True)
        for file, text in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 10_000_000}.items():
            (tmp_path / zone / file).write_text(f"{text}\n")

    monkeypatch.setattr(meters, "_POWERCAP", tmp_path)
    with meters.metering(os.getpid(), []) as reading:
        pass
    assert reading.joules is None
    write("intel-rapl:0", "package-0", 9_000_000)
    write("intel-rapl:0:0", "core", 0)
    with meters.metering(os.getpid(), []) as reading:
        write("intel-rapl:0", "package-0", 2_000_000)
        write("intel-rapl:0:0", "core", 1_000_000)
    assert reading.joules == pytest.approx(3)


@pytest.mark.parametrize(("pids", "foreign"), [([os.getpid()], 0), ([os.getpid(), -1], 1), ([-1], 0), ([-1, -2], 1)])
def test_nvml_gives_energy_and_foreign_processes(monkeypatch, pids, foreign):
    millijoules = iter([1000, 2000, 1500, 4000])
    fake = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetTotalEnergyConsumption": lambda handle: next(millijoules),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [SimpleNamespace(pid=pid) for pid in pids],
    }
    for name, function in fake.items():
        monkeypatch.setattr(meters.pynvml, name, function)
    with meters.metering(os.getpid(), [0, 1]) as reading:
        pass
    assert (reading.joules, reading.foreign_gpu_processes) == (2.5, foreign)


def test_another_programs_load_is_seen():
    with meters.metering(os.getpid(), []) as reading:
        subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert reading.other_cpu_seconds > 0.3
