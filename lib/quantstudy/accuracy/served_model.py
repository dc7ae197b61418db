"""Running lm-eval on a vLLM server, and keeping each item's result so that schemes can be compared item by item.

lm-eval's own API back end picks a context length and a BOS rule without a word, and does not count what it cuts off.
"""

import json
import math
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from lm_eval import evaluator
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import chunks, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantstudy.accuracy.answers import Answers, Generation, Likelihood
from quantstudy.accuracy.passages import Passage, Sketches, divergence_of, in_threads, score_missing
from quantstudy.accuracy.task_configs import scored_turns
from quantstudy.accuracy.task_loader import DEFAULT_ANSWER_TOKENS, LoadedTask, Sample, headline_of
from quantstudy.data.questions import turns_asked_in
from quantstudy.data.requests import Turns, in_chat_format, said_in
from quantstudy.files import digest
from quantstudy.models.thinking import SWITCHES, USUAL_MARKERS, markers_in
from quantstudy.runs.records import Metric, TaskScore
from quantstudy.serving.server import Endpoint

_SERVER_STOP_LIMIT = 4
_FEWEST_SKETCHED_ITEMS = 32  # `divergence_tokens` are shared among at least this many, as an interval needs many
_GENERATIONS_IN_FILE = 64

_AGGREGATIONS = {
    "mean": "mean",
    "perplexity": "perplexity",
    "weighted_perplexity": "perplexity",
    "bits_per_byte": "bits",
}


@dataclass(frozen=True)
class ScoringSettings:
    """How a model is asked, which is the same for every scheme."""

    tokenizer: Any
    context_length: int
    add_bos: bool
    concurrency: int
    seed: int
    divergence_tokens: int
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None  # the scheme's own, in place of the tokenizer's
    thinking_tokens: int = 0  # that the server has room for, beyond the context


@dataclass
class Tally:
    """A tally counts what lm-eval does not keep of one task's requests, such as tokens and truncations."""

    tokens: int = 0
    truncated_prompts: int = 0
    cut_off_answers: int = 0
    answer_tokens: list[int] = field(default_factory=list)
    thinking_tokens: dict[int, int] = field(default_factory=dict)  # by item
    compared: dict[int, list[Likelihood]] = field(default_factory=lambda: defaultdict(list))  # by item
    asked: set[int] = field(default_factory=set)  # the items that the run had no answer to


