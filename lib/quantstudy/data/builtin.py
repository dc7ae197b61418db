"""The text and the requests that need no download, and the sizes of well-known tasks.

The tasks use half of the prose of Python's language reference, which ships with Python, and the standard library's
docstrings. Calibration uses conversations that a language model wrote for this project. A search tries its
candidates on the other half of the reference, which has no run of eight words in common with the first.
A language model also wrote some of the requests, and the rest come from patterns.
"""

import functools
import hashlib
import itertools
import random
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from quantstudy.config.tasks import LAST_WORD, PERPLEXITY
from quantstudy.data.requests import Item, Prompt, RequestSet

REQUEST_FOR_PROSE = "Write a paragraph of Python's documentation."
_SHARED_RUN = 8
_HELD_OUT_PARAGRAPHS = 180
_PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "unittest", "urllib")

_BLANKS: dict[str, Sequence[object]] = {
    "name": ["Amara", "Bruno", "Chen", "Dagny", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kavya", "Lucia"],
    "town": ["Oslo", "Nairobi", "Lima", "Osaka", "Porto", "Quebec", "Tbilisi", "Hobart", "Cork", "Pune"],
    "goods": ["lamps", "kettles", "ladders", "blankets", "notebooks", "helmets", "candles", "buckets"],
    "a": range(12, 99),
    "b": range(100, 999),
    "c": range(2, 10),
}
_SUMS = [
    "What is {a} + {b}? Give only the number.",
    "{name} packs {a} boxes with {c} {goods} each. How many {goods} is that? Show your working briefly.",
    "A shop in {town} had {a} {goods}, got {b} more and sold {c}. How many are left?",
    "Solve for x: {c}x + {a} = {b}.",
    "What is {c}% of {a}0?",
    "Which is larger, {a}/{c} or {b}/7? Explain in one line.",
]
_ORDERS = [
    "{name} in {town} ordered {c} {goods}.",
    "Please send {c} {goods} to {town}. Thanks, {name}",
    "Call from {name}: the {goods} for the {town} office, all {c} of them, have not come.",
]
_EXTRACTION = "Give the name, the town and the count as JSON."
_ORDER = {"name": "string", "town": "string", "count": "integer"}
_TOOLS = {
    "get_weather": ("The forecast for a town.", {"town": "string"}),
    "check_stock": ("How many of some goods a warehouse holds.", {"goods": "string", "town": "string"}),
    "place_order": ("Orders goods for a customer.", {"name": "string", "goods": "string", "count": "integer"}),
}
_ERRANDS = [
    "Will it rain in {town} tomorrow?",
    "Do we have any {goods} left in {town}?",
    "Order {c} {goods} for {name}.",
    "What is a good way to store {goods}?",  # which needs no tool
]
_LEDGER_LINE = "the warehouse in {town} shipped {b} {goods} to the customer {name}."
_LEDGER_LINES = (45, 45, 120, 280, 560)  # about 1,000 to 13,000 tokens
_OPENING_WORDS = 12
_OPENINGS = 48


@functools.cache
def _paragraphs() -> list[str]:
    found = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    prose = [text for text in found if len(text.split()) >= 12 and not re.search(r"::=|>>>|[-=*~]{4}|\|", text)]
    return sorted(prose, key=lambda text: hashlib.sha256(text.encode()).digest())


def _runs_of_words(text: str) -> set[tuple[str, ...]]:
    words = text.lower().split()
    return {tuple(words[start : start + _SHARED_RUN]) for start in range(len(words) - _SHARED_RUN + 1)}


def evaluation_paragraphs() -> list[str]:
    return [text for text in _paragraphs()[::2] if 20 <= len(text.split()) <= 120]


def calibration_conversations() -> list[list[dict[str, str]]]:
    """Exchanges on many subjects and in many forms, since a recipe overfits text of one kind."""
    text = Path(__file__).with_name("calibration_text.txt").read_text(encoding="utf-8")
    conversations = []
    for conversation in text.split("%% end\n")[:-1]:
        turns = re.findall(r"^%% (\w+)\n(.*?)\n(?=%% |\Z)", conversation, re.DOTALL | re.MULTILINE)
        conversations.append([{"role": role, "content": content} for role, content in turns])
    return conversations


def calibration_paragraphs() -> list[str]:
    seen = set().union(*map(_runs_of_words, evaluation_paragraphs()))
    return [text for text in _paragraphs() if seen.isdisjoint(_runs_of_words(text))]


def as_an_answer(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": REQUEST_FOR_PROSE}, {"role": "assistant", "content": text}]


def held_out_text() -> str:
    """Returns the text on which a search tries its candidates: prose like the built-in tasks', and none of theirs."""
    return "\n\n".join(calibration_paragraphs()[-_HELD_OUT_PARAGRAPHS:])


@functools.cache
def perplexity_paragraphs() -> list[str]:
    """The evaluation paragraphs and then the docstrings' prose, without which a loss near the budget stays open."""
    taken = set().union(*map(_runs_of_words, _paragraphs()))
    paragraphs = evaluation_paragraphs()
    for text in _docstring_paragraphs():
        runs = _runs_of_words(text)
        if taken.isdisjoint(runs):  # a repeated passage would count as new evidence
            taken |= runs
            paragraphs.append(text)
    return paragraphs


def _docstring_paragraphs() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("[a-z]*.py"), *(file for package in _PACKAGES for file in (library / package).glob("*.py"))]
    sources = [file.read_text(encoding="utf-8") for file in sorted(files)]
    docstrings = [text for source in sources for text in re.findall(r':\n\s+r?"""(.*?)"""', source, re.DOTALL)]
    paragraphs = [" ".join(paragraph.split()) for text in docstrings for paragraph in text.split("\n\n")]
    return [text for text in paragraphs if 20 <= len(text.split()) <= 120 and not re.search(r">>>|--|[=|\\]", text)]


def last_word_items() -> list[dict[str, str]]:
    """As in LAMBADA: a paragraph up to the end of one of its sentences, whose last word is the answer."""
    items = []
    for paragraph in evaluation_paragraphs():
        endings = re.finditer(r" [a-z]{3,}(?=[.:](\s|$))", paragraph)
        if ending := next((found for found in endings if paragraph.count(" ", 0, found.start()) >= 15), None):
            items.append({"context": paragraph[: ending.start()], "word": ending[0]})
    return items


@functools.cache
def builtin_requests(is_chat: bool, input_tokens: int) -> RequestSet:
    """Makes the requests of `builtin_chat`, up to a length. A model without a chat template gets texts to continue."""
    generator = random.Random(0)
    by_kind = _written_requests()
    by_kind["sums"] = [_chat(_filled(pattern, generator)) for pattern in _SUMS * 6]
    by_kind["long context"] = [_chat(_ledger(lines, generator)) for lines in _LEDGER_LINES * 6]
    if is_chat:
        orders = [f"{_EXTRACTION}\n\n{_filled(pattern, generator)}" for pattern in _ORDERS * 8]
        as_json = {"type": "json_schema", "json_schema": {"name": "order", "schema": _schema(_ORDER)}}
        by_kind["structured output"] = [_chat(order, response_format=as_json) for order in orders]
        tools = [_tool(name, about, types) for name, (about, types) in _TOOLS.items()]
        by_kind["tools"] = [_chat(_filled(pattern, generator), tools=tools) for pattern in _ERRANDS * 10]
    else:
        by_kind = {kind: [Prompt(f"{chat.text}\n") for chat in chats] for kind, chats in by_kind.items()}
        openings = (" ".join(text.split()[:_OPENING_WORDS]) for text in evaluation_paragraphs()[:_OPENINGS])
        by_kind["prose"] = list(map(Prompt, openings))
    found = [(kind, prompt) for kind, prompts in by_kind.items() for prompt in prompts]
    items = [Item(str(number), prompt, (kind,)) for number, (kind, prompt) in enumerate(found, start=1)]
    return RequestSet.of([item for item in items if item.prompt.rough_tokens <= input_tokens], is_users=False)


def _chat(*turns: str, **options: Any) -> Prompt:
    roles = itertools.cycle(["user", "assistant"])
    return Prompt([{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)], options=options)


def _written_requests() -> dict[str, list[Prompt]]:
    text = Path(__file__).with_name("builtin_requests.txt").read_text(encoding="utf-8")
    sections = [section.splitlines() for section in text.split("## ")[1:]]
    return {kind: [_chat(*line.replace("\\n", "\n").split(" || ")) for line in lines] for kind, *lines in sections}


def _filled(pattern: str, generator: random.Random) -> str:
    return pattern.format(**{key: generator.choice(choices) for key, choices in _BLANKS.items()})


def _schema(types: dict[str, str]) -> dict[str, Any]:
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}


def _tool(name: str, about: str, types: dict[str, str]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": about, "parameters": _schema(types)}}


def _ledger(count: int, generator: random.Random) -> str:
    """A question about one line of a long list."""
    lines = [f"Entry {number}: {_filled(_LEDGER_LINE, generator)}" for number in range(1, count + 1)]
    question = f"What was shipped in entry {generator.randint(1, count)}, and to whom?"
    return "\n".join([*lines, "", question])


# The splits that lm-eval scores, for a plan that has not loaded them.
_STANDARD = {
    "arc_challenge": 1172,
    "arc_easy": 2376,
    "gsm8k": 1319,
    "hellaswag": 10_042,
    "ifeval": 541,
    "lambada_openai": 5153,
    "mmlu": 14_042,
    "piqa": 1838,
    "wikitext": 62,
    "winogrande": 1267,
}


def known_size(task: str) -> int | None:
    if task == PERPLEXITY:
        return len(perplexity_paragraphs())
    if task == LAST_WORD:
        return len(last_word_items())
    return _STANDARD.get(task.lower())
