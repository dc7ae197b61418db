"""This module writes the results for a terminal and for programs: summary.md, verdict.json and the CSV files."""

import json
import math
import shutil
from collections.abc import Iterator
from typing import Any

import pandas as pd

from quantstudy.analysis.decision import Pick
from quantstudy.analysis.frames import Results, items_frame
from quantstudy.analysis.intervals import Interval
from quantstudy.diagnosis import describe_failure
from quantstudy.files import file_name, write_atomically
from quantstudy.report.advice import Advice, not_tested, worst_slice_of
from quantstudy.report.cautions import worse_than_rounding
from quantstudy.report.deploying import deployed, export_folder, task_files
from quantstudy.report.next_step import next_step
from quantstudy.report.tables import overview_table
from quantstudy.report.wording import as_markdown, markdown_table
from quantstudy.runs.folder import FORMAT
from quantstudy.runs.records import VariantKey


def describe_results(results: Results) -> str:
    """Returns what the terminal shows at the end of a study."""
    advice = Advice(results)
    table = overview_table(results).map(lambda cell: getattr(cell, "text", cell))
    table.columns = [name.removeprefix("builtin_") for name in table.columns]
    parts = [
        table.to_string(index=False),
        "\n".join(_describe_goals(advice)),
        "\n    ".join([advice.budget, *advice.rejections]),
        advice.untested,
        *worse_than_rounding(results),
    ]
    if results.study.from_serve and advice.lead and (best := advice.lead.pick.best):
        parts.append(f"The command for {best}:\n    {deployed(results, best, export_folder(best)).in_shell()}")
    if step := next_step(results):
        parts.append(f"Next step: {step}\n    {step.command}")
    parts += [describe_failure(key, failure) for key in results.keys if (failure := results.failure(key))]
    return "\n" + "\n\n".join(filter(None, [*parts, f"Report, with intervals: {results.run.report}"]))


def _describe_goals(advice: Advice) -> Iterator[str]:
    """Words each goal's pick. What was said of a variant at an earlier goal is not said again."""
    said = set()
    for goal in advice.goals:
        details = [detail for detail in goal.details if (goal.pick.best, detail) not in said]
        said |= {(goal.pick.best, detail) for detail in details}
        yield "\n    ".join([f"{goal.goal}: {goal.headline}.", *details])


