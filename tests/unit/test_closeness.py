"""The rule by which KL on own answers, its slices, the behaviours and the tasks give a grade."""

import numpy as np
import pytest
from helpers.logs import WEATHER
from helpers.made_up_answers import STUDY, next_look, own_score, simulate, sliced
from helpers.made_up_runs import record_of, right_or_wrong, task_score
from quantstudy.accuracy.answers import Call, Reply, behaviours_of
from quantstudy.analysis.budget import judge
from quantstudy.analysis.closeness import slice_counts, slice_kl
from quantstudy.config.tasks import Budget
from quantstudy.data.requests import Prompt

REQUESTS = sliced(4)


def score_of(first_kl, other_kl, count=200, **more):
    means = np.array([first_kl if item.slices == ("0",) else other_kl for item in REQUESTS.items[:count]])
    return own_score(REQUESTS, means * np.random.default_rng(0).uniform(0.8, 1.2, count), **more)


def quiz(right):
    return task_score("quiz", right_or_wrong([1] * right + [0] * (2000 - right)))


def judged(score, right=None, budget=STUDY.accuracy_budget):
    ours, theirs = ([quiz(count)] * (right is not None) for count in (right or 0, 1500))
    return judge(record_of([score, *ours]), record_of([score, *theirs]), budget, is_finished=True)


@pytest.mark.parametrize(
    ("first_kl", "other_kl", "right", "expected"),
    [
        (0.005, 0.005, None, ("near-identical", "shown")),
        (0.005, 0.005, 1200, ("near-identical", "outside")),
        (0.05, 0.05, None, ("changed", "open")),
        (0.05, 0.05, 1500, ("changed", "shown")),
        (0.05, 0.05, 1200, ("changed", "outside")),
        (0.05, 0.002, None, ("changed", "open")),
        (0.2, 0.002, 1500, ("outside", "outside")),
        (0.2, 0.2, 1500, ("outside", "outside")),
    ],
)
def test_the_bands(first_kl, other_kl, right, expected):
    judgement = judged(score_of(first_kl, other_kl), right)
    assert (judgement.closeness, judgement.grade) == expected


@pytest.mark.parametrize(("recovery", "grade"), [(95, "shown"), (99, "shown"), (99.9, "open"), (100, "open")])
def test_closeness_stands_in_for_no_more_than_the_default_recovery(recovery, grade):
    budget = STUDY.accuracy_budget.model_copy(update={"recovery": recovery})
    assert judged(score_of(0.005, 0.005), 1499, budget).grade == grade


def test_a_slice_is_sampled_more_often_than_its_share_and_weighed_by_it():
    score = score_of(0.2, 0.01, count=80)
    assert slice_counts(score)["0"] == 20
    assert slice_kl(score).value == pytest.approx(0.1 * 0.2 + 0.9 * 0.01, rel=0.05)
    assert judged(score, 1500).deciding.slice == "0"


def test_nothing_passes_before_each_major_slice_has_its_conversations():
    assert [judged(score_of(0.001, 0.001, count)).lacks for count in (79, 80)] == ["conversations", None]


def test_a_behaviour_is_held_against_the_references_own():
    faults = {"tool_call_agreement": [number % 3 == 0 for number in range(200)]}
    other_draw = {"tool_call_agreement": [number % 3 == 1 for number in range(200)]}
    assert judged(score_of(0.001, 0.001, faults=faults, reference_faults=other_draw)).grade == "shown"
    judgement = judged(score_of(0.001, 0.001, faults=faults))
    assert (judgement.grade, judgement.deciding.measure) == ("outside", "tool_call_agreement")


def test_a_scheme_that_never_generated_does_not_pass_under_a_looser_budget():
    score = score_of(0.2, 0.2)
    score.own.behaviours = {}
    looser = STUDY.model_copy(update={"accuracy_budget": Budget(kl=0.5)})
    assert judged(score, budget=looser.accuracy_budget).grade == "open"
    assert (next_look(sliced(1), score, looser), next_look(sliced(1), score, STUDY)) == (200, None)


@pytest.mark.parametrize(
    ("slices", "first_kl", "other_kl", "wrong"),
    [(1, 0.102, 0, "passes"), (8, 0.102, 0.005, "passes"), (8, 0.05, 0.05, "outside")],
)
def test_stopping_early_is_seldom_wrong(slices, first_kl, other_kl, wrong):
    generator = np.random.default_rng(0)
    outcomes = [simulate(slices, first_kl, other_kl, generator, 0.5)[0] for _ in range(20)]
    assert outcomes.count(wrong) <= 1


def reply(*calls, content="", tokens=range(40)):
    calls = [Call(name=name, arguments=arguments) for name, arguments in calls]
    return Reply(refusal=None, token_ids=list(tokens), content=content, calls=calls, is_finished=True)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (reply(("get_weather", '{ "town":"oslo" }')), (True, True, True)),
        (reply(("get_weather", '{"town": "Rome"}')), (True, True, False)),
        (reply(("get_weather", '{"town": 3}')), (True, False, False)),
        (reply(("get_weather", '{"town": "Os')), (True, False, False)),
        (reply(("get_time", "{}")), (False, False, False)),
        (reply(content="<tool_call>"), (False, True, False)),
    ],
)
def test_a_tool_call(ours, expected):
    first = reply(("get_weather", '{"town": "Oslo"}'))
    found = behaviours_of(ours, Prompt([], options={"tools": [WEATHER]}), first, parses_calls=True)
    assert (found["tool_call_agreement"], found["valid_call_rate"], found["tool_argument_agreement"]) == expected


def test_json_and_loops():
    wanted = {"type": "json_schema", "json_schema": {"schema": WEATHER["function"]["parameters"]}}
    prompt = Prompt([], options={"response_format": wanted})
    answers = [reply(content='{"town": "Oslo"}'), reply(content="{}"), reply(content="{", tokens=[1, 2, 3] * 20)]
    found = [behaviours_of(answer, prompt, answer, parses_calls=True) for answer in answers]
    assert [(own["valid_json_rate"], own["loop_rate"]) for own in found] == [
        (True, False),
        (False, False),
        (False, True),
    ]
