"""A study on Ray over two hosts survives a minute without their link, and gives the grades of a local one.

The hosts are network namespaces with no route to anything else, and each has half of the cores. The second cannot see
the first one's files. It needs root and iproute2.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from quantstudy.analysis.frames import Results

ADDRESSES = {"first": "10.77.0.1", "second": "10.77.0.2"}
CUT_SECONDS = 60
SETTINGS = {
    "schemes": ["int8wo", "w4a16"],
    "modes": "eager",
    "workloads": [{"name": "latency", "input_tokens": 32, "output_tokens": 8}],
    "timing_seconds": 5,
    "tasks": ["builtin"],
}
RAY = (
    "from quantstudy.executors.cluster import without_api_server; from ray.scripts.scripts import main\n"
    "with without_api_server(): main()"
)


def namespace(host: str) -> str:
    return f"quantstudy-{os.getpid()}-{host}"


def ip(host: str, words: str) -> None:
    subprocess.run(["ip", "-n", namespace(host), *words.split()], check=True)


def on(folder: Path, host: str, *command: object) -> subprocess.Popen:
    cores = sorted(os.sched_getaffinity(0))[host == "second" :: 2]
    hidden = [folder / "first", HF_HUB_CACHE, "/dev/shm"] if host == "second" else []
    set_up = [f"hostname {host}", *(f"mount -t tmpfs tmpfs {path}" for path in hidden), 'exec "$@"']
    inside = ["ip", "netns", "exec", namespace(host), "unshare", "--uts", "sh", "-ec", "; ".join(set_up), "sh"]
    words = [*inside, "taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, command)]
    private = {"QUANTSTUDY_CACHE": str(folder / host / "cache"), "HF_HUB_OFFLINE": "1"}
    with (folder / f"{host}-{command[0]}.log").open("w") as log:
        return subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | private, cwd=folder / host)


def end_host(host: str) -> None:
    for pid in subprocess.check_output(["ip", "netns", "pids", namespace(host)]).split():
        with contextlib.suppress(psutil.Error):
            psutil.Process(int(pid)).kill()
    subprocess.run(["ip", "netns", "delete", namespace(host)], check=True)


def has_run(host: str, word: str) -> bool:
    with contextlib.suppress(psutil.Error):
        pids = subprocess.check_output(["ip", "netns", "pids", namespace(host)]).split()
        return any(word in " ".join(psutil.Process(int(pid)).cmdline()) for pid in pids)
    return False


@pytest.fixture
def two_hosts(tmp_path, monkeypatch):
    """Joins two hosts by one link, and starts Ray on each."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with contextlib.ExitStack() as hosts:
        for host in ADDRESSES:
            (tmp_path / host).mkdir()
            subprocess.run(["ip", "netns", "add", namespace(host)], check=True)
            hosts.callback(end_host, host)
        ip("first", f"link add link0 type veth peer name link0 netns {namespace('second')}")
        for host, address in ADDRESSES.items():
            for words in (f"address add {address}/24 dev link0", "link set link0 up", "link set lo up"):
                ip(host, words)
            role = "--head --include-dashboard=false" if host == "first" else f"--address={ADDRESSES['first']}:6379"
            sizes = f"--node-ip-address={address} --object-store-memory={2**29} --num-cpus=1"
            assert on(tmp_path, host, "-c", RAY, "start", *role.split(), *sizes.split()).wait() == 0
        yield


def grades(results):
    return results.decision.grades


def test_a_cut_link_changes_no_grade(tmp_path, hub_model, run_study, two_hosts):
    local = run_study(model=hub_model, **SETTINGS)  # which also downloads the model
    ray = {"name": "ray", "output_dir": ".", "executor": "ray", "ray_address": f"{ADDRESSES['first']}:6379"}
    (tmp_path / "first/study.yaml").write_text(json.dumps(SETTINGS | ray | {"model": hub_model}))
    log = tmp_path / "first--m.log"
    study = on(tmp_path, "first", "-m", "quantstudy", "study", "study.yaml")
    while not has_run("second", "EngineCore"):
        assert study.poll() is None, log.read_text()
        time.sleep(1)
    ip("second", "link set link0 down")
    time.sleep(CUT_SECONDS)
    ip("second", "link set link0 up")
    assert study.wait() == 0, log.read_text()
    assert grades(Results(tmp_path / "first/ray")) == grades(local)
