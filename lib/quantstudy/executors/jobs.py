"""What a worker does: it runs the stages' notebooks in a scratch run, and hands that run's new files back."""

import base64
import contextlib
import json
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from quantstudy import redaction
from quantstudy.cache import cache_folder, work_folder
from quantstudy.config.named_files import NamedFile, with_files_renamed
from quantstudy.config.study import Calibration, Study
from quantstudy.executors.local import Executor, collect_quantized, start_quantizing
from quantstudy.files import digest, files_under, fingerprint, write_atomically
from quantstudy.hardware import Gpu, cores_near, detect_machine, gpus_of_host
from quantstudy.models.checkpoint import WEIGHT_SUFFIXES, Checkpoint
from quantstudy.planning.planner import with_servers_described
from quantstudy.processes.child import Scratch, read_job
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import RECORDS, Run
from quantstudy.runs.plan import Plan
from quantstudy.serving.devices import on_own_cores, reserved
from quantstudy.serving.launcher import lending
from quantstudy.speed.turns import NODE_VARIABLE, this_machine

ONLY_ADDED = ("answers", "sketches", RECORDS)  # the folders of a run whose files are never written again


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


def with_files_moved(plan: Plan, move: Callable[[str], str]) -> Plan:
    """The plan, with every file of the user's that a job reads under the name that `move` gives it."""

    def rename(file: NamedFile) -> str:
        is_read_already = file.name == plan.study.log and isinstance(file.section, Study | Calibration)
        return file.name if is_read_already else move(file.name)

    without_servers = plan.model_copy(update={"variants": []}, deep=True)  # a worker describes them afresh
    return with_files_renamed(without_servers, rename).model_copy(update={"variants": plan.variants})


class JobUpdate(NamedTuple):
    """The files that a job has written since its last update, on their way to the study's own run."""

    place: str
    group: int | None  # if that has ended
    files: dict[str, bytes]


class Home(Protocol):
    """The study's machine, as a worker reaches it."""

    @property
    def node(self) -> str:
        """The worker's, on a cluster."""

    @property
    def is_here(self) -> bool: ...

    def post(self, update: JobUpdate) -> None: ...

    def fetch(self, file_set: FileSet, folder: Path) -> None: ...

    def send(self, folder: Path, destination: Path) -> None: ...


@dataclass(frozen=True)
class JobSpec:
    """All that a worker needs for one job: the plan, and where to fetch the files that it names."""

    plan: Plan  # with this job's groups alone
    schemes: list[str]
    devices: int
    cache: Path
    home: Home
    inputs: dict[str, FileSet]  # by the path that the user wrote
    models: dict[Path, FileSet]
    checkpoints: dict[str, FileSet]  # by scheme
    known: dict[str, bytes]  # what the run holds already
    prompts: dict[str, bytes]  # tokenized, by their names in the cache
    secrets: redaction.Secrets


def work(spec: JobSpec) -> None:
    with _own_gpus(spec) as gpus, Scratch(for_sockets=False) as scratch:
        scratch_run = _ScratchRun(spec, scratch.folder.resolve() / "run", gpus)
        if spec.plan.groups:
            _measure(scratch_run)
        else:
            _quantize(scratch_run, spec)


@contextlib.contextmanager
def _own_gpus(spec: JobSpec) -> Iterator[list[Gpu]]:
    """With their share of the cores, so that no two servers meet, of whichever study. A CPU job has them all."""
    planned = spec.plan.machine
    if not planned.gpus:
        yield []
        return
    machine = detect_machine() if spec.home.node else planned  # Ray shows a task only the GPUs that it reserved
    holder = spec.plan.folder
    with (
        reserved(machine, spec.devices, holder, may_share=bool(spec.plan.study.devices)) as taken,
        on_own_cores(spec.devices / gpus_of_host(), holder, cores_near(taken)),
    ):
        yield [gpu for gpu in machine.gpus if gpu.index in taken]


def _quantize(scratch_run: "_ScratchRun", spec: JobSpec) -> None:
    """Runs quantize.ipynb for one scheme, and sends its checkpoint to the study's own cache."""
    (name,) = spec.schemes
    lent = lending(scratch_run.gpus) if scratch_run.gpus else None
    collect_quantized(scratch_run.run, name, start_quantizing(scratch_run.run, name, lent))
    folder = scratch_run.plan.scheme(name).folder
    if folder.exists() and not spec.home.is_here:
        spec.home.send(folder, spec.cache / folder.relative_to(cache_folder()))
    scratch_run.post()


