"""`limit: auto`, the grades, the race, and where timing goes."""

import math

import numpy as np
import pytest
from helpers import configs
from helpers.made_up_runs import (
    JUDGED,
    WORKLOADS,
    block,
    empty_run,
    outcome,
    record_of,
    reopened,
    right_or_wrong,
    scores,
    simulate_auto,
    store_group,
    store_scores,
    task_score,
    timed_run,
    wobble,
)
from quantstudy.analysis.budget import judge
from quantstudy.analysis.frames import Results
from quantstudy.analysis.looks import GrowingTask, next_step, step_ahead
from quantstudy.analysis.missing import missing
from quantstudy.config.loader import check_study
from quantstudy.config.tasks import Budget
from quantstudy.errors import BadInputError
from quantstudy.runs.records import TimedRounds, VariantKey

ALLOWED = -math.log(0.99)  # nats a word
STUDY = check_study({"model": "any", "accuracy_seconds": 100})
TEXT, QUIZ = GrowingTask("text", [400], "perplexity"), GrowingTask("quiz", [300], "generation")


def text(loss, items=16, seconds=0):
    return scores("baseline" if not loss else "awq", loss, items).tasks[0].model_copy(update={"seconds": seconds})


def quiz(items=32, lost=0, gained=0, seconds=0):
    """The reference gets the first half right."""
    half = items // 2
    answers = [0] * lost + [1] * (half - lost) + [1] * gained + [0] * (half - gained)
    return task_score("quiz", right_or_wrong(answers), seconds=seconds)


@pytest.fixture
def model(tmp_path):
    return configs.write_config(tmp_path / "model", configs.SMOL_135M)


@pytest.mark.parametrize(("loss", "least", "most"), [(1.01 * ALLOWED, 0, 0.05), (ALLOWED / 2, 0.9, 1)])
def test_stopping_when_decided_keeps_its_error_rate_and_its_power(loss, least, most):
    generator = np.random.default_rng(0)
    grades = [simulate_auto(loss, generator, items=1000)[0] for _ in range(200)]
    assert least <= grades.count("shown") / len(grades) <= most


@pytest.mark.parametrize(
    ("task", "limits"),
    [
        (TEXT, [16, 32, 64, 128, 256, 400]),
        (GrowingTask("few", [5]), [5]),
        (GrowingTask("group", [9, 4] * 8), [2, 4, 9]),
    ],
)
def test_the_looks_double_and_end_with_every_item(task, limits):
    assert task.limits == limits


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([], ("text", 16)),
        ([text(0.2)], None),
        ([text(0.0099)], ("text", 32)),
        ([text(0.0099, seconds=30)], ("quiz", 32)),
        ([text(0.001)], ("quiz", 32)),
        ([text(0.001), quiz(seconds=40)], ("quiz", 64)),
        ([text(0.001), quiz(seconds=60)], None),
        ([text(0.0099), quiz(lost=14)], None),
    ],
    ids=[
        "cheap-first",
        "outside",
        "open",
        "leaves-time",
        "decided",
        "only-the-open",
        "out-of-time",
        "outside-elsewhere",
    ],
)
def test_the_next_step_goes_where_it_can_decide(ours, expected):
    reference = record_of([text(0), quiz()])
    step = next_step([QUIZ, TEXT], record_of(ours), reference, STUDY, reference_is_up=True)
    assert (step and (step.task.name, step.limit)) == expected


def test_a_reference_that_is_down_sets_the_limit_and_so_goes_ahead():
    reference = record_of([text(0, seconds=1)])
    assert next_step([TEXT], record_of([text(0.0099)]), reference, STUDY, reference_is_up=False) is None
    assert step_ahead([TEXT], reference, STUDY).limit == 32
    assert step_ahead([TEXT], record_of([text(0, seconds=60)]), STUDY) is None


