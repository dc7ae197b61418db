"""lm-eval's index of its own tasks, which takes seconds to build from thousands of files, and so is cached."""

import contextlib
import functools
import os
import pickle
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from filelock import FileLock

from quantstudy.cache import work_folder
from quantstudy.config.study import Study
from quantstudy.files import digest, write_atomically
from quantstudy.processes.child import Child, collect_garbage_rarely
from quantstudy.versions import installed_version


def task_manager(**options: Any) -> Any:
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import TaskIndex

    def build_once(roots: list[Path]) -> dict[str, Any]:
        if not options.get("include_defaults", True):
            return build(roots)
        _path().parent.mkdir(exist_ok=True)
        with FileLock(_path().with_suffix(".lock")):
            try:
                own = pickle.loads(_path().read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError):
                own = build(roots[:1])
                write_atomically(_path(), pickle.dumps(own))
        return own | build(roots[1:])

    build = TaskIndex.build
    with mock.patch.object(TaskIndex, "build", staticmethod(build_once)):
        return TaskManager(**options)


def indexing_meanwhile(study: Study) -> contextlib.AbstractContextManager[object]:
    if not (any(task.is_from_lm_eval for task in study.tasks) and find_spec("lm_eval")) or _path().exists():
        return contextlib.nullcontext()
    return Child(__name__, None, work_folder("logs") / "task-index.log")


@functools.cache
def _path() -> Path:
    """Whoever adds a task to lm-eval's own folder, or edits one, changes the dates."""
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    root = Path(spec.origin).with_name("tasks")
    dates = [
        entry.stat().st_mtime_ns
        for folder, _, _ in os.walk(root)
        if "__pycache__" not in folder
        for entry in os.scandir(folder)
        if entry.is_file()
    ]
    return work_folder("tasks") / f"index-{digest([root, installed_version('lm_eval'), len(dates), sum(dates)])}.pickle"


if __name__ == "__main__":
    collect_garbage_rarely()
    task_manager()
