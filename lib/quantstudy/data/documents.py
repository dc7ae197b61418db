"""Users' texts and conversations, for calibration, prompts or perplexity."""

from pathlib import Path
from typing import Any, NamedTuple

import regex

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.data.contents import Contents, read_once
from quantstudy.data.envelopes import unwrapped
from quantstudy.data.options import cell_value, is_empty, options_in
from quantstudy.data.sizes import unpacked_bytes
from quantstudy.data.tables import MOST_BYTES, Row, Table, column_name, token_count
from quantstudy.data.turns import Turn, Turns, UnsendableError, as_turns, said_in
from quantstudy.errors import BadInputError
from quantstudy.files import open_text, parse_json, suffix_of

_TURN_COLUMNS = ("messages", "conversations", "conversation")
_TURNS_AS_JSON = regex.compile(r"\s*\[\s*\{")
_ANSWER_PARTS = ("content", "text", "thinking", "summary", "name", "input", "arguments")
TEXT_COLUMNS = (*_TURN_COLUMNS, "text", "content", "prompt", "instruction", "question")
ANSWER_COUNTS = ("completion tokens", "output tokens")
_PASSAGE_CHARACTERS = 2000
# Scripts that put no spaces between words. Each of their characters counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

Document = str | Turns  # plain text or a conversation


class Entry(NamedTuple):
    """A document, with the rest of the request if it is one."""

    document: Document
    max_tokens: int | None = None
    options: dict[str, Any] = {}
    answer_tokens: int | None = None


@read_once
def read_entries(path: Path, column: str | None = None, by_line: bool = False) -> Contents[Entry]:
    """The documents in a file.

    In a plain file, blank lines part them. With `by_line`, a file without blank lines holds a document a line.
    """
    if suffix_of(path) in TABLE_SUFFIXES:
        names = {column_name(column)} if column else set(TEXT_COLUMNS)
        table = Table(path, names.intersection, f"a column of text. Call it one of: {', '.join(sorted(names))}.")
        entries = [entry for row in table.sample() if (entry := entry_in(row, column)).document]
        kind = "text" if all(isinstance(entry.document, str) for entry in entries) else "conversation"
        contents = Contents.of(table, entries, kind)
    else:
        contents = _read_plain(path, by_line)
    if not contents.items:
        raise BadInputError(f"The file {path} holds no text. Add some, or name another.")
    return contents


def _read_plain(path: Path, by_line: bool) -> Contents[Entry]:
    with open_text(path) as file:
        text = file.read(MOST_BYTES)
        share = len(text.encode()) / unpacked_bytes(path) if file.read(1) else 1
    trimmed = "\n".join(line.rstrip() for line in text.split("\n")).strip()
    documents = regex.split(r"\n{2,}", trimmed)
    if by_line and len(documents) == 1:
        documents = trimmed.split("\n")
    return Contents([Entry(document) for document in documents if document], "text", share=share)


def entry_in(row: Row, column: str | None = None) -> Entry:
    """The text or conversation in a row, with any answer that stands beside it as the last turn."""
    entry = request_in(row, column)
    turns = entry.document
    if isinstance(turns, list) and turns and turns[-1]["role"] != "assistant" and (reply := reply_in(row)):
        return entry._replace(document=[*turns, reply])
    return entry


