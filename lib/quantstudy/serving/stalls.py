"""Noticing a server that has stopped making progress, and ending it so that the study can go on."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import psutil

from quantstudy.hardware import gpus_are_idle
from quantstudy.serving.endpoint import ServerError
from quantstudy.serving.server import Server
from quantstudy.vllm_plugin.routes import IN_FLIGHT_ROUTE

LOOK_SECONDS = 10  # most blocks are over before the first look
_FROZEN_LOOKS = 3
_FEWEST_BUSY_LOOKS = 9
_TIMES_THE_PACE = 5
_IDLE_CORES = 0.15  # a server that waits still polls


def log_stacks(pid: int) -> None:
    """Has every process of the server write where it stands to its log. Any that cannot yet do so ends."""
    for process in _processes(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGUSR2)
            process.resume()
            time.sleep(1)  # they write a word at a time, so two at once cannot be read


@contextlib.contextmanager
def watching(server: Server, usual_seconds: float = 0) -> Iterator[None]:
    """Ends the server if it stalls within the block, and raises ServerError.

    `usual_seconds` is how long such a block has taken before. Without it, only a server that is frozen has stalled.
    """
    watch = _Watch(server, usual_seconds)
    watch.start()
    try:
        yield
    finally:
        watch.is_over.set()
        if watch.stall:
            watch.join()
            raise ServerError(watch.stall)


class _Watch(threading.Thread):
    """A server has stalled if it owes an answer, makes no token, and is either frozen or far behind its usual pace.

    It counts looks and not seconds, so that a machine that was suspended does not seem to have stalled.
    """

    def __init__(self, server: Server, usual_seconds: float) -> None:
        super().__init__(daemon=True)
        self.is_over = threading.Event()
        self.stall: str | None = None
        self._server = server
        self._usual_looks = usual_seconds / LOOK_SECONDS
        self._tokens: float | None = None
        self._cpu_seconds = 0.0

    def run(self) -> None:
        silent = 0
        frozen = 0
        while not self.is_over.wait(LOOK_SECONDS):
            is_frozen = self._is_frozen()
            if not self._is_silent():
                silent = 0
                frozen = 0
                continue
            silent += 1
            frozen = frozen + 1 if is_frozen else 0
            is_late = self._usual_looks and silent >= max(_FEWEST_BUSY_LOOKS, _TIMES_THE_PACE * self._usual_looks)
            if (frozen >= _FROZEN_LOOKS or is_late) and not self.is_over.is_set():
                state = "did no work" if is_frozen else "was busy"
                self._end(f"it made no token for over {silent * LOOK_SECONDS:g} s, and {state}")
                return

    def _is_silent(self) -> bool:
        """Whether a request is waiting, and no token was made since the last look."""
        patience = max(1, LOOK_SECONDS / 2)
        try:
            in_flight = int(self._server.endpoint.call(IN_FLIGHT_ROUTE, timeout=patience))
            tokens = sum(self._server.endpoint.counters("prompt_tokens", "generation_tokens", timeout=patience))
        except ServerError:
            return True
        before = self._tokens
        self._tokens = tokens
        return in_flight > 0 and before in (None, tokens)

    def _is_frozen(self) -> bool:
        """Whether one of its processes is stopped, or they and its GPUs are all idle."""
        before = self._cpu_seconds
        self._cpu_seconds = 0
        is_stopped = False
        for process in _processes(self._server.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._cpu_seconds += sum(process.cpu_times()[:4])  # with its ended children's, such as compilers
                is_stopped = is_stopped or process.status() == psutil.STATUS_STOPPED
        is_idle = self._cpu_seconds - before < _IDLE_CORES * LOOK_SECONDS
        return is_stopped or (
            is_idle and gpus_are_idle(list(self._server.gpus))
        )  # a worker sleeps while its GPU computes

    def _end(self, symptom: str) -> None:
        self.stall = f"The server stalled: {symptom}"
        with self._server.log.open("a") as log:
            print(f"\n{self.stall}", file=log)
        log_stacks(self._server.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)


def _processes(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(pid)
        return [server, *server.children(recursive=True)]
    return []
