"""Requests as a study holds them, with their turns in OpenAI's form; their slices, and the order of judging them."""

import functools
import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantstudy.data.tables import parsed

Turn = dict[str, Any]
Turns = list[Turn]

Document = str | Turns  # plain text or a conversation

BYTES_PER_TOKEN = 4

MAJOR_SHARE = 0.05  # of a log. Nothing passes until each slice this large has had its conversations
CONVERSATIONS_OF_A_SLICE = 20
MOST_SLICES = 30
_LENGTHS = {1024: "under 1k tokens", 4096: "1k to 4k tokens", 16384: "4k to 16k tokens", math.inf: "over 16k tokens"}
_RARE_LANGUAGE = 0.02  # below this, most are short texts that were taken for another
_SURE = 0.9
_TELLING_CHARACTERS = 300


def said_in(turn: Turn) -> str:
    """A turn's text, and its calls as most models write them."""
    calls = [json.dumps(_function_in(call), ensure_ascii=False) for call in turn.get("tool_calls") or []]
    return "\n".join(filter(None, [turn.get("content"), *calls]))


def _function_in(call: dict[str, Any]) -> dict[str, Any]:
    """A call's function, with its arguments as a mapping, which is how models write them and templates take them."""
    return {"name": call["function"]["name"], "arguments": parsed(call["function"]["arguments"])}


def written_in(turn: Turn) -> str:
    """All that a model wrote for an answer: its thinking, its text and its calls."""
    thinking = turn.get("reasoning") or turn.get("reasoning_content")
    return f"{thinking}\n{said_in(turn)}" if thinking else said_in(turn)


def in_chat_format(tokenizer: Any, turns: Turns, options: dict[str, Any], **settings: Any) -> str:
    """Renders a conversation as the server would."""

    def for_template(turn: Turn) -> Turn:
        calls = [call | {"function": _function_in(call)} for call in turn.get("tool_calls", [])]
        return turn | {"tool_calls": calls} if calls else turn

    settings |= options.get("chat_template_kwargs", {}) | {"tools": options.get("tools"), "tokenize": False}
    return tokenizer.apply_chat_template(list(map(for_template, turns)), **settings)


class Prompt(NamedTuple):
    """A text or a conversation with the rest of its request. `prompt_of` takes a last answer out of its turns."""

    document: Document
    answer: str | None = None  # with any thinking and tool calls
    max_tokens: int | None = None
    options: dict[str, Any] = {}
    answer_tokens: int | None = None  # as the server counted them

    @property
    def body(self) -> dict[str, Any]:
        """The request as vLLM's chat or completions route takes it."""
        return {"prompt" if isinstance(self.document, str) else "messages": self.document} | self.options

    def as_sent(self, parses_calls: bool) -> dict[str, Any]:
        """Returns the body to send. A server without a tool parser can be shown tools, but refuses to choose one."""
        return self.body | ({"tool_choice": "none"} if "tools" in self.options and not parses_calls else {})

    @property
    def text(self) -> str:
        """All that the model reads, but for the template's own words."""
        parts = [self.document] if isinstance(self.document, str) else list(map(said_in, self.document))
        tools = [json.dumps(self.options["tools"], ensure_ascii=False)] if "tools" in self.options else []
        return "\n\n".join([*tools, *parts])

    @property
    def rough_tokens(self) -> int:
        return len(self.text.encode(errors="replace")) // BYTES_PER_TOKEN

    @property
    def logged_tokens(self) -> int:
        """The length of the logged answer, or 0 if the file does not tell."""
        return self.answer_tokens or math.ceil(len((self.answer or "").encode(errors="replace")) / BYTES_PER_TOKEN)

    @property
    def user_turns(self) -> list[str]:
        if isinstance(self.document, str):
            return [self.document]
        return [turn["content"] for turn in self.document if turn["role"] == "user"]

    @property
    def is_structured(self) -> bool:
        answer_format = self.options.get("response_format", {}).get("type", "text")
        return answer_format != "text" or "structured_outputs" in self.options


