"""This module publishes a run, for static hosting, and writes the index of the published runs.

A publication and an export's model card are both made from the run's shared records. Those lack the user's text, the
names of their data and this machine's paths, so neither can hold any.
"""

import contextlib
import html
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.cache import cache_folder
from quantstudy.config.loader import INPUTS, STUDY_FILE, check_study
from quantstudy.config.named_files import READY_FILES, NamedFile, has_private_text, named_files, with_files_renamed
from quantstudy.config.study import Study
from quantstudy.data.log import CALIBRATION
from quantstudy.errors import BadInputError, writing_in
from quantstudy.files import files_under, suffix_of, write_atomically
from quantstudy.planning.study_file import TASK_DATA, Inputs, as_yaml, pinned_study, stored_study, values_of
from quantstudy.report.advice import Advice
from quantstudy.report.page import page_of, require_replaceable
from quantstudy.report.render import render_report
from quantstudy.report.sections import render
from quantstudy.report.wording import name_some
from quantstudy.runs.folder import FORMAT, INDEX, MANIFEST, Run
from quantstudy.runs.records import Failure, TaskScore
from quantstudy.units import format_limit

_TITLE = "Published studies"
_COMPARISON = re.compile("<title>(Comparing .*?)</title>")
_FOLDERS = re.compile(r"(?<![\w/.<])(?:~|\.\.?)?/(?:[^\s/:'\"]+/)+(?=[^\s/'\"])")
_STAND_INS = {"requests": "your-requests", "trace": "your-trace", "items": "your-text", "tasks": "your-tasks"}


def publish_run(
    results: Results, reports: Path, name: str | None = None, with_inputs: bool = False, with_names: bool = False
) -> Path:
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
            run = write_shared_records(results, copy, with_names, f"{target.parent.name}/{name}")
            _write_texts(results, run)
            _write_study_file(results, copy, with_inputs, with_names)
            render_report(run)
            for by_product in ("logs", "notebooks"):
                shutil.rmtree(copy / by_product)
            written = {target / path.relative_to(copy): path for path in files_under(copy).values()}
            for destination, path in written.items():
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.replace(destination)
        for stale in set(earlier) - set(written):
            stale.unlink()
        write_index(target.parent)
    return target / "report.html"


def own_text_in(published: Results) -> list[str]:
    """Lists what a published run tells of its author's work, beyond names and figures."""
    study = published.study
    schemes = published.plan.schemes
    outcomes = published.evidence.outcomes
    kinds: dict[str, list[Any]] = {
        "whole files, to repeat the study from": [path.name for path in _inputs_of(published.run)],
        "the source of": [name for entry in stored_study(published.run).schemes or [] for name in entry.code],
        "the names of tasks": [task.name for task in published.plan.tasks if task.file or task.config],
        "the names of models' folders": [scheme.source.source for scheme in schemes if not scheme.source.on_hub],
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
        kind: dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in found if value)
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
    return theirs.record_files() + _inputs_of(theirs)


def _inputs_of(run: Run) -> list[Path]:
    return list(files_under(run.folder / INPUTS).values())


def _write_texts(results: Results, copy: Run) -> None:
    """Copies the requests and answers of the present scores, but for those of a private log."""
    for scheme in results.scores:
        for task in results.own_answers(scheme):
            texts = results.evidence.texts(scheme, task.task)
            if texts and task.own and (results.study.public_log or not task.own.is_users):
                copy.add(texts.model_copy(update={"scheme": scheme}))


def _write_study_file(results: Results, copy: Path, with_inputs: bool, with_names: bool) -> None:
    """Writes the study's file. A file that it names and leaves out gets a name for `reproduce` to ask by."""
    run = results.run
    study: Study = Inputs(copy, stored_study(run)).write() if with_inputs else pinned_study(run).without_code()
    numbers: dict[str, int] = {}

    def rename(file: NamedFile) -> str:
        if with_inputs and file.name.startswith(f"{INPUTS}/"):
            return file.name
        return shared_name(file, with_names, numbers.setdefault(file.name, len(numbers) + 1))

    data_dir = TASK_DATA if (copy / TASK_DATA).exists() else None
    local = {"name": copy.name, "data_dir": data_dir, "ray_address": None}
    values = values_of(with_files_renamed(study, rename).model_copy(update=local))
    write_atomically(copy / STUDY_FILE, as_yaml(without_paths(values, local_folders(results))))


