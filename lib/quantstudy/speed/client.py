"""The streaming client. Its times follow `vllm bench serve`, and its token counts are the server's own.

Between a request's first token and its end it sleeps, so that one core keeps up with a fast GPU: the socket wakes it
only for a large batch, or when the server closes it. For that, each request has a connection of its own.
It waits without a limit, since `serving.server.watching` ends a server that stalls.
"""

import asyncio
import contextlib
import gc
import json
import math
import resource
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import uvloop

from quantstudy.serving.server import Endpoint, RefusedError, ServerError, route_for

_ANSWER_BYTES = 2**27  # more than any answer, so that reading is never paused
_BATCH_BYTES = 2**15
_EVENT = b"data: {"

Content = list[int] | dict[str, Any]  # token ids, which are served greedily, or a whole request's body
GivesUp = Callable[[int, float, float], bool]  # given a request's place, its TTFT and its TPOT


@dataclass(frozen=True)
class RequestTimes:
    """The times of one block's requests, and the load on the client that took them."""

    seconds: float
    ttft_ms: list[float]
    e2el_ms: list[float]
    client_cpu_share: float
    input_lengths: list[int]  # as the server counted
    output_lengths: list[int]
    unserved: list[int]  # the places of the requests that were refused or failed. They have no times
    cut_answers: int  # that the server ended before their length, as when the context was full
    late_ms: float  # by which the client itself was behind its schedule, for 1 request in 100


class _Served(NamedTuple):
    ttft_ms: float
    e2el_ms: float
    input_tokens: int
    output_tokens: int


def time_requests(
    endpoint: Endpoint,
    prompts: Sequence[Content],
    output_tokens: int | list[int],
    concurrency: int,
    due: list[float] | None = None,
    cache_salts: list[str] | None = None,
    may_fail: bool = False,
    gives_up: GivesUp | None = None,
) -> RequestTimes:
    """Sends all prompts, at most `concurrency` at a time.

    With `due`, each is sent that many seconds in and is timed from then, even if it had to wait for a free place.
    Prompts share cached prefixes only if their `cache_salts` are equal. With `may_fail`, an error counts as unserved.
    `gives_up` is told of each request that ends, and once it says yes, no further one is sent.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 would not fill a GPU
    lengths = output_tokens if isinstance(output_tokens, list) else [output_tokens] * len(prompts)
    streamed = {"model": endpoint.name, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    requests = []
    for prompt, length, salt in zip(prompts, lengths, cache_salts or [""] * len(prompts), strict=True):
        body = prompt if isinstance(prompt, dict) else {"prompt": prompt, "temperature": 0}
        requests.append(streamed | body | {"max_tokens": length} | endpoint.salted(salt))
    sender = _Sender(endpoint, requests, may_fail, gives_up)
    thread = ThreadPoolExecutor(1)  # a Jupyter kernel's own event loop is taken
    gc.freeze()  # the collector's walk over existing objects would stall a block for tens of milliseconds
    try:
        times = thread.submit(uvloop.run, sender.time(concurrency, due)).result()
    finally:
        gc.unfreeze()
        thread.shutdown(wait=False)  # an interrupt should not wait for the block
    if sender.refusal and not endpoint.is_healthy():
        raise ServerError(sender.refusal)
    return times


def _is_users(request: dict[str, Any]) -> bool:
    """Whether this is a user's request. It may be refused or cut, while made-up tokens must be served exactly."""
    return not isinstance(request.get("prompt"), list)


