import itertools
import re

import pytest
from helpers import configs, made_up_runs
from helpers.made_up_runs import ENTRY, WORKLOADS, scores, timed_run, wobble
from quantstudy.analysis.accuracy import on_common_items
from quantstudy.analysis.budget import Judgement, judge, judge_scheme
from quantstudy.analysis.criteria import Criterion
from quantstudy.analysis.decision import decide
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Interval
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.errors import OverBudgetError
from quantstudy.report.advice import Advice
from quantstudy.report.cautions import find_cautions
from quantstudy.report.controls import verdict_controls
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.records import Metric, Probe, RateSearch, TaskScore, VariantKey
from quantstudy.steps import require_success

SMALL_LOSS = {"awq": 0.001, "int8wo": 0.001}
SERVER_SETTINGS = [
    {"engine_args": {"max_num_seqs": 16}},
    {"env": {"VLLM_LOGGING_LEVEL": "DEBUG"}},
    {"pipeline_parallel": 3},
]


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


def quiz(right, items=200):
    """A task of `builtin` whose first answers are right, and the rest wrong."""
    accuracy = Metric(
        name="acc",
        value=right / items,
        stderr=None,
        higher_is_better=True,
        aggregation="mean",
        numerators=[1] * right + [0] * (items - right),
        denominators=[1] * items,
    )
    names = [str(item) for item in range(items)]
    return TaskScore(task="quiz", entry=ENTRY, items=names, metrics=[accuracy], num_fewshot=0, chat_template=False)


def with_fewer_sequences(scheme):
    return {"name": "tuned", "scheme": scheme, "engine_args": {"max_num_seqs": 16}}


def advice_of(results, slo=None):
    advice = Advice(results, decide(results, results.study.accuracy_budget, slo)).goals
    return [f"{pick.headline}. {' '.join(pick.details)}" for pick in advice]


def test_a_clear_winner_comes_with_its_gain_and_its_cost(tmp_path):
    latency, throughput, memory = advice_of(results_of(tmp_path, {"awq": 0.5}))
    assert latency.startswith("Serve awq (eager).")
    assert "Gain: 2.00× (" in latency
    assert "it keeps 99.9%" in latency
    assert "Tied" not in latency
    assert throughput.startswith("Serve awq (eager)")
    assert memory.startswith("Serve awq (eager).")
    assert "Gain: 2.00× smaller in weights than baseline" in memory
    assert "Tied with: int8wo" in memory


def test_winners_that_cannot_be_told_apart_are_a_tied_set(tmp_path):
    assert "Tied with: int8wo (eager)" in advice_of(results_of(tmp_path, {"awq": 0.5, "int8wo": 0.505}))[0]


def with_a_noisy_winner(folder):
    """`awq` takes half the baseline's time, but unsteadily. `int8wo` steadily takes a little more than the baseline."""

    def seconds(scheme, mode, round):
        if scheme == "awq":
            return 0.5 * 1.7 ** (-1) ** round
        return (1.02 if scheme == "int8wo" else 1) + 0.001 * wobble(scheme, round)

    return Results(
        timed_run(folder, seconds, losses=SMALL_LOSS, schemes="awq, int8wo", modes="eager", workloads=WORKLOADS)
    )


def test_a_variant_that_any_rival_clearly_beats_is_not_tied(tmp_path):
    results = with_a_noisy_winner(tmp_path)
    pick = results.decision.picks[0]
    assert pick.contest.gain(pick.best, VariantKey("int8wo", "eager"), 3).low < 1
    assert (pick.outcome, pick.ties) == ("narrow", [])


def test_a_gain_that_may_be_luck_among_many_says_so(tmp_path):
    assert "probably better" in advice_of(with_a_noisy_winner(tmp_path / "noisy"))[0]
    assert "probably better" not in advice_of(results_of(tmp_path / "close", {"awq": 0.99}))[0]


def test_a_gain_within_the_noise_is_no_clear_difference(tmp_path):
    latency = advice_of(results_of(tmp_path, {"awq": 0.99}))[0]
    assert latency.startswith("No clear difference: serve awq (eager), or keep baseline")


