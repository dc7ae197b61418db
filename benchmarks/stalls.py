"""How soon does a study name a server that SIGSTOP has frozen, in timing and in scoring? Do the others finish?"""

import contextlib
import json
import subprocess
import time

import psutil
from common import options
from helpers import studies, tiny_models


def freeze_in_its_turn(scheme: str, step: str) -> None:
    """Waits until the scheme's engine is at work in this step, and stops it."""
    while study.poll() is None:
        time.sleep(0.05)
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            if json.loads((run / "logs/progress.json").read_text())[0] != step:
                continue
            for process in psutil.Process(study.pid).children(recursive=True):
                is_its = "EngineCore" in process.name() and any(scheme in file.path for file in process.open_files())
                if is_its and process.cpu_percent(0.05) > 50:
                    return process.suspend()
    raise SystemExit(f"The study ended before {scheme} could be stopped; see {log}")


chosen = options(__doc__)
run = chosen.folder / "run"
log = chosen.folder / "study.log"
victims = {"scoring": "int8wo", "timing": "int8dq"}
settings = studies.SMALL | {
    "model": tiny_models.write_dense(chosen.folder / "tiny"),
    "schemes": ["int8wo", "int8dq", "int4wo"],
    "modes": "eager",
    "limit": 400,
    "workloads": [{"name": "load", "input_tokens": 16, "output_tokens": 200, "concurrency": 4}],
}
command = studies.command("study", studies.write_study(chosen.folder, **settings))
with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as study:
    for step, scheme in victims.items():
        freeze_in_its_turn(scheme, step)
        began = time.monotonic()
        while f"{scheme} (eager) failed" not in log.read_text() and study.poll() is None:
            time.sleep(0.5)
        print(f"Stopped in {step}, {scheme} was named after {time.monotonic() - began:.0f} s", flush=True)
for (scheme, _), row in studies.read_variants(run).items():
    print(f"{scheme}: {row['status']} {row['reason']}")
