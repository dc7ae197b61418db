"""Each kind of process is killed at each stage of a real study. No process is left, and no finished result is lost.

A chain is one run: it is resumed after each kill, killed again further on, and last of all left to finish.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import studies, tiny_models
from quantstudy.analysis.frames import Results

# Timing is first, so that every kill has finished results to lose.
STAGES = ["timing", "quantizing", "starting", "scoring", "reporting"]
INT, TERM, KILL = signal.SIGINT, signal.SIGTERM, signal.SIGKILL
CHAINS = [  # a victim and a signal for each stage
    [("stage", KILL), ("stage", KILL), ("launcher", KILL), ("evaluator", KILL), ("stage", KILL)],
    [("engine", KILL), ("quantizer", KILL), ("server", KILL), ("engine", KILL), ("command", KILL)],
    [("kernel", TERM), ("kernel", KILL), ("kernel", KILL), ("kernel", INT), ("kernel", KILL)],
    [("command", KILL), ("command", INT), ("command", TERM), ("command", INT), ("command", TERM)],
    [("papermill", TERM), ("papermill", KILL), ("papermill", INT), ("papermill", KILL), ("papermill", INT)],
]
WORDS = {"kernel": "ipykernel", "stage": "notebooks.runner", "launcher": "supervisor", "engine": "EngineCore"}


def family(folder: Path) -> list[psutil.Process]:
    """The processes that work in this folder, orphans included. The oldest comes first."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.cwd()) == folder:
                found.append(process)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def find(kind: str, folder: Path) -> psutil.Process | None:
    word = WORDS.get(kind.replace("server", "engine"), kind)
    with contextlib.suppress(psutil.Error, IndexError):
        matches = [each for each in family(folder) if word in " ".join(each.cmdline())]
        return matches[0].parent() if kind == "server" else matches[0]
    return None


def is_at(stage: str, folder: Path, since: float) -> bool:
    logs = folder / "run/logs"
    with contextlib.suppress(OSError, ValueError):
        if stage == "quantizing":
            return bool(find("quantizer", folder))
        if stage == "starting":
            return any(log.stat().st_mtime > since for log in logs.glob("serve-*.log"))
        if stage == "reporting":
            return (logs / "report-notebook.log").stat().st_mtime > since and bool(find("stage", folder))
        step, *_, text = json.loads((logs / "progress.json").read_text())
        return (logs / "progress.json").stat().st_mtime > since and step == stage and text != "timing first"
    return False


def finished_results(folder: Path) -> set[object]:
    if not (folder / "run/run.json").exists():
        return set()
    results = Results(folder / "run")
    scores = {(name, task.task, task.seconds) for name, each in results.scores.items() for task in each.tasks}
    return scores | {(block.key, block.began) for block in results.blocks}


def asked_for(index: int) -> dict[str, object]:
    """A study that outlives its victim finishes, so something new is asked for at each stage."""
    names = ["first", *STAGES[: index + 1]]
    return {
        "workloads": [studies.SMALL["workloads"][0] | {"name": name, "requests": 8} for name in names],
        "schemes": ["w8a8"] if index >= STAGES.index("quantizing") else [],
        "tasks": ["builtin"] if index >= STAGES.index("scoring") else [],
    }


def kill_once(folder: Path, file: Path, stage: str, kind: str, how: signal.Signals, settings: dict) -> set[object]:
    """Runs the study until its stage and signals the victim. Returns the results that were finished by then."""
    notebook = [sys.executable, "-m", "papermill", studies.ROOT / "notebooks/study.ipynb", "out.ipynb", "-f", file]
    command = notebook if kind in ("papermill", "kernel") else studies.command("study", file)
    is_top = kind in ("command", "papermill")
    began = time.time()
    with (folder / f"{stage}.log").open("w") as log, subprocess.Popen(command, stdout=log, **settings) as study:
        while not (is_at(stage, folder, began) and (victim := study if is_top else find(kind, folder))):
            assert study.poll() is None, f"The study ended before {stage}; see {log.name}"
            time.sleep(0.1)
        finished = finished_results(folder)
        victim.send_signal(how)
        if not is_top and kind != "kernel":  # the study goes on without it, or ends in order
            study.wait()
        deadline = time.monotonic() + 15
        while (left := family(folder)) and time.monotonic() < deadline:
            time.sleep(0.2)
        for process in left:
            process.kill()
    assert left == [], f"after {how.name} of the {kind} while {stage}"
    return finished


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_dense(tmp_path_factory.mktemp("model") / "tiny")


@pytest.mark.parametrize("chain", CHAINS, ids=[chain[0][0].replace(" ", "-") for chain in CHAINS])
def test_a_run_that_is_killed_at_every_stage_loses_nothing_and_finishes(tmp_path, model, chain):
    folder = tmp_path.resolve()
    private = {name: str(folder / name.lower()) for name in ("QUANTSTUDY_CACHE", "QUANTSTUDY_LOCKS")}
    settings = {
        "cwd": folder,
        "env": os.environ | private,
        "stderr": subprocess.STDOUT,
        "preexec_fn": studies.hear_interrupts,
    }
    kept: set[object] = set()
    for index, (stage, (kind, how)) in enumerate(zip(STAGES, chain, strict=True)):
        file = studies.write_study(folder, model=model, modes="eager", **studies.SMALL | asked_for(index))
        kept |= kill_once(folder, file, stage, kind, how, settings)
        assert kept
        assert kept <= finished_results(folder), f"after {how.name} of the {kind} while {stage}"

    last = subprocess.run(studies.command("study", file), stdout=subprocess.PIPE, text=True, **settings)
    assert last.returncode == 0, last.stdout
    assert kept <= finished_results(folder)
    results = Results(folder / "run")
    assert len(results.measured) == len(results.scores) == 2
    assert {len(results.pick(name, "median_ttft_ms")) for name in ["first", *STAGES]} == {2}
