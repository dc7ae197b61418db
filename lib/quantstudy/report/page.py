"""An executed report.ipynb as one HTML file. nbconvert's templates fetch scripts and drop alt text."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from jinja2 import Environment, PackageLoader
from nbconvert.filters import markdown2html_mistune

_HIDDEN = "not-in-report"
_PLOTTING_ECHO = re.compile(r"\[?<|Text\(")  # what a cell's last matplotlib call returns


class Part(NamedTuple):
    kind: str
    content: str
    alt: str = ""


def render_page(executed: Path, title: str) -> str:
    cells = [
        cell for cell in nbformat.read(executed, as_version=4).cells if _HIDDEN not in cell.metadata.get("tags", [])
    ]
    templates = Environment(loader=PackageLoader("quantstudy.report"), autoescape=True)
    return templates.get_template("page.html").render(
        title=title, parts=[part for cell in cells for part in _parts(cell)]
    )


def _parts(cell: Any) -> Iterator[Part]:
    if cell.cell_type == "markdown":
        yield Part("html", re.sub(r'<a class="anchor-link".*?</a>', "", markdown2html_mistune(cell.source)))
    for output in cell.get("outputs", []):
        if output.get("name") == "stdout":
            yield Part("text", output.text)
        elif part := _richest(output.get("data", {}), output.get("metadata", {})):
            yield part


def _richest(data: dict[str, str], metadata: dict[str, Any]) -> Part | None:
    for kind in ("image/png", "image/jpeg", "image/svg+xml"):
        if kind in data:
            encoded = base64.b64encode(data[kind].encode()).decode() if "svg" in kind else data[kind].strip()
            return Part(kind, encoded, metadata.get(kind, {}).get("alt", "A plot"))
    if "text/html" in data:
        return Part("html", data["text/html"])
    if "text/markdown" in data:
        return Part("html", markdown2html_mistune(data["text/markdown"]))
    text = data.get("text/plain")
    return Part("text", text) if text and not _PLOTTING_ECHO.match(text) else None
