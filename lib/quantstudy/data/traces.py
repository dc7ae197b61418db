"""Traces, which are logs without their text, and the arrival times and busy period of a trace or a log."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pandas.tseries.api import guess_datetime_format
from pydantic import BaseModel

from quantstudy.config.workloads import RequestSource
from quantstudy.data.documents import token_count, unwrapped
from quantstudy.data.tables import Contents, Row, TableFile, column_name, parsed, read_once
from quantstudy.errors import BadInputError
from quantstudy.files import user_path

_MOONCAKES_BLOCK = 512  # the tokens that one of its `hash_ids` stands for
_BLOCKS = (_MOONCAKES_BLOCK, 16, 32, 64, 128, 256, 1024)
_INPUT = (
    *["input length", "input tokens", "contexttokens", "request tokens", "num prefill tokens"],
    *["prompt tokens", "isl"],
)
_OUTPUT = (
    *["output length", "output tokens", "generatedtokens", "response tokens", "num decode tokens"],
    *["completion tokens", "osl"],
)

_PER_SECOND = {
    **dict.fromkeys(["s", "sec", "secs", "seconds"], 1),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], 1e3),
    **dict.fromkeys(["us", "microseconds"], 1e6),
    **dict.fromkeys(["ns", "nanoseconds"], 1e9),
    **dict.fromkeys(["min", "minutes"], 1 / 60),
}
_UNIT = rf"[ (\[]*(?:(?P<unit>{'|'.join(_PER_SECOND)})[)\]]?)?"
_ARRIVAL = re.compile(rf"(@?time ?stamp|ts|date ?time|(arriv(ed|al)|start(ed)?|received|sent) ?(at|time)?){_UNIT}")
_ARRIVAL_OR_DURATION = re.compile(rf"((request )?time|t|offset)?{_UNIT}")
_ANSWERED = re.compile(r"respon|\bend|finish|complet")
_NO_TIME = re.compile(r"duration|latency|seed|hash|tokens|id$")
_DATE = re.compile(r"\d+[/.-]\d\d?[/.-]\d+[T ,]+\d\d?:")
_EPOCH = (946_684_800, 4_102_444_800)  # the years 2000 to 2100, in seconds since 1970
_YEAR = 365 * 86_400
_BUSY_SECONDS = 300
_FEWEST_ARRIVALS = 30  # a shorter run of them says nothing of a rate
_MOST_GAPS = 20_000


class Request(NamedTuple):
    input_tokens: int
    output_tokens: int
    seconds: float | None  # after the first
    hash_ids: list[int] | None  # of its prompt's blocks. Prompts that share a prefix have the same first ones


def trace_of(workload: RequestSource) -> Contents[Request]:
    return read_trace(user_path(str(workload.trace)), workload.time_unit, workload.hashed_tokens, workload.time_column)


def hashed_tokens(requests: list[Request]) -> int:
    """Infers how many tokens one of the `hash_ids` stands for: the block size that fits the most prompts' lengths."""
    counts = [(request.input_tokens, len(request.hash_ids)) for request in requests[:1000] if request.hash_ids]
    return max(_BLOCKS, key=lambda size: sum(abs(tokens / size - ids) < 1 for tokens, ids in counts))


@read_once
def read_trace(
    path: Path, time_unit: str | None = None, block: int | None = None, time_column: str | None = None
) -> Contents[Request]:
    """The requests in order of time. Rows without tokens in and out, such as failures, count for nothing."""
    remedy = "`input_tokens` and `output_tokens`. Add one, in a file that ends in .csv or .jsonl."
    table = TableFile(path, lambda names: names & set(_INPUT) and names & set(_OUTPUT), remedy)
    clock = Clock(path, time_column)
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
    column, seconds = clock.times(time_unit, _unit_of_format(table, block or hashed_tokens(requests)))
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
    hash_ids = parsed(row.get("hash ids")) or []
    if not (isinstance(hash_ids, list) and all(isinstance(number, int) for number in hash_ids)):
        raise BadInputError(f"{row.place}: `hash_ids` is not a list of whole numbers. Mend it.")
    hashes = list(map(abs, hash_ids)) or None
    request = Request(token_count(row, *_INPUT), token_count(row, *_OUTPUT), None, hashes)
    return request if request.input_tokens and request.output_tokens else None


