"""A live vLLM server, seen from outside: calling it, pausing it, and ending it if it stalls."""

import contextlib
import json
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from quantstudy.hardware import gpus_are_idle
from quantstudy.processes import HOST
from quantstudy.runs.records import Proof, VariantKey
from quantstudy.vllm_plugin import IN_FLIGHT_ROUTE, UNTIMED, WORKER_ROUTE

_HEALTH_ROUTE = "/health"
LOOK_SECONDS = 10  # most blocks are over before the first look
_FROZEN_LOOKS = 3
_FEWEST_BUSY_LOOKS = 9
_TIMES_THE_PACE = 5
_LOOKS_WITHOUT_A_PACE = 360  # an hour, since a long prompt on a CPU makes no token for minutes
_IDLE_CORES = 0.15  # a server that waits still polls


class ServerError(Exception):
    """A server did not answer, or not with what was asked."""


class RefusedError(ServerError):
    """A working server would not take one request, whose text the message may repeat."""


def route_for(body: dict[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


@dataclass(frozen=True)
class Endpoint:
    """The port, model name and key of a server on this machine."""

    port: int
    name: str  # the served model's, unique to this start
    key: str = field(repr=False)
    caches_prefixes: bool = False

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}

    def salted(self, salt: str = "") -> dict[str, str]:
        """What keeps a request from the cached prefixes of all others, but for those with the same `salt`."""
        return {"cache_salt": salt or secrets.token_hex(8)} if self.caches_prefixes else {}

    def call(self, route: str, body: Any = None, timeout: float = 60) -> str:
        """GETs a route or, with a body, POSTs to it, and returns the answer's text.

        Each call has a connection of its own, so threads share nothing and no connection goes stale.
        """
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                self.url + route,
                content=None if body is None else json.dumps(body),
                headers=self.headers | {"Accept-Encoding": "identity"},  # or the server would compress /metrics
                timeout=timeout,
                trust_env=False,  # a proxy must never see the key
                verify=False,  # this is plain HTTP, and loading certificates would slow every call
            )
        except httpx.RequestError as error:
            raise ServerError(f"{route} did not answer: {error!r}") from None
        if response.status_code != 200:
            kind = RefusedError if route != _HEALTH_ROUTE and self.is_healthy() else ServerError
            raise kind(f"{route} answered HTTP {response.status_code}: {response.text[:500]}")
        return response.text

    def ask_workers(self, method: str, timeout: float = 600, **arguments: Any) -> list[Any]:
        """Each worker's answer to one of `WorkerExtension`'s methods."""
        return json.loads(self.call(WORKER_ROUTE + method, arguments, timeout))

    def complete(self, timeout: float = 3600, **request: Any) -> dict[str, Any]:
        """Asks for a completion, greedy unless the request says otherwise."""
        body = {"model": self.name, "temperature": 0} | self.salted() | request
        return json.loads(self.call("/v1/completions", body, timeout))

    def answer(self, body: dict[str, Any], timeout: float = 3600) -> dict[str, Any]:
        """Sends a whole request, which is sampled as it asks. Such requests share their prefixes, as in service."""
        ours = {"model": self.name, "request_id": f"{UNTIMED}-{secrets.token_hex(8)}"} | self.salted(UNTIMED)
        return json.loads(self.call(route_for(body), body | ours, timeout))

    def is_ready(self) -> bool:
        """Whether this start's own server answers on the port."""
        try:
            return self.name in self.call("/v1/models", timeout=2)
        except ServerError:
            return False

    def is_healthy(self) -> bool:
        """Whether its engine is alive."""
        try:
            self.call(_HEALTH_ROUTE)
        except ServerError:
            return False
        return True

    def counters(self, *names: str, timeout: float = 60) -> list[float]:
        """The totals of some of vLLM's Prometheus counters."""
        values: dict[str, list[float]] = {f"vllm:{name}_total": [] for name in names}
        # The page is long and is read twice for each timed block, so only these counters' lines are parsed.
        prefixes = tuple(metric + separator for metric in values for separator in "{ ")
        page = self.call("/metrics", timeout=timeout)
        lines = [line for line in page.splitlines() if line.startswith(prefixes)]
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                values[sample.name].append(float(sample.value))
        if not all(values.values()):
            raise ServerError(f"/metrics lacks one of the counters {', '.join(names)}")
        return [sum(values[f"vllm:{name}_total"]) for name in names]


