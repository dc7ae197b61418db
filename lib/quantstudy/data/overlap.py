"""Whether a task's items are in the calibration text, which would flatter a calibrated scheme."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import regex

from quantstudy.data.documents import UNSPACED

_SHARED_RUN = 13  # words, the usual test for contamination


_STOCK_PHRASE = 5  # items. What so many have in common, such as a system prompt, gives none of them away
_HARMLESS_SHARE = 0.01  # of a task's items. Any two large texts from the web have a few sentences in common


def count_shared(texts: Iterable[str], items: Iterable[Any]) -> int:
    """How many items have a long run of words in common with the texts. An item is text, or nests some."""
    known = {run for text in texts for run in _runs(text)}
    copies = Counter(map(_text_in, items))
    shared = {text: known.intersection(_runs(text)) for text in copies}
    holders = Counter(run for runs in shared.values() for run in runs)
    return sum(copies[text] for text, runs in shared.items() if any(holders[run] < _STOCK_PHRASE for run in runs))


def flatters(shared: int, items: int) -> bool:
    return shared > _HARMLESS_SHARE * items


def _text_in(item: Any) -> str:
    if isinstance(item, dict):
        return _text_in(list(item.values()))
    if isinstance(item, list | tuple):
        return " ".join(map(_text_in, item))
    return item if isinstance(item, str) else ""


def _runs(text: str) -> Iterable[int]:
    words = regex.findall(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", text.lower())
    return (hash(tuple(words[start : start + _SHARED_RUN])) for start in range(len(words) - _SHARED_RUN + 1))
