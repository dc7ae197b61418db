"""Workers for the GPUs of this machine: a process for each job, which posts its updates to a private folder."""

import base64
import os
import pickle
import time
from dataclasses import dataclass
from pathlib import Path

from quantstudy.diagnosis.causes import diagnose
from quantstudy.executors.file_sets import FileSet
from quantstudy.executors.jobs import Home, JobSpec, JobUpdate, work
from quantstudy.executors.side_by_side import Ending
from quantstudy.files import write_atomically
from quantstudy.planning.estimates import memory
from quantstudy.planning.jobs import Job
from quantstudy.processes.child import Child, ChildFailedError, read_job
from quantstudy.processes.scratch import Scratch
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.units import GB

_SERVING_BYTES = 8 * GB  # of main memory, for each GPU


@dataclass(frozen=True)
class Mailbox:
    folder: Path
    node = ""
    is_here = True

    def post(self, update: JobUpdate) -> None:
        write_atomically(self.folder / f"{time.monotonic_ns():020}-{os.getpid()}.update", pickle.dumps(update))

    def fetch(self, file_set: FileSet, folder: Path) -> None:
        """The disk is shared."""

    def send(self, folder: Path, destination: Path) -> None:
        """The disk is shared."""


class LocalWorkers:
    module = "quantstudy.executors.local_workers"

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run = run
        self._plan = plan
        self._scratch = Scratch(for_sockets=False)
        self._running: dict[Job, Child] = {}
        self._started = 0
        self.home: Home = Mailbox(self._scratch.folder)

    def has_room_for(self, job: Job) -> bool:
        """Each job finds its own GPUs, and waits if somebody else has taken them since the plan."""
        plan = self._plan
        jobs = [*self._running, job]
        devices = sum(own.devices for own in jobs)
        schemes = {name for own in jobs for name in own.schemes}
        needed = devices * _SERVING_BYTES + sum(memory.quantizer_bytes(plan.scheme(name)) for name in schemes)
        has_memory = needed <= memory.usable_bytes(plan.study, plan.machine)
        return not self._running or (devices <= plan.machine.places and has_memory)

    def start(self, job: Job, spec: JobSpec) -> None:
        self._started += 1
        log = self._run.log(f"job-{self._started}-{job.schemes[-1]}")
        self._running[job] = Child(self.module, base64.b64encode(pickle.dumps(spec)).decode(), log)

    def news(self) -> tuple[list[JobUpdate], list[Ending]]:
        endings = [self._end(job) for job, child in list(self._running.items()) if not child.is_running]
        updates = []
        for path in sorted(self._scratch.folder.glob("[0-9]*.update")):
            updates.append(pickle.loads(path.read_bytes()))
            path.unlink()
        return updates, endings

    def _end(self, job: Job) -> Ending:
        try:
            self._running.pop(job).wait()
        except ChildFailedError as error:
            cause = diagnose("measuring", error.log, exit_status=error.status).error
            return Ending(job, f"{cause} (see {error.log})", was_lost=error.status < 0)
        return Ending(job)

    def close(self) -> None:
        for child in self._running.values():
            child.stop()
        self._scratch.close()


def main() -> None:
    work(pickle.loads(base64.b64decode(read_job())))


if __name__ == "__main__":
    main()
