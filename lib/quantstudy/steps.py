"""The steps that the notebooks take to run a study. docs/api.md describes each.

The notebooks import from here and from `quantstudy.api` alone, so the modules behind these names are free to move.
"""

from quantstudy.analysis.frames import Results
from quantstudy.errors import OverBudgetError, VariantsFailedError
from quantstudy.executors.cluster import machine_for
from quantstudy.executors.local import Executor
from quantstudy.executors.side_by_side import LocalWorkers, SideBySide
from quantstudy.notebooks.parameters import is_on, notebook_parameters, study_from, study_overrides
from quantstudy.paths import notebook_path
from quantstudy.planning.describing import describe_plan, describe_search, describe_work_left, shell_command
from quantstudy.planning.planner import make_plan
from quantstudy.report.render import render_report
from quantstudy.report.summary import describe_results, write_data_files
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.schemes.quantizer import planned_layers, stored_tensors
from quantstudy.schemes.search import least_divergent
from quantstudy.speed.turns import order_of_turns
from quantstudy.stages.judge import Judge, check_modes, score
from quantstudy.stages.measure import Measurement
from quantstudy.stages.quantize import make_checkpoint
from quantstudy.stages.search import score_sensitivity
from quantstudy.stages.stage_input import choose_scheme, join_or_start_run, plan_sensitivity
from quantstudy.stages.start import start_run
from quantstudy.stages.timing import Timing

__all__ = [
    "Judge",
    "Measurement",
    "Timing",
    "check_modes",
    "choose_scheme",
    "describe_plan",
    "describe_results",
    "describe_search",
    "describe_work_left",
    "executor_for",
    "is_on",
    "join_or_start_run",
    "least_divergent",
    "machine_for",
    "make_checkpoint",
    "make_plan",
    "notebook_parameters",
    "notebook_path",
    "order_of_turns",
    "plan_sensitivity",
    "planned_layers",
    "render_report",
    "require_success",
    "score",
    "score_sensitivity",
    "shell_command",
    "start_run",
    "stored_tensors",
    "study_from",
    "study_overrides",
    "write_data_files",
]


_REFUSED_STATUSES = {"never": (), "outside": ("outside",), "undecided": ("outside", "undecided")}  # by `fail_on`


def require_success(results: Results) -> None:
    """Raises if a variant failed, or if a scheme misses the accuracy budget in a way that `fail_on` names."""
    asked_for = [key for key in results.keys if not results.plan.scheme(key.scheme).is_fair_baseline]
    failed = [str(key) for key in asked_for if results.failure(key)]
    if failed:
        raise VariantsFailedError(f"{len(failed)} of {len(results.keys)} variants failed: {', '.join(failed)}.")
    budget = results.study.accuracy_budget
    refused = _REFUSED_STATUSES[budget.fail_on if budget else "never"]
    judgements = results.judgements(budget)
    added = {scheme.name for scheme in results.plan.schemes if scheme.is_control or scheme.is_fair_baseline}
    over = [
        f"{name} is {judgement.status}"
        for name, judgement in judgements.items()
        if judgement.status in refused and name not in added
    ]
    if over:
        raise OverBudgetError(f"Against the accuracy budget, {', '.join(over)}.")


def executor_for(run: Run, plan: Plan) -> Executor:
    """What runs the stages: this process, one for each free GPU, or Ray's tasks."""
    if plan.study.executor == "ray":
        from quantstudy.executors.ray_workers import RayWorkers

        return SideBySide(run, plan, RayWorkers(plan))
    if plan.machine.places > 1 and plan.groups:
        return SideBySide(run, plan, LocalWorkers(run, plan))
    return Executor(run, plan)
