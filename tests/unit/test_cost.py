"""What can be said of a card before it is rented."""

import json

import pytest
from helpers import configs
from helpers.configs import plan_for, write_config
from quantstudy.hardware import detect_machine
from quantstudy.planning.describing import describe_plan, plan_as_json


def test_a_list_of_layouts_is_timed_and_scored_apart(tmp_path):
    plan = plan_for(
        write_config(tmp_path, configs.LLAMA_8B), "H100x4", schemes="fp8", modes="eager", tensor_parallel="1, 4"
    )
    assert {variant.scheme: variant.devices for variant in plan.variants} == {
        "baseline": 1,
        "baseline-tp4": 4,
        "fp8": 1,
        "fp8-tp4": 4,
    }
    assert plan.predicting_like("fp8") == ["fp8"]


@pytest.mark.parametrize(
    ("text", "name", "count"),
    [("H100", "H100", 1), ("h100x8", "H100", 8), ("a100-40", "A100-40", 1), ("RTX4090", "RTX4090", 1)],
)
def test_a_card_is_found_by_its_name(text, name, count):
    assert [gpu.name for gpu in detect_machine(text).gpus] == [name] * count


def test_one_users_limit_is_the_time_to_read_the_weights_and_an_slo_below_it_is_out_of_reach(tmp_path):
    plan = plan_for(write_config(tmp_path, configs.LLAMA_8B), "H100", schemes="fp8", modes="eager", slo={"tpot_ms": 4})
    baseline, fp8 = json.loads(plan_as_json(plan))["variants"]
    weights = 2 * (8.03e9 - 128256 * 4096)
    keys_and_values = (1024 + 128) * 131072
    assert baseline["least_tpot_ms"]["latency"] == pytest.approx((weights + keys_and_values) / 3350e6, rel=0.002)
    assert ["out of reach" in " ".join(variant["notes"]) for variant in (baseline, fp8)] == [True, False]
    assert "it is unchecked" in describe_plan(plan)


def test_a_step_reads_only_the_experts_that_are_chosen(tmp_path):
    (variant,) = plan_for(write_config(tmp_path, configs.MIXTRAL), "H200", schemes=[], modes="eager").variants
    assert variant.least_tpot_ms["latency"] == pytest.approx(2 * 12.9e9 / 4800e6, rel=0.02)  # its active parameters


def test_the_reference_is_the_first_of_its_layouts_that_fits(tmp_path):
    plan = plan_for(write_config(tmp_path, configs.LLAMA_70B), "H100x4", schemes="fp8", tensor_parallel=[1, 4])
    assert plan.reference == "baseline-tp4"
