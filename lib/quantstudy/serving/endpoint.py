"""Where one start of a server listens, and plain calls to it."""

import http.client
import json
import re
from dataclasses import dataclass, field
from typing import Any

from quantstudy.vllm_plugin.routes import WORKER_ROUTE

HOST = "127.0.0.1"


class ServerError(Exception):
    """A server did not answer, or not with what was asked."""


@dataclass(frozen=True)
class Endpoint:
    port: int
    name: str  # the served model's, unique to this start
    key: str = field(repr=False)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}

    def call(self, route: str, body: Any = None, timeout: float = 60) -> str:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=timeout)
        try:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, route, payload, self.headers)
            response = connection.getresponse()
            text = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"{route} did not answer: {error!r}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise ServerError(f"{route} answered HTTP {response.status}: {text[:500]}")
        return text

    def ask_workers(self, method: str, timeout: float = 600, **arguments: Any) -> list[Any]:
        """Each worker's answer to one of `WorkerExtension`'s methods."""
        return json.loads(self.call(WORKER_ROUTE + method, arguments, timeout))

    def complete(self, timeout: float = 3600, **request: Any) -> dict[str, Any]:
        return json.loads(self.call("/v1/completions", {"model": self.name, "temperature": 0} | request, timeout))

    def is_ready(self) -> bool:
        try:
            return self.name in self.call("/v1/models", timeout=2)
        except ServerError:
            return False

    def counters(self, *names: str) -> list[float]:
        """The totals of some of vLLM's Prometheus counters."""
        page = self.call("/metrics")
        found = [re.findall(rf"^vllm:{name}_total(?:{{.*}})? (\S+)$", page, re.MULTILINE) for name in names]
        if not all(found):
            raise ServerError(f"/metrics lacks one of the counters {', '.join(names)}")
        return [sum(map(float, values)) for values in found]
