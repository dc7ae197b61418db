import pytest
from helpers.made_up_runs import WORKLOADS, scores, timed_run, wobble
from quantstudy.analysis.budget import Criterion, Judgement, judge_schemes
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.verdict import decide
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.errors import OverBudgetError
from quantstudy.report.advice import advise, describe_budget
from quantstudy.report.cautions import find_cautions
from quantstudy.report.controls import verdict_controls
from quantstudy.report.summary import markdown_summary
from quantstudy.runs.records import Probe, RateSearch
from quantstudy.stages.exit_status import require_success

SMALL_LOSS = {"awq": 0.001, "int8wo": 0.001}


def results_of(folder, times, losses=SMALL_LOSS, **options):
    def seconds(scheme, mode, round):
        return wobble(scheme, round) * times.get(scheme, 1)

    settings = {"schemes": "awq, int8wo", "modes": "eager", "workloads": WORKLOADS} | options
    return Results(timed_run(folder, seconds, losses=losses, **settings))


def search(scheme, within_slo):
    """Of one probe with 60 requests, for an SLO at the 95th percentile."""
    probes = [Probe(rate=2, requests=60, within_slo=within_slo)]
    met = 2 if within_slo >= 57 else 0
    return RateSearch(scheme=scheme, mode="eager", workload="chat", saturated_rate=3, met=met, probes=probes)


def advice_of(results, slo=None):
    advice = advise(results, decide(results, results.study.accuracy_budget, slo))
    return [f"{each.headline}. {' '.join(each.details)}" for each in advice]


def test_a_clear_winner_comes_with_its_gain_and_its_cost(tmp_path):
    latency, throughput, memory = advice_of(results_of(tmp_path, {"awq": 0.5}))
    assert latency.startswith("Serve awq (eager). 2.00× (")
    assert "recovery 99.9%" in latency
    assert "Tied" not in latency
    assert throughput.startswith("Serve awq (eager)")
    assert memory.startswith("Serve awq. 2.00× smaller than baseline")
    assert "Tied with int8wo" in memory


def test_winners_that_cannot_be_told_apart_are_a_tied_set(tmp_path):
    assert "Tied with int8wo (eager)" in advice_of(results_of(tmp_path, {"awq": 0.5, "int8wo": 0.505}))[0]


def test_a_gain_within_the_noise_is_no_clear_difference(tmp_path):
    assert advice_of(results_of(tmp_path, {"awq": 0.99}))[0].startswith("No clear difference: keep the baseline")


def test_when_all_are_outside_the_budget_the_baseline_stays(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.2, "int8wo": 0.1})
    assert all(each.startswith("Keep the baseline") and "outside" in each for each in advice_of(results))


def test_with_a_failed_baseline_no_gain_is_claimed(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, failed=["baseline"])
    assert advice_of(results)[0] == (
        "awq (eager) leads, with no reference to compare with. Its gain and its cost in accuracy are unknown."
    )
    assert results.pick("latency", "speedup").empty


def test_an_undecided_scheme_is_not_chosen_and_enough_items_decide_it(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.0095, "int8wo": 0.2})
    assert advice_of(results)[0].startswith("Keep the baseline")
    assert "items would decide it" in advice_of(results)[0]
    needed = judge_schemes(results, Budget(recovery=99))["awq"].deciding.items_needed
    assert needed > 200
    for scheme, loss in [("baseline", 0), ("awq", 0.0095)]:
        results.run.save(scores(scheme, loss, items=4 * needed))
    assert judge_schemes(Results(results.run), Budget(recovery=99))["awq"].status == "within"


@pytest.mark.parametrize(("limit", "status"), [(0.01, "within"), (0.0001, "outside")])
def test_a_budget_can_limit_divergence(tmp_path, limit, status):
    assert judge_schemes(results_of(tmp_path, {}), Budget(kl=limit))["awq"].status == status


def test_fail_on_turns_the_budget_into_an_error(tmp_path):
    require_success(results_of(tmp_path, {}, {"awq": 0.2}))
    with pytest.raises(OverBudgetError, match="awq is outside"):
        require_success(results_of(tmp_path, {}, {"awq": 0.2}, accuracy_budget={"recovery": 99, "fail_on": "outside"}))


def test_throughput_is_judged_per_gpu(tmp_path):
    schemes = [{"scheme": "awq", "tensor_parallel": 1}]
    results = results_of(tmp_path, {"awq": 1.5}, gpus="9.0,80,3", schemes=schemes, tensor_parallel=3, price_per_hour=2)
    latency, throughput, _ = advice_of(results)
    assert latency.startswith("Keep the baseline")
    assert throughput.startswith("Serve awq (eager). 2.00×")
    assert list(results.pick("throughput", "cost_per_million_output_tokens")["value"]) == pytest.approx(
        [6 / 3600 / 88 * 1e6, 2 / 3600 / (88 / 1.5) * 1e6]
    )


