import contextlib
import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock
from helpers.studies import ROOT, survivors
from quantstudy import hardware
from quantstudy.errors import BadInputError
from quantstudy.processes.watchdog import kill_led_by
from quantstudy.serving.devices import reserved


@pytest.fixture
def three_gpus(monkeypatch):
    fake = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetName": lambda handle: "Card",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 6),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=24 * 10**9, used=0),
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=0),
        "nvmlDeviceGetMigMode": lambda handle: (0, 0),
        "nvmlSystemGetDriverVersion": lambda: "580.1",
    }
    for name, function in fake.items():
        monkeypatch.setattr(hardware.pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("visible", "indexes"), [(None, [0, 1, 2]), ("2, 0", [2, 0]), ("GPU-1a", [1]), ("", [])])
def test_only_visible_gpus_count(three_gpus, monkeypatch, visible, indexes):
    monkeypatch.setattr(hardware, "vllm_build", lambda: "gpu")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.index for gpu in hardware.detect_machine().gpus] == indexes


def test_a_cpu_build_of_vllm_sees_no_gpu(three_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "vllm_build", lambda: "cpu")
    assert hardware.detect_machine().gpus == []


def test_a_containers_limits_count(tmp_path, monkeypatch):
    for name, text in {
        "memory.max": "2000000000",
        "memory.stat": "anon 1900000000\nfile 5",
        "cpu.max": "100000 100000",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "_cgroup_folders", lambda controller: [tmp_path])
    found = hardware.detect_machine()
    assert (found.memory_bytes, found.free_memory_bytes, found.cores) == (2 * 10**9, 10**8, 1)


@pytest.mark.parametrize("text", ["8.0,80", "a100,80,1", "8.0,0,1", "8.0,inf,1"])
def test_a_bad_assumption_shows_the_form(text):
    with pytest.raises(BadInputError, match="CAPABILITY,GB,COUNT"):
        hardware.detect_machine(text)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["avx2"], " with AVX2"), (["avx2", "avx512f", "avx512_bf16"], " with AVX-512 and bfloat16"), ([], "")],
)
def test_processors_of_one_name_are_told_apart_by_their_instructions(flags, words):
    own = hardware.Machine(processor="EPYC", cores=2, cpu_flags=flags, memory_bytes=10**10, free_memory_bytes=0)
    assert own.describe() == f"EPYC, 2 cores{words}, 10 GB of memory"


@pytest.mark.parametrize(("visible", "mode"), [("MIG-1234", 0), ("1", 1)])
def test_a_partition_is_refused_by_name(three_gpus, monkeypatch, visible, mode):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(hardware.pynvml, "nvmlDeviceGetMigMode", lambda handle: (mode, mode))
    with pytest.raises(BadInputError, match="partitioned by MIG"):
        hardware.visible_gpus()


def test_two_jobs_whose_gpus_both_have_the_number_0_take_different_locks(three_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTSTUDY_LOCKS", str(tmp_path))
    with contextlib.ExitStack() as held:
        for job in ("one", "two"):
            monkeypatch.setattr(hardware.pynvml, "nvmlDeviceGetUUID", lambda handle, job=job: f"GPU-{job}")
            held.enter_context(reserved(hardware.detect_machine("8.0,80,1"), 1, tmp_path / job))
    assert sorted(path.stem for path in tmp_path.glob("*.holder")) == ["GPU-one", "GPU-two"]


def test_a_server_gets_a_gpu_that_no_other_study_has(three_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTSTUDY_LOCKS", str(tmp_path))
    machine = hardware.detect_machine("8.0,80,3")
    taken = hardware.gpu_uuids(machine.gpus)[0]
    with FileLock(tmp_path / f"{taken}.lock"), reserved(machine, 2, tmp_path) as gpus:
        assert gpus == (1, 2)


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(("release", "counts"), [("12.6", False), ("12.9", True), ("13.0", True)])
def test_an_old_nvcc_counts_as_none(tmp_path, monkeypatch, release, counts):
    program(tmp_path / "bin/nvcc", f"echo 'Cuda compilation tools, release {release}, V{release}.77'")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert hardware.detect_machine().has_cuda_toolkit == counts


def set_up_with(folder, nvidia_smi):
    """What `./run` says until it has chosen its device, and finds that it cannot build an environment."""
    program(folder / "nvidia-smi", nvidia_smi)
    program(folder / "micromamba", "exit 1")
    own = {"PATH": f"{folder}:{os.defpath}", "QUANTSTUDY_ENVIRONMENTS": str(folder)}
    return subprocess.run([ROOT / "run", "--help"], env=own, capture_output=True, text=True).stderr


def test_set_up_chooses_the_gpu_however_slowly_several_are_listed(tmp_path):
    four_gpus = "for gpu in 0 1 2 3; do echo 580.95.05; sleep 0.005; done"
    assert ["building the gpu environment" in set_up_with(tmp_path, four_gpus) for _ in range(20)] == [True] * 20


def test_set_up_says_so_when_it_takes_the_cpu_beside_a_broken_driver(tmp_path):
    assert "so this runs on the CPU" in set_up_with(tmp_path, "echo 'NVIDIA-SMI has failed'; exit 9")


@pytest.mark.parametrize("leading", [{"process_group": 0}, {"start_new_session": True}])
def test_a_leader_is_killed_with_all_that_it_started_and_nothing_else(leading):
    command = ["bash", "-c", "sleep 60 & echo; wait"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, **leading) as leader,
        subprocess.Popen(["sleep", "60"]) as neighbour,
    ):
        leader.stdout.readline()
        family = [psutil.Process(leader.pid), *psutil.Process(leader.pid).children()]
        kill_led_by(leader.pid)
        is_spared = neighbour.poll() is None
        neighbour.kill()
    assert (len(family), survivors(family, seconds=0), is_spared) == (2, [], True)
