"""Publishing a run: its page, its raw records and its study file, in a folder that is fit for static hosting."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.config.loader import INPUTS, STUDY_FILE, check_study
from quantstudy.config.named_files import NamedFile, with_files_renamed
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, writing_in
from quantstudy.files import files_under, write_atomically
from quantstudy.planning.study_file import TASK_DATA, Inputs, as_yaml, pinned_study, stored_study, values_of
from quantstudy.publishing.index import check_index, write_index
from quantstudy.publishing.shared_records import local_folders, shared_name, without_paths, write_shared_records
from quantstudy.report.render import render_report
from quantstudy.runs.folder import MANIFEST, Run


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
    """What a published run tells of its author's own work, beyond names and figures."""
    study = published.study
    schemes = published.plan.schemes
    outcomes = published.evidence.outcomes
    kinds: dict[str, list[Any]] = {
        "whole files, to repeat the study from": [path.name for path in _inputs_of(published.run)],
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
    """A file that is left out gets a name of its own there, by which `reproduce` asks for it."""
    run = results.run
    study: Study = Inputs(copy, stored_study(run)).write() if with_inputs else pinned_study(run)
    numbers: dict[str, int] = {}

    def rename(file: NamedFile) -> str:
        if with_inputs and file.name.startswith(f"{INPUTS}/"):
            return file.name
        return shared_name(file, with_names, numbers.setdefault(file.name, len(numbers) + 1))

    data_dir = TASK_DATA if (copy / TASK_DATA).exists() else None
    local = {"name": copy.name, "data_dir": data_dir, "ray_address": None}
    values = values_of(with_files_renamed(study, rename).model_copy(update=local))
    write_atomically(copy / STUDY_FILE, as_yaml(without_paths(values, local_folders(results))))