def _measure(scratch_run: "_ScratchRun") -> None:
    """Measures a bundle's groups, and posts records and answers as they are stored."""
    with Executor(scratch_run.run, scratch_run.plan, meanwhile=lambda: scratch_run.post(logs=False)) as executor:
        for group in scratch_run.plan.groups:
            executor.quantize(group)
            executor.measure(group)
            scratch_run.post(group.number)


class _ScratchRun:
    """A worker's temporary run, with the job's files fetched and the plan's paths pointed at them."""

    def __init__(self, spec: JobSpec, folder: Path, gpus: list[Gpu]) -> None:
        self._spec = spec
        self.gpus = tuple(gpu.index for gpu in gpus)
        if spec.home.node:
            os.environ[NODE_VARIABLE] = spec.home.node
        redaction.keep(spec.secrets)
        if spec.home.is_here:
            os.environ["QUANTSTUDY_CACHE"] = str(spec.cache)
        plan = with_files_moved(spec.plan, lambda path: str(self._fetch(spec.inputs[path])))
        for scheme in plan.schemes:
            file_set = spec.models.get(scheme.source.folder)
            if file_set:
                scheme.source.folder = self._fetch(file_set)
        for name, file_set in spec.checkpoints.items():
            spec.home.fetch(file_set, plan.scheme(name).folder)
        here = {"gpus": gpus, "places": 1, "library_path": detect_machine().library_path}
        plan = plan.model_copy(update={"machine": plan.machine.model_copy(update=here), "folder": folder})
        self.plan = with_servers_described(plan)
        for name, content in spec.known.items():
            write_atomically(folder / name, content)
        for name, content in spec.prompts.items():
            write_atomically(work_folder("prompts") / name, content)
        self.run = Run.create(folder, self.plan)
        self._forget_attempt_elsewhere()
        self._posted = self._dates(["*"])

    def _forget_attempt_elsewhere(self) -> None:
        """A bundle's ratios must come from the same devices, so what a lost worker timed on others is timed again."""
        numbers = {group.number for group in self.plan.groups}
        blocks = [block for block in Evidence(self.run).blocks if block.group in numbers]
        if any(block.machine != this_machine() or not set(block.gpus) <= set(self.gpus) for block in blocks):
            for number in numbers:
                for kind in ("servers", "timings"):
                    for path in self.run.folder.glob(f"{RECORDS}/{kind}/*/{number:04d}-*"):
                        path.unlink()

    def post(self, group: int | None = None, logs: bool = True) -> None:
        """Sends the files that have changed since the last update. Without `logs`, none that are still growing."""
        folder = self.run.folder
        dates = self._dates(["*"] if logs else ONLY_ADDED)
        files = {name: (folder / name).read_bytes() for name, date in dates.items() if self._posted.get(name) != date}
        for name in (name for name in files if name.startswith(RECORDS)):  # a failure names its log
            files[name] = files[name].replace(
                str(folder).encode(), json.dumps(str(self._spec.plan.folder))[1:-1].encode()
            )
        with contextlib.suppress(OSError):
            status = self.run.status_file
            files[str(status.relative_to(folder))] = status.read_bytes()
        place = f"{socket.gethostname()}, node {self._spec.home.node[:8]}" if self._spec.home.node else ""
        place = ", ".join(filter(None, [place, *(f"GPU {index}" for index in self.gpus)])) or "this machine"
        self._spec.home.post(JobUpdate(place, group, files))
        self._posted |= dates

    def _dates(self, folders: Sequence[str]) -> dict[str, int]:
        """When each file in these folders of the run was last written."""
        root = self.run.folder
        paths = [path for name in folders for folder in root.glob(f"{name}/") for path in files_under(folder).values()]
        whole = [path for path in paths if not path.suffix[1:].isdigit()]  # a sketch in the making ends in a pid
        return {str(path.relative_to(root)): path.stat().st_mtime_ns for path in whole}

    def _fetch(self, file_set: FileSet) -> Path:
        folder = file_set.folder if self._spec.home.is_here else work_folder("inputs") / file_set.key
        if not self._spec.home.is_here:
            self._spec.home.fetch(file_set, folder)
        return folder / file_set.name


def main() -> None:
    work(pickle.loads(base64.b64decode(read_job())))


if __name__ == "__main__":
    main()
