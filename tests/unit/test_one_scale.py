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
from quantstudy.api import Results, open_run, tables
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.data.builtin import perplexity_paragraphs
from quantstudy.report.advice import Advice
from quantstudy.report.summary import verdict_json

SCHEMES = ["int8wo", "int4wo", "w8a8", "w4a16", "bnb-nf4", "fp8"]
# Each speedup, the figure that it compares, and the power of their ratio that gives it.
COMPARED = [
    ("speedup", "output_throughput", 1),
    ("latency_speedup", "median_e2el_ms", -1),
    ("prefill_speedup", "median_ttft_ms", -1),
    ("prefill_speedup", "prefill_throughput", 1),
    ("decode_speedup", "median_tpot_ms", -1),
    ("decode_speedup", "decode_throughput", 1),
]


def values(results, workload, metric):
    return results.pick(workload.name, metric).set_index(["scheme", "mode"])["value"].to_dict()


def assert_ratios_are_the_speedups(results):
    compared = 0
    for workload in results.workloads:
        alone = [("speedup", "median_e2el_ms", -1)] if workload.is_single_user else []
        for speedup, metric, power in COMPARED + alone:
            figures = values(results, workload, metric)
            for (scheme, mode), shown in values(results, workload, speedup).items():
                assert (figures[scheme, mode] / figures["baseline", mode]) ** power == pytest.approx(shown, rel=1e-6)
                compared += 1
        throughputs = values(results, workload, "output_throughput")
        for (scheme, mode), shown in values(results, workload, "compile_speedup").items():
            before = throughputs[scheme, "graphs" if results.machine.gpus else "eager"]
            assert throughputs[scheme, mode] / before == pytest.approx(shown, rel=1e-6)
    assert compared


def assert_picks_follow_the_table(results):
    times = values(results, results.lightest, "median_e2el_ms")
    speeds = {
        "latency": {key: 1 / time for key, time in times.items()},
        "throughput": values(results, results.heaviest, "output_throughput"),
    }
    picked = {"latency": [], "throughput": []}
    for recovery in (99.9, 99, 95, 80, 50):
        verdict = decide(results, Budget(recovery=recovery))
        allowed = [key for key in times if verdict.grades[key[0]] in ("shown", "no-loss-found", "unchecked")]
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
    assert_ratios_are_the_speedups(results)
    assert_picks_follow_the_table(results)
    if "gpus" not in machine:  # there, servers run alone and drift cannot be taken out
        times = values(results, results.workloads[0], "median_e2el_ms")
        errors = [math.log(times[key] / truth[key]) for key in times]
        assert max(errors) - min(errors) < 0.1
    assert sorted(results.samples["e2el_ms"]) == sorted(ms for timed in results.evidence.blocks for ms in timed.e2el_ms)


@pytest.fixture(scope="module")
def catalogue():
    return open_run(FIRST_RELEASE / "catalogue")


@pytest.mark.parametrize("name", ["catalogue-135m", "compile-cpu-small", "flagship-1.7b", "main-360m", "search-135m"])
def test_a_published_runs_figures_agree(name):
    results = open_run(name)
    assert_ratios_are_the_speedups(results)
    assert_picks_follow_the_table(results)
    table = tables.overview_table(results).set_index(["scheme", "mode"])
    for before, column in itertools.pairwise(table.columns):
        if column.endswith("speedup"):
            fastest = max if before.endswith("tokens/s") else min
            for (scheme, mode), cell in table[column].items():
                if hasattr(cell, "number"):
                    ratio = table[before][scheme, mode].number / fastest(
                        own.number for own in table[before]["baseline"]
                    )
                    assert cell.number == pytest.approx(ratio if before.endswith("tokens/s") else 1 / ratio)


def test_the_pareto_chart_has_the_tables_order(catalogue):
    workload = catalogue.heaviest
    drawn = catalogue.speedups(workload)[1].set_index(["scheme", "mode"])["value"].to_dict()
    shown = values(catalogue, workload, "output_throughput")
    assert sorted(drawn, key=drawn.get) == sorted(shown, key=shown.get)


@pytest.mark.parametrize("slo", [None, Slo(tpot_ms=25)])
def test_at_a_recovery_of_80_the_catalogue_names_w8a8_with_its_real_gain(catalogue, slo):
    _, throughput, memory = decide(catalogue, Budget(recovery=80), slo).picks
    assert throughput.best == memory.best == ("w8a8", "compiled")
    speedup = values(catalogue, catalogue.heaviest, "speedup")["w8a8", "compiled"]
    assert throughput.gain(throughput.best, throughput.against).value == pytest.approx(speedup)


def test_an_open_scheme_is_settled_within_its_tasks_real_size():
    results = open_run("main-360m")
    advice = Advice(results).goals[1]
    assert advice.facts["Still open"].startswith("int8wo (compiled).")
    assert (
        f"About 75 of that task's {len(perplexity_paragraphs()):,} items would settle it: raise `limit`."
        in advice.facts["Still open"]
    )
    pick = json.loads(verdict_json(results))["picks"][1]
    assert (pick["goal"], pick["scheme"], pick["accuracy"], pick["open"]["scheme"]) == (
        "throughput",
        "baseline",
        "shown",
        "int8wo",
    )
