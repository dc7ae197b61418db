"""The files that a study names: what each is for, and whether it is the user's.

A run's copies, a worker's copies, a publication and an export all find these files here, and nowhere else.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from quantstudy.config.fields import AUTO, Role, role_of
from quantstudy.config.flags import with_files
from quantstudy.config.scope import Scope
from quantstudy.config.study import Calibration
from quantstudy.config.tasks import BUILTIN, LOG, TABLE_SUFFIXES, TEXT_SUFFIXES
from quantstudy.files import suffix_of, user_path
from quantstudy.paths import ROOT

Holder = TypeVar("Holder", bound=BaseModel)

# They are listed, since users put files of their own into params/ too.
READY_FILES = ("params/own-command/requests.jsonl.gz", "params/rag-small.csv", "params/tasks")

_HOLDING_TEXT = ("requests", "items", "tasks")
_FLAGS = ("engine_args", "flags")


@dataclass(frozen=True)
class NamedFile:
    """A file, a folder or a pattern of files, with one of these roles.

    `requests` are a log or prompts, `trace` their times and lengths, `items` a task's or a calibration's text, `tasks`
    lm-eval's YAML files, `setting` a recipe or a file that a flag names, and `mirror` a folder of data sets.
    """

    role: Role
    name: str  # as the study gives it
    section: Any  # of the study, in which it stands

    @property
    def path(self) -> Path:
        return user_path(self.name).absolute()

    @property
    def place_in_project(self) -> str | None:
        """The file's path within the project, if it comes with the ready studies."""
        return next((name for name in READY_FILES if self.name == name or self.path == ROOT / name), None)

    @property
    def is_users(self) -> bool:
        return self.place_in_project is None


def named_files(holder: BaseModel) -> list[NamedFile]:
    """The files that a study or a plan names, but for models."""
    found = []

    def note(file: NamedFile) -> str:
        found.append(file)
        return file.name

    with_files_renamed(holder, note)
    return found


def has_private_text(scope: Scope) -> bool:
    """Whether a study reads text of the user's that they have not declared public."""
    public = scope.study.log if scope.study.public_log else None
    with_text = [file for file in named_files(scope.study) if file.role in _HOLDING_TEXT]
    return any(file.is_users and file.name != public for file in with_text)


def with_files_renamed(holder: Holder, rename: Callable[[NamedFile], str]) -> Holder:
    """A copy of a study or a plan, with each file that it names under the name that `rename` gives it."""
    changes = {}
    for key, value in holder:
        role = role_of(type(holder), key)
        renamed: Any
        if key in _FLAGS:
            planned = getattr(holder, "files", ())  # which a cluster's node has yet to fetch
            renamed = with_files(value, lambda name: rename(NamedFile("setting", name, holder)), planned)
        elif role not in (None, "model", "output") and isinstance(value, str):
            is_file = not isinstance(holder, Calibration) or is_local(value)
            renamed = rename(NamedFile(role, value, holder)) if role and is_file else value
        else:
            renamed = _within(value, rename)
        if renamed != value:
            changes[key] = renamed
    return holder.model_copy(update=changes)


def _within(value: Any, rename: Callable[[NamedFile], str]) -> Any:
    if isinstance(value, list):
        return [_within(item, rename) for item in value]
    return with_files_renamed(value, rename) if isinstance(value, BaseModel) else value


def is_local(source: str) -> bool:
    """Whether a calibration's source is a path, and neither one of its words nor a data set on the hub."""
    looks_local = source.startswith((".", "/", "~")) or suffix_of(source) in TEXT_SUFFIXES + TABLE_SUFFIXES
    return source.lower() not in (AUTO, BUILTIN, LOG) and (looks_local or Path(source).exists())
