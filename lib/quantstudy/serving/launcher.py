"""The owner of a study's devices and servers."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from quantstudy import redaction
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan, Variant
from quantstudy.runs.records import VariantKey
from quantstudy.serving.devices import reserved
from quantstudy.serving.environment import server_environment
from quantstudy.serving.server import Server

JOIN_VARIABLE = "QUANTSTUDY_LAUNCHER"


class Launcher:
    """Reserves devices, and starts the supervisor, whose children the servers are. Closing it ends and frees all.

    In a notebook that a study runs, it stands for that study's launcher, and closing it does nothing.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self._owned = contextlib.ExitStack()
        self._child: Child | None = None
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
        with contextlib.ExitStack() as owned:
            job = {"gpus": owned.enter_context(reserved(plan.machine, devices, run.folder, bool(plan.study.devices)))}
            child = Child("quantstudy.serving.supervisor", job, run.log("launcher"), server_environment(plan.machine))
            self._child = owned.enter_context(child)
            address = child.scratch.folder / "launcher"  # only its owner can enter that folder
            while not address.exists():  # so that others can join at once
                if not child.is_running:
                    raise ChildFailedError(child.log, 1)
                time.sleep(0.05)
            self._owned = owned.pop_all()
        return str(address), job["gpus"]

    @property
    def has_died(self) -> bool:
        return bool(self._child and not self._child.is_running)

    def start(self, variant: Variant, log: Path) -> Server:
        """Starts the variant's server on GPUs that no other has, unless it is up already."""
        assert variant.server
        spec = variant.server.model_dump(mode="json", exclude={"deploying"})
        for name in redaction.references_in(spec):
            if redaction.value_of(name) is None:
                raise BadInputError(f"The run does not store the value of {name}. Export it in your shell.")
        job = {
            "spec": redaction.revealed(spec),
            "devices": variant.devices,
            "log": str(log),
            "hidden": redaction.kept(),
        }
        return Server.model_validate(self._ask("start", label=str(variant.key), **job) | {"variant": variant.key})

    def exit_status(self, key: VariantKey) -> int | None:
        return self._ask("exit_status", label=str(key))

    def stop(self, keys: list[VariantKey]) -> None:
        self._ask("stop", labels=list(map(str, keys)))

    def _ask(self, verb: str, **arguments: Any) -> Any:
        """Calls one of the methods of the supervisor's `Servers`, and returns its result."""
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self.address)
                connection.sendall(json.dumps([verb, arguments]).encode())
                connection.shutdown(socket.SHUT_WR)
                return json.load(connection.makefile())
        except (OSError, ValueError):
            raise ExplainedError(
                "The process that owns the servers has died; see logs/launcher.log, and `dmesg` for a lack of memory. "
                "Finished results are safe, and the same command carries on."
            ) from None

    def close(self) -> None:
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def lending(gpus: tuple[int, ...]) -> dict[str, str]:
    """The variable by which quantize.ipynb uses GPUs that this process has reserved."""
    return {JOIN_VARIABLE: json.dumps([None, gpus])}


@contextlib.contextmanager
def gpus_for_quantizing(plan: Plan, count: int, holder: Path) -> Iterator[tuple[int, ...]]:
    """Those of the study that runs this notebook, or else some of its own."""
    if joined := json.loads(os.environ.get(JOIN_VARIABLE, "null")):
        yield tuple(joined[1])
    else:
        with reserved(plan.machine, count, holder, bool(plan.study.devices)) as gpus:
            yield gpus