def test_when_all_are_outside_the_budget_the_baseline_stays(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.2, "int8wo": 0.1})
    assert all(advice.startswith("Keep baseline") and "outside" in advice for advice in advice_of(results))


def test_with_a_failed_baseline_no_gain_is_claimed(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, failed=["baseline"])
    latency = advice_of(results)[0]
    assert latency.startswith("awq (eager) leads, with no reference to compare with.")
    assert latency.endswith("Accuracy: Not checked.")
    assert "×" not in latency
    assert results.pick("latency", "speedup").empty


def test_an_undecided_scheme_is_not_chosen_and_enough_items_decide_it(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.0095, "int8wo": 0.2})
    latency = advice_of(results)[0]
    assert latency.startswith("Keep baseline")
    assert "May be better: awq (eager): 2.00×" in latency
    needed = results.judgements(Budget(recovery=99))["awq"].deciding.items_needed
    assert needed > 200
    for scheme, loss in [("baseline", 0), ("awq", 0.0095)]:
        made_up_runs.store_scores(results.run, scores(scheme, loss, items=4 * needed))
    assert Results(results.run).judgements(Budget(recovery=99))["awq"].status == "within"


@pytest.mark.parametrize(("limit", "status"), [(0.01, "within"), (0.0001, "outside")])
def test_a_budget_can_limit_divergence(tmp_path, limit, status):
    assert results_of(tmp_path, {}).judgements(Budget(kl=limit))["awq"].status == status


@pytest.mark.parametrize(("fail_on", "recovery"), [("outside", 99.0), ("undecided", 95)])
def test_fail_on_undecided_refuses_what_is_open_and_nothing_that_is_shown(tmp_path, fail_on, recovery):
    def results(folder, **budget):
        return results_of(tmp_path / folder, {}, {"awq": 0.01}, accuracy_budget=budget)

    require_success(results("passing", recovery=recovery, fail_on=fail_on))
    with pytest.raises(OverBudgetError, match="awq is undecided"):
        require_success(results("failing", recovery=99.0, fail_on="undecided"))


def test_fail_on_turns_the_budget_into_an_error(tmp_path):
    require_success(results_of(tmp_path, {}, {"awq": 0.2}))
    with pytest.raises(OverBudgetError, match="awq is outside"):
        require_success(results_of(tmp_path, {}, {"awq": 0.2}, accuracy_budget={"recovery": 99, "fail_on": "outside"}))


def test_throughput_is_judged_per_gpu(tmp_path):
    schemes = [{"scheme": "awq", "tensor_parallel": 1}]
    results = results_of(tmp_path, {"awq": 1.5}, gpus="9.0,80,3", schemes=schemes, tensor_parallel=3, price_per_hour=2)
    latency, throughput, _ = advice_of(results)
    assert latency.startswith("Keep baseline")
    assert re.match(r"Serve awq.*Gain: 2.00×", throughput)
    assert list(results.pick("throughput", "cost_per_million_output_tokens")["value"]) == pytest.approx(
        [6 / 3600 / 88 * 1e6, 2 / 3600 / (88 / 1.5) * 1e6], rel=0.01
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
    ],
)
def test_a_caution_appears_only_with_its_cause(tmp_path, change, words):
    results = results_of(tmp_path, {})
    assert words not in " ".join(find_cautions(results))
    results.blocks += [block.model_copy(update=change) for block in results.blocks]
    assert words in " ".join(find_cautions(results))


def test_drift_between_the_starts_of_lone_servers_is_named(tmp_path):
    def cautions(name, drift):
        run = timed_run(tmp_path / name, lambda *_: 1, "8.0,80,1", drift=drift, schemes="awq")
        return " ".join(find_cautions(Results(run)))

    assert "drifted" in cautions("drifting", lambda group: 1.1**group)
    assert "drifted" not in cautions("steady", lambda group: 1)


