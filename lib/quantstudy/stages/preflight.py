"""What comes between planning and running: checks of the disk and the data, and the downloads."""

import os
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from quantstudy.cache import cache_folder, free_disk_bytes, work_folder
from quantstudy.config.tasks import BUILTIN, Task
from quantstudy.data.calibration import is_on_hub
from quantstudy.data.lm_eval_tasks import is_unchanged
from quantstudy.diagnosis import diagnose
from quantstudy.errors import BadInputError
from quantstudy.models.checkpoint import download
from quantstudy.planning.compatibility import require_sound
from quantstudy.planning.library_checks import LibraryChecks
from quantstudy.planning.planner import with_keys_renewed
from quantstudy.planning.work import checkpoint_bytes, checkpoints_of, download_bytes
from quantstudy.processes.child import ChildFailedError, Remote
from quantstudy.processes.inspector import inspecting
from quantstudy.runs.plan import Plan
from quantstudy.units import format_bytes


def with_hub_data_known(plan: Plan) -> Plan:
    """The plan with the content of its data sets in its keys, as a data set on the hub can change under its name."""
    calibrations = [scheme.calibration for scheme in plan.ready_schemes if scheme.calibration]
    unknown = [task for task in plan.tasks if task.is_from_lm_eval and not is_unchanged(plan.study, task)]
    if not (unknown or any(map(is_on_hub, calibrations))):
        return plan
    download(plan.model, weights=False)
    _check_data(plan)
    return with_keys_renewed(plan)


def fetch(plan: Plan, checks_data: bool = True) -> None:
    """Downloads all that the study reads. The weights come last, so that a misspelt task is found at once."""
    plan.require_something_to_run()
    downloads = download_bytes(plan)
    _check_disk(Path(HF_HUB_CACHE), sum(downloads.values()), "HF_HOME")
    _check_disk(cache_folder(), checkpoint_bytes(plan), "QUANTSTUDY_CACHE")
    checkpoints = [plan.model, *checkpoints_of(plan)]
    for checkpoint in checkpoints:
        download(checkpoint, weights=False)
    if checks_data and _has_data_to_check(plan):
        _check_data(plan)
    for checkpoint in checkpoints_of(plan):
        if size := downloads.get(checkpoint.source):
            print(f"Downloading {checkpoint.source} (about {format_bytes(size)})", flush=True)
        download(checkpoint)
    if downloads:  # the plan could not check files whose headers the hub gives only with the whole file
        libraries = LibraryChecks(plan)
        with inspecting():
            for checkpoint in checkpoints:
                require_sound(checkpoint, libraries)


def _check_disk(folder: Path, needed: int, variable: str) -> None:
    free = free_disk_bytes(folder)
    if needed > free:
        raise BadInputError(
            f"The study needs about {format_bytes(needed)} in {folder}, which has {format_bytes(free)} free. "
            f"Free some space, or point {variable} at a larger disk."
        )


def _has_data_to_check(plan: Plan) -> bool:
    """Whether the study reads more than the built-in text at its default sizes.

    Checking imports transformers and lm-eval, which is too slow to do for nothing.
    """
    tasks = [task for task in plan.tasks if not task.is_requests]
    has_own_tasks = any(not task.is_builtin or task != Task(name=task.name, limit=task.limit) for task in tasks)
    has_own_prompts = any(workload.prompts for workload in plan.workloads)
    calibrations = [scheme.calibration for scheme in plan.ready_schemes if scheme.needs_quantizing]
    has_own_calibration = any(calibration and calibration.source != BUILTIN for calibration in calibrations)
    return has_own_tasks or has_own_prompts or has_own_calibration


def _check_data(plan: Plan) -> None:
    log = work_folder("logs") / f"check-{os.getpid()}.log"
    checker = Remote("quantstudy.stages.data_check", log)
    try:
        checker.call("check", plan)
    except ChildFailedError as error:
        cause = diagnose("starting", log, exit_status=error.status).error
        raise BadInputError(f"The tasks or the calibration text cannot be loaded: {cause}. See {log}.") from None
    finally:
        checker.stop()
    log.unlink()
