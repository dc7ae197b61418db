"""Arrival times give the right rate, or a refusal that names their column."""

import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from quantstudy.data.tables import Row, column_name
from quantstudy.data.traces import Clock
from quantstudy.errors import BadInputError

SECONDS = [2 * step for step in range(60)]
DURATIONS = [round(random.Random(step).uniform(1, 3), 3) for step in range(60)]
START = datetime(2026, 3, 1, 10, tzinfo=UTC)
MIDNIGHT = datetime(2026, 3, 1, 23, 59, tzinfo=UTC)


def dates(form="%Y-%m-%dT%H:%M:%S.%fZ", start=START, seconds=SECONDS):
    return [(start + timedelta(seconds=second)).strftime(form) for second in seconds]


def scaled(unit, start=0, seconds=SECONDS):
    return [(start + second) * unit for second in seconds]


def times_of(columns, time_column=None, time_unit=None):
    clock = Clock(Path("log"), time_column)
    for number, values in enumerate(zip(*columns.values(), strict=True), start=1):
        clock.note(Row(f"log, line {number}", dict(zip(columns, values, strict=True))))
    return clock.times(time_unit)


def assert_read(times, column):
    found, seconds = times
    assert (found, list(seconds - seconds[0])) == (column, pytest.approx(SECONDS, abs=1e-3))


@pytest.mark.parametrize(
    "values",
    [
        dates(),
        dates("%Y-%m-%d %H:%M:%S,123"),
        dates("%Y/%m/%d %H:%M:%S UTC"),
        dates("%-m/%-d/%Y %H:%M:%S"),
        dates("%d.%m.%Y %H:%M:%S", MIDNIGHT.replace(day=12)),
        dates("%m/%d/%Y %H:%M:%S", MIDNIGHT.replace(day=12)),
        [START + timedelta(seconds=second) for second in SECONDS],
        *(scaled(unit, 1_772_359_200) for unit in (1, 1.0, 10**3, 10**6, 10**9)),
    ],
    ids=lambda values: str(values[0]),
)
@pytest.mark.parametrize("name", ["timestamp", "when"])
def test_absolute_times_are_read_under_any_name(name, values):
    assert_read(times_of({"user_id": scaled(3, 600_000_000), name: values}), name)


@pytest.mark.parametrize(("name", "unit"), [("seconds", 1), ("time (ms)", 1000), ("timestampMs", 1000)])
def test_times_from_0_are_read_in_the_unit_that_their_name_gives(name, unit):
    assert_read(times_of({name: scaled(unit)}), name.lower())


@pytest.mark.parametrize("name", ["request_time", "time_ms", "time", "latency", "total_duration", "upstream_time"])
@pytest.mark.parametrize("durations", [DURATIONS, sorted(DURATIONS), scaled(10**9, seconds=DURATIONS)])
def test_a_duration_is_never_taken(name, durations):
    assert_read(times_of({name: durations, "timestamp": dates()}), "timestamp")
    try:
        column = times_of({name: durations})[0]
    except BadInputError as error:
        column = None if "`time_column`" in str(error) else error
    assert column is None


def test_a_requests_start_is_taken_before_its_end():
    ends = dates(seconds=np.add(SECONDS, DURATIONS))
    assert_read(times_of({"endTime": ends, "startTime": dates(), "date": dates("%Y-%m-%d")}), "starttime")
    assert_read(times_of({"response_created_at": ends, "request_created_at": dates()}), "request created at")
    assert_read(times_of({"request_completed_at": ends, "created": dates()}), "created")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"timestamp": scaled(1000)}, "`timestamp` could count seconds, milliseconds"),
        ({"timestamp": scaled(1000.25)}, "`timestamp` could count seconds, milliseconds"),
        ({"ts": scaled(1 / 86_400, 46_082 * 86_400)}, "`ts` could count .* a spreadsheet's days"),
        ({"ts_ms": ["0", "500", "1,250"]}, "line 3: `ts ms` holds no time"),
        ({"ts": ["1.77236E+12"] * 60}, "`ts` holds no time.*all their digits"),
        ({"when": dates("%-m/%-d/%Y %H:%M:%S", MIDNIGHT)}, "line 1: `when` holds no time.*2026-01-31"),
        ({"when": dates("%d.%m.%y %H:%M:%S")}, "line 1: `when` holds no time"),
        ({"ts": dates("%d/%b/%Y:%H:%M:%S +0100")}, "line 1: `ts` holds no time"),
        ({"ts": dates("%Y-%m-%d", MIDNIGHT)}, "line 1: `ts` holds no time"),
        ({"date": dates("%Y-%m-%d", MIDNIGHT), "time": dates("%H:%M:%S", MIDNIGHT)}, "`time` holds no time"),
        ({"time": dates("%H:%M:%S")}, "line 1: `time` holds no time"),
        ({"ts": [*dates()[:-1], "2026-13-45 1"]}, "line 60: `ts` holds no time"),
        ({"when": dates(), "stored": dates(seconds=scaled(0.01))}, "`stored` or `when`.*`time_column`"),
        ({"time_ms": DURATIONS}, "`time ms` could hold arrival times or durations.*`time_column`"),
    ],
)
def test_times_in_doubt_are_refused_by_their_column(columns, message):
    with pytest.raises(BadInputError, match=message):
        times_of(columns)


def test_the_user_settles_a_doubt():
    columns = {"ts": dates(seconds=scaled(9)), "Meta": [{"sent_After": value} for value in scaled(1000)]}
    assert_read(times_of(columns, time_column="meta.sent_after", time_unit="ms"), "meta.sent after")
    with pytest.raises(BadInputError, match=r"in `missing`. Check `time_column`"):
        times_of(columns, time_column="missing")


def test_a_row_may_lack_its_time():
    column, seconds = times_of({"at": [None, *dates(), "n/a"]})
    assert np.isnan(seconds[[0, -1]]).all()
    assert_read((column, seconds[1:-1]), "at")


@pytest.mark.parametrize(("name", "unit"), [("timestamp_sec", 1), ("time (min)", 1 / 60), ("arrival_msec", 1000)])
def test_a_unit_may_be_spelt_in_other_ways(name, unit):
    assert_read(times_of({name: scaled(unit)}), column_name(name))


def test_a_request_time_from_0_is_not_passed_over():
    with pytest.raises(BadInputError, match="could count seconds"):
        times_of({"request_time": SECONDS})
