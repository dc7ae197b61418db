"""Child processes and temporary folders that go when their owner does, however it dies.

A module runs in a process of its own so that its memory comes back, and so that a crash stays there.
"""

import contextlib
import gc
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from quantstudy.cache import work_folder
from quantstudy.errors import ExplainedError, writing_in
from quantstudy.processes import watchdog
from quantstudy.processes.log_filter import FilteredLog

# A Unix socket's path holds 107 bytes, of which the folder's own name takes 20 and Ray adds up to 68.
_LONGEST_PARENT = 19


class Scratch(contextlib.ExitStack):
    """A private folder, which closing removes. `for_sockets` keeps its path short, even where TMPDIR is long."""

    def __init__(self, for_sockets: bool = True) -> None:
        super().__init__()
        parent = tempfile.gettempdir()
        if for_sockets and len(os.fsencode(parent)) > _LONGEST_PARENT:
            parent = "/tmp"
        with writing_in(parent, f"Set TMPDIR to a folder whose path has at most {_LONGEST_PARENT} characters."):
            self.folder = Path(tempfile.mkdtemp(prefix="quantstudy.", dir=parent))
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        os.waitid(os.P_PID, self._watchdog.pid, os.WEXITED | os.WNOWAIT)  # until it has detached
        self.callback(self._watchdog.communicate, watchdog.DISMISSAL)

    def watch(self, session: int) -> None:
        """Has the folder's watchdog also kill a Unix session, if this process dies."""
        assert self._watchdog.stdin
        self._watchdog.stdin.write(b"%d " % session)


class ChildFailedError(ExplainedError):
    """A child process ended with a status other than 0."""

    def __init__(self, log: Path, status: int) -> None:
        super().__init__(f"A child process ended with status {status}. Its log is {log}.")
        self.log = log
        self.status = status


def child_environment() -> dict[str, str]:
    """The variables of a child process.

    A Jupyter kernel's PATH need not hold its own environment, where Inductor looks for the compiler, so that is added.
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    inherited = {name: value for name, value in os.environ.items() if name not in ("JPY_SESSION_NAME", "FORCE_COLOR")}
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(work_folder("inductor"))}
    fixed = {"PATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_COLOR": "1"}
    fixed["PYTHONHASHSEED"] = "0"  # some tasks order their items or choices by a set
    return defaults | inherited | fixed


class Child(contextlib.ExitStack):
    """A module running in a process of its own. Closing kills it, and so does a watchdog if this process dies."""

    def __init__(
        self,
        module: str,
        job: Any,
        log: Path,
        environment: Mapping[str, str] | None = None,
        keeps: Sequence[int] = (),  # open files that the child inherits
    ) -> None:
        super().__init__()
        self.log = log
        filtered = FilteredLog(log)
        scratch = self.enter_context(Scratch())
        with filtered.input as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=dict(environment or child_environment()) | {"TMPDIR": str(scratch.folder)},
                pass_fds=keeps,
                start_new_session=True,
            )
        scratch.watch(self._process.pid)
        self.callback(filtered.drain)  # closing runs these from the last to the first
        self.callback(self._process.wait)
        self.callback(watchdog.kill_led_by, self._process.pid)
        # The job may hold a key, so it stays off the command line. The child waits for it, and so is watched first.
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(job).encode())

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Waits for a clean exit, and leaves nothing of the child behind."""
        with self:
            while self.is_running:
                meanwhile()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(timeout=1)
            meanwhile()
            if self._process.returncode:
                raise ChildFailedError(self.log, self._process.returncode)


class Remote:
    """An object in a child process, whose methods this process calls. The child's module runs `serve_calls`."""

    def __init__(self, module: str, log: Path, environment: Mapping[str, str] | None = None) -> None:
        self._scratch = Scratch()
        self.address = str(self._scratch.folder / "calls")  # only its owner can enter that folder
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen()  # here, so that calls can queue while the child imports
            self.child = Child(module, listener.fileno(), log, environment, keeps=[listener.fileno()])

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Like `call_at`, but raises ChildFailedError if the child dies."""
        try:
            return call_at(self.address, method, *arguments, timeout=timeout)
        except (EOFError, ConnectionError):
            self.child.wait()
            raise ChildFailedError(self.child.log, 1) from None

    def stop(self) -> None:
        self.child.close()
        self._scratch.close()


def call_at(address: str, method: str, *arguments: Any, timeout: float | None = None) -> Any:
    """Calls a method of the `Remote` at this address, from any process. Returns its result, or raises its error."""
    with Client(address) as connection:
        connection.send((method, arguments))
        if not connection.poll(timeout):
            raise TimeoutError
        result, error = connection.recv()
    if error:
        raise error
    return result


def serve_calls(target: object, passed_on: tuple[type[Exception], ...]) -> None:
    """In the child: answers a `Remote`. An error of another kind ends the process, with its traceback in the log."""
    listener = socket.socket(fileno=read_job())
    sockets: list[socket.socket | Connection] = [listener]
    # A forked server that kept them open would leave callers waiting after this process has died.
    os.register_at_fork(after_in_child=lambda: [each.close() for each in sockets])
    while True:
        with Connection(listener.accept()[0].detach()) as connection:
            sockets[1:] = [connection]
            try:
                request = connection.recv_bytes()
            except (EOFError, OSError):  # a caller may be killed at any moment
                continue
            method, arguments = pickle.loads(request)
            reply: tuple[Any, Exception | None]
            try:
                reply = getattr(target, method)(*arguments), None
            except passed_on as error:
                reply = None, error
            with contextlib.suppress(ConnectionError):
                connection.send(reply)


def collect_garbage_rarely() -> None:
    """For a child that imports torch, a fifth of which is otherwise spent walking the growing heap."""
    gc.set_threshold(100_000)


def read_job() -> Any:
    """In the child: what the parent asked for."""
    return json.load(sys.stdin)
