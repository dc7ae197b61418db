"""This module gets a scheme's replies to requests, and has it score another's. It stores both, and asks once."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from quantstudy.accuracy.answers import Answer, Answers, Call, Likelihood, Reply
from quantstudy.accuracy.passages import Passage, in_threads, score_passages, tokenize
from quantstudy.cache import work_folder
from quantstudy.config.scope import Scope
from quantstudy.config.tasks import BUILTIN_CHAT, LOG, Task
from quantstudy.data.builtin import builtin_requests
from quantstudy.data.log import log_of
from quantstudy.data.requests import Item, RequestSet
from quantstudy.files import digest
from quantstudy.runs.folder import Run
from quantstudy.serving.server import Endpoint, RefusedError

_ROUGHNESS = 1.3  # a tokenizer may need this many times the tokens that bytes suggest
_SKETCHED_TOKENS = 128  # of one answer


def request_set(task: Task, scope: Scope) -> RequestSet:
    if task.name == LOG:
        return log_of(scope).request_set
    return builtin_requests(bool(task.chat_template), int((task.input_tokens or 0) / _ROUGHNESS))


class Draw(NamedTuple):
    """One sample of an answer. Every model takes the same random numbers for it."""

    item: Item
    number: int = 0


class Replies:
    def __init__(self, run: Run, scheme: str, task: Task) -> None:
        self._plan = plan = run.plan
        self._task = task
        # Every server must be able to read the reference's answers, so the shortest context binds them all.
        self._context = min(plan.variant(key).length for key in plan.ready_variants)
        folder = run.answer_folder(scheme, task.name)
        self.answers = Answers(folder)
        # The built-in requests are nobody's secret, so other studies of this model may have the reference's replies.
        is_shared = task.name == BUILTIN_CHAT and plan.predicts_like_reference(scheme)
        self._cached = Answers(work_folder("replies") / digest(folder.parts[-2:])) if is_shared else None

    def get(self, draw: Draw) -> Reply | None:
        return cast(Reply | None, self.answers.get(self._key(draw)))

    def __getitem__(self, draw: Draw) -> Reply:
        return cast(Reply, self.answers[self._key(draw)])

    def likelihood(self, passage: Passage) -> Likelihood:
        return cast(Likelihood, self.answers[passage.key])

    def generate(self, endpoint: Endpoint, draws: Iterable[Draw], read_back: int = 0) -> None:
        """Gets the missing replies. The first `read_back` are scored as prompts too, to check their decoding."""
        missing = {self._key(draw): (draw, place < read_back) for place, draw in enumerate(draws) if not self.get(draw)}
        if cached := {key: self._cached[key] for key in missing if self._cached and key in self._cached}:
            self.answers.add(cached)
        asked = {key: arguments for key, arguments in missing.items() if key not in cached}
        concurrency = self._plan.scoring_concurrency
        results = list(in_threads(lambda arguments: self._ask(endpoint, *arguments), asked.values(), concurrency))
        checked = [(reply, logprobs) for reply, logprobs in results if len(logprobs) == len(reply.token_ids) > 1]
        read = score_passages(endpoint, [passage_of(reply) for reply, _ in checked])
        for (reply, logprobs), scored in zip(checked, read, strict=True):
            reply.decode_kl = float(np.mean((scored.logprobs - logprobs) ** 2) / 2)  # the KL, to second order
        new: dict[str, Answer] = {key: reply for key, (reply, _) in zip(asked, results, strict=True)}
        for store in (self.answers, self._cached):
            if new and store is not None:
                store.add(new)

    def after_own_prompt(self, endpoint: Endpoint, item: Item, theirs: Reply) -> Passage:
        """Puts another scheme's answer after the prompt that this server's template makes of the request."""
        passage = passage_of(theirs)
        body = self._body(Draw(item))
        try:
            tokens = tokenize(endpoint, body)
            if digest(tokens) == theirs.rendered or len(tokens) + len(theirs.token_ids) > self._context:
                return passage
            prompt = _prompt_ids(endpoint.answer(body | {"max_tokens": len(theirs.token_ids)}))
        except RefusedError:  # which generating will find too
            return passage
        return passage._replace(tokens=prompt + theirs.token_ids, start=len(prompt), stands_for=passage.key)

    def _key(self, draw: Draw) -> str:
        return digest([draw.item.name, draw.number])

    def _body(self, draw: Draw) -> dict[str, Any]:
        """The request as it is sent. A tool call or JSON is useless if cut off, so it gets twice as many tokens."""
        plan = self._plan
        prompt = draw.item.prompt
        assert self._task.max_gen_tokens
        room = self._task.max_gen_tokens * (2 if prompt.is_structured or "tools" in prompt.options else 1)
        room += plan.schemes[0].thinking_tokens if plan.machine.gpus else 0
        seed = int(digest([plan.study.seed, prompt.body, draw.number])[:7], 16)
        settings = {"max_tokens": min(room, prompt.max_tokens or room), "seed": seed, "return_token_ids": True}
        return prompt.as_sent(plan.parses_calls) | settings

    def _ask(self, endpoint: Endpoint, draw: Draw, wants_logprobs: bool) -> tuple[Reply, list[float]]:
        body = self._body(draw)
        is_chat = "messages" in body
        is_free = not draw.item.prompt.is_structured and "tools" not in body  # a grammar changes the probabilities
        try:
            rendered = tokenize(endpoint, body)
            if len(rendered) >= self._context:
                raise RefusedError(f"its prompt has {len(rendered):,} tokens, and the context holds {self._context:,}")
            body["max_tokens"] = min(body["max_tokens"], self._context - len(rendered))
            logprobs = {"logprobs": True if is_chat else 0} if wants_logprobs and is_free else {}
            answered = endpoint.answer(body | logprobs)
        except RefusedError as error:
            return Reply(refusal=str(error)), []
        (choice,) = answered["choices"]
        message = choice["message"] if is_chat else {"content": choice["text"]}
        given = choice.get("logprobs") or {}
        reply = Reply(
            refusal=None,
            prompt_ids=_prompt_ids(answered),
            token_ids=choice["token_ids"],
            content=message.get("content") or "",
            reasoning=message.get("reasoning") or "",
            calls=[Call(**call["function"]) for call in message.get("tool_calls") or []],
            is_finished=choice["finish_reason"] != "length" and len(choice["token_ids"]) < body["max_tokens"],
            rendered=digest(rendered),
        )
        return reply, given.get("token_logprobs") or [token["logprob"] for token in given.get("content") or []]


def passage_of(reply: Reply) -> Passage:
    sketched = min(len(reply.token_ids), _SKETCHED_TOKENS)
    said = len(reply.content) + sum(len(call.name) + len(call.arguments) for call in reply.calls)
    thought = len(reply.token_ids) * len(reply.reasoning) // max(1, len(reply.reasoning) + said)  # by its characters
    return Passage(reply.prompt_ids + reply.token_ids, len(reply.prompt_ids), sketched, thought=thought)


def _prompt_ids(answered: dict[str, Any]) -> list[int]:
    return answered.get("prompt_token_ids") or answered["choices"][0]["prompt_token_ids"]
