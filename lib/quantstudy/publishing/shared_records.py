"""A run's records as others may see them: without the user's text, the names of their data, or this machine's paths.

A publication and an export's model card are both made from this copy, so neither can hold more than it does.
"""

import json
import re
from pathlib import Path
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.cache import cache_folder
from quantstudy.config.named_files import READY_FILES, NamedFile, has_private_text, named_files, with_files_renamed
from quantstudy.files import suffix_of, write_atomically
from quantstudy.runs.folder import FORMAT, MANIFEST, Run
from quantstudy.runs.records import Failure, TaskScore

_FOLDERS = re.compile(r"(?<![\w/.<])(?:~|\.\.?)?/(?:[^\s/:'\"]+/)+(?=[^\s/'\"])")
_STAND_INS = {"requests": "your-requests", "trace": "your-trace", "items": "your-text", "tasks": "your-tasks"}


def write_shared_records(results: Results, folder: Path, with_names: bool, published_as: str | None = None) -> Run:
    """Writes the run's manifest and its present records into a new folder, and opens that."""
    manifest = results.run.manifest
    folders = local_folders(results)
    plan = with_files_renamed(results.plan, lambda file: shared_name(file, with_names))
    plan.study = plan.study.model_copy(update={"output_dir": "runs", "data_dir": None, "ray_address": None})
    copied = {"format": FORMAT, "first_format": manifest.measured_in, "plan": plan}
    stored = without_paths(manifest.model_copy(update=copied).model_dump(mode="json"), folders)
    write_atomically(folder / MANIFEST, json.dumps(stored | {"published_as": published_as}))
    copy = Run(folder)

    def shared(failure: Failure) -> Failure:
        told = failure.without_words() if has_private_text(results.plan) else failure
        return Failure.model_validate(without_paths(told.model_dump(), folders))

    evidence = results.evidence
    for outcome in evidence.outcomes:
        failures = {"deaths": list(map(shared, outcome.deaths)), "failure": outcome.failure and shared(outcome.failure)}
        copy.add(outcome.model_copy(update=failures))
    for quantized in evidence.quantized.values():
        copy.add(quantized.model_copy(update={"failure": quantized.failure and shared(quantized.failure)}))
    for record in (*evidence.timings, *evidence.searches, *evidence.profiles):
        copy.add(record)
    hides_names = results.study.slice_by and results.study.has_private_log and not with_names
    numbered: dict[str, str] = {}
    for scheme in {key: name for name, key in reversed(plan.cache_keys.predictions.items())}.values():
        for ending in evidence.endings(scheme):
            copy.add(ending.model_copy(update={"scheme": scheme}))
        scores = evidence.scores.get(scheme)
        for entry in dict.fromkeys(task.entry for task in scores.tasks) if scores else []:
            assert scores
            tasks = [task for task in scores.tasks if task.entry == entry]
            tasks = [_with_numbered_slices(task, numbered) for task in tasks] if hides_names else tasks
            copy.add(scores.model_copy(update={"tasks": tasks, "scheme": scheme}))
    return copy


def shared_name(file: NamedFile, with_names: bool, number: int | None = None) -> str:
    """What others are told that a file is called. `number` tells several files of one role apart."""
    if file.is_users and file.role in _STAND_INS and not with_names:
        return f"{_STAND_INS[file.role]}{f'-{number}' if number else ''}{suffix_of(file.name)}"
    return file.place_in_project or file.path.name


def _with_numbered_slices(task: TaskScore, numbered: dict[str, str]) -> TaskScore:
    """The score, with `slice 1` and so on, from the largest, in place of the names that a log gave its slices."""
    if not (task.own and task.own.is_users):
        return task
    for name in task.own.sizes:
        numbered.setdefault(name, f"slice {len(numbered) + 1}")
    sizes = {numbered[name]: size for name, size in task.own.sizes.items()}
    slices = [[numbered[name] for name in names] for names in task.own.slices]
    return task.model_copy(update={"own": task.own.model_copy(update={"sizes": sizes, "slices": slices})})


def without_paths(value: Any, folders: list[str]) -> Any:
    """Cuts every path in a value to its last part. `folders` are known ones, whose names may have spaces."""
    if isinstance(value, dict):
        return {without_paths(key, folders): without_paths(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, folders) for item in value]
    if not isinstance(value, str) or "/" not in value or value in READY_FILES:
        return value
    for folder in folders:
        value = re.sub(rf"(?<![\w/]){re.escape(folder)}/", "/known/", value)
    return _FOLDERS.sub("", value)


def local_folders(results: Results) -> list[str]:
    """The folders of this machine that the run knows of, the longest first."""
    paths = [file.name for file in named_files(results.plan)]
    for model in (scheme.source for scheme in results.plan.schemes):
        paths += [str(model.folder)] if model.on_hub else [str(model.folder), model.source]
    folders = {results.run.folder, cache_folder(), Path.home(), *(Path(path).parent for path in paths)}
    return sorted((str(folder) for folder in folders if folder.name), key=len, reverse=True)
