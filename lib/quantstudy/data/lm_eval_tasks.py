"""Finding lm-eval's tasks as its own command does, and remembering what each held when it was last loaded."""

import contextlib
import fnmatch
import functools
import json
import pickle
import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from quantstudy.cache import work_folder
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN_TASKS, Task
from quantstudy.errors import BadInputError, suggest
from quantstudy.files import digest, files_under, fingerprint, read_or_set_aside, read_text, user_path, write_atomically
from quantstudy.paths import COMMAND
from quantstudy.processes.child import Child, collect_garbage_rarely
from quantstudy.versions import installed_version, provenance


def config_files(task: Task) -> list[Path]:
    """Lists the files that an entry's `config` names, and refuses one that lm-eval would pass over."""
    if not task.config:
        return []
    path = user_path(task.config).resolve()
    files = sorted(path.glob("*.y*ml") if path.is_dir() else Path(path.anchor).glob(str(path.relative_to(path.anchor))))
    if not files:
        raise BadInputError(f"There is no task file at {task.config} (looked from {Path.cwd()}). Check the path.")
    _require_sound(files)
    return files


def matching_tasks(task: Task, known: list[str], study: Study) -> list[str]:
    """The names, among those that lm-eval knows, that an entry's name or pattern stands for."""
    is_exact = task.name in known
    names = [task.name] if is_exact else [name for name in known if fnmatch.fnmatch(name.lower(), task.name.lower())]
    if study.task_dir:
        _require_sound(task_files_under(user_path(study.task_dir)))
    if not names:
        nearest = suggest(task.name.lower(), [*BUILTIN_TASKS, *known])
        advice = nearest if nearest.startswith("Did") else f"List them with `{COMMAND} exec lm-eval ls tasks`."
        raise BadInputError(f"lm-eval has no task `{task.name}`. {advice}")
    return names


def task_files_under(folder: Path) -> list[Path]:
    """Lists the files of tasks and groups in a folder. It searches their text, since one may be invalid YAML."""
    files = (path for path in files_under(folder).values() if path.suffix == ".yaml")
    return [path for path in files if re.search(r"^(task|group):", read_text(path), re.MULTILINE)]


def _require_sound(files: Iterable[Path]) -> None:
    """Refuses a file that lm-eval would pass over without a word."""
    for path in files:
        try:
            content = yaml.load(read_text(path), yaml.BaseLoader)  # which leaves `!function` alone
        except yaml.YAMLError as error:
            raise BadInputError(f"{path} is not YAML ({' '.join(str(error).split())}). Mend it.") from None
        if {"group", "dataset_path"}.issubset(content or ()) and isinstance(content.get("task"), str):
            raise BadInputError(f"{path} has `group`, so lm-eval finds no task in it. Write `tag` in its place.")


def remember(study: Study, entry: str, items: str, data_sets: Iterable[str] = ()) -> None:
    """Notes a digest of the items that an entry of `tasks` has just loaded, which goes into the cache keys."""
    names = sorted(set(data_sets))
    note = {"items": items, "data_sets": names, "stamp": _stamp(study, entry, names)}
    write_atomically(_note_path(study, entry), json.dumps(note))


def last_seen(study: Study, entry: str) -> str | None:
    return _note(study, entry).get("items")


def is_unchanged(study: Study, task: Task) -> bool:
    """Whether one of lm-eval's own tasks is as it was last loaded. Only data in a local mirror can show that."""
    note = _note(study, task.name)
    names = note.get("data_sets", [])
    if task.config or study.task_dir or not (names and all((study.data_folder / name).is_dir() for name in names)):
        return False
    return note["stamp"] == _stamp(study, task.name, names)


def _stamp(study: Study, entry: str, data_sets: list[str]) -> str:
    settings = [task.model_dump(exclude={"limit"}) for task in study.tasks if task.name == entry or task.is_standard]
    return digest([[fingerprint(study.data_folder / name) for name in data_sets], settings, provenance()["packages"]])


def _note(study: Study, entry: str) -> dict[str, Any]:
    return read_or_set_aside(_note_path(study, entry), json.loads) or {}


def _note_path(study: Study, entry: str) -> Path:
    folders = [folder and user_path(folder).resolve() for folder in (study.task_dir, study.data_dir)]
    return work_folder("tasks") / f"items-{digest([entry, folders, study.model, study.seed])}.json"


def task_manager(include_defaults: bool = True, **options: Any) -> Any:
    """Makes lm-eval's `TaskManager`. The index of its own thousands of task files takes seconds, and is cached."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False, **options)
    if include_defaults:
        with FileLock(_index_path().with_suffix(".lock")):
            try:
                index = pickle.loads(_index_path().read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError):
                index = TaskManager().task_index
                write_atomically(_index_path(), pickle.dumps(index))
        manager.task_index.update(index | manager.task_index)  # the user's tasks win, as they do in lm-eval
        manager.all_tasks[:] = sorted(manager.task_index)
    return manager


def indexing_meanwhile(study: Study) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which a child process builds lm-eval's index of tasks, if the study needs a new one."""
    if not (any(task.is_from_lm_eval for task in study.tasks) and find_spec("lm_eval")) or _index_path().exists():
        return contextlib.nullcontext()
    return Child(__name__, None, work_folder("logs") / "task-index.log")


@functools.cache
def _index_path() -> Path:
    """Names the cached index by the dates of lm-eval's task files, which change if someone adds or edits one."""
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    root = Path(spec.origin).with_name("tasks")
    dates = [path.stat().st_mtime_ns for path in root.rglob("*.yaml")]
    return work_folder("tasks") / f"index-{digest([root, installed_version('lm_eval'), len(dates), sum(dates)])}.pickle"


if __name__ == "__main__":
    collect_garbage_rarely()
    task_manager()
