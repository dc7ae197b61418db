"""A workbook's cells as its sheet shows them: 15%, 2026-03-01 and 02134, and not 0.15, a time and 2134."""

import re
from datetime import datetime, time
from typing import Any

_NUMBER_FORMAT = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#0,]*0|#[#,]*)(?:\.(?P<decimals>[0#]+))?(?P<after>[^#0?]*)")
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "m": "%-m", "dd": "%d", "d": "%-d"}
_SHORT_DATE = "mm-dd-yy"  # how a file stores "as this computer writes dates"


def shown(cell: Any) -> Any:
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
