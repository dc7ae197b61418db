"""This module makes the report's prose and tables into HTML. Every name and message is escaped on its way in."""

import base64
import os
import shlex
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd
from IPython.display import HTML, display
from jinja2 import Environment, PackageLoader, StrictUndefined

from quantstudy.analysis.closeness import BEHAVIOURS
from quantstudy.analysis.decision import Decision
from quantstudy.analysis.frames import Results
from quantstudy.errors import BadInputError, suggest
from quantstudy.paths import COMMAND
from quantstudy.planning.study_file import study_text
from quantstudy.report.advice import Advice, describe_calibration, describe_scheme, not_tested, worst_slice_of
from quantstudy.report.cautions import Pressing, about_drift, find_cautions
from quantstudy.report.chart import Chart
from quantstudy.report.deploying import lm_eval_commands, measured, run_name, server_of, serving_steps
from quantstudy.report.next_step import next_step
from quantstudy.report.plots import gain_chart
from quantstudy.report.summary import csv_files, requests_csv, verdict_json
from quantstudy.report.wording import name_some, number

_REQUEST_CHARACTERS = 500

TEMPLATES = Environment(loader=PackageLoader("quantstudy.report"), autoescape=True, undefined=StrictUndefined)


def render(macro: str, *arguments: Any) -> HTML:
    return HTML(str(getattr(TEMPLATES.get_template("sections.html").module, macro)(*arguments)))


def section(
    topic: str, *contents: Any, finding: str = "", about: str = "", if_empty: str = "", folded: bool = False
) -> None:
    """Shows charts, tables, folded tables (a mapping) and HTML under a finding; by default, the first chart's title.

    With nothing to show, the section is left out or says `if_empty`. A folded one shows only its finding at first.
    """
    items = [item for content in contents for item in _displayable(content)]
    if items and not finding and isinstance(items[0], Chart):
        finding = items[0].untitled().title
    if not items:
        finding, about = if_empty, ""
    if not (items or finding):
        return
    if all(isinstance(item, Chart | HTML) for item in items):
        parts = [(render("picture", item) if isinstance(item, Chart) else item).data for item in items]
        is_one_chart = len(items) == 1 and isinstance(items[0], Chart)
        display(render("section", topic, finding or topic, parts, folded and items, about, is_one_chart))
    else:  # such as a figure of the user's own
        display(render("heading", topic, finding or topic, about), *items)


def _displayable(content: Any) -> list[Any]:
    if isinstance(content, pd.DataFrame):
        return [] if content.empty else [render("table", content)]
    if isinstance(content, Mapping):
        return [render("folded", caption, frame) for caption, frame in content.items() if not frame.empty]
    if isinstance(content, list):
        return content
    return [content] if content else []


def overview(results: Results) -> HTML:
    counts = results.variants["status"].value_counts().to_dict()
    manifest = results.run.manifest
    about = [results.study.model, results.machine.describe(), manifest.created[:10], counts, results.reference]
    return render("overview", *about, results.is_finished, bool(manifest.published_as))


def first_screen(results: Results) -> HTML:
    """Shows the pick for the goal that matters most: its gain, size, accuracy and cost, its command, and one chart."""
    advice = Advice(results)
    if not (lead := advice.lead):
        return HTML("")
    command = serving_steps(results, lead.pick.best) if lead.pick.best else None
    facts = dict(lead.facts)
    if untested := not_tested(results):
        facts["Not tested"] = f"{'; '.join(untested)}."
    if pressing := [caution for caution in find_cautions(results) if isinstance(caution, Pressing)]:
        facts["Caution"] = " ".join(pressing)
    return render("decision", lead, facts, command, gain_chart(results, lead.pick), next_step(results))


def verdict(results: Results, decision: Decision | None = None) -> HTML:
    """Shows a card for each goal, by the run's decision or by another."""
    advice = Advice(results, decision)
    schemes = results.plan.ready_schemes
    legend = {each.name: (describe_scheme(results, each.name), describe_calibration(each)) for each in schemes}
    return render("verdict", advice.goals, advice.budget, advice.rejections, legend)


def deployment(results: Results) -> HTML | None:
    """The commands that serve the verdict's picks and, after them, the other variants."""
    chosen = list(dict.fromkeys(pick.best for pick in results.decision.picks if pick.best))
    others = [key for key in results.candidates if key not in chosen]
    if not chosen and not others:
        return None
    commands = [[serving_steps(results, key) for key in keys] for keys in (chosen, others)]
    return render("deployment", *commands, server_of(results, [*chosen, *others][0]).differences)


def accuracy_notes(results: Results) -> HTML | None:
    uses_builtin = any(task.is_builtin for task in results.plan.tasks)
    scores = next(iter(results.scores.values()), None)
    return render("accuracy", uses_builtin, scores, results.study.seed) if results.leading_metrics() else None


def lm_eval_notes(results: Results) -> HTML | None:
    commands = lm_eval_commands(results)
    return render("lm_eval", commands) if commands else None


def resource_notes(results: Results) -> HTML | None:
    note = "Energy needs a counter to read (NVML, or RAPL, which often needs root), and cost needs `price_per_hour`."
    lacks_both = not {"energy_per_output_token", "cost_per_million_output_tokens"} & set(results.figures["metric"])
    return render("note", note) if results.blocks and lacks_both else None


