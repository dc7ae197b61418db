"""The steps of study.ipynb on a cluster. Every task starts as soon as it can; each step waits for its own group."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from quantstudy.errors import ExplainedError
from quantstudy.execute.cluster import tasks
from quantstudy.execute.cluster.depot import Depot, Parcel, with_files_moved
from quantstudy.execute.cluster.mail import file_letter, known_to
from quantstudy.execute.cluster.nodes import on_node, survey
from quantstudy.execute.conducting import Conductor, announce_failures, require_room, unprepared_schemes
from quantstudy.planning.plan import Plan
from quantstudy.planning.schedule import Group
from quantstudy.runs.cache import cache_folder
from quantstudy.runs.devices import reserve_devices
from quantstudy.runs.folder import Run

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


class ClusterConductor(Conductor):
    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan)
        self._fleet, self._home = survey(plan.study), ray.get_runtime_context().get_node_id()
        if self._fleet.machine.hardware != plan.machine.hardware:
            raise ExplainedError("The cluster's nodes have changed since the plan was made. Run the study again.")
        if self._fleet.left_out:
            print(f"{self._fleet.left_out} nodes have other hardware than {plan.machine.describe()}, and stay idle.")
        if not plan.study.ray_address:  # a Ray of its own knows nothing of other studies
            reserve_devices(plan.machine, run.folder)
        self._depot = ray.remote(Depot).options(num_cpus=0, max_concurrency=8, **on_node(self._home)).remote()
        self._jobs = _jobs_for(run, plan)
        self._arrived: set[int | None] = set()

    def quantize(self, group: Group) -> None:
        jobs = [job for job in self._jobs if not job.groups and job.schemes[0] in dict(group.variants)]
        self._work_until(lambda: all(job.is_done for job in jobs), group, "quantizing")

    def measure(self, group: Group) -> None:
        self._work_until(lambda: group.number in self._arrived, group, "timing")
        announce_failures(self.run, group)

    def __exit__(self, *error: object) -> None:
        ray.shutdown()  # which ends this study's tasks, and so their servers
        super().__exit__(*error)

    def _work_until(self, is_reached: Callable[[], bool], group: Group, step: str) -> None:
        while not is_reached():
            require_room(self.run)
            for job in self._jobs:
                if not (job.is_done or job.pending) and all(each.is_done for each in job.after):
                    self._submit(job)
            running = {job.pending: job for job in self._jobs if job.pending}
            ended, _ = ray.wait(list(running), timeout=0)
            for letter in ray.get(self._depot.collect.remote()):  # after the wait: a task posts before it ends
                file_letter(self.run, letter)
                self._arrived.add(letter.group)
                if letter.group:
                    print(f"Group {letter.group} was measured on node {letter.node[:8]}.", flush=True)
            for pending in ended:
                self._settle(running[pending])
            left = sum(not job.is_done for job in self._jobs)
            self._progress.show((group.number, step), f"{left} of {len(self._jobs)} tasks are left on the cluster")
            if left and not self._fleet.is_alive:
                raise ExplainedError("Every node that could do this work is gone. Start one, and run the study again.")
            time.sleep(0.5)

    def _submit(self, job: _Job) -> None:
        devices = max(self.plan.scheme(name).devices for name in job.schemes)
        task = ray.remote(max_calls=1, max_retries=0)(tasks.measure if job.groups else tasks.quantize)
        arguments = [] if job.groups else job.schemes
        job.pending = task.options(name=job.label, **self._fleet.reservation(devices)).remote(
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
    def _inputs(self) -> dict[str, Parcel]:
        parcels = {}

        def note(path: str) -> str:
            parcels[path] = Parcel.of(Path(path).expanduser().resolve())
            return path

        with_files_moved(self.plan, note)
        return parcels

    def _order(self, job: _Job) -> tasks.Order:
        schemes = [self.plan.scheme(name) for name in job.schemes]
        saved = [each for each in schemes if job.groups and each.load == "checkpoint"]
        loaded = {each.source.folder for each in schemes if each not in saved}
        models = [self.plan.model, *(each.source for each in schemes)]
        return tasks.Order(
            plan=self.plan.model_copy(update={"groups": job.groups}),
            cache=cache_folder(),
            home=self._home,
            depot=self._depot,
            inputs=self._inputs,
            models={each.folder: Parcel.of_model(each, each.folder in loaded) for each in models},
            checkpoints={each.name: Parcel.of_checkpoint(each.folder) for each in saved if each.folder.exists()},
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
        own = set(schemes) - {plan.reference} or set(schemes)
        after += [earlier for earlier in bundles if own & set(earlier.schemes)]
        after += [] if plan.reference in (None, *schemes) else bundles[:1]
        bundles.append(_Job(f"measuring {', '.join(schemes)}", schemes, groups, after))
    return [*quantizing.values(), *bundles]
