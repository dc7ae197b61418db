"""Users' questions, with free answers or with choices."""

import ast
import contextlib
import json
import re
import string
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.data.documents import as_turns
from quantstudy.data.requests import Turns
from quantstudy.data.tables import Contents, Row, TableFile, column_name, is_conversation, read_once
from quantstudy.errors import BadInputError

QUESTION_COLUMNS = ("question", "prompt", "instruction", "input", "query", "problem", "messages")
ANSWER_COLUMNS = ("answer", "answers", "target", "output", "answerkey", "answer key", "label", "ideal")
LETTERS = string.ascii_uppercase
_BACKGROUND = ("system", "context", "passage", "instruction")  # what a question cannot be answered without
_CHOICE_COLUMNS = [
    list(LETTERS.lower()),
    *(
        [f"{word}{gap}{mark}" for mark in marks]
        for word in ("option", "choice", "answer", "ending", "op")
        for gap in (" ", "")
        for marks in (LETTERS.lower(), range(26), range(1, 27))
    ),
]
TURNS_MARK = "\x1eturns: "  # before a question that is a conversation, in JSON, since lm-eval passes only text
_FINAL_ANSWER = "\n####"  # GSM8K's mark, after the working


class Question(NamedTuple):
    question: str
    answers: list[str]  # any of which is right


class Choice(NamedTuple):
    question: str
    choices: list[str]
    right: int


@read_once
def read_quiz(path: Path, question: str | None = None, answer: str | None = None) -> Contents[Question | Choice]:
    """The questions in a file. `question` and `answer` name its columns, if they are not the usual ones."""
    asking = (column_name(question),) if question else QUESTION_COLUMNS
    answering = (column_name(answer),) if answer else ANSWER_COLUMNS
    remedy = f"`{asking[0]}` and `{answering[0]}`. Add one, or name them with the task's `question` and `answer`."
    table = TableFile(path, lambda names: names & set(asking) and names & set(answering), remedy)
    rows = list(table.rows(sampled=True))
    if not rows:
        raise BadInputError(f"{path} holds no questions. Add some, or name another file.")
    if _choices(rows[0]):
        return Contents.of(table, list(_multiple_choice(rows, asking, answering)), "multiple-choice question")
    return Contents.of(table, [Question(_question(row, asking), _answers(row, answering)) for row in rows], "question")


def turns_asked_in(question: str) -> Turns:
    """Returns the turns of a question that is a conversation, and else none."""
    return json.loads(question.removeprefix(TURNS_MARK)) if question.startswith(TURNS_MARK) else []


def _question(row: Row, names: tuple[str, ...]) -> str:
    """The question, with its background before it and its input after."""
    name = _required(row, names)
    if is_conversation(row.fields[name]):
        return TURNS_MARK + json.dumps(as_turns(row.fields[name], row.place), ensure_ascii=False)
    asked, *others = _texts(row, name)
    if others:
        raise BadInputError(f"{row.place}: the question is a list. Write it as one text.")
    before = [row.get(column) for column in _BACKGROUND if column != name]
    after = row.get("input") if name != "input" else None
    return "\n\n".join(filter(None, map(_plain, [*before, asked, after])))


def _answers(row: Row, names: tuple[str, ...]) -> list[str]:
    if _choices(row):
        raise BadInputError(f"{row.place}: this question has choices, and the first has none. Keep the kinds apart.")
    return [answer.rpartition(_FINAL_ANSWER)[2].strip() for answer in _texts(row, _required(row, names))]


def _choices(row: Row) -> list[str]:
    """Reads a row's choices from a list, or from columns such as A, B and C, of which the last may be empty."""
    if name := row.find("choices", "options"):
        return _texts(row, name)
    for names in _CHOICE_COLUMNS:
        if {*names[:2]} <= row.fields.keys():
            choices = [_plain(row.get(name)) for name in names]
            while choices and not choices[-1]:
                choices.pop()
            return choices
    return []


def _multiple_choice(rows: list[Row], asking: tuple[str, ...], answering: tuple[str, ...]) -> list[Choice]:
    """Reads questions with choices. One way to read the answers must fit all rows, and no other give another result."""
    keys = [row.fields[_required(row, answering)] for row in rows]
    readings = [_readings(_plain(key), _choices(row)) for key, row in zip(keys, rows, strict=True)]
    fitting = list(readings[0])
    for row, key, found in zip(rows, keys, readings, strict=True):
        if not (fitting := [way for way in fitting if way in found]):
            problem = f"{row.place}: `{_plain(key)}` names none of its choices as the rows above do"
            raise BadInputError(f"{problem}. Write the right one's letter.")
    if "counted from 0" in fitting and rows[0].find("choices", "options") and isinstance(keys[0], int):
        fitting = [way for way in fitting if way != "by their text"]  # a number beside a list is a place in it
    if any(found[way] != found[fitting[0]] for found in readings for way in fitting):
        problem = f"{rows[0].place}: the answers could name the choices {' or '.join(fitting)}"
        raise BadInputError(f"{problem}. Write each as a letter in brackets, such as (B).")
    pairs = zip(rows, readings, strict=True)
    return [Choice(_question(row, asking), _choices(row), found[fitting[0]]) for row, found in pairs]


def _readings(key: str, choices: list[str]) -> dict[str, int]:
    """Finds the place of the choice that an answer names, for each way in which it names one."""
    folded = [choice.casefold() for choice in choices]
    letter = key.strip("().").upper()
    places = {
        "by their text": folded.index(key.casefold()) if key.casefold() in folded else -1,
        "by their letter": LETTERS.find(letter) if len(letter) == 1 else -1,
        "counted from 0": int(key) if key.isdecimal() else -1,
        "counted from 1": int(key) - 1 if key.isdecimal() else -1,
    }
    return {way: place for way, place in places.items() if 0 <= place < len(choices) <= len(LETTERS)}


def _required(row: Row, names: tuple[str, ...]) -> str:
    name = row.find(*names)
    if not name:
        raise BadInputError(
            f"{row.place}: there is no `{names[0]}`. Name the columns with the task's `question` and `answer`; "
            f"this row has: {', '.join(row.fields) or 'none'}."
        )
    return name


def _texts(row: Row, name: str) -> list[str]:
    value = row.fields[name]
    if isinstance(value, dict) and "text" in value:  # as ARC has its choices, and SQuAD its answers
        value = value["text"]
    if isinstance(value, str) and name in ("answers", "choices", "options") and value.startswith("["):
        # A list as pandas saves one, or NumPy without commas.
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(re.sub(r"""(?<=[^\s,\[]['"])\s+(?=['"])""", ", ", value))
    values = value if isinstance(value, list) else [value]
    texts = list(map(_plain, values))
    if not texts or not all(texts) or any(isinstance(part, dict | list) for part in values):
        raise BadInputError(f"{row.place}: `{name}` is empty or nested. Write a text or a list of texts there.")
    return texts


def _plain(value: Any) -> str:
    if isinstance(value, list):  # such as the passages of a context
        return "\n\n".join(map(_plain, value))
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "" if value is None else unicodedata.normalize("NFC", str(value)).replace("\xa0", " ").strip()
