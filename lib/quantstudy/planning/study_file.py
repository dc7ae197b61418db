"""A run's study.yaml, which repeats it from any folder, and the copies of the files that it names."""

import contextlib
import filecmp
import hashlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML

from quantstudy.accuracy.task_configs import read_task
from quantstudy.config.loader import INPUTS, STUDY_FILE, read_values
from quantstudy.config.named_files import NamedFile, named_files, with_files_renamed
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN_TASKS, Task
from quantstudy.data.documents import read_entries
from quantstudy.data.lm_eval_tasks import config_files, task_files_under
from quantstudy.data.traces import trace_of
from quantstudy.errors import BadInputError
from quantstudy.files import digest, files_under, fingerprint, read_text, write_atomically
from quantstudy.planning.entries import complete_entries
from quantstudy.runs.folder import Run

_MOST_BYTES = 50 * 10**6  # of a file that is copied
_HEADING = "# quantstudy wrote this file, which repeats the run from any folder.\n"
TASK_DATA = f"{INPUTS}/data"


def study_text(run: Run) -> str:
    """The run's study.yaml. One of format 1 or 2 has no such file, so it is made from its plan."""
    path = run.folder / STUDY_FILE
    return read_text(path) if path.exists() else as_yaml(values_of(pinned_study(run)))


def stored_study(run: Run) -> Study:
    """The study as the run's study.yaml has it, which names the run's copies of its files."""
    path = run.folder / STUDY_FILE
    return Study.model_validate(read_values(path)[0]) if path.exists() else pinned_study(run)


def values_of(study: Study) -> dict[str, Any]:
    """The study's keys that differ from their defaults."""
    return study.model_dump(mode="json", exclude_defaults=True, exclude={"repeats", "output_dir"})


def as_yaml(values: dict[str, Any]) -> str:
    text = io.StringIO()
    writer = YAML(typ="safe", pure=True)
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(values, text)
    return _HEADING + text.getvalue()


def pinned_study(run: Run) -> Study:
    """The run's study, with each model's commit, each torchao config itself, and the source of each method."""
    plan = run.plan
    values = values_of(plan.study)
    values["name"] = run.folder.name
    values["model"] = plan.model.where
    if plan.model.on_hub:
        values["revision"] = plan.model.revision
    schemes = {scheme.name: scheme for scheme in plan.schemes}
    with contextlib.suppress(BadInputError):  # an earlier release took some entries that this one refuses
        for entry, completed in zip(values.get("schemes", []), complete_entries(plan.study), strict=True):
            if not (scheme := schemes.get(str(completed.name)) or schemes.get(entry.get("scheme"))):
                continue
            entry["name"] = scheme.name
            if entry.get("checkpoint"):
                entry["checkpoint"] = scheme.source.where
                entry |= {"revision": scheme.source.revision} if scheme.source.on_hub else {}
            if scheme.weights.code:
                entry["code"] = scheme.weights.code
            if entry.get("torchao_config"):
                entry["torchao_config"] = scheme.recipe
    if run.manifest.measured_in < 3 and "tasks" in values:  # `builtin` was two tasks then, read as plain text
        values["tasks"] = [
            {"chat_template": False} | task | {"name": name} if task["name"] in BUILTIN_TASKS else task
            for task in values["tasks"]
            for name in BUILTIN_TASKS.get(task["name"], [""])
        ]
    return Study.model_validate(values)


def keep_study_file(run: Run) -> None:
    """Writes the run's study.yaml and inputs/. A study.yaml that the user wrote there is renamed."""
    study = Inputs(run.folder, pinned_study(run)).write()
    file = run.folder / STUDY_FILE
    if file.exists() and not file.read_bytes().startswith(_HEADING.encode()):
        print(f"Your {file} is now {file.rename(file.with_stem(f'study-{fingerprint(file)[:6]}')).name}.", flush=True)
    write_atomically(file, as_yaml(values_of(study)))


