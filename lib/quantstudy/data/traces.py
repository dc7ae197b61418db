"""Logs of requests without their text: Mooncake's, Azure's, BurstGPT's, or any table of lengths."""

import functools
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.config.workloads import Workload, WorkloadEntry
from quantstudy.data.arrivals import spread
from quantstudy.data.contents import Contents, read_once
from quantstudy.data.envelopes import unwrapped
from quantstudy.data.numbers import token_count
from quantstudy.data.tables import Row, Table
from quantstudy.data.times import Clock
from quantstudy.errors import BadInputError
from quantstudy.files import parse_json, suffix_of, user_path

_MOONCAKES_BLOCK = 512  # the tokens that one of its `hash_ids` stands for
_BLOCKS = (_MOONCAKES_BLOCK, 16, 32, 64, 128, 256, 1024)
_MOONCAKES_LEAST_GAP = 60  # a mean gap so long is in milliseconds, in any trace that one would replay
_INPUT = (
    *["input length", "input tokens", "contexttokens", "request tokens", "num prefill tokens"],
    *["prompt tokens", "isl"],
)
_OUTPUT = (
    *["output length", "output tokens", "generatedtokens", "response tokens", "num decode tokens"],
    *["completion tokens", "osl"],
)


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
        first = next(map(unwrapped, _table(path).rows()), None) if suffix_of(path) in TABLE_SUFFIXES else None
    except BadInputError:
        return False
    return bool(first and first.find(*_INPUT) and first.find(*_OUTPUT))


def trace_of(workload: Workload | WorkloadEntry) -> Contents[Request]:
    return read_trace(user_path(str(workload.trace)), workload.time_unit, workload.hashed_tokens, workload.time_column)


def hashed_tokens(requests: list[Request]) -> int:
    """How many tokens one of the `hash_ids` stands for, by the lengths over their count."""
    counts = [(request.input_tokens, len(request.hash_ids)) for request in requests[:1000] if request.hash_ids]
    return max(_BLOCKS, key=lambda size: sum(abs(tokens / size - ids) < 1 for tokens, ids in counts))


@read_once
def read_trace(
    path: Path, time_unit: str | None = None, block: int | None = None, time_column: str | None = None
) -> Contents[Request]:
    """The requests in order of time. Rows without tokens in and out, such as failures, count for nothing."""
    table = _table(path)
    clock = Clock(path, time_column, time_unit)
    requests = []
    left_out = 0
    for row in map(unwrapped, table.rows()):
        if request := _request(row):
            requests.append(request)
            clock.note(row)
        else:
            left_out += 1
    if not requests:
        raise BadInputError(f"{path} holds no request with `input_tokens` and `output_tokens`. Add some.")
    if left_out:
        table.notes.append(f"{left_out:,} left out, as failed or without tokens")
    column, seconds = clock.times(functools.partial(_unit_of_format, table, block or hashed_tokens(requests)))
    if column:
        if np.isnan(seconds).any():
            place = clock.places[np.isnan(seconds).argmax()]
            raise BadInputError(f"{place}: this request has no time in `{column}`. Give it one, or remove the row.")
        table.used[column] = None
        table.notes.append(f"the times are those of `{column}`")
        paced = spread(seconds - seconds.min())
        in_order = zip(seconds.argsort(kind="stable").tolist(), (paced - paced[0]).tolist(), strict=True)
        requests = [requests[place]._replace(seconds=due) for place, due in in_order]
    return Contents.of(table, requests, "request")


def mean_rate(requests: list[Request]) -> float | None:
    """Requests a second, if the trace has times."""
    return (len(requests) - 1) / requests[-1].seconds if requests[-1].seconds else None


def _request(row: Row) -> Request | None:
    """A row's request, as yet without its time, or None if it has no tokens in or none out."""
    status = row.fields.get("status code") or row.fields.get("status") or 200
    has_failed = row.fields.get("error") or str(status).lower() not in ("200", "ok", "success")
    is_generation = "messages" in row.fields or "prompt" in row.fields
    if row.get(*_OUTPUT) in (None, "") and (has_failed or not is_generation):
        return None
    hash_ids = row.get("hash ids")
    try:
        if isinstance(hash_ids, str):
            hash_ids = parse_json(hash_ids or "[]", f"{row.place}, in `hash_ids`")
        hashes = [abs(int(number)) for number in hash_ids] if hash_ids else None
    except (ValueError, TypeError, OverflowError):
        raise BadInputError(f"{row.place}: `hash_ids` is not a list of whole numbers. Mend it.") from None
    request = Request(token_count(row, *_INPUT), token_count(row, *_OUTPUT), None, hashes)
    return request if request.input_tokens and request.output_tokens else None


def _unit_of_format(table: Table, block: int, mean_gap: float) -> str | None:
    """The unit of a bare `timestamp`, if the other columns show a known format: BurstGPT's or Mooncake's."""
    if {"request tokens", "response tokens"} <= table.used.keys():
        return "s"
    has_its_blocks = "hash ids" in table.used and block == _MOONCAKES_BLOCK
    has_its_names = {"input length", "output length"} <= table.used.keys()
    return "ms" if has_its_blocks or (has_its_names and mean_gap >= _MOONCAKES_LEAST_GAP) else None


_TIME = re.compile(
    r"(?:timestamp|time|ts|date ?time|date|arriv(?:ed|al)(?: at| time)?|(?:start|request) ?time|created(?: at)?)"
    r"(?: ?[(\[]?(?:in )?(?P<unit>\w+)[)\]]?)?|seconds"
)
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "ns": 1e9, "min": 1 / 60}
_PER_SECOND |= {"sec": 1, "seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9, "minutes": 1 / 60}
_EPOCH_SECONDS = 1e11  # no date is later, so a larger number is in a finer unit


@functools.lru_cache(maxsize=64)
def _time_column(columns: tuple[str, ...]) -> tuple[str, float | None]:
    """The column of times, if there is one, and how many of its unit make a second, if its name says so."""
    named = [(name, found["unit"]) for name in columns if (found := _TIME.fullmatch(name))]
    usable = [(name, _PER_SECOND.get(unit)) for name, unit in named if not unit or unit in _PER_SECOND]
    return min(usable, key=lambda column: (column[0] in ("date", "created"), not column[1]), default=("", None))


def seconds_of(row: Row, time_unit: str | None = None) -> float | None:
    """A time is a date or a number, of seconds unless something says otherwise."""
    name, per_second = _time_column(tuple(row.fields))
    per_second = _PER_SECOND.get(time_unit or "", per_second)
    value: Any = row.get(name) if name else None
    if value in (None, ""):
        return None
    try:
        number = float(re.sub(r",(?!\d{3}$)", ".", str(value)))  # 0,5 has a decimal comma, and 1,250 may not
    except ValueError:
        return _date(value, row.place)
    if not math.isfinite(number):
        raise BadInputError(f"{row.place}: `{value}` is no time. Mend it, or remove the row.")
    if not per_second and number > _EPOCH_SECONDS:
        per_second = next((finer for finer in (1e3, 1e6) if number / finer < _EPOCH_SECONDS), 1e9)
    return number / (per_second or 1)


def _date(value: Any, place: str) -> float:
    try:
        date = datetime.fromisoformat(str(value).strip().replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise BadInputError(f"{place}: `{value}` is no time. Write seconds, or as in 2026-01-31 12:00:00.5.") from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
