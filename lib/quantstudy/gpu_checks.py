"""`quantstudy check-gpu`: the parts of a study that need a GPU and PyTorch, but not vLLM."""

import copy
import functools
import os
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch

from quantstudy.hardware import Machine, detect_machine, gpu_uuids, visible_gpus
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.library import Method
from quantstudy.schemes.recipes import Target
from quantstudy.speed.meters import metering
from quantstudy.units import format_bytes
from quantstudy.vllm_plugin.logprobs import divergence_from, sketch_of
from quantstudy.vllm_plugin.patches import allow_torchao_cpu_int4
from quantstudy.vllm_plugin.worker_metrics import gpu_bandwidth

_WIDTH = 1024
_BATCHES = (256, 1, 16)  # vLLM compiles for a large batch, and then sends small ones
_MOST_ERROR = {8: 0.05, 4: 0.2}  # relative, by bits. A wrong kernel gives about 1


class CheckResult(NamedTuple):
    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class SkipError(Exception):
    """The check cannot be made here."""


def run_checks() -> Iterator[CheckResult]:
    """Runs each check on the first GPU that PyTorch sees."""
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as NVML numbers them
    gpus, driver = visible_gpus()
    machine = detect_machine().model_copy(update={"gpus": gpus, "driver": driver})
    device = torch.device("cuda")
    checks: dict[str, Callable[[], str]] = {
        "survey": lambda: check_survey(machine),
        "energy": lambda: check_energy(machine, device),
        "bandwidth": lambda: check_bandwidth(device),
        "KL sketch": lambda: check_sketch(device),
    }
    for name, method in CATALOGUE.items():
        for mode in ("eager", "compiled") if method.library == "torchao" else ():
            checks[f"{name} ({mode})"] = functools.partial(check_recipe, method, mode, machine, device)
    for name, check in checks.items():
        try:
            _require_gpu(machine)
            yield CheckResult(name, "passed", check())
        except SkipError as reason:
            yield CheckResult(name, "skipped", str(reason))
        except Exception as error:
            yield CheckResult(name, "failed", " ".join(f"{type(error).__name__}: {error}".split())[:300])


def _require_gpu(machine: Machine) -> None:
    if not machine.gpus:
        raise SkipError("the NVIDIA driver shows no GPU")
    if not torch.cuda.is_available():
        raise SkipError(f"PyTorch {torch.__version__} cannot use the GPU")


def _expect(holds: bool, finding: str) -> str:
    if not holds:
        raise ValueError(finding)
    return finding


def check_survey(machine: Machine) -> str:
    """Checks that NVML and PyTorch agree on which GPU is the first."""
    seen = torch.cuda.get_device_properties(0)
    is_same = str(seen.uuid) in gpu_uuids(machine.gpus)[0] and machine.gpus[0].capability == (seen.major, seen.minor)
    toolkit = "an nvcc" if machine.has_cuda_toolkit else "no nvcc"
    return _expect(is_same, f"{machine.describe()}, driver {machine.driver}, {toolkit} of 12.9 or newer")


def check_energy(machine: Machine, device: torch.device, seconds: float = 2) -> str:
    matrix = torch.randn(4096, 4096, device=device, dtype=torch.float16)
    with metering(os.getpid(), [machine.gpus[0].index]) as reading:
        began = time.monotonic()
        while time.monotonic() - began < seconds:
            (matrix @ matrix).sum().item()
    if reading.joules is None:
        raise SkipError("this GPU has no energy counter")
    watts = reading.joules / seconds
    return _expect(10 < watts < 2000, f"{watts:.0f} W while multiplying")


def check_bandwidth(device: torch.device) -> str:
    bandwidth = gpu_bandwidth(device)
    if bandwidth is None:
        raise SkipError("the GPU's memory is taken")
    return _expect(5e10 < bandwidth < 3e13, f"{format_bytes(bandwidth)}/s")


def check_sketch(device: torch.device) -> str:
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 256, 32_000, generator=generator).to(device)
    theirs = (2 * logits).log_softmax(1)
    ours = (2 * logits + 0.3 * noise).log_softmax(1)
    exact = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    sketched = divergence_from(sketch_of(theirs, torch.rand(256, generator=generator)), ours).mean().item()
    return _expect(abs(sketched / exact - 1) < 0.05, f"{sketched:.4f} nats, against {exact:.4f} over the vocabulary")


def check_recipe(method: Method, mode: str, machine: Machine, device: torch.device) -> str:
    """Quantizes one linear layer by the catalogue's recipe, and compares its outputs with the unquantized ones."""
    if not find_spec("torchao"):
        raise SkipError("torchao is not installed")
    if machine.gpus and machine.capability < method.min_capability:
        raise SkipError("it needs capability {}.{}".format(*method.min_capability))
    from torchao.core.config import config_from_dict
    from torchao.quantization import quantize_

    allow_torchao_cpu_int4()
    dtype = "float16" if machine.gpus and machine.capability < (8, 0) else "bfloat16"
    torch.manual_seed(0)
    plain = torch.nn.Linear(_WIDTH, _WIDTH, bias=False, device=device, dtype=getattr(torch, dtype))
    layer = copy.deepcopy(plain)
    quantize_(layer, config_from_dict(method.recipe(Target(bool(machine.gpus), dtype, 128, []))))
    if mode == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, dynamic=True, fullgraph=True)
    errors = []
    with torch.no_grad():
        for batch in _BATCHES:
            inputs = torch.randn(batch, _WIDTH, device=device, dtype=plain.weight.dtype)
            expected = plain(inputs).float()
            errors.append(((layer(inputs) - expected).norm() / expected.norm()).item())
    is_sound = all(0 < error < _MOST_ERROR[int(method.bits)] for error in errors)  # 0 would be an unquantized layer
    return _expect(is_sound, f"outputs are off by at most {max(errors):.1%}")
