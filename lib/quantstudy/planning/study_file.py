"""A run's study.yaml, which repeats it from any folder, and the copies of the files that it names."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML

from quantstudy.accuracy.own_data import read_task
from quantstudy.config.flags import with_files
from quantstudy.config.loader import INPUTS, STUDY_FILE
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN_TASKS, Task
from quantstudy.data.documents import read_entries
from quantstudy.data.task_files import config_files
from quantstudy.errors import BadInputError
from quantstudy.files import digest, files_under, fingerprint, own_files, read_text, user_path, write_atomically
from quantstudy.planning.resolving.entries import complete_entries
from quantstudy.runs.folder import Run

_MOST_BYTES = 50 * 10**6  # of a file that is copied
_HEADING = "# quantstudy wrote this file, which repeats the run from any folder.\n"
TASK_DATA = f"{INPUTS}/data"


def study_text(run: Run) -> str:
    """A run of an earlier release has no such file, and no copies."""
    path = run.folder / STUDY_FILE
    return read_text(path) if path.exists() else as_yaml(study_values(run))


def as_yaml(values: dict[str, Any]) -> str:
    text = io.StringIO()
    writer = YAML(typ="safe", pure=True)
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(values, text)
    return _HEADING + text.getvalue()


def study_values(run: Run) -> dict[str, Any]:
    """What differs from the defaults, with each model's commit and each torchao config itself."""
    plan = run.plan
    values = plan.study.model_dump(mode="json", exclude_defaults=True, exclude={"found", "output_dir"})
    values["name"] = plan.study.run_folder.name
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
            if entry.get("torchao_config"):
                entry["torchao_config"] = scheme.recipe
    if run.manifest.format < 3 and "tasks" in values:  # `builtin` was two tasks then, read as plain text
        values["tasks"] = [
            {"chat_template": False} | task | {"name": name} if task["name"] in BUILTIN_TASKS else task
            for task in values["tasks"]
            for name in BUILTIN_TASKS.get(task["name"], [""])
        ]
    return values


def keep_study_file(run: Run) -> None:
    """Users' requests and conversations are named by their paths and not copied, unless the log is public."""
    study = run.plan.study
    values = study_values(run)
    inputs = _Inputs(run.folder, study)
    for holder, key, keep in _places(values, inputs, study):
        if isinstance(path := holder.get(key), str) and (key == "config" or user_path(path).exists()):
            holder[key] = keep(user_path(path).absolute())
    for holder in [values, *values.get("schemes", [])]:
        if "engine_args" in holder:
            holder["engine_args"] = with_files(holder["engine_args"], lambda path: inputs.copy(Path(path).absolute()))
    if not study.data_dir and any(name.startswith(TASK_DATA) for name in inputs.files):
        values["data_dir"] = TASK_DATA
    inputs.write()
    file = run.folder / STUDY_FILE
    if file.exists() and not file.read_bytes().startswith(_HEADING.encode()):
        print(f"Your {file} is now {file.rename(file.with_stem(f'study-{fingerprint(file)[:6]}')).name}.", flush=True)
    write_atomically(file, as_yaml(values))


def _places(
    values: dict[str, Any], inputs: "_Inputs", study: Study
) -> Iterator[tuple[dict[str, Any], str, Callable[[Path], str]]]:
    """Each key that may name a file, and what is done with that."""

    def by_kind(kind_of: Callable[[Path], str]) -> Callable[[Path], str]:
        return lambda path: (private if path.is_dir() or kind_of(path) == "conversation" else inputs.copy)(path)

    private = inputs.copy if study.public_log else str
    yield from [(values, "log", private), (values, "data_dir", str), (values, "task_dir", inputs.copy_task_folder)]
    for task in values.get("tasks", []):
        yield task, "file", by_kind(lambda _, task=task: read_task(Task(**task)).kind)  # type: ignore[misc]
        yield task, "config", inputs.copy_task_config
    for workload in values.get("workloads", []):
        yield from [(workload, "prompts", private), (workload, "trace", inputs.copy)]
    for holder in [values, *values.get("schemes", [])]:
        calibration = holder.get("calibration") or {}
        column = calibration.get("column", study.calibration.column)
        yield calibration, "source", by_kind(lambda path, own=column: read_entries(path, own).kind)  # type: ignore[misc]
        yield holder, "recipe", inputs.copy


class _Inputs:
    """Everything is read before anything is written, as a study may name these very copies."""

    def __init__(self, folder: Path, study: Study) -> None:
        self._folder = folder
        self._study = study
        self.files: dict[str, bytes] = {}

    def copy(self, path: Path) -> str:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return str(path)
        name = f"{INPUTS}/{fingerprint(path)[:8]}/{path.name}"
        self.files[name] = path.read_bytes()
        return name

    def copy_task_config(self, path: Path) -> str:
        files = config_files(Task(name="any", config=str(path)))
        home = self._copy_tasks(files)
        return home if len(files) > 1 else f"{home}/{files[0].name}"

    def copy_task_folder(self, folder: Path) -> str:
        files = [path for path in files_under(folder).values() if path.suffix == ".yaml" and _is_task_file(path)]
        return self._copy_tasks(files, folder) if files else str(folder)

    def _copy_tasks(self, files: list[Path], top: Path | None = None) -> str:
        """lm-eval's YAML files, with what they include, call and load. Returns where `top` then is."""
        top = (top or files[0].parent).resolve()
        found: dict[Path, bytes] = {}
        waiting = [path.resolve() for path in files]
        while waiting:
            if (path := waiting.pop()) not in found and path.is_file():
                found[path] = path.read_bytes() if path.suffix == ".py" else self._with_data_copied(path, waiting)
        root = Path(os.path.commonpath([top, *found]))
        home = Path(INPUTS, digest(sorted(found.values()))[:8])
        self.files |= {str(home / path.relative_to(root)): content for path, content in found.items()}
        return str(home / top.relative_to(root))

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
                if sum(own.stat().st_size for own in files.values()) > _MOST_BYTES:
                    continue
                home = Path(TASK_DATA) if is_outside else Path(TASK_DATA, node.value).parent
                self.files |= {str(home / name): own.read_bytes() for name, own in files.items()}
                text = text.replace(node.value, data.name) if is_outside and not self._study.data_dir else text
        return text.encode()

    def write(self) -> None:
        """Copies that are no longer named go, but for any that this study itself was read from."""
        named = self._study.model_dump_json()
        for folder in own_files(self._folder / INPUTS, "[0-9a-f]{8}"):
            is_kept = any(name.startswith(f"{INPUTS}/{folder.name}/") for name in self.files)
            if not is_kept and str(folder) not in named:
                shutil.rmtree(folder)
        for name, content in self.files.items():
            write_atomically(self._folder / name, content)


def _is_task_file(path: Path) -> bool:
    return any(line.startswith(("task:", "group:")) for line in read_text(path).splitlines())


def _scalars(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value of a YAML file with its key. All under `data_files` have that one."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _scalars(value, key if key == "data_files" else name.value)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _scalars(value, key)
    elif node and node.value:
        yield key, node
