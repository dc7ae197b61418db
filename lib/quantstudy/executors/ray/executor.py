"""The executor that runs a study on a Ray cluster."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from quantstudy import redaction
from quantstudy.cache import cache_folder, require_room
from quantstudy.errors import ExplainedError
from quantstudy.executors.base import Executor, unprepared_schemes
from quantstudy.executors.ray import jobs
from quantstudy.executors.ray.nodes import on_node, survey
from quantstudy.executors.ray.sync import apply_update, known_to, tokenized_prompts
from quantstudy.executors.ray.transfer import FileServer, FileSet, with_files_moved
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan

_ATTEMPTS = 3


@dataclass(eq=False)
class _Job:
    """Quantizing one scheme or, with groups, measuring a bundle of them."""

    label: str
    schemes: list[str]
    groups: list[Group] = field(default_factory=list)
    after: list["_Job"] = field(default_factory=list)
    pending: Any = None
    attempts: int = 0
    is_done: bool = False


class RayExecutor(Executor):
    """Runs the notebooks as Ray tasks. Every task starts as soon as it can; each step waits for its own group."""

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan)
        self._pool = survey(plan.study)
        self._home = ray.get_runtime_context().get_node_id()
        if self._pool.machine.hardware != plan.machine.hardware:
            raise ExplainedError("The cluster's nodes have changed since the plan was made. Run the study again.")
        if self._pool.left_out:
            print(f"{self._pool.left_out} nodes have other hardware than {plan.machine.describe()}, and stay idle.")
        file_server = ray.remote(FileServer).options(num_cpus=0, max_concurrency=8, **on_node(self._home))
        self._file_server = file_server.remote()
        self._jobs = _jobs_for(run, plan)
        self._arrived: set[int | None] = set()
        self._progress.forget_announcement()

    def quantize(self, group: Group) -> None:
        needed = [job for job in self._jobs if not job.groups and job.schemes[0] in group.schemes]
        self._work_until(lambda: all(job.is_done for job in needed), group, "quantizing")

    def measure(self, group: Group) -> None:
        self._work_until(lambda: group.number in self._arrived, group, "timing")
        self._announce_failures(group)

    def close(self) -> None:
        ray.shutdown()  # which ends this study's tasks, and so their servers

    def _work_until(self, is_reached: Callable[[], bool], group: Group, step: str) -> None:
        """Submits jobs and stores what they send back, until `is_reached` holds."""
        require_room(self.run.folder, cache_folder())
        while not is_reached():
            for job in self._jobs:
                if not (job.is_done or job.pending) and all(earlier.is_done for earlier in job.after):
                    self._submit(job)
            running = {job.pending: job for job in self._jobs if job.pending}
            ended, _ = ray.wait(list(running), timeout=0)
            for update in ray.get(self._file_server.collect.remote()):  # after the wait: a task posts before it ends
                apply_update(self.run, update)
                self._arrived.add(update.group)
                if update.group:
                    print(f"Group {update.group} was measured on node {update.node[:8]}.", flush=True)
            for pending in ended:
                self._settle(running[pending])
            left = len([job for job in self._jobs if not job.is_done])
            latest = f"; {announced[2]}" if (announced := self._progress.announcement()) else ""
            self._progress.show((group.number, step), f"{left} of {len(self._jobs)} tasks are left{latest}")
            if left and not self._pool.is_alive:
                raise ExplainedError("Every node that could do this work is gone. Start one, and run the study again.")
            time.sleep(0.5)

    def _submit(self, job: _Job) -> None:
        devices = max(self.plan.scheme(name).devices for name in job.schemes)
        function = jobs.measure if job.groups else jobs.quantize
        arguments = [] if job.groups else job.schemes
        task = ray.remote(max_calls=1, max_retries=0)(function)
        reserved = task.options(name=job.label, **self._pool.reservation(devices))
        job.pending = reserved.remote(self._spec_for(job), *arguments)
        job.attempts += 1

    def _settle(self, job: _Job) -> None:
        """Marks an ended job as done or, if its node was lost, to be run again. Any other failure ends the study."""
        pending = job.pending
        job.pending = None
        try:
            ray.get(pending)
            job.is_done = True
        except ray.exceptions.RayError as error:
            was_lost = not isinstance(error, ray.exceptions.RayTaskError)
            if not was_lost or job.attempts == _ATTEMPTS:
                cause = str(getattr(error, "cause", error)).strip()[:600]
                raise ExplainedError(
                    f"A node failed at {job.label}: {cause}\nFinished results are safe; the same command carries on."
                ) from None
            print(f"The node that was {job.label} is lost, so that is run again.", flush=True)
            self._arrived -= {group.number for group in job.groups}

    @functools.cached_property
    def _inputs(self) -> dict[str, FileSet]:
        """The user's own files that the plan names, by the path that the user wrote."""
        file_sets = {}

        def note(path: str) -> str:
            file_sets[path] = FileSet.of(Path(path).expanduser().resolve())
            return path

        with_files_moved(self.plan, note)
        return file_sets

    def _spec_for(self, job: _Job) -> jobs.JobSpec:
        schemes = [self.plan.scheme(name) for name in job.schemes]
        saved = [scheme for scheme in schemes if job.groups and scheme.weights.load == "checkpoint"]
        # A node that serves only a model's checkpoint needs its config and tokenizer, but not its weights.
        loaded = {scheme.source.folder for scheme in schemes if scheme not in saved}
        models = [self.plan.model, *(scheme.source for scheme in schemes)]
        written = [scheme for scheme in saved if scheme.folder.exists()]
        return jobs.JobSpec(
            plan=self.plan.model_copy(update={"groups": job.groups}),
            cache=cache_folder(),
            home=self._home,
            file_server=self._file_server,
            inputs=self._inputs,
            models={model.folder: FileSet.of_model(model, model.folder in loaded) for model in models},
            checkpoints={scheme.name: FileSet.of_checkpoint(scheme.folder) for scheme in written},
            known=known_to(self.run, self.plan, job.groups),
            prompts=tokenized_prompts(self.plan) if job.groups else {},
            secrets=redaction.kept(),
        )


