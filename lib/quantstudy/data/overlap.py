"""Whether a task's items are in the calibration text, which would flatter a calibrated scheme."""

from collections.abc import Iterable
from typing import Any

import regex

from quantstudy.data.documents import UNSPACED

_SHARED_RUN = 13  # words, the usual test for contamination


def count_shared(texts: Iterable[str], items: Iterable[Any]) -> int:
    """How many items have a long run of words in common with the texts. An item is text, or nests some."""
    known = {run for text in texts for run in _runs(text)}
    return sum(not known.isdisjoint(_runs(_text_in(item))) for item in items)


def _text_in(item: Any) -> str:
    if isinstance(item, dict):
        return _text_in(list(item.values()))
    if isinstance(item, list | tuple):
        return " ".join(map(_text_in, item))
    return item if isinstance(item, str) else ""


def _runs(text: str) -> Iterable[int]:
    words = regex.findall(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", text.lower())
    return (hash(tuple(words[start : start + _SHARED_RUN])) for start in range(len(words) - _SHARED_RUN + 1))
