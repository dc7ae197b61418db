"""Running a study's jobs side by side. The workers are processes on this machine's GPUs, or Ray's tasks."""

import itertools
import pickle
import time
from collections import Counter
from typing import NamedTuple, Protocol

from quantstudy.analysis.missing import missing
from quantstudy.cache import cache_folder, require_room
from quantstudy.diagnosis import diagnose
from quantstudy.errors import ExplainedError
from quantstudy.executors.jobs import ONLY_ADDED, JobSpec, take_updates
from quantstudy.executors.local import Executor
from quantstudy.files import write_atomically
from quantstudy.planning import memory
from quantstudy.planning.work import Job, jobs_for
from quantstudy.processes.child import Child, ChildFailedError, Scratch
from quantstudy.runs.folder import RECORDS, Run
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Quantized
from quantstudy.units import GB

_SERVING_BYTES = 8 * GB  # of main memory, for each GPU
_ATTEMPTS = 3


class Ending(NamedTuple):
    job: Job
    error: str = ""
    was_lost: bool = False  # the worker or its node died, through no fault of the job's


class Workers(Protocol):
    def has_room_for(self, job: Job) -> bool: ...

    def start(self, job: Job, spec: JobSpec) -> None: ...

    def endings(self) -> list[Ending]:
        """The jobs that have ended since the last call."""

    def close(self) -> None: ...


class SideBySide(Executor):
    """This executor starts every job as soon as it can. `measure` waits until its group's results have arrived."""

    def __init__(self, run: Run, plan: Plan, workers: Workers) -> None:
        super().__init__(run, plan)
        self._workers = workers
        self._mailbox = Scratch(for_sockets=False)
        left = missing(plan, run)
        failed = {name for name, record in left.evidence.quantized.items() if record.failure}
        bundles = {group.bundle for group in left.groups}
        unfinished = [group for group in plan.groups if group.bundle in bundles]
        self._waiting = jobs_for(plan.model_copy(update={"groups": unfinished}), failed.__contains__)
        self._jobs = len(self._waiting)
        self._opening = _opening_of(plan, unfinished)
        self._done: set[Job] = set()
        self._attempts: Counter[Job] = Counter()
        self._arrived = {group.number for group in plan.groups if group not in unfinished}
        self.progress.forget_announcement()

    def quantize(self, group: Group) -> None:
        """Does nothing, since the jobs quantize."""

    def measure(self, group: Group) -> None:
        require_room(self.run.folder, cache_folder())
        while group.number not in self._arrived:
            self._start_jobs()
            endings = self._workers.endings()  # first, so that the last updates of these jobs are in the mailbox
            for ended_group, files in take_updates(self._mailbox.folder):
                self._store(ended_group, files)
            for ending in endings:
                self._settle(ending)
            self._show(group)
            time.sleep(0.25)
        self._show_failures(group)

    def close(self) -> None:
        self._workers.close()
        self._mailbox.close()

    def _start_jobs(self) -> None:
        for job in list(self._waiting):
            if not (job.groups or self.plan.scheme(job.schemes[0]).needs_quantizing):
                self._waiting.remove(job)
                self._done.add(job)
            elif self._done.issuperset(job.after) and self._has_what_it_shares(job) and self._workers.has_room_for(job):
                self._workers.start(job, self._spec_for(job))
                self._waiting.remove(job)
                self._attempts[job] += 1

    def _has_what_it_shares(self, job: Job) -> bool:
        return not job.groups or job.groups[0].number in self._opening or self._arrived.issuperset(self._opening)

    def _store(self, ended_group: int | None, files: dict[str, bytes]) -> None:
        """Writes a job's files into the run: records after the files that they name, and servers' outcomes last."""
        for name in sorted(files, key=lambda name: (name.startswith(RECORDS), "/servers/" in name)):
            if not (name.startswith(ONLY_ADDED) and (self.run.folder / name).exists()):
                write_atomically(self.run.folder / name, files[name])
        if ended_group:
            self._arrived.add(ended_group)
            self.progress.end_group(ended_group)

    def _settle(self, ending: Ending) -> None:
        """A job that was lost is run again. Any other failure ends the study."""
        job, error, was_lost = ending
        if not error:
            self._done.add(job)
            if not job.groups:
                self._pass_on_failure(job.schemes[0])
            return
        if not was_lost or self._attempts[job] == _ATTEMPTS:
            raise ExplainedError(
                f"A worker failed at {job}: {error}\nFinished results are safe; the same command carries on."
            )
        print(f"The worker that was {job} is lost, so that is run again.", flush=True)
        self._arrived -= {group.number for group in job.groups}
        self._waiting.insert(0, job)

    def _pass_on_failure(self, scheme: str) -> None:
        """A job that only quantizes has no group. If it failed, the groups that need its checkpoint are told."""
        stored = self.run.read(Quantized, self.plan.cache_keys.of_checkpoint(scheme))
        of_jobs = [record for record in stored if not record.group]
        for group in self.plan.groups:
            if scheme in group.schemes and of_jobs and of_jobs[-1].failure:
                self.run.add(of_jobs[-1].model_copy(update={"group": group.number}))

    def _show(self, group: Group) -> None:
        announced = self.progress.announcement()
        latest = f"; {announced[-1]}" if announced else ""
        self.progress.show(group.number, f"{self._jobs - len(self._done)} of {self._jobs} jobs are left{latest}")

    def _spec_for(self, job: Job) -> JobSpec:
        plan = self.plan.model_copy(update={"groups": job.groups})
        known = self._known_to(job) if job.groups else {}
        return JobSpec(plan, job.schemes, job.devices, known, self._mailbox.folder)

    def _known_to(self, job: Job) -> dict[str, bytes]:
        """The run's records, and the answers and sketches that the job could need, by their names in the run."""
        run = self.run
        schemes = [*job.schemes, self.plan.reference or job.schemes[0]]
        folders = [run.answer_folder(name, task.name) for name in schemes for task in self.plan.tasks]
        folders += [run.sketch_folder(self.plan, task.name) for task in self.plan.tasks]
        folders += [run.sketches / self.plan.cache_keys.schemes[name] for name in schemes]
        paths = [path for folder in folders for path in folder.glob("[!.]*.*")] + run.record_files()
        return {str(path.relative_to(run.folder)): path.read_bytes() for path in paths if path.is_file()}


