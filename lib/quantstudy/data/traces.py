"""Logs of requests without their text: Mooncake's, Azure's, BurstGPT's, or any table of lengths."""

import itertools
import json
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.data.contents import Contents, read_once
from quantstudy.data.tables import Row, Table
from quantstudy.errors import BadInputError

HASHED_BLOCK_TOKENS = 512  # what one of Mooncake's `hash_ids` stands for

_SPREADSHEET_DAYS = (36_526, 73_051)  # the years 2000 to 2100
_MOST_ROWS = 200_000
_INPUT = (
    "input length",
    "input tokens",
    "contexttokens",
    "request tokens",
    "num prefill tokens",
    "prompt tokens",
    "isl",
)
_OUTPUT = (
    *["output length", "output tokens", "generatedtokens", "response tokens", "num decode tokens"],
    *["completion tokens", "osl"],
)
_MILLISECONDS = ("timestamp ms", "time ms")
_TIME = ("timestamp", "time", "arrived at", "arrival time", "seconds")


class Request(NamedTuple):
    input_tokens: int
    output_tokens: int
    seconds: float | None  # after the first
    hash_ids: list[int] | None  # of its prompt's blocks. Prompts that share a prefix have the same first ones


def _table(path: Path) -> Table:
    remedy = "`input_tokens` and `output_tokens`. Add one, in a file that ends in .csv or .jsonl."
    return Table(path, lambda names: names & set(_INPUT) and names & set(_OUTPUT), remedy)


def looks_like_trace(path: Path) -> bool:
    try:
        first = next(_table(path).rows(), None) if path.suffix.lower() in TABLE_SUFFIXES else None
    except BadInputError:
        return False
    return bool(first and first.find(*_INPUT) and first.find(*_OUTPUT))


@read_once
def read_trace(path: Path) -> Contents[Request]:
    """The first requests in order of time, without those that failed and have no tokens."""
    table = _table(path)
    requests = [_request(row) for row in itertools.islice(table.rows(), _MOST_ROWS)]
    requests = [request for request in requests if request.input_tokens and request.output_tokens]
    if not requests:
        raise BadInputError(f"{path} holds no request with tokens in and out. Add some, or name another file.")
    times = [request.seconds for request in requests if request.seconds is not None]
    if times and len(times) < len(requests):
        raise BadInputError(f"Only some requests in {path} have a time. Give each one, or remove the column.")
    start = min(times, default=0)
    if start % 1 and _SPREADSHEET_DAYS[0] < start < _SPREADSHEET_DAYS[1] and max(times) - start < 31:
        raise BadInputError(f"The times in {path} look like a spreadsheet's days. Format them as dates, or start at 0.")
    has_pace = max(times, default=0) > start
    timed = [request._replace(seconds=(request.seconds or 0) - start if has_pace else None) for request in requests]
    return Contents.of(table, sorted(timed, key=lambda request: request.seconds or 0), "request")


def mean_rate(requests: list[Request]) -> float | None:
    """Requests a second, if the trace has times."""
    return (len(requests) - 1) / requests[-1].seconds if requests[-1].seconds else None


def _request(row: Row) -> Request:
    hash_ids = row.get("hash ids")
    try:
        if isinstance(hash_ids, str):
            hash_ids = json.loads(hash_ids or "[]")
        hashes = [abs(int(number)) for number in hash_ids] if hash_ids else None
    except (ValueError, TypeError):
        raise BadInputError(f"{row.place}: `hash_ids` is not a list of whole numbers. Mend it.") from None
    return Request(_count(row, _INPUT), _count(row, _OUTPUT), _seconds(row), hashes)


def _count(row: Row, names: tuple[str, ...]) -> int:
    value = row.get(*names)
    digits = str(value).strip()
    if not re.fullmatch(r"\d+(\.0)?|\d(\.\d+)?[Ee]\+?0?\d", digits):  # a spreadsheet may write 4.1E+03
        problem = f"`{row.find(*names) or names[1]}` is `{value}`"
        raise BadInputError(f"{row.place}: {problem}, which is no count of tokens. Write digits alone.")
    return round(float(digits))


def _seconds(row: Row) -> float | None:
    """A time is a date or a number of seconds. Mooncake's files, known by their `hash_ids`, count milliseconds."""
    name = row.find(*_MILLISECONDS, *_TIME)
    value: Any = row.fields[name] if name else None
    if value in (None, ""):
        return None
    try:
        number = float(re.sub(r",(?!\d{3}$)", ".", str(value)))  # 0,5 has a decimal comma, and 1,250 may not
    except ValueError:
        return _date(value, row.place)
    if not math.isfinite(number):
        raise BadInputError(f"{row.place}: `{value}` is no time. Mend it, or remove the row.")
    is_mooncake = name == "timestamp" and "hash ids" in row.fields
    is_epoch_in_milliseconds = number > 1e11
    return number / 1000 if is_mooncake or name in _MILLISECONDS or is_epoch_in_milliseconds else number


def _date(value: Any, place: str) -> float:
    try:
        date = datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise BadInputError(f"{place}: `{value}` is no time. Write seconds, or as in 2026-01-31 12:00:00.5.") from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