class Inputs:
    """The copies of a study's files in a folder's inputs/.

    Requests and conversations are never copied, but for a public log. Of a trace, only times and lengths are.
    """

    def __init__(self, folder: Path, study: Study) -> None:
        self._folder = folder
        self._study = study
        self.files: dict[str, bytes] = {}

    def write(self) -> Study:
        """Writes the copies, and returns the study that names them.

        All are read before any is written, since the study may name these very copies.
        """
        study = with_files_renamed(self._study, self._kept_as)
        for name, content in self.files.items():
            write_atomically(self._folder / name, content)
        in_seconds = {"time_column": None, "time_unit": None}
        workloads = [
            load.model_copy(update=in_seconds) if load.trace in self.files else load for load in study.workloads
        ]
        has_task_data = any(name.startswith(TASK_DATA) for name in self.files)
        data_dir = study.data_dir or (TASK_DATA if has_task_data else None)
        return study.model_copy(update={"workloads": workloads, "data_dir": data_dir})

    def _kept_as(self, file: NamedFile) -> str:
        """Notes the file's copy and returns its name, or returns the whole path of a file that is not copied."""
        path = file.path
        if file.role == "tasks":
            return self._copy_tasks(file)
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return str(path)
        if file.role == "trace":
            rows = (request._asdict() for request in trace_of(file.section).items)
            lines = (json.dumps({key: value for key, value in row.items() if value is not None}) for row in rows)
            return self._keep("trace.jsonl", "".join(f"{line}\n" for line in lines).encode())
        is_public = self._study.public_log and file.name == self._study.log
        if not is_public and self._holds_requests(file):
            return str(path)
        return self._keep(path.name, path.read_bytes())

    def _keep(self, name: str, content: bytes) -> str:
        kept_as = f"{INPUTS}/{hashlib.sha256(content).hexdigest()[:8]}/{name}"
        self.files[kept_as] = content
        return kept_as

    def _holds_requests(self, file: NamedFile) -> bool:
        """Whether the file is one of the study's logs or prompts in whichever role, or holds conversations."""
        for other in named_files(self._study):
            paths = [*files_under(other.path).values(), *other.path.parent.glob(other.path.name)]
            if other.role == "requests" and any(filecmp.cmp(file.path, path, shallow=False) for path in paths):
                return True
        if file.role != "items":
            return False
        if isinstance(file.section, Task):
            return read_task(file.section).kind == "conversation"
        return read_entries(file.path, file.section.column or self._study.calibration.column).kind == "conversation"

    def _copy_tasks(self, named: NamedFile) -> str:
        """Copies a task's `config` or a `task_dir`, with what its YAML includes, calls and loads. Returns its name."""
        is_config = isinstance(named.section, Task)
        files = config_files(named.section) if is_config else task_files_under(named.path)
        if not files:
            return str(named.path)
        top = (files[0].parent if is_config else named.path).resolve()
        found: dict[Path, bytes] = {}
        waiting = [path.resolve() for path in files]
        while waiting:
            if (path := waiting.pop()) not in found and path.is_file():
                found[path] = path.read_bytes() if path.suffix == ".py" else self._with_data_copied(path, waiting)
        root = Path(os.path.commonpath([top, *found]))
        home = Path(INPUTS, digest(sorted(found.values()))[:8])
        self.files |= {str(home / path.relative_to(root)): content for path, content in found.items()}
        folder = home / top.relative_to(root)
        return str(folder / files[0].name if is_config and len(files) == 1 else folder)

    def _with_data_copied(self, path: Path, waiting: list[Path]) -> bytes:
        text = read_text(path)
        for key, node in _scalars(yaml.compose(text)):
            if node.tag == "!function":
                waiting.append((path.parent / f"{node.value.rpartition('.')[0].replace('.', '/')}.py").resolve())
            elif key == "include":
                waiting.append((path.parent / node.value).resolve())
            elif key in ("data_files", "dataset_path") and (data := self._study.data_folder / node.value).exists():
                is_outside = Path(node.value).is_absolute() or ".." in Path(node.value).parts
                files = files_under(data)
                if sum(file.stat().st_size for file in files.values()) > _MOST_BYTES:
                    continue
                home = Path(TASK_DATA) if is_outside else Path(TASK_DATA, node.value).parent
                self.files |= {str(home / name): file.read_bytes() for name, file in files.items()}
                text = text.replace(node.value, data.name) if is_outside and not self._study.data_dir else text
        return text.encode()


def _scalars(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each plain value of a YAML file with its key. All values below `data_files` have that key."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _scalars(value, key if key == "data_files" else name.value)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _scalars(value, key)
    elif node and node.value:
        yield key, node
