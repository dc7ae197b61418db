"""The steps of quantize.ipynb."""

import contextlib
import json
import time
from pathlib import Path

from filelock import FileLock

from quantstudy.cache import cache_folder
from quantstudy.diagnosis.causes import describe_failure, diagnose
from quantstudy.errors import ExplainedError
from quantstudy.files import write_atomically
from quantstudy.processes.child import Child, ChildFailedError, child_environment
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Quantized
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.command import allocator_environment, device_environment


def quantize(scheme: Scheme, plan: Plan, run: Run | None) -> Quantized:
    """Writes the scheme's checkpoint, unless it needs none or the cache has it. A failure is returned, not raised."""
    if scheme.weights.awaits_search:
        raise ExplainedError(f"The search of `{scheme.name}` failed, so it has no recipe. Run the study again.")
    result = Quantized(scheme=scheme.name)
    if scheme.weights.load == "checkpoint":
        lock = scheme.folder.with_name(f".{scheme.folder.name}.lock")
        with FileLock(lock) if scheme.needs_quantizing else contextlib.nullcontext():  # two studies make it once
            result = _run_quantizer(scheme, plan, run) if scheme.needs_quantizing else _from_cache(scheme)
    if run:
        run.save(result)
    return result


def _run_quantizer(scheme: Scheme, plan: Plan, run: Run | None) -> Quantized:
    log = run.log(f"quantize-{scheme.name}") if run else cache_folder() / "logs" / f"{scheme.folder.name}.log"
    # Servers may be compiling beside it, and threads that spin while they wait would starve them.
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} | child_environment()
    environment |= device_environment(plan.machine, len(plan.machine.gpus)) | allocator_environment(plan.machine)
    began = time.monotonic()
    try:
        Child("quantstudy.schemes.quantizer", scheme.weights.model_dump(mode="json"), log, environment).wait()
    except ChildFailedError as error:
        return Quantized(scheme=scheme.name, failure=diagnose("quantizing", log, exit_status=error.status))
    seconds = time.monotonic() - began
    write_atomically(_timing_note(scheme), json.dumps(seconds))
    return Quantized(scheme=scheme.name, seconds=seconds)


def _from_cache(scheme: Scheme) -> Quantized:
    result = Quantized(scheme=scheme.name, from_cache=True)
    with contextlib.suppress(OSError, ValueError):
        result.seconds = json.loads(_timing_note(scheme).read_text())
    return result


def _timing_note(scheme: Scheme) -> Path:
    """The file in a checkpoint that says how long it took to make, for the studies that reuse it."""
    return scheme.folder / "quantizing-seconds.txt"


def make_checkpoint(scheme: Scheme, plan: Plan, run: Run | None) -> Path:
    """Quantizes the scheme, says what was done, and returns the folder that vLLM loads. A failure is raised."""
    result = quantize(scheme, plan, run)
    if result.failure:
        raise ExplainedError(describe_failure(scheme.name, result.failure))
    if result.seconds and not result.from_cache:
        print(f"Quantized in {result.seconds:.0f} s.")
    else:
        messages = {
            "checkpoint": "The cache already holds this checkpoint.",
            "on-the-fly": "No checkpoint is needed: vLLM applies the recipe as it loads the model.",
            "as-is": "There is nothing to quantize: this checkpoint is served as it is.",
        }
        print(messages[scheme.weights.load])
    return scheme.folder
