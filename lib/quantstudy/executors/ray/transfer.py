"""Moving files between the study's machine and a cluster's nodes, which need share no disk."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from quantstudy.config.flags import with_files
from quantstudy.config.study import Calibration
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import is_on_hub
from quantstudy.files import digest, files_under, fingerprint
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.weight_files import WEIGHT_SUFFIXES
from quantstudy.runs.plan import Plan

_CHUNK_BYTES = 2**26


class FileServer:
    """A Ray actor on the study's machine. Nodes read and write files through it, and post their jobs' updates."""

    def __init__(self) -> None:
        self._updates: list[Any] = []

    def read(self, path: Path, offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    def write(self, path: Path, offset: int, chunk: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if offset else "wb") as file:
            file.write(chunk)

    def rename(self, partial: Path, folder: Path) -> None:
        if folder.exists():  # another study made it meanwhile
            shutil.rmtree(partial)
        else:
            partial.rename(folder)

    def post(self, update: Any) -> None:
        self._updates.append(update)

    def collect(self) -> list[Any]:
        """Hands over the updates that were posted since the last call."""
        updates = self._updates
        self._updates = []
        return updates


@dataclass(frozen=True)
class FileSet:
    """Files on the study's machine. Its key changes when they do."""

    folder: Path
    files: list[str]
    key: str
    name: str = ""  # of the file or folder among them that was asked for

    @classmethod
    def of(cls, path: Path) -> "FileSet":
        return cls(path.parent, list(files_under(path)), digest([path.name, fingerprint(path)]), path.name)

    @classmethod
    def of_model(cls, model: Checkpoint, weights: bool) -> "FileSet":
        files = [name for name in model.file_bytes if weights or not name.endswith(WEIGHT_SUFFIXES)]
        return cls(model.folder, files, digest([model.revision, files]))

    @classmethod
    def of_checkpoint(cls, folder: Path) -> "FileSet":
        return cls(folder, [name.partition("/")[2] for name in files_under(folder)], folder.name)

    def fetch(self, file_server: Any, folder: Path) -> Path:
        """Copies the files into a folder on this node, once. The folder appears whole or not at all."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = folder.with_name(f".{folder.name}.partial")
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                for name in self.files:
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    with (partial / name).open("wb") as file:
                        while chunk := ray.get(file_server.read.remote(self.folder / name, file.tell())):
                            file.write(chunk)
                partial.rename(folder)
        return folder / self.name


def send_folder(file_server: Any, folder: Path, destination: Path) -> None:
    """Copies a folder from this node to the study's machine, where it appears whole or not at all."""
    partial = destination.with_name(f".{destination.name}.arriving")
    for path in files_under(folder).values():
        target = partial / path.relative_to(folder)
        with path.open("rb") as file:
            for offset in range(0, max(1, path.stat().st_size), _CHUNK_BYTES):  # an empty file is written too
                ray.get(file_server.write.remote(target, offset, file.read(_CHUNK_BYTES)))
    ray.get(file_server.rename.remote(partial, destination))


def with_files_moved(plan: Plan, move: Callable[[str], str]) -> Plan:
    """The plan, with every file and folder of the user's own under the name that `move` gives it."""
    values = plan.model_dump()
    study = values["study"]
    places = [(study, "data_dir"), (study, "task_dir"), (study["found"], "log")]
    places += itertools.product(study["tasks"], ["file", "config"])
    places += [(workload, key) for workload in study["workloads"] + values["workloads"] for key in ("prompts", "trace")]
    for calibration in filter(None, (scheme["weights"]["calibration"] for scheme in values["schemes"])):
        if calibration["source"].lower() != BUILTIN and not is_on_hub(Calibration(**calibration)):
            places.append((calibration, "source"))
    for settings in (scheme["settings"] for scheme in values["schemes"]):
        settings["flags"] = with_files(settings["flags"], move)
    for holder, key in places:
        holder[key] = holder[key] and move(holder[key])
    return Plan.model_validate(values)
