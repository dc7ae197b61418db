"""The index of a folder of published runs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import decide
from quantstudy.errors import BadInputError
from quantstudy.files import write_atomically
from quantstudy.report.advice import advise
from quantstudy.report.evidence import describe_budget
from quantstudy.report.page import Part, page_of, require_replaceable
from quantstudy.report.sections import render
from quantstudy.report.wording import name_some
from quantstudy.runs.folder import INDEX, MANIFEST

_TITLE = "Published studies"


def check_index(reports: Path) -> None:
    index = reports / INDEX
    require_replaceable(index, "Choose another --to.")
    if index.exists() and f"<title>{_TITLE}</title>".encode() not in index.read_bytes():
        raise BadInputError(f"{index} is not an index of studies, and would be replaced. Choose another --to.")


def write_index(reports: Path) -> None:
    """Lists the runs, newest first. One whose advice differs from a newer one's on its model says what differs."""
    runs = []
    for manifest in reports.glob(f"[!.]*/{MANIFEST}"):
        with contextlib.suppress(BadInputError):  # a folder of the user's own
            runs.append(Results(manifest.parent))
    runs.sort(key=lambda results: results.run.manifest.created, reverse=True)
    entries = []
    for results in runs:
        verdict = decide(results, results.study.accuracy_budget)
        date = results.run.manifest.created[:10]
        newest = next(other for other in runs if other.study.model == results.study.model)
        entries.append(
            {
                "folder": results.run.folder.name,
                "model": results.study.model,
                "about": f"{results.machine.describe()} · {date} · {len(results.measured)} variants measured",
                "advice": [f"{advice.goal}: {advice.headline}." for advice in advise(results, verdict)],
                "budget": describe_budget(results, verdict),
                "why": _why_advice_differs(results, newest),
            }
        )
    write_atomically(reports / INDEX, page_of([Part("html", render("index", entries).data)], _TITLE))


def _why_advice_differs(results: Results, other: Results) -> str:
    ours, theirs = _picks(results), _picks(other)
    if all(ours[goal] == theirs[goal] for goal in ours.keys() & theirs.keys()):
        return ""
    reasons = "; ".join(_differences(results, other)) or "it was measured at another time, with the same settings"
    return f"Its advice differs from that of {other.run.folder.name}, on the same model: {reasons}."


def _picks(results: Results) -> dict[str, object]:
    return {pick.contest.goal: pick.best for pick in decide(results, results.study.accuracy_budget).picks}


def _differences(results: Results, other: Results) -> Iterator[str]:
    if results.machine.hardware != other.machine.hardware:
        yield f"it ran on {results.machine.describe()}, and that one on {other.machine.describe()}"
    ours, theirs = _budget(results), _budget(other)
    if ours != theirs:
        yield f"its accuracy budget is {ours}, and that one's is {theirs}"
    elif results.study.tasks != other.study.tasks:
        yield "it has other tasks"
    if untried := [name for name in other.candidates if name not in results.candidates]:
        yield f"it did not try {name_some(untried)}"
    if only_here := [name for name in results.candidates if name not in other.candidates]:
        yield f"it alone tried {name_some(only_here)}"
    if {key.mode for key in results.measured} != {key.mode for key in other.measured}:
        yield "it has other modes"
    if [load.describe() for load in results.workloads] != [load.describe() for load in other.workloads]:
        yield "it has other workloads"


def _budget(results: Results) -> str:
    budget = results.study.accuracy_budget
    return budget.describe() if budget and results.study.tasks else "none"
