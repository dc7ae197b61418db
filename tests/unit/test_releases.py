"""Earlier releases' study files plan, and their runs open. tests/*_release hold them, unchanged."""

import json
import shutil

import pytest
from helpers import configs, studies
from helpers.made_up_runs import reopened
from helpers.studies import FIRST_RELEASE, LAST_RELEASE
from quantstudy import api
from quantstudy.config.loader import read_study
from quantstudy.hardware import detect_machine
from quantstudy.paths import REPORTS
from quantstudy.planning.planner import make_plan
from quantstudy.report.render import render_report
from quantstudy.report.summary import csv_files, verdict_json
from quantstudy.runs.folder import FORMAT, Run
from quantstudy.runs.migrations import from_words

STUDY_FILES = sorted([*FIRST_RELEASE.glob("params/*.yaml"), *LAST_RELEASE.glob("params/*.yaml")])
STORED_RUNS = [FIRST_RELEASE / "run", FIRST_RELEASE / "catalogue", LAST_RELEASE / "run", *sorted(REPORTS.glob("*/"))]


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(FIRST_RELEASE / "run", tmp_path / "run"))


@pytest.mark.parametrize("file", STUDY_FILES, ids=lambda file: f"{file.parts[-3]}-{file.stem}")
def test_their_study_files_plan(file, tmp_path, monkeypatch):
    configs.write_stand_ins(tmp_path)
    shutil.copytree(file.parent, tmp_path / "params", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    gpus = configs.GPU_STUDIES.get(file.stem)
    plan = make_plan(read_study(file), detect_machine(gpus) if gpus else configs.cpu(32))
    skipped = {variant.scheme for variant in plan.variants if variant.status == "skipped"}
    assert plan.reference == "baseline"
    assert skipped <= {"bnb-int8", "int8dq", "float8dq"}  # in modes that they never ran in


@pytest.mark.parametrize("folder", STORED_RUNS, ids=lambda folder: "-".join(folder.parts[-2:]))
def test_a_stored_run_opens_with_every_sample_and_score(folder):
    results = api.Results(folder)
    timings = [*folder.glob("groups/*"), *folder.glob("records/timings/*/*")]
    blocks = [block for path in timings for block in json.loads(path.read_text())["blocks"]]
    for name in ("ttft_ms", "e2el_ms"):
        assert sorted(results.samples[name]) == sorted(sample for block in blocks for sample in block[name])
    last_looks = [max(looks.iterdir()) for looks in folder.glob("records/scores/*/")]
    stored = [json.loads(path.read_text()) for path in [*folder.glob("accuracy/*.json"), *last_looks]]
    assert stored
    for scores in stored:
        for task in scores["tasks"]:
            opened = results.scores[scores["scheme"]].task(task["task"])
            assert opened.items == task["items"]
            assert [metric.numerators for metric in opened.metrics] == [each["numerators"] for each in task["metrics"]]


def test_a_run_of_format_2_keeps_its_commands_and_its_verdict():
    folder = LAST_RELEASE / "run"
    results = api.Results(folder)
    assert results.run.manifest.format == 2
    stored = json.loads((folder / "run.json").read_text())["plan"]["variants"]
    for variant, earlier in zip(results.plan.variants, stored, strict=True):
        assert from_words(variant.command.words[3:]).items() >= from_words(earlier["command"][3:]).items()
    picks = [json.loads(text)["picks"] for text in (verdict_json(results), (folder / "verdict.json").read_text())]
    assert [pick["scheme"] for pick in picks[0]] == [pick["scheme"] for pick in picks[1]]


def test_a_run_of_format_1_keeps_its_figures_and_renders(run, tmp_path):
    assert run.manifest.format == 1
    for name, text in csv_files(api.Results(run)).items():
        (tmp_path / name).write_text(text)
    stored, opened = studies.read_results(run.folder), studies.read_results(tmp_path)
    assert stored
    assert set(stored) <= set(opened)
    timed = {workload.name for workload in run.plan.workloads}
    # The intervals of speed now allow for another start.
    changed = [key for key in stored if opened[key] != pytest.approx(stored[key], nan_ok=True)]
    assert [key for key in changed if key[2] not in timed] == []
    moved = [key for key in changed if opened[key][0] != pytest.approx(stored[key][0])]
    assert all(metric.startswith(("prefill_through", "decode_through", "decode_band", "band")) for *_, metric in moved)
    assert [key for key in moved if opened[key][0] != pytest.approx(stored[key][0], rel=0.15)] == []
    for key, row in studies.read_variants(run.folder).items():
        assert row.items() <= studies.read_variants(tmp_path)[key].items()
    assert "2 measured" in render_report(run).read_text()


def test_a_study_in_the_folder_of_its_run_sets_that_aside_whole(run, tmp_path):
    model = configs.write_config(tmp_path / "model", configs.SMOL_135M)
    assert reopened(configs.plan_for(model, name="run", output_dir=str(tmp_path))).manifest.format == FORMAT
    (earlier,) = (tmp_path / ".earlier").iterdir()
    assert api.Results(earlier).blocks == api.Results(FIRST_RELEASE / "run").blocks
