"""The steps that the notebooks take to run a study. docs/api.md describes each.

The notebooks import from here and from `quantstudy.api` alone, so the modules behind these names are free to move.
"""

from quantstudy.executors.choice import executor_for, machine_for
from quantstudy.notebooks.parameters import is_on, notebook_parameters, study_from, study_overrides
from quantstudy.paths import notebook_path
from quantstudy.planning.describing.text import describe_plan, describe_search, describe_work_left, shell_command
from quantstudy.planning.planner import make_plan
from quantstudy.report.render import render_report
from quantstudy.report.summary import describe_results, write_data_files
from quantstudy.schemes.inspection import planned_layers, stored_tensors
from quantstudy.schemes.mixed.allocation import least_divergent
from quantstudy.speed.turns import order_of_turns
from quantstudy.stages.exit_status import require_success
from quantstudy.stages.measure import Measurement
from quantstudy.stages.own_answers import Judge
from quantstudy.stages.quantize import make_checkpoint
from quantstudy.stages.scheme_input import choose_scheme
from quantstudy.stages.scoring import check_modes, score
from quantstudy.stages.search.sensitivity import plan_sensitivity, score_sensitivity
from quantstudy.stages.start import join_or_start_run, start_run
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
