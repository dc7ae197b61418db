"""Choosing formats, on units with made-up scores, and planning a search."""

import itertools
import os

import pytest
from helpers import configs
from helpers.made_up_runs import FAILURE
from hypothesis import given
from hypothesis import strategies as st
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import check_study
from quantstudy.config.tasks import Budget
from quantstudy.data.calibration import count_shared
from quantstudy.errors import BadInputError
from quantstudy.hardware import detect_machine
from quantstudy.models.shape import Linear
from quantstudy.planning.planner import make_plan
from quantstudy.runs.folder import release
from quantstudy.schemes.recipes import UNQUANTIZED, int4, int8
from quantstudy.schemes.search import Search, Trial, cheapest, group_for, least_divergent, mixed_recipe, units_of
from quantstudy.stages import search as search_stage
from quantstudy.stages import start
from quantstudy.stages.search import SearchFailedError, walk_the_front
from quantstudy.stages.trials import loads_to_time
from scipy import optimize

MENU = [int4(128, False, True), int8(False, False), UNQUANTIZED]


def search_over(scores):
    blocks = list(range(len(scores)))
    layer = Linear(name="model.layers.*.mlp.down_proj", inputs=256, outputs=128, count=len(blocks), blocks=blocks)
    search = Search(bits=None, formats=MENU, units=units_of([layer], 128, MENU))
    for unit, score in zip(search.units, scores, strict=True):
        unit.kl = {"int4-128": score, "w8a8": score / 20}
    return search


@given(st.lists(st.floats(1e-5, 1), min_size=2, max_size=5), st.floats(4.2, 9))
def test_no_choice_of_that_size_is_better(scores, bits):
    search = search_over(scores)
    chosen = search.point(least_divergent(search, bits))
    points = map(search.point, itertools.product([stored_as.name for stored_as in MENU], repeat=len(scores)))
    assert chosen.bits <= bits
    assert chosen.predicted_kl <= 1.01 * min(point.predicted_kl for point in points if point.bits < bits - 1e-4)


def test_what_the_solver_prints_stays_out_of_the_terminal(monkeypatch, capfd):
    solve = optimize.milp
    monkeypatch.setattr(optimize, "milp", lambda *args, **kwargs: os.write(1, b"debug") and solve(*args, **kwargs))
    assert least_divergent(search_over([0.1, 0.2]), 6.5) == ["int4-128", "w8a8"]
    os.write(1, b"ours")
    assert capfd.readouterr().out == "ours"


def test_a_format_that_is_slow_here_has_to_save_more():
    search = search_over([0.001] * 4)
    search.slowness = {"int4-128": 1.5, "w8a8": 1, "unquantized": 1}
    assert set(cheapest(search, kl=1)) == {"int4-128"}
    search.slowness["int4-128"] = 3
    assert set(cheapest(search, kl=1)) == {"w8a8"}


@pytest.mark.parametrize("misprediction", [0.3, 1, 4])
def test_the_walk_corrects_its_predictions_and_ends_just_within_the_budget(misprediction):
    search = search_over([0.2 / (place + 1) ** 1.5 for place in range(60)])

    def serve(choice):
        point = search.point(choice)
        return Trial(**point.model_dump(), budget_used=misprediction * point.predicted_kl / 0.05)

    choice, trials = walk_the_front(search, Budget(kl=0.05), serve)
    assert 0.55 <= serve(choice).budget_used <= 0.8
    assert len(trials) == (1 if misprediction == 1 else 2)


def test_a_budget_that_nothing_meets_still_gives_a_quantized_model():
    search = search_over([0.1, 0.2, 0.3])
    choice, _ = walk_the_front(search, Budget(kl=1e-9), lambda choice: Trial(bits=0, predicted_kl=1, budget_used=1e9))
    assert choice == ["w8a8", "unquantized", "unquantized"]


@pytest.fixture
def model(tmp_path):
    return configs.write_config(tmp_path / "model", configs.LLAMA_8B)


def planned(model, entry, gpu="H100", **parameters):
    plan = make_plan(check_study({"model": str(model), "schemes": [entry]} | parameters), detect_machine(gpu))
    return plan.schemes[1], next(variant for variant in plan.variants if variant.scheme != "baseline")


def test_a_recipe_gives_the_layers_that_vllm_fuses_the_format_of_their_parts(model):
    search = planned(model, {"scheme": "auto", "bits": 6})[0].weights.search
    assert [unit.label for unit in search.units[:4]] == [
        "self_attn: q, k, v",
        "self_attn: o",
        "mlp: gate, up",
        "mlp: down",
    ]
    names = [stored_as.name for stored_as in search.formats]
    search.choice = [names[place % len(names)] for place in range(len(search.units))]
    recipe = mixed_recipe(search, [])
    for unit, chosen in zip(search.units, search.choice, strict=True):
        fused = {3: ["qkv_proj"], 2: ["gate_up_proj"], 1: []}[len(unit.layers)]
        for layer in unit.layers + fused:
            group = group_for(recipe, f"language_model.{unit.parent.replace('*', str(unit.block))}.{layer}") or {}
            assert group.get("weights") == search.formats[names.index(chosen)].weights


