"""Kills each kind of process at each stage of a real study. Is a process left, or a finished result lost?

A chain is one run: it is resumed after each kill, killed again further on, and last of all left to finish.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from common import options
from helpers import studies, tiny_models
from quantstudy.analysis.frames import Results

# Timing is first, so that every kill has finished results to lose.
STAGES = ["timing", "quantizing", "starting", "scoring", "reporting"]
INT, TERM, KILL = signal.SIGINT, signal.SIGTERM, signal.SIGKILL
CHAINS = [  # a victim and a signal for each stage
    [("stage kernel", KILL), ("stage kernel", KILL), ("launcher", KILL), ("evaluator", KILL), ("stage kernel", KILL)],
    [("engine", KILL), ("quantizer", KILL), ("server", KILL), ("engine", KILL), ("command", KILL)],
    [("kernel", TERM), ("kernel", KILL), ("kernel", KILL), ("kernel", INT), ("kernel", KILL)],
    [("command", KILL), ("command", INT), ("command", TERM), ("command", INT), ("command", TERM)],
    [("papermill", TERM), ("papermill", KILL), ("papermill", INT), ("papermill", KILL), ("papermill", INT)],
]
WORDS = {"kernel": "ipykernel", "stage kernel": "notebooks.runner", "launcher": "supervisor", "engine": "EngineCore"}


def family(folder: Path) -> list[psutil.Process]:
    """By where they work, which finds orphans too. The oldest comes first."""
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
        if stage == "reporting":
            return (logs / "report-notebook.log").stat().st_mtime > since and bool(find("stage kernel", folder))
        step, _, text = json.loads((logs / "progress.json").read_text())
        return (logs / "progress.json").stat().st_mtime > since and step == stage and text != "timing first"
    return False


def finished_results(folder: Path) -> set[object]:
    if not (folder / "run/run.json").exists():
        return set()
    results = Results(folder / "run")
    scores = {(name, *pair) for name, each in results.scores.items() for pair in each.seconds.items()}
    return scores | {(block.key, block.began) for block in results.blocks}


def asked_for(index: int) -> dict[str, object]:
    """A study that outlives its victim finishes, so something new is asked for at each stage."""
    names = ["first", *STAGES[: index + 1]]
    return {
        "workloads": [studies.SMALL["workloads"][0] | {"name": name, "requests": 8} for name in names],
        "schemes": ["w8a8"] if index >= STAGES.index("quantizing") else [],
        "tasks": ["builtin"] if index >= STAGES.index("scoring") else [],
    }


def run_chain(number: int) -> bool:
    folder, is_sound = chosen.folder / f"chain-{number}", True
    folder.mkdir()
    own = {name: str(folder / name.lower()) for name in ("QUANTSTUDY_CACHE", "QUANTSTUDY_LOCKS")}
    settings = {"cwd": folder, "env": os.environ | own | {"OMP_NUM_THREADS": "1"}, "stderr": subprocess.STDOUT}
    kept: set[object] = set()
    for index, (stage, (kind, how)) in enumerate(zip(STAGES, CHAINS[number], strict=True)):
        file = studies.write_study(folder, model=model, modes="eager", **studies.SMALL | asked_for(index))
        notebook = [sys.executable, "-m", "papermill", studies.ROOT / "notebooks/study.ipynb", "out.ipynb", "-f", file]
        command, began = notebook if kind == "papermill" else studies.command("study", file), time.time()
        with (folder / f"{stage}.log").open("w") as log, subprocess.Popen(command, stdout=log, **settings) as study:
            is_top = kind in ("command", "papermill")
            while not (is_at(stage, folder, began) and (victim := study if is_top else find(kind, folder))):
                if study.poll() is not None:
                    sys.exit(f"Chain {number} ended before {stage}; see {log.name}")
                time.sleep(0.1)
            kept |= finished_results(folder)
            victim.send_signal(how)
            if not is_top and kind != "kernel":  # the study goes on without it, or ends in order
                study.wait()
            killed = time.monotonic()
            while (left := family(folder)) and time.monotonic() < killed + 15:
                time.sleep(0.2)
            gone_after, lost = time.monotonic() - killed, kept - finished_results(folder)
            for process in left:
                process.kill()
        is_sound &= bool(kept) and not left and not lost
        print(
            f"{how.name} of the {kind} while {stage}: exit {study.returncode}, {len(left)} processes left after "
            f"{gone_after:.1f} s, {len(lost)} of {len(kept)} results lost",
            flush=True,
        )
    with (folder / "last.log").open("w") as log:
        status = subprocess.run(studies.command("study", file), stdout=log, **settings).returncode
    results, lost = Results(folder / "run"), kept - finished_results(folder)
    timed = [len(results.pick(name, "median_ttft_ms")) for name in ["first", *STAGES]]
    is_whole = {len(results.measured), len(results.scores), *timed} == {2}
    print(
        f"Chain {number} resumed: exit {status}, {'complete' if is_whole else 'INCOMPLETE'}, {len(lost)} lost",
        flush=True,
    )
    return is_sound and is_whole and not status and not lost


signal.signal(INT, signal.default_int_handler)  # in a shell's background it is ignored, and studies would inherit that
chosen = options(__doc__, chains="0,1,2,3,4")
model = tiny_models.write_dense(chosen.folder / "tiny")
with ThreadPoolExecutor(2) as threads:
    sys.exit(not all(list(threads.map(run_chain, map(int, chosen.chains.split(","))))))
