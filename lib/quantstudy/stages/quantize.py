"""Making a scheme's checkpoint: for quantize.ipynb, and again for an export on a machine whose cache lacks it."""

import contextlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantstudy.cache import damaged_file, mark_of, work_folder
from quantstudy.data.calibration import calibration_entries, calibration_revision
from quantstudy.data.log import keep_log
from quantstudy.diagnosis import describe_failure, diagnose, read_log
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.files import set_aside
from quantstudy.hardware import detect_machine
from quantstudy.models.checkpoint import download, find_checkpoint
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Failure, Quantized
from quantstudy.schemes.own_code import own_frames, references_in
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.launcher import gpus_for_quantizing, quantizer_environment


def quantize(scheme: Scheme, plan: Plan, run: Run | None, gpus: tuple[int, ...] | None = None) -> Quantized:
    """Writes the scheme's checkpoint, unless it needs none or the cache has it. A failure is returned, not raised."""
    if scheme.weights.awaits_search:
        raise ExplainedError(f"The search of `{scheme.name}` failed, so it has no recipe. Run the study again.")
    result = Quantized(scheme=scheme.name)
    if scheme.weights.load == "checkpoint":
        set_aside_if_damaged(scheme.folder)
        with FileLock(scheme.folder.with_name(f".{scheme.folder.name}.lock")):  # two studies make it once
            result.from_cache = not scheme.needs_quantizing
            if not result.from_cache:
                keep_log(plan)  # the quantizer reads its calibration text from there
                log = run.log(f"quantize-{scheme.name}") if run else work_folder("logs") / f"{scheme.folder.name}.log"
                job = scheme.weights.model_dump(mode="json")
                result.failure = run_on_devices("quantstudy.schemes.quantizer", job, log, plan, scheme.devices, gpus)
        if mark := mark_of(scheme.folder):
            result.seconds = mark.seconds
            result.digest = mark.digest
    if run:
        store_quantized(run, result)
    return result


def store_quantized(run: Run, record: Quantized) -> None:
    """Stores it with the plan's first group, so that a failure counts until the study is run again."""
    run.add(record.model_copy(update={"group": run.plan.groups[0].number if run.plan.groups else 0}))


def run_on_devices(
    module: str, job: Any, log: Path, plan: Plan, devices: int = 1, held: tuple[int, ...] | None = None
) -> Failure | None:
    """Runs a module that loads the model, in a child process. It takes the `held` GPUs, or else reserves some."""
    try:
        with gpus_for_quantizing(plan, devices, log) if held is None else contextlib.nullcontext(held) as gpus:
            Child(module, job, log, quantizer_environment(gpus)).wait()
    except ChildFailedError as error:
        failure = diagnose("quantizing", log, exit_status=error.status)
        if frames := own_frames(read_log(log)):
            told = {"meaning": "Its own code raised an error.", "remedy": "Mend it, and run the study again."}
            return failure.model_copy(update=told | {"error": f"{failure.error}\n{frames}"})
        return failure.as_told_of(plan.study)
    return None


def set_aside_if_damaged(checkpoint: Path) -> None:
    if damaged := damaged_file(checkpoint):
        set_aside(checkpoint, damaged)


def make_checkpoint(scheme: Scheme, plan: Plan, run: Run | None) -> Path:
    """Quantizes the scheme, says what was done, and returns the folder that vLLM loads. A failure is raised."""
    result = quantize(scheme, plan, run)
    if result.failure:
        raise ExplainedError(describe_failure(scheme.name, result.failure))
    if result.from_cache:
        print("The cache already holds this checkpoint.")
    elif result.seconds is None:
        print("No checkpoint is needed: vLLM loads the model as it is, and applies any recipe as it does so.")
    else:
        print(f"Quantized in {result.seconds:.0f} s.")
    return scheme.folder


def remake_checkpoint(plan: Plan, name: str) -> Path:
    """Applies the scheme's stored recipe to the same revision of its model and the same calibration text."""
    scheme = plan.scheme(name).model_copy(deep=True)
    weights = scheme.weights
    if references := references_in(weights.recipe):
        raise BadInputError(
            f"This machine lacks the checkpoint of {name}, and an export never runs the code that made it "
            f"({', '.join(references)}). Run the study again here, and export from that run."
        )
    source = weights.source
    where, revision = (source.source, source.revision) if source.on_hub else (str(source.folder), None)
    weights.source = find_checkpoint(where, revision, lambda _: source.shape)
    changed = ["model"] if weights.source.revision != source.revision else []
    if weights.calibration and weights.calibration_revision != weights.calibration.source:  # once known by name alone
        calibration_entries(weights.calibration)
        if calibration_revision(weights.calibration) != weights.calibration_revision:
            changed.append("calibration text")
    if changed:
        raise BadInputError(
            f"This machine lacks the checkpoint of {name}, and the {' and the '.join(changed)} changed since the "
            "study, so its results would not vouch for a new one. Run the study again."
        )
    print(f"This machine lacks the checkpoint of {name}, so it is made from the run's recipe.", flush=True)
    download(weights.source)
    return make_checkpoint(scheme, plan.model_copy(update={"machine": detect_machine()}), run=None)
