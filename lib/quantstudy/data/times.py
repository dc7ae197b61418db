"""When the requests of a log or a trace arrived: which column says so, in what unit, and their busy period.

No message quotes a value, since a log is private.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from quantstudy.data.tables import Row, column_name
from quantstudy.errors import BadInputError

_PER_SECOND = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e3, "milliseconds": 1e3, "us": 1e6, "µs": 1e6}
_PER_SECOND |= {"microseconds": 1e6, "ns": 1e9, "nanoseconds": 1e9, "min": 1 / 60, "minutes": 1 / 60}
_UNIT = re.compile(rf"[(\[]?(?:\b|(?<=time)|(?<=stamp))(?:in )?({'|'.join(_PER_SECOND)})[)\]]?$")

# What a name says, without its unit. Any other column counts only if it holds dates, or numbers since 1970.
_ARRIVAL = re.compile(r"@?time ?stamp|ts|date ?time|date|(arriv(ed|al)|start(ed)?|created|received|sent) ?(at|time)?")
_ARRIVAL_OR_DURATION = ("time", "t", "")  # the last is a unit alone, such as `seconds`
_OF_TIME = re.compile(r"time|arriv|offset|elapsed| at$")
_NEVER = re.compile(r"duration|latency|seed|hash|tokens|id$")

_DATE = r"\d[/.-]\d\d?[/.-]\d|\d{8}T\d|\d[ /-][A-Za-z]{3,9}[ /-]\d\d|[A-Za-z]{3} +\d.* \d{4}"
_YEAR_LAST = r"^(\d\d?)[/.-](\d\d?)[/.-](?:20)?(\d\d)\b,?"
_EPOCH = (946_684_800, 4_102_444_800)  # the years 2000 to 2100, in seconds since 1970
_SERIAL_DAYS = (36_526, 73_051)  # those years, as a spreadsheet counts them
_DAY = 86_400
_LONGEST_ANSWER = 600  # seconds by which the start and the end of one request may differ
_BUSY_SECONDS = 300
_FEWEST_ARRIVALS = 30  # a shorter run of them says nothing of a rate
_MOST_GAPS = 20_000

UnitByGap = Callable[[float], str | None]


class Times(NamedTuple):
    column: str | None
    seconds: NDArray  # for each noted row, and NaN where it has none


class Clock:
    """A clock is shown each request of a file, and then finds their arrival times by the columns' whole content."""

    def __init__(self, path: Path, time_column: str | None = None, time_unit: str | None = None) -> None:
        self._path = path
        self._chosen = time_column and column_name(time_column)
        self._unit = time_unit
        self.places: list[str] = []
        self._seen: set[str] = set()
        self._candidates: dict[str, list[Any]] = {self._chosen: []} if self._chosen else {}

    def note(self, row: Row) -> None:
        if not self._chosen:
            for name in row.fields.keys() - self._seen:
                self._consider(name, row.fields[name])
        for name, values in self._candidates.items():
            values.append(row.fields[name] if name in row.fields else row.nested(name))
        self.places.append(row.place)

    def _consider(self, name: str, value: Any) -> None:
        """A column's name or its first value makes it a candidate."""
        if value in (None, ""):
            return
        self._seen.add(name)
        text = "" if isinstance(value, dict | list) else str(value)
        is_absolute = len(text) < 50 and re.search(rf"{_DATE}|^[1-4](\d{{9}}|\d{{4}}[.,])", text)
        if isinstance(value, dict) and "." not in name:
            for key, inner in value.items():
                self._consider(f"{name}.{column_name(key)}", inner)
        elif text and not _NEVER.search(name) and (is_absolute or _is_named_as_times(name) or _OF_TIME.search(name)):
            self._candidates[name] = [None] * len(self.places)

    def times(self, unit_by_gap: UnitByGap = lambda gap: None) -> Times:
        """The arrival times. A known format's `unit_by_gap` gives the unit of a bare `timestamp`, by its mean gap."""
        found = {}
        doubts = {}
        for name in sorted(self._candidates):
            values = pd.Series(self._candidates[name], index=self.places, dtype=object, name=name)
            try:
                seconds = self._seconds(values, unit_by_gap)
            except BadInputError as error:
                doubts[name] = error
                continue
            if seconds is not None:
                found[name] = seconds.reset_index(drop=True)
        for name, doubt in doubts.items():
            if not found or (_ARRIVAL.fullmatch(_stem(name)) and not any(map(_is_named_as_times, found))):
                raise doubt
        if not found:
            return Times(None, np.full(len(self.places), np.nan))
        column = self._earliest(found)
        return Times(column, found[column].to_numpy(dtype=float))

    def _earliest(self, columns: dict[str, pd.Series]) -> str:
        """The first of several columns that tell the same story, such as a request's start and its end."""
        finest = max(columns.values(), key=pd.Series.nunique)
        lags = {name: (seconds - finest).dropna() for name, seconds in columns.items()}
        # A lag may be a time zone, which is constant, or the time of an answer, which does not grow with the file.
        drifts = [abs(lag.tail(len(lag) // 2).median() - lag.head(len(lag) // 2).median()) for lag in lags.values()]
        scatters = [(lag - lag.median()).abs().median() for lag in lags.values()]
        if not (np.max(drifts) < max(10, np.ptp(finest.dropna()) / 20) and np.max(scatters) < _LONGEST_ANSWER):
            names = " or ".join(f"`{name}`" for name in columns)
            raise BadInputError(f"The arrival times in {self._path} could be {names}. Name one with `time_column`.")
        fine = [name for name, seconds in columns.items() if 2 * seconds.nunique() >= finest.nunique()]
        return min(fine, key=lambda name: lags[name].median())

    def _seconds(self, values: pd.Series, unit_by_gap: UnitByGap) -> pd.Series | None:
        """A column in seconds, or None if it holds no arrival times. One that may hold them, unclearly, is refused."""
        name = str(values.name)
        text = values.astype("str").str.strip()
        text = text.where(text.str.contains(r"\d"))  # "n/a" and "-" are no time
        if text.str.fullmatch(r"1[.,]\d{1,5}E\+(09|1\d)").any():
            raise self._refusal(name, "was rounded by a spreadsheet. Save it with all its digits")
        if self._chosen and not text.count():
            raise BadInputError(f"No request in {self._path} has a time in `{name}`. Check `time_column`.")
        if text.nunique() < 2:
            return None
        has_dates = text.dropna().head(100).str.contains(_DATE).any()
        parsed = self._dates(text) if has_dates else _numbers(text)
        is_unread = text.notna() & ~np.isfinite(parsed)
        if is_unread.any():
            if not (self._chosen or _is_named_as_times(name) or (has_dates and is_unread.mean() < 0.5)):
                return None
            raise BadInputError(
                f"{is_unread.idxmax()}: `{name}` holds no time. Write plain numbers or dates as in "
                "2026-01-31 12:00:00.5, or name another column with `time_column`."
            )
        seconds = parsed if has_dates else self._in_seconds(parsed, unit_by_gap)
        if seconds is None or self._chosen:
            return seconds
        is_too_long = seconds.max() - seconds.min() > 360 * _DAY
        if not (is_too_long or (has_dates and (seconds.dropna() % _DAY == 0).all())):
            return seconds
        if _is_named_as_times(name):
            raise self._refusal(name, "has only days, or spans a year. Name the arrival times with `time_column`")
        return None

    def _dates(self, text: pd.Series) -> pd.Series:
        """Dates in seconds. Where the year comes last, day and month are read both ways."""
        text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)  # as Python's logging writes a fraction
        text = text.str.replace(r"(/\d{4}):", r"\1 ", regex=True)  # as web servers join date and time
        if not text.str.match(_YEAR_LAST).any():
            return _parse_dates(text)
        readings = [
            _parse_dates(text.str.replace(_YEAR_LAST, order, regex=True)) for order in (r"20\3-\1-\2", r"20\3-\2-\1")
        ]
        best, other = sorted(readings, key=pd.Series.count, reverse=True)
        if best.count() == other.count() and (best - other).round().nunique() > 1:
            raise self._refusal(str(text.name), "could have the day or the month first. Write dates as in 2026-01-31")
        return best

    def _in_seconds(self, numbers: pd.Series, unit_by_gap: UnitByGap) -> pd.Series | None:
        name = str(numbers.name)
        named = _UNIT.search(name)
        unit = self._unit or (named and named[1])
        known = numbers.dropna()
        scales = [_PER_SECOND[unit]] if unit else [1, 1e3, 1e6, 1e9]
        since_1970 = np.select([(numbers / scale).between(*_EPOCH) for scale in scales], scales, np.nan)
        if np.isfinite(since_1970).sum() == len(known):
            return numbers / since_1970
        span = known.max() - known.min()
        if not unit and known.between(*_SERIAL_DAYS).all() and span < 366 and (known % 1).any():
            raise self._refusal(name, "looks like a spreadsheet's days. Format them as dates, with their seconds")
        if not (self._chosen or _ARRIVAL.fullmatch(_stem(name))):
            # Arrival times rise from about 0 down the file, and durations do not.
            is_ordered = abs(np.corrcoef(known.rank(), range(len(known)))[0, 1]) > 0.9 if span else False
            if not (_is_named_as_times(name) or (is_ordered and _OF_TIME.search(name))):
                return None
            if not (_is_named_as_times(name) and is_ordered and known.min() < 10 * span / len(known)):
                remedy = "Name the arrival times with `time_column`, or call this column `duration`"
                raise self._refusal(name, f"could hold arrival times or durations. {remedy}")
        if not unit and (known % 1).any() and known.drop_duplicates().sort_values().diff().median() <= 2:
            unit = "s"  # as milliseconds, these would be over 500 requests a second
        if not unit and name == "timestamp":
            unit = unit_by_gap(span / (len(known) - 1))
        if not unit:
            remedy = "Name the column `timestamp_s` or `timestamp_ms`, or give a trace its `time_unit`"
            raise self._refusal(name, f"could count seconds or milliseconds. {remedy}")
        return numbers / _PER_SECOND[unit]

    def _refusal(self, column: str, problem: str) -> BadInputError:
        return BadInputError(f"{self._path}: `{column}` {problem}.")


def _stem(name: str) -> str:
    return _UNIT.sub("", name.rpartition(".")[2]).strip()


def _is_named_as_times(name: str) -> bool:
    return _stem(name) in _ARRIVAL_OR_DURATION or bool(_ARRIVAL.fullmatch(_stem(name)))


def _numbers(text: pd.Series) -> pd.Series:
    if text.str.fullmatch(r"\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+").any():  # 0,5 has a decimal comma, and 1,250 may not
        text = text.str.replace(",", ".")
    elif text.dropna().str.fullmatch(r"0|[1-9]\d{0,2}(\.\d{3})?").all() and text.str.fullmatch(r"\d+").any():
        text = text.mask(text.str.contains(r"\.\d\d0"))  # beside 500, a 1.250 may have a thousands point
    return text.where(text.str.fullmatch(r"[+-]?\d*\.?\d+([Ee][+-]?\d+)?")).astype(float)


def _parse_dates(text: pd.Series) -> pd.Series:
    """Dates in seconds since 1970. A date without a time zone is taken as UTC."""
    dates = pd.to_datetime(text.str.removesuffix(" UTC"), format="ISO8601", utc=True, errors="coerce")
    if dates.count() < text.count() and not text.str.fullmatch(r"[\d\s:.-]+").any():  # such as 1 Mar 2026 9:00 PM
        dates = pd.to_datetime(text.where(text.str.contains(_DATE)), format="mixed", utc=True, errors="coerce")
    return (dates.dt.as_unit("us") - pd.Timestamp(0, unit="us", tz="UTC")).dt.total_seconds()


class BusyPeriod(BaseModel):
    began: float
    ended: float
    rate: float
    gaps: list[float]  # between its arrivals, as shares of their mean

    def holds(self, seconds: float | None) -> bool:
        return seconds is not None and self.began <= seconds <= self.ended


def spread(times: ArrayLike) -> NDArray:
    """The times in order. Equal ones come from a coarse clock, so they are spread over the step that follows."""
    times = np.sort(np.asarray(times, dtype=float))
    gaps = np.diff(times)
    if gaps.all() or not gaps.any():
        return times
    is_tied = np.append(gaps == 0, False) | np.append(False, gaps == 0)
    return np.sort(times + is_tied * gaps[gaps > 0].min() * np.random.default_rng(0).random(len(times)))


def busy_period(times: NDArray) -> BusyPeriod | None:
    """The five minutes with the most requests, or a sparse file's densest thirty. `times` are in order."""
    if len(times) < _FEWEST_ARRIVALS or times[-1] == times[0]:
        return None
    most = int((times.searchsorted(times + _BUSY_SECONDS, side="right") - np.arange(len(times))).max())
    count = max(most, _FEWEST_ARRIVALS)
    first = int((times[count - 1 :] - times[: len(times) - count + 1]).argmin())
    busiest = times[first : first + count]
    seconds = busiest[-1] - busiest[0]
    if times[-1] - times[0] > _BUSY_SECONDS:  # or one burst in a quiet file would set the rate
        seconds = max(seconds, _BUSY_SECONDS)
    gaps = np.diff(busiest)[:_MOST_GAPS]
    shares = gaps / gaps.mean() if gaps.any() else np.ones(len(gaps))
    return BusyPeriod(began=busiest[0], ended=busiest[-1], rate=(count - 1) / seconds, gaps=shares.round(4).tolist())
