"""Moving files between the study's machine and a cluster's nodes, which need share no disk."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from quantstudy.executors.jobs import FileSet, JobUpdate
from quantstudy.files import files_under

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
class RayHome:
    """The study's machine, as a task reaches it."""

    home_node: str
    file_server: Any

    @property
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    @property
    def is_here(self) -> bool:
        return self.node == self.home_node

    def post(self, update: JobUpdate) -> None:
        ray.get(self.file_server.post.remote(update))

    def fetch(self, file_set: FileSet, folder: Path) -> None:
        """Copies the files into a folder on this node, once. The folder appears whole or not at all."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = folder.with_name(f".{folder.name}.partial")
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                for name in file_set.files:
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    with (partial / name).open("wb") as file:
                        while chunk := ray.get(self.file_server.read.remote(file_set.folder / name, file.tell())):
                            file.write(chunk)
                partial.rename(folder)

    def send(self, folder: Path, destination: Path) -> None:
        """Copies a folder to the study's machine, where it appears whole or not at all."""
        partial = destination.with_name(f".{destination.name}.arriving")
        for path in files_under(folder).values():
            target = partial / path.relative_to(folder)
            with path.open("rb") as file:
                for offset in range(0, max(1, path.stat().st_size), _CHUNK_BYTES):  # an empty file is written too
                    ray.get(self.file_server.write.remote(target, offset, file.read(_CHUNK_BYTES)))
        ray.get(self.file_server.rename.remote(partial, destination))
