"""An executed report.ipynb as one HTML file. nbconvert's templates fetch scripts and drop alt text."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import mistune
import nbformat

from quantstudy.errors import BadInputError, writing_in
from quantstudy.files import write_atomically
from quantstudy.report.sections import TEMPLATES, render

_HIDDEN = "not-in-report"
_PLOTTING_ECHO = re.compile(r"\[?<|Text\(")  # what a cell's last matplotlib call returns
# The second is the head of a page from before the first was added.
_MARKS = (b'<meta name="generator" content="quantstudy">', b"style-src 'unsafe-inline'; script-src 'sha256-")


def require_replaceable(path: Path, remedy: str) -> None:
    if path.exists():
        with writing_in(path, remedy), path.open("rb") as file:
            head = file.read(1000)
        if not (head.startswith(b"<!doctype html>") and any(mark in head for mark in _MARKS)):
            raise BadInputError(f"{path} exists, and is not a page that quantstudy wrote. {remedy}")


def write_page(path: Path, page: str, remedy: str) -> None:
    require_replaceable(path, remedy)
    with writing_in(path, remedy):
        write_atomically(path, page)


def render_page(executed: Path, title: str) -> str:
    cells = nbformat.read(executed, as_version=4).cells
    shown = [cell for cell in cells if _HIDDEN not in cell.metadata.get("tags", [])]
    return page_of([part for cell in shown for part in _parts(cell)], title)


def page_of(parts: list[str], title: str) -> str:
    """Returns a whole page of these pieces of HTML. Its policy lets no script run but its own."""
    script = (resources.files("quantstudy.report") / "templates/page.js").read_text()
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = TEMPLATES.get_template("page.html")
    return page.render(title=title, parts=parts, script=script, script_hash=allowed)


def _parts(cell: Any) -> Iterator[str]:
    if cell.cell_type == "markdown":
        yield str(mistune.html(cell.source))
    for output in cell.get("outputs", []):
        if output.get("name") == "stdout":
            yield render("printed", output.text).data
        else:
            yield _richest(output.get("data", {}), output.get("metadata", {}))


def _richest(data: dict[str, str], metadata: dict[str, Any]) -> str:
    """Returns the HTML for the richest of the forms in which a cell shows one value."""
    for kind in ("image/png", "image/jpeg", "image/svg+xml"):
        if kind in data:
            encoded = base64.b64encode(data[kind].encode()).decode() if "svg" in kind else data[kind].strip()
            about = metadata.get(kind, {})
            return render("figure", kind, encoded, about.get("alt", "A plot"), about.get("width")).data
    if "text/html" in data:
        return data["text/html"]
    if "text/markdown" in data:
        return str(mistune.html(data["text/markdown"]))
    text = data.get("text/plain")
    return render("printed", text).data if text and not _PLOTTING_ECHO.match(text) else ""
