"""The process that owns a study's servers, so that they can outlive one notebook and none outlives the study.

On a CPU it imports vLLM once and forks each `vllm serve` from there. A start then takes seconds, and the servers share
the memory of their imports.
"""

import contextlib
import faulthandler
import getpass
import json
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from quantstudy.processes import HOST
from quantstudy.processes.child import serve_calls
from quantstudy.processes.log_filter import FilteredLog
from quantstudy.processes.watchdog import kill_led_by
from quantstudy.redaction import VAULT, Secrets
from quantstudy.schemes.server_spec import Command, Place, ServerSpec, serve_command
from quantstudy.serving import GPUS_VARIABLE
from quantstudy.vllm_plugin import KEY_VARIABLE, entry_point

_GRACE_SECONDS = 10


class Servers:
    """The running servers, by label. `Launcher` calls `start`, `exit_status` and `stop`."""

    def __init__(self, gpus: list[int]) -> None:
        self._gpus = gpus
        self._can_fork = not gpus and _import_vllm()
        self._started: dict[str, dict[str, Any]] = {}
        self._logs: dict[str, FilteredLog] = {}

    def start(self, label: str, spec: dict[str, Any], devices: int, log: Path, hidden: Secrets) -> dict[str, Any]:
        """Starts a server, unless the one with this label is still up."""
        if label not in self._started:
            name = f"study-{secrets.token_hex(6)}"
            key = secrets.token_hex(24)
            in_use = Counter(gpu for server in self._started.values() for gpu in server["gpus"])
            gpus = tuple(sorted(self._gpus, key=in_use.__getitem__)[:devices])
            place = Place(names=(name,), port=self._free_port(), gpus=gpus)
            described = ServerSpec.model_validate(spec)
            self._logs[label] = FilteredLog(log, hidden)
            with self._logs[label].input as output:
                pid = os.fork()
                if pid == 0:
                    self._become_server(serve_command(described, "measure", place), key, output.fileno())
            with contextlib.suppress(PermissionError):
                os.setpgid(pid, pid)
            caches_prefixes = described.measuring.flags["enable_prefix_caching"]
            endpoint = {"port": place.port, "name": name, "key": key, "caches_prefixes": caches_prefixes}
            started = {"pid": pid, "gpus": gpus, "endpoint": endpoint, "log": log, "began": time.time()}
            self._started[label] = started | {"status": None}
        return self._started[label]

    def exit_status(self, label: str) -> int | None:
        server = self._started[label]
        if server["status"] is None:
            pid, status = os.waitpid(server["pid"], os.WNOHANG)
            if pid:
                server["status"] = os.waitstatus_to_exitcode(status)
                self._logs[label].drain()
        return server["status"]

    def stop(self, labels: list[str]) -> None:
        """Asks the servers to end, and then kills whatever is left of them."""
        labels = [label for label in labels if label in self._started]
        for label in labels:
            if self.exit_status(label) is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._started[label]["pid"], signal.SIGCONT)  # whoever paused it may have been killed
                os.kill(self._started[label]["pid"], signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(self.exit_status(label) is None for label in labels):
            time.sleep(0.05)
        for label in labels:
            # Even a clean stop leaves a process behind. The next server needs its memory, so wait until it is gone.
            kill_led_by(self._started[label]["pid"])
            self.exit_status(label)
            del self._started[label]

    def _free_port(self) -> int:
        """One below those that Linux hands out, which any connection could take while the server imports."""
        taken = {server["endpoint"]["port"] for server in self._started.values()}
        while True:
            port = secrets.choice(range(20_000, 32_768))
            if port not in taken:
                with contextlib.suppress(OSError), socket.create_server((HOST, port)):
                    return port

    def _become_server(self, serve: Command, key: str, output: int) -> NoReturn:
        """Turns the forked child into `vllm serve`, in a process group of its own."""
        environment, command = serve
        status = 1
        try:
            os.setpgid(0, 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)  # the plugin does so only later
            os.environ.pop(VAULT, None)
            os.environ.update(environment | {KEY_VARIABLE: key})
            # Many variables are read on import, so a server that has its own needs a new interpreter.
            if environment or not self._can_fork:
                module = entry_point.__name__ if self._can_fork else "vllm.entrypoints.cli.main"
                os.execv(sys.executable, [sys.executable, "-P", "-m", module, *command[1:]])
            entry_point.serve_on_cpu(command)
            status = 0
        except SystemExit as request:
            status = 1 if isinstance(request.code, str) else request.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def _import_vllm() -> bool:
    try:
        entry_point.import_vllm()
    except Exception:
        traceback.print_exc()
        return False  # each server then meets the same error, in a log that its failure points to
    return True


def _keep_precompiled_headers() -> None:
    """Leads Inductor's temporary folder to its cache. It builds headers there whatever its settings, which is slow."""
    cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        cache.mkdir(parents=True, exist_ok=True)
        Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}").symlink_to(cache.resolve())


if __name__ == "__main__":
    _keep_precompiled_headers()
    serve_calls(Servers(json.loads(os.environ.pop(GPUS_VARIABLE))), passed_on=())
