"""Reading users' tables and logs as rows: CSV as spreadsheets save it, JSON, JSONL, Parquet and xlsx."""

import contextlib
import csv
import functools
import itertools
import operator
import random
import re
import reprlib
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, time
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic_core import from_json

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.errors import BadInputError
from quantstudy.files import open_bytes, open_text, parse_json, read_text, suffix_of
from quantstudy.units import GB, MB, format_bytes, format_count

MOST_BYTES = 20_000_000  # of a larger file, a sample of about this size is kept
MOST_ROW_BYTES = 32 * MB
MOST_ROWS = 10**7
MOST_TABLE_BYTES = 20 * GB
MOST_JSON_BYTES = GB  # of JSON that is not a value a line, and so is read whole
MOST_SHEET_BYTES = 200 * MB  # of a workbook's XML, which is slow to read
_MOST_EXPANSION = 1000  # beyond the first 100 MB. Logs whose prompts repeat reach a few hundred
_PARQUET_ROWS = 64  # few enough to fit in memory even if one long value, stored once, stands in every row
_TITLE_ROWS = 20
_LISTED_COLUMNS = 12
_FOOTER = re.compile(r"```|(grand )?(total|sum):? [\d\s.,]+", re.IGNORECASE)

IsHeader = Callable[[set[str]], object]
PlacedCells = Iterator[tuple[str, list[Any]]]  # a spreadsheet's rows, each with its place
T = TypeVar("T")


@functools.lru_cache(maxsize=4096, typed=True)
def column_name(name: object) -> str:
    """A column's name, whatever its case and however its words are joined."""
    return re.sub(r"[\s_-]+", " ", str(name).replace("\ufeff", "")).strip().lower()


def parsed(value: Any) -> Any:
    """Returns what a text holds as JSON, or else the value as it is."""
    with contextlib.suppress(ValueError):
        return from_json(value) if isinstance(value, str) else value
    return value


def cell_value(value: Any) -> Any:
    """Returns a field's value, where a table's cell holds a list or an object as JSON text."""
    return parsed(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)


@dataclass
class Row:
    """A row's fields by their `column_name`. A JSON value that is no object stands under the name ""."""

    place: str
    fields: dict[str, Any]
    used: dict[str, None] = field(default_factory=dict)  # the columns that any row of its table was asked for and had

    def __post_init__(self) -> None:
        self.fields = {column_name(key): value for key, value in self.fields.items()}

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
        """Looks up a name such as `metadata.time`. An outer name that was unwrapped is passed over."""
        if dotted in self.fields:  # a table has `metadata.route` as one name
            return self.fields[dotted]
        value: Any = self.fields
        for part in dotted.split("."):
            value = cell_value(value)
            inner = {column_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}
            value = inner.get(part, value if value is self.fields else None)
        return None if isinstance(value, dict) else value


