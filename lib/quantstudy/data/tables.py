"""One reader for users' tables and logs: CSV as spreadsheets save it, JSON, JSONL, Parquet and xlsx."""

import contextlib
import csv
import functools
import io
import itertools
import json
import operator
import random
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Any

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.data.json_values import MOST_ROW_BYTES, json_values, lines_of
from quantstudy.data.sizes import parquet_batches, unpacked_bytes
from quantstudy.errors import BadInputError
from quantstudy.files import open_text, suffix_of

MOST_BYTES = 20_000_000  # of a larger file, a sample of about this size is kept

_TITLE_ROWS = 20
_FOOTER = re.compile(r"```|(grand )?(total|sum):? [\d\s.,]+", re.IGNORECASE)
_NUMBER_FORMAT = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#0,]*0|#[#,]*)(?:\.(?P<decimals>[0#]+))?(?P<after>[^#0?]*)")
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "m": "%-m", "dd": "%d", "d": "%-d"}
_SHORT_DATE = "mm-dd-yy"  # how a file stores "as this computer writes dates"
_MOST_TOKENS = 10**9
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+(\.0+)?")
# 1.000 could be one or a thousand, and a spreadsheet may write 4.1E+03.
_WHOLE = re.compile(r"(\d{1,10})(?:[.,](?:00?|0{4,}))?|(\d(?:\.\d+)?[Ee]\+?0?\d)")

IsHeader = Callable[[set[str]], object]


@functools.lru_cache(maxsize=4096, typed=True)
def column_name(name: object) -> str:
    """A column's name, whatever its case and however its words are joined."""
    return re.sub(r"[\s_-]+", " ", str(name).replace("\ufeff", "")).strip().lower()


@dataclass
class Row:
    """A row's fields by their `column_name`. A JSON value that is no object stands under the name ""."""

    place: str
    fields: dict[str, Any]
    used: dict[str, None]  # the columns that any row of its table was asked for and had

    def find(self, *names: str) -> str | None:
        """The first of these columns that the row has."""
        name = next((name for name in names if name in self.fields), None)
        if name:
            self.used[name] = None
        return name

    def get(self, *names: str) -> Any:
        name = self.find(*names)
        return None if name is None else self.fields[name]

    def nested(self, dotted: str) -> Any:
        """The value at a name such as `metadata.time`. An outer name that was unwrapped is passed over."""
        value: Any = self.fields
        for part in dotted.split("."):
            if isinstance(value, str) and value.startswith("{"):  # as a table's cell holds an object
                with contextlib.suppress(ValueError, RecursionError):
                    value = json.loads(value)
            inner = {column_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}
            value = inner.get(part, value if value is self.fields else None)
        return None if isinstance(value, dict) else value


def token_count(row: Row, *names: str) -> int:
    value = row.get(*names)
    if type(value) is int and 0 <= value <= _MOST_TOKENS:
        return value
    text = str(value).strip()
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text.partition(".")[0])
    found = _WHOLE.fullmatch(text)
    count = round(float(found[1] or found[2])) if found else None
    if count is None or count > _MOST_TOKENS:
        problem = f"`{row.find(*names) or names[0]}` is `{text[:40]}`"
        raise BadInputError(f"{row.place}: {problem}, which is no count of tokens. Write digits alone.")
    return count