def test_an_entry_without_scores_is_unchecked_even_as_a_twin_of_the_reference(tmp_path):
    results = results_of(tmp_path, {}, None, schemes=[with_fewer_sequences("baseline")], tasks=[])
    assert decide(results, Budget(recovery=99)).grades["tuned"] == "unchecked"


def test_a_run_that_ran_out_of_time_has_its_cautions_with_precision_off(tmp_path):
    results = results_of(tmp_path, {}, precision="off")
    assert {timing.stopped_by for timing in results.evidence.timings} == {"time"}
    assert "precision" not in " ".join(find_cautions(results))


def unscored_results(folder):
    return Results(made_up_runs.timed_run(folder, lambda *_: 1, schemes="awq", modes="eager"))


def test_a_score_with_no_interval_decides_nothing(tmp_path):
    results = unscored_results(tmp_path)
    for scheme, loss in [("baseline", 0), ("awq", 2)]:
        made_up_runs.store_scores(results.run, scores(scheme, loss, items=1))
    assert Results(results.run).judgements(Budget(recovery=99))["awq"].status == "undecided"


def test_a_baseline_that_misses_the_slo_is_not_recommended(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.2})
    assert advice_of(results, Slo(ttft_ms=150))[1].startswith("No variant qualifies")


def test_a_baseline_that_meets_the_slo_at_no_rate_is_no_tie(tmp_path):
    workloads = [{"name": "chat", "concurrency": 8, "slo": {"ttft_ms": 100, "percentile": 95}}]
    results = results_of(tmp_path, {}, schemes="awq", workloads=workloads)
    results.searches = [search("baseline", within_slo=3), search("awq", within_slo=58)]  # too few to be clear
    assert re.match(r"Serve awq.*baseline \(eager\) meets the SLO at no load", advice_of(results)[1])


def test_a_variant_whose_rate_is_not_searched_yet_keeps_the_rate_of_its_workload(tmp_path):
    workloads = [{"name": "chat", "concurrency": 8, "slo": {"ttft_ms": 5000, "percentile": 95}}]
    results = results_of(tmp_path, {}, schemes="awq", workloads=workloads)
    results.searches = [search("awq", within_slo=60)]
    picks = results.decision.picks
    assert [pick.contest.missing_slo for pick in picks] == [set()] * 3
    assert re.match(r"Keep baseline.*No rate is confirmed at this SLO", advice_of(results)[1])


def test_a_budget_without_recovery_says_what_it_cannot_judge(tmp_path):
    results = results_of(tmp_path, {})
    assert "cannot judge" in Advice(results, decide(results, Budget(kl=0.01))).budget
    assert "cannot judge" not in Advice(results, decide(results, Budget(recovery=99))).budget


@pytest.mark.parametrize(
    ("turned_wrong", "status", "grade"), [(0, "undecided", "no-loss-found"), (40, "outside", "outside")]
)
def test_a_right_or_wrong_task_beside_perplexity_counts_too(tmp_path, turned_wrong, status, grade):
    """Even with no answer changed, 200 items cannot show a recovery of 99%."""
    results = results_of(tmp_path, {"awq": 0.5})
    results.scores["baseline"].tasks.append(quiz(right=120))
    results.scores["awq"].tasks.append(quiz(right=120 - turned_wrong))
    judgement = results.judgements(Budget(recovery=99))["awq"]
    assert {criterion.task: criterion.status for criterion in judgement.criteria} == {"text": "within", "quiz": status}
    assert (judgement.status, judgement.grade) == (status, grade)
    assert advice_of(results)[0].startswith("Serve awq") == (grade == "no-loss-found")


@pytest.mark.parametrize("settings", SERVER_SETTINGS, ids=lambda settings: next(iter(settings)))
def test_entries_that_differ_only_in_server_settings_share_scores(tmp_path, settings):
    tuned = {"name": "tuned", "scheme": "awq"} | settings
    partial = {"name": "partial", "scheme": "awq", "ignore": ["layers.0"]}
    losses = {"awq": 0.2, "partial": 0.001}
    results = results_of(tmp_path, {}, losses, gpus="9.0,80,3", schemes=["awq", tuned, partial])
    assert results.plan.predicting_like("tuned") == ["awq", "tuned"]
    assert results.plan.predicting_like("partial") == ["partial"]
    assert {scores.scheme for scores in results.evidence.scores.values()} == {"baseline", "awq", "partial"}
    recoveries = results.pick("text", "recovery_word_perplexity").set_index("scheme")["value"]
    assert recoveries["tuned"] == recoveries["awq"] < recoveries["partial"]
    assert results.judgements(Budget(recovery=99))["tuned"].status == "outside"


