"""Users' text, for calibration, prompts or perplexity: a plain file, or JSON rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy.errors import BadInputError
from quantstudy.files import read_text

_TEXT_COLUMNS = ("text", "messages", "content", "prompt")
_PASSAGE_CHARACTERS = 2000

Document = str | list[dict[str, str]]  # plain text or a conversation


def read_documents(path: Path, column: str | None = None, by_line: bool = False) -> list[Document]:
    """The documents in a file.

    In a plain file, blank lines part them. With `by_line`, a file without blank lines holds a document a line.
    """
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".json"):
        documents = [document_in(row, column, place) for place, row in json_rows(text, path)]
    else:
        trimmed = re.sub(r"(?m)[^\S\n]+$", "", text).strip()
        documents = list(re.split(r"\n{2,}", trimmed))
        if by_line and len(documents) == 1:
            documents = list(trimmed.split("\n"))
    if not any(documents):
        raise BadInputError(f"The file {path} holds no text. Add some, or name another.")
    return [document for document in documents if document]


def read_passages(path: Path) -> list[str]:
    """A text in pieces of a page or so, each of which is one item when schemes are compared."""
    return cut_into_passages("\n\n".join(map(str, read_documents(path))))


def cut_into_passages(text: str) -> list[str]:
    """Cuts a text into pages or so, at the ends of sentences."""
    passages = [""]
    for piece in re.split(r"(?<=[.!?\n])(?=\s)", text):
        if len(passages[-1]) >= _PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] += piece
    return [passage.strip() for passage in passages if passage.strip()]


def json_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place. The text is one value a line, values over several lines, or one array."""
    decoder = json.JSONDecoder()
    position = 0
    line = 1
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


def document_in(row: Any, column: str | None, place: str) -> Document:
    """The text or conversation in a row, from `column` or else from the first of the usual keys."""
    if isinstance(row, str):
        return row
    fields = {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    for name in [column.lower()] if column else _TEXT_COLUMNS:
        value = fields.get(name)
        if isinstance(value, str) or (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
            return value
    raise BadInputError(
        f"{place}: no text in `{column or 'text'}`. Call its key one of {', '.join(_TEXT_COLUMNS)}, "
        f"or for calibration set `column` to one of: {', '.join(fields)}."
    )
