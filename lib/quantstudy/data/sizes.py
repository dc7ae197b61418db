"""How large a user's table is once unpacked. What is past a limit is refused here, before any row is parsed."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.data.json_values import MOST_ROW_BYTES, row_too_long
from quantstudy.errors import BadInputError
from quantstudy.files import open_bytes, suffix_of
from quantstudy.units import GB, MB, format_bytes

MOST_ROWS = 10**7
MOST_TABLE_BYTES = 20 * GB
MOST_SHEET_BYTES = 200 * MB  # of a workbook's XML, which is slow to read
_MOST_EXPANSION = 1000  # beyond the first 100 MB. Logs whose prompts repeat reach a few hundred
_BATCH_BYTES = 500 * MB


class Size(NamedTuple):
    bytes: int
    rows: int


def unpacked_bytes(path: Path) -> int:
    suffix = suffix_of(path)
    parts = {".parquet": _parquet_sizes, ".xlsx": _workbook_sizes}.get(suffix, _text_sizes)
    total = Size(0, 0)
    try:
        on_disk = path.stat().st_size
        most = MOST_SHEET_BYTES if suffix == ".xlsx" else min(MOST_TABLE_BYTES, 100 * MB + _MOST_EXPANSION * on_disk)
        for part in [Size(on_disk, 0)] if on_disk > most else parts(path):
            total = Size(total.bytes + part.bytes, total.rows + part.rows)
            if total.bytes > most:
                raise _past(path, f"{format_bytes(most)} once unpacked")
            if total.rows > MOST_ROWS and suffix != ".json":  # whose items may take many lines
                raise _past(path, f"{MOST_ROWS:,} rows")
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror or error}. Check the path and the file.") from None
    return total.bytes


def _past(path: Path, limit: str) -> BadInputError:
    return BadInputError(f"{path} holds more than {limit}, the limit for such a file. Save a part of it, as JSONL.")


def _text_sizes(path: Path) -> Iterator[Size]:
    with open_bytes(path) as file:
        while chunk := file.read(MB):
            yield Size(len(chunk), chunk.count(b"\n"))


def _workbook_sizes(path: Path) -> Iterator[Size]:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as workbook:  # its reader names that fault
        yield Size(sum(member.file_size for member in workbook.infolist() if member.filename.endswith(".xml")), 0)


def _parquet_sizes(path: Path) -> Iterator[Size]:
    return (Size(batch.nbytes, batch.num_rows) for batch in parquet_batches(path))


def _dictionary_bytes(column: Any) -> int:
    """About the size of the values that a column stores once and may repeat."""
    packed = column.data_page_offset - column.dictionary_page_offset if column.has_dictionary_page else 0
    return column.total_uncompressed_size * packed // max(1, column.total_compressed_size)


def parquet_batches(path: Path) -> Iterator[Any]:
    """In batches that fit in memory even if one value, stored once, stands in every row."""
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        largest = 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            columns = list(map(group.column, range(group.num_columns)))
            group_bytes = sum(max(column.total_uncompressed_size, column.num_values) for column in columns)
            if group_bytes > MOST_ROW_BYTES * group.num_rows:
                raise row_too_long(str(path))
            largest = max(largest, sum(map(_dictionary_bytes, columns)))
        yield from file.iter_batches(min(1000, max(4, _BATCH_BYTES // largest)))
    except ArrowException as error:
        raise BadInputError(f"{path} cannot be read as a Parquet file ({error}). Write it again.") from None
