"""What a worker does: it runs the stages' notebooks in a scratch run, and posts that run's new files to the study.

The study alone writes into its own run. It takes the workers' updates from a private folder, the mailbox.
"""

import contextlib
import json
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from quantstudy.executors.local import Executor, collect_quantized, start_quantizing
from quantstudy.files import files_under, write_atomically
from quantstudy.hardware import Gpu, cores_near, detect_machine, gpus_of_host
from quantstudy.planning.planner import with_servers_described
from quantstudy.processes.child import Scratch, read_job
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import RECORDS, Run
from quantstudy.runs.plan import Plan
from quantstudy.serving.devices import on_own_cores, reserved
from quantstudy.serving.launcher import lending
from quantstudy.speed.turns import NODE_VARIABLE, this_machine

ONLY_ADDED = ("answers", "sketches", RECORDS)  # the folders of a run whose files are never written again

# The group that has ended, if any, and the files by their names in the run. It is no class of this module, since the
# study could not unpickle one from a worker in which the module is `__main__`.
Update = tuple[int | None, dict[str, bytes]]


class JobSpec(NamedTuple):
    """All that a worker needs for one job."""

    plan: Plan  # with this job's groups alone
    schemes: list[str]
    devices: int
    known: dict[str, bytes]  # what the run holds already
    mailbox: Path


def post_update(mailbox: Path, update: Update) -> None:
    write_atomically(mailbox / f"{time.monotonic_ns():020}-{os.getpid()}.update", pickle.dumps(update))


def take_updates(mailbox: Path) -> Iterator[Update]:
    """Empties the mailbox, the oldest update first."""
    for path in sorted(mailbox.glob("[0-9]*.update")):
        yield pickle.loads(path.read_bytes())
        path.unlink()


def work(spec: JobSpec, post: Callable[[Path, Update], None] = post_update) -> None:
    """Measures a bundle's groups, and posts results as they are stored. A job without groups quantizes its scheme."""
    with _own_gpus(spec) as gpus, Scratch(for_sockets=False) as scratch:
        scratch_run = _ScratchRun(spec, scratch.folder.resolve() / "run", gpus)
        run = scratch_run.run

        def post_news(group: int | None = None, with_logs: bool = True) -> None:
            post(spec.mailbox, (group, scratch_run.changed_files(with_logs)))

        if not spec.plan.groups:
            (name,) = spec.schemes
            lent = lending(scratch_run.gpus) if gpus else None
            collect_quantized(run, name, start_quantizing(run, name, lent))
            post_news()
            return
        with Executor(run, scratch_run.plan, meanwhile=lambda: post_news(with_logs=False)) as executor:
            for group in scratch_run.plan.groups:
                executor.quantize(group)
                executor.measure(group)
                post_news(group.number)


@contextlib.contextmanager
def _own_gpus(spec: JobSpec) -> Iterator[list[Gpu]]:
    """Reserves a job's GPUs and their share of the cores, so that no two servers meet. A CPU job has all the cores."""
    planned = spec.plan.machine
    if not planned.gpus:
        yield []
        return
    machine = detect_machine() if NODE_VARIABLE in os.environ else planned  # Ray shows a task only its own GPUs
    holder = spec.plan.folder
    with (
        reserved(machine, spec.devices, holder, may_share=bool(spec.plan.study.devices)) as taken,
        on_own_cores(spec.devices / gpus_of_host(), holder, cores_near(taken)),
    ):
        yield [gpu for gpu in machine.gpus if gpu.index in taken]


class _ScratchRun:
    """A worker's temporary run, whose plan has this worker's GPUs alone."""

    def __init__(self, spec: JobSpec, folder: Path, gpus: list[Gpu]) -> None:
        self._studys_folder = spec.plan.folder
        self.gpus = tuple(gpu.index for gpu in gpus)
        here = {"gpus": gpus, "places": 1, "library_path": detect_machine().library_path}
        machine = spec.plan.machine.model_copy(update=here)
        self.plan = with_servers_described(spec.plan.model_copy(update={"machine": machine, "folder": folder}))
        for name, content in spec.known.items():
            write_atomically(folder / name, content)
        self.run = Run.create(folder, self.plan)
        self._forget_attempt_elsewhere()
        self._posted = self._dates(with_logs=True)

    def _forget_attempt_elsewhere(self) -> None:
        """A bundle's ratios must come from the same devices, so what a lost worker timed on others is timed again."""
        numbers = {group.number for group in self.plan.groups}
        blocks = [block for block in Evidence(self.run).blocks if block.group in numbers]
        if any(block.machine != this_machine() or not set(block.gpus) <= set(self.gpus) for block in blocks):
            for number in numbers:
                for kind in ("servers", "timings"):
                    for path in self.run.folder.glob(f"{RECORDS}/{kind}/*/{number:04d}-*"):
                        path.unlink()

    def changed_files(self, with_logs: bool) -> dict[str, bytes]:
        """The files that have changed since the last call. Without logs, none that are still growing."""
        folder = self.run.folder
        dates = self._dates(with_logs)
        files = {name: (folder / name).read_bytes() for name, date in dates.items() if self._posted.get(name) != date}
        self._posted |= dates
        studys_folder = json.dumps(str(self._studys_folder))[1:-1]
        for name in files:
            if name.startswith(RECORDS):  # a failure names its log
                files[name] = files[name].replace(str(folder).encode(), studys_folder.encode())
        return files

    def _dates(self, with_logs: bool) -> dict[str, int]:
        """When each file in the run's folders was last written."""
        root = self.run.folder
        places = root.glob("*/") if with_logs else [self.run.status_file, *(root / name for name in ONLY_ADDED)]
        paths = [path for place in places for path in files_under(place).values()]
        whole = [path for path in paths if not path.suffix[1:].isdigit()]  # a sketch in the making ends in a pid
        return {str(path.relative_to(root)): path.stat().st_mtime_ns for path in whole}


def main() -> None:
    file = Path(read_job())
    spec = pickle.loads(file.read_bytes())
    file.unlink()
    work(spec)


if __name__ == "__main__":
    main()
