"""A study on a log, on real vLLM: what it catches, what it shows, and what it keeps private."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import logs, studies
from helpers.own_answers import divergence_by_transformers
from helpers.tiny_models import write_damaged
from quantstudy.api import open_run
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
    assert studies.files_holding(MARK, tmp_path) == []
    assert MARK not in study.printed + (study.run / "summary.md").read_text() + (study.run / "verdict.json").read_text()
    published = open_run(tmp_path / "reports/run")
    assert published.items["answer"].isna().all()
    assert published.items["kl"].equals(open_run(study.run).items["kl"])
