"""Finding lm-eval's tasks as its own command does, and saying what is wrong with a file that it passes over."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path

import yaml

from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN_TASKS, Task
from quantstudy.errors import BadInputError, suggest
from quantstudy.files import read_text, user_path
from quantstudy.paths import COMMAND


def config_files(task: Task) -> list[Path]:
    """The files that an entry's `config` names, which are all sound."""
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
        files = sorted(user_path(study.task_dir).rglob("*.yaml"))
        _require_sound(path for path in files if _declares(path, names or [task.name]))
    if not names:
        nearest = suggest(task.name.lower(), [*BUILTIN_TASKS, *known])
        advice = nearest if nearest.startswith("Did") else f"List them with `{COMMAND} exec lm-eval ls tasks`."
        raise BadInputError(f"lm-eval has no task `{task.name}`. {advice}")
    return names


def _declares(path: Path, names: list[str]) -> bool:
    """By its words alone, as it may not be YAML."""
    declaring = [line for line in read_text(path).splitlines() if line.startswith(("task:", "group:", "tag:"))]
    words = [word.strip("'\"[],") for line in declaring for word in line.split()[1:]]
    return any(fnmatch.filter(words, name) for name in names)


def _require_sound(files: Iterable[Path]) -> None:
    for path in files:
        try:
            content = yaml.compose(read_text(path))  # which leaves `!function` alone
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise BadInputError(
                f"{path}{line} is not YAML ({error.problem}), so lm-eval passes over it. Put a value that begins with "
                "a brace or holds a colon in quotes."
            ) from None
        values = {key.value: value for key, value in content.value} if isinstance(content, yaml.MappingNode) else {}
        if "group" in values and "dataset_path" in values and isinstance(values.get("task"), yaml.ScalarNode):
            raise BadInputError(
                f"{path} has `group`, so lm-eval finds no task in it. In a task's file, that is now `tag`."
            )
