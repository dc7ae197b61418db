"""An accident is never a measurement, and a damaged file is named. tests/real/test_accidents.py causes real ones."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
from helpers import studies
from helpers.made_up_runs import empty_run, losing_reference, timed_run, wobble
from quantstudy import steps
from quantstudy.accuracy.answers import Answers, Likelihood
from quantstudy.analysis.decision import decide
from quantstudy.analysis.frames import Results
from quantstudy.cache import require_room
from quantstudy.data import lm_eval_tasks as item_digests
from quantstudy.diagnosis import NOT_A_NUMBER, diagnose
from quantstudy.errors import BadInputError, DiskFullError
from quantstudy.processes.child import Scratch
from quantstudy.report.cautions import find_cautions
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run, release
from quantstudy.runs.records import Outcome
from quantstudy.stages import start
from quantstudy.stages.measure import cannot_start


def slower_schemes(folder, delayed=(), **parameters):
    def seconds(scheme, mode, round):
        return (10 if scheme == "baseline" else 12) * wobble(scheme, round) + 60 * ((scheme, round) in delayed)

    return timed_run(folder, seconds, losses={}, **{"schemes": "w8a8", "modes": "eager"} | parameters)


def test_one_block_that_was_held_up_changes_no_figure(tmp_path):
    results = Results(slower_schemes(tmp_path, delayed=[("baseline", 1)]))
    assert results.pick("latency", "speedup")["high"].item() < 1
    assert results.pick("latency", "p99_e2el_ms")["value"].max() < 13_000
    assert results.samples["e2el_ms"].max() > 60_000
    assert "One batch of requests to baseline (eager)" in find_cautions(results)[0]


@pytest.mark.parametrize("delayed", [[("w8a8", 1), ("w8a8", 4)], [("baseline", 1), ("w8a8", 1)]])
def test_a_delay_that_comes_again_or_a_round_of_long_requests_still_counts(tmp_path, delayed):
    assert Results(slower_schemes(tmp_path, delayed)).held_up == []


@pytest.mark.parametrize(("stage", "status"), [("timing", "measured"), ("checking", "failed")])
def test_a_death_in_one_group_does_not_undo_the_references_other_groups(tmp_path, stage, status):
    run = slower_schemes(tmp_path, schemes="w8a8, awq", edit=losing_reference(2, stage))
    results = Results(run)
    assert results.variants["status"][0] == status
    if status == "measured":
        assert decide(results, results.study.accuracy_budget).picks[0].outcome == "keep"
        assert "baseline (eager) died while timing" in find_cautions(results)[0]


def test_nothing_is_made_from_a_model_that_computes_nan(tmp_path):
    (tmp_path / "a.log").write_text("")
    failure = diagnose("checking", tmp_path / "a.log", "HTTP 400: Out of range float values are not JSON compliant")
    assert failure.meaning == NOT_A_NUMBER.meaning
    run, plan = empty_run(tmp_path, schemes="w8a8, awq, float32", modes="eager")
    run.add(Outcome(scheme="baseline", mode="eager", group=1, failure=failure))
    assert {key.scheme for key in cannot_start(Evidence(run), plan.groups[-1])} == {"baseline", "w8a8", "awq"}


def test_the_clock_leaves_a_pause_out():
    code = "from quantstudy.clock import *; a = awake_seconds(); print(flush=True); input(); print(awake_seconds() - a)"
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    child.stdout.readline()
    studies.freeze(child, 2)
    assert float(child.communicate("\n")[0]) < 1


def test_damaged_answers_are_set_aside_and_the_rest_kept(tmp_path, capsys):
    for key in "ab":
        Answers(tmp_path).add({key: Likelihood(logprob=-1, is_greedy=True)})
    os.truncate(min(tmp_path.iterdir()), 20)
    assert list(Answers(tmp_path)) == ["b"]
    assert "000000-" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.damaged"))) == 1


@pytest.fixture
def carry_on(monkeypatch):
    monkeypatch.setattr(start, "fetch", lambda plan, checks_data: None)

    def carry_on(plan):
        run, left = steps.start_run(plan)
        release(run.folder)
        return left

    return carry_on


def test_a_damaged_record_is_named_by_the_report_and_measured_again_by_the_study(tmp_path, carry_on):
    run = slower_schemes(tmp_path, precision=None)
    (timings,) = run.folder.glob("records/timings/*/*")
    os.truncate(timings, 500)
    refused = studies.quantstudy("report", run.folder)
    assert (refused.returncode, f"{timings.name} is damaged" in refused.stderr) == (2, True)
    assert [group.schemes for group in carry_on(run.plan).groups] == [["baseline", "w8a8"]]
    assert timings.with_suffix(".json.damaged").exists()


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 500), os.unlink])
def test_a_damaged_manifest_is_named_and_the_study_finds_its_records_again(tmp_path, carry_on, damage):
    run = slower_schemes(tmp_path, precision=None)
    damage(run.folder / "run.json")
    with pytest.raises(BadInputError, match=r"run\.json is damaged or missing"):
        Run(run.folder)
    assert carry_on(run.plan).groups == []


def test_a_data_set_that_changed_under_its_name_gives_a_new_key(tmp_path):
    plan = slower_schemes(tmp_path, tasks="piqa, builtin_perplexity").plan
    keys = []
    for items in ("old", "new"):
        item_digests.remember(plan.study, "piqa", items)
        keys.append(steps.make_plan(plan.study, plan.machine).cache_keys.tasks)
    assert [keys[0][name] == keys[1][name] for name in ("piqa", "builtin_perplexity")] == [False, True]


@pytest.mark.parametrize(
    "error",
    [
        "SafetensorError: Error while serializing: I/O error: No space left on device (os error 28)",
        "CppCompileError: C++ compile error\n\nCommand:\ng++\n\nOutput:\nas: No space left on device",
        "OSError: [Errno 122] Disk quota exceeded",
    ],
)
def test_a_full_disk_is_called_a_full_disk(tmp_path, error):
    (tmp_path / "a.log").write_text(f'Traceback (most recent call last):\n  File "a.py", line 1\n{error}\n')
    assert diagnose("starting", tmp_path / "a.log").meaning.startswith("The disk is full")


def test_a_quota_counts_as_a_full_disk(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(DiskFullError):
        require_room(tmp_path)


def test_a_report_on_a_full_disk_says_so(tmp_path):
    run = slower_schemes(tmp_path)
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none disk && cp -r run disk; cat /dev/zero > disk/rest; exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", *studies.command("report", "disk/run")]
    finished = subprocess.run(command, cwd=run.folder.parent, capture_output=True, text=True)
    assert (finished.returncode, "disk/run is full" in finished.stderr) == (1, True), finished.stderr


def test_sockets_get_a_short_path_under_a_long_tmpdir(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 20)))
    with Scratch() as scratch:
        assert len(str(scratch.folder)) < 40


def test_a_scratch_folder_goes_when_its_owner_is_killed():
    code = "from quantstudy.processes.child import *; own = Scratch(); print(own.folder, flush=True); input()"
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    folder = child.stdout.readline().strip()
    assert shutil.disk_usage(folder)
    child.send_signal(signal.SIGKILL)
    subprocess.run(["timeout", "10", "sh", "-c", 'while [ -e "$0" ]; do sleep 0.1; done', folder], check=True)
