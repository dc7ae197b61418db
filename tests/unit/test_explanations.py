"""What the report says beyond its figures: the first screen, and what to try next."""

import pytest
from helpers.made_up_runs import WORKLOADS, timed_run, wobble
from quantstudy.analysis.frames import Results
from quantstudy.paths import REPORTS
from quantstudy.report import sections, tables
from quantstudy.report.advice import Advice
from quantstudy.report.cautions import worse_than_rounding
from quantstudy.report.plots import gain_chart
from quantstudy.report.tables import budget_table


def results_of(folder, losses, times=None):
    def seconds(scheme, mode, round):
        return (times or {}).get(scheme, 1) * wobble(scheme + mode, round)

    return Results(timed_run(folder, seconds, losses=losses, schemes=list(losses), workloads=WORKLOADS))


def test_the_first_screen_has_the_pick_and_its_chart_has_the_same_interval(tmp_path):
    results = results_of(tmp_path, {"int8wo": 0.001, "int4wo": 0.3}, {"int8wo": 0.5, "int4wo": 0.3})
    lead = Advice(results).lead
    assert lead.headline.startswith("Serve int8wo")
    assert list(lead.facts) == ["What it is", "Gain", "Speed", "Size", "Accuracy"]
    figure = gain_chart(results, lead.pick).figure
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["int4wo", "int8wo", "baseline"]
    low, high = axes.lines[3].get_xdata()  # each row has two whiskers and a point
    assert f"({low:.2f} to {high:.2f})" in lead.facts["Gain"]
    (legend,) = figure.legends
    markers = {key.get_label(): key.get_marker() for key in legend.legend_handles}
    assert axes.lines[2].get_marker() == markers["outside the budget"]


def test_the_reference_has_a_speedup_of_one(tmp_path):
    table = tables.overview_table(results_of(tmp_path, {"int8wo": 0.001}))
    assert {str(cell) for cell in table.query("scheme == 'baseline'")["latency: speedup"]} == {"1.00×"}


@pytest.mark.parametrize(
    ("losses", "advice"),
    [
        ({"int4wo": 0.3}, "Try gptq"),
        ({"int4wo": 0.3, "gptq": 0.2}, "Try auto"),
        ({"int4wo": 0.3, "gptq": 0.001}, "gptq keeps the budget"),
        ({"w8a8": 0.05}, "Try smoothquant"),
    ],
)
def test_a_scheme_outside_the_budget_gets_a_next_step_that_was_not_tried(tmp_path, losses, advice):
    assert budget_table(results_of(tmp_path, losses))["what next"][0].startswith(advice)


@pytest.mark.parametrize(("loss", "warnings"), [(0.4, 1), (0.1, 0)])
def test_a_calibrated_scheme_that_does_worse_than_rounding_is_named(tmp_path, loss, warnings):
    found = list(worse_than_rounding(results_of(tmp_path, {"w4a16": 0.2, "gptq": loss, "int8wo": 0.001})))
    assert len(found) == warnings
    assert all("`gptq` worse" in text and "`w4a16`" in text for text in found)


def test_the_legend_tells_apart_two_entries_of_one_scheme():
    legend = sections.verdict(Results(REPORTS / "catalogue-135m")).data
    assert "groups of 64; with VLLM_CPU_INT4_W4A8=1" in legend
    assert "gptq and gptq-a8" not in legend
