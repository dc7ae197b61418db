"""This module scores token sequences on a server, and takes their divergence from another server in the same pass.

A sketch holds a position's likeliest tokens and a sample of the rest, which is enough to estimate the KL.
"""

import functools
import itertools
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from quantstudy.accuracy.answers import Answers, Likelihood
from quantstudy.files import digest, own_files
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Divergence
from quantstudy.serving.server import Endpoint, Server, ServerError

T = TypeVar("T")

_RESAMPLES = 200
_BATCH_TOKENS = 8192
_BATCH_PASSAGES = 1024  # vLLM refuses a request with more prompts
_PUBLIC_REQUESTS_IN_FLIGHT = 4
_SINGLE_PROMPTS_IN_FLIGHT = 16
_BATCHES_IN_FLIGHT = 3  # the server should not idle between one and the next
_SHOWN_TO_TEMPLATE = (
    *["messages", "prompt", "tools", "chat_template_kwargs"],
    *["add_generation_prompt", "continue_final_message", "add_special_tokens"],
)


class Passage(NamedTuple):
    tokens: list[int]
    start: int  # the first token that is scored
    sketched: int = 0  # how many evenly spaced positions get a sketch, if the server writes sketches
    stands_for: str = ""  # the key of the sketch to compare with, if that was made after another prompt
    thought: int = 0  # how many of the scored tokens are thinking, which gets at most half of the sketches

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.start :]

    @property
    def key(self) -> str:
        return digest([self.tokens, self.start])


class Scored(NamedTuple):
    key: str  # of the passage
    logprobs: NDArray
    is_greedy: bool
    kl: NDArray  # at the positions that were compared
    top1_agrees: NDArray


class Sketches:
    """One server writes KL sketches of its predictions, and others that score the same passages compare with them.

    A file holds those of one batch, and its header says which rows belong to which passage.
    """

    def __init__(self, folder: Path, writes: bool) -> None:
        self.folder = folder
        self.writes = writes
        self.places: dict[str, dict[str, Any]] = {}  # by a passage's key, as the worker is told them
        if writes:
            folder.mkdir(parents=True, exist_ok=True)
        for path in own_files(folder, r"[0-9a-f]+\.safetensors"):
            with safe_open(path, framework="numpy") as file:
                for key, (first_row, rows) in json.loads(file.metadata()["rows"]).items():
                    self.places[key] = {"file": str(path), "first_row": first_row, "sketched": rows}


def sketches_for(run: Run, server: Server, entry: str) -> Sketches | None:
    """The reference's sketches on an entry of `tasks`, or None if this server's predictions cannot be compared."""
    plan = run.plan
    scheme = server.variant.scheme
    if not plan.reference or (server.proof and "divergence" in server.proof.unproved):
        return None
    if len({plan.scheme(name).source.shape.vocabulary for name in (scheme, plan.reference)}) > 1:
        return None
    return Sketches(run.sketch_folder(plan, entry), writes=plan.predicts_like_reference(scheme))


def tokenize(endpoint: Endpoint, body: dict[str, Any]) -> list[int]:
    """The tokens of a request's prompt, as the server's template gives them."""
    shown = {name: body[name] for name in _SHOWN_TO_TEMPLATE if name in body}
    return json.loads(endpoint.call("/tokenize", shown | {"model": endpoint.name}))["tokens"]


def score_missing(
    endpoint: Endpoint, passages: Iterable[Passage], answers: Answers, sketches: Sketches | None
) -> set[str]:
    """Adds to `answers` those passages that it lacks, or lacks the sketch or divergence of. Returns their keys."""
    new = {passage.key: passage for passage in passages if not _is_answered(passage, answers, sketches)}
    for batch in _score_in_batches(endpoint, list(new.values()), sketches):
        answers.add({scored.key: _likelihood(scored) for scored in batch})
    return set(new)


def _is_answered(passage: Passage, answers: Answers, sketches: Sketches | None) -> bool:
    answer = answers.get(passage.key)
    if not isinstance(answer, Likelihood):
        return False
    if not sketches:
        return True
    has_sketch = (passage.stands_for or passage.key) in sketches.places
    if sketches.writes:
        return has_sketch or not passage.sketched
    return bool(answer.kl) or not has_sketch


def _likelihood(scored: Scored) -> Likelihood:
    return Likelihood(
        logprob=scored.logprobs.sum(),
        is_greedy=scored.is_greedy,
        kl=scored.kl.tolist(),
        top1_agreements=int(scored.top1_agrees.sum()),
        last_logprob=scored.logprobs[-1],
    )


def divergence_of(documents: dict[str, list[Likelihood]]) -> Divergence | None:
    """Totals for each document, and percentiles of single tokens, whose intervals come from resampling documents."""
    if not documents:
        return None
    kl = [np.concatenate([passage.kl for passage in document]) for document in documents.values()]
    draws = np.random.default_rng(0).integers(len(kl), size=(_RESAMPLES, len(kl)))
    resampled = [np.percentile(np.concatenate([kl[index] for index in draw]), [50, 99]) for draw in draws]
    values = np.percentile(np.concatenate(kl), [50, 99])
    lows, highs = np.percentile(resampled, [2.5, 97.5], axis=0) if len(kl) > 1 else np.full((2, 2), np.nan)
    median, p99 = zip(values, np.minimum(lows, values), np.maximum(highs, values), strict=True)
    return Divergence(
        items=list(documents),
        tokens=[len(document) for document in kl],
        kl=[float(document.sum()) for document in kl],
        top1_agreements=[sum(passage.top1_agreements for passage in document) for document in documents.values()],
        median=median,
        p99=p99,
    )


