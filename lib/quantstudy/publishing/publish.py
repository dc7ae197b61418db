"""A run for others to read: its page and its raw records, without logs, sketches or this machine's paths."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.cache import cache_folder
from quantstudy.config.loader import INPUTS, STUDY_FILE, check_study
from quantstudy.config.tasks import BUILTIN, LOG
from quantstudy.config.yaml_reader import parse_yaml, plain
from quantstudy.errors import BadInputError, writing_in
from quantstudy.files import files_under, write_atomically
from quantstudy.paths import READY_STUDIES, ROOT
from quantstudy.planning.study_file import TASK_DATA, as_yaml, study_text
from quantstudy.publishing.index import check_index, write_index
from quantstudy.report.render import render_report
from quantstudy.runs.folder import MANIFEST, Run

_FOLDERS = re.compile(r"(?<![\w/.<])(?:~|\.\.?)?/(?:[^\s/:'\"]+/)+(?=[^\s/'\"])")


def publish_run(results: Results, reports: Path, name: str | None = None, with_inputs: bool = True) -> Path:
    """Writes the run into a folder of `reports`, which may hold nothing but an earlier state of this very run."""
    name = check_study({"model": "any", "name": name or results.run.folder.name}).name
    target = reports.expanduser().resolve() / str(name)
    if not results.is_finished:
        raise BadInputError(f"{results.run.folder} is not finished. Run its study again, and publish it then.")
    with writing_in(target.parent, "Choose another --to."):
        earlier = _earlier_records(results.run, target)
        check_index(target.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".publishing-", dir=target.parent) as scratch:
            copy = Path(scratch) / target.name
            _write_copy(results, copy, f"{target.parent.name}/{name}", with_inputs)
            written = {target / path.relative_to(copy): path for path in files_under(copy).values()}
            for destination, path in written.items():
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.replace(destination)
        for stale in set(earlier) - set(written):
            stale.unlink()
        write_index(target.parent)
    return target / "report.html"


def own_text_in(published: Results) -> list[str]:
    """What a published run tells of its author's own work, beyond names and figures."""
    study = published.study
    schemes = published.plan.schemes
    files = [task.file for task in study.tasks] + [load.prompts or load.trace for load in study.workloads]
    files.append(study.log)
    files += [scheme.calibration.source for scheme in schemes if scheme.calibration]
    files += [scheme.source.source for scheme in schemes if not scheme.source.on_hub]
    outcomes = [outcome for group in published.groups for outcome in group.outcomes]
    kinds: dict[str, list[Any]] = {
        "whole files, to repeat the study from (--without-inputs leaves them out)": [
            path.name for path in _inputs_of(published.run)
        ],
        "the names of files and folders": [name for name in [*files, study.task_dir] if name != BUILTIN],
        "the log's slices": [
            name
            for task in published.own_answers(published.reference)
            if task.own and task.own.is_users
            for name in task.own.sizes
        ],
        "as the log is public, the requests that were judged and their answers": [study.public_log and study.log],
        "chat_template_kwargs": [study.chat_template_kwargs],
        "env": [scheme.settings.env for scheme in schemes],
        "engine_args": [scheme.settings.flags for scheme in schemes],
        "the recipes of": [scheme.name for scheme in schemes if scheme.recipe and not scheme.weights.method],
        "errors": [each.error for outcome in outcomes for each in (*outcome.deaths, outcome.failure) if each],
    }
    texts = {
        kind: dict.fromkeys(json.dumps(own, ensure_ascii=False) for own in found if own)
        for kind, found in kinds.items()
    }
    return [f"{kind}: {', '.join(found)}" for kind, found in texts.items() if found]


def _earlier_records(run: Run, target: Path) -> list[Path]:
    """The records of this run that an earlier `publish` put there. Anything else in the way is refused."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return []
    if not (target / MANIFEST).is_file() or Run(target).log("launcher").exists():
        raise BadInputError(f"{target} exists and is not a published run. Choose another --name or --to.")
    theirs = Run(target)
    if theirs.manifest.created != run.manifest.created:
        raise BadInputError(
            f"{target} holds another study, of {theirs.plan.study.model} from {theirs.manifest.created[:10]}, and "
            "nothing was changed. Choose another --name, or move that folder away."
        )
    return theirs.record_files() + theirs.text_files() + _inputs_of(theirs)


def _inputs_of(run: Run) -> list[Path]:
    return list(files_under(run.folder / INPUTS).values())


def _write_copy(results: Results, copy: Path, published_as: str, with_inputs: bool) -> None:
    run = results.run
    folders = local_folders(results)
    manifest = run.stored_json(run.folder / MANIFEST)  # in the format of its records
    manifest["plan"]["study"] |= {"name": copy.name, "output_dir": "runs", "data_dir": None, "ray_address": None}
    manifest = without_paths(manifest, folders) | {"published_as": published_as}
    write_atomically(copy / MANIFEST, json.dumps(manifest))
    for path in run.record_files():
        record = without_paths(run.stored_json(path), folders)
        write_atomically(copy / path.relative_to(run.folder), json.dumps(record, separators=(",", ":")))
    inputs = _inputs_of(run) if with_inputs else []
    for path in run.text_files(but=LOG if results.study.has_private_log else None) + inputs:
        write_atomically(copy / path.relative_to(run.folder), path.read_bytes())
    study = plain(parse_yaml(study_text(run), STUDY_FILE).value) | {"name": copy.name}
    study = {key: value for key, value in study.items() if key not in ("data_dir", "ray_address")}
    study |= {"data_dir": TASK_DATA} if (copy / TASK_DATA).exists() else {}
    write_atomically(copy / STUDY_FILE, as_yaml(without_paths(study, folders)))
    render_report(Run(copy))
    for by_product in ("logs", "notebooks"):
        shutil.rmtree(copy / by_product)


def without_paths(value: Any, folders: list[str]) -> Any:
    """Cuts every path in a record to its last part. `folders` are known ones, whose names may have spaces.

    A file in the project's params/ keeps its place there, as the reader's clone has it too.
    """
    if isinstance(value, dict):
        return {key: item if key == "continuations" else without_paths(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, folders) for item in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    in_project = value.removeprefix(f"{ROOT}/")
    if Path(in_project) in _ready_files():
        return in_project
    for folder in folders:
        value = re.sub(rf"(?<![\w/]){re.escape(folder)}/", "/known/", value)
    return _FOLDERS.sub("", value)


@functools.cache
def _ready_files() -> set[Path]:
    return {path.relative_to(ROOT) for path in READY_STUDIES.rglob("*")}


def local_folders(results: Results) -> list[str]:
    study = results.study
    own = [study.task_dir, study.log, study.found.log]
    own += [task.file or task.config for task in study.tasks]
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
