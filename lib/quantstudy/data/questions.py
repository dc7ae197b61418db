"""Users' questions and answers, from JSONL or from CSV as spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.data.documents import json_rows
from quantstudy.errors import BadInputError
from quantstudy.files import read_text

_QUESTION = ("question", "prompt", "input")
_ANSWER = ("answer", "answers", "target", "output")
_TITLE_ROWS = 20

Row = tuple[str, dict[str, Any]]  # where it stands, and its fields


class Question(NamedTuple):
    question: str
    answers: list[str]  # any of which is right


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int


def read_questions(path: Path, question: str | None = None, answer: str | None = None) -> list[Question]:
    """The questions in a file. `question` and `answer` name its columns, if they are not the usual ones."""
    columns: list[tuple[str, ...]] = [
        (_column(question),) if question else _QUESTION,
        (_column(answer),) if answer else _ANSWER,
    ]
    text = read_text(path)
    rows = _json_rows(text, path) if path.suffix.lower() in (".jsonl", ".json") else _csv_rows(text, path, columns)
    questions = []
    for place, fields in rows:
        asked = _cells(fields, columns[0], place)
        answers = _cells(fields, columns[1], place)
        if len(asked) > 1:
            raise BadInputError(f"{place}: the question is a list. Write it as one text.")
        questions.append(Question(asked[0], answers))
    if not questions:
        raise BadInputError(f"{path} holds no questions. Add some, or name another file.")
    return questions


def _column(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name).replace("\ufeff", "")).strip().lower()


def _cells(fields: dict[str, Any], names: tuple[str, ...], place: str) -> list[str]:
    name = next((name for name in names if name in fields), None)
    if not name:
        raise BadInputError(
            f"{place}: there is no `{names[0]}`. Name the columns with the task's `question` and `answer`; "
            f"this row has: {', '.join(fields) or 'none'}."
        )
    values = fields[name] if isinstance(fields[name], list) else [fields[name]]
    if any(isinstance(value, dict | list) for value in values):
        raise BadInputError(f"{place}: `{name}` is nested. Write it as text, or as a list of texts.")
    texts = [_plain(value) for value in values]
    if not texts or not all(texts):
        raise BadInputError(f"{place}: `{name}` is empty. Fill it in, or remove the row.")
    return texts


def _plain(value: Any) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "" if value is None else unicodedata.normalize("NFC", str(value)).replace("\xa0", " ").strip()


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    for place, row in json_rows(text, path):
        yield place, {_column(key): value for key, value in row.items()} if isinstance(row, dict) else {}


def _find_header(text: str, path: Path, columns: list[tuple[str, ...]]) -> Header:
    """The first row that names both columns. The delimiter is the one that makes such a row."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in itertools.islice(reader, _TITLE_ROWS):
            names = [_column(cell) for cell in row]
            if all(set(names) & set(accepted) for accepted in columns):
                return Header(names, delimiter, reader.line_num)
    raise BadInputError(
        f"{path} has no header with `{columns[0][0]}` and `{columns[1][0]}`. Add one, or name its columns with "
        "the task's `question` and `answer`."
    )


def _csv_rows(text: str, path: Path, columns: list[tuple[str, ...]]) -> Iterator[Row]:
    """Yields the rows below the header, without empty ones and repeats of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # by default, a cell ends at 131,072 characters
    header, delimiter, above = _find_header(text, path, columns)
    if twice := [name for names in columns for name in names if header.count(name) > 1]:
        raise BadInputError(f"{path}, line {above}: two columns are called `{twice[0]}`. Rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    # Strictly, or a quote that is never closed would swallow the rest of the file.
    lines = [line.rstrip(" \n") + "\n" for line in io.StringIO(text)]
    reader = csv.reader(["\n"] * above + lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            place = f"{path}, line {reader.line_num}"
            if any(cell.strip() for cell in row[width:]):
                raise BadInputError(f"{place}: more cells than the header has. Quote text that holds `{delimiter}`.")
            is_empty = not any(cell.strip() for cell in row)
            repeats_header = [_column(cell) for cell in row[:width]] == header[:width]
            if not (is_empty or repeats_header):
                padded = row + [""] * width
                yield place, dict(zip(header, padded, strict=False))
    except csv.Error as error:
        raise BadInputError(
            f"{path}, line {reader.line_num}: this is not valid CSV ({error}). Check its quotes."
        ) from None
