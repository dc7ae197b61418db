"""Middleware for `vllm serve` that asks for VLLM_API_KEY on every route but /health. It needs only vLLM's packages."""

import hmac
import os

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.authorization = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health" or scope.get("method") == "OPTIONS"
        if is_open or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.authorization):
            await self.app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
