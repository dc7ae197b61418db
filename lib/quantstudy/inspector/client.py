"""A plan's questions to the libraries. It imports none of them, and starts their process only for a new question."""

import functools
import json
import multiprocessing
import os
import threading
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

from quantstudy import redaction
from quantstudy.cache import work_folder
from quantstudy.files import digest, fingerprint, read_or_set_aside, write_atomically
from quantstudy.hardware import Machine, vllm_build
from quantstudy.processes.child import Child, child_environment
from quantstudy.versions import provenance

SWITCH = "QUANTSTUDY_INSPECT"
_PATIENCE_SECONDS = 300
_ANSWERING_PACKAGES = ("inspector", "vllm_plugin", "models", "schemes")


class Answer(NamedTuple):
    """One of three: what a library found, why it says no, or why it could not be asked."""

    facts: Any = None
    refusal: str | None = None
    unchecked: str | None = None


@functools.cache
def _software() -> str:
    """A digest of all the code that an answer depends on."""
    own = [fingerprint(Path(__file__).parents[1] / package) for package in _ANSWERING_PACKAGES]
    return digest([own, provenance()["packages"]])


def why_absent() -> str | None:
    """Why no question can be asked at all, if so."""
    if os.environ.get(SWITCH, "").lower() in ("0", "false", "no", "off"):
        return f"{SWITCH} is off"
    if not (find_spec("torch") and vllm_build()):
        return "vLLM is not installed here"
    return None


class Inspector:
    """Asks for one kind of device. It is a context manager, and its process ends with the block."""

    def __init__(self, machine: Machine) -> None:
        self.absent = why_absent()
        self._machine = machine
        self._running: tuple[Child, Connection] | None = None
        self._lock = threading.Lock()

    def ask(
        self,
        question: str,
        revision: object,
        machine: Machine | None = None,
        env: dict[str, str] | None = None,
        **arguments: Any,
    ) -> Answer:
        """Calls the function of that name in `questions`. `revision` changes when the files that it reads do."""
        if self.absent:
            return Answer(unchecked=self.absent)
        machine = machine or self._machine
        gpus = [gpu.model_dump() for gpu in machine.gpus]
        request = {"question": question, "arguments": arguments, "gpus": gpus, "env": env or {}}
        inherited = {
            name: value for name, value in os.environ.items() if name.startswith("VLLM_") and "KEY" not in name
        }
        key = digest([redaction.fingerprinted(request), revision, machine.cpu_flags, inherited, _software()])
        file = work_folder("plans") / f"{key}.json"
        with self._lock:
            answer = read_or_set_aside(file, json.loads)
            if answer is None:
                try:
                    answer = self._send(redaction.revealed(request))
                except (EOFError, ConnectionError, TimeoutError):
                    self.close()
                    self.absent = f"the process that asks them died or hung; see {self._log}"
                    return Answer(unchecked=self.absent)
                if not answer.pop("may_pass", False):
                    write_atomically(file, json.dumps(answer))
        return Answer(**answer)

    @property
    def _log(self) -> Path:
        return work_folder("logs") / "inspector.log"

    def _send(self, request: dict[str, Any]) -> dict[str, Any]:
        if not self._running:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                job = {"pipe": theirs.fileno(), "on_gpu": bool(self._machine.gpus)}
                quiet = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": ""}
                environment = {"VLLM_CACHE_ROOT": str(work_folder("vllm"))} | child_environment() | quiet
                child = Child("quantstudy.inspector.questions", job, self._log, environment, keeps=[theirs.fileno()])
            self._running = (child, ours)
        _, pipe = self._running
        pipe.send(request)
        if not pipe.poll(_PATIENCE_SECONDS):
            raise TimeoutError
        return pipe.recv()

    def close(self) -> None:
        if self._running:
            child, pipe = self._running
            child.stop()
            pipe.close()
            self._running = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
