"""The values of a JSON file as a stream: one a line, values over several lines, or the items of one array."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from quantstudy.errors import BadInputError
from quantstudy.files import open_text, suffix_of, too_deep

MOST_ROW_BYTES = 32 * 10**6
_CHUNK = 2**20
_GAP = re.compile(r"\s*")
_GAP_IN_ARRAY = re.compile(r"[\s,]*")
_REST_OF_LINE = re.compile(r".*")
_LONGEST_CUT_WORD = 6  # as of `false`, or of an escaped character


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys()) for turn in value)


def row_too_long(place: str) -> BadInputError:
    return BadInputError(
        f"{place}: this row is longer than {MOST_ROW_BYTES // 10**6} MB, the limit. Split or remove it."
    )


def json_values(path: Path, notes: list[str], damaged: Counter[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Yields each value with its place. A last line that was still being written is left out, with a note."""
    with open_text(path) as file:
        stream = _Stream(path, file)
        while stream.skip(_GAP):
            line = stream.line
            try:
                value = stream.value()
            except _CutOffError:
                notes.append(f"line {line}, the last, is cut off and left out")
                return
            except _NotJsonError:
                if damaged is None or not stream.is_by_line:
                    raise
                damaged["are not JSON"] += 1
                stream.skip(_REST_OF_LINE)
                continue
            except _TooLongError:
                yield from _numbered(stream.items())
                continue
            if isinstance(value, list) and not is_conversation(value):
                yield from _numbered(value)
            else:
                yield f"line {line}", value
            stream.may_be_cut = True
            stream.is_by_line = stream.line == line


def _numbered(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", item) for number, item in enumerate(items, start=1))


class _TooLongError(Exception):
    """An array that is too long to hold, whose items can be read one by one."""


class _NotJsonError(BadInputError):
    pass


class _CutOffError(Exception):
    """The file ends within its last line's value."""


class _Stream:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.line = 1
        self.may_be_cut = False
        self.is_by_line = suffix_of(path) != ".json"
        self._path = path
        self._file = file
        self._text = ""
        self._position = 0
        self._is_in_array = False
        self._decode = json.JSONDecoder().raw_decode

    def skip(self, gap: re.Pattern[str]) -> bool:
        """Moves to the next value, and says whether there is one."""
        while True:
            found = gap.match(self._text, self._position)
            assert found
            self._move_to(found.end())
            if self._position < len(self._text) or not self._read_more():
                return self._position < len(self._text)

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                self._read_more_or_refuse(error)
            except RecursionError:
                raise too_deep(self._place) from None
            except ValueError:
                raise BadInputError(f"{self._place}: a number is too long. Mend it.") from None
            else:
                if end < len(self._text) or not self._read_more():  # a number could go on
                    self._move_to(end)
                    return value

    def items(self) -> Iterator[Any]:
        self._move_to(self._position + 1)
        self._is_in_array = True
        while self.skip(_GAP_IN_ARRAY) and self._text[self._position] != "]":
            yield self.value()
        if self._position == len(self._text):
            raise BadInputError(f"{self._place}: this is not valid JSON (the array never ends). Mend it.")
        self._move_to(self._position + 1)
        self._is_in_array = False

    def _read_more_or_refuse(self, error: json.JSONDecodeError) -> None:
        ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_CUT_WORD
        if ran_out and len(self._text) - self._position > MOST_ROW_BYTES:
            is_array = self._text[self._position] == "[" and not self._is_in_array
            raise _TooLongError if is_array else row_too_long(self._place)
        if ran_out and self._read_more():
            return
        if ran_out and self.may_be_cut and not self._is_in_array and "\n" not in self._text[self._position :]:
            raise _CutOffError
        line = self.line + self._text.count("\n", self._position, error.pos)
        raise _NotJsonError(f"{self._path}, line {line}: this is not valid JSON ({error.msg}). Mend it.") from None

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self.line}"

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._position))
        if more:
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)
