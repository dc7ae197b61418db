"""How long does a study take with empty caches, against the stock commands for the same work?"""

import json
import re
from pathlib import Path

from common import MODEL, items_of, options, stock_environment, study, timed, use_cold_caches
from quantstudy.models.checkpoint import download, find_files
from quantstudy.runs.records import VariantKey

ROUNDS, BATCH, TOKENS_IN, TOKENS_OUT, CONTEXT = 4, 4, 64, 16, 512


def stock(key: VariantKey, folder: Path) -> list[tuple[float, float]]:
    """For each command: all its seconds, and those in which it served the requests that count."""
    engine = {"dtype": "bfloat16", "max_model_len": CONTEXT + 1, "max_num_seqs": 8, "max_num_batched_tokens": 1024}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in engine.items()]
    flags += [f"--model={folder}", "--no-enable-prefix-caching", *["--enforce-eager"] * (key.mode == "eager")]
    flags += [f"--input-len={TOKENS_IN}", f"--output-len={TOKENS_OUT}", f"--output-json={chosen.folder / 'out.json'}"]
    threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(results.machine.cores)}
    settings = {"env": stock_environment() | threads | {"VLLM_CPU_KVCACHE_SPACE": "1"}, "cwd": chosen.data_dir}

    def run(name: str, *command: str) -> tuple[float, Path]:
        log = chosen.folder / f"{key.scheme}-{key.mode}-{name}.log"
        return timed(list(command), log, **settings), log

    def answer() -> dict:
        return json.loads((chosen.folder / "out.json").read_text())

    sizes = ["--batch-size=1", f"--num-iters={ROUNDS}", "--num-iters-warmup=1"]
    latency = run("latency", "vllm", "bench", "latency", *flags, *sizes)[0], sum(answer()["latencies"])
    sizes = ["--dataset-name=random", f"--random-input-len={TOKENS_IN}", f"--random-output-len={TOKENS_OUT}"]
    sizes += [f"--num-prompts={ROUNDS * BATCH}", f"--max-num-seqs={BATCH}"]
    throughput = run("throughput", "vllm", "bench", "throughput", *flags, *sizes)[0], answer()["elapsed_time"]
    if key.mode != "eager":  # a study scores each scheme once
        return [latency, throughput]
    model = engine | {"pretrained": str(folder), "enforce_eager": True, "enable_prefix_caching": False}
    task = [f"--tasks={chosen.task}", f"--samples={items_of(results)}", "--batch_size=auto"]
    seconds, log = run("lm-eval", "lm_eval", "--model=vllm", f"--model_args={json.dumps(model)}", *task)
    minutes, rest = re.findall(r"Running loglikelihood requests: 100%.*?\[(\d+):(\d+)<", log.read_text())[-1]
    return [latency, throughput, (seconds, 60 * int(minutes) + int(rest))]


chosen = options(__doc__, model=MODEL, task="arc_easy", items=50, data_dir=None)
download(find_files(chosen.model))
use_cold_caches(chosen.folder / "ours")
lengths = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
parameters = {
    "model": chosen.model,
    "schemes": ["w8a8"],
    "workloads": [lengths | {"name": f"c{each}", "concurrency": each, "requests": each} for each in (1, BATCH)],
    "rounds": ROUNDS,
    "precision": None,
    "fair_baseline": False,
    "tasks": [chosen.task],
    "limit": chosen.items,
    "context_length": CONTEXT,
    "data_dir": chosen.data_dir,
    "engine_args": {"max_num_batched_tokens": 1024},
}
results, whole = study(chosen.folder, "study", **parameters)
folders = {key: results.plan.scheme(key.scheme).folder for key in results.keys}  # while this cache is the one in use
quantizing = results.quantized["w8a8"].seconds
scoring = sum(task.seconds for scores in results.scores.values() for task in scores.tasks)
serving = sum(block.seconds for block in results.blocks) + scoring
print(f"Study: {whole:.0f} s, of which {quantizing:.0f} quantizing and {serving:.0f} serving. Its steps:")
print(*re.findall(r"(?m)^\[.*", (chosen.folder / "study.log").read_text()), sep="\n")

use_cold_caches(chosen.folder / "stock")
commands = [each for key in results.keys for each in stock(key, folders[key])]
seconds, busy = map(sum, zip(*commands, strict=True))
print(f"Stock: {seconds + quantizing:.0f} s with quantizing, of which {busy:.0f} serving.")
print(f"The study is {(seconds + quantizing) / whole:.1f}× shorter.")
