"""Logs of requests without their text: Mooncake's, Azure's, BurstGPT's, or any table of lengths."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.config.workloads import Workload, WorkloadEntry
from quantstudy.data.contents import Contents, read_once
from quantstudy.data.envelopes import unwrapped
from quantstudy.data.tables import Row, Table, token_count
from quantstudy.data.times import Clock, spread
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
