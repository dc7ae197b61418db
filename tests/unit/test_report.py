import json
import re
import shutil

import nbformat
import pytest
from helpers import studies
from helpers.made_up_runs import empty_run, timed_run
from quantstudy.analysis.findings import all_findings
from quantstudy.analysis.results import Results
from quantstudy.errors import BadInputError
from quantstudy.execute import notebooks
from quantstudy.report.page import render_page
from quantstudy.runs.folder import Run

HOSTILE = ["<script>alert(1)</script>", "=cmd()", r"$\nonsense$ ../{x}"]


def wobble(scheme, round):
    return 1 + 0.05 * ((round + len(scheme)) % 3 - 1)


@pytest.mark.parametrize(
    ("time", "finding"),
    [
        (0.5, "faster than baseline with int8wo"),
        (1, "no clear difference"),
        (2, "nothing clearly beats baseline; slower"),
    ],
)
def test_a_finding_claims_only_what_its_interval_supports(tmp_path, time, finding):
    run = timed_run(
        tmp_path, lambda scheme, _, round: wobble(scheme, round) * (time if scheme == "int8wo" else 1), schemes="int8wo"
    )
    assert finding in all_findings(Results(run))[0]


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
    notebook = nbformat.read(notebooks.NOTEBOOKS / "report.ipynb", 4)
    notebook.cells[-1] = nbformat.v4.new_code_cell(
        "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nprint('<b>mine')"
    )
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    assert studies.papermill(tmp_path / "mine", tmp_path, "-p", "run", "run").returncode == 0
    page = render_page(tmp_path / "out.ipynb", HOSTILE[0])
    assert len(re.findall("<img ", page)) == 4
    assert 'alt="A plot"' in page
    assert "&lt;b&gt;mine" in page
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search("<script|import matplotlib", page)
    assert ("'=cmd()", "eager") in studies.read_variants(run.folder)


def test_a_run_with_nothing_measured_still_has_a_report(tmp_path):
    run, _ = empty_run(tmp_path, schemes="int4wo-128")
    assert studies.quantstudy("report", run.folder).returncode == 0
    page = run.report.read_text()
    for words in ["not finished", "2 pending", "128 does not divide 576", "No task has been scored"]:
        assert words in page


def test_an_earlier_run_is_set_aside_and_other_folders_are_left_alone(tmp_path):
    timed_run(tmp_path, lambda *_: 1)
    assert empty_run(tmp_path)[0].groups() == []
    (earlier,) = (tmp_path / ".earlier").iterdir()
    assert len(Results(earlier).blocks) == 72
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(tmp_path / "model", tmp_path / "run")
    with pytest.raises(BadInputError, match="is not a run"):
        empty_run(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInputError, match="format 99"):
        Run(tmp_path)
