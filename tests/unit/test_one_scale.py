"""Every figure, table, chart and pick tells one story, whatever the machine did between groups."""

import itertools
import json
import math

import numpy as np
import pytest
from helpers.made_up_runs import WORKLOADS, timed_run
from helpers.studies import FIRST_RELEASE
from hypothesis import given, settings
from hypothesis import strategies as st
from quantstudy.analysis.decision import decide
from quantstudy.analysis.ratios import samples_frame
from quantstudy.api import Results, open_run
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.data.builtin import perplexity_paragraphs
from quantstudy.report.advice import Advice
from quantstudy.report.summary import verdict_json

SCHEMES = ["int8wo", "int4wo", "w8a8", "w4a16", "bnb-nf4", "fp8"]


def values(results, workload, metric):
    return results.pick(workload.name, metric).set_index(["scheme", "mode"])["value"].to_dict()


def assert_times_are_as_measured(results):
    kept = samples_frame(results.blocks).groupby(["workload", "scheme", "mode"])[["ttft_ms", "tpot_ms", "e2el_ms"]]
    for (workload, *key), medians in kept.median().iterrows():
        rows = results.figures.set_index(["workload", "scheme", "mode", "metric"])["value"]
        assert [rows[workload, *key, f"median_{name}"] for name in medians.index] == pytest.approx(list(medians))


def assert_picks_follow_the_table(results):
    speeds = {
        "latency": values(results, results.lightest, "overall_latency_speedup"),
        "throughput": values(results, results.heaviest, "overall_speedup"),
    }
    picked = {"latency": [], "throughput": []}
    for recovery in (99.9, 99, 95, 80, 50):
        verdict = decide(results, Budget(recovery=recovery))
        allowed = [
            key for key in speeds["latency"] if verdict.grades[key[0]] in ("shown", "no-loss-found", "unchecked")
        ]
        for pick in verdict.picks[:2]:
            own = speeds[pick.contest.goal]
            fastest = max(allowed, key=own.get)
            gave_way = fastest in pick.ties and verdict.grades[fastest[0]] == "no-loss-found"  # to one that is shown
            assert own[pick.best] == pytest.approx(own[fastest]) or gave_way
            picked[pick.contest.goal].append(own[fastest])
    assert all(speeds == sorted(speeds) for speeds in picked.values())


@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6), machine=st.sampled_from([{"memory_gb": 8}, {"memory_gb": 5.6}, {"gpus": "9.0,80,1"}])
)
def test_under_strong_drift_the_figures_agree(tmp_path_factory, seed, machine):
    generator = np.random.default_rng(seed)
    variants = itertools.product(["baseline", *SCHEMES], ["eager", "graphs", "compiled"])
    truth = {key: math.exp(generator.normal(0, 0.2)) for key in variants}
    drift = np.exp(generator.normal(0, 0.5, 40))
    run = timed_run(
        tmp_path_factory.mktemp("drift"),
        lambda scheme, mode, round: truth[scheme, mode] * math.exp(generator.normal(0, 0.02)),
        losses={name: 10 ** generator.uniform(-3.5, -0.5) for name in SCHEMES},
        drift=lambda group: drift[group],
        schemes=SCHEMES,
        workloads=WORKLOADS,
        **machine,
    )
    results = Results(run)
    assert len(run.plan.groups) > 2
    assert_times_are_as_measured(results)
    assert_picks_follow_the_table(results)
    if "gpus" not in machine:  # there, servers run alone and drift cannot be taken out
        speedups = values(results, results.workloads[0], "overall_speedup")
        errors = [math.log(speedups[key] * truth[key]) for key in speedups]
        assert max(errors) - min(errors) < 0.1
    assert sorted(results.samples["e2el_ms"]) == sorted(ms for timed in results.evidence.blocks for ms in timed.e2el_ms)


@pytest.fixture(scope="module")
def catalogue():
    return open_run(FIRST_RELEASE / "catalogue")


@pytest.mark.parametrize("name", ["catalogue-135m", "compile-cpu-small", "flagship-1.7b", "main-360m", "search-135m"])
def test_a_published_runs_figures_agree(name):
    results = open_run(name)
    assert_times_are_as_measured(results)
    assert_picks_follow_the_table(results)


def test_an_slo_that_no_measured_request_met_is_not_passed():
    results = open_run("main-1.7b")
    assert results.samples.query("scheme == 'baseline' and mode == 'compiled'")["tpot_ms"].min() > 65
    assert ("baseline", "compiled") not in [pick.best for pick in decide(results, None, Slo(tpot_ms=65)).picks]


def test_an_interval_allows_for_another_start_and_a_tail_of_few_requests_has_none(tmp_path):
    results = Results(timed_run(tmp_path, lambda *_: 1, schemes="int8wo", modes="eager"))
    rows = results.figures.query("scheme == 'int8wo'").set_index("metric")
    assert all(1.025 < rows["high"][name] / rows["value"][name] < 1.04 for name in ("speedup", "median_e2el_ms"))
    assert rows.loc[["p90_e2el_ms", "p99_ttft_ms"], "high"].isna().all()


@pytest.mark.parametrize("slo", [None, Slo(tpot_ms=100)])
def test_at_a_recovery_of_80_the_catalogue_names_w8a8_with_its_real_gain(catalogue, slo):
    _, throughput, memory = decide(catalogue, Budget(recovery=80), slo).picks
    assert throughput.best == memory.best == ("w8a8", "compiled")
    speedup = values(catalogue, catalogue.heaviest, "speedup")["w8a8", "compiled"]
    assert throughput.gain(throughput.best, throughput.against).value == pytest.approx(speedup)


def test_an_open_scheme_is_settled_within_its_tasks_real_size():
    results = open_run("main-360m")
    advice = Advice(results).goals[1]
    assert advice.facts["May be better"].startswith("int8wo (compiled)")
    settling = f"About 75 of that task's {len(perplexity_paragraphs()):,} items would settle it: raise `limit`."
    assert Advice(results).remedy("int8wo") == settling
    pick = json.loads(verdict_json(results))["picks"][1]
    assert (pick["goal"], pick["scheme"], pick["accuracy"], pick["open"]["scheme"]) == (
        "throughput",
        "baseline",
        "shown",
        "int8wo",
    )