def _unit_of_format(table: TableFile, block: int) -> str | None:
    """Returns the unit of a bare `timestamp`, if the other columns show a known format: BurstGPT's or Mooncake's."""
    if {"request tokens", "response tokens"} <= table.used.keys():
        return "s"
    return "ms" if "hash ids" in table.used and block == _MOONCAKES_BLOCK else None


class Clock:
    """A clock is shown each request of a file, and then reads their arrival times. Its errors quote no value."""

    def __init__(self, path: Path, time_column: str | None = None) -> None:
        self._path = path
        self._chosen = time_column and column_name(time_column)
        self.places: list[str] = []
        self._seen: set[str] = set()
        self._candidates: dict[str, list[Any]] = {self._chosen: []} if self._chosen else {}

    def note(self, row: Row) -> None:
        for name in [] if self._chosen else row.fields.keys() - self._seen:
            if (value := row.fields[name]) not in (None, ""):
                self._seen.add(name)
                if name and not isinstance(value, dict | list) and _may_be_times(name, str(value)):
                    self._candidates[name] = [None] * len(self.places)
        for name, values in self._candidates.items():
            values.append(row.nested(name))
        self.places.append(row.place)

    def times(self, unit: str | None = None, usual_unit: str | None = None) -> tuple[str | None, NDArray]:
        """Returns the column and each request's seconds, or NaN. A known format has a `usual_unit` for `timestamp`."""
        not_of_answers = [name for name in self._candidates if not _ANSWERED.search(name)]
        names = list(filter(_ARRIVAL.fullmatch, self._candidates)) or not_of_answers or list(self._candidates)
        if not names:
            return None, np.full(len(self.places), np.nan)
        if len(names) > 1:
            listed = " or ".join(f"`{name}`" for name in sorted(names))
            raise BadInputError(f"The arrival times in {self._path} could be {listed}. Name one with `time_column`.")
        (name,) = names
        text = pd.Series(self._candidates[name], index=self.places, dtype=object).astype("str").str.strip()
        text = text.where(text.str.contains(r"\d"))  # "n/a" and "-" are no time
        if not text.count():
            raise BadInputError(f"No request in {self._path} has a time in `{name}`. Check `time_column`.")
        has_dates = ":" in text.dropna().iloc[0]
        # A spreadsheet writes a capital E, as in 1.77236E+12, when it has rounded a number.
        values = _dates(text) if has_dates else pd.to_numeric(text.mask(text.str.contains("E")), errors="coerce")
        if (is_unread := text.notna() & ~np.isfinite(values)).any():
            raise BadInputError(
                f"{is_unread.idxmax()}: `{name}` holds no time. Write plain numbers with all their digits, or dates as "
                "in 2026-01-31 12:00:00.5, or name another column with `time_column`."
            )
        seconds = values if has_dates else values / self._per_second(name, values.dropna(), unit, usual_unit)
        return name, seconds.to_numpy(dtype=float)

    def _per_second(self, name: str, numbers: pd.Series, unit: str | None, usual_unit: str | None) -> float:
        """Finds how many of a column's units make a second: by their size if they count from 1970, or else by name."""
        is_named = self._chosen or _ARRIVAL.fullmatch(name)
        for scale in [_PER_SECOND[unit]] if unit else (1, 1e3, 1e6, 1e9):
            # Durations of a few seconds, in nanoseconds, look like times that are spread over decades.
            if (numbers / scale).between(*_EPOCH).all() and (is_named or np.ptp(numbers) / scale < _YEAR):
                return scale
        rises_from_0 = numbers.is_monotonic_increasing and numbers.iloc[0] * len(numbers) < 10 * np.ptp(numbers)
        if not (is_named or rises_from_0 or not numbers.any()):
            raise BadInputError(
                f"{self._path}: `{name}` could hold arrival times or durations. Name the arrival times with "
                "`time_column`, or call this column `duration`."
            )
        named = re.search(rf"(^|\W|time|stamp){_UNIT}$", name)
        unit = unit or (named and named["unit"]) or (usual_unit if name == "timestamp" else None)
        if not unit:
            raise BadInputError(
                f"{self._path}: `{name}` could count seconds, milliseconds or a spreadsheet's days. Write dates, name "
                "the column `timestamp_s` or `timestamp_ms`, or give a trace its `time_unit`."
            )
        return _PER_SECOND[unit]


