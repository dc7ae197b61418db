"""Opening the run that a study fills."""

import functools
from typing import Any

from quantstudy.accuracy.answers import set_aside_damaged_answers
from quantstudy.data.log import keep_log
from quantstudy.models.contents import content_digest
from quantstudy.planning.study_file import keep_study_file
from quantstudy.runs.folder import Run, claim, release
from quantstudy.runs.plan import Plan
from quantstudy.runs.published import folder_filled_by
from quantstudy.runs.records import Failure, Quantized
from quantstudy.stages.naming import in_its_own_folder
from quantstudy.stages.preflight import fetch, with_hub_data_known
from quantstudy.stages.quantize import set_aside_if_damaged
from quantstudy.stages.resume import Carryover
from quantstudy.stages.search.recipes import require_recipes, with_recipes_found
from quantstudy.stages.single_server import reference_starts
from quantstudy.stages.study_input import find_run, plan_with


def start_run(plan: Plan) -> tuple[Run, Plan]:
    """Opens the study's run, and returns it with a plan of the work that it still lacks. Any search comes first."""
    plan.require_something_to_run()
    known = with_hub_data_known(plan)
    plan, is_checked = in_its_own_folder(known), known is not plan
    folder = plan.study.run_folder
    claim(folder)
    try:
        keep_log(plan.study)
        failures: dict[str, Failure] = {}
        for scheme in plan.ready_schemes:
            if scheme.weights.load == "checkpoint":
                set_aside_if_damaged(scheme.folder)
        if plan.awaiting_search:
            fetch(plan, checks_data=not is_checked)  # so that bad data is refused before the search
            plan, failures = with_recipes_found(plan)
            keep_log(plan.study)  # it was planned again, and the log may have grown
        carryover = Carryover(plan, functools.partial(reference_starts, plan))
        plan = carryover.remaining_plan()
        if plan.groups:
            fetch(plan, checks_data=not is_checked)
        contents = {scheme.name: content_digest(scheme.source) for scheme in plan.ready_schemes}
        plan = plan.model_copy(update={"study": plan.study.with_found(contents=contents)})
        run = carryover.open(plan)
        keep_study_file(run)
        if plan.groups:
            set_aside_damaged_answers(run)
        for name, failure in failures.items():
            run.save(Quantized(scheme=name, failure=failure))
        return run, plan
    except BaseException:
        release(folder)
        raise


def join_or_start_run(study: str, overrides: dict[str, Any]) -> tuple[Run, Plan]:
    """Opens a run for a stage that runs alone. It adds to the run of the same study, if there is one."""
    found = find_run(study, overrides)
    if found:
        return found
    plan = require_recipes(plan_with(study, overrides))
    found = find_run(str(folder_filled_by(plan.study)), {})
    if found:
        run, stored = found
        ours, theirs = (own.study.model_dump(exclude={"found", "name"}) for own in (plan, stored))
        if ours == theirs and stored.cache_keys == plan.cache_keys:
            claim(run.folder)
            return run, stored
    return start_run(plan)
