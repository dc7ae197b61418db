"""A running vLLM server as an lm-eval model.

lm-eval's own API back end picks a context length and a BOS rule without a word, and does not count what it cuts off.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantstudy.serving.endpoint import Endpoint

DEFAULT_ANSWER_TOKENS = 256
_REQUEST_SECONDS = 3600
_SERVER_STOP_LIMIT = 4


class ServedModel(TemplateLM):
    def __init__(
        self, endpoint: Endpoint, tokenizer: Any, context_length: int, add_bos: bool, concurrency: int
    ) -> None:
        super().__init__()
        self.endpoint, self.tokenizer, self.concurrency = endpoint, tokenizer, concurrency
        self.max_length, self.add_bos = context_length, add_bos
        self.truncated_prompts: Counter[str] = Counter()
        self.cut_off_answers: Counter[str] = Counter()

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens = self.tokenizer.encode(string, add_special_tokens=False)
        wants_bos = self.add_bos and add_special_tokens is not False
        return [self.prefix_token_id, *tokens] if wants_bos and tokens[:1] != [self.prefix_token_id] else tokens

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        self._tasks = [request.task_name for request in requests]
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        for task, (_texts, context, continuation) in zip(self._tasks, requests, strict=True):
            self.truncated_prompts[task] += len(context) + len(continuation) > self.max_length + 1
        return self._map(self._score, [(context, continuation) for _texts, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (document, make_disjoint_window(window))
            for document, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0], add_special_tokens=False), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        scores = self._map(self._score, [window for _, window in windows])
        for (document, _), (logprob, _is_greedy) in zip(windows, scores, strict=True):
            totals[document] += logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = self._map(self._generate, [request.args for request in requests])
        for request, (_, was_truncated, was_cut_off) in zip(requests, answers, strict=True):
            self.truncated_prompts[request.task_name] += was_truncated
            self.cut_off_answers[request.task_name] += was_cut_off
        return [text for text, _, _ in answers]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if not continuation:
            return 0.0, True
        tokens = (context + continuation)[-self.max_length - 1 :]
        choice = self._complete(prompt=tokens, max_tokens=1, prompt_logprobs=0)
        scored = [next(iter(position.values())) for position in choice["prompt_logprobs"][1:][-len(continuation) :]]
        return sum(token["logprob"] for token in scored), all(token["rank"] == 1 for token in scored)

    def _generate(self, context: str, settings: dict[str, Any]) -> tuple[str, bool, bool]:
        settings = dict(normalize_gen_kwargs(settings, DEFAULT_ANSWER_TOKENS))
        answer_tokens, stops = settings["max_gen_toks"], [stop for stop in settings["until"] if stop]
        if answer_tokens >= self.max_length:
            raise ValueError(
                f"Answers of {answer_tokens} tokens leave no room in a `context_length` of {self.max_length}."
            )
        tokens = self.tok_encode(context)
        kept = tokens[answer_tokens - self.max_length :]
        sampling = {name: settings[name] for name in ("temperature", "top_p", "top_k") if name in settings}
        choice = self._complete(prompt=kept, max_tokens=answer_tokens, stop=stops[:_SERVER_STOP_LIMIT], **sampling)
        text = choice["text"]
        for stop in stops:
            text = text.partition(stop)[0]
        return text, len(kept) < len(tokens), choice["finish_reason"] == "length" and text == choice["text"]

    def _complete(self, **request: Any) -> dict[str, Any]:
        body = {"model": self.endpoint.name, "temperature": 0} | request
        return json.loads(self.endpoint.call("/v1/completions", body, _REQUEST_SECONDS))["choices"][0]

    def _map(self, ask: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        threads = ThreadPoolExecutor(self.concurrency)
        try:
            return list(threads.map(lambda each: ask(*each), arguments))
        finally:
            threads.shutdown(cancel_futures=True)