class Table:
    """A file's rows, read as they are asked for. It notes the columns that there are, and those that were used."""

    def __init__(self, path: Path, is_header: IsHeader, remedy: str, damaged: Counter[str] | None = None) -> None:
        """A spreadsheet's header is the first row whose names pass `is_header`. `remedy` is for when none does.

        With `damaged`, a line that is not JSON is counted there, and does not end the reading.
        """
        self._damaged = damaged
        self.path = path
        self._name = str(path)
        self.columns: dict[str, None] = {}
        self.used: dict[str, None] = {}
        self.notes: list[str] = []
        self._is_header = is_header
        self._no_header = f"{path} has no header with {remedy}"
        self.bytes = unpacked_bytes(path)

    @property
    def share(self) -> float:
        """Of the rows, that `sample` keeps."""
        return min(1, MOST_BYTES / max(1, self.bytes))

    def sample(self) -> Iterator[Row]:
        """All the rows or, of a huge file, a seeded sample."""
        generator = random.Random(0)
        share = self.share
        return self._as_rows(entry for entry in self._entries() if generator.random() < share)

    def rows(self) -> Iterator[Row]:
        return self._as_rows(self._entries())

    def _as_rows(self, entries: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        for place, value in entries:
            fields = {column_name(key): item for key, item in value.items()} if isinstance(value, dict) else {"": value}
            row = Row(f"{self._name}, {place}", fields, self.used)
            yield row
            if not row.fields.keys() <= self.columns.keys():  # with any that its reader has unwrapped
                self.columns |= dict.fromkeys(filter(None, row.fields))

    def _entries(self) -> Iterator[tuple[str, Any]]:
        suffix = suffix_of(self.path)
        if suffix in (".json", ".jsonl") or (self._damaged is not None and suffix not in TABLE_SUFFIXES):
            return json_values(self.path, self.notes, self._damaged)
        if suffix == ".parquet":
            rows = (row for batch in parquet_batches(self.path) for row in batch.to_pylist())
            return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
        return self._sheet() if suffix == ".xlsx" else self._csv()

    def _header_in(self, rows: Iterable[list[Any]]) -> tuple[int, list[str]] | None:
        """The header's place among the rows, and its names. A title may stand above it."""
        for index, row in enumerate(itertools.islice(rows, _TITLE_ROWS)):
            names = [column_name(cell) for cell in row]
            if self._is_header(set(names)):
                return index, names
        return None

    def _csv(self) -> Iterator[tuple[str, Any]]:
        csv.field_size_limit(MOST_ROW_BYTES)  # by default, a cell ends at 131,072 characters
        with open_text(self.path) as file:
            start = file.read(MOST_BYTES // 20)
        headers = {
            mark: self._header_in(csv.reader(io.StringIO(start), delimiter=mark, skipinitialspace=True))
            for mark in ",;\t|"
        }
        found = {mark: header for mark, header in headers.items() if header}
        if not found:
            raise BadInputError(self._no_header)
        delimiter = max(found, key=lambda mark: len(found[mark][1]))
        above, header = found[delimiter]
        with open_text(self.path) as file:
            loose = csv.reader(lines_of(self.path, file), delimiter=delimiter, skipinitialspace=True)
            list(itertools.islice(loose, above + 1))
            # Strictly, or a quote that is never closed would swallow the rest of the file.
            lines = (line.rstrip(" \n") + "\n" for line in lines_of(self.path, file))
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                rows = ((f"line {loose.line_num + reader.line_num}", row) for row in reader)
                yield from self._under(header, rows, f"Quote text that holds `{delimiter}`.")
            except csv.Error as error:
                place = f"{self.path}, line {loose.line_num + reader.line_num}"
                raise BadInputError(f"{place}: this is not valid CSV ({error}). Check its quotes.") from None

    def _is_footer(self, place: str, row: list[Any]) -> bool:
        """Whether a last row is a spreadsheet's total, or the end of a pasted block of code."""
        found = _FOOTER.fullmatch(" ".join(map(str, row)).strip())
        if found:
            self.notes.append(f"{place}, the last, is no item and is left out")
        return bool(found)

    def _sheet(self) -> Iterator[tuple[str, Any]]:
        """The first sheet that has the header."""
        import openpyxl

        try:
            workbook = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError):
            raise BadInputError(f"{self.path} is not an Excel workbook. Save it again as .xlsx or .csv.") from None
        for sheet in workbook:
            rows = (list(map(_as_displayed, row)) for row in sheet.iter_rows(min_row=1))
            if found := self._header_in(rows):
                above, header = found
                placed = ((f"row {number}", row) for number, row in enumerate(rows, start=above + 2))
                return self._under(header, placed, "Give that column a name.")
        raise BadInputError(self._no_header)

    def _under(
        self, header: list[str], rows: Iterable[tuple[str, list[Any]]], remedy: str
    ) -> Iterator[tuple[str, Any]]:
        """The rows below a header by its names, without empty ones and repeats of the header."""
        width = max(index for index, name in enumerate(header) if name) + 1
        twice = {name for name in header if header.count(name) > 1}
        # Both of two columns with one name are kept, since either could hold the arrival times.
        keys = [f"{at}.{name}" if name and name in header[at:] else name for at, name in enumerate(header, start=1)]
        for (place, row), following in itertools.pairwise(itertools.chain(rows, [("", [])])):
            if any(str(cell).strip() for cell in row[width:]):
                raise BadInputError(f"{self.path}, {place}: more cells than the header has. {remedy}")
            is_empty = not any(str(cell).strip() for cell in row)
            names = (column_name(str(cell)[:100]) for cell in row[:width])
            repeats_header = len(row) >= width and all(map(operator.eq, names, header))
            if not (is_empty or repeats_header or (not following[0] and self._is_footer(place, row))):
                yield place, {name: cell for name, cell in zip(keys, row + [""] * width, strict=False) if name}
        if ambiguous := twice & self.used.keys():
            raise BadInputError(f"{self.path}: two columns are called `{min(ambiguous)}`. Rename one.")


def _as_displayed(cell: Any) -> Any:
    """A cell is read as its sheet shows it: 15%, 2026-03-01 and 02134, and not 0.15, a time and 2134."""
    value = cell.value
    if value is None:
        return ""
    # Without colours, locales, padding and the section for negative numbers.
    form = re.sub(r"\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|[\\\"]", r"\1", cell.number_format.partition(";")[0])
    if isinstance(value, datetime):
        return _date(value, form.lower())
    if isinstance(value, time) and not (value.second or "s" in form):
        return f"{value:%H:%M}" if "hh" in form else f"{value:%-H:%M}"
    if isinstance(value, int | float) and not isinstance(value, bool) and (parts := _NUMBER_FORMAT.fullmatch(form)):
        return _number(value, **parts.groupdict(""))
    return value


def _date(value: datetime, form: str) -> Any:
    if value.time() != time() or "h" in form:
        return value  # a trace needs the whole time, however little of it shows
    if form == _SHORT_DATE:
        return value.date().isoformat()
    return value.strftime(re.sub(r"y+|m+|d+", lambda part: _DATE_PARTS.get(part[0], "%A"), form))


def _number(value: float, before: str, whole: str, decimals: str, after: str) -> str:
    value *= 100 if "%" in before + after else 1
    integer, _, fraction = f"{abs(value):{',' * (',' in whole)}.{len(decimals)}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    digits = integer.zfill(whole.count("0")) + f".{fraction}" * bool(fraction)
    return f"{'-' * (value < 0)}{before}{digits}{after}".strip()
