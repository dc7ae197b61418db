"""A stand-in for vLLM's completions route, with known delays and chosen faults."""

import asyncio
import contextlib
import json
import os
import threading
import time
from pathlib import Path

from aiohttp import web
from quantstudy.processes import HOST
from quantstudy.runs.records import VariantKey
from quantstudy.serving.server import Endpoint, Server


class Script:
    def __init__(self, first_seconds=0.0, next_seconds=0.0, tokens_per_chunk=1, fault=None, hold_until=0):
        self.first_seconds, self.next_seconds, self.tokens_per_chunk = first_seconds, next_seconds, tokens_per_chunk
        self.fault, self.hold_until = fault, hold_until
        self.in_flight = self.most_in_flight = 0
        self.requests = []

    async def complete(self, request):
        body = await request.json()
        self.requests.append(body | {"arrived": time.perf_counter()})
        if body.get("response_format"):  # as vLLM refuses a grammar, once the stream has begun
            return web.Response(text='data: {"error": {"message": "no such format", "code": 400}}\n\ndata: [DONE]\n\n')
        if self.fault == "refuses":
            return web.Response(status=400, text="too long")
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        async with asyncio.timeout(10):
            while self.most_in_flight < self.hold_until:
                await asyncio.sleep(0.01)
        response = web.StreamResponse()
        await response.prepare(request)
        tokens = {"silent": 0, "stops-early": body["max_tokens"] - 1}.get(self.fault, body["max_tokens"])
        for sent in range(0, tokens, self.tokens_per_chunk):
            await asyncio.sleep(self.next_seconds * self.tokens_per_chunk if sent else self.first_seconds)
            await response.write(b'data: {"choices": [{"text": "x"}]}\n\n')
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
        last = {"error": "engine died"} if self.fault == "dies" else {"choices": [], "usage": usage}
        self.in_flight -= 1
        await response.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())
        return response

    async def health(self, request):
        return web.Response(status=503 if self.fault == "dies" else 200)

    async def metrics(self, request):
        hits = 64 * len(self.requests) if self.fault == "caches" else 0
        return web.Response(text=f'vllm:num_preemptions_total{{engine="0"}} 0.0\nvllm:prefix_cache_hits_total {hits}\n')


@contextlib.contextmanager
def serve(script):
    app = web.Application()
    app.add_routes([web.post("/v1/completions", script.complete), web.get("/metrics", script.metrics)])
    app.add_routes([web.get("/health", script.health)])
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, HOST, 0, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield Endpoint(runner.addresses[0][1], "scripted", "key")
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def as_server(endpoint, pid=None, log=Path("unused")):
    key = VariantKey("a", "eager")
    return Server.model_construct(variant=key, endpoint=endpoint, pid=pid or os.getpid(), gpus=(), log=log)
