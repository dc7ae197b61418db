"""A run for others to read: its page and its raw records, without logs, sketches or this machine's paths."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import decide
from quantstudy.cache import cache_folder
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.files import write_atomically
from quantstudy.report.advice import advise
from quantstudy.report.evidence import describe_budget
from quantstudy.report.page import Part, page_of
from quantstudy.report.render import render_report
from quantstudy.report.sections import render
from quantstudy.runs.folder import MANIFEST, Run

_FOLDERS = re.compile(r"(?<![\w/.<])(?:~|\.\.?)?/(?:[^\s/:'\"]+/)+(?=[^\s/'\"])")


def publish_run(results: Results, reports: Path, name: str | None = None) -> Path:
    run = results.run
    name = check_study({"model": "any", "name": name or run.folder.name}).name
    target = reports.expanduser().resolve() / str(name)
    if not results.is_finished:
        raise BadInputError(f"{run.folder} is not finished. Run its study again, and publish it then.")
    if target.exists() and (not (target / MANIFEST).exists() or (target / "logs" / "launcher.log").exists()):
        raise BadInputError(f"{target} exists and is not a published run. Choose another --name or --to.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".publishing-", dir=target.parent) as scratch:
        copy = Path(scratch) / target.name
        folders = _local_folders(results)
        manifest = json.loads((run.folder / MANIFEST).read_bytes())  # in the format of its records
        manifest["plan"]["study"] |= {"name": name, "output_dir": "runs", "data_dir": None, "ray_address": None}
        write_atomically(copy / MANIFEST, json.dumps(without_paths(manifest, folders)))
        for path in run.record_files():
            record = without_paths(json.loads(path.read_bytes()), folders)
            write_atomically(copy / path.relative_to(run.folder), json.dumps(record, separators=(",", ":")))
        render_report(Run(copy))
        for by_product in ("logs", "notebooks"):
            shutil.rmtree(copy / by_product)
        if target.exists():
            target.rename(Path(scratch) / ".replaced")
        copy.rename(target)
    _write_index(target.parent)
    return target / "report.html"


def without_paths(value: Any, folders: list[str]) -> Any:
    """Cuts every path in a record to its last part. `folders` are known ones, whose names may have spaces."""
    if isinstance(value, dict):
        return {key: item if key == "continuations" else without_paths(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, folders) for item in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    for folder in folders:
        value = re.sub(rf"(?<![\w/]){re.escape(folder)}/", "/known/", value)
    return _FOLDERS.sub("", value)


def _local_folders(results: Results) -> list[str]:
    study = results.study
    own = [study.task_dir]
    own += [task.file for task in study.tasks]
    own += [workload.prompts or workload.trace for workload in study.workloads]
    for entry in study.schemes or []:
        own += [path for path in (entry.recipe, entry.torchao_config) if isinstance(path, str)]
    for scheme in results.plan.schemes:
        own.append(str(scheme.source.folder))
        if not scheme.source.on_hub:
            own.append(scheme.source.source)
        if scheme.calibration and Path(scheme.calibration.source).suffix:
            own.append(scheme.calibration.source)
    folders = {results.run.folder, cache_folder(), Path.home(), *(Path(path).parent for path in own if path)}
    return sorted((str(folder) for folder in folders if folder.name), key=len, reverse=True)


def _write_index(reports: Path) -> None:
    entries = []
    for manifest in sorted(reports.glob(f"[!.]*/{MANIFEST}")):
        results = Results(manifest.parent)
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
    write_atomically(
        reports / "index.html", page_of([Part("html", render("index", entries).data)], "Published studies")
    )
