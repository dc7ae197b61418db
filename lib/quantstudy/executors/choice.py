"""Which executor a study asks for, and the machine on which it works."""

from quantstudy.config.study import Study
from quantstudy.executors.base import Executor
from quantstudy.executors.local import LocalExecutor
from quantstudy.executors.local_workers import LocalWorkers
from quantstudy.executors.ray.nodes import survey
from quantstudy.executors.side_by_side import SideBySide
from quantstudy.hardware import Machine, detect_machine
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan


def executor_for(run: Run, plan: Plan) -> Executor:
    if plan.study.executor == "ray":
        from quantstudy.executors.ray.workers import RayWorkers

        return SideBySide(run, plan, RayWorkers(plan))
    if plan.machine.places > 1 and plan.groups:
        return SideBySide(run, plan, LocalWorkers(run, plan))
    return LocalExecutor(run, plan)


def machine_for(study: Study) -> Machine:
    """The machine to plan for: this one or, on a cluster, one of the nodes that will do the work."""
    return detect_machine() if study.executor == "local" else survey(study).machine
