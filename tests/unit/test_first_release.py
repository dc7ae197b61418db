"""The first release's study files plan, and its runs open. tests/first_release holds them, unchanged."""

import shutil

import pytest
from helpers import configs, studies
from helpers.studies import FIRST_RELEASE
from quantstudy import api
from quantstudy.config.loader import read_study
from quantstudy.hardware import detect_machine
from quantstudy.planning.planner import make_plan
from quantstudy.report.csv_files import csv_files
from quantstudy.report.render import render_report
from quantstudy.runs.folder import FORMAT, Run
from quantstudy.stages.resume import Carryover


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(FIRST_RELEASE / "run", tmp_path / "run"))


@pytest.mark.parametrize("file", sorted(FIRST_RELEASE.glob("params/*.yaml")), ids=lambda file: file.stem)
def test_its_study_files_plan(file, tmp_path, monkeypatch):
    configs.write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    gpus = configs.GPU_STUDIES.get(file.stem)
    plan = make_plan(read_study(file), detect_machine(gpus) if gpus else configs.cpu(32))
    skipped = {variant.scheme for variant in plan.variants if variant.status == "skipped"}
    assert plan.reference == "baseline"
    assert skipped <= {"bnb-int8", "int8dq", "float8dq"}  # in modes that they never ran in


def test_its_run_opens_whole_and_renders(run, tmp_path):
    assert run.manifest.format == 1
    for name, text in csv_files(api.Results(run)).items():
        (tmp_path / name).write_text(text)
    stored, opened = studies.read_results(run.folder), studies.read_results(tmp_path)
    assert stored
    assert set(stored) <= set(opened)
    timed = {workload.name for workload in run.plan.workloads}
    # Absolute speeds are now read from one scale, which moves them a little.
    changed = [key for key in stored if opened[key] != pytest.approx(stored[key], nan_ok=True)]
    assert [key for key in changed if key[2] not in timed or key[3].endswith("speedup")] == []
    assert [key for key in changed if opened[key][0] != pytest.approx(stored[key][0], rel=0.15)] == []
    for key, row in studies.read_variants(run.folder).items():
        assert row.items() <= studies.read_variants(tmp_path)[key].items()
    assert "2 measured" in render_report(run).read_text()


def test_a_study_in_the_folder_of_its_run_sets_that_aside_whole(run, tmp_path):
    model = configs.write_config(tmp_path / "model", configs.SMOL_135M)
    carryover = Carryover(configs.plan_for(model, name="run", output_dir=str(tmp_path)), lambda: True)
    assert carryover.open(carryover.remaining_plan()).manifest.format == FORMAT
    (earlier,) = (tmp_path / ".earlier").iterdir()
    assert api.Results(earlier).blocks == api.Results(FIRST_RELEASE / "run").blocks
