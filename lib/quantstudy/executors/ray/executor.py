"""The steps of study.ipynb on a cluster. Every task starts as soon as it can; each step waits for its own group."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from quantstudy.cache import cache_folder
from quantstudy.errors import ExplainedError
from quantstudy.executors.base import Executor, announce_failures, require_room, unprepared_schemes
from quantstudy.executors.ray import jobs
from quantstudy.executors.ray.nodes import on_node, survey
from quantstudy.executors.ray.sync import apply_update, known_to
from quantstudy.executors.ray.transfer import FileServer, FileSet, with_files_moved
from quantstudy.runs.folder import Run
from quantstudy.runs.locks import reserve_devices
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
    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan)
        self._pool, self._home = survey(plan.study), ray.get_runtime_context().get_node_id()
        if self._pool.machine.hardware != plan.machine.hardware:
            raise ExplainedError("The cluster's nodes have changed since the plan was made. Run the study again.")
        if self._pool.left_out:
            print(f"{self._pool.left_out} nodes have other hardware than {plan.machine.describe()}, and stay idle.")
        if not plan.study.ray_address:  # a Ray of its own knows nothing of other studies
            reserve_devices(plan.machine, run.folder)
        self._file_server = (
            ray.remote(FileServer).options(num_cpus=0, max_concurrency=8, **on_node(self._home)).remote()
        )
        self._jobs = _jobs_for(run, plan)
        self._arrived: set[int | None] = set()

    def quantize(self, group: Group) -> None:
        jobs = [job for job in self._jobs if not job.groups and job.schemes[0] in group.schemes]
        self._work_until(lambda: all(job.is_done for job in jobs), group, "quantizing")

    def measure(self, group: Group) -> None:
        self._work_until(lambda: group.number in self._arrived, group, "timing")
        announce_failures(self.run, group)

    def close(self) -> None:
        ray.shutdown()  # which ends this study's tasks, and so their servers

    def _work_until(self, is_reached: Callable[[], bool], group: Group, step: str) -> None:
        while not is_reached():
            require_room(self.run)
            for job in self._jobs:
                if not (job.is_done or job.pending) and all(each.is_done for each in job.after):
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
            left = sum(not job.is_done for job in self._jobs)
            self._progress.show((group.number, step), f"{left} of {len(self._jobs)} tasks are left on the cluster")
            if left and not self._pool.is_alive:
                raise ExplainedError("Every node that could do this work is gone. Start one, and run the study again.")
            time.sleep(0.5)

    def _submit(self, job: _Job) -> None:
        devices = max(self.plan.scheme(name).devices for name in job.schemes)
        task = ray.remote(max_calls=1, max_retries=0)(jobs.measure if job.groups else jobs.quantize)
        arguments = [] if job.groups else job.schemes
        job.pending = task.options(name=job.label, **self._pool.reservation(devices)).remote(
            self._order(job), *arguments
        )
        job.attempts += 1

    def _settle(self, job: _Job) -> None:
        pending, job.pending = job.pending, None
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
            # All of a bundle, as its ratios must come from one machine.
            print(f"The node that was {job.label} is lost, so that is run again.", flush=True)
            self._arrived -= {group.number for group in job.groups}

    @functools.cached_property
    def _inputs(self) -> dict[str, FileSet]:
        file_sets = {}

        def note(path: str) -> str:
            file_sets[path] = FileSet.of(Path(path).expanduser().resolve())
            return path

        with_files_moved(self.plan, note)
        return file_sets

    def _order(self, job: _Job) -> jobs.JobSpec:
        schemes = [self.plan.scheme(name) for name in job.schemes]
        saved = [each for each in schemes if job.groups and each.weights.load == "checkpoint"]
        loaded = {each.source.folder for each in schemes if each not in saved}
        models = [self.plan.model, *(each.source for each in schemes)]
        return jobs.JobSpec(
            plan=self.plan.model_copy(update={"groups": job.groups}),
            cache=cache_folder(),
            home=self._home,
            file_server=self._file_server,
            inputs=self._inputs,
            models={each.folder: FileSet.of_model(each, each.folder in loaded) for each in models},
            checkpoints={each.name: FileSet.of_checkpoint(each.folder) for each in saved if each.folder.exists()},
            known=known_to(self.run, self.plan, job.groups),
        )


def _jobs_for(run: Run, plan: Plan) -> list[_Job]:
    quantizing: dict[Path, _Job] = {}
    bundles: list[_Job] = []
    for _, members in itertools.groupby(plan.groups, lambda group: group.bundle):
        groups = list(members)
        schemes = list(dict.fromkeys(key.scheme for group in groups for key in group.variants))
        for scheme in (each for group in groups for each in unprepared_schemes(run, plan, group)):
            if scheme.needs_quantizing:
                quantizing.setdefault(scheme.folder, _Job(f"quantizing {scheme.name}", [scheme.name]))
        after = [quantizing[folder] for name in schemes if (folder := plan.scheme(name).folder) in quantizing]
        # A scheme is scored once, and needs the reference's predictions: from its own bundle, or else from the first.
        others = set(schemes) - {plan.reference} or set(schemes)
        own = {alike for name in others for alike in plan.predicting_like(name)}
        after += [
            earlier for earlier in bundles if own & (set(earlier.schemes) - {plan.reference} or set(earlier.schemes))
        ]
        after += [] if plan.reference in (None, *schemes) else bundles[:1]
        bundles.append(_Job(f"measuring {', '.join(schemes)}", schemes, groups, after))
    return [*quantizing.values(), *bundles]
