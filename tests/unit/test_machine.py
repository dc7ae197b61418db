from types import SimpleNamespace

import pytest
from quantstudy import hardware
from quantstudy.errors import BadInputError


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
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=24 * 10**9),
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
