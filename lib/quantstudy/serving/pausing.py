"""Stopping servers while they wait. An idle vLLM server still polls, which slows the one that is being timed."""

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator


@contextlib.contextmanager
def paused(servers: Iterable[int]) -> Iterator[None]:
    """Stops every process of these servers for the length of the block. Each is known by its first process's id."""
    servers = list(servers)
    try:
        _send(servers, signal.SIGSTOP)
        yield
    finally:
        resume(servers)


def resume(servers: Iterable[int]) -> None:
    _send(servers, signal.SIGCONT)


def _send(servers: Iterable[int], how: signal.Signals) -> None:
    for process_group in servers:
        with contextlib.suppress(ProcessLookupError):  # if it has died, its next request says so
            os.killpg(process_group, how)
