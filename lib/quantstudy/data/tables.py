"""One reader for users' tables and logs: CSV as spreadsheets save it, JSON, JSONL, Parquet and xlsx."""

import codecs
import csv
import io
import itertools
import json
import random
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from quantstudy.errors import BadInputError
from quantstudy.files import open_text, read_text

MOST_BYTES = 20_000_000  # of a larger file, a sample of about this size is kept

_TITLE_ROWS = 20
_PACKED = {".parquet": 4, ".xlsx": 4}  # how many times larger their text is than the file

IsHeader = Callable[[set[str]], object]


def column_name(name: object) -> str:
    """A column's name, whatever its case and however its words are joined."""
    return re.sub(r"[\s_-]+", " ", str(name).replace("\ufeff", "")).strip().lower()


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys()) for turn in value)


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


class Table:
    """A file's rows, read as they are asked for. It notes the columns that there are, and those that were used."""

    def __init__(self, path: Path, is_header: IsHeader, remedy: str) -> None:
        """A spreadsheet's header is the first row whose names pass `is_header`. `remedy` is for when none does."""
        self.path = path
        self.columns: dict[str, None] = {}
        self.used: dict[str, None] = {}
        self._is_header = is_header
        self._no_header = f"{path} has no header with {remedy}"
        try:
            self._bytes = path.stat().st_size * _PACKED.get(path.suffix.lower(), 1)
        except OSError as error:
            raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    @property
    def share(self) -> float:
        """Of the rows, that `sample` keeps."""
        return min(1, MOST_BYTES / max(1, self._bytes))

    def sample(self) -> Iterator[Row]:
        """All the rows or, of a huge file, a seeded sample."""
        generator = random.Random(0)
        return self._as_rows(entry for entry in self._entries() if generator.random() < self.share)

    def rows(self) -> Iterator[Row]:
        return self._as_rows(self._entries())

    def _as_rows(self, entries: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        for place, value in entries:
            fields = {column_name(key): item for key, item in value.items()} if isinstance(value, dict) else {"": value}
            yield Row(f"{self.path}, {place}", fields, self.used)
            self.columns |= dict.fromkeys(filter(None, fields))  # with any that its reader has unpacked

    def _entries(self) -> Iterator[tuple[str, Any]]:
        suffix = self.path.suffix.lower()
        if suffix in (".json", ".jsonl"):
            return _small_json(self.path) if self.share == 1 else _large_json(self.path)
        if suffix == ".parquet":
            return _parquet(self.path)
        return self._sheet() if suffix == ".xlsx" else self._csv()

    def _header_in(self, rows: Iterable[list[Any]]) -> tuple[int, list[str]] | None:
        """The header's place among the rows, and its names. A title may stand above it."""
        for index, row in enumerate(itertools.islice(rows, _TITLE_ROWS)):
            names = [column_name(cell) for cell in row]
            if self._is_header(set(names)):
                return index, names
        return None

    def _csv(self) -> Iterator[tuple[str, Any]]:
        csv.field_size_limit(2**31 - 1)  # by default, a cell ends at 131,072 characters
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
            loose = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            list(itertools.islice(loose, above + 1))
            # Strictly, or a quote that is never closed would swallow the rest of the file.
            lines = (line.rstrip(" \n") + "\n" for line in file)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                rows = ((f"line {loose.line_num + reader.line_num}", row) for row in reader)
                yield from self._under(header, rows, f"Quote text that holds `{delimiter}`.")
            except csv.Error as error:
                place = f"{self.path}, line {loose.line_num + reader.line_num}"
                raise BadInputError(f"{place}: this is not valid CSV ({error}). Check its quotes.") from None

    def _sheet(self) -> Iterator[tuple[str, Any]]:
        """The first sheet that has the header."""
        import openpyxl

        try:
            workbook = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError):
            raise BadInputError(f"{self.path} is not an Excel workbook. Save it again as .xlsx or .csv.") from None
        for sheet in workbook:
            rows = (
                ["" if cell is None else cell for cell in row] for row in sheet.iter_rows(min_row=1, values_only=True)
            )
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
        for place, row in rows:
            if any(str(cell).strip() for cell in row[width:]):
                raise BadInputError(f"{self.path}, {place}: more cells than the header has. {remedy}")
            is_empty = not any(str(cell).strip() for cell in row)
            repeats_header = [column_name(str(cell)[:100]) for cell in row[:width]] == header[:width]
            if not (is_empty or repeats_header):
                yield place, {name: cell for name, cell in zip(header, row + [""] * width, strict=False) if name}
        if ambiguous := twice & self.used.keys():
            raise BadInputError(f"{self.path}: two columns are called `{min(ambiguous)}`. Rename one.")


def _small_json(path: Path) -> Iterator[tuple[str, Any]]:
    """The text is one value a line, values over several lines, or one array."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    while found := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            problem = f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})"
            raise BadInputError(f"{problem}. Mend it.") from None
        if isinstance(value, list) and not is_conversation(value):
            yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        line += text.count("\n", found.start(), position)


def _large_json(path: Path) -> Iterator[tuple[str, Any]]:
    """Streams the values of a JSONL file, or the items of one array."""
    with open_text(path) as text:
        is_array = path.suffix.lower() == ".json" and text.read(1000).lstrip().startswith("[")
        encoding = text.encoding
    with codecs.EncodedFile(path.open("rb"), "utf-8", encoding) as file:
        try:
            recoded = SimpleNamespace(read=file.read)  # ijson would prefer the raw file's `readinto`
            values = ijson.items(recoded, "item" if is_array else "", multiple_values=True, use_float=True)
            yield from ((f"item {number}", value) for number, value in enumerate(values, start=1))
        except (ijson.JSONError, UnicodeError) as error:
            raise BadInputError(f"{path} is not valid JSON ({' '.join(str(error).split())}). Mend it.") from None


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches(1000) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except ArrowException as error:
        raise BadInputError(f"{path} is not a Parquet file ({error}). Write it again.") from None
