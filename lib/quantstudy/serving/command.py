"""The command line and the environment of a server."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantstudy.cache import cache_folder
from quantstudy.hardware import Machine
from quantstudy.processes.child import child_environment
from quantstudy.serving.endpoint import HOST

# Each would change, without a word, what is measured or who may reach it.
_NOT_INHERITED = ("VLLM_CPU_CI_ENV", "VLLM_CPU_KVCACHE_SPACE", "VLLM_API_KEY", "VLLM_SERVER_DEV_MODE", "VLLM_PLUGINS")


def mode_args(mode: str, on_gpu: bool) -> dict[str, Any]:
    """Sets compiling and CUDA graphs both: vLLM changes the one when it is told only the other.

    `compiled` takes the one graph setting that also works without compiling, so it differs from `graphs` in that alone.
    """
    graphs = "FULL_DECODE_ONLY" if on_gpu and mode != "eager" else "NONE"
    config = {"compilation_config": {"mode": 3 if mode == "compiled" else 0, "cudagraph_mode": graphs}}
    return config | ({"enforce_eager": True} if mode == "eager" else {})


def serve_command(folder: Path, args: Mapping[str, Any]) -> list[str]:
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
    inherited = {name: value for name, value in child_environment().items() if name not in _NOT_INHERITED}
    fixed = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # Gloo and NCCL open ports of their own, whatever --host says.
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    defaults = {"VLLM_CACHE_ROOT": str(cache_folder() / "vllm")} | ({} if machine.gpus else _cpu_defaults(machine))
    return defaults | inherited | fixed | ({} if machine.gpus else {"LD_PRELOAD": _preloads()})


def cpu_threads(machine: Machine) -> int:
    """A large machine keeps a core for the HTTP server and the client."""
    return machine.cores - 1 if machine.cores > 4 else machine.cores


def _cpu_defaults(machine: Machine) -> dict[str, str]:
    has_pinned_compiler = (Path(sys.prefix) / "bin" / "g++").exists()
    return {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(cpu_threads(machine)),
        "KMP_BLOCKTIME": "10",  # milliseconds that idle threads spin; the default 200 would run into the next turn
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker lives in the engine's process
        # vLLM sets these two for the engine, but a forked engine has read them already.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CPP_DYNAMIC_THREADS": "1",
        # Spares each variant from test-compiling for instruction sets that the pinned compiler is known to have.
    } | ({"TORCHINDUCTOR_VEC_ISA_OK": "1"} if has_pinned_compiler else {})


def _preloads() -> str:
    libraries = [Path(sys.prefix) / "lib" / name for name in ("libtcmalloc_minimal.so.4", "libomp.so")]
    return ":".join(filter(None, [os.environ.get("LD_PRELOAD"), *(str(path) for path in libraries if path.exists())]))
