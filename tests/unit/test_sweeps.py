"""Sweeps, the runs that they fill, and those runs as one frame, one table and one figure."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import configs
from helpers.made_up_runs import JUDGED, WORKLOADS, timed_run
from quantstudy.api import curves, joint, open_run, open_runs, plots, worst_requests
from quantstudy.config.loader import read_study
from quantstudy.errors import BadInputError
from quantstudy.hardware import detect_machine
from quantstudy.live import beside_others, plan_of_server
from quantstudy.planning.planner import moved_to
from quantstudy.report.joint import comparison_page
from quantstudy.runs.folder import Run
from quantstudy.runs.published import folder_filled_by
from quantstudy.stages.start import folder_for
from torchao.quantization import Int8WeightOnlyConfig, PerGroup


@pytest.fixture
def model(tmp_path):
    return configs.write_config(tmp_path / "model", configs.SMOL_135M)


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        ([{"scheme": "int4wo", "group_size": (32, 64)}], ["int4wo-32", "int4wo-64"]),
        ([{"scheme": "int4wo", "group_size": np.int64(32)}], ["int4wo-32"]),
        ("[{scheme: [awq, gptq], Group-Size: [32]}]", ["awq-32", "gptq-32"]),
        ([{"scheme": "int8wo", "load": ["checkpoint", "on-the-fly"]}], ["int8wo-checkpoint", "int8wo-on-the-fly"]),
        ([{"scheme": "awq", "calibration": {"samples": [4, 8]}}], ["awq-samples4", "awq-samples8"]),
        ([{"name": "mine", "scheme": "gptq", "rotate": [False, True]}], ["mine", "mine-rotate"]),
        ([Int8WeightOnlyConfig(granularity=PerGroup(size)) for size in (32, 64)], ["torchao-32", "torchao-64"]),
    ],
)
def test_labels_say_what_differs(model, entries, names):
    assert [scheme.name for scheme in configs.plan_for(model, schemes=entries).schemes[1:]] == names


def test_a_mistake_after_a_sweep_has_its_own_line(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: m\nschemes:\n  - {scheme: awq, group_size: [32, 64]}\n  - {shceme: gptq}\n"
    )
    with pytest.raises(BadInputError, match=r"a\.yaml, line 4"):
        read_study(tmp_path / "a.yaml")


def test_a_reference_can_still_be_named_without_its_group_size(model):
    plan = configs.plan_for(model, schemes=[{"scheme": "awq", "group_size": 32}], reference="awq")
    assert plan.reference == "awq-32"


def test_a_study_without_a_name_displaces_no_results_and_finds_its_own_again(tmp_path, model):
    def settings(size, **more):
        schemes = [{"scheme": "int4wo", "group_size": size}]
        return (
            JUDGED
            | {"name": None, "output_dir": str(tmp_path / "runs"), "workloads": WORKLOADS[:1], "schemes": schemes}
            | more
        )

    def placed(size, **more):
        plan = configs.plan_for(model, **settings(size, **more))
        return moved_to(plan, folder_for(plan))

    first = timed_run(tmp_path / "elsewhere", lambda *_: 1, losses={}, **settings(32))
    assert placed(32).folder.name == "model-2"  # that was another model with the same last name
    shutil.rmtree(first.folder)
    timed_run(tmp_path, lambda *_: 1, losses={}, **settings(32))
    second = placed(64)
    Run.create(second.folder, second)
    names = [plan.folder.name for plan in (second, placed(32, rounds=30), placed([32, 64]), placed(64))]
    assert names == ["model-int4wo-64", "model", "model", "model-int4wo-64"]
    assert folder_filled_by(configs.plan_for(model, **settings(64)).study) == second.folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def seconds(scheme, mode, round):
        return (1 if scheme == "baseline" else 0.5) * (1 if mode == "eager" else 0.8) * (1 + 0.01 * round * len(scheme))

    schemes = [{"name": "a_b&c", "scheme": "int4wo", "group_size": 32}]
    machines = [configs.cpu(), configs.cpu().model_copy(update={"processor": "other"})]
    made = [
        timed_run(tmp_path_factory.mktemp("run"), seconds, machine, {"a_b&c": 0.05}, schemes=schemes, name=name)
        for name, machine in zip("ab", machines, strict=True)
    ]
    return open_runs([run.folder for run in made])


def test_joined_figures_are_those_of_each_run(runs):
    alone = open_run(runs.runs["b"].folder).figures
    rows = runs.figures.query("run == 'b'").reset_index(drop=True)
    assert rows[alone.columns].equals(alone)
    assert rows.query("scheme == 'a_b&c'")[["group_size", "weight_bytes"]].iloc[0].tolist() == [32, 1_000_000]


def test_a_changed_record_is_not_answered_from_memory(runs, tmp_path):
    copy = shutil.copytree(runs.runs["a"].folder, tmp_path / "a")
    before = open_runs([copy]).figures
    shutil.rmtree(copy / "records/scores")
    assert len(open_runs([copy]).figures) < len(before)


def test_speeds_of_two_machines_are_never_in_one_chart(runs):
    assert [len(charts(runs)) for charts in (joint.tradeoff_charts, joint.compile_charts, joint.size_charts)] == [
        2,
        2,
        1,
    ]
    assert [chart.title[:2] for chart in plots.latency_charts(runs)] == ["a:", "a:", "b:", "b:"]
    assert ">machine</button>" in comparison_page(runs)  # a column of the table


def test_a_joint_chart_names_the_runs_that_it_has_no_point_of(runs):
    apart = open_runs(["main-360m", "main-1.7b"])  # they share no task
    endings = {chart.title.partition("; ")[2] for chart in joint.size_charts(apart)}
    assert endings == {"not measured in main-360m", "not measured in main-1.7b"}
    assert "not measured" not in joint.size_charts(runs)[0].title


def test_tables_keep_their_intervals_and_escape_their_text(runs):
    table = runs.table()
    latex = table[["scheme", "latency: speedup", "text: recovery"]].to_latex()
    assert r"a\_b\&c" in latex
    assert re.search(r"\d\.\d\d\$\\times\$\\\\\S*\\tiny \d\.\d\d to", latex)
    assert not re.search(r"(?<!\\)%", latex)
    assert re.search(r"\| \d\.\d\d× \(\d\.\d\d to", table.to_markdown())
    assert {"requests/s", "total tokens/s", "mean latency (ms)", "p99 (ms)"} <= set(runs.table("bench"))


@pytest.mark.parametrize("charts", [plots.latency_charts, curves.tradeoff_charts, joint.size_charts])
def test_a_chart_saves_at_a_columns_width_and_stays_as_it_was(runs, tmp_path, charts):
    chart = charts(runs)[0]
    before = len(chart.figure.findobj()), *chart.figure.get_size_inches()
    chart.save(tmp_path / "a.svg")
    assert 'width="237.6pt"' in (tmp_path / "a.svg").read_text()
    assert (len(chart.figure.findobj()), *chart.figure.get_size_inches()) == before


def test_two_servers_fit_on_one_gpu(tmp_path):
    parameters = {"model": configs.write_config(tmp_path, configs.LLAMA_8B)}
    plan = plan_of_server("baseline", "eager", None, 8, parameters, detect_machine("H100"))
    assert plan.study.gpu_memory_utilization < 0.45
    assert plan.variants[-1].kv_cache_tokens > 8 * 1024


def test_a_second_server_goes_on_the_first_ones_gpu_until_that_is_full(tmp_path):
    parameters = {"model": configs.write_config(tmp_path, configs.LLAMA_8B)}
    plan = plan_of_server("baseline", "eager", None, 8, parameters, detect_machine("H100x8"))
    assert [gpu.index for gpu in beside_others(plan, [((3,), plan)]).machine.gpus] == [3]
    assert beside_others(plan, [((3,), plan)] * 3) is plan


def test_a_table_sorts_and_filters_as_its_numbers_do_and_writes_the_columns_that_are_asked_for():
    table = open_runs(["quick", "main-1.7b"]).table()
    sizes = table.sort_values("weights")["weights"].dropna().astype(float)
    assert list(sizes) == sorted(sizes)
    assert set(table[table["weights"] > 1e9]["model"]) == {"SmolLM2-1.7B-Instruct"}
    assert "awq & 114 MB" in table.to_latex(columns=["scheme", "weights"])
    divergences = [name for name in table if name.endswith(": KL")]
    assert [table.dropna(subset=name)["model"].nunique() for name in divergences] == [1, 1]  # their prompts differ


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize(("kind", "points"), [("overview", 10), ("overview", 11), ("bench", 11)])
def test_the_table_of_two_runs_fits_a_page(tmp_path, kind, points):
    table = open_runs(["quick", "main-1.7b"]).table(kind).to_latex()
    preamble = rf"\documentclass[{points}pt]{{article}}\usepackage{{booktabs}}\setlength{{\textwidth}}{{470pt}}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{table}\end{{document}}")
    compiled = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert compiled.returncode == 0
    assert r"Overfull \hbox" not in compiled.stdout


def test_worst_requests_gives_the_requests_or_the_reason():
    results = open_run("main-1.7b")
    slices = {name for names in results.items["slice"] for name in names.split("; ") if name}
    assert all(worst_requests(results, "int4wo", slice=name).data for name in slices)
    assert "is the reference" in worst_requests(results, "baseline").data
    assert "judged no requests" in worst_requests(open_run("main-360m"), "awq").data
    with pytest.raises(BadInputError, match="Did you mean `int4wo`"):
        worst_requests(results, "int4w")
    with pytest.raises(BadInputError, match="no slice"):
        worst_requests(results, "int4wo", slice="Klingon")


def test_a_new_notebook_beside_the_others_finds_a_run_or_is_told_where_it_looked(tmp_path, monkeypatch):
    shutil.copytree(open_run("quick").run.folder, tmp_path / "runs/mine")
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/.quantstudy").touch()
    monkeypatch.chdir(tmp_path / "notebooks")
    assert open_run("runs/mine").run.folder == tmp_path / "runs/mine"
    with pytest.raises(BadInputError, match=re.escape(f"{tmp_path}/notebooks/runs/other")):
        open_run("runs/other")
