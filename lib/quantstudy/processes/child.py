"""Child processes and temporary folders that go when their owner does, however it dies.

A module runs in a process of its own so that its memory comes back, and so that a crash stays there.
"""

import contextlib
import fcntl
import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from quantstudy.cache import work_folder
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.processes import watchdog
from quantstudy.processes.log_filter import FilteredLog

# A Unix socket's path holds 107 bytes, of which the folder's own name takes 20 and Ray adds up to 68.
_LONGEST_PARENT = 19
_PIPE_BYTES = 2**20  # the most that Linux allows by default


class Scratch:
    """A private folder with a watchdog. `for_sockets` keeps its path short, even where TMPDIR is long."""

    def __init__(self, for_sockets: bool = True) -> None:
        parent = tempfile.gettempdir()
        if for_sockets and len(os.fsencode(parent)) > _LONGEST_PARENT:
            parent = "/tmp"
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="quantstudy.", dir=parent))
        except PermissionError:
            raise BadInputError(
                f"Cannot write in {parent}. Set TMPDIR to a folder whose path has at most {_LONGEST_PARENT} characters."
            ) from None
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        os.waitid(os.P_PID, self._watchdog.pid, os.WEXITED | os.WNOWAIT)  # until it has detached

    def watch(self, session: int) -> None:
        """Has the watchdog also kill a Unix session, if this process dies."""
        assert self._watchdog.stdin
        self._watchdog.stdin.write(b"%d " % session)

    @property
    def is_open(self) -> bool:
        return self._watchdog.returncode is None

    def close(self) -> None:
        if self.is_open:
            self._watchdog.communicate(watchdog.DISMISSAL)
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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


class Child:
    """A module running in a process of its own, with a watchdog that kills it if this process dies."""

    def __init__(
        self,
        module: str,
        job: Any,
        log: Path,
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        keeps: Sequence[int] = (),  # open files that the child inherits
    ) -> None:
        self.log = log
        self._log = FilteredLog(log)
        self.scratch = Scratch()
        with self._log.handed_over() as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=dict(environment or child_environment()) | {"TMPDIR": str(self.scratch.folder)},
                cwd=cwd,
                pass_fds=keeps,
                start_new_session=True,
            )
        self.scratch.watch(self._process.pid)
        # The job may hold a key, so it stays off the command line. The child waits for it, and so is watched first.
        assert self._process.stdin
        with contextlib.suppress(OSError):  # or a large job would hold this process up until the child has imported
            fcntl.fcntl(self._process.stdin, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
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

    def stop(self) -> None:
        if self.scratch.is_open:
            watchdog.kill_led_by(self._process.pid)
            self._process.wait()
            self._log.drain()
            self.scratch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Remote:
    """An object in a child process, whose methods this process calls. The child's module runs `serve_calls`."""

    def __init__(self, module: str, log: Path, environment: Mapping[str, str] | None = None) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = Child(module, theirs.fileno(), log, environment, keeps=[theirs.fileno()])

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Returns the method's result, or raises an error that it passes on. If the child dies, that is raised."""
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(timeout):
                raise TimeoutError
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._child.wait()
            raise ChildFailedError(self._child.log, 1) from None
        if error:
            raise error
        return result

    def stop(self) -> None:
        self._child.stop()
        self._pipe.close()


def serve_calls(target: object, passed_on: tuple[type[Exception], ...]) -> None:
    """In the child: answers a `Remote`. An error of another kind ends the process, with its traceback in the log."""
    pipe = Connection(read_job())
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((getattr(target, method)(*arguments), None))
        except passed_on as error:
            pipe.send((None, error))


def collect_garbage_rarely() -> None:
    """For a child that imports torch, a fifth of which is otherwise spent walking the growing heap."""
    gc.set_threshold(100_000)


def read_job() -> Any:
    """In the child: what the parent asked for."""
    return json.load(sys.stdin)
