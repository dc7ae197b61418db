"""A study that recommends nothing says what to try, and the command that it prints is one that can be planned."""

import json
import shlex

import pytest
from helpers.made_up_runs import empty_run, scores, store_scores, timed_run
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import check_study, read_assignments
from quantstudy.errors import BadInputError
from quantstudy.planning.planner import make_plan
from quantstudy.planning.study_file import pinned_study, values_of
from quantstudy.report import sections
from quantstudy.report.next_step import next_step
from quantstudy.report.summary import describe_results, verdict_json


def study(folder, losses, seconds=lambda *_: 1, **parameters):
    return Results(
        timed_run(folder, seconds, losses=losses, **{"schemes": list(losses), "modes": "eager"} | parameters)
    )


def followed(results):
    """The step's keys, and the plan that its command makes."""
    step = next_step(results)
    words = shlex.split(step.command)
    given = read_assignments(words[words.index("--set") + 1 :: 2])
    assert given == step.keys | {"output_dir": results.study.output_dir}
    assert json.loads(verdict_json(results))["next_step"]["keys"] == step.keys
    assert step.command in describe_results(results)
    assert "Next step." in sections.first_screen(results).data
    return step.keys, make_plan(check_study(values_of(pinned_study(results.run)) | given), results.machine)


def test_if_only_small_schemes_lose_too_much_it_asks_for_the_best_of_their_size(tmp_path):
    keys, plan = followed(study(tmp_path, {"gptq": 0.1}))
    assert keys == {"max_size": "114MB"}
    assert plan.fits("gptq")
    assert plan.scheme("auto") in plan.ready_schemes


def test_if_even_eight_bits_lose_too_much_it_searches_for_the_budget(tmp_path):
    keys, plan = followed(study(tmp_path, {"int8wo": 0.01}, accuracy_budget={"recovery": 99.9}))
    assert list(keys) == ["schemes"]
    assert [scheme.name for scheme in plan.ready_schemes] == ["baseline", "int8wo", "auto"]


def test_if_the_best_that_fits_loses_too_much_it_asks_for_more_room(tmp_path):
    def with_real_sizes(record):
        if getattr(record, "proof", None):
            record.proof.weight_bytes *= 113

    keys, _ = followed(study(tmp_path, {"gptq": 0.1}, max_size="114MB", failed=["auto"], edit=with_real_sizes))
    assert keys == {"max_size": "140MB"}


def test_if_nothing_fitted_it_asks_for_the_size_of_the_smallest_scheme(tmp_path):
    def with_real_sizes(record):
        if getattr(record, "proof", None):
            record.proof.weight_bytes *= 164

    results = study(tmp_path, {"int8wo": 0.1}, max_size="114MB", failed=["auto"], edit=with_real_sizes)
    assert next_step(results).sentence.startswith("Try 170MB, which the smallest scheme here fits in.")


@pytest.mark.parametrize(("limit", "changed"), [("auto", "accuracy_seconds"), (16, "limit")])
def test_an_undecided_scheme_gets_more_items(tmp_path, limit, changed):
    run = timed_run(tmp_path, lambda *_: 1, schemes="int8wo", modes="eager", limit=limit)
    for name, loss in {"baseline": 0, "int8wo": 0.009}.items():
        record = scores(name, loss, items=16)
        record.tasks[0].available = 5000
        store_scores(run, record)
    keys, plan = followed(Results(run))
    assert list(keys) == [changed]
    assert plan.auto_entries
    assert plan.study.accuracy_seconds >= (1200 if limit == "auto" else 600)


def test_an_slo_that_nothing_meets_gives_way_to_one_that_was_met(tmp_path):
    workloads = [{"name": "latency", "slo": {"ttft_ms": 10, "search": False}}]
    keys, plan = followed(study(tmp_path, {"int8wo": 0.001}, workloads=workloads))
    assert keys["slo"] == {"ttft_ms": 300, "tpot_ms": 120, "search": False}
    assert plan.workloads[0].slo.ttft_ms == 300


def test_a_pick_that_was_scored_in_another_mode_is_scored_in_its_own(tmp_path):
    results = study(tmp_path, {"int8wo": 0.001}, lambda _, mode, __: 1 + (mode == "eager"), modes=["eager", "compiled"])
    assert "That was measured without torch.compile" in describe_results(results)
    _, plan = followed(results)
    assert {key.mode for key in plan.ready_variants} == {"compiled"}
    assert plan.folder.name == "run-compiled"


def test_an_unfinished_study_goes_on_and_a_decided_one_needs_nothing(tmp_path):
    assert next_step(Results(empty_run(tmp_path, name="new")[0])).keys == {}
    assert next_step(study(tmp_path, {"int8wo": 0.001})) is None


def test_set_reads_a_value_as_a_study_file_would():
    given = ["revision=1.10", "Max-Size=5GB", "slo={ttft_ms: 50}", "schemes=[gptq, awq]"]
    expected = {"revision": "1.10", "max_size": "5GB", "slo": {"ttft_ms": 50}, "schemes": ["gptq", "awq"]}
    assert read_assignments(given) == expected


@pytest.mark.parametrize("word", ["limit", "limit=", "=5", "limit=5\nseed: 1", "slo={ttft_ms"])
def test_set_refuses_anything_else(word):
    with pytest.raises(BadInputError, match="--set"):
        read_assignments([word])
