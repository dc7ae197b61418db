"""The README.md of an export: what the model is, what was measured, and how to serve it."""

import json
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import Verdict, decide
from quantstudy.report.deploying import deployed, needs_of
from quantstudy.report.evidence import describe_accuracy
from quantstudy.report.next_steps import what_to_try
from quantstudy.report.summary import as_markdown, markdown_table
from quantstudy.report.tables import overview_table
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.recipes import RECIPE_FILE
from quantstudy.schemes.scheme import Scheme

REMADE = (
    "These files are not known to be the very ones that were measured. They were made again from the same model, "
    "recipe and calibration text, and another machine or library can round differently."
)


def budget_warning(results: Results, verdict: Verdict, name: str) -> str | None:
    """Why the scheme should not be shipped as it is, if the study's accuracy budget says so."""
    judgement = verdict.judgements.get(name)
    if not (judgement and verdict.budget and judgement.grade in ("outside", "open")):
        return None
    standing = "is outside" if judgement.grade == "outside" else "was not shown to be within"
    warning = f"Warning: {name} {standing} the accuracy budget, {verdict.budget.describe()}."
    return f"{warning} {what_to_try(name, results, verdict.judgements)}" if judgement.grade == "outside" else warning


def model_card(results: Results, key: VariantKey, is_remade: bool) -> str:
    """The card of one variant. `results` are the run's shared records, which hold nothing private."""
    verdict = decide(results, results.study.accuracy_budget)
    scheme = results.plan.scheme(key.scheme)
    source = scheme.source
    model = source.source if source.on_hub else Path(source.source).name
    table = overview_table(results)
    table = table[table["scheme"].isin([results.reference, key.scheme])]
    needs = needs_of(results, key)
    warning = budget_warning(results, verdict, key.scheme)
    about = results.run.manifest
    command = deployed(results, key, ".")
    paragraphs = [
        _front_matter(scheme),
        f"# {as_markdown(model)}, {as_markdown(key.scheme)}",
        as_markdown(f"This is {model} as {scheme.summary}. The original's licence applies."),
        f"> **{as_markdown(warning.replace('`', ''))}**" if warning else "",
        "## Serving it",
        "`./serve.sh` serves it to this machine alone. To open it to others, give it a key and a host:",
        _code("VLLM_API_KEY=... ./serve.sh --host 0.0.0.0", "sh"),
        "It runs this command, where a file or folder of the machine that measured it stands by its last name:",
        _code(command.in_shell(), "sh"),
        as_markdown(f"It needs {needs}.") if needs else "",
        "## What was measured",
        as_markdown(
            f"quantstudy measured it on {about.created[:10]} with vLLM {about.provenance.packages.get('vllm', '')}, on "
            f"{results.machine.describe()}. Brackets are 95% intervals. "
            + describe_accuracy(key.scheme, results, verdict)
        ),
        REMADE if is_remade else "",
        markdown_table(table),
        "\n".join(as_markdown(f"- {workload.name}: {workload.describe()}") for workload in results.workloads),
        *_recipe(scheme),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _front_matter(scheme: Scheme) -> str:
    """The hub's metadata. JSON is YAML."""
    fields: dict[str, object] = {"tags": ["vllm", "quantstudy"]}
    if scheme.source.on_hub:
        fields["base_model"] = scheme.source.source
    if scheme.source.on_hub and scheme.recipe:
        fields["base_model_relation"] = "quantized"
    return "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items()), "---"])


def _recipe(scheme: Scheme) -> list[str]:
    if not scheme.recipe:
        return []
    made = f"It was made with {scheme.weights.library}"
    if own := scheme.calibration:
        made += f", calibrated on {own.samples} samples of {own.length} tokens of {Path(own.source).name}"
    return [
        "## Recipe",
        f"{as_markdown(made)}. `{RECIPE_FILE}` holds this:",
        _code(json.dumps(scheme.recipe, indent=1), "json"),
    ]


def _code(text: str, language: str) -> str:
    fence = "`" * max(3, text.count("`") + 1)
    return f"{fence}{language}\n{text}\n{fence}"
