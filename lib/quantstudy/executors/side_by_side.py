"""The executor that runs jobs side by side. Its workers are processes on this machine's GPUs, or Ray's tasks."""

import functools
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Protocol

from quantstudy import redaction
from quantstudy.cache import cache_folder, require_room
from quantstudy.errors import ExplainedError
from quantstudy.executors.base import Executor
from quantstudy.executors.file_sets import FileSet, with_files_moved
from quantstudy.executors.jobs import Home, JobSpec, JobUpdate
from quantstudy.executors.sync import apply_update, known_to, tokenized_prompts
from quantstudy.planning.describing.duration import job_seconds
from quantstudy.planning.jobs import Job, deal_out, jobs_for
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan

_ATTEMPTS = 3


class Ending(NamedTuple):
    job: Job
    error: str = ""
    was_lost: bool = False  # its worker or node, through no fault of the job's


class Workers(Protocol):
    home: Home

    def has_room_for(self, job: Job) -> bool: ...

    def start(self, job: Job, spec: JobSpec) -> None: ...

    def news(self) -> tuple[list[JobUpdate], list[Ending]]:
        """Since the last call. A job's last update comes no later than its ending."""

    def close(self) -> None: ...


class SideBySide(Executor):
    """Every job starts as soon as it can, and each step waits for its own group."""

    def __init__(self, run: Run, plan: Plan, workers: Workers) -> None:
        super().__init__(run, plan)
        self._workers = workers
        failed = {name for name, record in run.quantized().items() if record.failure}
        self._waiting = jobs_for(plan, failed.__contains__)
        self._guesses = job_seconds(plan, self._waiting)
        self._began: dict[Job, float] = {}
        self._ends: dict[Job, float] = {}  # as each job last forecast it, or as it was
        self._done: set[Job] = set()
        self._attempts: Counter[Job] = Counter()
        self._arrived: set[int | None] = set()
        self._progress.forget_announcement()

    def quantize(self, group: Group) -> None:
        """The jobs see to that."""

    def measure(self, group: Group) -> None:
        require_room(self.run.folder, cache_folder())
        while group.number not in self._arrived:
            self._start_jobs()
            updates, endings = self._workers.news()
            for update in updates:
                self._store(update)
            for ending in endings:
                self._settle(ending)
            self._show(group)
            time.sleep(0.25)
        self._announce_failures(group)

    def close(self) -> None:
        self._workers.close()

    def _show_reporting(self, group: Group) -> None:
        self._show(group)

    def _start_jobs(self) -> None:
        for job in list(self._waiting):
            if not (job.groups or self.plan.scheme(job.schemes[0]).needs_quantizing):
                self._waiting.remove(job)
                self._done.add(job)
            elif self._done.issuperset(job.after) and self._workers.has_room_for(job):
                self._workers.start(job, self._spec_for(job))
                self._waiting.remove(job)
                self._attempts[job] += 1
                self._began[job] = time.monotonic()

    def _store(self, update: JobUpdate) -> None:
        apply_update(self.run, update)
        self._arrived.add(update.group)
        for job in self._began:
            if update.seconds_left and job.groups and job.groups[0].bundle == update.bundle:
                self._ends[job] = time.monotonic() + update.seconds_left
        if update.group:
            print(f"Group {update.group} was measured on {update.place}.", flush=True)

    def _settle(self, ending: Ending) -> None:
        """A job that was lost is run again. Any other failure ends the study."""
        job, error, was_lost = ending
        if not error:
            self._done.add(job)
            self._ends[job] = time.monotonic()
            return
        if not was_lost or self._attempts[job] == _ATTEMPTS:
            raise ExplainedError(
                f"A worker failed at {job}: {error}\nFinished results are safe; the same command carries on."
            )
        print(f"The worker that was {job} is lost, so that is run again.", flush=True)
        self._arrived -= {group.number for group in job.groups}
        self._waiting.insert(0, job)
        self._ends.pop(job, None)
        del self._began[job]

    def _show(self, group: Group) -> None:
        now = time.monotonic()
        guessed = sum(self._guesses[job] for job in self._ends)
        pace = sum(self._ends[job] - self._began[job] for job in self._ends) / guessed if guessed else 1
        left = {
            job: max(1, self._ends.get(job, began + pace * self._guesses[job]) - now)
            for job, began in self._began.items()
            if job not in self._done
        }
        left |= {job: pace * self._guesses[job] for job in self._waiting}
        seconds = max(end for end, _ in deal_out(left, self.plan.machine.places))
        latest = f"; {announced[2]}" if (announced := self._progress.announcement()) else ""
        self._progress.show_left(group.number, f"{len(left)} of {len(self._guesses)} jobs are left{latest}", seconds)

    @functools.cached_property
    def _inputs(self) -> dict[str, FileSet]:
        """The user's own files that the plan names, by the path that the user wrote."""
        file_sets = {}

        def note(path: str) -> str:
            file_sets[path] = FileSet.of(Path(path).expanduser().resolve())
            return path

        with_files_moved(self.plan, note)
        return file_sets

    def _spec_for(self, job: Job) -> JobSpec:
        schemes = [self.plan.scheme(name) for name in job.schemes]
        saved = [scheme for scheme in schemes if job.groups and scheme.weights.load == "checkpoint"]
        # A node that serves only a model's checkpoint needs its config and tokenizer, but not its weights.
        loaded = {scheme.source.folder for scheme in schemes if scheme not in saved}
        models = [self.plan.model, *(scheme.source for scheme in schemes)]
        written = [scheme for scheme in saved if scheme.folder.exists()]
        return JobSpec(
            plan=self.plan.model_copy(update={"groups": job.groups}),
            schemes=job.schemes,
            devices=job.devices,
            cache=cache_folder(),
            home=self._workers.home,
            inputs=self._inputs,
            models={model.folder: FileSet.of_model(model, model.folder in loaded) for model in models},
            checkpoints={scheme.name: FileSet.of_checkpoint(scheme.folder) for scheme in written},
            known=known_to(self.run, self.plan, job.groups),
            prompts=tokenized_prompts(self.plan) if job.groups else {},
            secrets=redaction.kept(),
        )
