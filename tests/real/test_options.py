"""One study with every way to load and score a server, then the same study again."""

import json
import os
import shutil

import psutil
import pytest
import torch
from helpers import studies, tiny_models
from quantstudy.analysis.frames import Results
from quantstudy.api import serve
from quantstudy.cache import work_folder
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.data.documents import cut_into_passages
from quantstudy.errors import BadInputError
from quantstudy.serving.server import Endpoint, ServerError
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKEN = "hf_" + "s3cret" * 6
CHOICES = """
task: choices
dataset_path: org/choices
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: 0
metric_list: [{metric: acc}]
"""
GROUP = "{group: mine, task: [choices], aggregate_metric_list: [{metric: acc, weight_by_size: true}]}"


def chat(text):
    question, _, answer = text.partition(" ")
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}] * 2


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("options"), evaluation_paragraphs()
    words = [text.split() for text in texts[:40]]
    rows = [{"start": " ".join(each[:9]), "endings": [" ".join(each[9:14]), " ".join(each[13:8:-1])]} for each in words]
    files = {
        "prose.txt": "\n\n".join(texts[:40]),
        "quiz.csv": "question,answer\n" + "\n".join(f"What is {number}?,the" for number in range(6)),
        "picks.csv": "question,A,B,answer\n" + "\n".join(f"Is it {number}?,yes,no,A" for number in range(4)),
        "chats.jsonl": "\n".join(json.dumps({"messages": chat(text)}) for text in texts[:4]),
        "prompts.txt": "A class\n" + texts[0],
        "tasks/choices.yaml": CHOICES,
        "tasks/mine.yaml": GROUP,
        "data/org/choices/test.jsonl": "\n".join(map(json.dumps, rows)),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    short = {"input_tokens": 16, "output_tokens": 4}
    settings = {
        "schemes": [{"name": "damaged", "checkpoint": tiny_models.write_damaged(tiny_model, folder / "damaged")}],
        "workloads": [
            short | {"name": "sweep", "concurrency": [1, 2]},
            short | {"name": "open", "rate": 20, "requests": 6, "prompts": "prompts.txt"},
            short
            | {
                "name": "shared",
                "input_tokens": 320,
                "prefix_tokens": 256,
                "slo": {"ttft_ms": 20_000, "search": False},
            },
        ],
        "tasks": [
            "prose.txt",
            {"file": "quiz.csv", "num_fewshot": 2, "max_gen_tokens": 5, "chat_template": True},
            "mine",
            "picks.csv",
            "chats.jsonl",
        ],
        "slo": {"ttft_ms": 20_000, "search_seconds": 0.1},
        "confirm_seconds": 0.5,
        "accuracy_budget": {"recovery": 99, "fail_on": "outside"},
    }
    switches = {"control": True, "profile": True, "task_dir": "tasks", "data_dir": "data", "context_length": 1000}
    studies.write_study(folder, model=tiny_model, modes="eager", **studies.SMALL | settings | switches)
    finished = studies.quantstudy("study", "study.yaml", cwd=folder, env=os.environ | {"HF_TOKEN": TOKEN})
    assert (finished.returncode, finished.stderr) == (3, "Against the accuracy budget, damaged is outside.\n"), finished
    return folder


def test_sweeps_rates_searches_and_profiles_give_their_figures(folder):
    results = studies.read_results(folder / "run")
    assert {key[2] for key in results if key[::3] == ("control", "speedup")} == {
        "sweep-c1",
        "sweep-c2",
        "open",
        "shared",
    }
    assert [values[0] for key, values in results.items() if key[3] == "prefix_hit_rate"] == [0.8] * 3
    assert results["baseline", "eager", "open", "slo_attainment"][0] == 1
    assert any(key[3] == "max_request_rate" and values[0] > 0 for key, values in results.items())
    assert 0 < results["baseline", "eager", "sweep-c1", "bandwidth_utilization"][0] < 1
    page = (folder / "run/report.html").read_text()
    assert all(words in page for words in ["operator 1", "some of your prompts were cut"])


def test_own_tasks_are_scored_with_their_settings(folder):
    tasks = {task.task: task for task in Results(folder / "run").scores["baseline"].tasks}
    assert (tasks["quiz"].num_fewshot, tasks["quiz"].chat_template, len(tasks["quiz"].items)) == (2, True, 6)
    assert 1 <= tasks["quiz"].answer_tokens <= 5
    assert len(tasks["choices"].items) == 24
    assert max(map(int, tasks["choices"].items)) > 24  # a sample, not the first rows
    assert tasks["mine"].metrics[0].value == tasks["choices"].metrics[0].value > 0.8


def test_choices_are_scored_by_likelihood_and_conversations_on_the_assistants_turns(folder, tiny_model):
    tasks = {task.task: task for task in Results(folder / "run").scores["damaged"].tasks}
    assert (tasks["picks"].metrics[0].name, tasks["picks"].answer_tokens, len(tasks["picks"].items)) == ("acc", None, 4)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    answers = [chat(text)[1]["content"] for text in evaluation_paragraphs()[:4]]
    assert tasks["chats"].divergence.tokens == [2 * len(tokenizer.encode(answer)) for answer in answers]
    assert tasks["chats"].metrics[0].denominators == [2 * len(answer.split()) for answer in answers]


def test_divergence_agrees_with_the_exact_one_from_transformers(folder, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    models = [AutoModelForCausalLM.from_pretrained(path, dtype="float32") for path in (tiny_model, folder / "damaged")]
    kl, agrees = [], []
    for passage in cut_into_passages((folder / "prose.txt").read_text()):
        tokens = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(passage)[:-1]]])
        with torch.no_grad():
            theirs, ours = (model(tokens).logits[0].log_softmax(-1) for model in models)
        kl += (theirs.exp() * (theirs - ours)).sum(-1).tolist()
        agrees += (theirs.argmax(-1) == ours.argmax(-1)).tolist()
    results = studies.read_results(folder / "run")
    assert results["damaged", "eager", "prose", "kl"][0] == pytest.approx(sum(kl) / len(kl), rel=0.02)
    assert results["damaged", "eager", "prose", "top1_agreement"][0] == pytest.approx(sum(agrees) / len(kl), abs=0.02)


