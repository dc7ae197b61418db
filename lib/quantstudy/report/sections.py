"""The report's prose and tables as HTML. Every name and message is escaped on its way in."""

import shlex
from collections.abc import Sequence
from typing import Any

import pandas as pd
from IPython.display import HTML
from jinja2 import Environment, PackageLoader, StrictUndefined

from quantstudy.analysis.cautions import find_cautions
from quantstudy.analysis.findings import all_findings
from quantstudy.analysis.results import Results
from quantstudy.report import tables
from quantstudy.study.machine import Machine
from quantstudy.study.parameters import BUILTIN

TEMPLATES = Environment(loader=PackageLoader("quantstudy.report"), autoescape=True, undefined=StrictUndefined)


def _render(macro: str, *arguments: Any) -> HTML:
    return HTML(str(getattr(TEMPLATES.get_template("sections.html").module, macro)(*arguments)))


def overview(results: Results) -> HTML:
    counts = results.variants["status"].value_counts().to_dict()
    machine = Machine.model_validate(results.plan["machine"]).describe()
    date = results.run.manifest["created"][:10]
    return _render("overview", results.study["model"], machine, date, counts, all_findings(results))


def table(frame: pd.DataFrame, if_empty: str) -> HTML:
    return _render("note", if_empty) if frame.empty else _render("table", frame)


def or_note(charts: Sequence[Any], why_none: str) -> Sequence[Any]:
    return charts or [_render("note", why_none)]


def speed_tables(results: Results) -> HTML:
    workloads = [
        each
        | {
            "table": tables.speed_table(results, each["name"]),
            "percentiles": {
                label: tables.percentiles_table(results, each["name"], kind)
                for kind, label in [("ttft", "TTFT"), ("tpot", "TPOT"), ("e2el", "End to end")]
            },
        }
        for each in results.study["workloads"]
    ]
    return _render("speed_tables", [each for each in workloads if not each["table"].empty])


def accuracy_details(results: Results) -> HTML:
    uses_builtin = any(task["name"] == BUILTIN for task in results.study["tasks"])
    scores = next(iter(results.scores.values()), None)
    return _render("accuracy", uses_builtin, scores, tables.accuracy_table(results))


def cautions(results: Results) -> HTML:
    notes = [f"{variant['scheme']}: {note}." for variant in results.plan["variants"] for note in variant["notes"]]
    return _render("bullets", list(dict.fromkeys([*find_cautions(results), *results.plan["notes"], *notes])))


def provenance(results: Results) -> HTML:
    schemes = [
        {"scheme": scheme["name"], "what it is": scheme["summary"], "load": scheme["load"]}
        | {"from": f"{scheme['source']['source']} at {scheme['source']['revision'][:12]}"}
        | {
            "calibration": "{samples} × {length} tokens of {source}".format(**given)
            if (given := scheme["calibration"])
            else "–"
        }
        for scheme in results.plan["schemes"]
    ]
    commands = {
        f"{each['scheme']} ({each['mode']})": shlex.join([*map("=".join, each["env"].items()), *each["command"]])
        for each in results.plan["variants"]
        if each["command"]
    }
    return _render("provenance", results.run.manifest["provenance"], results.study, pd.DataFrame(schemes), commands)