def _may_be_times(name: str, first_value: str) -> bool:
    is_absolute = _DATE.match(first_value) or re.fullmatch(r"[1-4]\d{9}(\d{3}){0,3}([.,]\d+)?", first_value)
    is_named = _ARRIVAL.fullmatch(name) or _ARRIVAL_OR_DURATION.fullmatch(name)
    return bool(is_named or (is_absolute and len(first_value) < 50 and not _NO_TIME.search(name)))


def _dates(text: pd.Series) -> pd.Series:
    """Reads dates as seconds since 1970. None is read if the order of day and month is in doubt, and matters."""
    text = text.str.removesuffix(" UTC").str.replace(r"(?<=:\d\d),", ".", regex=True)  # as Python's logging writes it
    iso = _seconds(text, "ISO8601")
    if iso.count():
        return iso
    with warnings.catch_warnings(action="ignore"):  # that only one order fits
        forms = {guess_datetime_format(text.dropna().iloc[0], dayfirst) for dayfirst in (False, True)}
    readings = [_seconds(text, form) for form in sorted(filter(None, forms))]
    whole = [reading for reading in readings if reading.count() == text.count()]
    if whole and np.allclose(whole[0].dropna().diff()[1:], whole[-1].dropna().diff()[1:], atol=1e-3):
        return whole[0]
    return iso


def _seconds(text: pd.Series, form: str) -> pd.Series:
    """A date without a time zone is taken as UTC, and one that does not have this form is NaN."""
    dates = pd.to_datetime(text, format=form, utc=True, errors="coerce")
    return (dates.dt.as_unit("us") - pd.Timestamp(0, unit="us", tz="UTC")).dt.total_seconds()


class BusyPeriod(BaseModel):
    began: float
    ended: float
    rate: float
    gaps: list[float]  # between its arrivals, as shares of their mean

    def holds(self, seconds: float | None) -> bool:
        return seconds is not None and self.began <= seconds <= self.ended


def spread(times: ArrayLike) -> NDArray:
    """Sorts arrival times. Equal ones come from a coarse clock, so they are spread over the step that follows."""
    times = np.sort(np.asarray(times, dtype=float))
    gaps = np.diff(times)
    if gaps.all() or not gaps.any():
        return times
    is_tied = np.append(gaps == 0, False) | np.append(False, gaps == 0)
    return np.sort(times + is_tied * gaps[gaps > 0].min() * np.random.default_rng(0).random(len(times)))


def busy_period(times: NDArray) -> BusyPeriod | None:
    """Finds the five minutes with the most requests, or a sparse file's densest thirty. `times` are in order."""
    if len(times) < _FEWEST_ARRIVALS or times[-1] == times[0]:
        return None
    most = int((times.searchsorted(times + _BUSY_SECONDS, side="right") - np.arange(len(times))).max())
    count = max(most, _FEWEST_ARRIVALS)
    spans = times[count - 1 :] - times[: len(times) - count + 1]  # of each `count` arrivals in a row
    first = int(spans.argmin())
    busiest = times[first : first + count]
    seconds = busiest[-1] - busiest[0]
    if times[-1] - times[0] > _BUSY_SECONDS:  # without this, one burst in a quiet file would set the rate
        seconds = max(seconds, _BUSY_SECONDS)
    gaps = np.diff(busiest)[:_MOST_GAPS]
    shares = gaps / gaps.mean() if gaps.any() else np.ones(len(gaps))
    return BusyPeriod(began=busiest[0], ended=busiest[-1], rate=(count - 1) / seconds, gaps=shares.round(4).tolist())