def test_no_secret_is_written_down(folder):
    files = [path for path in (folder / "run").rglob("*") if path.is_file()]
    assert len(files) > 10
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []


def test_the_same_study_again_starts_no_server_and_changes_no_figure(folder):
    before = (folder / "run/results.csv").read_text()
    shutil.rmtree(folder / "run/logs")
    finished = studies.quantstudy("study", "study.yaml", cwd=folder)
    assert (finished.returncode, "no server will start" in finished.stdout) == (3, True)
    assert list((folder / "run/logs").glob("serve-*")) == []
    assert (folder / "run/results.csv").read_text() == before


def test_a_served_variant_answers_is_timed_and_is_closed_to_others(tiny_model):
    others = set(psutil.Process().children(recursive=True))
    with serve(tiny_model, "int8wo", max_tokens=64) as server:
        assert all(layer.quantized for layer in server.proof.layers)
        assert server.prompt("The class", max_tokens=4).strip()
        assert server.time(8, 4, rounds=2).loc["output_throughput", "value"] > 0
        with pytest.raises(BadInputError, match="larger `max_tokens`"):
            server.time(1500, 4)
        servers = set(psutil.Process().children(recursive=True)) - others
        listening = [each.laddr for process in servers for each in process.net_connections() if each.status == "LISTEN"]
        assert {address.ip.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
        stranger = Endpoint(server.port, server.name, "wrong key")
        assert stranger.port in [address.port for address in listening]
        stranger.call("/health")
        for route in ["/v1/models", "/metrics", "/invocations", "/tokenize", "/quantstudy/proof", "/docs"]:
            with pytest.raises(ServerError, match="HTTP 401"):
                stranger.call(route)
        logs = work_folder("logs").rglob("serve-*.log")
        assert {server.key in log.read_text() for log in logs} == {False}
    assert studies.survivors(servers) == []
