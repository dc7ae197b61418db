"""A study on a log, on real vLLM: what it catches, what it shows, and what it keeps private."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import in_process, logs, studies
from helpers.own_answers import divergence_by_transformers
from helpers.tiny_models import write_damaged
from quantstudy.api import open_run
from quantstudy.config.loader import check_study
from quantstudy.reproducing import compare_runs
from transformers import AutoModelForCausalLM

MARK = "Zq7mark"
HOSTILE = f"{MARK} <script>alert(1)</script> "
OTHER_TEMPLATE = "{% for turn in messages %}### {{ turn.content }} {% endfor %}The"


@pytest.fixture(scope="module")
def study(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    rows = logs.requests(30, russian=0.2, tools=0.2, mark=HOSTILE)
    rows = [row | {"metadata": {"route": f"={row['metadata']['route']}()"}, "max_tokens": 12} for row in rows]
    rows.append({"messages": [{"role": "user", "content": f"{MARK} " * 2000}], "max_tokens": 12})
    damaged = write_damaged(tiny_model, folder / "damaged")
    schemes = [
        "int8wo",
        {"scheme": "gptq", "name": "gptq"},
        {"name": "damaged", "checkpoint": damaged},
        {"name": "template", "scheme": "baseline", "engine_args": {"chat_template": OTHER_TEMPLATE}},
    ]
    own = {"log": logs.write(folder / "log.jsonl", rows), "slice_by": "metadata.route", "workloads": "auto"}
    own |= {"schemes": schemes, "modes": "eager", "limit": "auto", "accuracy_seconds": 20, "tasks": ["log"]}
    own["engine_args"] = {"max_num_batched_tokens": 64}  # so that seeded prompts are read in several steps
    finished = studies.quantstudy("study", studies.write_study(folder, model=tiny_model, **studies.SMALL | own))
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return SimpleNamespace(run=folder / "run", printed=finished.stdout + finished.stderr, damaged=damaged)


def test_each_scheme_gets_its_band_and_a_wrong_template_is_named(study):
    verdict = json.loads((study.run / "verdict.json").read_text())
    assert (verdict["closeness"]["int8wo"], verdict["accuracy"]["int8wo"]) == ("near-identical", "shown")
    assert [verdict["accuracy"][name] for name in ("damaged", "template")] == ["outside", "outside"]
    assert verdict["worst_slice"]["damaged"] in ("=plain()", "=russian()", "=tools()")
    assert any("1 request that the reference refused" in phrase for phrase in verdict["not_tested"])
    assert "check its chat template" in study.printed


def test_the_log_is_timed(study):
    results = open_run(study.run)
    assert [workload.name for workload in results.workloads] == ["log-latency", "log"]
    assert all(20 < block.input_tokens < 400 for block in results.blocks)


def test_the_divergence_agrees_with_transformers(study, tiny_model):
    models = [AutoModelForCausalLM.from_pretrained(path, dtype="float32") for path in (tiny_model, study.damaged)]
    ours, theirs = divergence_by_transformers(open_run(study.run), "damaged", *models)
    assert ours == pytest.approx(theirs, rel=0.05)


def test_requests_are_shown_as_text(study):
    page = (study.run / "report.html").read_text()
    assert f"{MARK} &lt;script&gt;" in page
    assert "<script>alert" not in page
    items = pd.read_csv(study.run / "items.csv")
    assert list(items) == ["scheme", "task", "slice", "item", "tokens", "kl", "score", "reference_score"]
    assert set(items["slice"]) == {"'=plain()", "'=russian()", "'=tools()"}
    assert open_run(study.run).items["request"].str.contains(MARK).all()


def test_the_log_stays_in_the_run(study, tmp_path):
    assert studies.quantstudy("publish", study.run, "--to", tmp_path / "reports").returncode == 0
    assert studies.quantstudy("export", study.run, "gptq", tmp_path / "gptq").returncode == 0
    assert studies.files_holding(MARK, tmp_path) + studies.files_holding("=russian()", tmp_path) == []
    assert MARK not in study.printed + (study.run / "summary.md").read_text() + (study.run / "verdict.json").read_text()
    published = open_run(tmp_path / "reports/run")
    assert published.items["answer"].isna().all()
    assert published.items["kl"].equals(open_run(study.run).items["kl"])


def study_of(rows, model, folder, launcher, **more):
    keys = {"model": str(model), "log": str(logs.write(folder / "log.jsonl", rows)), "output_dir": str(folder)}
    keys |= {"modes": "eager", "tasks": ["log"], "engine_args": {"max_model_len": 256}}
    with in_process.servers_from(launcher):
        return in_process.measure(check_study(studies.SMALL | keys | more))


def test_a_scheme_near_the_limit_of_kl_generates_only_once_it_could_pass(tiny_model, tmp_path, launcher):
    rows = [{"messages": [{"role": "user", "content": f"Question {number}."}], "max_tokens": 8} for number in range(60)]

    def judged(kl, folder):
        folder.mkdir(exist_ok=True)
        keys = {"schemes": ["int8wo"], "workloads": [], "limit": "auto" if kl else None, "accuracy_seconds": 600}
        results = study_of(rows, tiny_model, folder, launcher, accuracy_budget=kl and {"kl": kl}, **keys)
        items = results.items.query("scheme == 'int8wo'")
        return results.decision.grades["int8wo"], items["score"].count(), items

    _, _, every_item = judged(None, tmp_path / "whole")
    kl = (every_item["kl"] * every_item["tokens"]).sum() / every_item["tokens"].sum()
    grade, generated, items = judged(float(kl), tmp_path / "near")
    assert (grade, generated, len(items)) == ("open", 32, len(every_item))
    assert judged(10 * float(kl), tmp_path / "near")[:2] == ("shown", len(every_item))


def test_odd_requests_are_counted_and_fail_nothing(tiny_model, tmp_path, launcher):
    def asking(text, **more):
        return {"messages": [{"role": "user", "content": text}], "usage": {"completion_tokens": 4}} | more

    rows = [
        asking("A plain question."),
        asking("A broken grammar.", structured_outputs={"regex": "(unclosed"}),
        asking("An unknown format.", response_format={"type": "yaml"}),
        asking("the " * 180, usage={"completion_tokens": 120}),  # whose answer the context cannot hold
    ]
    tasks = [{"name": "log", "max_gen_tokens": 100}]
    workloads = [{"name": "all", "from_log": True, "concurrency": 4, "requests": 4}]
    results = study_of(rows, tiny_model, tmp_path, launcher, schemes=[], tasks=tasks, workloads=workloads)
    assert list(results.variants["status"]) == ["measured"]
    assert all(block.refused >= 1 and block.cut_answers >= 1 for block in results.blocks)
    assert set(results.own_answers("baseline")[0].items) == {"line 1", "line 4"}


def test_a_private_log_with_other_system_prompts_differs_from_the_first(tiny_model, tmp_path, launcher):
    def run_with(system, name):
        (tmp_path / name).mkdir()
        opening = {"role": "system", "content": system}
        rows = [row | {"messages": [opening, *row["messages"]]} for row in logs.requests(4)]
        tasks = [{"name": "log", "max_gen_tokens": 4}]
        return study_of(rows, tiny_model, tmp_path / name, launcher, schemes=[], tasks=tasks, workloads=[])

    first = run_with("Be brief.", "first")
    assert compare_runs(first, run_with("Be brief.", "same"))[0]
    assert not compare_runs(first, run_with("Be rude.", "other"))[0]


def test_if_the_reference_refuses_every_request_the_study_stops_with_its_words(tiny_model, tmp_path, launcher):
    rows = [row | {"top_p": 7} for row in logs.requests(4, mark=MARK)]
    results = study_of(rows, tiny_model, tmp_path, launcher, schemes=["int8wo"])
    assert list(results.variants["status"]) == ["failed", "failed"]
    assert all("refused every request" in reason and "top_p must be" in reason for reason in results.variants["reason"])
    assert not results.blocks


def test_a_tool_parser_is_served_and_the_wrong_one_is_caught(tiny_model, tmp_path, launcher):
    call = {"name": logs.WEATHER["function"]["name"], "arguments": {}}
    said = f"<tool_call>{json.dumps(call)}</tool_call>"  # which a grammar makes the tiny model write
    rows = [row | {"structured_outputs": {"choice": [said]}} for row in logs.requests(16, tools=1)]
    engine_args = {"max_model_len": 1024, "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    wrong = {"name": "wrong", "scheme": "baseline", "engine_args": {"tool_call_parser": "pythonic"}}
    results = study_of(rows, tiny_model, tmp_path, launcher, schemes=[wrong], workloads=[], engine_args=engine_args)
    agreement = results.pick("log", "tool_call_agreement").set_index("scheme")["value"]
    assert dict(agreement) == {"baseline": 1, "wrong": 0}
    assert results.decision.judgements["wrong"].deciding.measure == "tool_call_agreement"
    assert results.decision.grades["wrong"] == "outside"
