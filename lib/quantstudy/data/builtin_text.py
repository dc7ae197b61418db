"""Real text that needs no download: the prose of Python's language reference, which ships with Python.

Half of its paragraphs are for evaluation and the rest for calibration. No run of eight words is in both halves.
"""

import functools
import hashlib
import re
from pydoc_data.topics import topics

_SHARED_RUN = 8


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


def calibration_paragraphs() -> list[str]:
    seen = set().union(*map(_runs_of_words, evaluation_paragraphs()))
    return [text for text in _paragraphs() if seen.isdisjoint(_runs_of_words(text))]


def last_word_items() -> list[dict[str, str]]:
    """As in LAMBADA: a paragraph up to the end of one of its sentences, whose last word is the answer."""
    items = []
    for paragraph in evaluation_paragraphs():
        endings = re.finditer(r" [a-z]{3,}(?=[.:](\s|$))", paragraph)
        if ending := next((found for found in endings if paragraph.count(" ", 0, found.start()) >= 15), None):
            items.append({"context": paragraph[: ending.start()], "word": ending[0]})
    return items
