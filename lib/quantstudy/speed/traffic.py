"""What a block of requests sends, and when.

Made-up prompts are token ids, because text would tokenize to other lengths.
"""

import functools
import itertools
import json
import math
import random
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantstudy.cache import work_folder
from quantstudy.config.scope import Scope
from quantstudy.config.workloads import Workload
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.data.documents import read_prompts
from quantstudy.data.log import log_of
from quantstudy.data.requests import Prompt, in_chat_format, turn_by_turn
from quantstudy.data.traces import BusyPeriod, Request, busy_period, hashed_tokens, mean_rate, trace_of
from quantstudy.errors import BadInputError
from quantstudy.files import digest, user_path, write_atomically
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.speed.client import Content

_BETWEEN_TURNS = 16  # conversations that begin while one waits for its user
WARM_UP = -1

_STOPPING = ("stop", "stop_token_ids", "min_tokens", "ignore_eos", "repetition_detection")
_BETWEEN_PROBES = 10_007
_FEWEST_OUTPUT_TOKENS = 2  # for a time per output token


class Tokenized(NamedTuple):
    tokens: list[int]
    answer_tokens: int | None = None
    whole: Prompt | None = None


def _conversations(workload: Workload) -> list[list[Prompt]]:
    """The prompts of a workload's file, turn by turn. A plain prompt has one turn."""
    prompts = read_prompts(user_path(str(workload.prompts))).items
    return [turn_by_turn(prompt) if workload.by_turn else [prompt] for prompt in prompts]


def prompts_revision(workload: Workload, scope: Scope) -> str:
    """A digest of the user's prompts. It reads the file, which finds a bad one before any work."""
    prompts = [prompt for turns in _conversations(workload) for prompt in turns]
    sent = prompts if workload.own_output_lengths else [prompt.body for prompt in prompts]
    return digest([sent, scope.study.chat_template, scope.chat_template_kwargs])


def tokens_path(workload: Workload, scope: Scope, model: Checkpoint) -> Path:
    key = digest([prompts_revision(workload, scope), model.revision, workload.by_turn])
    return work_folder("prompts") / f"{key}.json"


def tokenize_prompts(workload: Workload, scope: Scope, model: Checkpoint, tokenizer: Any) -> None:
    """Writes each conversation's turns to the cache, from which they are timed."""

    def encode(prompt: Prompt) -> list[int]:
        document = prompt.document
        if isinstance(document, str) and not scope.study.chat_template:
            return tokenizer.encode(document)
        if not tokenizer.chat_template:
            raise BadInputError(f"{scope.study.model} has no chat template for {workload.prompts}. Give plain text.")
        turns = [{"role": "user", "content": document}] if isinstance(document, str) else document
        variables = scope.chat_template_kwargs
        text = in_chat_format(tokenizer, turns, prompt.options, add_generation_prompt=True, **variables)
        return tokenizer.encode(text, add_special_tokens=False)

    def answer_tokens(prompt: Prompt) -> int | None:
        counted = len(tokenizer.encode(prompt.answer or "", add_special_tokens=False))
        return prompt.answer_tokens or counted or prompt.max_tokens

    tokens = [[(encode(prompt), answer_tokens(prompt)) for prompt in turns] for turns in _conversations(workload)]
    write_atomically(tokens_path(workload, scope, model), json.dumps(tokens))


def _tokenized_turns(workload: Workload, scope: Scope, model: Checkpoint) -> list[list[Tokenized]]:
    """The user's prompts, with the tokens that `tokenize_prompts` has stored for them."""
    stored = json.loads(tokens_path(workload, scope, model).read_bytes())
    return [
        [Tokenized(tokens, length, prompt) for (tokens, length), prompt in zip(turns, prompts, strict=True)]
        for turns, prompts in zip(stored, _conversations(workload), strict=True)
    ]


class Requests(NamedTuple):
    """What one block sends."""

    prompts: list[Content]
    output_tokens: list[int]
    cut_prompts: int
    passes: list[int]  # each prompt's lap through a short file. Laps share no cache, or a prompt would hit itself
    prefixes: list[Content]  # these are sent untimed first, as a server that had been up for a while would hold them


def busy_period_of(workload: Workload, scope: Scope) -> BusyPeriod | None:
    if workload.from_log:
        return log_of(scope).busy
    times = [request.seconds for request in trace_of(workload).items] if workload.trace else [None]
    return None if times[0] is None else busy_period(np.array(times))