@pytest.mark.parametrize(
    ("ours", "is_finished", "grade"),
    [
        ([text(0.001, 200), quiz(300)], True, "no-loss-found"),
        ([text(0.001, 200), quiz(300)], False, "open"),
        ([text(0.001, 200), quiz(3000)], True, "shown"),
        ([text(0.0095, 200), quiz(3000)], True, "no-loss-found"),
        ([text(0.0099, 200), quiz(300)], True, "open"),
        ([text(0.0099, 200), quiz(300, gained=20)], True, "open"),
        ([text(0.001, 200), quiz(300, lost=6)], True, "open"),
        ([text(0.001, 200), quiz(300, lost=30)], True, "outside"),
    ],
    ids=[
        "small-task",
        "unfinished",
        "large-task",
        "large-resolves",
        "nothing-resolves",
        "lucky-small",
        "clear-loss",
        "ruled-out",
    ],
)
def test_a_small_task_can_rule_a_scheme_out_but_does_not_block_it(ours, is_finished, grade):
    reference = record_of([text(0, 200), quiz(len(ours[1].items))])
    judgement = judge(record_of(ours), reference, Budget(recovery=99), is_finished)
    assert judgement.grade == grade
    assert judgement.status == {"shown": "within", "outside": "outside"}.get(grade, "undecided")


@pytest.mark.parametrize("settings", [{"schemes": []}, {"accuracy_budget": None}])
def test_with_nothing_to_decide_auto_takes_a_plain_sample(model, settings):
    plan = configs.plan_for(model, **settings)
    assert (plan.study.limit, *map(plan.limit_of, plan.tasks)) == ("auto", 32, 200)


@pytest.mark.parametrize(("changes", "started"), [({}, []), ({"accuracy_seconds": 900}, ["baseline", "int8wo"])])
def test_more_time_goes_only_to_the_scheme_that_is_open(tmp_path, changes, started):
    study = {"schemes": ["int8wo", "int4wo"], "modes": "eager", "limit": "auto", "workloads": [], "name": "run"}
    study |= JUDGED
    timed_run(tmp_path, None, losses={"int8wo": 0.0099, "int4wo": 0.2}, **study)
    plan = reopened(configs.plan_for(str(tmp_path / "model"), output_dir=str(tmp_path), **study | changes)).plan
    assert [name for group in plan.groups for name in group.schemes] == started
    assert not (tmp_path / ".earlier").exists()


@pytest.mark.parametrize(
    ("flags", "settings", "is_added"),
    [
        (["avx2"], {}, True),
        (["avx2", "avx512f", "avx512_bf16"], {}, False),
        (["avx2"], {"fair_baseline": False}, False),
        (["avx2"], {"dtype": "float32"}, False),
        (["avx2"], {"workloads": []}, False),
    ],
)
def test_float32_competes_where_bfloat16_is_emulated(model, flags, settings, is_added):
    machine = configs.cpu().model_copy(update={"cpu_flags": flags})
    plan = configs.plan_for(model, machine, **{"fair_baseline": True, "schemes": ["int8wo"]} | settings)
    added = [(variant.dtype, variant.status) for variant in plan.variants if variant.scheme == "float32"]
    assert added == ([("float32", "ready")] * 2 if is_added else [])


@pytest.mark.parametrize("settings", [{}, {"gpus": "9.0,80,1"}, {"executor": "ray"}])
def test_a_race_scores_all_in_their_deployed_mode_before_it_times_any(tmp_path, settings):
    run, plan = empty_run(tmp_path, schemes=["int8wo", "int4wo"], race=True, **settings)
    scoring = [group for group in plan.groups if not group.timed]
    assert scoring == plan.groups[: len(scoring)]
    deployed = {(name, "compiled") for name in plan.cache_keys.schemes}
    assert {key for group in scoring for key in group.variants} == deployed | {plan.ready_variants[0]}  # as a check
    for scheme, loss in {"baseline": 0, "int8wo": 0.001, "int4wo": 0.2}.items():
        store_scores(run, scores(scheme, loss))
    later = list(map(missing(plan, run).part_of, plan.groups[len(scoring) :]))
    assert {name for group in later for name in group.schemes} == {"baseline", "int8wo"}
    assert ("int8wo", "compiled") in {key for group in later for key in group.timed.get("latency", [])}


def test_if_every_scheme_loses_the_race_the_reference_is_still_timed_once(tmp_path):
    run, plan = empty_run(tmp_path, schemes=["int8wo", "int4wo"], race=True)
    for scheme, loss in {"baseline": 0, "int8wo": 0.2, "int4wo": 0.2}.items():
        store_scores(run, scores(scheme, loss))
    first, last = (group for group in plan.groups if group.timed)
    keys = missing(plan, run).part_of(first).timed["latency"]
    assert keys == [("baseline", "eager"), ("baseline", "compiled")]
    blocks = [block(*key, 1, round, first.number) for key in keys for round in range(6)]
    store_group(run, first, [outcome(*key) for key in keys], blocks)
    assert missing(plan, run).part_of(last).variants == []