def test_an_entry_whose_server_failed_borrows_no_scores(tmp_path):
    results = results_of(tmp_path, {}, schemes=["awq", with_fewer_sequences("awq")], failed=["tuned"])
    assert set(results.scores) == {"baseline", "awq"}


def test_of_entries_with_the_same_weights_the_faster_wins_on_memory(tmp_path):
    results = results_of(tmp_path, {"tuned": 0.5}, schemes=["awq", with_fewer_sequences("awq")])
    latency, _, memory = decide(results, Budget(recovery=99)).picks
    assert latency.best.scheme == "tuned"
    assert memory.best.scheme == "tuned"


def test_an_entry_that_predicts_like_the_reference_is_within_any_budget(tmp_path):
    results = results_of(tmp_path, {}, schemes=["awq", with_fewer_sequences("baseline")])
    judgements = results.judgements(Budget(recovery=100, kl=1e-9))
    assert judgements["tuned"].status == "within"
    assert judgements["awq"].status == "outside"


@pytest.mark.parametrize(("ours", "theirs"), [(200, 100), (100, 200)])
def test_a_scheme_is_paired_on_the_items_that_the_reference_has_too(tmp_path, ours, theirs):
    def recovery(results):
        row = results.pick("text", "recovery_word_perplexity").iloc[0]
        return [row["value"], row["low"], row["high"]]

    def scored(folder, our_items, their_items):
        run = unscored_results(folder).run
        made_up_runs.store_scores(run, scores("awq", 0.05, items=our_items))
        made_up_runs.store_scores(run, scores("baseline", 0, items=their_items))
        return Results(run)

    uneven = scored(tmp_path / "uneven", ours, theirs)
    pair = uneven.pair(uneven.scores["awq"].tasks[0])
    assert pair.ours.items == pair.reference.items == [str(item) for item in range(100)]
    assert recovery(uneven) == pytest.approx(recovery(scored(tmp_path / "even", 100, 100)))


def test_with_no_item_in_common_a_scheme_is_undecided(tmp_path):
    results = results_of(tmp_path, {})
    (task,) = results.scores["awq"].tasks
    task.items = [f"other {item}" for item in task.items]
    assert results.pair(task) is None
    assert results.judgements(Budget(recovery=99))["awq"].status == "undecided"


def test_rates_from_different_nodes_come_with_a_caution(tmp_path):
    results = results_of(tmp_path, {})
    results.searches = [search("awq", 60).model_copy(update={"group": group.number}) for group in results.plan.groups]
    assert "spans machines" not in " ".join(find_cautions(results))
    results.blocks[-1].machine = "another"
    assert "spans machines" in " ".join(find_cautions(results))


def test_schemes_outside_the_budget_do_not_widen_an_undecided_ones_gain(tmp_path):
    def gain(folder, schemes):
        losses = {"awq": 0.0095} | dict.fromkeys(schemes, 0.2)
        results = results_of(folder, {"awq": 0.5}, losses, schemes=["awq", *schemes])
        pick = results.decision.picks[0]
        return pick.gain(pick.hopeful, pick.best)

    assert gain(tmp_path / "many", ["int8wo", "int4wo", "gptq"]) == pytest.approx(gain(tmp_path / "one", []))


def test_the_task_that_is_named_as_deciding_is_one_that_can():
    narrow = Criterion("text", "recovery", Interval(99.6, 98.8, 100.5), "undecided", 40, 70)
    wide = Criterion("quiz", "recovery", Interval(100, 78, 122), "undecided", 40, 19000, can_resolve=False)
    deciding = Judgement("open", [wide, narrow]).deciding
    assert (deciding.task, deciding.items_needed) == ("text", 70)


