"""Slices of a set of requests, and the order in which they are judged, so that small slices are seen early."""

import functools
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantstudy.data.prompts import Prompt

MAJOR_SHARE = 0.05  # of a log. Nothing passes until each slice this large has had its conversations
CONVERSATIONS_OF_A_SLICE = 20
MOST_SLICES = 30
_LENGTHS = {1024: "under 1k tokens", 4096: "1k to 4k tokens", 16384: "4k to 16k tokens", math.inf: "over 16k tokens"}
_RARE_LANGUAGE = 0.02  # below this, most are short texts that were taken for another
_SURE = 0.9
_TELLING_CHARACTERS = 300


class Item(NamedTuple):
    """One conversation, by one of its requests."""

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
        """Each slice takes its next item when that is due. Within one mix of slices, the order is a seeded shuffle."""
        fewest = CONVERSATIONS_OF_A_SLICE if is_users else 2
        waiting: dict[str, list[Item]] = defaultdict(list)
        for item in random.Random(0).sample(items, len(items)):
            for name in item.slices or [""]:
                waiting[name].append(item)
        shares = {name: len(own) / len(items) for name, own in waiting.items()}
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
                if any(taken[own] < wanted.get(own, 0) for own in item.slices or [""]):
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