def _jobs_for(run: Run, plan: Plan) -> list[_Job]:
    """A job for each checkpoint that is to be made, and one for each bundle of groups."""
    quantizing: dict[Path, _Job] = {}
    bundles: list[_Job] = []
    for _, members in itertools.groupby(plan.groups, lambda group: group.bundle):
        groups = list(members)
        schemes = list(dict.fromkeys(key.scheme for group in groups for key in group.variants))
        for group in groups:
            for scheme in unprepared_schemes(run, plan, group):
                if scheme.needs_quantizing:
                    quantizing.setdefault(scheme.folder, _Job(f"quantizing {scheme.name}", [scheme.name]))
        folders = [plan.scheme(name).folder for name in schemes]
        after = [quantizing[folder] for folder in folders if folder in quantizing]
        after += _bundles_to_wait_for(plan, schemes, bundles)
        bundles.append(_Job(f"measuring {', '.join(schemes)}", schemes, groups, after))
    return [*quantizing.values(), *bundles]


def _bundles_to_wait_for(plan: Plan, schemes: list[str], earlier: list[_Job]) -> list[_Job]:
    """The earlier bundles whose scores a bundle of these schemes needs.

    Schemes that predict alike are scored once. Scoring needs the reference's predictions, which come from the bundle
    itself or else from the first.
    """
    alike = {other for name in _own_schemes(plan, schemes) for other in plan.predicting_like(name)}
    awaited = [bundle for bundle in earlier if alike & _own_schemes(plan, bundle.schemes)]
    if plan.reference is not None and plan.reference not in schemes:
        awaited += earlier[:1]
    return awaited


def _own_schemes(plan: Plan, schemes: list[str]) -> set[str]:
    """The schemes that a bundle is there to measure: all but the reference, unless that is alone in it."""
    others = {name for name in schemes if name != plan.reference}
    return others or set(schemes)
