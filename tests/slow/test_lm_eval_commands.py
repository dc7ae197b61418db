"""Each `lm_eval` command that the page prints gives the run's figure, beside the server that the page prints.

Where the hub has no data sets, TASK_DATA names a folder for the study's `data_dir`.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import studies
from quantstudy.analysis.accuracy import leading_metric
from quantstudy.report.deploying import deployed, lm_eval_commands
from quantstudy.serving.server import Endpoint

TASKS = ["arc_easy", "wikitext", "gsm8k"]


@contextlib.contextmanager
def serving(results, key, log, endpoint):
    command = deployed(results, key, ".").in_shell()
    with log.open("w") as output:
        server = subprocess.Popen(command, shell=True, stdout=output, stderr=output, start_new_session=True)
    try:
        while not endpoint.is_ready():
            assert server.poll() is None, log.read_text()
            time.sleep(1)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def prompts_in(folder, task):
    samples = map(json.loads, max(folder.glob(f"samples_{task}_*")).read_bytes().splitlines())
    return {sample["doc_id"]: sample["prompt_hash"] for sample in samples}


@pytest.mark.parametrize("is_own_command", [False, True])
def test_the_printed_commands_give_the_runs_figures(tmp_path, hub_model, run_study, monkeypatch, is_own_command):
    monkeypatch.setenv("SHOP_KEY", "a-key-of-the-test")
    endpoint = (
        Endpoint(studies.free_port(), "shop", "a-key-of-the-test")
        if is_own_command
        else Endpoint(8000, hub_model, "none")
    )
    command = (
        f"vllm serve {hub_model} --host 127.0.0.1 --port {endpoint.port} --served-model-name shop --api-key $SHOP_KEY"
    )
    source = {"serve": f"{command} --enforce-eager"} if is_own_command else {"model": hub_model}
    data_dir = Path(os.environ["TASK_DATA"]).resolve() if "TASK_DATA" in os.environ else None
    settings = {"schemes": ["int8wo"], "modes": "eager", "workloads": [], "accuracy_seconds": 1}
    results = run_study(**source, tasks=TASKS, data_dir=data_dir, **settings)
    scores = results.scores["int8wo"]
    assert {task.task for task in scores.tasks} == set(TASKS)
    with serving(results, scores.key, tmp_path / "server.log", endpoint):
        for task in scores.tasks:
            output = tmp_path / task.task
            printed = lm_eval_commands(results)[f"{scores.key}: {task.task}"]
            subprocess.run(["bash", "-c", f"{printed} --log_samples --output_path {output}/results.json"], check=True)
            stock = json.loads(max(output.glob("results*.json")).read_text())["results"][task.task]
            metric = leading_metric(task)
            assert stock.get(metric.name, stock.get(f"{metric.name},none")) == pytest.approx(metric.value, rel=1e-3)
            assert prompts_in(output, task.task) == prompts_in(results.run.lm_eval("int8wo"), task.task)
