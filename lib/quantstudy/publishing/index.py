"""The index of a folder of published runs."""

import contextlib
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import decide
from quantstudy.errors import BadInputError
from quantstudy.files import write_atomically
from quantstudy.report.advice import advise
from quantstudy.report.evidence import describe_budget
from quantstudy.report.page import Part, page_of, require_replaceable
from quantstudy.report.sections import render
from quantstudy.runs.folder import INDEX, MANIFEST

_TITLE = "Published studies"


def check_index(reports: Path) -> None:
    index = reports / INDEX
    require_replaceable(index, "Choose another --to.")
    if index.exists() and f"<title>{_TITLE}</title>".encode() not in index.read_bytes():
        raise BadInputError(f"{index} is not an index of studies, and would be replaced. Choose another --to.")


def write_index(reports: Path) -> None:
    """Lists the runs, newest first."""
    runs = []
    for manifest in reports.glob(f"[!.]*/{MANIFEST}"):
        with contextlib.suppress(BadInputError):  # a folder of the user's own
            runs.append(Results(manifest.parent))
    runs.sort(key=lambda results: results.run.manifest.created, reverse=True)
    entries = []
    for results in runs:
        verdict = decide(results, results.study.accuracy_budget)
        date = results.run.manifest.created[:10]
        entries.append(
            {
                "folder": results.run.folder.name,
                "model": results.study.model,
                "about": f"{results.machine.describe()} · {date} · {len(results.measured)} variants measured",
                "advice": [f"{advice.goal}: {advice.headline}." for advice in advise(results, verdict)],
                "budget": describe_budget(results, verdict),
            }
        )
    write_atomically(reports / INDEX, page_of([Part("html", render("index", entries).data)], _TITLE))