def request_in(row: Row, column: str | None = None) -> Entry:
    """The text or conversation in a row, from `column` or else from the first of the usual ones."""
    if not column:
        unwrapped(row)
    if isinstance(given := row.fields.get("input"), list) and "messages" not in row.fields:
        row.fields["messages"] = given
    usable = [name for name in ("", *TEXT_COLUMNS) if _is_usable(name, row.fields.get(name))]
    name = row.find(column_name(column)) if column else row.find(*usable)
    value = None if name is None else row.fields[name]
    if isinstance(value, str) and name in _TURN_COLUMNS and _is_usable(name, value):
        value = parse_json(value, f"{row.place}, in `{name}`")
    rest = (
        count_in(row, "max completion tokens", "max tokens", "max output tokens"),
        options_in(row),
        count_in(row, *ANSWER_COUNTS),
    )
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        system = row.get("system")
        opening = [{"role": "system", "content": system}] if system and isinstance(system, str | list) else []
        return Entry(as_turns([*opening, *value], row.place), *rest)
    if isinstance(value, int | float) and not isinstance(value, bool):  # as a spreadsheet gives "42"
        value = str(value)
    if not isinstance(value, str):
        raise BadInputError(
            f"{row.place}: no text in `{column or 'text'}`. Call its key one of {', '.join(TEXT_COLUMNS)}, "
            f"or for calibration set `column` to one of: {', '.join(row.fields)}."
        )
    is_request = name in ("instruction", "question") and not column
    return Entry(_exchange(value, row) if is_request else value, *rest)


def count_in(row: Row, *names: str) -> int | None:
    given = [name for name in names if not is_empty(row.fields.get(name)) and row.fields[name] not in (-1, "-1")]
    try:
        return token_count(row, *given) if given else None
    except BadInputError as error:
        reason = f"have no count of tokens, in digits alone, in `{given[0]}`"
        raise UnsendableError(row.place, reason, str(error)) from None


def reply_in(row: Row) -> Turn | None:
    """The answer that a log has beside the request, in the form of any API, as an assistant's turn."""
    name = row.find(*(name for name in ("choices", "response", "output") if not is_empty(row.fields.get(name))))
    if not name:
        return None
    given = row.fields[name]
    reply = cell_value(given)
    if name == "choices" and isinstance(reply, list) and reply and isinstance(reply[0], dict):
        reply = reply[0].get("message") or {"content": reply[0].get("text")}
    if not (isinstance(reply, dict) and reply.keys() & {"content", "tool_calls", "function_call"}):
        reply = {"content": given}  # an answer that is JSON stays text
    thinking = row.get("reasoning content", "reasoning")
    turn = {"reasoning": thinking} if isinstance(thinking, str) else {}
    turn |= reply | {"role": "assistant", "content": _text_in(reply.get("content"))}
    return as_turns([turn], row.place)[0]


def _text_in(content: Any) -> str:
    """What the model wrote in an answer's blocks or items: its text, its thinking and its calls."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_in, content)))
    if isinstance(content, dict) and content.keys() & {"type", "role"}:
        return _text_in([content.get(part) for part in _ANSWER_PARTS])
    return "" if content is None else str(content)


def _is_usable(column: str, value: Any) -> bool:
    """Whether the value can be a document. A column `conversation` may hold only a number for one."""
    if column in _TURN_COLUMNS:
        return isinstance(value, list) or bool(value and _TURNS_AS_JSON.match(str(value)))
    return isinstance(value, str | list | int | float)


def _exchange(request: str, row: Row) -> Turns:
    """An instruction or a question as a conversation, with all that it refers to and any answer."""
    parts = [row.get("context"), request, row.get("input")]
    turns = {
        "system": row.get("system"),
        "user": "\n\n".join(str(part) for part in parts if part),
        "assistant": row.get("output", "response", "answer"),
    }
    return [{"role": role, "content": str(content)} for role, content in turns.items() if content]


def plain_text(document: Document) -> str:
    return document if isinstance(document, str) else "\n\n".join(map(said_in, document))


def cut_into_passages(text: str) -> list[str]:
    """Cuts a text into pages or so, at the ends of sentences."""
    passages = [""]
    for piece in regex.split(r"(?<=[.!?\n])(?=\s)|(?<=[\u3002\uff01\uff1f\u0964])", text):
        if len(passages[-1]) >= _PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] += piece
    return [passage.strip() for passage in passages if passage.strip()]


def count_words(text: str) -> int:
    return max(1, len(regex.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", text)))