def score_passages(endpoint: Endpoint, passages: list[Passage], sketches: Sketches | None = None) -> list[Scored]:
    return [scored for batch in _score_in_batches(endpoint, passages, sketches) for scored in batch]


def _score_in_batches(endpoint: Endpoint, passages: list[Passage], sketches: Sketches | None) -> Iterator[list[Scored]]:
    """Yields the passages' scores in order, as each batch ends."""
    least_tokens = _BATCH_TOKENS // _BATCH_PASSAGES
    ends = itertools.accumulate(max(len(passage.tokens), least_tokens) for passage in passages)
    numbered = zip((end // _BATCH_TOKENS for end in ends), passages, strict=True)
    batches = [[passage for _, passage in batch] for _, batch in itertools.groupby(numbered, lambda pair: pair[0])]
    return in_threads(lambda batch: _score_batch(endpoint, batch, sketches), batches, _BATCHES_IN_FLIGHT)


def in_threads(work: Callable[[Any], T], items: Iterable[Any], threads: int) -> Iterator[T]:
    """Yields the results in order. After an error or an interrupt, no further item is begun."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items)


def _score_batch(endpoint: Endpoint, passages: list[Passage], sketches: Sketches | None) -> list[Scored]:
    name = secrets.token_hex(8)
    sketch_file = None
    if sketches and sketches.writes:
        sketch_file = str(sketches.folder / f"{digest(passages)}.safetensors")
    requests = [_request_for(passage, sketches) for passage in passages]
    if not all(endpoint.ask_workers("expect", name=name, passages=requests, sketch_file=sketch_file)):
        score = functools.partial(_score_by_public_interface, endpoint)  # a worker lacks the scoring hook
        return list(in_threads(score, passages, _PUBLIC_REQUESTS_IN_FLIGHT))
    _send(endpoint, [passage.tokens[:-1] for passage in passages], name)
    answer = next(filter(None, endpoint.ask_workers("collect", name=name)), None)
    if not answer:
        raise ServerError("the worker did not see every position of the passages, as happens with another vLLM release")
    ends = np.cumsum([len(passage.targets) for passage in passages])[:-1]
    logprobs = np.split(np.array(answer["logprobs"]), ends)
    greedy = [bool(flags.all()) for flags in np.split(np.array(answer["greedy"]), ends)]
    compared_ends = np.cumsum([request["sketched"] for request in requests])[:-1]
    kl = np.split(np.array(answer["kl"]), compared_ends)
    agrees = np.split(np.array(answer["agrees"]), compared_ends)
    keys = [request["key"] for request in requests]
    return list(map(Scored, keys, logprobs, greedy, kl, agrees))


def _send(endpoint: Endpoint, prompts: list[list[int]], name: str) -> None:
    """Sends the prompts, singly if the server caches prefixes: a shared prefix would hide positions from the worker."""
    if not endpoint.caches_prefixes:
        endpoint.complete(prompt=prompts, max_tokens=1, request_id=name)
        return

    def send_one(index: int) -> None:
        endpoint.complete(prompt=prompts[index], max_tokens=1, request_id=f"{name}-{index}")

    list(in_threads(send_one, range(len(prompts)), _SINGLE_PROMPTS_IN_FLIGHT))


def _score_by_public_interface(endpoint: Endpoint, passage: Passage) -> Scored:
    """Scores by vLLM's prompt log-probabilities, which are slower and give no divergence.

    The last token is forced as the answer, since a prompt that fills the whole context is refused.
    """
    *prompt, last = passage.tokens
    options: dict[str, Any] = {"max_tokens": 1, "prompt_logprobs": 0, "logprobs": 1, "allowed_token_ids": [last]}
    (choice,) = endpoint.complete(prompt=prompt, **options)["choices"]
    read = [choice["prompt_logprobs"][place][str(prompt[place])] for place in range(passage.start, len(prompt))]
    (last_logprob,) = choice["logprobs"]["token_logprobs"]
    (likeliest,) = choice["logprobs"]["top_logprobs"]
    logprobs = np.array([*(token["logprob"] for token in read), last_logprob])
    is_greedy = all(token["rank"] == 1 for token in read) and last_logprob >= max(likeliest.values())
    return Scored(passage.key, logprobs, is_greedy, kl=np.empty(0), top1_agrees=np.empty(0))


def _request_for(passage: Passage, sketches: Sketches | None) -> dict[str, Any]:
    """What the worker needs to know of a passage. If its sketch was never written, its score is still worth having."""
    request = {"key": passage.key, "start": passage.start, "targets": passage.targets, "sketched": 0}
    request["thought"] = passage.thought
    if not sketches:
        return request
    if sketches.writes:
        return request | {"sketched": passage.sketched}
    return request | sketches.places.get(passage.stands_for or passage.key, {})
