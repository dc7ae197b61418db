"""What a node does: the same notebooks as on one machine, in a scratch run whose new files it posts back."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray

from quantstudy import redaction
from quantstudy.cache import cache_folder, work_folder
from quantstudy.executors.local import LocalExecutor, collect_quantized, start_quantizing
from quantstudy.executors.ray.transfer import FileSet, send_folder, with_files_moved
from quantstudy.files import files_under, write_atomically
from quantstudy.hardware import detect_machine
from quantstudy.planning.planner import with_servers_here
from quantstudy.processes.scratch import Scratch
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.status import status_file
from quantstudy.speed.turns import NODE_VARIABLE, this_machine


@dataclass(frozen=True)
class JobSpec:
    """All that a node needs for one job: the plan, and where to fetch the files that it names."""

    plan: Plan  # with this task's groups alone
    cache: Path
    home: str  # the node of the study's own machine
    file_server: Any
    inputs: dict[str, FileSet]  # by the path that the user wrote
    models: dict[Path, FileSet]
    checkpoints: dict[str, FileSet]  # by scheme
    known: dict[str, bytes]  # what the run holds already
    prompts: dict[str, bytes]  # tokenized, by their names in the cache
    secrets: redaction.Secrets


class JobUpdate(NamedTuple):
    """The files that a job has written since its last update, on their way to the study's own run."""

    node: str
    folder: str  # where its files were written
    group: int | None  # if that has ended
    files: dict[str, bytes]


def quantize(spec: JobSpec, name: str) -> None:
    """Runs quantize.ipynb for one scheme, and sends its checkpoint to the study's own cache."""
    with _ScratchRun.open(spec) as scratch_run:
        collect_quantized(scratch_run.run, name, start_quantizing(scratch_run.run, name))
        folder = scratch_run.plan.scheme(name).folder
        if folder.exists() and scratch_run.node != spec.home:
            send_folder(spec.file_server, folder, spec.cache / folder.relative_to(cache_folder()))
        scratch_run.post(None)


def measure(spec: JobSpec) -> None:
    """Measures a bundle's groups on this node, and posts records and answers as they are stored."""
    with _ScratchRun.open(spec) as scratch_run:
        run = scratch_run.run
        own = [result for group in run.plan.groups if (result := run.group(group.number))]
        # An earlier attempt counts only if it was here, as a bundle's ratios must come from one machine.
        if any(block.machine != this_machine() for result in own for block in result.blocks):
            while own:
                run.forget(own.pop())
        with LocalExecutor(run, scratch_run.plan, meanwhile=lambda: scratch_run.post(None, logs=False)) as executor:
            for group in scratch_run.plan.groups:
                if not any(result.number == group.number and result.finished for result in own):
                    executor.quantize(group)
                    executor.measure(group)
                scratch_run.post(group.number)


class _ScratchRun:
    """A temporary run on a node, with the job's files fetched and the plan's paths pointed at them."""

    def __init__(self, spec: JobSpec, folder: Path) -> None:
        self._spec = spec
        self.node = ray.get_runtime_context().get_node_id()
        os.environ[NODE_VARIABLE] = self.node
        redaction.keep(spec.secrets)
        if self.node == spec.home:
            os.environ["QUANTSTUDY_CACHE"] = str(spec.cache)
        plan = with_files_moved(spec.plan, lambda path: str(self._fetch(spec.inputs[path])))
        for scheme in plan.schemes:
            file_set = spec.models.get(scheme.source.folder)
            if file_set:
                scheme.source.folder = self._fetch(file_set)
        for name, file_set in spec.checkpoints.items():
            file_set.fetch(spec.file_server, plan.scheme(name).folder)
        plan.study = plan.study.model_copy(update={"output_dir": str(folder.parent), "name": folder.name})
        gpus = detect_machine().gpus if plan.machine.gpus else []  # those that Ray reserved
        self.plan = with_servers_here(
            plan.model_copy(update={"machine": plan.machine.model_copy(update={"gpus": gpus})})
        )
        for name, content in spec.known.items():
            write_atomically(folder / name, content)
        for name, content in spec.prompts.items():
            write_atomically(work_folder("prompts") / name, content)
        self.run = Run.create(folder, self.plan)
        self._posted = self._dates(["*"])

    @classmethod
    @contextlib.contextmanager
    def open(cls, spec: JobSpec) -> Iterator["_ScratchRun"]:
        with Scratch(for_sockets=False) as scratch:
            yield cls(spec, scratch.folder.resolve() / "run")

    def post(self, group: int | None, logs: bool = True) -> None:
        """Sends the files that have changed since the last update. Without `logs`, none that are still growing."""
        folder = self.run.folder
        dates = self._dates(["*"] if logs else ["groups", "accuracy", "answers", "sketches"])
        files = {name: (folder / name).read_bytes() for name, date in dates.items() if self._posted.get(name) != date}
        with contextlib.suppress(OSError):
            status = status_file(self.run)
            files[str(status.relative_to(folder))] = status.read_bytes()
        ray.get(self._spec.file_server.post.remote(JobUpdate(self.node, str(folder), group, files)))
        self._posted |= dates

    def _dates(self, folders: list[str]) -> dict[str, int]:
        """When each file in these folders of the run was last written."""
        root = self.run.folder
        paths = [path for name in folders for folder in root.glob(f"{name}/") for path in files_under(folder).values()]
        whole = [path for path in paths if not path.suffix[1:].isdigit()]  # a sketch in the making ends in a pid
        return {str(path.relative_to(root)): path.stat().st_mtime_ns for path in whole}

    def _fetch(self, file_set: FileSet) -> Path:
        if self.node == self._spec.home:
            return file_set.folder / file_set.name
        return file_set.fetch(self._spec.file_server, work_folder("inputs") / file_set.key)
