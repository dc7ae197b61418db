"""The variables that all of a study's servers and quantizers have."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from quantstudy.cache import work_folder
from quantstudy.hardware import Machine
from quantstudy.processes.child import child_environment
from quantstudy.schemes.server_spec import WORKERS_ON_LOOPBACK, on_gpus

API_KEY = "VLLM_API_KEY"
INT8_ACTIVATIONS = "VLLM_CPU_INT4_W4A8"
_TCMALLOC = "libtcmalloc_minimal.so.4"
_SERVER_PRELOADS = (_TCMALLOC, "libomp.so")
# Each would change, without a word, what is measured or who may reach it.
_NOT_INHERITED = ("VLLM_CPU_CI_ENV", "VLLM_CPU_KVCACHE_SPACE", API_KEY, "VLLM_SERVER_DEV_MODE", "VLLM_PLUGINS")


def server_environment(machine: Machine) -> dict[str, str]:
    """A server's variables: defaults, then the user's own, then those that the study fixes."""
    inherited = {name: value for name, value in child_environment().items() if name not in _NOT_INHERITED}
    fixed = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"} | WORKERS_ON_LOOPBACK
    defaults = {"VLLM_CACHE_ROOT": str(work_folder("vllm"))}
    if not machine.gpus:
        defaults |= _cpu_defaults(machine)
        fixed["LD_PRELOAD"] = _preloads(_SERVER_PRELOADS)
    return defaults | inherited | fixed


def cpu_threads(machine: Machine) -> int:
    """How many threads a CPU server computes on. A large machine keeps a core for the HTTP server and the client."""
    return machine.cores - 1 if machine.cores > 4 else machine.cores


def thread_settings(machine: Machine) -> dict[str, str]:
    """How a CPU server uses its cores: as this shell says, or else as suits the machine."""
    defaults = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(cpu_threads(machine)),
        "KMP_BLOCKTIME": "10",  # milliseconds that idle threads spin; the default 200 would run into the next turn
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker lives in the engine's process
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def int4_settings(machine: Machine) -> dict[str, str]:
    """Keeps W4A16 what its name says, unless this shell says otherwise. With AMX, vLLM would run it as W4A8."""
    return {INT8_ACTIVATIONS: os.environ.get(INT8_ACTIVATIONS, "0")} if machine.has_amx else {}


def _cpu_defaults(machine: Machine) -> dict[str, str]:
    defaults = thread_settings(machine) | int4_settings(machine)
    defaults |= {
        # vLLM sets these two for the engine, but a forked engine has read them already.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CPP_DYNAMIC_THREADS": "1",
    }
    has_pinned_compiler = (Path(sys.prefix) / "bin" / "g++").exists()
    if has_pinned_compiler:
        # Spares each variant from test-compiling for instruction sets that the pinned compiler is known to have.
        defaults["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    return defaults


def quantizer_environment(gpus: tuple[int, ...]) -> dict[str, str]:
    # Servers may be compiling beside it, and threads that spin while they wait would starve them.
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} | child_environment() | on_gpus(gpus)
    # The C library's allocator has every large tensor's pages faulted in anew.
    return environment if gpus else environment | {"LD_PRELOAD": _preloads([_TCMALLOC])}


def preloaded_libraries(names: Sequence[str] = _SERVER_PRELOADS) -> list[Path]:
    """tcmalloc and OpenMP, where the environment has them."""
    libraries = [Path(sys.prefix) / "lib" / name for name in names]
    return [path for path in libraries if path.exists()]


def _preloads(names: Sequence[str]) -> str:
    """LD_PRELOAD, with the user's own first."""
    preloads = list(map(str, preloaded_libraries(names)))
    if inherited := os.environ.get("LD_PRELOAD"):
        preloads.insert(0, inherited)
    return ":".join(preloads)
