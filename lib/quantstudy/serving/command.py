"""The command line and the environment of a server."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantstudy.cache import work_folder
from quantstudy.hardware import Machine
from quantstudy.processes.child import child_environment
from quantstudy.vllm_plugin.routes import HOST

API_KEY = "VLLM_API_KEY"
INT8_ACTIVATIONS = "VLLM_CPU_INT4_W4A8"
# Gloo and NCCL open ports of their own, whatever --host says.
WORKERS_ON_LOOPBACK = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_TCMALLOC = "libtcmalloc_minimal.so.4"
_SERVER_PRELOADS = (_TCMALLOC, "libomp.so")
# Each would change, without a word, what is measured or who may reach it.
_NOT_INHERITED = ("VLLM_CPU_CI_ENV", "VLLM_CPU_KVCACHE_SPACE", API_KEY, "VLLM_SERVER_DEV_MODE", "VLLM_PLUGINS")


def mode_args(mode: str, on_gpu: bool) -> dict[str, Any]:
    """The engine arguments of a mode. `compiled` is vLLM's default, so it has none."""
    if mode != "eager":
        return {}
    # On a GPU, --enforce-eager would also turn off the warm-up of kernels.
    return {"compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}} if on_gpu else {"enforce_eager": True}


def mode_environment(mode: str) -> dict[str, str]:
    """The variables of a mode. With this one, vLLM captures its default CUDA graphs and compiles nothing."""
    return {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"} if mode == "graphs" else {}


def serve_command(folder: Path, args: Mapping[str, Any]) -> list[str]:
    """The `vllm serve` command line for a checkpoint and its engine arguments."""
    command = ["vllm", "serve", str(folder)]
    for name, value in args.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            command += [f"--{flag}", *map(str, value)]
        elif value is not None:
            command += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return command


def device_environment(machine: Machine, devices: int) -> dict[str, str]:
    """Shows a process the study's first few GPUs, numbered as nvidia-smi numbers them."""
    visible = ",".join(str(gpu.index) for gpu in machine.gpus[:devices])
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}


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


def allocator_environment(machine: Machine) -> dict[str, str]:
    """tcmalloc for calibrating on a CPU. The C library's allocator has every large tensor's pages faulted in anew."""
    return {} if machine.gpus else {"LD_PRELOAD": _preloads([_TCMALLOC])}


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
