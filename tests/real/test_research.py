"""Research from Python, on real vLLM: a study, servers that stay up, lm-eval's files, and repeating it all."""

import contextlib
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import studies
from lm_eval.utils import get_file_datetime, get_file_task_name, get_results_filenames, get_sample_results_filenames
from quantstudy.api import Server, compare, run_study, serve
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.report.deploying import lm_eval_commands
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig, PerGroup

MINE = {"name": "mine", "torchao_config": Int8WeightOnlyConfig(granularity=PerGroup(64))}
CHOICES = """
task: choices
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl, train: rows.jsonl}}
test_split: test
fewshot_split: train
num_fewshot: 2
output_type: loglikelihood
doc_to_text: start
doc_to_target: ending
metric_list: [{metric: perplexity}]
metadata: {version: 3.5}
"""


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("research")
    shutil.copytree(tiny_model, folder / "model")
    words = [text.split() for text in evaluation_paragraphs()[:40]]
    rows = [{"start": " ".join(own[:9]), "ending": f" {own[9]}"} for own in words]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "choices.yaml").write_text(CHOICES)
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    with serve(folder / "model") as a:
        with contextlib.redirect_stdout(io.StringIO()) as said:
            b = serve(folder / "model", scheme=MINE)
        with b:
            assert f"also still runs [{a}]" in said.getvalue()
            yield a, b


@pytest.fixture(scope="module")
def results(folder, servers):
    """It runs while the servers are up, as when a notebook's cells are run out of order."""
    own = {"schemes": [MINE], "modes": "eager", "tasks": ["choices.yaml", "builtin_perplexity"], "workloads": []}
    with contextlib.chdir(folder):
        return run_study(model=folder / "model", **studies.SMALL | own)


def test_compare_agrees_with_the_study(folder, servers, results):
    with contextlib.chdir(folder):
        paired = compare(*servers, tasks=["choices.yaml", "builtin_perplexity"], limit=24, rounds=2, precision=None)
    assert list(paired) == list(results.figures)
    index = ["scheme", "workload", "metric"]
    expected = results.figures.query("metric in ('kl', 'recovery_perplexity', 'word_perplexity')").set_index(index)
    assert len(expected) == 5
    assert paired.set_index(index)["value"][expected.index].tolist() == pytest.approx(
        expected["value"].tolist(), rel=0.02
    )
    assert paired.query("metric == 'speedup'")["workload"].tolist() == ["latency", "throughput"]


def test_a_server_is_scored_and_refuses_what_it_has_no_room_for(servers, results):
    scored = servers[1].evaluate(["builtin_perplexity"], limit=24).query("metric == 'word_perplexity'")
    expected = results.pick("builtin_perplexity", "word_perplexity").query("scheme == 'mine'")
    assert scored["value"].item() == pytest.approx(expected["value"].item(), rel=1e-3)
    with pytest.raises(BadInputError, match="larger `max_tokens` or `concurrency`"):
        servers[1].time(concurrency=9)


def test_lm_evals_own_tools_read_its_files(results):
    names = sorted(map(str, (results.run.folder / "lm_eval/mine").iterdir()))
    (summary,) = get_results_filenames(names)
    samples = get_sample_results_filenames(names)
    assert [get_file_task_name(Path(name).name) for name in samples] == ["builtin_perplexity", "choices"]
    assert {get_file_datetime(name) for name in samples} == {get_file_datetime(summary).removesuffix(".json")}
    stored = json.loads((results.run.folder / "lm_eval/mine" / summary).read_text())
    assert stored["results"]["choices"]["perplexity,none"] == results.scores["mine"].task("choices").metrics[0].value
    assert "choices: 24 items, 2-shot, version 3.5" in results.run.report.read_text()
    assert results.items["request"].notna().all()


def test_the_printed_lm_eval_command_gives_the_runs_figure(folder, servers, results):
    server = servers[1]
    words = shlex.split(lm_eval_commands(results)["mine (eager): choices"])[2:]
    place = words.index("--model_args") + 1
    words[place] = json.dumps(
        json.loads(words[place]) | {"model": server.name, "base_url": f"{server.url}/completions"}
    )
    command = [sys.executable, "-m", *words, "--output_path", folder / "stock/results.json"]
    subprocess.run(command, cwd=folder, env=os.environ | {"OPENAI_API_KEY": server.key}, check=True)
    stock = json.loads(next((folder / "stock").glob("results*.json")).read_text())["results"]["choices"]
    assert stock["perplexity,none"] == pytest.approx(results.scores["mine"].task("choices").metrics[0].value, rel=0.01)


def test_a_stopped_server_says_so(servers):
    for server in servers:
        server.stop()
    assert Server.running == []
    with pytest.raises(ExplainedError, match="stopped"):
        servers[0].prompt("A class")


def test_a_published_run_is_reproduced_elsewhere_and_a_changed_one_is_not(folder, results, tmp_path):
    assert studies.quantstudy("publish", results.run.folder, "--with-inputs", cwd=tmp_path).returncode == 0
    (tmp_path / "empty").mkdir()
    elsewhere = {"cwd": tmp_path / "empty", "env": os.environ | {"QUANTSTUDY_CACHE": str(tmp_path / "cache")}}
    model = shutil.copytree(folder / "model", tmp_path / "copy")
    arguments = ["reproduce", tmp_path / "reports/model", "--model", model]
    same = studies.quantstudy(*arguments, **elsewhere)
    assert (same.returncode, same.stdout.split(": ")[-1]) == (0, "agrees in accuracy\n"), same.stdout + same.stderr

    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"][0] += 0.01
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    rows = tmp_path / "reports/model/inputs/data/rows.jsonl"
    rows.write_text("\n".join(reversed(rows.read_text().splitlines())))
    changed = studies.quantstudy(*arguments, **elsewhere)
    assert changed.returncode == 3, changed.stdout + changed.stderr
    assert "model: the weights" in changed.stdout
    assert "items: those of choices" in changed.stdout
    assert "builtin_perplexity are not" not in changed.stdout


def test_an_interrupt_ends_a_study_and_leaves_the_caller_alive(tiny_model, tmp_path):
    parameters = studies.SMALL | {"model": str(tiny_model), "schemes": [], "name": "run", "output_dir": str(tmp_path)}
    code = f"from quantstudy.api import run_study\ntry: run_study(**{parameters})\n"
    code += "except KeyboardInterrupt: print('free')\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "preexec_fn": studies.hear_interrupts}
    with subprocess.Popen([sys.executable, "-u", "-c", code], **pipes) as kernel:
        assert any("starting baseline" in line for line in kernel.stdout)
        family = psutil.Process(kernel.pid).children(recursive=True)
        kernel.send_signal(signal.SIGINT)
        assert "free\n" in kernel.stdout
        assert studies.survivors(family) == []
        kernel.kill()


def test_no_server_outlives_its_kernel(tiny_model):
    code = f"from quantstudy.api import serve; server = serve({str(tiny_model)!r}); print('up', flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kernel:
        assert kernel.stdout.readline() == b"up\n"
        family = psutil.Process(kernel.pid).children(recursive=True)
        kernel.kill()
    assert len(family) > 2
    assert studies.survivors(family) == []
