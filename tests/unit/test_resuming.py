import errno
import os
import shutil
import subprocess

import pytest
from helpers import studies
from helpers.configs import SMOL_135M, plan_for, write_config
from helpers.made_up_runs import FAILURE, JUDGED, WORKLOADS, losing_reference, reopened, timed_run
from quantstudy.analysis.frames import Results
from quantstudy.analysis.missing import missing
from quantstudy.cache import mark_checkpoint, work_folder
from quantstudy.errors import BadInputError, DiskFullError
from quantstudy.files import write_atomically
from quantstudy.hardware import detect_machine
from quantstudy.planning import cache_keys
from quantstudy.runs.folder import Run, claim
from quantstudy.runs.records import Outcome, RateSearch
from quantstudy.serving.devices import devices_in_use, reserved

STUDY = JUDGED | {
    "schemes": ["int8wo", "int4wo"],
    "modes": "eager",
    "workloads": WORKLOADS[:1],
    "name": "run",
    "rounds": 6,
    "limit": 200,
}
TWIN = {"name": "twin", "scheme": "int8wo", "engine_args": {"max_num_seqs": 32}}
ALL = ["baseline", "int8wo", "int4wo"]


@pytest.fixture
def resume(tmp_path):
    """Finishes a study, changes it, and says who would start, be timed at what, and be scored."""

    def change(failed=(), meanwhile=lambda: None, gpus=None, edit=None, **changes):
        timed_run(tmp_path, lambda *_: 1, gpus, losses={}, failed=failed, edit=edit, **STUDY)
        meanwhile()
        run = reopened(plan_for(str(tmp_path / "model"), gpus, output_dir=str(tmp_path), **STUDY | changes))
        plan = run.plan
        started = list(dict.fromkeys(key.scheme for group in plan.groups for key in group.variants))
        timed = {name for group in plan.groups for name in group.timed}
        return started, timed, [each.name for each in plan.schemes if missing(plan, run).entries(each.name)]

    return change


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({}, ([], set(), [])),
        ({"accuracy_budget": 95, "price_per_hour": 3}, ([], set(), [])),
        ({"schemes": [*ALL, "bnb-nf4"]}, (["baseline", "bnb-nf4"], {"latency"}, ["bnb-nf4"])),
        ({"workloads": WORKLOADS}, (ALL, {"throughput"}, [])),
        ({"limit": 400}, (ALL, set(), ALL)),
        ({"limit": None}, (ALL, set(), ALL)),
        ({"rounds": 12}, (ALL, {"latency"}, [])),
        ({"timing_seconds": 120}, (ALL, {"latency"}, [])),
        ({"limit": 50, "rounds": 2, "timing_seconds": 1, "precision": None}, ([], set(), [])),
        ({"schemes": [*ALL, TWIN]}, (["baseline", "twin"], {"latency"}, [])),
        ({"restarts": 1}, (ALL, {"latency"}, [])),
        ({"failed": ["int4wo"]}, (["baseline", "int4wo"], {"latency"}, ["int4wo"])),
    ],
)
def test_only_what_is_new_is_run_and_nothing_is_set_aside(resume, tmp_path, changes, left):
    assert resume(**changes) == left
    assert not (tmp_path / ".earlier").exists()


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({"workloads": [{"name": "latency", "input_tokens": 9}]}, (ALL, {"latency"}, [])),
        ({"schemes": ["int8wo", {"name": "int4wo", "group_size": 32}]}, (ALL[::2], {"latency"}, ["int4wo"])),
        ({"engine_args": {"block_size": 32}}, (ALL, {"latency"}, [])),
        ({"engine_args": {"hf_overrides": {"rope_theta": 1}}}, (ALL, {"latency"}, ALL)),
        ({"seed": 1}, (ALL, {"latency"}, ALL)),
        ({"schemes": ["int8wo"]}, ([], set(), [])),
    ],
)
def test_what_a_change_makes_stale_is_set_aside_whole(resume, tmp_path, changes, left):
    assert resume(**changes) == left
    (earlier,) = (tmp_path / ".earlier").iterdir()
    assert (len(Results(earlier).blocks), len(Results(earlier).scores)) == (24, 3)


