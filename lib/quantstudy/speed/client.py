"""The streaming client. Its times follow `vllm bench serve`, and its token counts are the server's own."""

import asyncio
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import aiohttp

from quantstudy.serving.endpoint import Endpoint, ServerError

_SILENCE_SECONDS = 900  # long enough for a long prompt that waits its turn on a CPU


@dataclass(frozen=True)
class Timings:
    seconds: float
    ttft_ms: list[float]
    e2el_ms: list[float]
    client_cpu_share: float


def time_requests(endpoint: Endpoint, prompts: list[list[int]], output_tokens: int, concurrency: int) -> Timings:
    """Sends all prompts, `concurrency` at a time. It has a thread of its own, since a kernel's loop is taken."""
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(asyncio.run, _time_requests(endpoint, prompts, output_tokens, concurrency)).result()
    finally:
        thread.shutdown(wait=False)  # an interrupt should not wait for the block


async def _time_requests(endpoint: Endpoint, prompts: list[list[int]], output_tokens: int, concurrency: int) -> Timings:
    request = {
        "model": endpoint.name,
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    waiting = iter([(json.dumps(request | {"prompt": prompt}).encode(), len(prompt)) for prompt in prompts])
    times: list[tuple[float, float]] = []

    async def keep_one_in_flight(session: aiohttp.ClientSession, waiting: Iterator[tuple[bytes, int]]) -> None:
        for body, input_tokens in waiting:
            times.append(await _time_request(session, body, input_tokens, output_tokens))

    async with aiohttp.ClientSession(
        endpoint.url,
        headers=endpoint.headers,
        connector=aiohttp.TCPConnector(limit=0),  # the default would cap concurrency at 100
        timeout=aiohttp.ClientTimeout(total=None, sock_read=_SILENCE_SECONDS),
    ) as session:
        began, cpu_began = time.perf_counter(), time.thread_time()
        try:
            await asyncio.gather(*(keep_one_in_flight(session, waiting) for _ in range(concurrency)))
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"a request broke off: {error!r}") from None
        seconds, cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
    return Timings(seconds, [first for first, _ in times], [last for _, last in times], cpu_seconds / seconds)


async def _time_request(
    session: aiohttp.ClientSession, body: bytes, input_tokens: int, output_tokens: int
) -> tuple[float, float]:
    """Milliseconds to the first and to the last token."""
    first = last = usage = None
    began = time.perf_counter()
    async with session.post("/v1/completions", data=body) as response:
        if response.status != 200:
            raise ServerError(f"a request was answered with HTTP {response.status}: {(await response.text())[:500]}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            now = time.perf_counter()
            event = json.loads(line[6:])
            if "error" in event:
                raise ServerError(f"a request failed midway: {event['error']}")
            if event.get("choices"):
                first, last = first or now, now
            usage = event.get("usage") or usage
    counted = (usage["prompt_tokens"], usage["completion_tokens"]) if usage else None
    if first is None or last is None or counted != (input_tokens, output_tokens):
        raise ServerError(
            f"{input_tokens} tokens in and {output_tokens} out were asked for, but the server "
            + ("sent no tokens" if first is None else f"counted {counted or 'none'}")
        )
    return (first - began) * 1000, (last - began) * 1000
