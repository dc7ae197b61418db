"""The results in brief: for a terminal, and as Markdown for a model card or a pull request."""

import re
import shutil

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.analysis.joined import remember_figures
from quantstudy.analysis.verdict import Verdict, decide
from quantstudy.diagnosis.causes import describe_failure
from quantstudy.files import file_name, write_atomically
from quantstudy.report.advice import advise, leading
from quantstudy.report.coverage import describe_coverage
from quantstudy.report.csv_files import csv_files, items_csv
from quantstudy.report.deploying import deployed, export_folder
from quantstudy.report.evidence import describe_budget
from quantstudy.report.lm_eval_commands import task_files
from quantstudy.report.next_steps import describe_rejections, worse_than_rounding
from quantstudy.report.tables import overview_table
from quantstudy.report.verdict_file import verdict_json
from quantstudy.runs.folder import FORMAT


def describe_results(results: Results) -> str:
    verdict = decide(results, results.study.accuracy_budget)
    table = overview_table(results).map(lambda cell: getattr(cell, "text", cell))
    table = table[[name for name in table if not name.endswith("speedup")]]
    table.columns = [name.removeprefix("builtin_").removesuffix(": recovery") for name in table.columns]
    picks = [
        "\n    ".join([f"{advice.goal}: {advice.headline}.", *advice.details]) for advice in advise(results, verdict)
    ]
    failures = {key: results.failure(key) for key in results.keys}
    parts = [
        table.to_string(index=False),
        "\n".join(picks),
        "\n    ".join([describe_budget(results, verdict), *describe_rejections(results, verdict)]),
        "\n".join(f"{label}: {text}" for label, text in describe_coverage(results).items()),
        *worse_than_rounding(results),
        _their_command(results, verdict),
        *(describe_failure(key, failure) for key, failure in failures.items() if failure),
        f"Report, with intervals: {results.run.report}",
    ]
    return "\n" + "\n\n".join(filter(None, parts))


def _their_command(results: Results, verdict: Verdict) -> str:
    lead = leading(advise(results, verdict))
    if not (results.study.from_serve and lead and (best := lead.pick.best)):
        return ""
    return f"The command for {best}:\n    {deployed(results, best, export_folder(best)).in_shell()}"


def markdown_summary(results: Results) -> str:
    verdict = decide(results, results.study.accuracy_budget)
    table = overview_table(results)
    version = results.run.manifest.provenance.packages.get("vllm", "")
    lines = [
        f"## Quantizing {as_markdown(results.study.model)}",
        "",
        as_markdown(
            f"{results.machine.describe()}; vLLM {version}; measured by quantstudy. Brackets are 95% intervals."
        ),
        "",
        *(
            f"- **{advice.goal}: {as_markdown(advice.headline)}.** "
            + as_markdown(" ".join(advice.details).replace("`", ""))
            for advice in advise(results, verdict)
        ),
        "",
        as_markdown(describe_budget(results, verdict)),
        *(as_markdown(f"{label}: {text}".replace("`", "")) for label, text in describe_coverage(results).items()),
        "",
        markdown_table(table),
    ]
    return "\n".join(lines) + "\n"


def markdown_table(table: pd.DataFrame) -> str:
    rows = [list(map(as_markdown, table.columns)), ["---"] * len(table.columns), *table.map(as_markdown).to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_data_files(results: Results) -> None:
    """Writes the figures and the verdict into the run, unless it is a published one."""
    if results.run.is_published:
        return
    own = {
        "items.csv": items_csv(results),
        "summary.md": markdown_summary(results),
        "verdict.json": verdict_json(results),
    }
    remember_figures(results)
    _gather_lm_eval_files(results)
    for name, text in (csv_files(results) | own | task_files(results)).items():
        write_atomically(results.run.folder / name, text)


def _gather_lm_eval_files(results: Results) -> None:
    """Puts lm-eval's own files of the present scores into lm_eval/SCHEME, from the folders of their passes."""
    run = results.run
    for scheme in results.schemes if run.manifest.format == FORMAT else []:
        shutil.rmtree(run.lm_eval(scheme), ignore_errors=True)
        for task in results.scores[scheme].tasks if scheme in results.scores else []:
            of_pass = run.answer_folder(scheme, task.entry) / file_name(task.task) / str(task.asked)
            for path in of_pass.glob("*.json*"):
                write_atomically(run.lm_eval(scheme) / path.name, path.read_bytes())


def as_markdown(text: object) -> str:
    """Escapes the text, so that it stays text."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(text))