def test_a_near_miss_that_is_far_faster_is_named_but_not_chosen(tmp_path):
    results = results_of(tmp_path, {"awq": 0.5}, {"awq": 0.0103, "int8wo": 0.2})
    latency = advice_of(results)[0]
    assert re.match(r"Keep baseline.*May be better: awq \(eager\): 2.00×", latency)


def sums(strict, flexible, **more):
    named = {"exact_match,strict-match": strict, "exact_match,flexible-extract": flexible}
    metrics = [
        made_up_runs.right_or_wrong(answers).model_copy(update={"name": name}) for name, answers in named.items()
    ]
    return made_up_runs.task_score("sums", metrics[0]).model_copy(update={"metrics": metrics} | more)


def grade_of(task, reference):
    scores = [made_up_runs.record_of([each]) for each in (task, reference)]
    return judge(*scores, Budget(recovery=95), is_finished=True).grade


RIGHT, HALF, WRONG = [1] * 400, [1, 0] * 200, [0] * 400


def test_a_task_is_judged_by_its_answers_and_not_by_their_format():
    assert grade_of(sums(WRONG, HALF), sums(WRONG, RIGHT)) == "outside"
    assert grade_of(sums(HALF, RIGHT), sums(RIGHT, RIGHT)) == "shown"
    assert grade_of(sums(HALF, RIGHT, headline="exact_match,strict-match"), sums(RIGHT, RIGHT)) == "outside"


def test_items_are_paired_only_where_they_read_the_same():
    ours, theirs = (sums(RIGHT, RIGHT, digests=[*"x" * 100, *letter * 300]) for letter in "ab")
    assert on_common_items(ours, theirs).ours.items == ours.items[:100]


def test_a_reference_that_scores_next_to_nothing_is_a_caution(tmp_path):
    run, _ = made_up_runs.empty_run(tmp_path, schemes=[])
    made_up_runs.store_scores(
        run, made_up_runs.scores("baseline", 0).model_copy(update={"tasks": [sums(WRONG, WRONG)]})
    )
    assert any("scores only 0% on `sums`" in caution for caution in find_cautions(Results(run)))


@pytest.mark.parametrize(("config", "cache"), [(configs.LATENT_16B, "fp8"), (configs.LLAMA_8B, "turboquant_k8v4")])
def test_a_cache_that_prompts_do_not_read_is_judged_only_by_generated_answers(tmp_path, config, cache):
    entry = {"name": "cached", "kv_cache_dtype": cache}
    configs.write_config(tmp_path / "model", config)
    names = map(str, itertools.count())

    def grade(answers, **more):
        run, _ = made_up_runs.empty_run(tmp_path, "H100", schemes=[entry], limit=400, name=next(names))
        for name, task in {"baseline": sums(RIGHT, RIGHT, **more), "cached": sums(answers, answers, **more)}.items():
            made_up_runs.store_scores(run, made_up_runs.scores(name, 0, 400).model_copy(update={"tasks": [task]}))
        return judge_scheme("cached", Evidence(run), Budget(recovery=95)).grade

    assert [grade(RIGHT), grade(HALF), grade(RIGHT, answer_tokens=20)] == ["unchecked", "outside", "shown"]


def test_prefill_speed_counts_only_the_tokens_that_were_computed(tmp_path):
    def prefill(cached_tokens):
        run, _ = made_up_runs.empty_run(tmp_path / str(cached_tokens), schemes=[], modes="eager")
        blocks = [made_up_runs.block("baseline", "eager", 1, round, cached_tokens=cached_tokens) for round in range(6)]
        made_up_runs.store_group(run, run.plan.groups[0], [made_up_runs.outcome("baseline", "eager")], blocks)
        return Results(run).pick("latency", "prefill_throughput")["value"].item()

    assert [prefill(0), prefill(20)] == pytest.approx([30 / 0.2, 10 / 0.2])
