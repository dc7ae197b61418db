"""No part of a page contradicts another, on generated runs and on the published ones."""

import re

import pytest
from helpers.made_up_runs import WORKLOADS, timed_run, wobble
from hypothesis import given, settings
from hypothesis import strategies as st
from quantstudy.analysis.frames import Results
from quantstudy.api import open_run
from quantstudy.report import joint, plots, sections
from quantstudy.report.advice import Advice, describe_scheme
from quantstudy.report.chart import colours
from quantstudy.report.controls import verdict_controls
from quantstudy.runs.published import published_folders
from quantstudy.units import format_bytes

SCHEMES = ["int8wo", "int4wo", "awq"]


def assert_one_story(results):
    advice = Advice(results).goals
    for own in (own for own in advice if own.pick.best):
        pick, best = own.pick, own.pick.best
        assert str(best) in own.headline
        assert own.facts["What it is"].startswith(describe_scheme(results, best.scheme))
        assert own.facts["Size"].startswith(format_bytes(results.proof(best).weight_bytes))
        assert all(gain.low <= 1 for tied in pick.ties if (gain := pick.gain(best, tied)))
        if own.headline.startswith("Serve") and pick.against not in pick.contest.missing_slo:
            assert not (gain := pick.gain(best, pick.against)) or gain.low > 1
        assert "no loss" not in " ".join(own.details).lower()
        if workload := pick.contest.workload:
            over, rows = results.speedups(workload, of_requests=pick.contest.goal == "latency")
            assert over == pick.against or pick.against in pick.contest.missing_slo or workload.slo
            rivals = rows[rows["scheme"].isin({key.scheme for key in results.candidates} - {results.reference})]
            assert ("× as fast" in plots.speed_finding(results, workload, over, rows)) == (rivals["low"] > 1).any()
    if best := Advice(results).lead.pick.best:
        command = re.search(r"<pre>(.*?)</pre>", sections.first_screen(results).data, re.DOTALL)[1]
        scheme = results.plan.scheme(best.scheme)
        assert ("--enforce-eager" in command) == (best.mode == "eager")
        assert (f"{best.scheme}-{best.mode}" in command or "--quantization" in command) == scheme.is_quantized
    assert len(set(colours(results.schemes).values())) == len(results.schemes)


@pytest.mark.parametrize("name", published_folders())
def test_a_published_page_tells_one_story(name):
    assert_one_story(open_run(name))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.lists(st.sampled_from([0.5, 0.97, 1, 1.04, 2]), min_size=8, max_size=8),
    st.lists(st.sampled_from([0.001, 0.0098, 0.05]), min_size=3, max_size=3),
)
def test_a_generated_page_tells_one_story(tmp_path_factory, times, losses):
    def seconds(scheme, mode, round):
        return times[2 * ["baseline", *SCHEMES].index(scheme) + (mode == "eager")] * wobble(scheme + mode, round)

    known = {"losses": dict(zip(SCHEMES, losses, strict=True)), "schemes": SCHEMES, "workloads": WORKLOADS}
    assert_one_story(Results(timed_run(tmp_path_factory.mktemp("run"), seconds, **known)))


def test_common_schemes_keep_their_colours_and_no_two_share_one():
    many = colours([*(f"scheme {number}" for number in range(100)), "w8a8"])
    assert len(set(many.values())) == 101
    assert many["w8a8"] == colours(["baseline", "w8a8"])["w8a8"]


def test_of_tied_variants_one_whose_accuracy_is_shown_wins():
    results = open_run("catalogue-135m")
    verdict = results.decision
    for pick in verdict.picks:
        tied = {verdict.grades[key.scheme] for key in pick.ties if key.scheme != results.reference}
        assert verdict.grades[pick.best.scheme] == "shown" or "shown" not in tied


def test_of_equal_weights_those_with_the_lower_peak_win_for_memory():
    results = open_run("main-1.7b")
    memory = next(pick for pick in results.decision.picks if pick.contest.goal == "memory")
    assert memory.best == ("int8wo-saved", "compiled")  # quantizing on the fly first loads the whole model


def test_a_task_with_a_clear_loss_heads_its_section():
    assert plots.accuracy_charts(open_run("main-1.7b"))[0].title.startswith("On lambada_openai")


def test_scores_on_different_items_are_drawn_as_recoveries():
    titles = [chart.title for chart in joint.size_charts(open_run("main-1.7b"))]
    assert [title.split(" runs")[0] for title in titles[1:]] == [
        "arc_easy: recovery_acc",
        "lambada_openai: recovery_acc",
    ]


def test_in_the_controls_two_zeros_are_no_slo_and_1_is_one_percent():
    budget, slo, shown = verdict_controls(open_run("flagship-1.7b")).children
    assert "TTFT" in shown.value
    for box in slo.children:
        box.value = 0
    assert "TTFT" not in shown.value
    budget.children[0].value = 1
    assert "recovery of at least 1%" in shown.value
