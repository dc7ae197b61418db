import json
import re

import nbformat
import pytest
from click.testing import CliRunner
from helpers import studies
from helpers.made_up_runs import WORKLOADS, empty_run, timed_run, wobble
from quantstudy.analysis.frames import Results
from quantstudy.cli import main
from quantstudy.errors import BadInputError
from quantstudy.paths import NOTEBOOKS
from quantstudy.report.page import render_page
from quantstudy.report.plots import latency_charts
from quantstudy.runs.folder import Run

HOSTILE = ["<script>alert(1)</script>", "=cmd()", r"$\nonsense$ ../{x}"]


def report(*runs):
    """The command, in this process, which has paid for its imports already."""
    return CliRunner().invoke(main, ["report", *map(str, runs)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("time", "finding"),
    [
        (0.5, "is 2.00× as fast as baseline"),
        (1, "no scheme is clearly faster than baseline"),
        (2, "no scheme is clearly faster than baseline"),
    ],
)
def test_a_finding_claims_only_what_its_interval_supports(tmp_path, time, finding):
    run = timed_run(
        tmp_path, lambda scheme, _, round: wobble(scheme, round) * (time if scheme == "int8wo" else 1), schemes="int8wo"
    )
    assert finding in latency_charts(Results(run))[0].title


def test_on_a_gpu_compiling_is_compared_with_graphs(tmp_path):
    times = {"eager": 4, "graphs": 2, "compiled": 1.6}
    run = timed_run(
        tmp_path, lambda scheme, mode, round: times[mode] * wobble(scheme, round), "8.0,80,1", schemes="awq"
    )
    rows = Results(run).pick("latency", "compile_speedup")
    assert list(rows["value"]) == pytest.approx([1.25, 1.25])
    assert set(rows["basis"]) == {"unpaired"}


def test_names_stay_text_and_a_users_plot_appears(tmp_path):
    schemes = [{"name": name, "scheme": "int8wo"} for name in HOSTILE]
    run = timed_run(tmp_path, lambda scheme, _, round: wobble(scheme, round), schemes=schemes)
    notebook = nbformat.read(NOTEBOOKS / "report.ipynb", 4)
    notebook.cells[-1] = nbformat.v4.new_code_cell(
        "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nprint('<b>mine')"
    )
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    assert studies.papermill(tmp_path / "mine", tmp_path, "-p", "run", "run").returncode == 0
    page = render_page(tmp_path / "out.ipynb", HOSTILE[0])
    alts = re.findall(r'<img [^>]*alt="([^"]*)"', page)
    assert len(alts) == page.count("<img ") == len(set(alts))
    for subject in ["median TTFT", "speedup from compiling", "weights (MB)"]:
        assert any(subject in alt for alt in alts), subject
    assert 'alt="A plot"' in page
    assert "&lt;b&gt;mine" in page
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search("<script>alert|import matplotlib", page)
    assert ("'=cmd()", "eager") in studies.read_variants(run.folder)


def test_a_run_with_nothing_measured_still_has_a_report(tmp_path):
    run, _ = empty_run(tmp_path, schemes="int4wo-128")
    assert studies.quantstudy("report", run.folder).returncode == 0
    page = run.report.read_text()
    for words in ["not finished", "2 pending", "128 does not divide 576", "No task has been scored"]:
        assert words in page


def test_a_comparison_says_what_differs_and_that_it_is_not_paired(tmp_path):
    for name, seed, time in [("a", 0, 0.5), ("b", 7, 0.25)]:
        timed_run(
            tmp_path,
            lambda scheme, mode, round, time=time: time if scheme == "awq" else 1,
            losses={"awq": 0.1},
            schemes="awq",
            name=name,
            seed=seed,
            workloads=WORKLOADS[: 1 + bool(seed)],
        )
    assert report(tmp_path / "a", tmp_path / "b").exit_code == 0
    page = (tmp_path / "comparison.html").read_text()
    for words in [
        "not paired",
        ">seed</td><td>0</td><td>7</td>",
        "2.00×",
        "4.00×",
        "throughput: tokens/s",
        "text: recovery",
    ]:
        assert words in page
    assert "<td>model</td>" not in page


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInputError, match="format 99"):
        Run(tmp_path)
