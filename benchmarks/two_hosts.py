"""Does a study on Ray over two hosts survive a minute without their link, and give the grades of a local one?

The hosts are network namespaces with no route to anything else, and each has half of the cores. The second cannot see
the first one's files. It needs root and iproute2, and the model in the hub's cache.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

import psutil
from common import MODEL, options, study
from huggingface_hub.constants import HF_HUB_CACHE
from quantstudy.analysis.frames import Results
from quantstudy.models.checkpoint import download, find_files

ADDRESSES = {"first": "10.77.0.1", "second": "10.77.0.2"}
RAY = (
    "from quantstudy.executors.ray.nodes import without_api_server; from ray.scripts.scripts import main\n"
    "with without_api_server(): main()"
)


def namespace(host: str) -> str:
    return f"quantstudy-{os.getpid()}-{host}"


def ip(host: str, words: str) -> None:
    subprocess.run(["ip", "-n", namespace(host), *words.split()], check=True)


def on(host: str, *command: object) -> subprocess.Popen:
    cores = sorted(os.sched_getaffinity(0))[host == "second" :: 2]
    hidden = [chosen.folder / "first", HF_HUB_CACHE, "/dev/shm"] if host == "second" else []
    set_up = [f"hostname {host}", *(f"mount -t tmpfs tmpfs {folder}" for folder in hidden), 'exec "$@"']
    inside = ["ip", "netns", "exec", namespace(host), "unshare", "--uts", "sh", "-ec", "; ".join(set_up), "sh"]
    words = [*inside, "taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, command)]
    own = {"QUANTSTUDY_CACHE": str(chosen.folder / host / "cache"), "HF_HUB_OFFLINE": "1"}
    with (chosen.folder / f"{host}-{command[0]}.log").open("w") as log:
        return subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | own, cwd=chosen.folder / host)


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


chosen = options(__doc__, model=MODEL, cut_seconds=60)
download(find_files(chosen.model))
settings = {
    "model": chosen.model,
    "schemes": ["int8wo", "w4a16"],
    "modes": "eager",
    "workloads": [{"name": "latency", "input_tokens": 32, "output_tokens": 8}],
    "timing_seconds": 5,
    "tasks": ["builtin"],
}
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_USAGE_STATS_ENABLED": "0"}
with contextlib.ExitStack() as hosts:
    for host in ADDRESSES:
        (chosen.folder / host).mkdir()
        subprocess.run(["ip", "netns", "add", namespace(host)], check=True)
        hosts.callback(end_host, host)
    ip("first", f"link add link0 type veth peer name link0 netns {namespace('second')}")
    for host, address in ADDRESSES.items():
        for words in (f"address add {address}/24 dev link0", "link set link0 up", "link set lo up"):
            ip(host, words)
        role = "--head --include-dashboard=false" if host == "first" else f"--address={ADDRESSES['first']}:6379"
        sizes = f"--node-ip-address={address} --object-store-memory={2**29} --num-cpus=1"
        if on(host, "-c", RAY, "start", *role.split(), *sizes.split()).wait():
            sys.exit(f"Ray did not start on the {host} host.")

    ray = {"name": "ray", "output_dir": ".", "executor": "ray", "ray_address": f"{ADDRESSES['first']}:6379"}
    (chosen.folder / "first/study.yaml").write_text(json.dumps(settings | ray))
    began = time.monotonic()
    running = on("first", "-m", "quantstudy", "study", "study.yaml")
    while running.poll() is None and not has_run("second", "EngineCore"):
        time.sleep(1)
    print(f"After {time.monotonic() - began:.0f} s the second host serves, and the link is cut.", flush=True)
    ip("second", "link set link0 down")
    time.sleep(chosen.cut_seconds)
    ip("second", "link set link0 up")
    status = running.wait()
    said = (chosen.folder / "first--m.log").read_text().splitlines()
    print(*(line for line in said if "was measured on" in line or "is lost" in line), sep="\n")
    print(f"The study ended with status {status} after {time.monotonic() - began:.0f} s.", flush=True)

for name, results in {
    "Ray": Results(chosen.folder / "first/ray"),
    "Local": study(chosen.folder, "local", **settings)[0],
}.items():
    print(f"{name}:", results.grades(results.judgements(results.study.accuracy_budget)))