def test_an_slo_rules_out_what_misses_it(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5})
    assert advice_of(results, Slo(ttft_ms=150))[1].startswith("Serve awq")
    assert advice_of(results, Slo(ttft_ms=1))[1].startswith("No variant qualifies")


def test_the_controls_move_the_verdict(tmp_path):
    budget, _, verdict = verdict_controls(results_of(tmp_path, {"awq": 0.5}, {"awq": 0.05, "int8wo": 0.1})).children
    assert "Serve awq" not in verdict.value
    budget.children[0].value = 93
    assert "Serve awq" in verdict.value


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"preemptions": 3}, "pre-empted"),
        ({"client_cpu_share": 0.95}, "client kept a core busy"),
        ({"other_cpu_seconds": 1}, "Other programs"),
        ({"foreign_gpu_processes": 1}, "Another process was on the GPU"),
        ({"group": 9, "seconds": 2}, "drifted"),
    ],
)
def test_a_caution_appears_only_with_its_cause(tmp_path, change, words):
    results = results_of(tmp_path, {})
    assert words not in " ".join(find_cautions(results))
    results.blocks += [block.model_copy(update=change) for block in results.blocks]
    assert words in " ".join(find_cautions(results))


def test_a_score_with_no_interval_decides_nothing(tmp_path):
    results = results_of(tmp_path, {})
    for scheme, loss in [("baseline", 0), ("awq", 2)]:
        results.run.save(scores(scheme, loss, items=1))
    assert judge_schemes(Results(results.run), Budget(recovery=99))["awq"].status == "undecided"


def test_a_baseline_that_misses_the_slo_is_not_recommended(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.2})
    assert advice_of(results, Slo(ttft_ms=150))[1].startswith("No variant qualifies")


def test_a_baseline_that_meets_the_slo_at_no_rate_is_no_tie(tmp_path):
    workloads = [{"name": "chat", "concurrency": 8, "slo": {"ttft_ms": 100, "percentile": 95}}]
    results = results_of(tmp_path, {}, schemes="awq", workloads=workloads)
    results.searches = [search("baseline", within_slo=3), search("awq", within_slo=58)]  # too few to be clear
    assert advice_of(results)[1].startswith("Serve awq (eager). baseline (eager) meets the SLO at no rate")


def test_a_task_that_the_budget_cannot_judge_is_named(tmp_path):
    results = results_of(tmp_path, {})
    for each in results.scores.values():
        each.tasks.append(each.tasks[0].model_copy(update={"task": "gsm8k", "divergence": None}))
    said = [describe_budget(results, decide(results, budget)) for budget in (Budget(kl=0.01), Budget(recovery=99))]
    assert ["every task but gsm8k" in each for each in said] == [True, False]


def test_the_summary_says_when_its_times_do_not_compare(tmp_path):
    results = results_of(tmp_path, {})
    assert "drifted" not in markdown_summary(results)
    results.blocks += [block.model_copy(update={"group": 9, "seconds": 2}) for block in results.blocks]
    assert "drifted" in markdown_summary(results)


def test_rates_from_different_nodes_come_with_a_caution(tmp_path):
    results = results_of(tmp_path, {})
    for group in results.groups:
        group.searches = [search("awq", 60)]
    assert "spans machines" not in " ".join(find_cautions(results))
    results.groups[-1].blocks[0].machine = "another"
    assert "spans machines" in " ".join(find_cautions(results))


def test_schemes_outside_the_budget_do_not_widen_an_undecided_ones_gain(tmp_path):
    def gain(folder, schemes):
        losses = {"awq": 0.0095} | dict.fromkeys(schemes, 0.2)
        results = results_of(folder, {"awq": 0.5}, losses, schemes=["awq", *schemes])
        return decide(results, results.study.accuracy_budget).picks[0].hopeful_gain

    assert gain(tmp_path / "many", ["int8wo", "int4wo", "gptq"]) == pytest.approx(gain(tmp_path / "one", []))


def test_the_items_that_would_decide_are_those_of_the_task_that_is_named():
    narrow = Criterion("text", "recovery", Interval(99.6, 98.8, 100.5), "undecided", 40, 70)
    wide = Criterion("quiz", "recovery", Interval(100, 78, 122), "undecided", 40, 19000)
    judgement = Judgement("undecided", [narrow, wide])
    assert (judgement.deciding.task, judgement.items_needed) == ("quiz", 19000)