def prompt_of(entry: Prompt) -> Prompt:
    """Splits a whole conversation into its request and its answer, unless the request asks to continue that."""
    if entry.answer or entry.options.get("continue_final_message"):
        return entry
    answer = None
    document = entry.document
    while isinstance(document, list) and document and document[-1]["role"] == "assistant":
        *document, last = document
        answer = written_in(last)
    return entry._replace(document=document, answer=answer)


def turn_by_turn(prompt: Prompt) -> list[Prompt]:
    """Each request that a conversation made: its turns so far, and the answer that followed."""
    if isinstance(prompt.document, str) or prompt.options.get("continue_final_message"):
        return [prompt]
    turns = prompt.document
    answers = [place for place, turn in enumerate(turns) if place and turn["role"] == "assistant"]
    return [*(Prompt(turns[:place], written_in(turns[place]), options=prompt.options) for place in answers), prompt]


class Item(NamedTuple):
    """An item is one conversation, for which one of its requests stands."""

    name: str
    prompt: Prompt
    slices: tuple[str, ...]


@dataclass(frozen=True)
class RequestSet:
    items: list[Item]  # in the order in which they are judged
    is_users: bool
    covering: int  # how many of the first give every major slice its conversations

    @classmethod
    def of(cls, items: list[Item], is_users: bool) -> "RequestSet":
        """Orders the items so that each slice gets its first conversations early, and then its share of the rest."""
        fewest = CONVERSATIONS_OF_A_SLICE if is_users else 2
        waiting: dict[str, list[Item]] = defaultdict(list)
        for item in random.Random(0).sample(items, len(items)):
            for name in item.slices or [""]:
                waiting[name].append(item)
        shares = {name: len(members) / len(items) for name, members in waiting.items()}
        wanted = {name: min(fewest, len(waiting[name])) for name in waiting if shares[name] >= MAJOR_SHARE}
        taken: Counter[str] = Counter()

        def due(name: str) -> float:
            pace = min(1, shares[name] / MAJOR_SHARE)
            return (min(taken[name], fewest) + max(0, taken[name] - fewest) / shares[name]) / pace

        ordered: dict[str, Item] = {}
        covering = 0
        while waiting:
            name = min(waiting, key=due)
            item = waiting[name].pop()
            if item.name not in ordered:
                ordered[item.name] = item
                if any(taken[each] < wanted.get(each, 0) for each in item.slices or [""]):
                    covering = len(ordered)
                taken.update(item.slices or [""])
            if not waiting[name]:
                del waiting[name]
        return cls(list(ordered.values()), is_users, covering if is_users else 0)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return dict(Counter(name for item in self.items for name in item.slices).most_common())

    @functools.cached_property
    def mixes(self) -> Counter[tuple[str, ...]]:
        """How many items have each combination of slices."""
        return Counter(item.slices for item in self.items)


def by_label(labels: list[str]) -> list[tuple[str, ...]]:
    usual = dict(Counter(labels).most_common(MOST_SLICES - 1))
    return [(label if label in usual else "the rest",) for label in labels]


def by_content(prompts: list[Prompt]) -> list[tuple[str, ...]]:
    """Each request's language, length and features. What all requests have in common makes no slice."""
    guesses = [_language_of(prompt) for prompt in prompts]
    sure = Counter(language for language, is_sure in guesses if is_sure)
    least = max(2, _RARE_LANGUAGE * len(prompts))
    found = [
        [
            language if sure[language] >= least else "",  # a guess will do for a language that the log surely has
            next(name for most, name in _LENGTHS.items() if prompt.rough_tokens < most),
            "tools" if "tools" in prompt.options else "",
            "structured output" if prompt.is_structured else "",
            "several turns" if len(prompt.user_turns) > 1 else "",
        ]
        for prompt, (language, _) in zip(prompts, guesses, strict=True)
    ]
    sizes = Counter(name for names in found for name in names)
    return [tuple(name for name in names if name and sizes[name] < len(prompts)) for names in found]


def _language_of(prompt: Prompt) -> tuple[str, bool]:
    from babel import Locale

    code, certainty = _identifier().classify(" ".join(prompt.user_turns)[-_TELLING_CHARACTERS:])
    return Locale("en").languages.get(code, code), certainty >= _SURE


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
