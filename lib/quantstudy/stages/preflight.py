"""From a plan to a run: the last checks, the downloads and the folder."""

import os
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from quantstudy.cache import cache_folder, free_disk_bytes
from quantstudy.config.study import Calibration
from quantstudy.config.tasks import BUILTIN, Task
from quantstudy.diagnosis.causes import diagnose, read_log
from quantstudy.errors import BadInputError
from quantstudy.models.checkpoint import download
from quantstudy.planning.requirements import checkpoints_of, study_requirements
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.plan import Plan
from quantstudy.units import format_bytes

REFUSAL = "Bad input: "


def calibrations_of(plan: Plan) -> list[Calibration]:
    return [scheme.calibration for scheme in plan.ready_schemes if scheme.calibration and scheme.needs_quantizing]


def fetch(plan: Plan) -> None:
    """Everything that the study reads. The weights come last, so that a misspelt task is not found an hour later."""
    plan.require_something_to_run()
    needs = study_requirements(plan)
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
        Child("quantstudy.stages.data_check", plan.model_dump(mode="json"), log).wait()
    except ChildFailedError as error:
        _, refused, reason = read_log(log).rpartition(REFUSAL)
        failure = diagnose("starting", log, exit_status=error.status)
        raise BadInputError(
            reason.strip()
            if refused
            else f"The tasks or the calibration text cannot be loaded: {failure.error}. See {log}."
        ) from None
    log.unlink()
