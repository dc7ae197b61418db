"""From a capacity to a bill, and what can be said of a card before it is rented."""

import json

import pytest
from helpers import configs
from helpers.configs import plan_for, write_config
from helpers.made_up_runs import timed_run
from quantstudy.analysis.frames import Results
from quantstudy.hardware import detect_machine
from quantstudy.paths import REPORTS
from quantstudy.planning.describing.text import describe_plan, plan_as_json
from quantstudy.report.summary import describe_results, markdown_summary
from quantstudy.report.verdict_file import verdict_json
from quantstudy.runs.records import Probe, RateSearch

BILL = {"schemes": "int8wo", "modes": "eager", "target_rate": 20, "price_per_hour": 1.5}


def figures(results, metric):
    return {row.scheme: row.value for row in results.figures.itertuples() if row.metric == metric}


def test_a_known_throughput_gives_the_known_replicas_and_cost(tmp_path):
    workloads = [{"name": "load", "concurrency": 6}]
    run = timed_run(
        tmp_path, lambda scheme, *_: 2 if scheme == "baseline" else 1, losses={}, workloads=workloads, **BILL
    )
    results = Results(run)
    assert figures(results, "replicas") == {"baseline": 7, "int8wo": 4}  # at 3 and 6 requests/s
    assert figures(results, "cost_per_hour") == {"baseline": 10.5, "int8wo": 6}
    pick = json.loads(verdict_json(results))["picks"][-1]
    assert (pick["goal"], pick["scheme"], pick["replicas"], pick["cost_per_hour"]) == ("cost", "int8wo", 4, 6)


def test_with_an_slo_the_bill_is_for_the_highest_rate_and_one_that_never_failed_is_a_lower_bound(tmp_path):
    run = timed_run(tmp_path, lambda *_: 1, losses={}, slo={"ttft_ms": 5000}, **BILL)
    (group,) = run.groups()
    for scheme, met, missed in [("baseline", 2.1, 2.3), ("int8wo", 5.1, None)]:
        found = {
            "saturated_rate": 5.1,
            "met": met,
            "missed": missed,
            "probes": [Probe(rate=met, requests=60, within_slo=60)],
        }
        if missed:
            found["probes"].append(Probe(rate=missed, requests=60, within_slo=30))
        group.searches.append(RateSearch(scheme=scheme, mode="eager", workload="latency", **found))
    run.save(group)
    results = Results(run)
    assert figures(results, "replicas") == {"baseline": 10, "int8wo": 4}
    for text in (describe_results(results), markdown_summary(results)):
        assert all(words in text for words in ["at least 5.10", "Cost: Serve int8wo", "Replicas: 4", "cost an hour"])
        assert "at least 2.10" not in text
        assert "Fewer may do" in text
        assert "requests/s within the SLO" in text.split("Memory:")[1].split("Cost:")[0]


def test_a_bill_that_is_the_same_at_both_ends_of_the_rate_has_no_brackets(tmp_path):
    run = timed_run(tmp_path, lambda *_: 1, losses={}, slo={"ttft_ms": 5000}, **BILL)
    (group,) = run.groups()
    found = {"saturated_rate": 50, "met": 50, "missed": None, "probes": [Probe(rate=50, requests=60, within_slo=60)]}
    group.searches.append(RateSearch(scheme="int8wo", mode="eager", workload="latency", **found))
    run.save(group)
    summary = markdown_summary(Results(run))
    assert "Replicas: 1, at 1.50 an hour." in summary
    assert "| 1 | 1.50 |" in summary
    assert "Fewer may do" not in summary


def test_a_bill_from_a_load_that_was_only_tried_is_exact_and_an_upper_bound():
    summary = markdown_summary(Results(REPORTS / "flagship-1.7b"))
    assert "2.00× cheaper than baseline (compiled)." in summary
    assert "Replicas: 3, at 0.300 an hour. Fewer may do" in summary
    assert "| 6 | 0.600 |" in summary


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
    [("H100", "H100", 1), ("h100x8", "H100", 8), ("A100-40GB", "A100-40", 1), ("RTX 4090", "RTX4090", 1)],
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