def write_shared_records(results: Results, folder: Path, with_names: bool, published_as: str | None = None) -> Run:
    """Writes the run's manifest and its present records into a new folder, and opens that."""
    manifest = results.run.manifest
    folders = local_folders(results)
    plan = with_files_renamed(results.plan, lambda file: shared_name(file, with_names))
    local = {"output_dir": "runs", "data_dir": None, "ray_address": None}
    plan.study = plan.study.without_code().model_copy(update=local)
    plan.schemes = [scheme.with_weights(code={}) for scheme in plan.schemes]
    has_code = any(scheme.weights.code for scheme in results.plan.schemes)  # whose lines an error shows
    copied = {"format": FORMAT, "first_format": manifest.measured_in, "plan": plan}
    stored = without_paths(manifest.model_copy(update=copied).model_dump(mode="json"), folders)
    write_atomically(folder / MANIFEST, json.dumps(stored | {"published_as": published_as}))
    copy = Run(folder)

    def shared(failure: Failure) -> Failure:
        told = failure.without_words() if has_code or has_private_text(results.plan) else failure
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
    """Returns the name by which others know a file. `number` tells several files of one role apart."""
    is_named_by_user = file.is_users and file.path.name != CALIBRATION
    if is_named_by_user and file.role in _STAND_INS and not with_names:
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


def check_index(reports: Path) -> None:
    index = reports / INDEX
    require_replaceable(index, "Choose another --to.")
    if index.exists() and f"<title>{_TITLE}</title>".encode() not in index.read_bytes():
        raise BadInputError(f"{index} is not an index of studies, and would be replaced. Choose another --to.")


def write_index(reports: Path) -> None:
    """Lists the published runs in index.html, newest first."""
    runs = []
    for manifest in reports.glob(f"[!.]*/{MANIFEST}"):
        with contextlib.suppress(BadInputError):  # a folder of the user's own
            runs.append(Results(manifest.parent))
    runs.sort(key=lambda results: results.run.manifest.created, reverse=True)
    entries = []
    for results in runs:
        advice = Advice(results)
        date = results.run.manifest.created[:10]
        entries.append(
            {
                "folder": results.run.folder.name,
                "is_earlier": results.run.manifest.measured_in < FORMAT,
                "question": _question(results),
                "about": f"{results.machine.describe()} · {date} · {len(results.measured)} variants measured",
                "advice": [f"{each.goal}: {each.headline}." for each in advice.goals],
                "budget": advice.budget,
            }
        )
    pages = {path.name: path.read_bytes()[:1000].decode(errors="ignore") for path in sorted(reports.glob("*.html"))}
    comparisons = {name: html.unescape(found[1]) for name, head in pages.items() if (found := _COMPARISON.search(head))}
    page = page_of([render("index", entries, comparisons).data], _TITLE)
    write_atomically(reports / INDEX, page)


def _question(results: Results) -> str:
    """Says what a study asks."""
    study = results.study
    rivals = [name for name in results.schemes[1:] if not results.plan.scheme(name).is_control] or results.schemes
    if study.max_size:
        return f"What is the closest version of {study.model} in {format_limit(study.max_size)}?"
    if not results.workloads:
        return f"How much accuracy does {study.model} lose as {name_some(rivals, 6)}?"
    load = (results.heaviest or results.workloads[-1]).describe()
    if study.from_serve:
        return f"Can a given `vllm serve` command for {study.model} be bettered with {name_some(rivals, 6)}, at {load}?"
    return f"Which of {name_some([results.schemes[0], *rivals], 6)} serves {study.model} best, at {load}?"
