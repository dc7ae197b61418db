"""Runs inside vLLM's HTTP server (`--middleware`).

vLLM's own `--api-key` guards only some routes, and its route to the workers opens many others. This refuses every route
but health without the key of this start, and adds two for asking the workers.
"""

import hmac
import json
import os
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from quantstudy.vllm_plugin.routes import KEY_VARIABLE, PROOF_ROUTE, WORKER_ROUTE


class AuthMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.authorization = f"Bearer {os.environ[KEY_VARIABLE]}".encode()
        self.ready_at = time.time()  # the last step of a start; anyone who asks may be much later

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self.app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            if not hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.authorization):
                handler = JSONResponse({"error": "This server belongs to a study."}, status_code=401)
            elif scope["path"] == PROOF_ROUTE:
                handler = JSONResponse(
                    await _ask_workers(scope["app"].state.engine_client) | {"ready_at": self.ready_at}
                )
            elif scope["path"].startswith(WORKER_ROUTE):
                method, arguments = scope["path"].removeprefix(WORKER_ROUTE), await Request(scope, receive).json()
                answers = await scope["app"].state.engine_client.collective_rpc(
                    f"quantstudy_{method}", kwargs=arguments
                )
                handler = Response(json.dumps(answers))  # a broken model's NaN has to get through
        await handler(scope, receive, send)


async def _ask_workers(engine: Any) -> dict[str, Any]:
    capacity = getattr(engine.vllm_config.cache_config, "kv_cache_size_tokens", None)
    return {"workers": await engine.collective_rpc("quantstudy_proof"), "kv_cache_tokens": capacity}
