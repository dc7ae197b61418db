"""What the benchmarks share. Run each with `./run exec python benchmarks/NAME.py`, on an idle machine."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from quantstudy.analysis.accuracy import mean_kl
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Estimate, ratio_of_totals
from quantstudy.hardware import detect_machine
from quantstudy.report.wording import with_interval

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


def wikitext_openings(folder: Path, data_dir: str | None, articles: int = 24) -> dict[str, Any]:
    """A study's settings for scoring on the first page of WikiText's first test articles, and timing nothing."""
    from datasets import load_dataset

    with contextlib.chdir(data_dir or "."):
        pages = load_dataset("EleutherAI/wikitext_document_level", "wikitext-2-raw-v1", split="test")["page"]
    openings = [" ".join(page.split())[:2000] for page in pages[:articles]]
    (folder / "wikitext.txt").write_text("\n\n".join(openings), encoding="utf-8")
    task = {"name": "wikitext_openings", "file": folder / "wikitext.txt"}
    budget = {"kl": 1e-6}  # a scheme that is outside it reads every item, and generates hardly any answer
    return {"tasks": [task], "limit": None, "accuracy_budget": budget, "workloads": [], "modes": "eager"}


def describe_kl(results: Results, scheme: str, against: str | None = None, task: str | None = None) -> str:
    """A scheme's mean KL on a task, by default its first, or its ratio to another's, paired by passage."""
    scored = {name: scores.task(task) if task else scores.tasks[0] for name, scores in results.scores.items()}
    if not against:
        return with_interval(mean_kl(scored[scheme].divergence))
    ratio = ratio_of_totals(scored[scheme].divergence.kl, scored[against].divergence.kl)
    return with_interval(Estimate.of_mean(ratio).interval())


def recipe_entry(folder: Path, name: str, recipe: dict[str, Any]) -> dict[str, Any]:
    (folder / f"{name}.json").write_text(json.dumps(recipe))
    return {"name": name, "recipe": folder / f"{name}.json"}