def cautions(results: Results) -> list[str]:
    noted: dict[str, dict[str, None]] = defaultdict(dict)
    for variant in results.plan.variants:
        for note in variant.notes:
            noted[note][variant.scheme] = None
    notes = [f"{name_some(list(schemes), 8)}: {note}." for note, schemes in noted.items()]
    return list(dict.fromkeys([*find_cautions(results), *results.plan.notes, *notes]))


def drift_note(results: Results) -> HTML | None:
    """Repeats the caution about the machine's speed, for a table whose times and speedups it sets apart."""
    return render("note", note) if (note := " ".join(about_drift(results))) else None


def bullets(items: list[str]) -> HTML | None:
    return render("bullets", items) if items else None


def definitions() -> HTML:
    return render("definitions")


def provenance(results: Results) -> HTML:
    commands = {str(variant.key): measured(results, variant.key) for variant in results.plan.variants if variant.server}
    study = study_text(results.run)
    texts = csv_files(results) | requests_csv(results) | {"verdict.json": verdict_json(results), "study.yaml": study}
    files = {name: base64.b64encode(text.encode()).decode() for name, text in texts.items()}
    about = results.run.manifest.provenance
    repeat = shlex.join([COMMAND, "reproduce", run_name(results)])
    return render("provenance", about, repeat, study, commands, files)


def worst_requests(
    results: Results, scheme: str | None = None, slice: str | None = None, count: int = 3
) -> HTML | None:
    """Shows each scheme's requests with the largest KL, the worst of its worst slice, and one that went wrong.

    Where a scheme or a slice is named and has none, it says why.
    """
    if scheme and scheme not in results.schemes:
        raise BadInputError(f"This run has no scheme `{scheme}`. {suggest(scheme, results.schemes)}")
    slices = sorted({name for names in results.items["slice"] for name in names.split("; ") if name})
    if slice and slice not in slices:
        raise BadInputError(f"This run has no slice `{slice}`. {suggest(slice, slices) if slices else ''}".strip())
    items = results.items.dropna(subset=["request", "kl"]).sort_values("kl", ascending=False)
    items = items[items["task"].isin([task.task for task in results.own_answers(results.reference)])]
    items = items[(items["scheme"] == scheme) if scheme else (items["scheme"] != results.reference) & (items["kl"] > 0)]
    items = _in_slice(items, slice)
    examples = {}
    for name in (name for name in results.schemes if name in set(items["scheme"])):
        worst = None if slice else worst_slice_of(name, results)
        chosen = _worth_showing(results, items[items["scheme"] == name], count, worst[0] if worst else None)
        examples[name] = [_example(row, str(results.reference)) for row in chosen.itertuples()]
    if examples:
        return render("examples", examples, results.study.has_private_log)
    return render("note", _why_no_requests(results, scheme)) if scheme or slice else None


def _worth_showing(results: Results, rows: pd.DataFrame, count: int, worst_slice: str | None) -> pd.DataFrame:
    """Chooses among a scheme's requests, which come with the largest KL first. The column `why` gives the reason."""
    ranked = rows.assign(why=[f"Rank {rank + 1} by KL" for rank in range(len(rows))]).head(count)
    of_worst_slice = _in_slice(rows, worst_slice).head(1).assign(why="The worst of its worst kind")
    faulty = rows[rows["score"] < rows["reference_score"]].head(1)
    faulty = faulty.assign(why=[_fault_in(results, row) for row in faulty.itertuples()])
    return pd.concat([ranked, of_worst_slice, faulty]).drop_duplicates(["task", "item"])


def _fault_in(results: Results, row: Any) -> str:
    """Names what went wrong in an answer that scores below the reference's."""
    score = results.scores[row.scheme].task(row.task)
    assert score and score.own
    place = score.items.index(row.item)
    fault = next(each for name, each in BEHAVIOURS.items() if score.own.behaviours[name][place] == each.bad_value)
    if fault.good_side < 0:
        return f"This answer {fault.does}, and the reference's does not"
    return f"The reference's answer {fault.does}, and this one does not"


def _why_no_requests(results: Results, scheme: str | None) -> str:
    if scheme == results.reference:
        return f"{scheme} is the reference, which the others are compared with."
    if not results.own_answers(scheme or results.reference):
        return f"This run judged no requests for {scheme or 'any scheme'}. `results.items` has the items of its tasks."
    return "This run holds no such request: none was scored, or it is of a private log, which is not published."


def _in_slice(items: pd.DataFrame, name: str | None) -> pd.DataFrame:
    return items.loc[[not name or name in names.split("; ") for names in items["slice"]]]


def _example(row: Any, reference: str) -> dict[str, Any]:
    """Returns a request, the beginning that both answers share, and each one's ending."""
    both = {reference: row.reference_answer, row.scheme: row.answer}
    answers = {name: text for name, text in both.items() if pd.notna(text)}  # a scheme answers only a few requests
    shared = os.path.commonprefix(list(answers.values()))  # noqa: RUF071
    endings = {name: text.removeprefix(shared) for name, text in answers.items()}
    about = f"{row.why}: {', '.join(filter(None, [f'request {row.item}', row.slice, f'KL {number(row.kl)}']))}"
    request = f"…{row.request[-_REQUEST_CHARACTERS:]}" if len(row.request) > _REQUEST_CHARACTERS else row.request
    return {"about": about, "request": request, "shared": shared, "endings": endings}