class TableFile:
    """A file's rows, read as they are asked for. It notes the columns that there are, and those that were used."""

    def __init__(self, path: Path, is_header: IsHeader, remedy: str, damaged: Counter[str] | None = None) -> None:
        """A spreadsheet's header is the first row whose names pass `is_header`. `remedy` is for when none does.

        With `damaged`, a line that is not JSON is counted there, and does not end the reading.
        """
        self._damaged = damaged
        self.path = path
        self.columns: dict[str, None] = {}
        self.used: dict[str, None] = {}
        self.notes: list[str] = []
        self._is_header = is_header
        self._no_header = f"{path} has no header with {remedy}"
        self.bytes = _unpacked_bytes(path)
        self.share = min(1, MOST_BYTES / max(1, self.bytes))  # of its rows, for a sample

    def rows(self, sampled: bool = False) -> Iterator[Row]:
        """Yields all the rows. With `sampled`, a huge file gives a seeded sample of them."""
        generator = random.Random(0)
        for place, value in self._entries():
            if sampled and generator.random() >= self.share:
                continue
            row = Row(f"{self.path}, {place}", value if isinstance(value, dict) else {"": value}, self.used)
            yield row
            if not row.fields.keys() <= self.columns.keys():  # with any that its reader has unwrapped
                self.columns |= dict.fromkeys(filter(None, row.fields))

    def _entries(self) -> Iterator[tuple[str, Any]]:
        suffix = suffix_of(self.path)
        if suffix in (".json", ".jsonl") or (self._damaged is not None and suffix not in TABLE_SUFFIXES):
            return self._json()
        if suffix == ".parquet":
            rows = (row for batch in _parquet_batches(self.path) for row in batch.to_pylist())
            return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
        return self._sheet() if suffix == ".xlsx" else self._csv()

    def _json(self) -> Iterator[tuple[str, Any]]:
        """Yields each value of JSONL, or each item of a JSON array."""
        with open_text(self.path) as file:
            is_indented = file.readline(10).strip() in ("[", "{")
        if is_indented or suffix_of(self.path) == ".json":
            try:
                return _as_items("line 1", from_json(read_text(self.path, MOST_JSON_BYTES)))
            except ValueError as error:
                if is_indented or "trailing characters" not in str(error):  # which are further lines of JSONL
                    raise BadInputError(f"{self.path} is not valid JSON ({error}). Mend it, or use JSONL.") from None
        return self._json_lines()

    def _json_lines(self) -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(_lines_of(self.path), start=1):
            if not (text := line.lstrip("\ufeff").strip()):  # files that were joined keep their byte order marks
                continue
            try:
                yield from _as_items(f"line {number}", parse_json(text, f"{self.path}, line {number}"))
            except BadInputError as error:
                if number > 1 and not line.endswith("\n") and "(EOF while" in str(error):
                    self.notes.append(f"line {number}, the last, is cut off and left out")
                elif self._damaged is None:
                    raise
                else:
                    self._damaged["are not JSON"] += 1

    def _header_in(self, rows: PlacedCells) -> list[str]:
        """Reads up to the header, above which a title may stand. Returns its names, or none if there is no header."""
        candidates = ([column_name(cell) for cell in row] for _, row in itertools.islice(rows, _TITLE_ROWS))
        return next((names for names in candidates if self._is_header(set(names))), [])

    def _csv(self) -> Iterator[tuple[str, Any]]:
        """Reads the file with the delimiter that gives the widest header."""
        headers = {mark: self._header_in(_csv_rows(self.path, mark, strict=False)) for mark in ",;\t|"}
        if not any(headers.values()):
            raise BadInputError(self._no_header)
        delimiter = max(headers, key=lambda mark: len(headers[mark]))
        rows = _csv_rows(self.path, delimiter, strict=True)  # or a quote that is never closed would swallow the rest
        return self._under(self._header_in(rows), rows)

    def _sheet(self) -> Iterator[tuple[str, Any]]:
        """Reads the first sheet that has the header."""
        import openpyxl

        try:
            workbook = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        except KeyError:
            raise BadInputError(f"{self.path} is not an Excel workbook. Save it again as .xlsx or .csv.") from None
        for sheet in workbook:
            numbered = enumerate(sheet.iter_rows(min_row=1), start=1)
            rows = ((f"row {number}", list(map(self._shown_in, cells))) for number, cells in numbered)
            if header := self._header_in(rows):
                return self._under(header, rows)
        raise BadInputError(self._no_header)

    def _shown_in(self, cell: Any) -> Any:
        """Reads a sheet's cell. One that shows 0.15 as 15% could mean either, and so is refused."""
        value, form = cell.value, cell.number_format
        if value is None:
            return ""
        if isinstance(value, str | bool) or form in ("General", "@") or (isinstance(value, int) and form == "0"):
            return value
        if isinstance(value, datetime) and (value.time() != time() or "h" in form.lower()):
            return value
        raise BadInputError(f"{self.path}: the cell {cell.coordinate} has the format `{form}`. Save the sheet as CSV.")

    def _under(self, header: list[str], rows: PlacedCells) -> Iterator[tuple[str, Any]]:
        """Yields the rows below a header by its names, without empty ones, repeats of the header and a footer."""
        width = max(index for index, name in enumerate(header) if name) + 1
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise BadInputError(f"{self.path}: two columns are called `{twice[0]}`. Rename one.")
        for (place, row), (next_place, _) in itertools.pairwise(itertools.chain(rows, [("", [])])):
            if any(str(cell).strip() for cell in row[width:]):
                raise BadInputError(f"{self.path}, {place}: more cells than the header has. Put text in quotes.")
            text = " ".join(map(str, row)).strip()
            names = (column_name(str(cell)[:100]) for cell in row[:width])
            repeats_header = len(row) >= width and all(map(operator.eq, names, header))
            if not next_place and _FOOTER.fullmatch(text):
                self.notes.append(f"{place}, the last, is no item and is left out")
            elif text and not repeats_header:
                yield place, {name: cell for name, cell in zip(header, row + [""] * width, strict=False) if name}


def _as_items(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and not is_conversation(value):
        yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
    else:
        yield place, value


def _lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_BYTES), ""), start=1):
            if len(line) == MOST_ROW_BYTES:
                raise BadInputError(f"{path}, line {number}: this is longer than {MOST_ROW_BYTES // MB} MB. Split it.")
            yield line


