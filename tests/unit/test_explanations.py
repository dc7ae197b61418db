"""What the report says beyond its figures: the first screen, and what to try next."""

import pytest
from helpers.made_up_runs import WORKLOADS, timed_run, wobble
from quantstudy.analysis.frames import Results
from quantstudy.paths import REPORTS
from quantstudy.report import plots, sections, tables
from quantstudy.report.advice import Advice
from quantstudy.report.cautions import worse_than_rounding
from quantstudy.report.plots import gain_chart


def results_of(folder, losses, times=None):
    def seconds(scheme, mode, round):
        return (times or {}).get(scheme, 1) * wobble(scheme + mode, round)

    return Results(timed_run(folder, seconds, losses=losses, schemes=list(losses), workloads=WORKLOADS))


def test_the_first_screen_has_the_pick_and_its_chart_has_the_same_interval(tmp_path):
    results = results_of(tmp_path, {"int8wo": 0.001, "int4wo": 0.3}, {"int8wo": 0.5, "int4wo": 0.3})
    lead = Advice(results).lead
    assert lead.headline.startswith("Serve int8wo")
    assert list(lead.facts) == ["What it is", "Gain", "Why", "Speed", "Size", "Accuracy", "Tied with"]
    figure = gain_chart(results, lead.pick).figure
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["int4wo\n(outside budget)", "int8wo", "baseline"]
    low, high = axes.lines[3].get_xdata()  # each row has two whiskers and a point
    assert f"({low:.2f} to {high:.2f})" in lead.facts["Gain"]
    assert lead.facts["Why"] == "Others may be faster, but int4wo is outside budget in accuracy."


def test_the_reference_has_a_speedup_of_one(tmp_path):
    table = tables.overview_table(results_of(tmp_path, {"int8wo": 0.001}))
    assert str(table.query("scheme == 'baseline' and mode == 'compiled'")["latency: speedup"].item()) == "1.00×"


def test_a_pick_says_what_it_costs_in_the_other_goals(tmp_path):
    memory = Advice(results_of(tmp_path, {"int8wo": 0.001}, {"int8wo": 2})).goals[-1]
    assert "For throughput, baseline (compiled) is 2.00× as fast." in memory.facts["Other goals"]


def test_a_recovery_from_too_few_items_is_no_figure():
    results = Results(REPORTS / "main-1.7b")
    table = tables.overview_table(results).set_index("scheme")
    assert {str(cell) for cell in table.loc["int8wo", "lambada_openai: recovery"]} == {"too uncertain"}
    assert "110" not in " ".join(chart.title for chart in plots.accuracy_charts(results))


@pytest.mark.parametrize(("loss", "warnings"), [(0.4, 1), (0.1, 0)])
def test_a_calibrated_scheme_that_does_worse_than_rounding_is_named(tmp_path, loss, warnings):
    found = list(worse_than_rounding(results_of(tmp_path, {"w4a16": 0.2, "gptq": loss, "int8wo": 0.001})))
    assert len(found) == warnings
    assert all("`gptq` worse" in text and "`w4a16`" in text for text in found)


def test_the_legend_tells_apart_two_entries_of_one_scheme():
    legend = sections.verdict(Results(REPORTS / "catalogue-135m")).data
    assert "groups of 64; with VLLM_CPU_INT4_W4A8=1" in legend
    assert "gptq and gptq-a8" not in legend
