"""What the benchmarks share. Run each with `./run exec python benchmarks/NAME.py`, on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.hardware import detect_machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the scripted servers and tiny models


def options(about: str | None, **defaults: Any) -> Any:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--folder", type=Path, help="for runs and logs; by default a new temporary one")
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, type=type(default or ""))
    chosen = parser.parse_args()
    chosen.folder = (chosen.folder or Path(tempfile.mkdtemp(prefix="benchmark-"))).resolve()
    chosen.folder.mkdir(parents=True, exist_ok=True)
    print(f"{detect_machine().describe()}; logs in {chosen.folder}", flush=True)
    return chosen


def timed(command: list[Any], log: Path, **settings: Any) -> float:
    began = time.monotonic()
    with log.open("w") as output:
        if subprocess.run(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **settings).returncode:
            sys.exit(f"{command[0]} failed; see {log}")
    return time.monotonic() - began


def study(folder: Path, name: str, **parameters: Any) -> tuple[Results, float]:
    """Through the command, as a user would. Also gives its seconds."""
    file = folder / f"{name}.yaml"
    file.write_text(json.dumps({"name": name, "output_dir": folder} | parameters, default=str))
    seconds = timed([sys.executable, "-m", "quantstudy", "study", file], folder / f"{name}.log")
    return Results(folder / name), seconds


def use_cold_caches(folder: Path) -> None:
    for variable in ("QUANTSTUDY_CACHE", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = str(folder / variable.lower())


def figure(results: Results, scheme: str, workload: str, metric: str) -> Any:
    return next(row for row in results.pick(workload, metric).itertuples() if row.scheme == scheme)


def items_of(results: Results) -> str:
    """For lm-eval's --samples."""
    return json.dumps({task.task: list(map(int, task.items)) for task in results.scores["baseline"].tasks})


def stock_environment() -> dict[str, str]:
    """vLLM as its manual launches it on a CPU, with tcmalloc and OpenMP preloaded, and no plugin."""
    preloads = [Path(sys.prefix, "lib", name) for name in ("libtcmalloc_minimal.so.4", "libomp.so")]
    private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | private | {"LD_PRELOAD": ":".join(map(str, preloads)), "VLLM_PLUGINS": ""}
