"""Calibration text: built in, from a local file, or from a data set on the hub."""

import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quantstudy.errors import BadInputError
from quantstudy.runs.cache import cache_folder
from quantstudy.runs.files import digest, write_atomically
from quantstudy.study.builtin_text import calibration_paragraphs
from quantstudy.study.parameters import BUILTIN, Calibration
from quantstudy.study.reading import read_text

_TEXT_COLUMNS = ("text", "messages", "content", "prompt")
_CHARACTERS_PER_TOKEN = 8  # twice what is usual, so that enough is fetched for any tokenizer

Document = str | list[dict[str, str]]  # plain text or a conversation


def is_on_hub(calibration: Calibration) -> bool:
    source = calibration.source
    looks_local = source.startswith((".", "/", "~")) or source.lower().endswith((".txt", ".jsonl", ".json", ".md"))
    return not (source.lower() == BUILTIN or looks_local or Path(source).is_file())


def calibration_revision(calibration: Calibration) -> str:
    """Reads local text, which finds a bad file before any work."""
    return calibration.source if is_on_hub(calibration) else digest(_documents(calibration))


def calibration_samples(calibration: Calibration, tokenizer: Any, seed: int) -> list[list[int]]:
    """Documents in a seeded order, joined and cut into samples of equal length."""
    documents = _documents(calibration)
    random.Random(seed).shuffle(documents)
    length, wanted = calibration.length, calibration.samples * calibration.length
    tokens: list[int] = []
    for document in documents:
        text = document if isinstance(document, str) else tokenizer.apply_chat_template(document, tokenize=False)
        tokens += tokenizer.encode(f"{text}\n\n", add_special_tokens=False)
        if len(tokens) >= wanted:
            return [tokens[start : start + length] for start in range(0, wanted, length)]
    raise BadInputError(
        f"The calibration text ({calibration.source}) has {len(tokens):,} tokens, and {calibration.samples} samples "
        f"of {length} need {wanted:,}. Lower `samples` or `length`, or name a longer `source`."
    )


def _documents(calibration: Calibration) -> list[Document]:
    if calibration.source.lower() == BUILTIN:
        return list(calibration_paragraphs())
    path = _fetch(calibration) if is_on_hub(calibration) else Path(calibration.source).expanduser()
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".json"):
        column = None if is_on_hub(calibration) else calibration.column
        documents = [_document(row, column, place) for place, row in _json_rows(text, path)]
    else:
        documents = [paragraph.strip() for paragraph in re.split(r"\n\s*\n", text)]
    if not any(documents):
        raise BadInputError(f"The calibration file {path} holds no text. Add some, or name another `source`.")
    return [document for document in documents if document]


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """One value a line, values over several lines, or one array of them."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while found := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise BadInputError(
                f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). Mend it."
            ) from None
        for row in value if isinstance(value, list) else [value]:
            yield f"{path}, line {line}", row
        line += text.count("\n", found.start(), position)


def _document(row: Any, column: str | None, place: str) -> Document:
    if isinstance(row, str):
        return row
    fields = {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    for name in [column.lower()] if column else _TEXT_COLUMNS:
        value = fields.get(name)
        if isinstance(value, str) or (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
            return value
    raise BadInputError(
        f"{place}: no text in `{column or 'text'}`. Set the calibration's `column` to one of: {', '.join(fields)}."
    )


def _fetch(calibration: Calibration) -> Path:
    """Streams no more of a data set than calibrating needs, and keeps that for machines that are offline."""
    path = cache_folder() / "calibration" / f"{digest(calibration.model_dump())}.jsonl"
    if not path.exists():
        from datasets import load_dataset

        try:
            rows = load_dataset(calibration.source, calibration.subset, split=calibration.split, streaming=True)
            lines = list(_enough_rows(rows.shuffle(seed=0, buffer_size=10_000), calibration))
        except (OSError, ValueError) as error:
            raise BadInputError(
                f"The calibration data set {calibration.source} cannot be loaded ({error}). "
                "Check its name, `subset` and `split`, or name a local file."
            ) from None
        write_atomically(path, "\n".join(lines))
    return path


def _enough_rows(rows: Iterable[Any], calibration: Calibration) -> Iterator[str]:
    missing = calibration.samples * calibration.length * _CHARACTERS_PER_TOKEN
    for row in rows:
        line = json.dumps({"text": _document(row, calibration.column, calibration.source)})
        yield line
        if (missing := missing - len(line)) <= 0:
            return
