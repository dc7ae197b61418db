"""For study_time.py: the same study and the commands around it, here and in a checkout of an earlier release."""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
from common import timed, use_cold_caches
from quantstudy.paths import REPORTS


def peak_bytes(command: list[Any]) -> int:
    """Of all its processes, with shared pages counted once."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(own.memory_full_info().pss for own in [process, *process.children(True)]))
            time.sleep(0.1)
    return peak


def compare_with_release(release: Path, folder: Path, parameters: dict[str, Any], our_seconds: float) -> None:
    (folder / "release.yaml").write_text(json.dumps({"name": "release", "output_dir": str(folder)} | parameters))
    log = folder / "command.log"
    use_cold_caches(folder / "theirs")
    theirs = timed([release, "study", folder / "release.yaml"], folder / "release.log")
    print(f"The release: {theirs:.0f} s. The study takes {our_seconds / theirs:.2f} of that.", flush=True)

    figures: dict[str, list[float]] = {}
    sides = {"study": ("ours", [sys.executable, "-m", "quantstudy"]), "release": ("theirs", [release])}
    for name, (caches, command) in sides.items():
        file, catalogue = folder / f"{name}.yaml", folder / f"{name}-catalogue"
        shutil.copytree(REPORTS / "catalogue-135m", catalogue)
        turns = []
        for turn in range(3):
            use_cold_caches(folder / f"{caches}-{turn}")
            planning = timed([*command, "plan", file], log)
            use_cold_caches(folder / caches)
            exporting = ["export", folder / name, "w8a8", folder / f"{name}-export-{turn}"]
            others = (["study", file], ["report", catalogue], exporting)
            turns.append([planning, *(timed([*command, *words], log) for words in others)])
        figures[name] = [*map(statistics.median, zip(*turns, strict=True))]
        figures[name].append(peak_bytes([*command, "report", catalogue]) / 1e6)
    labels = ["a first plan (s)", "the finished study again (s)", "report (s)", "export (s)", "report (MB)"]
    for label, ours, theirs in zip(labels, *figures.values(), strict=True):
        print(f"{label}: {ours:.1f} against {theirs:.1f}, a ratio of {ours / theirs:.2f}", flush=True)
