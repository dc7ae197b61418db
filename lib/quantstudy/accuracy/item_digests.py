"""What each of lm-eval's tasks held when it was last loaded on this machine, for the cache keys."""

import json
from pathlib import Path

from quantstudy.cache import work_folder
from quantstudy.config.study import Study
from quantstudy.config.tasks import Task
from quantstudy.files import digest, fingerprint, read_or_set_aside, write_atomically
from quantstudy.versions import provenance


def _path(study: Study, entry: str) -> Path:
    folders = [folder and Path(folder).expanduser().resolve() for folder in (study.task_dir, study.data_dir)]
    return work_folder("tasks") / f"{digest([entry, folders, study.model, study.seed])}.json"


def remember(study: Study, entry: str, items: str) -> None:
    write_atomically(_path(study, entry), json.dumps(items))


def note_sources(study: Study, task: Task, data_sets: list[str]) -> None:
    write_atomically(_path(study, f"{task.name} sources"), json.dumps([data_sets, _stamp(study, task, data_sets)]))


def is_unchanged(study: Study, task: Task) -> bool:
    """Whether one of lm-eval's own tasks was last loaded from a mirror that is still the same. The hub cannot say."""
    data_sets, stamp = read_or_set_aside(_path(study, f"{task.name} sources"), json.loads) or ([], None)
    is_mirrored = bool(data_sets) and all((study.data_folder / name).is_dir() for name in data_sets)
    is_lm_evals = not (task.config or study.task_dir)
    return bool(is_mirrored and is_lm_evals and last_seen(study, task.name) and stamp == _stamp(study, task, data_sets))


def _stamp(study: Study, task: Task, data_sets: list[str]) -> str:
    folders = [study.data_folder / name for name in data_sets]
    mirrors = [fingerprint(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
    return digest([mirrors, task.model_dump(exclude={"limit"}), provenance()["packages"]])


def last_seen(study: Study, entry: str) -> str | None:
    return read_or_set_aside(_path(study, entry), json.loads)
