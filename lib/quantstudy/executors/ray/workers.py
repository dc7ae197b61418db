"""Workers on a Ray cluster: a task for each job."""

from typing import Any

import ray

from quantstudy.errors import ExplainedError
from quantstudy.executors.jobs import Home, JobSpec, JobUpdate, work
from quantstudy.executors.ray.nodes import on_node, survey
from quantstudy.executors.ray.transfer import FileServer, RayHome
from quantstudy.executors.side_by_side import Ending
from quantstudy.planning.jobs import Job
from quantstudy.runs.plan import Plan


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
        taken = sum(own.devices if self._has_gpus else 1 for own in [*self._running.values(), job])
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