class _Sender:
    """Sends one block's requests. Their bodies are encoded before the clock starts."""

    def __init__(
        self, endpoint: Endpoint, requests: list[dict[str, Any]], may_fail: bool, gives_up: GivesUp | None
    ) -> None:
        self.endpoint = endpoint
        self.requests = requests
        self.encoded = [json.dumps(request).encode() for request in requests]
        self.may_fail = may_fail
        self.gives_up = gives_up
        self.has_given_up = False
        self.sent = 0
        self.served: dict[int, _Served] = {}  # by the request's place
        self.refusal = ""  # the latest
        self.late = [0.0]

    async def time(self, concurrency: int, schedule: list[float] | None) -> RequestTimes:
        places = asyncio.Semaphore(concurrency)
        async with aiohttp.ClientSession(
            self.endpoint.url,
            headers=self.endpoint.headers,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # the default would cap concurrency at 100
            timeout=aiohttp.ClientTimeout(total=None),  # its read timeout would set a timer for every token
            read_bufsize=_ANSWER_BYTES,
        ) as session:
            began = time.perf_counter()
            cpu_began = time.thread_time()
            try:
                async with asyncio.TaskGroup() as tasks:
                    for index in range(len(self.requests)):
                        due = began + schedule[index] if schedule else None
                        while due and (early := due - time.perf_counter()) > 0:
                            await asyncio.sleep(early)
                        if self.has_given_up:
                            break
                        await places.acquire()
                        self.sent += 1
                        tasks.create_task(self._send(session, index, due)).add_done_callback(lambda _: places.release())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            seconds = time.perf_counter() - began
            cpu_seconds = time.thread_time() - cpu_began
        served = dict(sorted(self.served.items()))
        return RequestTimes(
            seconds=seconds,
            ttft_ms=[answer.ttft_ms for answer in served.values()],
            e2el_ms=[answer.e2el_ms for answer in served.values()],
            client_cpu_share=cpu_seconds / seconds,
            input_lengths=[answer.input_tokens for answer in served.values()],
            output_lengths=[answer.output_tokens for answer in served.values()],
            unserved=[index for index in range(self.sent) if index not in served],
            cut_answers=sum(served[index].output_tokens < self.requests[index]["max_tokens"] for index in served),
            late_ms=1000 * float(np.percentile(self.late, 99)),
        )

    async def _send(self, session: aiohttp.ClientSession, index: int, due: float | None) -> None:
        began = due or time.perf_counter()
        self.late.append(time.perf_counter() - began)
        try:
            self.served[index] = await self._stream(session, index, began)
        except ServerError as error:
            if isinstance(error, RefusedError) and _is_users(self.requests[index]):
                self.refusal = str(error)
            elif not self.may_fail:
                raise
        except (aiohttp.ClientError, OSError) as error:
            if not self.may_fail:
                raise ServerError(f"a request broke off: {error!r}") from None
        if self.gives_up:
            first, last, _, tokens = self.served.get(index) or (math.inf, math.inf, 0, 1)
            self.has_given_up |= self.gives_up(index, first, (last - first) / max(1, tokens - 1))

    async def _stream(self, session: aiohttp.ClientSession, index: int, began: float) -> _Served:
        """Sends one request, and times its first and its last token. vLLM sends the last with the end of the stream."""
        async with session.post(route_for(self.requests[index]), data=self.encoded[index]) as response:
            if response.status != 200:
                text = await response.text()
                raise RefusedError(f"a request was answered with HTTP {response.status}: {text[:500]}")
            stream = response.content
            head = b""
            while _EVENT not in head and not stream.at_eof():
                head += await stream.readany()
            first = time.perf_counter()
            _wake_only_for_batches(response)
            if error := stream.exception():  # one that came before the wait would never wake it
                raise error
            await stream.wait_eof()
            last = time.perf_counter()
            counted = _counted_tokens(head + stream.read_nowait(), self.requests[index])
        return _Served((first - began) * 1000, (last - began) * 1000, *counted)


def _counted_tokens(answer: bytes, request: dict[str, Any]) -> tuple[int, int]:
    """Reads the tokens in and out from an answer's last two events, and checks that the server did all the work."""
    try:
        closing = [json.loads(b"{" + event.partition(b"\n")[0]) for event in answer.rsplit(_EVENT, 2)[1:]]
    except ValueError:
        raise ServerError("a request's answer ended in the middle of an event") from None
    if errors := [event["error"] for event in closing if "error" in event]:
        raise RefusedError(f"a request failed midway: {errors[0]}")
    usage = closing[-1].get("usage") if closing else None
    has_tokens = _is_users(request) or any(event.get("choices") for event in closing)
    if not (usage and has_tokens):
        raise ServerError("the server sent no tokens for a request, or did not count them")
    counted = (usage["prompt_tokens"], usage["completion_tokens"])
    asked = counted if _is_users(request) else (len(request["prompt"]), request["max_tokens"])
    if counted != asked:
        raise ServerError(f"{asked} tokens in and out were asked for, but the server counted {counted}")
    return counted


def _wake_only_for_batches(response: aiohttp.ClientResponse) -> None:
    """Tells the socket to wake the client only once many bytes have come, or the server has closed it."""
    if response.connection and (transport := response.connection.transport):
        with contextlib.suppress(OSError):  # closed already
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _BATCH_BYTES)
