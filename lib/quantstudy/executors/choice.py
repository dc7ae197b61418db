"""Which executor a study asks for, and the machine on which it works."""

from quantstudy.config.study import Study
from quantstudy.executors.base import Executor
from quantstudy.executors.local import LocalExecutor
from quantstudy.executors.ray.nodes import survey
from quantstudy.hardware import Machine, detect_machine
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan


def executor_for(run: Run, plan: Plan) -> Executor:
    if plan.study.executor == "local":
        return LocalExecutor(run, plan)
    from quantstudy.executors.ray.executor import RayExecutor

    return RayExecutor(run, plan)


def machine_for(study: Study) -> Machine:
    """The machine to plan for: this one or, on a cluster, one of the nodes that will do the work."""
    return detect_machine() if study.executor == "local" else survey(study).machine
