"""From a rate that was offered and held to a bill."""

import itertools
import json
import math

import numpy as np
import pytest
from helpers.made_up_runs import block, timed_run
from helpers.simulated_servers import CPU, GPU, KEY, searched, true_rate
from hypothesis import given, settings
from hypothesis import strategies as st
from quantstudy.analysis.capacity import attainment, confirmation
from quantstudy.analysis.decision import decide
from quantstudy.analysis.frames import Results
from quantstudy.config.workloads import Slo, WorkloadEntry
from quantstudy.data.traces import busy_period, spread
from quantstudy.paths import REPORTS
from quantstudy.report.summary import markdown_summary, verdict_json
from quantstudy.runs.records import Probe, VariantKey
from quantstudy.speed.search import RateFinder

BILL = {"schemes": "int8wo", "modes": "eager", "target_rate": 500, "price_per_hour": 1.5}
SLOTS = GPU["fixed slots"]
SLO = {"ttft_ms": SLOTS.slo[0], "tpot_ms": SLOTS.slo[1]}


def cost_pick(results):
    return next(pick for pick in json.loads(verdict_json(results))["picks"] if pick["goal"] == "cost")


def searched_run(folder, slo=SLO):
    """In which int8wo has twice the baseline's slots."""
    run = timed_run(folder, lambda *_: 0.2, losses={}, slo=slo, workloads=[{"name": "chat"}], **BILL)
    for scheme, kind in {"baseline": SLOTS, "int8wo": SLOTS._replace(slots=256)}.items():
        search, *_ = searched(kind, False, 0, bool(slo), VariantKey(scheme, "eager"))
        run.add(search.model_copy(update={"group": 1}))
    return Results(run)


@pytest.fixture(scope="module")
def billed(tmp_path_factory):
    return searched_run(tmp_path_factory.mktemp("billed"))


@pytest.mark.parametrize("is_bursty", [False, True])
@pytest.mark.parametrize("kind", [GPU["continuous batching"], CPU["continuous batching"]], ids=["GPU", "CPU"])
def test_a_confirmed_rate_is_below_the_true_one_and_near_it(kind, is_bursty):
    held = [searched(kind, is_bursty, seed)[1] for seed in range(30)]
    shares = np.array([own.rate / true_rate(kind, is_bursty, 20_000) for own in held if own])
    assert len(shares) >= 15
    assert (shares > 1).sum() <= 2
    assert np.median(shares) > (0.8 if kind in GPU.values() else 0.65)


def test_the_bill_is_for_the_confirmed_rate_and_the_saving_comes_from_the_curves(billed):
    pick = cost_pick(billed)
    held = pick["confirmed"]
    assert (pick["scheme"], pick["replicas"]) == ("int8wo", math.ceil(500 / held["rate"]))
    assert pick["cost_per_hour"] == 1.5 * pick["replicas"]
    assert held["requests"] == round(held["rate"] * held["duration"])
    assert held["confirmed_attainment"]["low"] >= 0.95
    assert pick["gain"]["low"] < 2.03 < pick["gain"]["high"] < 2.5
    assert f"Replicas: {pick['replicas']}, at" in markdown_summary(billed)


def test_without_an_slo_the_bill_is_for_a_bounded_queue(tmp_path):
    pick = cost_pick(searched_run(tmp_path, slo=None))
    assert 85 < pick["confirmed"]["rate"] < 100  # 256 slots, for 128 tokens of 20 ms
    assert "with a bounded queue" in " ".join(pick["details"])


def test_a_closed_loop_shows_no_capacity(tmp_path):
    load = [{"name": "load", "concurrency": 6}]
    slo = {"ttft_ms": 5000, "search": False}
    run = timed_run(tmp_path, lambda scheme, *_: 1 + (scheme == "baseline"), losses={}, workloads=load, slo=slo, **BILL)
    pick = cost_pick(Results(run))
    assert (pick["scheme"], pick["replicas"], pick["cost_per_hour"], pick["confirmed"]) == ("int8wo", None, None, None)
    assert "no replicas are counted. For a count, run the study with a search" in " ".join(pick["details"])
    assert not {"replicas", "cost_per_hour"} & set(Results(run).figures["metric"])


def test_an_overloaded_server_is_not_credited_with_the_rate_that_it_was_offered(tmp_path):
    def overload(record):
        for timed in getattr(record, "blocks", []):
            timed.rate, timed.seconds = 10, 3
            timed.ttft_ms = [100.0] * 12
            timed.e2el_ms = [150.0 * place for place in range(1, 13)]

    settings = BILL | {"target_rate": 50, "workloads": [{"name": "load", "rate": 10}]}
    slo = {"ttft_ms": 5000, "search": False}
    results = Results(timed_run(tmp_path, lambda *_: 1, losses={}, edit=overload, slo=slo, **settings))
    (capacities,) = results.capacities()
    assert [capacity.rate for capacity in capacities.values()] == [4, 4]
    assert cost_pick(results)["replicas"] is None
    assert "Replicas" not in markdown_summary(results)


