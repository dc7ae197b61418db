"""Running real studies, and reading what they leave as a user's program would."""

import base64
import contextlib
import csv
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import nbformat
import psutil

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = ROOT / "tests" / "first_release"
LAST_RELEASE = ROOT / "tests" / "last_release"
SMALL = {
    "workloads": [{"name": "latency", "input_tokens": 16, "output_tokens": 8, "concurrency": 1}],
    "rounds": 2,
    "precision": None,
    "limit": 24,
    "fair_baseline": False,
    "memory_gb": 11,  # two tests run at once
    "calibration": {"samples": 8, "length": 64},
}


def write_study(folder, **parameters):
    path = folder / "study.yaml"
    path.write_text(json.dumps({"name": "run", "output_dir": str(folder)} | parameters, default=str))
    return path


def command(*arguments):
    return [sys.executable, "-m", "quantstudy", *map(str, arguments)]


def quantstudy(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def papermill(notebook, folder, *arguments):
    paths = [ROOT / "notebooks" / f"{notebook}.ipynb", folder / "out.ipynb"]
    return subprocess.run(
        [sys.executable, "-m", "papermill", *paths, *arguments], capture_output=True, text=True, cwd=folder
    )


def read_variants(run):
    with (run / "variants.csv").open() as file:
        return {(row["scheme"], row["mode"]): row for row in csv.DictReader(file)}


def read_results(run):
    with (run / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {
        (row["scheme"], row["mode"], row["workload"], row["metric"]): [
            float(row[part] or "nan") for part in ("value", "low", "high")
        ]
        for row in rows
    }


def read_outputs(notebook):
    """All the text that an executed notebook shows, and how many pictures."""
    outputs = [output for cell in nbformat.read(notebook, 4).cells for output in cell.get("outputs", [])]
    text = "\n".join(
        each.get("text") or each.get("data", {}).get("text/html") or each.get("evalue", "") for each in outputs
    )
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


def files_holding(text, folder):
    """Also within what a page offers for download."""

    def holds(content):
        downloads = re.findall(rb"data:text/plain;base64,([\w+/=]+)", content)
        return any(text.encode() in part for part in [content, *map(base64.b64decode, downloads)])

    return [path for path in folder.rglob("*") if path.is_file() and holds(path.read_bytes())]


def processes_writing_in(folder):
    """Every process of a study writes to a filter, which has a log in the run as its output."""
    ends = {}
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            ends[process] = [Path(f"/proc/{process.pid}/fd/{number}").readlink() for number in (0, 1)]
    logs = {source: log for source, log in ends.values() if log.is_relative_to(folder)}
    return {process: logs[output] for process, (_, output) in ends.items() if output in logs}


def engine_of(run, scheme):
    for process, log in processes_writing_in(run).items():
        with contextlib.suppress(psutil.Error):
            if "EngineCore" in process.name() and f"-{scheme}-" in log.name:
                return process
    return None


def started(file, **options):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command("study", file), preexec_fn=hear_interrupts, **output | options)


def wait_for(condition, study):
    while not (found := condition()):
        assert study.poll() is None, study.stdout.read()
        time.sleep(0.05)
    return found


def is_doing(run, words):
    with contextlib.suppress(OSError, ValueError):
        return json.loads((run / "logs/progress.json").read_text())[1].startswith(words)
    return False


def freeze(study, seconds):
    """Stops all of a study's processes for a while, as a batch system does."""
    family = [psutil.Process(study.pid), *psutil.Process(study.pid).children(recursive=True)]
    running = []
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_STOPPED:
                process.suspend()
                running.append(process)
    time.sleep(seconds)
    for process in reversed(running):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def listening_hosts(process):
    """Where a process listens, in whichever network namespace it is. All of loopback counts as 127.0.0.1."""
    connections = psutil._pslinux.NetConnections
    read = connections.process_inet

    def own_table(file, *rest, **more):
        return read(file.replace("/net/", f"/{process.pid}/net/"), *rest, **more)

    with mock.patch.object(connections, "process_inet", staticmethod(own_table)):
        hosts = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    return {"127.0.0.1" if host == "::1" else host.removeprefix("::ffff:") for host in hosts}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def hear_interrupts():
    """For `preexec_fn`: a job in a shell's background ignores SIGINT, and so would all that it starts."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def survivors(processes, seconds=15):
    """Those that are still running after so long. It then ends them."""

    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return left


def for_tiny_model(notebook, model):
    """Parameters with which a teaching notebook runs in a minute or two."""
    calibration = {"samples": 4, "length": 64}
    own = {
        "rounding": {"layer_name": "model.layers.1.mlp.up_proj", "settings": {"limit": 4, "calibration": calibration}},
        "speed": {"prompt_tokens": 32, "settings": {"rounds": 2, "precision": None, "dtype": "bfloat16"}},
        "research": {"limit": 4},
    }
    return {"model": str(model)} | own[notebook]