def _csv_rows(path: Path, delimiter: str, strict: bool) -> PlacedCells:
    csv.field_size_limit(MOST_ROW_BYTES)  # by default, a cell ends at 131,072 characters
    lines = (line.rstrip(" \n") + "\n" for line in _lines_of(path))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        yield from ((f"line {reader.line_num}", row) for row in reader)
    except csv.Error as error:
        raise BadInputError(f"{path}, line {reader.line_num}: not valid CSV ({error}). Check its quotes.") from None


def _parquet_batches(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    return parquet.ParquetFile(path).iter_batches(_PARQUET_ROWS)


def read_start(path: Path) -> tuple[str, float]:
    """Reads as much of a plain text as a sample may hold. Returns that, and its share of the file."""
    with open_text(path) as file:
        text = file.read(MOST_BYTES)
        return text, len(text.encode()) / _unpacked_bytes(path) if file.read(1) else 1


def _unpacked_bytes(path: Path) -> int:
    """Measures a file once it is unpacked, and refuses a damaged one or one past a limit before any row is parsed."""
    size = rows = 0
    try:
        most = min(MOST_TABLE_BYTES, 100 * MB + _MOST_EXPANSION * path.stat().st_size)
        most = MOST_SHEET_BYTES if suffix_of(path) == ".xlsx" else most
        for more_bytes, more_rows in _sizes_of_parts(path):
            size, rows = size + more_bytes, rows + more_rows
            if max(size, path.stat().st_size) > most or rows > MOST_ROWS:
                limit = f"{MOST_ROWS:,} rows" if rows > MOST_ROWS else f"{format_bytes(most)} once unpacked"
                raise BadInputError(f"{path} holds more than {limit}, the limit. Save a part of it, as JSONL.")
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:  # pyarrow raises the first three
        reason = getattr(error, "strerror", None) or error
        raise BadInputError(f"Cannot read {path}: {reason}. Check the path and the file.") from None
    return size


def _sizes_of_parts(path: Path) -> Iterator[tuple[int, int]]:
    """Yields the bytes and the rows of one part of a file after another."""
    if suffix_of(path) == ".parquet":
        yield from ((batch.nbytes, batch.num_rows) for batch in _parquet_batches(path))
    elif suffix_of(path) == ".xlsx":
        with zipfile.ZipFile(path) as workbook:
            yield from ((member.file_size, 0) for member in workbook.infolist() if member.filename.endswith(".xml"))
    else:
        with open_bytes(path) as file:
            while chunk := file.read(MB):
                yield len(chunk), 0 if suffix_of(path) == ".json" else chunk.count(b"\n")


@dataclass(frozen=True)
class Contents(Generic[T]):
    """What a reader made of a user's file, so that the plan can show it."""

    items: list[T]
    kind: str  # of an item, such as "question"
    share: float = 1  # of the file
    notes: tuple[str, ...] = ()  # on the columns, and on what was left out

    @classmethod
    def of(cls, table: TableFile, items: list[T], kind: str) -> "Contents[T]":
        unused = [name for name in table.columns if name not in table.used]
        columns = {"from": list(table.used), "not used:": unused}
        notes = [f"{label} `{'`, `'.join(names[:_LISTED_COLUMNS])}`" for label, names in columns.items() if names]
        return cls(items, kind, table.share, (*notes, *table.notes))

    def holding(self, items: list[Any], kind: str | None = None) -> "Contents[Any]":
        """The same file, with its items in another form."""
        return Contents(items, kind or self.kind, self.share, self.notes)

    def describe(self) -> str:
        """The count, the columns and one example."""
        count = format_count(len(self.items), self.kind)
        if self.share < 1:
            count += f", which are {self.share:.0%} of a large file"
        shortener = reprlib.Repr()
        shortener.maxstring, shortener.maxdict = 160, 6
        first: Any = self.items[0]
        first = first._asdict() if hasattr(first, "_asdict") else first
        return f"{'; '.join([count, *self.notes])}. The first: {shortener.repr(first)}"


def read_once(reader: Callable[..., Contents[T]]) -> Callable[..., Contents[T]]:
    """Keeps what a reader returned until the file changes. A plan asks for it several times."""

    @functools.lru_cache(maxsize=16)
    def read(path: Path, version: object, *options: Any) -> Contents[T]:
        return reader(path, *options)

    @functools.wraps(reader)
    def read_if_changed(path: Path, *options: Any) -> Contents[T]:
        stat = path.stat() if path.is_file() else None
        return read(path, stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns), *options)

    return read_if_changed
