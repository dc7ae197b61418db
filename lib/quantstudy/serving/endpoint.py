"""Where one start of a server listens, and plain calls to it."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from quantstudy.processes import HOST
from quantstudy.vllm_plugin.routes import WORKER_ROUTE

_HEALTH_ROUTE = "/health"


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
        """Sends a whole request, which is sampled as it asks."""
        return json.loads(self.call(route_for(body), body | {"model": self.name} | self.salted(), timeout))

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