def test_a_losers_rows_say_that_it_was_dropped(tmp_path):
    def leave_untimed(record):
        if isinstance(record, TimedRounds):
            record.blocks = [block for block in record.blocks if block.scheme == "baseline"]

    run = timed_run(tmp_path, lambda *_: 1, losses={"int4wo": 0.2}, schemes=["int4wo"], race=True, edit=leave_untimed)
    rows = Results(run).variants.query("scheme == 'int4wo'")
    assert list(rows["status"]) == ["dropped"] * 2
    assert all("outside the accuracy budget" in reason for reason in rows["reason"])


def test_a_race_needs_a_budget():
    with pytest.raises(BadInputError, match="needs `tasks` and an `accuracy_budget`"):
        check_study({"model": "any", "race": True, "tasks": []})


@pytest.mark.parametrize(
    ("grades", "leaving"),
    [
        ({"awq": "shown", "gptq": "shown", "fp8": "shown"}, ["fp8"]),
        ({"awq": "open", "gptq": "outside", "fp8": "shown"}, ["gptq"]),
    ],
)
def test_timing_goes_on_only_for_what_could_still_win(model, grades, leaving):
    plan = configs.plan_for(model, schemes=list(grades), modes="eager", control=True)
    times = {"baseline": 1, "control": 1, "awq": 0.5, "gptq": 0.505, "fp8": 0.8}
    blocks = [block(name, "eager", times[name] * wobble(name, round), round) for name in times for round in range(10)]
    keys = [VariantKey(name, "eager") for name in times]
    left = missing(plan, None)
    left.grades = grades
    assert [key.scheme for key in left.cannot_win(keys, plan.workloads[0], blocks)] == leaving


def test_a_scheme_that_was_ruled_out_at_once_is_not_shown_by_a_looser_budget():
    reference = record_of([text(0), quiz()])
    assert judge(record_of([text(0.1)]), reference, Budget(recovery=99), is_finished=True).grade == "outside"
    assert judge(record_of([text(0.1)]), reference, Budget(recovery=70), is_finished=True).grade == "open"


def test_no_scheme_is_finished_while_the_reference_is_not(tmp_path):
    run, _ = empty_run(tmp_path, schemes=["int8wo"], limit="auto")
    store_scores(run, scores("int8wo", 0.001))
    for has_ended, grade in [(False, "open"), (True, "shown")]:
        store_scores(run, scores("baseline", 0), has_ended)
        assert missing(run.plan, run).grades["int8wo"] == grade


def test_a_race_searches_no_rate_before_it_has_scored(model):
    plan = configs.plan_for(model, schemes=["int4wo"], race=True, slo={"ttft_ms": 500})
    assert [group.only_scores for group in plan.groups] == [not group.timed for group in plan.groups] == [True, False]


@pytest.mark.parametrize(("recovery", "started"), [(98, []), (70, ["baseline", "int4wo"])])
def test_a_variant_that_left_the_timing_goes_on_when_the_budget_lets_it_win(tmp_path, recovery, started):
    study = {"schemes": ["int4wo"], "modes": "eager", "workloads": WORKLOADS[:1], "name": "run", "rounds": 6}

    def settle(record):
        if isinstance(record, TimedRounds):
            record.settled, record.stopped_by = [VariantKey("int4wo", "eager")], "decided"

    timed_run(tmp_path, lambda name, *_: 1 if name == "baseline" else 0.5, losses={"int4wo": 0.2}, edit=settle, **study)
    study |= JUDGED | {"output_dir": str(tmp_path), "accuracy_budget": {"recovery": recovery}}
    plan = reopened(configs.plan_for(str(tmp_path / "model"), **study)).plan
    assert [name for group in plan.groups for name in group.schemes] == started


def test_float32_is_skipped_where_it_would_keep_the_others_from_taking_turns(model):
    machine = configs.cpu().model_copy(update={"cpu_flags": ["avx2"]})
    settings = {"schemes": ["int8wo"], "modes": "eager"}
    sizes = np.arange(4, 9, 0.2).tolist()
    plans = [configs.plan_for(model, machine, memory_gb=size, fair_baseline=True, **settings) for size in sizes]
    alone = [configs.plan_for(model, machine, memory_gb=size, fair_baseline=False, **settings) for size in sizes]
    assert [plan.groups[0].variants for plan in plans] == [plan.groups[0].variants for plan in alone]
    assert {plan.variants[-1].status for plan in plans} == {"ready", "skipped"}
