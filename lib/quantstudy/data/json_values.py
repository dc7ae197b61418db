"""A JSON file is read as a stream of values: one a line, values over several lines, or the items of an array."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from quantstudy.errors import BadInputError
from quantstudy.files import MOST_DEPTH, open_text, shallow, too_deep

MOST_ROW_BYTES = 32 * 10**6
_PIECE = 4096  # characters that ijson is given at once


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys()) for turn in value)


def row_too_long(place: str) -> BadInputError:
    return BadInputError(
        f"{place}: this row is longer than {MOST_ROW_BYTES // 10**6} MB, the limit. Split or remove it."
    )


def lines_of(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_BYTES), ""), start=1):
        if len(line) == MOST_ROW_BYTES:
            raise row_too_long(f"{path}, line {number}")
        yield line


def json_values(path: Path, notes: list[str], damaged: Counter[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place. With `damaged`, a line that is not JSON is counted there and not refused."""
    with open_text(path) as file:
        start = file.read(MOST_ROW_BYTES).lstrip()
        is_whole = not file.read(1)
    first_line, has_ended, after = start.partition("\n")
    runs_on = first_line.rstrip().endswith(("[", "{", ",")) or not (has_ended or is_whole)
    may_run_on = start.startswith("[") or (start.startswith("{") and not after.startswith("{"))
    is_by_line = not (may_run_on and runs_on)
    with open_text(path) as file:
        values = _by_line(path, file, notes, damaged) if is_by_line else _document(path, file, start, is_whole)
        del start, first_line, after  # which would stay in memory for the whole read
        for place, value in values:
            if isinstance(value, list) and not is_conversation(value):
                yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
            else:
                yield place, value


def _by_line(path: Path, file: TextIO, notes: list[str], damaged: Counter[str] | None) -> Iterator[tuple[str, Any]]:
    """The values of JSONL. A last line that was still being written is left out, with a note."""
    for number, line in enumerate(lines_of(path, file), start=1):
        text = line.lstrip("\ufeff").strip()  # files that were joined keep their byte order marks
        try:
            value = json.loads(text)
        except RecursionError:
            raise too_deep(f"{path}, line {number}") from None
        except ValueError as error:
            if not text:
                continue
            is_closed = text.endswith("}") and text.count("{") == text.count("}")
            if number > 1 and not line.endswith("\n") and not is_closed:
                notes.append(f"line {number}, the last, is cut off and left out")
            elif damaged is None:
                raise _not_json(f"{path}, line {number}", str(error)) from None
            else:
                damaged["are not JSON"] += 1
            continue
        may_be_deep = text.count("[") + text.count("{") > MOST_DEPTH
        yield f"line {number}", shallow(value, f"{path}, line {number}") if may_be_deep else value


def _document(path: Path, file: TextIO, start: str, is_whole: bool) -> Iterator[tuple[str, Any]]:
    """The values of JSON that is not written one a line. ijson streams what is too large for `json`, or several."""
    with contextlib.suppress(ValueError, RecursionError):  # ijson will say where the fault is
        if is_whole:
            yield "line 1", shallow(json.loads(start), str(path))
            return
    values = ijson.sendable_list()
    prefix = "item" if start.startswith("[") and not is_whole else ""
    parser = ijson.items_coro(values, prefix, multiple_values=True, use_float=True)
    read = file.readline if is_whole else file.read  # which is quicker, but places a fault only to within a piece
    line, count, length, depth = 1, 0, 0, 0
    try:
        while piece := read(_PIECE):
            length += len(piece)
            depth += piece.count("[") + piece.count("{") - piece.count("]") - piece.count("}")
            if length > MOST_ROW_BYTES:
                raise row_too_long(f"{path}, line {line}")
            if depth > _PIECE:  # ijson's memory grows with the square of the depth
                raise too_deep(f"{path}, line {line}")
            parser.send(piece.encode())
            for value in values:
                count, length, depth = count + 1, 0, 0
                yield f"item {count}", shallow(value, f"{path}, line {line}")
            values.clear()
            line += piece.count("\n")
        parser.close()
    except ijson.JSONError as error:
        raise _not_json(f"{path}, {'line' if is_whole else 'soon after line'} {line}", str(error)) from None


def _not_json(place: str, error: str) -> BadInputError:
    reason = error.partition("\n")[0].partition(": line")[0].rstrip(".")  # the rest quotes the text, or its place
    return BadInputError(f"{place}: this is not valid JSON ({reason}). Mend it.")
