"""Does each `lm_eval` command that the page prints give the run's figure, beside the server that the page prints?"""

import json
import subprocess
import time
from pathlib import Path

import psutil
from common import MODEL, options, study, timed
from quantstudy.analysis.accuracy import leading_metric
from quantstudy.report.deploying import deployed, served_names
from quantstudy.report.lm_eval_commands import lm_eval_commands
from quantstudy.serving.server import Endpoint


def samples_in(path: Path) -> dict[int, dict]:
    return {sample["doc_id"]: sample for sample in map(json.loads, path.read_bytes().splitlines())}


chosen = options(__doc__, data_dir=None)
tasks = ["arc_easy", "wikitext", "gsm8k"]
data_dir = chosen.data_dir and Path(chosen.data_dir).resolve()
settings = {"schemes": ["int8wo"], "modes": "eager", "workloads": [], "accuracy_seconds": 1, "data_dir": data_dir}
results, _ = study(chosen.folder, "run", model=MODEL, tasks=tasks, **settings)
scores = results.scores["int8wo"]
endpoint = Endpoint(8000, served_names(results, scores.key)[-1], "none")
with (chosen.folder / "server.log").open("w") as log:
    server = subprocess.Popen(deployed(results, scores.key, ".").in_shell(), shell=True, stdout=log, stderr=log)
try:
    while server.poll() is None and not endpoint.is_ready():
        time.sleep(1)
    for task in scores.tasks:
        output = chosen.folder / task.task
        command = (
            f"{lm_eval_commands(results)[f'int8wo: {task.task}']} --log_samples --output_path {output}/results.json"
        )
        timed(["bash", "-c", command], output.with_suffix(".log"))
        stock = json.loads(max(output.glob("results*.json")).read_text())["results"][task.task]
        metric = leading_metric(task)
        theirs = stock.get(metric.name, stock.get(f"{metric.name},none"))
        print(f"{task.task}, {len(task.items)} items: {metric.name} is {metric.value:.5g}, and by lm_eval {theirs:.5g}")
        folders = results.run.lm_eval("int8wo"), output
        ours, theirs = (samples_in(max(folder.glob(f"samples_{task.task}_*"))) for folder in folders)
        alike = {key: sum(ours[item][key] == theirs[item][key] for item in ours) for key in ("prompt_hash", "resps")}
        print(
            f"  the same prompt for {alike['prompt_hash']}"
            + f", and answer for {alike['resps']}" * bool(task.answer_tokens)
        )
finally:
    for process in [*psutil.Process(server.pid).children(recursive=True), server]:
        process.kill()
