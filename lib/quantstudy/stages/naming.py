"""Where a study without a `name` goes. It never displaces the results of another."""

import itertools

from quantstudy.files import file_name
from quantstudy.planning.planner import make_plan
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.published import unnamed_runs


def in_its_own_folder(plan: Plan) -> Plan:
    """Its own run if it has one, or else one that it only adds to, or else a new one beside them."""
    study = plan.study
    runs = unnamed_runs(study)
    own = [run for run in runs if run.plan.study.found.asked in (study.as_asked, "")]
    fitting = own[-1:] or [run for run in runs if _keeps_all_of(run, plan)]
    name = fitting[0].folder.name if fitting else _new_name(plan, runs)
    if name == study.run_folder.name:
        return plan
    return make_plan(study.model_copy(update={"name": name}), plan.machine)


def _keeps_all_of(run: Run, plan: Plan) -> bool:
    same = run.plan.cache_keys.shared_with(plan.cache_keys)
    searched = {scheme.name for scheme in plan.awaiting_search}  # whose keys are not known yet
    run.set_aside_damaged()
    return all(
        block.key in plan.ready_variants
        and block.scheme in {*same.schemes, *searched}
        and block.workload in same.timings
        for group in run.groups()
        for block in group.blocks
    ) and all(
        name in {*same.predictions, *searched} and scores.seconds.keys() <= same.tasks.keys()
        for name, scores in run.scores().items()
    )


def _new_name(plan: Plan, runs: list[Run]) -> str:
    """The model's, and if that is taken, with the schemes that are new."""
    usual = plan.study.run_folder
    if not runs:
        return usual.name
    earlier = {scheme.name for scheme in runs[0].plan.schemes}
    new = [file_name(scheme.name) for scheme in plan.schemes if scheme.name not in earlier]
    stem = "-".join([usual.name, *new[:2]])[:90]
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not usual.with_name(name).exists())
