"""No part of a page contradicts another, on generated runs and on the published ones."""

import io
import json
import re
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers.made_up_runs import WORKLOADS, timed_run, wobble
from hypothesis import given, settings
from hypothesis import strategies as st
from quantstudy.analysis.decision import decide
from quantstudy.analysis.frames import Results
from quantstudy.api import open_run, open_runs
from quantstudy.config.workloads import Slo
from quantstudy.report import curves, joint, plots, sections, tables
from quantstudy.report.advice import Advice, describe_scheme
from quantstudy.report.chart import colours
from quantstudy.report.controls import verdict_controls
from quantstudy.report.summary import csv_files, verdict_json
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
        command = re.search(r'<pre class="command">(.*?)</pre>', sections.first_screen(results).data, re.DOTALL)[1]
        scheme = results.plan.scheme(best.scheme)
        assert ("--enforce-eager" in command) == (best.mode == "eager")
        assert (f"{best.scheme}-{best.mode}" in command or "--quantization" in command) == scheme.is_quantized
    assert len(set(colours(results.schemes).values())) == len(results.schemes)
    assert_charts_are_fair(results)
    assert_slos_were_met(results)


def drawn(results):
    """The panels of every chart of the page, each with its names for the schemes. Nothing is rendered."""
    found = []

    def note(title, panels, labels, *_, **__):
        found.extend((panel, labels) for panel in panels if not panel.points.empty)
        return mock.Mock()

    kinds = [plots.latency_charts, plots.throughput_charts, plots.compile_charts, plots.accuracy_charts]
    kinds += [plots.slice_charts, curves.divergence_charts, curves.tradeoff_charts, curves.harm_charts]
    with mock.patch.multiple(plots, row_chart=note), mock.patch.multiple(curves, point_chart=note):
        plots.gain_chart(results, Advice(results).lead.pick)
        for kind in kinds:
            kind(results)
    return found


def assert_charts_are_fair(results):
    files = csv_files(results)
    offered = [pd.read_csv(io.StringIO(files["results.csv"]))["value"].to_numpy()]
    offered.append(
        [each["gain"]["value"] for pick in json.loads(verdict_json(results))["picks"] for each in pick["gains"]]
    )
    offered = np.concatenate([*offered, 100 * offered[0], [1]])
    ruled_out = {name for name, grade in results.decision.grades.items() if grade in ("outside", "open")}
    for panel, labels in drawn(results):
        points = panel.points
        assert all(re.search("outside budget|undecided", labels[name]) for name in ruled_out & set(points["scheme"]))
        assert all(np.isclose(offered, value, equal_nan=True).any() for value in points["value"]), panel.axis
        if "metric" in points and re.match("recovery_|kl", points["metric"].iloc[0]):
            task = points["workload"].iloc[0].partition("/")[0]
            assert len({tuple(results.scores[name].task(task).items) for name in points["scheme"]}) == 1
    shown = [
        tables.overview_table(results),
        *tables.speed_tables(results).values(),
        *tables.score_tables(results).values(),
    ]
    estimates = [cell for table in shown for cell in table.to_numpy().ravel() if getattr(cell, "interval", "")]
    assert all(np.isclose(offered, cell.number, equal_nan=True).any() for cell in estimates)
    for cell in (cell for cell in estimates if cell.text.endswith("%") and " to " in cell.interval):
        low, high = map(float, cell.interval.split(" to "))
        assert high - low < 25.2


def assert_slos_were_met(results):
    """For SLOs across the measured range, each pick's own requests met it at some load, or its headline says not."""
    for tpot_ms in results.samples["tpot_ms"].quantile([0.05, 0.3, 0.6]).dropna():
        slo = Slo(tpot_ms=tpot_ms)
        for goal in Advice(results, decide(results, None, slo)).goals:
            best = goal.pick.best
            if not best or (goal.pick.contest.goal == "fit" and goal.headline.endswith("it misses the SLO")):
                continue
            timed = (
                results.samples.set_index(["scheme", "mode"]).sort_index().loc[[best]].groupby("workload")["tpot_ms"]
            )
            probed = [probe.tpot_ms for search in results.searches if search.key == best for probe in search.probes]
            loads = [*(times for _, times in timed), *filter(None, probed)]
            assert max(np.mean(np.array(times) <= tpot_ms) for times in loads) >= 0.95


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
    drifting = {"memory_gb": 8, "drift": lambda group: 1 + group % 2 / 3}
    assert_one_story(Results(timed_run(tmp_path_factory.mktemp("run"), seconds, **known | drifting)))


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
    charts = joint.size_charts(open_run("main-1.7b"))
    assert ["% of its own reference's score" in chart.alt for chart in charts] == [False, True, True]


def test_runs_of_three_sizes_answer_in_one_chart():
    chart = joint.model_size_chart(open_runs(["quick", "main-360m", "main-1.7b"]))
    assert "A larger model changes less with" in chart.title
    assert len({line.get_xdata()[0] for line in chart.figure.axes[0].lines if line.get_marker() != "None"}) == 3


def test_the_worst_requests_are_the_worst():
    results = open_run("main-1.7b")
    worst = results.items.query("scheme == 'awq' and task == 'builtin_chat'").nlargest(3, "kl")["item"]
    shown = re.findall(r"Rank \d by KL: request ([^,]+),", sections.worst_requests(results, "awq").data)
    assert shown == list(worst)


def test_a_slow_scheme_has_its_cause():
    causes = {cause.split()[0]: cause for cause in tables.slow_schemes(open_run("main-1.7b"))}
    assert "uses 12% of the memory bandwidth" in causes["awq"]
    assert "prefill" in causes["int8wo"]
    assert "int4wo" not in causes


def test_in_the_controls_two_zeros_are_no_slo_and_1_is_one_percent():
    budget, slo, shown = verdict_controls(open_run("flagship-1.7b")).children
    assert "TTFT" in shown.value
    for box in slo.children:
        box.value = 0
    assert "TTFT" not in shown.value
    budget.children[0].value = 1
    assert "at least 1% of each" in shown.value


@pytest.mark.parametrize(("tpot_ms", "ending"), [(1, "(compiled); it misses the SLO"), (10_000, "(compiled)")])
def test_the_best_model_that_fits_says_when_it_misses_the_slo(tpot_ms, ending):
    results = open_run("best-fit")
    lead = Advice(results, decide(results, None, Slo(tpot_ms=tpot_ms))).lead
    assert lead.headline == f"Serve auto {ending}"
