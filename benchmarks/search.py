"""What did a finished run's search for the budget find, and does its export score the same under plain `vllm serve`?

Give it a run that has `auto` and `awq`, such as that of params/search-cpu.yaml.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import psutil
from common import options, study
from helpers.studies import free_port
from quantstudy.analysis.accuracy import leading_metric, on_common_items
from quantstudy.analysis.verdict import decide
from quantstudy.api import open_run
from quantstudy.publishing.export import export_scheme
from quantstudy.report.evidence import describe_accuracy
from quantstudy.report.tables import overview_table
from quantstudy.serving.server import Endpoint

chosen = options(__doc__, run="runs/search-135m", data_dir=None, task="wikitext")
results = open_run(chosen.run)
verdict = decide(results, results.study.accuracy_budget)
search = results.plan.scheme("auto").weights.search
print(overview_table(results).map(str).to_string(index=False))
print(search.describe(), describe_accuracy("auto", results, verdict), search.slowness, *search.trials, sep="\n")
print(f"The search took {search.seconds:.0f} s, serving aside, and AWQ {results.quantized['awq'].seconds:.0f} s")

export = chosen.folder / "export"
export_scheme(results, "auto", export)
endpoint = Endpoint(free_port(), f"{Path(results.study.model).name}-auto", "unused")
plugins = "quantstudy" if results.machine.has_only_avx2 else ""
environment = os.environ | {"VLLM_PLUGINS": plugins, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
command = [export / "serve.sh", "--host", "127.0.0.1", "--port", str(endpoint.port)]
with (
    (chosen.folder / "serve.log").open("w") as log,
    subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
):
    try:
        while server.poll() is None and not endpoint.is_ready():
            time.sleep(0.5)
        print(json.dumps(endpoint.complete(prompt="The capital of France is", max_tokens=12)["choices"][0]["text"]))
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            process.kill()

settings = results.study.model_dump(mode="json", include={"model", "accuracy_budget", "context_length", "seed"})
again, _ = study(
    chosen.folder,
    "export-scores",
    **settings,
    schemes=[{"name": "export", "checkpoint": export}],
    tasks=[chosen.task],
    accuracy_seconds=results.study.accuracy_seconds,
    data_dir=chosen.data_dir,
    workloads=[],
    modes="eager",
)
pair = on_common_items(again.scores["export"].task(chosen.task), results.scores["auto"].task(chosen.task))
ours, theirs = (leading_metric(task) for task in pair)
print(f"On {len(pair.ours.items)} items, {ours.name} is {ours.value:.4f} exported, and {theirs.value:.4f} in the study")