def _with_draws(requests: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Yields each request's arguments. The `repeats` of a sampled one are numbered, so that each has its own seed."""
    seen: Counter[tuple[str, int, str]] = Counter()
    for request in requests:
        context, settings = request.args
        draw = seen[request.task_name, request.doc_id, context]
        seen[request.task_name, request.doc_id, context] += 1
        yield (context, settings, draw) if draw and settings.get("temperature") else (context, settings)


@dataclass(eq=False)
class ServedModel(TemplateLM):
    """Answers one sample of items: from the run where it can, and otherwise from the server."""

    endpoint: Endpoint
    settings: ScoringSettings
    sample: Sample
    answers: Answers
    sketches: Sketches | None
    generates: bool

    def __post_init__(self) -> None:
        super().__init__()
        self.tokenizer = self.settings.tokenizer
        self.max_length = self.settings.context_length
        self.template_markers = markers_in(str(self.tokenizer.chat_template))
        self.markers = self.template_markers or USUAL_MARKERS
        self.tallies: dict[str, Tally] = defaultdict(Tally)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path)

    def apply_chat_template(
        self, chat_history: Turns, add_generation_prompt: bool = True, options: dict[str, Any] | None = None
    ) -> str:
        """Renders the prompt in the chat format. Thinking is off unless the task generates, so the answer is next."""
        switches = {} if self.generates else dict.fromkeys(SWITCHES, False)
        turns = [inner for turn in chat_history for inner in turns_asked_in(turn["content"]) or [turn]]
        prompt = in_chat_format(
            self.tokenizer,
            turns,
            options or {},
            chat_template=self.settings.chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt and "tool_calls" not in turns[-1],
            **self.settings.chat_template_kwargs | switches,
        )
        if not self.generates and self.markers.is_open_after(prompt):
            return f"{prompt}{self.markers.end}\n\n"
        return prompt

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens = self.tokenizer.encode(string, add_special_tokens=False)
        wants_bos = self.settings.add_bos and add_special_tokens is not False
        return [self.prefix_token_id, *tokens] if wants_bos and tokens[:1] != [self.prefix_token_id] else tokens

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        self._requests = requests
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _texts, context, continuation in requests]
        for request, (context, continuation) in zip(self._requests, pairs, strict=True):
            if len(context) + len(continuation) > self.max_length + 1:
                self.tallies[request.task_name].truncated_prompts += 1
        return self._score(self._requests, pairs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [(index, window) for index, request in enumerate(requests) for window in self._windows(request)]
        totals = [0.0] * len(requests)
        scores = self._score([requests[index] for index, _ in windows], [window for _, window in windows])
        for (index, _), (logprob, _is_greedy) in zip(windows, scores, strict=True):
            totals[index] += logprob
        return totals

    def _windows(self, request: Any) -> list[tuple[list[int], list[int]]]:
        """The contexts and continuations that cover a text, or the assistant's turns of a user's own conversation."""
        if request.doc.keys() != {"turns", "text"}:
            tokens = self.tok_encode(request.args[0], add_special_tokens=False)
            rolling = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, rolling))
        turns, options = json.loads(request.doc["turns"])
        windows = []
        for place in scored_turns(turns):
            prompt = self.apply_chat_template(turns[:place], options=options)
            said = said_in(turns[place])
            if calls := turns[place].get("tool_calls"):  # in the model's own form, if its template has one
                written = self.apply_chat_template(turns[: place + 1], False, options).removeprefix(prompt)
                is_written = calls[0]["function"]["name"] in written and len(written) < len(prompt) + len(said)
                said = written.rstrip() if is_written else said
            history = self.tok_encode(prompt, add_special_tokens=False)
            answer = self.tok_encode(said, add_special_tokens=False)
            self.tallies[request.task_name].truncated_prompts += len(history) + len(answer) > self.max_length + 1
            step = self.max_length // 2  # so that every token of a long answer is scored, with some context
            for start in range(0, len(answer), step):
                windows.append((history + answer[:start], answer[start : start + step]))
        return windows

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        asked = list(_with_draws(requests))
        keys = [digest(arguments) for arguments in asked]
        new = {key: arguments for key, arguments in zip(keys, asked, strict=True) if key not in self.answers}
        generated = in_threads(lambda key: (key, self._generate(*new[key])), new, self.settings.concurrency)
        for batch in chunks(generated, _GENERATIONS_IN_FILE):  # stored as they come, so that an interrupt loses few
            self.answers.add(dict(batch))
        texts = []
        for key, request in zip(keys, requests, strict=True):
            answer = cast(Generation, self.answers[key])
            tally = self.tallies[request.task_name]
            tally.truncated_prompts += answer.lost_prompt
            tally.cut_off_answers += answer.was_cut_off
            tally.answer_tokens.append(answer.tokens)
            tally.thinking_tokens[request.doc_id] = answer.thinking_tokens
            tally.tokens += len(self.tok_encode(request.args[0])) + answer.tokens
            if key in new:
                tally.asked.add(request.doc_id)
            texts.append(answer.text)
        return texts

    def _score(self, requests: list[Any], pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability after its context, and whether it is the greedy one."""
        passages = {}
        for index, (context, continuation) in enumerate(pairs):
            tokens = (context + continuation)[-self.max_length - 1 :]
            if continuation:
                passages[index] = Passage(tokens, start=max(1, len(tokens) - len(continuation)))
        passages = self._with_sketched_positions(passages, requests)
        new = score_missing(self.endpoint, passages.values(), self.answers, self.sketches)
        scores = [(0.0, True)] * len(pairs)
        for index, passage in passages.items():
            answer = cast(Likelihood, self.answers[passage.key])
            scores[index] = (answer.logprob, answer.is_greedy)
            request = requests[index]
            tally = self.tallies[request.task_name]
            tally.tokens += len(passage.tokens)
            if answer.kl:
                tally.compared[request.doc_id].append(answer)
            if passage.key in new:
                tally.asked.add(request.doc_id)
        return scores

    def _with_sketched_positions(self, passages: dict[int, Passage], requests: list[Any]) -> dict[int, Passage]:
        """Deals `divergence_tokens` out to the items in their shuffled order, so more items change no earlier share."""
        items: dict[tuple[int, str], list[int]] = defaultdict(list)
        for index in passages:
            request = requests[index]
            items[self.sample.rank(request.task_name, request.doc_id), request.task_name].append(index)
        available = sum(self.sample.available[task] for task in {task for _, task in items})
        left = self.settings.divergence_tokens
        most_for_item = math.ceil(left / max(1, min(available, _FEWEST_SKETCHED_ITEMS)))
        sketched: Counter[int] = Counter()
        for item in sorted(items):
            if left <= 0:
                break
            lengths = {index: len(passages[index].targets) for index in items[item]}
            share = min(1, most_for_item / sum(lengths.values()))
            for index, length in lengths.items():
                sketched[index] = math.ceil(share * length)
                left -= sketched[index]
        return {index: passage._replace(sketched=sketched[index]) for index, passage in passages.items()}

    def _generate(self, context: str, settings: dict[str, Any], draw: int = 0) -> Generation:
        settings = dict(normalize_gen_kwargs(settings, DEFAULT_ANSWER_TOKENS))
        answer_tokens = settings["max_gen_toks"]
        stops = [stop for stop in settings["until"] if stop]
        tokens = self.tok_encode(context)
        kept = tokens[answer_tokens - self.max_length :]
        sampling = {name: settings[name] for name in ["temperature", "top_p", "top_k"] if name in settings}
        if sampling.get("temperature"):
            sampling["seed"] = self.settings.seed + draw
        if self.template_markers:
            sampling["skip_special_tokens"] = False  # the markers of thinking may be special tokens

        def ask(max_tokens: int, stop: list[str]) -> tuple[dict[str, Any], int]:
            reply = self.endpoint.complete(prompt=kept, max_tokens=max_tokens, stop=stop, **sampling)
            return reply["choices"][0], reply["usage"]["completion_tokens"]

        # A stop word must not end the thinking, so a model that may think is left to end by itself.
        may_think = bool(self.settings.thinking_tokens)
        servers_stops = [] if may_think else stops[:_SERVER_STOP_LIMIT]
        choice, count = ask(answer_tokens + self.settings.thinking_tokens, servers_stops)
        thinking, whole = self.markers.split(context, choice["text"])
        if thinking is not None and not may_think and choice.get("stop_reason") in stops:
            choice, count = ask(answer_tokens, [])
            thinking, whole = self.markers.split(context, choice["text"])
        is_cut_off = choice["finish_reason"] == "length"
        if may_think and len(said := self.tok_encode(whole, add_special_tokens=False)) > answer_tokens:
            whole = self.tokenizer.decode(said[:answer_tokens])  # the answer may not use the room for thinking
            is_cut_off = True
        text = postprocess_generated_text(whole, stops, think_end_token=None)
        return Generation(
            text=text,
            tokens=count,
            thinking_tokens=len(self.tok_encode(thinking or "", add_special_tokens=False)),
            lost_prompt=len(kept) < len(tokens),
            was_cut_off=is_cut_off and text == whole,
        )


def score_task(model: ServedModel, task: LoadedTask) -> tuple[list[TaskScore], dict[str, Any]]:
    """Scores the model's whole sample, so that every figure is lm-eval's own. Also returns what lm-eval returned."""
    random.seed(model.settings.seed)
    np.random.seed(model.settings.seed)
    os.environ["DISABLE_MULTIPROC"] = "1"  # its bootstrap would fork this process and its threads, which can hang
    results = evaluator.evaluate(
        model,
        task.tree,
        samples=model.sample.items,
        bootstrap_iters=200,
        apply_chat_template=task.chat_template,
        fewshot_as_multiturn=task.chat_template,
    )
    scores = {name: _score_leaf(model, task, name, results) for name in task.tree["tasks"]}
    groups = []
    for name, group in task.tree["groups"].items():
        members = [scores[leaf.task_name] for leaf in group.get_all_tasks()]
        whole = _score_group(results, name, members)
        if whole.metrics:
            parts = [_compared(model, member.task, f"{member.task}/") for member in members]
            whole.divergence = divergence_of({item: passages for part in parts for item, passages in part.items()})
            groups.append(whole)
            for member in members:
                member.is_member = True
    for whole in groups:
        whole.is_member = any(set(whole.items) < set(other.items) for other in groups)
    return [*groups, *scores.values()], results


def _score_leaf(model: ServedModel, task: LoadedTask, name: str, results: dict[str, Any]) -> TaskScore:
    leaf = task.tree["tasks"][name]
    tally = model.tallies[name]
    hashes = {sample["doc_id"]: sample["doc_hash"][:8] for sample in results["samples"][name]}  # one sample per filter
    thinking = [count for _, count in sorted(tally.thinking_tokens.items())]
    return TaskScore(
        task=name,
        entry=task.entry,
        items=[str(item) for item in model.sample.items[name]],
        digests=list(hashes.values()),
        headline=headline_of(leaf, task.metric) if task.metric else None,
        available=model.sample.available[name],
        newly_scored=len(tally.asked),
        in_windows=task.in_windows,
        tokens=tally.tokens,
        metrics=_metrics(results, name, leaf.aggregation()),
        version=str(results["versions"].get(name)),
        num_fewshot=leaf.get_config("num_fewshot"),
        chat_template=task.chat_template,
        truncated_prompts=tally.truncated_prompts,
        cut_off_answers=tally.cut_off_answers,
        answer_tokens=float(np.mean(tally.answer_tokens)) if tally.answer_tokens else None,
        thinking_tokens=thinking if any(thinking) else [],
        divergence=divergence_of(_compared(model, name)),
    )


def _compared(model: ServedModel, task: str, prefix: str = "") -> dict[str, list[Likelihood]]:
    items = model.sample.items[task]
    return {f"{prefix}{items[place]}": passages for place, passages in model.tallies[task].compared.items()}


def _metrics(results: dict[str, Any], task: str, aggregations: dict[str, Any]) -> list[Metric]:
    metrics = []
    reported = results["results"].get(task, {})
    for key, value in reported.items():
        name, comma, filter_name = key.partition(",")
        if not comma or name.endswith("_stderr") or not isinstance(value, int | float):
            continue
        samples = [sample for sample in results["samples"].get(task, []) if sample["filter"] == filter_name]
        per_item = [sample.get(name) for sample in samples]
        kind = _AGGREGATIONS.get(getattr(aggregations.get(name), "__name__", ""), "other")
        pairs = [item if isinstance(item, tuple) else (item, 1) for item in per_item]
        if not all(isinstance(number, int | float | np.number | np.bool_) for pair in pairs for number in pair):
            kind = "other"
        pairs = [] if kind == "other" else pairs
        stderr = reported.get(f"{name}_stderr,{filter_name}")
        metric = {
            "name": name if filter_name == "none" else key,
            "value": value,
            "stderr": stderr if isinstance(stderr, float) else None,
            "higher_is_better": results["higher_is_better"].get(task, {}).get(name),
            "aggregation": kind,
            "numerators": [float(numerator) for numerator, _ in pairs],
            "denominators": [float(denominator) for _, denominator in pairs],
        }
        metrics.append(Metric.model_validate(metric))
    return metrics


def _score_group(results: dict[str, Any], name: str, members: list[TaskScore]) -> TaskScore:
    """Scores a group of tasks. A metric keeps its members' items if their pooled mean is lm-eval's own figure."""
    metrics = _metrics(results, name, {})
    for metric in metrics:
        parts = [part for member in members for part in member.metrics if part.name == metric.name]
        pooled = [number for part in parts if part.aggregation == "mean" for number in part.numerators]
        if len(pooled) == sum(len(member.items) for member in members) and math.isclose(np.mean(pooled), metric.value):
            metric.aggregation, metric.numerators, metric.denominators = "mean", pooled, [1.0] * len(pooled)
    return TaskScore(
        task=name,
        entry=members[0].entry,
        items=[f"{member.task}/{item}" for member in members for item in member.items],
        digests=[item for member in members for item in member.digests],
        headline=members[0].headline,
        available=sum(member.available or 0 for member in members),
        newly_scored=sum(member.newly_scored or 0 for member in members),
        tokens=sum(member.tokens or 0 for member in members),
        metrics=metrics,
        num_fewshot=None,
        chat_template=members[0].chat_template,
    )