def _opening_of(plan: Plan, groups: list[Group]) -> set[int]:
    """The first bundle's opening groups, in which the reference compiles and answers once for all the bundles.

    On a GPU a seed does not fix an answer across batches, and vLLM does not write its cache of graphs atomically.
    """
    opening = list(itertools.takewhile(lambda group: group.schemes == [plan.reference], groups))
    opening = [group for group in opening if group.bundle == opening[0].bundle]
    is_shared = plan.tasks or any(key.mode == "compiled" for group in opening for key in group.variants)
    return {group.number for group in opening} if plan.machine.gpus and is_shared else set()


class LocalWorkers:
    """A process for each job, on the GPUs of this machine."""

    module = "quantstudy.executors.jobs"

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run = run
        self._plan = plan
        self._running: dict[Job, Child] = {}
        self._started = 0

    def has_room_for(self, job: Job) -> bool:
        """Whether the plan's GPUs and memory hold one more job. The job itself waits for GPUs that others took."""
        plan = self._plan
        jobs = [*self._running, job]
        devices = sum(each.devices for each in jobs)
        schemes = {name for each in jobs for name in each.schemes}
        needed = devices * _SERVING_BYTES + sum(memory.quantizer_bytes(plan.scheme(name)) for name in schemes)
        has_memory = needed <= memory.usable_bytes(plan)
        return not self._running or (devices <= plan.machine.places and has_memory)

    def start(self, job: Job, spec: JobSpec) -> None:
        self._started += 1
        log = self._run.log(f"job-{self._started}-{job.schemes[-1]}")
        file = spec.mailbox / f"{self._started}.job"  # a pipe would hold the study up until the worker has imported
        write_atomically(file, pickle.dumps(spec))
        self._running[job] = Child(self.module, str(file), log)

    def endings(self) -> list[Ending]:
        return [self._end(job) for job, child in list(self._running.items()) if not child.is_running]

    def _end(self, job: Job) -> Ending:
        try:
            self._running.pop(job).wait()
        except ChildFailedError as error:
            cause = diagnose("measuring", error.log, exit_status=error.status).error
            return Ending(job, f"{cause} (see {error.log})", was_lost=error.status < 0)
        return Ending(job)

    def close(self) -> None:
        for child in self._running.values():
            child.close()
