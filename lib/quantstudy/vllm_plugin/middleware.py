"""Runs inside vLLM's HTTP server (`--middleware`).

vLLM's own `--api-key` guards only some routes, and its route to the workers opens many others. This refuses every route
but health without the key of this start, and adds those that ask the workers and count the requests in flight.
"""

import hmac
import json
import os
import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from quantstudy.vllm_plugin import IN_FLIGHT_ROUTE, KEY_VARIABLE, PROOF_ROUTE, WORKER_ROUTE


class AuthMiddleware:
    """ASGI middleware that checks the server's key, and answers quantstudy's own routes."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.authorization = f"Bearer {os.environ[KEY_VARIABLE]}".encode()
        self.in_flight = 0
        self.ready_at = time.time()  # the last step of a start; anyone who asks may be much later

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"
        self.in_flight += is_work
        try:
            handler = await self._choose_handler(scope, receive)
            await handler(scope, receive, send)
        finally:
            self.in_flight -= is_work

    async def _choose_handler(self, scope: Scope, receive: Receive) -> ASGIApp:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return self.app
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        if not hmac.compare_digest(authorization, self.authorization):
            return JSONResponse({"error": "This server belongs to a study."}, status_code=401)
        if scope["path"] == IN_FLIGHT_ROUTE:
            return JSONResponse(self.in_flight)
        if scope["path"] == PROOF_ROUTE:
            engine = scope["app"].state.engine_client
            workers = await engine.collective_rpc("quantstudy_proof")
            capacity = getattr(engine.vllm_config.cache_config, "kv_cache_size_tokens", None)
            return JSONResponse({"workers": workers, "kv_cache_tokens": capacity, "ready_at": self.ready_at})
        if scope["path"].startswith(WORKER_ROUTE):
            method = scope["path"].removeprefix(WORKER_ROUTE)
            arguments = await Request(scope, receive).json()
            engine = scope["app"].state.engine_client
            answers = await engine.collective_rpc(f"quantstudy_{method}", kwargs=arguments)
            return Response(json.dumps(answers))  # a broken model's NaN has to get through
        return self.app
