"""Single requests that went wrong: both answers, and where they part."""

import os
import re
from typing import Any, NamedTuple

from IPython.display import HTML

from quantstudy.analysis.frames import Results
from quantstudy.report.sections import render
from quantstudy.report.wording import number

_REQUEST_CHARACTERS = 500
_MOST_SCHEMES = 12


class Example(NamedTuple):
    about: str
    request: str
    shared: str  # how both answers begin
    endings: dict[str, tuple[str, str]]  # by scheme: the words at which it parts, and the rest


def worst_requests(
    results: Results, scheme: str | None = None, slice: str | None = None, count: int = 3
) -> HTML | None:
    """For each scheme, first the answers with a fault that the reference's lack, and then those of the largest KL."""
    items = results.items.dropna(subset=["answer", "reference_answer", "kl"])
    items = items[(items["scheme"] != results.reference) & (items["answer"] != items["reference_answer"])]
    if scheme:
        items = items[items["scheme"] == scheme]
    if slice:
        items = items[[slice in names.split("; ") for names in items["slice"]]]
    ranked = items.assign(broke=items["score"] < items["reference_score"]).sort_values(["broke", "kl"], ascending=False)
    examples = {
        name: [_example(row, str(results.reference)) for row in rows.head(count).itertuples()]
        for name, rows in list(ranked.groupby("scheme", sort=False))[:_MOST_SCHEMES]
    }
    return render("examples", examples, results.study.has_private_log) if examples else None


def _example(row: Any, reference: str) -> Example:
    shared = os.path.commonprefix([row.answer, row.reference_answer])  # noqa: RUF071
    shared = re.sub(r"[A-Za-z0-9]+\Z", "", shared)
    answers = {reference: row.reference_answer, row.scheme: row.answer}
    endings = {name: _parting(answer[len(shared) :]) for name, answer in answers.items()}
    about = ", ".join(filter(None, [f"{row.task}, {row.item}", row.slice, f"KL {number(row.kl)}"]))
    request = f"…{row.request[-_REQUEST_CHARACTERS:]}" if len(row.request) > _REQUEST_CHARACTERS else row.request
    return Example(about, request, shared, endings)


def _parting(ending: str) -> tuple[str, str]:
    first = re.match(r"\s*\S{0,12}", ending)
    assert first
    return first[0] or "(ends)", ending[first.end() :]