def test_the_stored_flagship_claims_no_capacity():
    summary = markdown_summary(Results(REPORTS / "flagship-1.7b"))
    assert "No rate is confirmed at this SLO, so no replicas are counted." in summary
    assert "One server" not in summary


def test_no_order_of_workloads_or_schemes_changes_a_pick_or_the_bill(tmp_path):
    loads = [
        {"name": name, "concurrency": 8, "input_tokens": size} for name, size in [("a", 900), ("b", 30), ("c", 31)]
    ]
    times = {"baseline": 3, "int8wo": 2, "awq": 2, "a": 1, "b": 10, "c": 2}
    found = set()

    def stretch(record):
        for timed in getattr(record, "blocks", []):
            timed.seconds *= times[timed.workload]

    orders = itertools.product(itertools.permutations(loads), ["awq, int8wo", "int8wo, awq"])
    for number, (workloads, schemes) in enumerate(orders):
        settings = BILL | {"schemes": schemes, "workloads": list(workloads)}
        run = timed_run(tmp_path / str(number), lambda scheme, *_: times[scheme], losses={}, edit=stretch, **settings)
        picks = Results(run).decision.picks
        rate = round(picks[-1].contest.capacities[picks[-1].best].rate, 9)
        found.add((*((pick.contest.goal, pick.best) for pick in picks), rate))
    ((*_, (goal, _), rate),) = found
    assert (goal, rate) == ("cost", 0.4)  # at `b`, whose 8 requests take 20 s


LIMITS = st.tuples(
    st.sampled_from([25, 100, 500, 2000]), st.sampled_from([20.5, 40, 80]), st.sampled_from([90, 95, 99])
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(LIMITS, LIMITS, st.integers(1, 2000), st.integers(0, 500))
def test_a_stricter_slo_or_a_higher_target_never_lowers_the_bill(billed, one, other, target, more):
    def bills(ttft_ms, tpot_ms, percentile, target):
        (found,) = billed.capacities(Slo(ttft_ms=ttft_ms, tpot_ms=tpot_ms, percentile=percentile))
        return np.array([found[key].replicas(target) if key in found else math.inf for key in billed.measured])

    stricter = min(one[0], other[0]), min(one[1], other[1]), max(one[2], other[2])
    assert all(bills(*stricter, target + more) >= bills(*one, target))


def test_a_moved_slo_has_no_confirmation(billed):
    pick = decide(billed, billed.study.accuracy_budget, Slo(ttft_ms=400)).picks[-1]
    assert [own.confirmation for own in pick.contest.capacities.values()] == [None, None]
    assert pick.contest.replicas == {}


def test_misses_in_one_run_count_for_less_evidence_than_scattered_ones():
    def lowest(late):
        ttft = np.where(np.isin(np.arange(2000), late), math.inf, 1).tolist()
        probe = Probe(rate=1, requests=2000, within_slo=1950, ttft_ms=ttft, tpot_ms=[1] * 2000)
        return attainment(Probe.model_validate_json(probe.model_dump_json()), Slo(ttft_ms=500)).low

    assert lowest(range(50)) < 0.95 < lowest(range(0, 2000, 40))


@pytest.mark.parametrize(
    ("fault", "attempts"), [({"late_ms": 200}, 0), ({"unserved": [0]}, 1), ({"unserved": list(range(0, 59, 2))}, 0)]
)
def test_a_late_client_voids_its_probe_and_unserved_requests_are_misses(fault, attempts):
    def serve(load, round):
        own = fault if load.rate else {}
        lost = [start + place for start in range(0, load.requests - 59, 60) for place in own.get("unserved", [])]
        return block(*KEY, 0.1, round, requests=load.requests - len(lost), **own | {"unserved": lost})

    (workload,) = WorkloadEntry(name="chat").sweep(Slo(ttft_ms=500))
    search = RateFinder(KEY, workload, serve, 600, None)
    list(search.steps(8))
    assert sum(probe.confirms for probe in search.record.probes) == attempts
    assert bool(confirmation(search.record, workload.slo)) == bool(attempts)
    assert search.record.probes[0].is_void == ("late_ms" in fault)


@pytest.mark.parametrize("begins", [0, 1500, 3300])
def test_the_busy_period_is_found_wherever_it_lies(begins):
    times = np.sort([*np.arange(0, 3600, 2.0), *np.arange(begins, begins + 300, 0.1)])
    busy = busy_period(spread(times))
    assert busy.rate == pytest.approx(10.5, rel=0.01)
    assert busy.began == pytest.approx(begins, abs=3)


def test_equal_times_are_spread_over_the_step_that_follows():
    times = spread(np.repeat([0, 3, 6], 15))
    assert len(set(times)) == 45
    assert np.bincount((times // 3).astype(int)).tolist() == [15, 15, 15]
