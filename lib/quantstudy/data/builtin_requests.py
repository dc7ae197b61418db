"""The requests of `builtin_chat`. A language model wrote some for this project, and the rest come from patterns."""

import functools
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy.data.builtin_text import evaluation_paragraphs
from quantstudy.data.documents import plain_text
from quantstudy.data.prompts import Prompt
from quantstudy.data.slices import Item, RequestSet

_NAMES = ["Amara", "Bruno", "Chen", "Dagny", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kavya", "Lucia"]
_TOWNS = ["Oslo", "Nairobi", "Lima", "Osaka", "Porto", "Quebec", "Tbilisi", "Hobart", "Cork", "Pune"]
_GOODS = ["lamps", "kettles", "ladders", "blankets", "notebooks", "helmets", "candles", "buckets"]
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
def builtin_requests(is_chat: bool, input_tokens: int) -> RequestSet:
    """Those of up to so many tokens. A model without a chat template gets texts to continue."""
    generator = random.Random(0)
    found = [*_written(), *_sums(generator), *_ledgers(generator)]
    if is_chat:
        found += [*_extractions(generator), *_errands(generator)]
    else:
        found = [(kind, Prompt(f"{plain_text(prompt.document)}\n")) for kind, prompt in found]
        openings = (" ".join(text.split()[:_OPENING_WORDS]) for text in evaluation_paragraphs()[:_OPENINGS])
        found += [("prose", Prompt(opening)) for opening in openings]
    items = [Item(str(number), prompt, (kind,)) for number, (kind, prompt) in enumerate(found, start=1)]
    return RequestSet.of([item for item in items if item.prompt.rough_tokens <= input_tokens], is_users=False)


def _chat(*turns: str, **options: Any) -> Prompt:
    roles = itertools.cycle(["user", "assistant"])
    return Prompt([{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)], options=options)


def _written() -> Iterator[tuple[str, Prompt]]:
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    for section in text.split("## ")[1:]:
        kind, *lines = section.splitlines()
        for line in lines:
            yield kind, _chat(*line.replace("\\n", "\n").split(" || "))


def _filled(pattern: str, generator: random.Random) -> str:
    words = {
        "name": _NAMES,
        "town": _TOWNS,
        "goods": _GOODS,
        "a": range(12, 99),
        "b": range(100, 999),
        "c": range(2, 10),
    }
    return pattern.format(**{key: generator.choice(choices) for key, choices in words.items()})


def _sums(generator: random.Random) -> Iterator[tuple[str, Prompt]]:
    for pattern in _SUMS * 6:
        yield "sums", _chat(_filled(pattern, generator))


def _schema(types: dict[str, str]) -> dict[str, Any]:
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}


def _extractions(generator: random.Random) -> Iterator[tuple[str, Prompt]]:
    wanted = {"type": "json_schema", "json_schema": {"name": "order", "schema": _schema(_ORDER)}}
    for pattern in _ORDERS * 8:
        asked = f"Give the name, the town and the count as JSON.\n\n{_filled(pattern, generator)}"
        yield "structured output", _chat(asked, response_format=wanted)


def _errands(generator: random.Random) -> Iterator[tuple[str, Prompt]]:
    tools = [
        {"type": "function", "function": {"name": name, "description": about, "parameters": _schema(types)}}
        for name, (about, types) in _TOOLS.items()
    ]
    for pattern in _ERRANDS * 10:
        yield "tools", _chat(_filled(pattern, generator), tools=tools)


def _ledgers(generator: random.Random) -> Iterator[tuple[str, Prompt]]:
    """A question about one line of a long list."""
    for count in _LEDGER_LINES * 6:
        lines = [f"Entry {number}: {_filled(_LEDGER_LINE, generator)}" for number in range(1, count + 1)]
        question = f"What was shipped in entry {generator.randint(1, count)}, and to whom?"
        yield "long context", _chat("\n".join([*lines, "", question]))
