"""Real Ray on this machine. The cluster has a head that does no work, and two workers with caches of their own."""

import contextlib
import secrets
import subprocess
import sys
import time

import psutil
import pytest
from helpers import loopback_only, studies, tiny_models
from helpers.tiny_models import ATTENTION_PARAMETERS, EXPERTS, HIDDEN, LAYERS, MLP_PARAMETERS, OTHER_PARAMETERS
from quantstudy.analysis.frames import Results
from quantstudy.cache import cache_folder
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.executors.cluster import without_api_server


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for name, value in {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}.items():
        monkeypatch.setenv(name, value)  # the second keeps Ray on loopback
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))  # or Ray writes one into the home folder
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 200 * 2**20, "node_ip_address": "127.0.0.1"}
    with without_api_server():
        cluster = Cluster(initialize_head=True, head_node_args=small | {"num_cpus": 0, "include_dashboard": False})
    workers = {}
    for name in ("one", "two"):
        own = {"QUANTSTUDY_CACHE": str(tmp_path / name / "cache")}
        workers[name] = cluster.add_node(num_cpus=1, env_vars=own, **small)
    yield cluster, workers
    cluster.shutdown()


def engines_of(worker):
    family = psutil.Process(worker.all_processes["raylet"][0].process.pid).children(recursive=True)
    with contextlib.suppress(psutil.Error):
        return [process for process in family if "EngineCore" in process.name()]
    return []


def test_a_study_survives_the_loss_of_a_node(cluster, tiny_model, tmp_path):
    cluster, workers = cluster
    (tmp_path / "prose.txt").write_text("\n\n".join(evaluation_paragraphs()[:20]))
    settings = {
        "schemes": ["int8wo", "w8a8"],  # two bundles, of which the second waits for the reference's scores
        "modes": "eager",
        "tasks": "prose.txt",
        "limit": "auto",
        "context_length": 256,
    }
    ray = {"executor": "ray", "ray_address": cluster.address}
    command = studies.command(
        "study", studies.write_study(tmp_path, model=tiny_model, **studies.SMALL | settings | ray)
    )
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as study:
        while not (busy := [name for name, worker in workers.items() if engines_of(worker)]):
            assert study.poll() is None, study.stdout.read()
            time.sleep(1)
        engines = engines_of(workers[busy[0]])
        cluster.remove_node(workers.pop(busy[0]), allow_graceful=False)
        assert studies.survivors(engines) == []
        said = study.communicate()[0]
    assert (study.returncode, "is lost, so that is run again" in said) == (0, True), said
    assert [row["status"] for row in studies.read_variants(tmp_path / "run").values()] == ["measured"] * 3
    for group in Results(tmp_path / "run").evidence.timings:
        assert len({block.machine for block in group.blocks}) == 1
        assert "baseline" in {block.scheme for block in group.blocks}
    results = studies.read_results(tmp_path / "run")
    assert 0 < results["w8a8", "eager", "prose", "kl"][0] < 0.05
    (survivor,) = workers
    for cache in (tmp_path / survivor / "cache", cache_folder()):
        assert list(cache.glob("checkpoints/dense-w8a8-*/model.safetensors"))
    assert list((tmp_path / survivor / "cache").glob("*/inputs/*/prose.txt"))


@pytest.fixture(scope="module")
def on_its_own_ray(trained, tmp_path_factory):
    """A study's run, its processes and where they listened. The model has experts, which spares another study."""
    folder, model = tmp_path_factory.mktemp("own-ray"), trained(tiny_models.write_mixture_of_experts)
    settings = {"schemes": "int8wo", "modes": "eager", "tasks": [], "executor": "ray"}
    settings["workloads"] = [{"name": "first", "output_tokens": 4}, {"name": "second", "output_tokens": 500}]
    command = studies.command("study", studies.write_study(folder, model=model, **studies.SMALL | settings))
    command = loopback_only.command(command, folder / "unrouted")
    family, hosts, finished_first = set(), set(), None
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as study:
        while study.poll() is None:
            for process in psutil.Process(study.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    family.add(process)
                    hosts |= studies.listening_hosts(process)
                    if not finished_first and "ray::measuring" in str(process.cmdline()):
                        finished_first = _kill_at_second_workload(process, folder / "run")
            time.sleep(1)
        assert study.returncode == 0, study.stdout.read()
    return folder / "run", family, hosts, finished_first


def _kill_at_second_workload(worker, run):
    """Returns the blocks that had reached the run by then."""
    if studies.is_doing(run, "timing second") and (blocks := Results(run).blocks):
        worker.kill()
        return blocks
    return None


def test_what_had_ended_before_a_worker_died_is_not_done_again(on_its_own_ray):
    run, _, _, finished_first = on_its_own_ray
    blocks = Results(run).blocks
    assert [block for block in blocks if block.workload == "first"] == finished_first
    assert {block.start for block in blocks} > {block.start for block in finished_first}


def test_a_ray_of_the_studys_own_stays_on_loopback_and_ends_with_it(on_its_own_ray):
    run, family, hosts, _ = on_its_own_ray
    assert hosts == {"127.0.0.1"}
    assert (run.parent / "unrouted").read_text() == "0"
    assert studies.survivors(family) == []
    assert [row["status"] for row in studies.read_variants(run).values()] == ["measured"] * 2


def test_an_attempt_to_leave_loopback_is_counted(tmp_path):
    attempt = "import socket; socket.socket().connect_ex(('192.0.2.1', 80))"  # an address kept for examples
    subprocess.run(loopback_only.command([sys.executable, "-c", attempt], tmp_path / "unrouted"), check=True)
    assert (tmp_path / "unrouted").read_text() == "1"


def test_a_mixture_of_experts_shows_its_true_quantized_share(on_its_own_ray):
    run, *_ = on_its_own_ray
    total = ATTENTION_PARAMETERS + EXPERTS * MLP_PARAMETERS + OTHER_PARAMETERS + LAYERS * EXPERTS * HIDDEN
    shares = {key[0]: float(row["quantized_share"]) for key, row in studies.read_variants(run).items()}
    assert shares == pytest.approx({"baseline": 0, "int8wo": ATTENTION_PARAMETERS / total}, rel=1e-4)
    assert "int8wo leaves experts unquantized" in (run / "report.html").read_text()


def test_a_cluster_that_does_not_answer_is_an_error_and_no_wait(tiny_model, tmp_path):
    address = f"127.0.0.1:{studies.free_port()}"
    finished = studies.quantstudy(
        "plan", studies.write_study(tmp_path, model=tiny_model, executor="ray", ray_address=address)
    )
    assert (finished.returncode, "No Ray cluster answers" in finished.stderr) == (2, True)