def markdown_summary(results: Results) -> str:
    def plain(text: str) -> str:
        return as_markdown(text.replace("`", ""))

    advice = Advice(results)
    version = results.run.manifest.provenance.packages.get("vllm", "")
    paragraphs = [
        f"## Quantizing {as_markdown(results.study.model)}",
        plain(f"{results.machine.describe()}; vLLM {version}; measured by quantstudy. Brackets are 95% intervals."),
        "\n".join(
            f"- **{each.goal}: {plain(each.headline)}.** {plain(' '.join(each.details))}" for each in advice.goals
        ),
        plain(f"{advice.budget} {advice.untested}"),
        markdown_table(overview_table(results)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def verdict_json(results: Results) -> str:
    """Returns the decision for programs. docs/results.md describes its keys."""
    advice, decision = Advice(results), results.decision
    content = {
        "picks": [
            _pick(advice, goal.pick) | {"headline": goal.headline, "details": goal.details} for goal in advice.goals
        ],
        "accuracy": decision.grades,
        "closeness": {name: each.closeness for name, each in decision.judgements.items() if each.closeness},
        "worst_slice": {name: worst[0] for name in results.scores if (worst := worst_slice_of(name, results))},
        "not_tested": not_tested(results),
        "next_step": step._asdict() if (step := next_step(results)) else None,
        "budget": decision.budget.model_dump(include={"recovery", "kl"}) if decision.budget else None,
        "finished": results.is_finished,
    }
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _pick(advice: Advice, pick: Pick) -> dict[str, Any]:
    best = pick.best
    entry: dict[str, Any] = {"goal": pick.contest.goal, "scheme": None, "mode": None, "accuracy": None}
    if best:
        entry |= best._asdict() | {"accuracy": advice.decision.grades[best.scheme]} | _figures(advice.results, best)
        entry |= _bill(advice.results, pick, best) if pick.contest.goal == "cost" else {}
        entry |= {"kl": _interval(pick.contest.kl.mean(best.scheme))} if pick.contest.kl else {}
        entry["against"] = pick.against and pick.against._asdict()
        entry["gain"] = _interval(pick.gain(best, pick.against))
        entry["ties"] = [key._asdict() for key in pick.ties]
    else:
        entry["missed"] = advice.missed(pick)
    gains = {key: pick.gain(key, pick.against) for key in pick.contest.merits}
    entry["gains"] = [key._asdict() | {"gain": _interval(gain)} for key, gain in gains.items() if gain]
    if pick.safest:
        entry["near_identical"] = pick.safest._asdict() | {"gain": _interval(pick.gain(pick.safest, pick.against))}
    if pick.hopeful:
        settle = advice.remedy(pick.hopeful.scheme)
        entry["open"] = pick.hopeful._asdict() | {"gain": _interval(pick.gain(pick.hopeful, best)), "settle": settle}
    return entry


def _figures(results: Results, key: VariantKey) -> dict[str, float]:
    """Returns a variant's speed at the lightest and the heaviest load, and its size."""
    loads = {"median_e2el_ms": results.lightest, "output_throughput": results.heaviest}
    figures = {metric: results.value(key, workload, metric) for metric, workload in loads.items() if workload}
    figures["weight_bytes"] = proof.weight_bytes if (proof := results.proof(key)) else math.nan
    return {name: value for name, value in figures.items() if not math.isnan(value)}


def _bill(results: Results, pick: Pick, key: VariantKey) -> dict[str, Any]:
    if not (held := pick.contest.capacities[key].confirmation):
        return {"replicas": None, "cost_per_hour": None, "confirmed": None}
    replicas = pick.contest.replicas[key]
    confirmed: dict[str, Any] = {"rate": held.rate, "requests": held.requests, "duration": held.seconds}
    confirmed["confirmed_attainment"] = _interval(held.attainment)
    return {"replicas": replicas, "cost_per_hour": replicas * results.server_price(key) or None, "confirmed": confirmed}


def _interval(interval: Interval | None) -> dict[str, float | None] | None:
    if not interval:
        return None
    return {name: value if math.isfinite(value) else None for name, value in interval._asdict().items()}


def csv_files(results: Results) -> dict[str, str]:
    variants = results.variants.assign(compiled=results.variants["compiled"].map({True: "true", False: "false"}))
    return {"results.csv": _as_csv(results.figures), "variants.csv": _as_csv(variants)}


def requests_csv(results: Results) -> dict[str, str]:
    """Returns the rows of items.csv that are whole requests, which the page cites and so offers."""
    items = items_frame(results.scores, results.reference)
    requests = items[items["task"].isin([task.task for task in results.own_answers(results.reference)])]
    return {} if requests.empty else {"requests.csv": _as_csv(requests.round({"kl": 6}))}


def _as_csv(frame: pd.DataFrame) -> str:
    texts = {column: frame[column].map(_as_text) for column in frame.select_dtypes(exclude="number")}
    return frame.assign(**texts).to_csv(index=False, lineterminator="\n")


def _as_text(cell: Any) -> Any:
    """Quotes a name such as `=cmd()`, which a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_data_files(results: Results) -> None:
    """Writes the figures and the verdict into the run, unless it is a published one."""
    if results.run.is_published:
        return
    items = _as_csv(items_frame(results.scores, results.reference))  # without their texts, which may be private
    files = {"items.csv": items, "summary.md": markdown_summary(results), "verdict.json": verdict_json(results)}
    for scheme in results.schemes if results.run.manifest.format == FORMAT else []:
        _gather_lm_eval_files(results, scheme)
    for name, text in (csv_files(results) | files | task_files(results)).items():
        write_atomically(results.run.folder / name, text)


def _gather_lm_eval_files(results: Results, scheme: str) -> None:
    """Fills lm_eval/SCHEME from the passes of the present scores. lm-eval's tools expect one summary and one date."""
    run = results.run
    shutil.rmtree(run.lm_eval(scheme), ignore_errors=True)
    tasks = results.scores[scheme].tasks if scheme in results.scores else []
    passes = [run.answer_folder(scheme, task.entry) / file_name(task.task) / str(task.asked) for task in tasks]
    summaries = [path for folder in passes for path in folder.glob("results_*.json")]
    if not summaries:
        return
    date = max(path.stem for path in summaries).removeprefix("results_")
    joined: dict[str, Any] = {}
    for path in summaries:
        for key, value in json.loads(path.read_bytes()).items():
            joined[key] = joined.get(key, {}) | value if isinstance(value, dict) else value
    write_atomically(run.lm_eval(scheme) / f"results_{date}.json", json.dumps(joined, indent=2))
    for path in (path for folder in passes for path in folder.glob("samples_*.jsonl")):
        write_atomically(run.lm_eval(scheme) / f"{path.stem.rpartition('_')[0]}_{date}.jsonl", path.read_bytes())
