"""Scoring token sequences on a server: log-probabilities and, from the same pass, divergence from another server."""

import itertools
import math
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantstudy.files import digest
from quantstudy.serving.endpoint import Endpoint, ServerError

_BATCH_TOKENS = 8192
_BATCHES_IN_FLIGHT = 3  # the server should not idle between one and the next


class Passage(NamedTuple):
    tokens: list[int]
    start: int  # the first token that is scored


class Scored(NamedTuple):
    logprobs: NDArray
    is_greedy: bool
    kl: NDArray  # at the positions that were compared
    top1_agrees: NDArray


@dataclass(frozen=True)
class Sketching:
    """One server writes sketches of its predictions, and others that score the same passages compare with them."""

    folder: Path
    author: str  # a stamp of the server that writes
    writes: bool
    most_tokens: int


def score_passages(
    endpoint: Endpoint,
    passages: list[Passage],
    sketching: Sketching | None = None,
    show_progress: Callable[[float], None] = lambda share: None,
) -> list[Scored]:
    """Beyond `most_tokens`, evenly spaced positions are compared, so that every passage has its say."""
    counts = [len(passage.tokens) - passage.start for passage in passages]
    stride = max(1, math.ceil(sum(counts) / sketching.most_tokens)) if sketching else 1
    firsts = [0, *itertools.accumulate(counts)]
    numbers = np.cumsum([len(passage.tokens) for passage in passages]) // _BATCH_TOKENS
    batches = [list(indexes) for _, indexes in itertools.groupby(range(len(passages)), lambda index: numbers[index])]

    def score(indexes: list[int]) -> list[Scored]:
        first, end = firsts[indexes[0]], firsts[indexes[-1] + 1]
        compared = list(range(-first % stride, end - first, stride)) if sketching else []
        return _score_batch(endpoint, [passages[index] for index in indexes], compared, sketching)

    threads, scored = ThreadPoolExecutor(_BATCHES_IN_FLIGHT), []
    try:
        for batch in threads.map(score, batches):
            scored += batch
            show_progress(len(scored) / len(passages))
        return scored
    finally:
        threads.shutdown(cancel_futures=True)


def _score_batch(
    endpoint: Endpoint, passages: list[Passage], compared: list[int], sketching: Sketching | None
) -> list[Scored]:
    path = None
    if sketching and compared:
        sketching.folder.mkdir(parents=True, exist_ok=True)
        path = sketching.folder / f"{digest([sketching.author, passages, compared])}.safetensors"
        if not sketching.writes and not path.exists():  # its author failed: scores are still worth having
            path, compared = None, []
    writes, name = bool(sketching and sketching.writes), secrets.token_hex(8)
    targets = [{"start": passage.start, "targets": passage.tokens[passage.start :]} for passage in passages]
    endpoint.ask_workers(
        "expect", name=name, passages=targets, compared=compared, sketch=path and str(path), writes=writes
    )
    endpoint.complete(prompt=[passage.tokens[:-1] for passage in passages], max_tokens=1, request_id=name)
    answer = next(filter(None, endpoint.ask_workers("collect", name=name)), None)
    if not answer:
        raise ServerError("the worker did not see every position of the passages, as happens with another vLLM release")
    ends = np.cumsum([len(passage.tokens) - passage.start for passage in passages])[:-1]
    compared_ends = np.searchsorted([] if writes else compared, ends)
    logprobs, greedy = (np.split(np.array(answer[part]), ends) for part in ("logprobs", "greedy"))
    kl, agrees = (np.split(np.array([] if writes else answer[part]), compared_ends) for part in ("kl", "agrees"))
    return [Scored(*parts) for parts in zip(logprobs, (bool(each.all()) for each in greedy), kl, agrees, strict=True)]