@pytest.mark.parametrize(
    ("gpu", "wide"),
    [
        ("A100", {"int5-128", "int6-128", "w8a16", "w8a8"}),
        ("H100", {"int5-128", "int6-128", "w8a16", "w8a8", "fp8"}),
        ("B200", {"int5-128", "int6-128", "w8a16", "fp8", "nvfp4"}),
        (None, {"w8a8"}),
    ],
)
def test_the_search_chooses_among_what_the_device_serves(model, gpu, wide):
    scheme, _ = planned(model, "auto", gpu)
    assert {stored_as.name for stored_as in scheme.weights.search.formats} == {
        "int4-128",
        "int4-64",
        "int4-32",
        "unquantized",
    } | wide


@pytest.mark.parametrize(
    ("entry", "gpu", "reason"),
    [
        ({"scheme": "auto", "bits": 4}, "H100", "Set `bits` to 4.16 or more"),
        ({"scheme": "auto", "size": "4GB"}, "H100", "Set `size` to 4.17"),
        ("auto", "8.6,16,1", "needs a reference"),
        ("nvfp4", None, "no CPU kernel for nvfp4"),
        ("w8a16", None, "no CPU kernel for w8a16"),
        ("mxfp4", "7.5,40,1", "capability 8.0"),
    ],
)
def test_what_cannot_run_is_skipped_with_its_reason(model, entry, gpu, reason):
    assert reason in planned(model, entry, gpu)[1].reason


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"scheme": "gptq", "bits": 5}, "`bits` has no effect"),
        ({"scheme": "auto", "head": "int8"}, "`head` has no effect"),
        ({"scheme": "int4wo", "embeddings": "int8"}, "`embeddings` has no effect"),
        ({"scheme": "auto", "bits": 5, "size": "5GB"}, "keep one"),
        ({"scheme": "auto", "bits": 16}, "less than 16"),
        ({"scheme": "int8wo", "rotate": True}, "`rotate` has no effect"),
        ({"scheme": "fp8", "kv_scales": True, "kv_cache_dtype": "auto"}, "in FP8"),
        ("auto", "nothing to aim at"),
        ("spinquant", "`rotate: true`"),
    ],
)
def test_an_option_that_cannot_work_is_refused(model, entry, message):
    with pytest.raises(BadInputError, match=message):
        planned(model, entry, accuracy_budget=None)


@pytest.mark.parametrize("name", ["w4a8", "mxfp8", "fp4", "hqq", "int4dq", "q4_k_m", "W3A16", "bnb-fp4", "int3"])
def test_another_format_is_not_taken_for_a_typing_error(model, name):
    with pytest.raises(BadInputError, match="`recipe:`") as raised:
        planned(model, name)
    assert "Did you mean" not in str(raised.value)


def test_a_search_for_the_budget_cannot_be_its_own_reference(model):
    with pytest.raises(BadInputError, match="or `bits`, or name another"):
        planned(model, "auto", reference="auto")


def test_a_failed_search_fails_its_scheme_alone(model, tmp_path, monkeypatch):
    def fail(scheme, plan):
        raise SearchFailedError(scheme.name, FAILURE)

    monkeypatch.setattr(search_stage, "score_sensitivity", fail)
    monkeypatch.setattr(start, "fetch", lambda plan, checks_data: None)
    study = check_study({"model": str(model), "schemes": "int8wo, auto", "output_dir": str(tmp_path / "runs")})
    run, plan = start.start_run(make_plan(study, detect_machine("H100")))
    release(run.folder)
    assert {name: record.failure for name, record in Results(run).quantized.items()} == {"auto": FAILURE}
    assert "int8wo" in [name for group in plan.groups for name in group.schemes]


def test_a_phrase_that_all_items_have_is_no_overlap():
    phrase = " ".join(f"rule{number}" for number in range(20))
    items = [f"{phrase} question {number}" for number in range(9)]
    assert (count_shared([f"{phrase} question 100"], items), count_shared([items[3]], items)) == (0, 1)


def test_a_scheme_calibrated_on_a_tasks_items_is_skipped(model, tmp_path):
    text = " ".join(f"word{number}" for number in range(40))
    (tmp_path / "calibration.txt").write_text(f"Other words. {text.upper()}")
    (tmp_path / "task.txt").write_text(text)
    parameters = {"calibration": str(tmp_path / "calibration.txt"), "tasks": str(tmp_path / "task.txt")}
    plan = make_plan(check_study({"model": str(model), "schemes": "gptq"} | parameters), detect_machine("H100"))
    assert {variant.scheme for variant in plan.variants if variant.status == "ready"} == {"baseline"}
    assert "1 of the 1 items of `task` are in the calibration text" in plan.variants[-1].reason


def test_formats_are_timed_at_the_studys_own_rate_and_other_loads_need_another_search(model):
    def plan_at(rate):
        return configs.plan_for(model, "H100", schemes="auto", workloads=[{"name": "chat", "rate": rate}])

    slow, fast = plan_at(1), plan_at(10)
    assert [load.rate for load in loads_to_time(fast)] == [[10]]
    assert search_stage._key_of(slow.scheme("auto"), slow) != search_stage._key_of(fast.scheme("auto"), fast)
