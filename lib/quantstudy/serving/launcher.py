"""Starting and stopping servers, through the process that owns them."""

import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from quantstudy import redaction
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.hardware import Machine
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.serving.command import server_environment
from quantstudy.serving.endpoint import Endpoint

ADDRESS_VARIABLE = "QUANTSTUDY_LAUNCHER"


class Launcher:
    """A client of the supervisor, the process that owns the servers.

    It joins the supervisor of the study that runs this notebook or, in a notebook run alone, starts one.
    """

    def __init__(self, machine: Machine, log: Path) -> None:
        self._child: Child | None = None
        self.address = os.environ.get(ADDRESS_VARIABLE, "")
        if not self.address:
            job = {"socket": "launcher", "preload": not machine.gpus}
            self._child = Child("quantstudy.serving.supervisor", job, log, server_environment(machine))
            self.address = str(self._child.scratch.folder / "launcher")  # only its owner can enter that folder
            while not Path(self.address).exists():  # so that others can join at once
                if not self._child.is_running:
                    self._child.stop()
                    raise ChildFailedError(self._child.log, 1)
                time.sleep(0.05)

    @property
    def is_shared(self) -> bool:
        return self._child is None

    @property
    def has_died(self) -> bool:
        return bool(self._child and not self._child.is_running)

    def start(self, label: str, command: list[str], environment: dict[str, str], log: Path) -> "ServerProcess":
        for name in redaction.references_in([command, environment]):
            if redaction.value_of(name) is None:
                raise BadInputError(f"The run does not store the value of {name}. Export it in your shell.")
        start = redaction.revealed({"command": command, "environment": environment})
        server = self.ask("start", label=label, log=str(log), hidden=redaction.kept(), **start)
        endpoint = Endpoint(**server["endpoint"])
        return ServerProcess(self, label, server["pid"], endpoint, Path(server["log"]), server["began"])

    def stop(self, labels: list[str]) -> None:
        self.ask("stop", labels=labels)

    def ask(self, verb: str, **arguments: Any) -> Any:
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
        if self._child:
            self._child.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class ServerProcess:
    """A server that was started. It may not be ready yet, or may have ended."""

    launcher: Launcher
    label: str
    pid: int
    endpoint: Endpoint
    log: Path
    began: float

    def exit_status(self) -> int | None:
        return self.launcher.ask("exit_status", label=self.label)