class Server(BaseModel):
    """One start of a variant's server. It may not be ready yet, or may have ended."""

    variant: VariantKey
    endpoint: Endpoint
    pid: int  # of its first process, which leads the group of the others
    gpus: tuple[int, ...]
    log: Path
    began: float
    proof: Proof | None = None  # once it has been asked


@contextlib.contextmanager
def paused(servers: Iterable[int]) -> Iterator[None]:
    """Stops these servers, known by their first process's id, within the block. Idle ones would slow a timed one."""
    servers = list(servers)
    try:
        _signal_all(servers, signal.SIGSTOP)
        yield
    finally:
        resume(servers)


def resume(servers: Iterable[int]) -> None:
    _signal_all(servers, signal.SIGCONT)


def _signal_all(servers: Iterable[int], how: signal.Signals) -> None:
    for process_group in servers:
        with contextlib.suppress(ProcessLookupError):  # if it has died, its next request says so
            os.killpg(process_group, how)


def log_stacks(pid: int) -> None:
    """Has every process of the server write where it stands to its log. Any that cannot yet do so ends."""
    for process in processes_of(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGUSR2)
            process.resume()
            time.sleep(1)  # they write a word at a time, so two at once cannot be read


@contextlib.contextmanager
def watching(server: Server, usual_seconds: float = 0) -> Iterator[None]:
    """Ends the server if it stalls within the block, and raises ServerError.

    `usual_seconds` is how long such a block has taken before. Without it, a server that is busy gets an hour.
    """
    at_its_pace = max(_FEWEST_BUSY_LOOKS, _TIMES_THE_PACE * usual_seconds / LOOK_SECONDS)
    most_silent_looks = at_its_pace if usual_seconds else _LOOKS_WITHOUT_A_PACE
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        watch = thread.submit(_end_if_stalled, server, most_silent_looks, is_over)
        try:
            yield
        finally:
            is_over.set()
            watch.result()


def _end_if_stalled(server: Server, most_silent_looks: float, is_over: threading.Event) -> None:
    """A server has stalled if it owes an answer, makes no token, and is either frozen or far behind its usual pace.

    This counts looks and not seconds, so that a machine that was suspended does not seem to have stalled.
    """
    silent = 0
    frozen = 0
    for is_silent, is_frozen in zip(_silences(server.endpoint, is_over), _freezes(server), strict=False):
        silent = silent + 1 if is_silent else 0
        frozen = frozen + 1 if is_silent and is_frozen else 0
        if (frozen >= _FROZEN_LOOKS or silent >= most_silent_looks) and not is_over.is_set():
            state = "did no work" if is_frozen else "was busy"
            stall = f"The server stalled: it made no token for over {silent * LOOK_SECONDS:g} s, and {state}"
            with server.log.open("a") as log:
                print(f"\n{stall}", file=log)
            log_stacks(server.pid)
            _signal_all([server.pid], signal.SIGKILL)
            raise ServerError(stall)


def _silences(endpoint: Endpoint, is_over: threading.Event) -> Iterator[bool]:
    """Looks at a server until the block is over. Yields whether a request waits, and no token was made meanwhile."""
    patience = max(1, LOOK_SECONDS / 2)
    before = None
    while not is_over.wait(LOOK_SECONDS):
        try:
            in_flight = int(endpoint.call(IN_FLIGHT_ROUTE, timeout=patience))
            tokens = sum(endpoint.counters("prompt_tokens", "generation_tokens", timeout=patience))
        except ServerError:
            yield True
        else:
            yield in_flight > 0 and before in (None, tokens)
            before = tokens


def _freezes(server: Server) -> Iterator[bool]:
    """Yields, for each look, whether one of the server's processes is stopped, or they and its GPUs are all idle."""
    before = 0.0
    while True:
        cpu_seconds = 0.0
        is_stopped = False
        for process in processes_of(server.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                cpu_seconds += sum(process.cpu_times()[:4])  # with its ended children's, such as compilers
                is_stopped = is_stopped or process.status() == psutil.STATUS_STOPPED
        is_idle = cpu_seconds - before < _IDLE_CORES * LOOK_SECONDS
        yield is_stopped or (is_idle and gpus_are_idle(list(server.gpus)))  # a worker sleeps while its GPU computes
        before = cpu_seconds


def processes_of(pid: int) -> list[psutil.Process]:
    """A server's first process and all below it, or none if it has died."""
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(pid)
        return [server, *server.children(recursive=True)]
    return []