class Traffic:
    """The prompts and arrival times of blocks: the same for every variant in a round, and new in each round."""

    def __init__(self, scope: Scope, model: Checkpoint, parses_calls: bool = False) -> None:
        self._parses_calls = parses_calls
        self._scope = scope
        self._model = model
        self._conversations: dict[str, list[list[Tokenized]]] = {}

    def requests(self, workload: Workload, round: int) -> Requests:
        passes = [0] * workload.requests
        if workload.from_log:
            return self._from_log(workload, round)
        if workload.trace:
            turns = self._from_trace(workload, round)
        elif workload.prompts:
            turns, passes = self._from_prompts(workload, round)
        else:
            turns = self._made_up(workload, round)
        prompts = [self._content(turn, workload) for turn in turns]
        most = workload.output_tokens
        if workload.own_output_lengths:
            lengths = [_answer_length(workload, turn.answer_tokens) for turn in turns]
        else:
            generator = self._generator(workload, round, "answers")
            lengths = generator.integers(workload.min_output_tokens or most, most + 1, workload.requests).tolist()
        cut = sum(len(turn.tokens) > workload.input_tokens for turn in turns)
        return Requests(prompts, lengths, cut, passes, list(self._prefixes(workload)))

    def _content(self, turn: Tokenized, workload: Workload) -> Content:
        """What is sent: a conversation whole if it fits, and anything else as token ids, which can be cut."""
        is_greedy = workload.sampling == "greedy"
        most = workload.input_tokens
        if turn.whole and isinstance(turn.whole.document, list) and len(turn.tokens) <= most:
            return ({"temperature": 0} if is_greedy else {}) | self._body(turn.whole)
        keeps_start = workload.trace or workload.uses_prefix_cache  # what is shared is at the start
        tokens = turn.tokens[:most] if keeps_start else turn.tokens[-most:]
        return tokens if is_greedy else {"prompt": tokens}

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        """The request without its rules for stopping, since the length of its answer is set."""
        return {name: value for name, value in prompt.as_sent(self._parses_calls).items() if name not in _STOPPING}

    def _from_log(self, workload: Workload, round: int) -> Requests:
        """A run of the log's requests as they were logged, in a seeded order in which conversations go turn by turn."""
        logged = log_of(self._scope).conversations(when_busy=workload.is_probe)
        conversations = random.Random(self._scope.study.seed).sample(logged, len(logged))
        places = [(rank, turn) for rank, turns in enumerate(conversations) for turn in range(len(turns))]
        places.sort(key=lambda place: place[0] + _BETWEEN_TURNS * place[1])
        first = self._start(workload, round) % len(places)
        indexes = range(first, first + workload.requests)
        sent = [places[index % len(places)] for index in indexes]
        # A server would have cached the turn before each request, and some other request with the system prompt.
        cached = [(rank, turn - 1) for rank, turn in places[first : indexes.stop] if turn]
        rank, turn = places[first]
        if turn == 0 and places[first - 1][0] != rank:
            cached.insert(0, places[first - 1])
        in_block = set(sent)
        prompts = [conversations[rank][turn] for rank, turn in sent]
        return Requests(
            prompts=[self._body(prompt) for prompt in prompts],
            output_tokens=[_answer_length(workload, prompt.logged_tokens, prompt.max_tokens) for prompt in prompts],
            cut_prompts=0,
            passes=[index // len(places) for index in indexes],
            prefixes=[self._body(conversations[rank][turn]) for rank, turn in cached if (rank, turn) not in in_block],
        )

    def _start(self, workload: Workload, round: int) -> int:
        """The place of a round's first request. It is the same for all variants, though their probes differ in size."""
        return round * (_BETWEEN_PROBES if workload.is_probe else workload.requests)

    def _prefixes(self, workload: Workload) -> list[list[int]]:
        if not workload.prefix_tokens:
            return []
        generator = self._generator(workload, WARM_UP, "prefixes")
        return self._random(generator, workload.prefixes, workload.prefix_tokens, workload)

    def arrivals(self, workload: Workload, round: int) -> list[float] | None:
        """When each request is due, in seconds into the block. None for a workload without a rate.

        A trace has its own times, scaled for another rate than its own. A probe takes the gaps of its file's busy
        period from some point on, or else random ones. The rest are a Poisson process with exactly the workload's rate.
        """
        if not workload.rate:
            return None
        generator = self._generator(workload, round)
        if workload.is_probe:
            busy = busy_period_of(workload, self._scope)
            if busy:
                gaps = np.resize(np.roll(busy.gaps, generator.integers(len(busy.gaps))), workload.requests)
            else:
                gaps = generator.exponential(size=workload.requests)
            return (gaps.cumsum() / max(gaps.mean(), 1e-9) / workload.rate).tolist()
        trace = trace_of(workload).items if workload.trace else None
        if trace and (trace_rate := mean_rate(trace)):
            lap_seconds = len(trace) / trace_rate
            times = np.array([(row.seconds or 0) + lap * lap_seconds for row, lap, _ in self._rows(workload, round)])
            times -= times[0]
            if times[-1] and not math.isclose(trace_rate, workload.rate):
                times *= (len(times) - 1) / times[-1] / workload.rate
            return times.tolist()
        return sorted(generator.uniform(0, workload.requests / workload.rate, workload.requests).tolist())

    def _made_up(self, workload: Workload, round: int) -> list[Tokenized]:
        most = workload.input_tokens
        prompts = self._random(self._generator(workload, round), workload.requests, most, workload)
        generator = self._generator(workload, round, "lengths")
        lengths = generator.integers(workload.min_input_tokens or most, most + 1, workload.requests)
        prefixes = itertools.cycle(self._prefixes(workload) or [[]])
        return [
            Tokenized(prefix + prompt[len(prefix) : length])
            for prompt, length, prefix in zip(prompts, lengths, prefixes, strict=False)
        ]

    def _from_prompts(self, workload: Workload, round: int) -> tuple[list[Tokenized], list[int]]:
        """Takes conversations in a seeded order, and `concurrency` of them at a time go on by one turn each."""
        if workload.name not in self._conversations:
            self._conversations[workload.name] = _tokenized_turns(workload, self._scope, self._model)
        pool = self._conversations[workload.name]
        order = self._generator(workload, WARM_UP).permutation(len(pool))  # all are used before any comes again
        mean_turns = sum(map(len, pool)) / len(pool)
        side_by_side = max(1, min(workload.concurrency, int(workload.requests / mean_turns)))
        in_order = (pool[order[place % len(pool)]] for place in itertools.count(self._start(workload, round)))
        with_pass = ([(turn, taken // len(pool)) for turn in turns] for taken, turns in enumerate(in_order))
        sent: list[tuple[Tokenized, int]] = []
        while len(sent) < workload.requests:
            wave = itertools.islice(with_pass, side_by_side)
            sent += [turn for together in itertools.zip_longest(*wave) for turn in together if turn]
        del sent[workload.requests :]
        return [turn for turn, _ in sent], [number for _, number in sent]

    def _rows(self, workload: Workload, round: int) -> list[tuple[Request, int, int]]:
        """The round's requests in the trace or, for a probe, in its busy period, each with its lap and its place."""
        trace = trace_of(workload).items
        if workload.is_probe and (busy := busy_period_of(workload, self._scope)):
            trace = [request for request in trace if busy.holds(request.seconds)]
        places = (divmod(self._start(workload, round) + index, len(trace)) for index in range(workload.requests))
        return [(trace[place], lap, place) for lap, place in places]

    def _from_trace(self, workload: Workload, round: int) -> list[Tokenized]:
        """Makes up prompts of a trace's lengths. Within a lap, their blocks are the same wherever their ids are."""
        block = workload.hashed_tokens or hashed_tokens(trace_of(workload).items)
        turns = []
        for request, lap, place in self._rows(workload, round):
            shared = request.hash_ids or []
            unshared = [(place, number) for number in range(len(shared), math.ceil(request.input_tokens / block))]
            tokens: list[int] = []
            for name in [*shared, *unshared]:
                generator = np.random.default_rng([self._scope.study.seed, int(digest([lap, name]), 16)])
                tokens += self._random(generator, 1, block, workload)[0]
            turns.append(Tokenized(tokens[: request.input_tokens], request.output_tokens))
        return turns

    def _random(self, generator: np.random.Generator, count: int, length: int, workload: Workload) -> list[list[int]]:
        """Makes up prompts, without the special and padding tokens at either end of a vocabulary."""
        if workload.real_text:
            starts = generator.integers(len(self._prose), size=(count, 1))
            return self._prose.take(starts + np.arange(length), mode="wrap").tolist()
        vocabulary = self._model.shape.vocabulary
        return generator.integers(vocabulary // 10, vocabulary * 9 // 10, (count, length)).tolist()

    @functools.cached_property
    def _prose(self) -> np.ndarray:
        from tokenizers import Tokenizer

        if not (path := self._model.folder / "tokenizer.json").exists():
            raise BadInputError(f"Real text needs a tokenizer.json, which {self._model.source} lacks. Give a `log`.")
        return np.array(Tokenizer.from_file(str(path)).encode("\n\n".join(evaluation_paragraphs())).ids)

    def _generator(self, workload: Workload, round: int, purpose: str = "") -> np.random.Generator:
        name = zlib.crc32(f"{workload.name}{purpose}".encode())
        return np.random.default_rng([self._scope.study.seed, name, round - WARM_UP])


def _answer_length(workload: Workload, logged: int | None, allowed: int | None = None) -> int:
    """The tokens that every variant writes for a request: as many as were logged, or else the workload's mean.

    The model never ends an answer itself, or a scheme that says less would seem faster.
    """
    if not workload.own_output_lengths:
        return workload.output_tokens
    length = logged or min(math.ceil(workload.mean_output_tokens), allowed or workload.output_tokens)
    return max(_FEWEST_OUTPUT_TOKENS, min(length, workload.output_tokens))
