"""From a start script and a generated log to a bill. Does the printed command hold that rate under vllm bench serve?"""

import json
import os
import signal
import subprocess
import sys

import numpy as np
from common import MODEL, options, timed
from helpers import logs
from quantstudy.analysis.frames import Results
from quantstudy.report.deploying import deployed, export_folder
from quantstudy.runs.records import VariantKey

PORT, KEY = 8123, "a-key-of-this-benchmark"
SCRIPT = """#!/bin/bash
export VLLM_CPU_KVCACHE_SPACE=1
exec vllm serve {model} \\
    --served-model-name assistant --host 127.0.0.1 --port {port} \\
    --max-model-len 1024 --max-num-seqs 32 \\
    --api-key "$API_KEY"
"""

chosen = options(__doc__, model=MODEL, ttft_ms=500, tpot_ms=80)
os.chdir(folder := chosen.folder)
generator = np.random.default_rng(0)
bodies = logs.requests(6000)
lengths = generator.integers(8, 25, len(bodies)).tolist()
times = 1.8e9 + generator.exponential(1 / 20, len(bodies)).cumsum()
rows = zip(bodies, lengths, times, strict=True)
logs.write(
    folder / "requests.jsonl",
    [{"timestamp": at, "request": body, "response": {"usage": {"completion_tokens": out}}} for body, out, at in rows],
)
prompts = [body["messages"][0]["content"] for body in bodies]
logs.write(
    folder / "prompts.jsonl",
    [{"prompt": text, "output_tokens": out} for text, out in zip(prompts, lengths, strict=True)],
)
(folder / "start.sh").write_text(SCRIPT.format(model=chosen.model, port=PORT))
(folder / "study.yaml").write_text(f"name: own\nslo: {{ttft_ms: {chosen.ttft_ms}, tpot_ms: {chosen.tpot_ms}}}\n")

quantstudy = [sys.executable, "-m", "quantstudy"]
seconds = timed([*quantstudy, "study", "study.yaml", "--serve", "start.sh", "--log", "requests.jsonl"], folder / "log")
picks = json.loads((folder / "runs/own/verdict.json").read_text())["picks"]
pick = next(pick for pick in picks if pick["goal"] == "cost")
print(f"After {seconds:.0f} s: {pick['headline']}", *pick["details"], sep="\n", flush=True)

key = VariantKey(pick["scheme"], pick["mode"])
if key.scheme != "baseline":
    timed([*quantstudy, "export", "runs/own", key.scheme, export_folder(key), "--mode", key.mode], folder / "out")
command = deployed(Results(folder / "runs/own"), key, export_folder(key)).in_shell()
print(command, flush=True)
keyed = os.environ | {"API_KEY": KEY, "OPENAI_API_KEY": KEY}
with (folder / "serve.log").open("w") as log:
    server = subprocess.Popen(command, shell=True, stdout=log, stderr=log, env=keyed, start_new_session=True)
try:
    for factor, longer in [(0.5, 0.1), (1, 3), (1.4, 1)]:  # the first warms the server up
        rate = factor * pick["confirmed"]["rate"]
        count = round(rate * longer * pick["confirmed"]["duration"])
        bench = (
            f"vllm bench serve --port {PORT} --model {chosen.model} --served-model-name assistant --seed {count} "
            "--backend openai-chat --endpoint /v1/chat/completions --dataset-name custom --dataset-path prompts.jsonl "
            "--custom-output-len -1 --skip-chat-template --ignore-eos --temperature 0.7 --disable-tqdm "
            f"--request-rate {rate} --num-prompts {count} --goodput ttft:{chosen.ttft_ms} tpot:{chosen.tpot_ms} "
            "--ready-check-timeout-sec 200 --save-result --result-filename bench.json"
        )
        timed(bench.split(), folder / f"bench-{factor}.log", env=keyed)
        result = json.loads((folder / "bench.json").read_text())
        within = result["request_goodput"] * result["duration"] / count
        print(f"At {factor} times the rate, {rate:.3g}/s: {within:.1%} of {count} requests within the SLO", flush=True)
finally:
    os.killpg(server.pid, signal.SIGTERM)
