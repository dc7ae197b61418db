"""From a plan to a run: the last checks, the downloads and the folder."""

import functools
import os
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from quantstudy.errors import BadInputError
from quantstudy.execute.resuming import Carryover
from quantstudy.planning.needs import checkpoints_of, study_needs
from quantstudy.planning.plan import Plan, make_plan
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.cache import cache_folder, free_disk_bytes
from quantstudy.runs.folder import MANIFEST, Run, claim, release
from quantstudy.serving.diagnosis import diagnose, read_log
from quantstudy.study.checkpoints import download
from quantstudy.study.parameters import Calibration
from quantstudy.study.reading import find_study_file, read_study
from quantstudy.study.tasks import BUILTIN, Task
from quantstudy.units import format_bytes

REFUSAL = "Bad input: "


def calibrations_of(plan: Plan) -> list[Calibration]:
    return [scheme.calibration for scheme in plan.ready_schemes if scheme.calibration and scheme.needs_quantizing]


def fetch(plan: Plan) -> None:
    """Everything that the study reads. The weights come last, so that a misspelt task is not found an hour later."""
    plan.require_something_to_run()
    needs = study_needs(plan)
    _check_disk(Path(HF_HUB_CACHE), sum(needs.download_bytes.values()), "HF_HOME")
    _check_disk(cache_folder(), needs.checkpoint_bytes, "QUANTSTUDY_CACHE")
    for checkpoint in [plan.model, *checkpoints_of(plan)]:
        download(checkpoint, weights=False)
    if _has_data_to_check(plan):
        _check_data(plan)
    for checkpoint in checkpoints_of(plan):
        if size := needs.download_bytes.get(checkpoint.source):
            print(f"Downloading {checkpoint.source} (about {format_bytes(size)})", flush=True)
        download(checkpoint)


def start_run(plan: Plan) -> tuple[Run, Plan]:
    """Opens the study's run, and returns it with a plan of the work that it still lacks."""
    from quantstudy.execute.alone import reference_starts  # which needs this module

    plan.require_something_to_run()
    folder = plan.study.run_folder
    claim(folder)
    try:
        carryover = Carryover(plan, functools.partial(reference_starts, plan))
        plan = carryover.remaining_plan()
        if plan.groups:
            fetch(plan)
        return carryover.open(plan), plan
    except BaseException:
        release(folder)
        raise


def open_run(study: str) -> tuple[Run, Plan] | None:
    """If `study` names a run's folder and not a study file."""
    if not (Path(study).expanduser() / MANIFEST).is_file():
        return None
    run = Run(study)
    return run, Plan.model_validate(run.plan)


def join_or_start_run(study: str, overrides: dict[str, Any]) -> tuple[Run, Plan]:
    """For a stage that runs alone: it adds to the run of the same study, if there is one."""
    if found := open_run(study):
        if overrides:
            raise BadInputError(f"A run's parameters are fixed, so `{next(iter(overrides))}` needs a study file.")
        return found
    plan = plan_with(study, overrides)
    found = open_run(str(plan.study.run_folder))
    if found and (found[1].study.model_dump(), found[1].stamps) == (plan.study.model_dump(), plan.stamps):
        claim(plan.study.run_folder)
        return found
    return start_run(plan)


def plan_with(study: str, overrides: dict[str, Any]) -> Plan:
    own_name = {"name": None, "revision": None} if "model" in overrides else {}  # they belong to the file's model
    return make_plan(read_study(find_study_file(study), **own_name | overrides))


def _check_disk(folder: Path, needed: int, variable: str) -> None:
    if needed > (free := free_disk_bytes(folder)):
        raise BadInputError(
            f"The study needs about {format_bytes(needed)} in {folder}, which has {format_bytes(free)} free. "
            f"Free some space, or point {variable} at a larger disk."
        )


def _has_data_to_check(plan: Plan) -> bool:
    """Checking imports transformers and lm-eval, which the built-in text at its default sizes does not call for."""
    study, usual = plan.study, Calibration()
    return bool(
        any(task != Task(name=BUILTIN, limit=task.limit) for task in study.tasks)
        or any(workload.prompts for workload in plan.workloads)
        or any(
            each.source != BUILTIN or each.samples * each.length > usual.samples * usual.length
            for each in calibrations_of(plan)
        )
        or (study.tasks and (study.trust_remote_code or "tokenizer.json" not in plan.model.file_bytes))
    )


def _check_data(plan: Plan) -> None:
    log = cache_folder() / "logs" / f"check-{os.getpid()}.log"
    try:
        Child("quantstudy.execute.checker", plan.model_dump(mode="json"), log).wait()
    except ChildFailedError as error:
        _, refused, reason = read_log(log).rpartition(REFUSAL)
        failure = diagnose("starting", log, exit_status=error.status)
        raise BadInputError(
            reason.strip()
            if refused
            else f"The tasks or the calibration text cannot be loaded: {failure.error}. See {log}."
        ) from None
    log.unlink()
