"""Opening the run that a study fills: choosing its folder, fetching what it reads, and finding what it lacks."""

import itertools
from pathlib import Path

from quantstudy.accuracy.answers import Answers
from quantstudy.data.log import forget_other_logs, keep_log
from quantstudy.files import file_name
from quantstudy.models.checkpoint import content_digest
from quantstudy.planning.planner import moved_to
from quantstudy.planning.scheduler import with_groups
from quantstudy.planning.study_file import keep_study_file
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import FORMAT, MANIFEST, Run, claim, release
from quantstudy.runs.plan import Plan
from quantstudy.runs.published import unnamed_runs
from quantstudy.runs.records import Failure, Quantized
from quantstudy.stages.preflight import fetch, with_hub_data_known
from quantstudy.stages.quantize import set_aside_if_damaged, store_quantized
from quantstudy.stages.search import with_recipes_found


def start_run(plan: Plan) -> tuple[Run, Plan]:
    """Opens the study's run, and returns it with a plan of the work that it still lacks. Any search comes first."""
    plan.require_something_to_run()
    known = with_hub_data_known(plan)
    is_checked = known is not plan
    plan = moved_to(known, folder_for(known))
    claim(plan.folder)
    try:
        forget_other_logs(plan)
        keep_log(plan)
        for scheme in plan.ready_schemes:
            if scheme.weights.load == "checkpoint":
                set_aside_if_damaged(scheme.folder)
        failures: dict[str, Failure] = {}
        if plan.awaiting_search:
            fetch(plan, checks_data=not is_checked)  # so that bad data is refused before the search
            plan, failures = with_recipes_found(plan)
        earlier = _earlier_run(plan.folder)
        plan = with_groups(plan, earlier if earlier and earlier.manifest.format == FORMAT else None)
        if plan.groups:
            fetch(plan, checks_data=not is_checked)
        contents = {scheme.name: content_digest(scheme.source) for scheme in plan.ready_schemes}
        run = _open(plan.model_copy(update={"contents": contents}), earlier)
        for name, failure in failures.items():
            store_quantized(run, Quantized(scheme=name, failure=failure))
        return run, run.plan
    except BaseException:
        release(plan.folder)
        raise


def _earlier_run(folder: Path) -> Run | None:
    if not (folder / MANIFEST).exists():
        return None
    run = Run(folder)
    run.set_aside_damaged()
    return run


def _open(plan: Plan, earlier: Run | None) -> Run:
    """Writes the plan into the run. If that hides results of the earlier plan, a copy goes on showing them."""
    if earlier and _would_hide(plan, earlier):
        print(f"The study has changed. The run as it was is now in {earlier.keep_a_copy()}", flush=True)
    is_carried_on = earlier and earlier.manifest.format == FORMAT and Evidence(earlier, plan).outcomes
    run = Run.create(plan.folder, plan, created=earlier.manifest.created if earlier and is_carried_on else "")
    keep_study_file(run)
    for folder in run.answers.glob("*/*/") if plan.groups else []:
        Answers(folder)  # which sets damaged ones aside here, where the user sees it
    return run


def _would_hide(plan: Plan, run: Run) -> bool:
    """Whether the run holds a timing, a score or a rate that counts for its plan, and would not for this one."""

    def results(evidence: Evidence) -> set[tuple[str, ...]]:
        timed = {(*block.key, block.workload) for block in evidence.blocks}
        scored = {(name, task.entry) for name, scores in evidence.scores.items() for task in scores.tasks}
        searched = {(*search.key, search.workload, "rate") for search in evidence.searches if not search.is_skipped}
        return timed | scored | searched

    kept = results(Evidence(run, plan.model_copy(update={"groups": run.plan.groups})))
    unknown = {scheme.name for scheme in plan.awaiting_search}  # whose keys come with their search
    hidden = results(Evidence(run)) - (kept if run.manifest.format == FORMAT else set())
    return any(scheme not in unknown for scheme, *_ in hidden)


def folder_for(plan: Plan) -> Path:
    """Where the run goes. A study without a `name` never takes a folder in which it would hide another's results."""
    usual = plan.study.run_folder
    runs = unnamed_runs(plan.study)
    same = [run for run in runs if run.plan.study.is_like(plan.study)]
    for run in same or runs:
        run.set_aside_damaged()
        if same or not _would_hide(plan, run):
            return run.folder
    if not runs:
        return usual
    earlier = {scheme.name for scheme in runs[0].plan.schemes}
    new = [file_name(scheme.name) for scheme in plan.schemes if scheme.name not in earlier]
    stem = "-".join([usual.name, *new[:2]])[:90]
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(usual.with_name(name) for name in names if not usual.with_name(name).exists())
