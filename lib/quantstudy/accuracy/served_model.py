"""A running vLLM server as an lm-eval model.

lm-eval's own API back end picks a context length and a BOS rule without a word, and does not count what it cuts off.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantstudy.accuracy.passages import Passage, Scored, Sketching, score_passages
from quantstudy.serving.endpoint import Endpoint

DEFAULT_ANSWER_TOKENS = 256
_SERVER_STOP_LIMIT = 4


class _Answer(NamedTuple):
    text: str
    tokens: int
    lost_prompt: bool
    was_cut_off: bool


class ServedModel(TemplateLM):
    def __init__(
        self,
        endpoint: Endpoint,
        tokenizer: Any,
        context_length: int,
        add_bos: bool,
        concurrency: int,
        seed: int,
        sketching: Sketching | None,
    ) -> None:
        super().__init__()
        self.endpoint, self.tokenizer, self.concurrency = endpoint, tokenizer, concurrency
        self.max_length, self.add_bos, self.seed, self.sketching = context_length, add_bos, seed, sketching
        self.show_progress: Callable[[float], None] = lambda share: None
        # Each by task.
        self.truncated_prompts: Counter[str] = Counter()
        self.cut_off_answers: Counter[str] = Counter()
        self.answer_tokens: dict[str, list[int]] = defaultdict(list)
        self.compared: dict[str, dict[int, list[Scored]]] = defaultdict(lambda: defaultdict(list))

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
        self._requests = requests
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _texts, context, continuation in requests]
        for request, (context, continuation) in zip(self._requests, pairs, strict=True):
            self.truncated_prompts[request.task_name] += len(context) + len(continuation) > self.max_length + 1
        return self._score(self._requests, pairs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0], add_special_tokens=False), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        scores = self._score([requests[index] for index, _ in windows], [window for _, window in windows])
        for (index, _), (logprob, _is_greedy) in zip(windows, scores, strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        threads, answers = ThreadPoolExecutor(self.concurrency), []
        try:
            for answer in threads.map(lambda request: self._generate(*request.args), requests):
                answers.append(answer)
                self.show_progress(len(answers) / len(requests))
        finally:
            threads.shutdown(cancel_futures=True)
        for request, answer in zip(requests, answers, strict=True):
            self.truncated_prompts[request.task_name] += answer.lost_prompt
            self.cut_off_answers[request.task_name] += answer.was_cut_off
            self.answer_tokens[request.task_name].append(answer.tokens)
        return [answer.text for answer in answers]

    def _score(self, requests: list[Any], pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        passages = {}
        for index, (context, continuation) in enumerate(pairs):
            tokens = (context + continuation)[-self.max_length - 1 :]
            if continuation:
                passages[index] = Passage(tokens, max(1, len(tokens) - len(continuation)))
        scores = [(0.0, True)] * len(pairs)
        all_scored = score_passages(self.endpoint, [*passages.values()], self.sketching, self.show_progress)
        for index, scored in zip(passages, all_scored, strict=True):
            scores[index] = (float(scored.logprobs.sum()), scored.is_greedy)
            if len(scored.kl):
                self.compared[requests[index].task_name][requests[index].doc_id].append(scored)
        return scores

    def _generate(self, context: str, settings: dict[str, Any]) -> _Answer:
        settings = dict(normalize_gen_kwargs(settings, DEFAULT_ANSWER_TOKENS))
        answer_tokens, stops = settings["max_gen_toks"], [stop for stop in settings["until"] if stop]
        tokens = self.tok_encode(context)
        kept = tokens[answer_tokens - self.max_length :]
        sampling: dict[str, Any] = {
            name: settings[name] for name in ("temperature", "top_p", "top_k") if name in settings
        }
        if sampling.get("temperature"):
            sampling["seed"] = self.seed
        reply = self.endpoint.complete(
            prompt=kept, max_tokens=answer_tokens, stop=stops[:_SERVER_STOP_LIMIT], **sampling
        )
        choice = reply["choices"][0]
        text = choice["text"]
        for stop in stops:
            text = text.partition(stop)[0]
        was_cut_off = choice["finish_reason"] == "length" and text == choice["text"]
        return _Answer(text, reply["usage"]["completion_tokens"], len(kept) < len(tokens), was_cut_off)
