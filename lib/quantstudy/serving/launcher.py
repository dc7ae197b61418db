"""The owner of a study's devices and servers, and the variables that its servers and quantizers start with."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from quantstudy import redaction
from quantstudy.cache import work_folder
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.hardware import Machine
from quantstudy.processes.child import Remote, call_at, child_environment
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan, Variant
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.server_spec import WORKERS_ON_LOOPBACK, on_gpus
from quantstudy.serving import GPUS_VARIABLE
from quantstudy.serving.devices import reserved
from quantstudy.serving.server import Server

JOIN_VARIABLE = "QUANTSTUDY_LAUNCHER"
API_KEY = "VLLM_API_KEY"
INT8_ACTIVATIONS = "VLLM_CPU_INT4_W4A8"
_TCMALLOC = "libtcmalloc_minimal.so.4"
_SERVER_PRELOADS = (_TCMALLOC, "libomp.so")
# Each would change, without a word, what is measured or who may reach it.
_NOT_INHERITED = ("VLLM_CPU_CI_ENV", "VLLM_CPU_KVCACHE_SPACE", API_KEY, "VLLM_SERVER_DEV_MODE", "VLLM_PLUGINS")


class Launcher(contextlib.ExitStack):
    """Reserves devices, and starts the supervisor, whose children the servers are. Closing it ends and frees all.

    In a notebook that a study runs, it stands for that study's launcher, and closing it does nothing.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__()
        self._supervisor: Remote | None = None
        joined = json.loads(os.environ.get(JOIN_VARIABLE, "null"))
        address, gpus = joined or self._start_supervisor(run, plan)
        self.address: str = address
        self.gpus = tuple(gpus)

    @property
    def invitation(self) -> dict[str, str]:
        """The variable by which a notebook joins this launcher."""
        return {JOIN_VARIABLE: json.dumps([self.address, self.gpus])}

    def _start_supervisor(self, run: Run, plan: Plan) -> tuple[str, tuple[int, ...]]:
        devices = max((plan.variant(key).devices for key in plan.ready_variants), default=1)
        with contextlib.ExitStack() as unless_started:
            gpus = unless_started.enter_context(reserved(plan.machine, devices, run.folder, bool(plan.study.devices)))
            environment = server_environment(plan.machine) | {GPUS_VARIABLE: json.dumps(gpus)}
            self._supervisor = Remote("quantstudy.serving.supervisor", run.log("launcher"), environment)
            self.push(unless_started.pop_all())
        self.callback(self._supervisor.stop)
        return self._supervisor.address, gpus

    @property
    def has_died(self) -> bool:
        return bool(self._supervisor and not self._supervisor.child.is_running)

    def start(self, variant: Variant, log: Path) -> Server:
        """Starts the variant's server on GPUs that no other has, unless it is up already."""
        assert variant.server
        spec = variant.server.model_dump(mode="json", exclude={"deploying"})
        for name in redaction.references_in(spec):
            if redaction.value_of(name) is None:
                raise BadInputError(f"The run does not store the value of {name}. Export it in your shell.")
        started = self._ask("start", str(variant.key), redaction.revealed(spec), variant.devices, log, redaction.kept())
        return Server.model_validate(started | {"variant": variant.key})

    def exit_status(self, key: VariantKey) -> int | None:
        return self._ask("exit_status", str(key))

    def stop(self, keys: list[VariantKey]) -> None:
        self._ask("stop", list(map(str, keys)))

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Calls one of the methods of the supervisor's `Servers`, and returns its result."""
        try:
            return call_at(self.address, method, *arguments)
        except (OSError, EOFError):
            raise ExplainedError(
                "The process that owns the servers has died; see logs/launcher.log, and `dmesg` for a lack of memory. "
                "Finished results are safe, and the same command carries on."
            ) from None


def lending(gpus: tuple[int, ...]) -> dict[str, str]:
    """The variable by which quantize.ipynb uses GPUs that this process has reserved."""
    return {JOIN_VARIABLE: json.dumps([None, gpus])}


@contextlib.contextmanager
def gpus_for_quantizing(plan: Plan, count: int, holder: Path) -> Iterator[tuple[int, ...]]:
    """Gives the GPUs of the study that runs this notebook, or else reserves some."""
    if joined := json.loads(os.environ.get(JOIN_VARIABLE, "null")):
        yield tuple(joined[1])
    else:
        with reserved(plan.machine, count, holder, bool(plan.study.devices)) as gpus:
            yield gpus


def server_environment(machine: Machine) -> dict[str, str]:
    """A server's variables: defaults, then the user's own, then those that the study fixes."""
    inherited = {name: value for name, value in child_environment().items() if name not in _NOT_INHERITED}
    fixed = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"} | WORKERS_ON_LOOPBACK
    defaults = {"VLLM_CACHE_ROOT": str(work_folder("vllm"))}
    if not machine.gpus:
        defaults |= _cpu_defaults(machine)
        fixed["LD_PRELOAD"] = _preloads(_SERVER_PRELOADS)
    return defaults | inherited | fixed


def cpu_threads(machine: Machine) -> int:
    """How many threads a CPU server computes on. A large machine keeps a core for the HTTP server and the client."""
    return machine.cores - 1 if machine.cores > 4 else machine.cores


def thread_settings(machine: Machine) -> dict[str, str]:
    """How a CPU server uses its cores: as this shell says, or else as suits the machine."""
    defaults = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(cpu_threads(machine)),
        "KMP_BLOCKTIME": "10",  # milliseconds that idle threads spin; the default 200 would run into the next turn
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker lives in the engine's process
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def int4_settings(machine: Machine) -> dict[str, str]:
    """Keeps W4A16 what its name says, unless this shell says otherwise. With AMX, vLLM would run it as W4A8."""
    return {INT8_ACTIVATIONS: os.environ.get(INT8_ACTIVATIONS, "0")} if machine.has_amx else {}


def _cpu_defaults(machine: Machine) -> dict[str, str]:
    # vLLM sets these two for the engine, but a forked engine has read them already.
    inductor = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CPP_DYNAMIC_THREADS": "1"}
    if (Path(sys.prefix) / "bin" / "g++").exists():
        # Spares each variant from test-compiling for instruction sets that the pinned compiler is known to have.
        inductor["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    return thread_settings(machine) | int4_settings(machine) | inductor


def quantizer_environment(gpus: tuple[int, ...]) -> dict[str, str]:
    # Servers may be compiling beside it, and threads that spin while they wait would starve them.
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} | child_environment() | on_gpus(gpus)
    # The C library's allocator has every large tensor's pages faulted in anew.
    return environment if gpus else environment | {"LD_PRELOAD": _preloads([_TCMALLOC])}


def preloaded_libraries(names: Sequence[str] = _SERVER_PRELOADS) -> list[Path]:
    """tcmalloc and OpenMP, where the environment has them."""
    libraries = [Path(sys.prefix) / "lib" / name for name in names]
    return [path for path in libraries if path.exists()]


def _preloads(names: Sequence[str]) -> str:
    """LD_PRELOAD, with the user's own first."""
    inherited = os.environ.get("LD_PRELOAD", "").split()
    return ":".join([*inherited, *map(str, preloaded_libraries(names))])
