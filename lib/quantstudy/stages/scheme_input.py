"""What quantize.ipynb's `scheme` parameter names."""

from typing import Any

from quantstudy.config.loader import find_study_file, read_study
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, suggest
from quantstudy.planning.resolving.entries import complete_entries
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.schemes.scheme import Scheme
from quantstudy.stages.preflight import fetch
from quantstudy.stages.search.recipes import require_recipes
from quantstudy.stages.study_input import find_run, plan_with


def _listed_entry(study: Study, name: Any) -> Any:
    """The entry that a plan shows under this name, or else the first of this scheme, or else the name itself."""
    pairs = zip(study.schemes or [], complete_entries(study), strict=True)
    named = [entry.model_copy(update={"name": name}) for entry, completed in pairs if name == completed.name]
    alike = [entry for entry in study.schemes or [] if name == entry.scheme and not entry.name]
    return [*named, *alike, name][0]


def choose_scheme(study: str, name: Any, overrides: dict[str, Any]) -> tuple[Run | None, Plan, Scheme]:
    """Finds a scheme in a run or in a study file. With a file, it may also be one that the file does not list."""
    found = find_run(study, overrides)
    if found:
        run, plan = found
        names = [scheme.name for scheme in plan.schemes]
        if name not in names:
            raise BadInputError(f"This run has no scheme `{name}`. {suggest(str(name), names)}")
        return run, plan, plan.scheme(name)
    entry = _listed_entry(read_study(find_study_file(study), **overrides), name)
    plan = plan_with(study, overrides | {"schemes": [entry], "reference": "baseline", "fair_baseline": False})
    scheme = plan.schemes[-1]
    if scheme not in plan.ready_schemes:
        raise BadInputError(f"`{scheme.name}` cannot run here. {plan.variants[-1].reason}")
    if scheme.needs_quantizing:
        without_tasks = plan.study.model_copy(update={"tasks": []})
        fetch(plan.model_copy(update={"study": without_tasks}))
    plan = require_recipes(plan)
    return None, plan, plan.scheme(scheme.name)
