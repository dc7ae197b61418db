"""One study with secrets: it is suspended, loses a server and a stage, resumes, and is exported and served."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import httpx
import psutil
import pytest
from helpers import configs, faulty_plugin, studies
from quantstudy.analysis.frames import Results
from quantstudy.data.log import log_of
from quantstudy.runs.evidence import Evidence

SECRET = "zq81-invented"
FROZEN_SECONDS = 8


def _kernel_of_measuring(run):
    writers = studies.processes_writing_in(run)
    return next(
        own for own, log in writers.items() if "measure-1" in log.name and "notebooks.runner" in str(own.cmdline())
    )


@pytest.fixture(scope="module")
def disturbed(tiny_model, tmp_path_factory):
    """The folder of all that it wrote, and all that it said."""
    inputs = tmp_path_factory.mktemp("accident-inputs")
    folder = tmp_path_factory.mktemp("accidents" + "-with-a-long-name" * 3)
    run = folder / "run"
    leaking = {"scheme": "baseline", "name": "leaking", "env": {"PLUGIN_LOGIN": f"{SECRET}-1"}}
    secrets = {"api_key": f"{SECRET}-2", "additional_config": {"store": f"redis://a:{SECRET}-3@store.invalid"}}
    workloads = [{"name": name, "input_tokens": 16, "output_tokens": 100} for name in ("first", "second", "third")]
    settings = {"schemes": [leaking, "w8a8"], "modes": "eager", "engine_args": secrets, "workloads": workloads}
    file = studies.write_study(
        inputs, model=tiny_model, **studies.SMALL | settings | {"rounds": 8, "output_dir": folder}
    )
    own = {"QUANTSTUDY_CACHE": str(folder / "cache"), "TMPDIR": str(folder), **faulty_plugin.install(inputs / "plugin")}
    options = {"env": os.environ | own, "cwd": folder}

    with studies.started(file, **options) as study:
        studies.wait_for(lambda: studies.is_doing(run, "timing first"), study)
        family = [psutil.Process(study.pid), *psutil.Process(study.pid).children(recursive=True)]
        study.send_signal(signal.SIGTSTP)
        time.sleep(FROZEN_SECONDS)
        living = [process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
        states = {("log_filter" in str(process.cmdline()), process.status()) for process in living}
        study.send_signal(signal.SIGCONT)
        assert states == {(False, psutil.STATUS_STOPPED), (True, psutil.STATUS_SLEEPING)}
        studies.wait_for(lambda: studies.is_doing(run, "timing second"), study)
        studies.engine_of(run, "baseline").kill()
        studies.wait_for(lambda: studies.is_doing(run, "timing third"), study)
        _kernel_of_measuring(run).kill()
        said = [study.communicate()[0]]
    assert study.returncode == 1, said[0]
    first = Results(run)

    os.truncate(min(run.glob("answers/*/*/*.json")), 200)
    file.write_text(file.read_text().replace(f"{SECRET}-2", f"{SECRET}-renewed").replace('"limit": 24', '"limit": 32'))
    for arguments in (["study", file], ["report", run], ["export", run, "w8a8", "export"], ["publish", run]):
        finished = studies.quantstudy(*arguments, **options)
        said.append(finished.stdout + finished.stderr)
        assert finished.returncode == (arguments[0] == "study"), said[-1]
    return folder, said, first


def test_no_file_and_no_message_holds_a_secret(disturbed):
    folder, said, first = disturbed
    assert "PermissionError: the store refused ${PLUGIN_LOGIN} at ${STORE}" in first.variants["reason"][1]
    assert studies.files_holding(SECRET, folder) == []
    assert SECRET not in "".join(said)
    assert "the store refused" in said[-1]  # publishing says what it makes public


def test_a_pause_and_two_deaths_cost_no_figure_and_add_none(disturbed):
    _, said, first = disturbed
    assert list(first.variants["status"]) == ["measured", "failed", "measured"]
    assert first.samples["e2el_ms"].max() < 1000 * FROZEN_SECONDS
    assert [len(first.blocks_of(workload.name, ("w8a8", "eager"))) for workload in first.workloads] == [8, 8, 8]
    assert set(first.figures.query("metric == 'speedup'")["basis"]) == {"paired"}
    assert any(outcome.pauses for outcome in Evidence(first.run).outcomes)
    assert [death.stage for death in first.deaths(("baseline", "eager"))] == ["timing"]
    assert len({block.start for block in first.blocks if block.group == 1}) == 2  # the stage's death stopped no server
    assert "baseline (eager) died, and is started again" in said[0]


def test_it_resumes_with_a_renewed_key_and_asks_again_what_was_damaged(disturbed):
    folder, said, first = disturbed
    resumed = Results(folder / "run")
    assert all(block in resumed.blocks for block in first.blocks)
    assert "is damaged. It is set aside" in said[1]
    assert {len(task.items) for name in ("baseline", "w8a8") for task in resumed.scores[name].tasks} == {32}


@contextlib.contextmanager
def _served(script, *arguments):
    port = studies.free_port()
    own = {"API_KEY": "the key", "STORE": "any", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1"}
    server = subprocess.Popen([script, "--port", str(port), *arguments], env=os.environ | own)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(httpx.TransportError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.5)
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
            yield client, {host for process in family for host in studies.listening_hosts(process)}
        finally:
            server.terminate()
    assert studies.survivors(family, 30) == []


def test_the_export_serves_loopback_under_both_names_needs_its_key_and_ends_on_sigterm(disturbed, tiny_model):
    with _served(disturbed[0] / "export/serve.sh") as (client, hosts):
        assert hosts == {"127.0.0.1"}
        for name in (str(tiny_model), "dense", "dense-w8a8"):
            request = {"model": name, "prompt": "The", "max_tokens": 2}
            assert client.post("/v1/completions", json=request, headers={"Authorization": "Bearer the key"}).is_success
        for route in ("/v1/completions", "/invocations", "/tokenize"):
            assert client.post(route, json=request).status_code == 401


def test_the_manuals_logger_records_answer_lengths_even_if_streamed(disturbed, tiny_model, tmp_path, monkeypatch):
    export = shutil.copytree(disturbed[0] / "export", tmp_path / "export")
    (logger,) = re.findall("```python\n(.*?)```", (studies.ROOT / "docs/requests.md").read_text(), re.DOTALL)
    (tmp_path / "request_log.py").write_text(logger)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    requests = [
        ("/v1/completions", {"prompt": "The", "max_tokens": 3}),
        ("/v1/chat/completions", chat | {"max_tokens": 4}),
        ("/v1/chat/completions", chat | {"max_tokens": 5, "stream": True}),
    ]
    with _served(export / "serve.sh", "--middleware", "request_log.log_request") as (client, _):
        for route, request in requests:
            body = request | {"model": "dense", "ignore_eos": True}
            client.post(route, json=body, headers={"Authorization": "Bearer the key"}).raise_for_status()
    plan = configs.plan_for(tiny_model, log=str(export / "requests.jsonl"), schemes=["w8a8"])
    assert [request.prompt.answer_tokens for request in log_of(plan).requests] == [3, 4, 5]
