"""What the parameters of a stage's notebook name: a run or a study file, and a scheme in it."""

from typing import Any

from quantstudy.config.fields import AUTO
from quantstudy.config.loader import find_study_file, read_study
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, suggest
from quantstudy.files import user_path
from quantstudy.planning.entries import complete_entries
from quantstudy.planning.planner import make_plan
from quantstudy.runs.folder import FORMAT, MANIFEST, Run, claim
from quantstudy.runs.plan import Plan
from quantstudy.runs.published import folder_filled_by
from quantstudy.schemes.scheme import Scheme
from quantstudy.stages.preflight import fetch
from quantstudy.stages.search import require_recipes
from quantstudy.stages.start import start_run


def _run_named(study: str, overrides: dict[str, Any]) -> Run | None:
    """The run, if `study` names a run's folder and not a study file."""
    if not (user_path(study) / MANIFEST).is_file():
        return None
    if overrides:
        raise BadInputError(f"A run's parameters are fixed, so `{next(iter(overrides))}` needs a study file.")
    run = Run(study)
    if run.manifest.format < FORMAT:
        raise BadInputError(f"{study} is a run of an earlier release, which no stage adds to. Name its study file.")
    return run


def _plan_of_file(study: str, overrides: dict[str, Any]) -> Plan:
    """Plans a study file, with some of its parameters replaced."""
    of_its_model = {"name": None, "revision": None} if "model" in overrides else {}
    return make_plan(read_study(find_study_file(study), **of_its_model | overrides))


def join_or_start_run(study: str, overrides: dict[str, Any]) -> tuple[Run, Plan]:
    """Opens a run for a stage that runs alone. It adds to the run of the same study, if there is one."""
    if run := _run_named(study, overrides):
        return run, run.plan
    plan = require_recipes(_plan_of_file(study, overrides))
    folder = folder_filled_by(plan.study)
    if (folder / MANIFEST).is_file():
        run = Run(folder)
        if run.plan.study.is_like(plan.study) and run.plan.cache_keys == plan.cache_keys:
            claim(run.folder)
            return run, run.plan
    return start_run(plan)


def choose_scheme(study: str, name: Any, overrides: dict[str, Any]) -> tuple[Run | None, Plan, Scheme]:
    """Finds a scheme in a run or in a study file. With a file, it may also be one that the file does not list."""
    if run := _run_named(study, overrides):
        names = [scheme.name for scheme in run.plan.schemes]
        if name not in names:
            raise BadInputError(f"This run has no scheme `{name}`. {suggest(str(name), names)}")
        return run, run.plan, run.plan.scheme(name)
    entry = _listed_entry(read_study(find_study_file(study), **overrides), name)
    plan = _plan_of_file(study, overrides | {"schemes": [entry], "reference": "baseline", "fair_baseline": False})
    scheme = plan.schemes[-1]
    if scheme not in plan.ready_schemes:
        raise BadInputError(f"`{scheme.name}` cannot run here. {plan.variants[-1].reason}")
    if scheme.needs_quantizing:
        fetch(plan.model_copy(update={"tasks": []}))
    plan = require_recipes(plan)
    return None, plan, plan.scheme(scheme.name)


def _listed_entry(study: Study, name: Any) -> Any:
    """The entry that a plan shows under this name, or else the first of this scheme, or else the name itself."""
    pairs = zip(study.schemes or [], complete_entries(study), strict=True)
    named = [entry.model_copy(update={"name": name}) for entry, completed in pairs if name == completed.name]
    alike = [entry for entry in study.schemes or [] if name == entry.scheme and not entry.name]
    return [*named, *alike, name][0]


def plan_sensitivity(study: str, overrides: dict[str, Any], bits: float) -> tuple[Plan, Scheme]:
    """Plans the scoring of a study's model, in the formats that this machine serves."""
    alone = {"schemes": [{"scheme": AUTO, "bits": bits}], "reference": "baseline", "fair_baseline": False}
    plan = _plan_of_file(study, overrides | alone | {"modes": ["eager"], "control": False, "max_size": None})
    if not plan.awaiting_search:
        raise BadInputError(f"This model's layers cannot be scored here. {plan.variants[-1].reason}")
    return plan, plan.awaiting_search[0]
