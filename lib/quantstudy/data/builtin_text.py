"""Text that needs no download.

The tasks use half of the prose of Python's language reference, which ships with Python, and the standard library's
docstrings. Calibration uses conversations that a language model wrote for this project, and after them the other half
of the reference. No run of eight words is in both an evaluated and a calibrating text.
"""

import functools
import hashlib
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

REQUEST_FOR_PROSE = "Write a paragraph of Python's documentation."
_SHARED_RUN = 8
_HELD_OUT_PARAGRAPHS = 180
_PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "unittest", "urllib")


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
    """What a search tries its candidates on: prose like the built-in tasks', and none of theirs."""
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
