"""Runs inside each vLLM worker, and measures what only it can: compiling, its device's memory, its operators."""

import contextlib
import os
import resource
import time
from collections.abc import Iterator
from typing import Any

import torch

_PROBE_BYTES = 2**29  # ten times a large GPU's cache
_PROBE_READS = 20  # in each timing
_PYTHON = "Python, between operators"

_compilations: list[float] = []
_peak_before_probe = 0


def install_compile_timer() -> None:
    """Patches vLLM to time each compilation, as its own figure stays at 0 on a CPU. Call it before the model loads."""
    from vllm.compilation import decorators

    monitor = decorators.monitor_torch_compile

    @contextlib.contextmanager
    def timed_monitor(*args: Any, **kwargs: Any) -> Iterator[None]:
        began = time.perf_counter()
        cpu_began = _cpu_seconds()
        with monitor(*args, **kwargs):
            yield
        # Servers compile side by side. Where they crowd each other, processor time is what one alone would have taken.
        _compilations.append(min(time.perf_counter() - began, _cpu_seconds() - cpu_began))

    decorators.monitor_torch_compile = timed_monitor


def _cpu_seconds() -> float:
    """The processor time of this process and of its finished children, such as the C++ compiler."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def compile_seconds() -> float:
    return sum(_compilations)


def peak_bytes(device: torch.device) -> int:
    """The most memory that this worker has held on its device, apart from the bandwidth probe's."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(_peak_before_probe, torch.cuda.max_memory_allocated(device))


def gpu_bandwidth(device: torch.device) -> float | None:
    """Measures the bytes that the GPU reads in a second, at best. None if there is no room to try."""
    global _peak_before_probe
    _peak_before_probe = peak_bytes(device)
    try:
        values = torch.ones(_PROBE_BYTES // 4, device=device)
    except torch.OutOfMemoryError:
        return None
    times = []
    for _ in range(5):
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        for _ in range(_PROBE_READS):
            values.sum()
        torch.cuda.synchronize(device)
        times.append((time.perf_counter() - began) / _PROBE_READS)
    del values
    torch.cuda.reset_peak_memory_stats(device)
    return _PROBE_BYTES / min(times)


def operators(profiler: Any, device: torch.device) -> dict[str, tuple[float, int]]:
    """Each operator's own seconds and calls in the last profile. On a GPU, each kernel's."""
    totals: dict[str, tuple[float, int]] = {}
    for event in profiler.key_averages():
        if device.type == "cpu":
            name = _PYTHON if event.is_user_annotation else event.key
            micros = event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            name = event.key
            micros = event.self_device_time_total
        else:
            continue
        seconds, calls = totals.get(name, (0.0, 0))
        totals[name] = (seconds + micros / 1e6, calls + event.count)
    return totals
