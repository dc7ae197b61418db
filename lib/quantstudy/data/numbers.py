"""Counts of tokens, as programs and spreadsheets write them."""

import re

from quantstudy.data.tables import Row
from quantstudy.errors import BadInputError

_MOST_TOKENS = 10**9
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+(\.0+)?")
# 1.000 could be one or a thousand, and a spreadsheet may write 4.1E+03.
_WHOLE = re.compile(r"(\d{1,10})(?:[.,](?:00?|0{4,}))?|(\d(?:\.\d+)?[Ee]\+?0?\d)")


def token_count(row: Row, *names: str) -> int:
    value = row.get(*names)
    if type(value) is int and 0 <= value <= _MOST_TOKENS:
        return value
    text = str(value).strip()
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text.partition(".")[0])
    found = _WHOLE.fullmatch(text)
    count = round(float(found[1] or found[2])) if found else None
    if count is None or count > _MOST_TOKENS:
        problem = f"`{row.find(*names) or names[0]}` is `{text[:40]}`"
        raise BadInputError(f"{row.place}: {problem}, which is no count of tokens. Write digits alone.")
    return count
