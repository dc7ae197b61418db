"""`scheme: auto` on real vLLM: searched, proved, resumed and exported."""

import contextlib
import json
import shutil
import stat
import textwrap

import pytest
from helpers import in_process, logs, studies
from quantstudy.api import open_run, serve
from quantstudy.cache import cache_folder
from quantstudy.config.loader import read_study
from quantstudy.errors import ExplainedError
from quantstudy.planning.planner import make_plan
from quantstudy.publishing.export import THROUGH_A_SUBCLASS, export_scheme
from quantstudy.report.deploying import needs_of
from quantstudy.runs.folder import release
from quantstudy.stages import search as search_stage
from quantstudy.stages.quantize import quantize
from quantstudy.steps import start_run

SETTINGS = studies.SMALL | {"modes": "eager", "tasks": "builtin_perplexity", "accuracy_budget": {"kl": 0.0005}}


@pytest.fixture(scope="module")
def folder(tiny_model, launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    study = studies.write_study(folder, model=tiny_model, schemes=["auto"], **SETTINGS)
    with in_process.servers_from(launcher), in_process.children_here(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(search_stage, "MOST_TRIALS", 1)  # tests/unit/test_search.py walks further
        search_stage.require_recipes(make_plan(read_study(study)))
    finished = studies.quantstudy("study", study)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return folder


def test_the_search_serves_candidates_and_its_choice_is_an_ordinary_scheme(folder):
    results = open_run(folder / "run")
    search = results.plan.scheme("auto").weights.search
    assert set(search.slowness) == {"int4-128", "int4-64", "int4-32", "w8a8", "unquantized"}
    assert search.trials
    assert len(set(search.choice)) > 1
    row = studies.read_variants(folder / "run")["auto", "eager"]
    assert row["status"] == "measured"
    (tried,) = map(open_run, cache_folder().glob("**/searches/*/candidates"))
    assert tried.plan.scheme("candidate-1").folder == results.plan.scheme("auto").folder
    assert tried.pick("held_out", "kl").query("scheme == 'candidate-1'")["value"].item() == pytest.approx(
        search.trials[0].kl
    )
    assert int(row["weight_bytes"]) == pytest.approx(search.bytes_at(search.point(search.choice).bits), rel=0.01)
    assert "A map of blocks by projections" in (folder / "run/report.html").read_text()


def test_a_run_keeps_its_search_when_the_cache_has_lost_it(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSTUDY_CACHE", str(tmp_path))
    run, plan = start_run(make_plan(read_study(folder / "study.yaml")))
    release(run.folder)
    assert plan.groups == []
    assert not (tmp_path / "searches").exists()


def test_an_export_is_readable_and_its_proof_fails_if_its_layers_differ_from_its_recipe(
    folder, tiny_model, launcher, tmp_path
):
    export_scheme(open_run(folder / "run"), "auto", tmp_path / "export")
    assert all(path.stat().st_mode & stat.S_IROTH for path in (tmp_path / "export").iterdir())
    assert "mixed precision at" in (tmp_path / "export/README.md").read_text()
    altered = shutil.copytree(tmp_path / "export", tmp_path / "altered")
    recipe = json.loads((altered / "quantstudy-recipe.json").read_text())
    first, *_ = recipe["quantize_stage"]["quantize_modifiers"]["GPTQModifier"]["config_groups"].values()
    first["weights"]["group_size"] = 16
    (altered / "quantstudy-recipe.json").write_text(json.dumps(recipe))
    with (
        in_process.servers_from(launcher),
        pytest.raises(ExplainedError, match=r"differ from the recipe.*groups of 16"),
        serve(tiny_model, {"checkpoint": str(altered)}),
    ):
        pass


def test_the_sensitivity_notebook_runs_alone(folder):
    finished = studies.papermill("sensitivity", folder, "-p", "study", "study.yaml", "-p", "bits", "6")
    assert finished.returncode == 0, finished.stderr
    text, pictures = studies.read_outputs(folder / "out.ipynb")
    assert pictures == 3
    assert "down" in text


def test_a_size_is_searched_for_in_a_study_that_times_nothing(folder, launcher):
    study = read_study(folder / "study.yaml", name="untimed", workloads=[], schemes=[{"scheme": "auto", "bits": 4.5}])
    with in_process.servers_from(launcher):
        results = in_process.measure(study)
    assert list(results.variants["status"]) == ["measured", "measured"]


def test_the_best_model_that_fits_is_made_from_a_log_served_and_picked(tiny_model, launcher, tmp_path):
    mode = "compiled"  # the search for a budget serves its tables eagerly
    log = logs.write(tmp_path / "log.jsonl", logs.requests(400))
    settings = {"model": tiny_model, "log": log, "max_size": "0.55MB", "schemes": [], "modes": mode, "workloads": []}
    study = read_study(studies.write_study(tmp_path, **studies.SMALL | settings | {"tasks": "log"}))
    with in_process.servers_from(launcher), in_process.children_here():
        plan = search_stage.require_recipes(make_plan(study))
        quantize(plan.scheme("auto"), plan, run=None)
        results = in_process.measure(study)
    pick = results.decision.picks[0]
    assert (pick.contest.goal, pick.best, pick.contest.kl.task) == ("fit", ("auto", mode), "log")
    assert 0 < pick.contest.kl.mean("auto").value < 0.01
    proof = results.proof(pick.best)
    assert [layer.table for layer in proof.layers if layer.table] == ["embeddings", "head"]
    assert 0.5e6 < proof.weight_bytes <= 0.55e6
    assert proof.weight_bytes == pytest.approx(results.plan.variant(pick.best).weight_bytes, rel=0.01)
    assert "look up quantized embeddings" in needs_of(results, pick.best)
    export_scheme(results, "auto", tmp_path / "export")
    card = (tmp_path / "export/README.md").read_text()
    program = textwrap.dedent(card.partition(THROUGH_A_SUBCLASS)[2].partition("##")[0])
    with contextlib.chdir(tmp_path / "export"):
        exec(program, loaded := {"__name__": __name__})
    assert loaded["model"](loaded["model"].dummy_inputs["input_ids"]).logits.isfinite().all()