@pytest.mark.parametrize("what", ["model", "library", "variable"])
def test_a_change_outside_the_study_file_makes_all_stale(resume, tmp_path, monkeypatch, what):
    changes = {
        "model": lambda: (tmp_path / "model/generation_config.json").write_text("{}"),
        "library": lambda: monkeypatch.setattr(cache_keys, "provenance", lambda: {"packages": {}, "python": ""}),
        "variable": lambda: monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1"),
    }
    assert resume(meanwhile=changes[what]) == (ALL, {"latency"}, ALL)


def test_a_folder_that_is_no_run_is_left_alone(tmp_path):
    write_config(tmp_path / "mine", SMOL_135M)
    with pytest.raises(BadInputError, match="is not a run"):
        claim(tmp_path / "mine")


def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(DiskFullError, match="is full"):
        write_atomically(tmp_path / "a", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_the_cache_is_listed_and_cleared_but_not_under_a_study(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSTUDY_CACHE", str(tmp_path))
    for name in ("one", "two"):
        write_atomically(tmp_path / "checkpoints" / name / "weights", "x" * 10**6)
        mark_checkpoint(tmp_path / "checkpoints" / name, seconds=1)
    write_atomically(work_folder("logs") / "a.log", "x")
    folders = ["checkpoints/my-finetune", "checkpoints/two", "prompts", "logs", "inputs", "calibration", "vllm"]
    for folder in folders:
        write_atomically(tmp_path / folder / "notes", "mine")
    (tmp_path / "checkpoints/link").symlink_to(tmp_path / "prompts")
    (work_folder("logs") / "link").symlink_to(tmp_path / "logs")
    assert "1 MB  one" in studies.quantstudy("cache").stdout
    with reserved(detect_machine(), 1, tmp_path / "busy"):
        refused = studies.quantstudy("cache", "clear")
    assert (refused.returncode, f"the study {tmp_path / 'busy'}" in refused.stderr) == (2, True)
    studies.quantstudy("cache", "clear", "one")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["link", "my-finetune", "two"]
    assert studies.quantstudy("cache", "clear").returncode == 0
    assert [path.name for path in tmp_path.rglob("[!.]*") if path.is_file()] == ["notes"] * len(folders)


def test_set_up_leaves_an_environment_of_the_users_own(tmp_path):
    write_atomically(tmp_path / "cpu/notes", "mine")
    own = {"QUANTSTUDY_ENVIRONMENTS": str(tmp_path), "QUANTSTUDY_DEVICE": "cpu", "QUANTSTUDY_PYTHON": ""}
    refused = subprocess.run([studies.ROOT / "run", "exec", "true"], env=os.environ | own, capture_output=True)
    assert (refused.returncode, (tmp_path / "cpu/notes").read_text()) == (2, "mine")


def test_what_was_measured_without_its_reference_is_measured_again(resume):
    assert resume(failed=["baseline"]) == (ALL, {"latency"}, ALL)


def test_a_variant_that_failed_late_has_to_start_again(resume):
    def fail_while_scoring(record):
        if isinstance(record, Outcome) and record.scheme == "int4wo":
            record.failure = FAILURE.model_copy(update={"stage": "scoring"})

    assert resume(edit=fail_while_scoring) == (["int4wo"], set(), [])


def test_while_the_reference_cannot_start_what_lacks_it_is_kept(resume, tmp_path):
    resume(failed=["baseline"])
    run = Run(tmp_path / "run")
    run.add(Outcome(scheme="baseline", mode="eager", group=run.plan.groups[0].number, failure=FAILURE))
    left = missing(run.plan, run)
    assert {key.scheme for group in run.plan.groups for key in left.part_of(group).timed["latency"]} == {"baseline"}
    assert [name for name in ALL if left.entries(name)] == ["baseline"]
    assert len(Results(run).blocks) == 12


def test_a_group_that_lost_its_reference_is_timed_again(resume):
    assert resume(edit=losing_reference(2, "timing")) == (["baseline", "int4wo"], {"latency"}, [])


@pytest.mark.parametrize(("was_cut_off", "left"), [(False, ([], set(), [])), (True, (["baseline"], {"latency"}, []))])
def test_on_a_gpu_the_reference_still_has_to_come_last(resume, was_cut_off, left):
    assert resume(edit=lambda record: not (was_cut_off and record.group == 4), gpus="9.0,80,1") == left


@pytest.mark.parametrize("change", [{"can_build_kernels": False}, {"node_variables": ["other"]}])
def test_what_a_gpus_servers_inherit_is_in_the_stamp(tmp_path, change):
    model, machine = write_config(tmp_path, SMOL_135M), detect_machine("10.0,180,1")
    before, after = (plan_for(model, each).cache_keys for each in (machine, machine.model_copy(update=change)))
    assert before.schemes["baseline"] != after.schemes["baseline"]


@pytest.mark.parametrize("gpus", [None, "9.0,80,1"])
def test_more_rounds_go_on_from_the_last_and_a_new_scheme_starts_at_the_first(resume, tmp_path, gpus):
    resume(gpus=gpus, rounds=12, schemes=[*ALL, "bnb-nf4"])
    groups = Run(tmp_path / "run").plan.groups
    first_rounds = {name: group.first_rounds["latency"] for group in groups for name in group.schemes}
    assert (first_rounds["int8wo"], first_rounds["bnb-nf4"], first_rounds["baseline"]) == (6, 0, 0)
    assert len(Results(tmp_path / "run").blocks) == 24


def test_without_the_references_sketches_it_answers_again_for_a_new_scheme(resume, tmp_path):
    def lose_them():
        shutil.rmtree(tmp_path / "run/sketches")

    assert resume(meanwhile=lose_them, schemes=[*ALL, "bnb-nf4"])[2] == ["baseline", "bnb-nf4"]


def test_an_inner_run_leaves_the_outer_ones_devices_locked(tmp_path):
    with reserved(detect_machine(), 1, tmp_path / "outer"):
        with reserved(detect_machine(), 1, tmp_path / "inner"):
            pass
        assert "outer" in devices_in_use()
    assert devices_in_use() is None


@pytest.mark.parametrize("is_published", [False, True])
def test_stray_files_in_a_run_change_nothing(tmp_path, is_published):
    if is_published:
        run = Run(shutil.copytree(studies.ROOT / "reports/main-360m", tmp_path / "run"))
    else:
        run = timed_run(tmp_path, lambda *_: 1, losses={}, **STUDY)
    before = Results(run.folder).figures
    for path in run.record_files():
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        for ending in (" (copy)", "-copy", ".bak"):
            shutil.copy(path, path.with_stem(path.stem + ending))
    assert Results(run.folder).figures.equals(before)


@pytest.mark.parametrize(
    ("changes", "stands"),
    [
        ({"limit": 50}, True),
        ({"limit": 400}, False),
        ({"accuracy_seconds": 9000}, False),
        ({"tasks": "builtin"}, False),
    ],
)
def test_a_variant_that_could_not_win_competes_again_if_a_grade_can_change(tmp_path, changes, stands):
    model = write_config(tmp_path, SMOL_135M)
    assert plan_for(model, **STUDY | changes).keeps(plan_for(model, **STUDY).rivalry) == stands


def test_another_slo_leaves_a_copy_that_shows_the_rates_of_the_first(tmp_path):
    run = timed_run(tmp_path, lambda *_: 1, losses={}, slo={"ttft_ms": 500}, **STUDY)
    run.add(RateSearch(scheme="baseline", mode="eager", workload="latency", saturated_rate=2, met=1, group=1))
    reopened(plan_for(str(tmp_path / "model"), output_dir=str(tmp_path), slo={"ttft_ms": 900}, **STUDY))
    (earlier,) = (tmp_path / ".earlier").iterdir()
    assert [search.met for search in Results(earlier).searches] == [1]
