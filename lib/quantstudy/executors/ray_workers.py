"""Workers on a Ray cluster: a task for each job."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from quantstudy.errors import ExplainedError
from quantstudy.executors.cluster import on_node, survey
from quantstudy.executors.jobs import FileSet, Home, JobSpec, JobUpdate, work
from quantstudy.executors.side_by_side import Ending
from quantstudy.files import files_under
from quantstudy.planning.work import Job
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


class RayWorkers:
    def __init__(self, plan: Plan) -> None:
        self._pool = survey(plan.study)
        if self._pool.machine.hardware != plan.machine.hardware:
            raise ExplainedError("The cluster's nodes have changed since the plan was made. Run the study again.")
        if self._pool.left_out:
            print(f"{self._pool.left_out} nodes have other hardware than {plan.machine.describe()}, and stay idle.")
        here = ray.get_runtime_context().get_node_id()
        self._file_server = ray.remote(FileServer).options(num_cpus=0, max_concurrency=8, **on_node(here)).remote()
        self._running: dict[Any, Job] = {}
        self._places = plan.machine.places
        self._has_gpus = bool(plan.machine.gpus)
        self.home: Home = RayHome(here, self._file_server)

    def has_room_for(self, job: Job) -> bool:
        """Ray could queue it, but a job that is made later knows more of the run."""
        taken = sum(each.devices if self._has_gpus else 1 for each in [*self._running.values(), job])
        return not self._running or taken <= self._places

    def start(self, job: Job, spec: JobSpec) -> None:
        task = ray.remote(max_calls=1, max_retries=0)(work)
        self._running[task.options(name=str(job), **self._pool.reservation(job.devices)).remote(spec)] = job

    def news(self) -> tuple[list[JobUpdate], list[Ending]]:
        if self._running and not self._pool.is_alive:
            raise ExplainedError("Every node that could do this work is gone. Start one, and run the study again.")
        ended, _ = (
            ray.wait(list(self._running), num_returns=len(self._running), timeout=0) if self._running else ([], [])
        )
        return ray.get(self._file_server.collect.remote()), list(map(self._end, ended))

    def _end(self, task: Any) -> Ending:
        job = self._running.pop(task)
        try:
            ray.get(task)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            was_lost = isinstance(cause, ray.exceptions.RayError)  # also where the task could not reach home
            return Ending(job, str(cause).strip()[:600] or repr(cause), was_lost)
        return Ending(job)

    def close(self) -> None:
        ray.shutdown()  # which ends this study's tasks, and so their servers
