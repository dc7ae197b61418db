"""What a stage's `study` parameter names: a run's folder, or a study file."""

from typing import Any

from quantstudy.config.loader import find_study_file, read_study
from quantstudy.errors import BadInputError
from quantstudy.files import user_path
from quantstudy.planning.planner import make_plan
from quantstudy.runs.folder import MANIFEST, Run
from quantstudy.runs.plan import Plan


def find_run(study: str, overrides: dict[str, Any]) -> tuple[Run, Plan] | None:
    """The run and its plan, if `study` names a run's folder and not a study file."""
    if not (user_path(study) / MANIFEST).is_file():
        return None
    if overrides:
        raise BadInputError(f"A run's parameters are fixed, so `{next(iter(overrides))}` needs a study file.")
    run = Run(study)
    return run, run.plan


def plan_with(study: str, overrides: dict[str, Any]) -> Plan:
    """Plans a study file, with some of its parameters replaced."""
    own_name = {"name": None, "revision": None} if "model" in overrides else {}  # they belong to the file's model
    return make_plan(read_study(find_study_file(study), **own_name | overrides))
