"""The work that a plan has left: its jobs, the disk and memory that they need, and roughly how long they take."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from quantstudy.config.study import Calibration
from quantstudy.config.workloads import Workload, searched_workloads
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning import memory
from quantstudy.planning.schemes import FEWEST_SAMPLES, MOST_SAMPLES
from quantstudy.runs.plan import Group, Plan
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import MOST_TRIALS

# The forecast's figures for a CPU come from studies on two cores. Those for a GPU are guesses.
_USED_SHARE = 0.25  # of a time limit, as most scoring and timing is decided early
_CPU_START_SECONDS = 10
_GPU_START_SECONDS = 60
_COMPILED_START = 2  # times as long as another start
_WRITTEN_BYTES_PER_SECOND = 2e8
_NATIVE_BFLOAT16 = 4  # times as fast, for serving and scoring, where arithmetic is the limit


class _Pace(NamedTuple):
    """Seconds for each billion parameters."""

    decoding_step: float
    served_token: float
    calibration_token: float
    scored_item: float


_ONE_CORE = _Pace(decoding_step=0.17, served_token=0.025, calibration_token=0.2, scored_item=5)
_ONE_GPU = _Pace(decoding_step=0.002, served_token=1e-5, calibration_token=0.001, scored_item=0.05)


@dataclass(eq=False)
class Job:
    """Quantizing one scheme or, with groups, measuring a bundle of them on the same devices."""

    schemes: list[str]
    devices: int
    groups: list[Group] = field(default_factory=list)
    after: list["Job"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{'measuring' if self.groups else 'quantizing'} {', '.join(self.schemes)}"


def jobs_for(plan: Plan, has_failed: Callable[[str], bool] = lambda scheme: False) -> list[Job]:
    """A job for each bundle and for each checkpoint that is to be made, in the order in which they should start.

    On one machine a bundle waits for no checkpoint. It begins with the reference, and makes any that is missing.
    """
    shares_cache = plan.study.executor == "local"
    quantizing: dict[Path, Job] = {}
    bundles: list[Job] = []
    for _, members in itertools.groupby(plan.groups, lambda group: group.bundle):
        groups = list(members)
        names = list(dict.fromkeys(key.scheme for group in groups for key in group.variants))
        schemes = list(map(plan.scheme, names))
        needed = [
            quantizing.setdefault(scheme.folder, Job([scheme.name], scheme.devices))
            for scheme in schemes
            if scheme.needs_quantizing and not has_failed(scheme.name)
        ]
        after = ([] if shares_cache else needed) + _bundles_to_wait_for(plan, names, bundles)
        bundles.append(Job(names, max(scheme.devices for scheme in schemes), groups, after))
    slowest_first = sorted(quantizing.values(), key=lambda job: not plan.scheme(job.schemes[0]).calibration)
    return [*bundles, *slowest_first] if shares_cache else [*slowest_first, *bundles]


def _bundles_to_wait_for(plan: Plan, schemes: list[str], earlier: list[Job]) -> list[Job]:
    """The earlier bundles whose scores a bundle of these schemes needs.

    Schemes that predict alike are scored once. Scoring needs the reference's predictions, which come from the bundle
    itself or else from the first.
    """
    alike = {other for name in _measured_for(plan, schemes) for other in plan.predicting_like(name)}
    awaited = [bundle for bundle in earlier if alike & _measured_for(plan, bundle.schemes)]
    if plan.reference is not None and plan.reference not in schemes:
        awaited += earlier[:1]
    return awaited


def _measured_for(plan: Plan, schemes: list[str]) -> set[str]:
    """The schemes that a bundle is there to measure: all but the reference, unless that is alone in it."""
    others = {name for name in schemes if name != plan.reference}
    return others or set(schemes)


def checkpoints_of(plan: Plan) -> list[Checkpoint]:
    """The models and given checkpoints that the plan's ready schemes read, each once."""
    by_folder = {scheme.source.folder: scheme.source for scheme in plan.ready_schemes}
    return list(by_folder.values())


def server_starts(plan: Plan) -> int:
    return sum(len(group.variants) - len(plan.staying_up(group)) for group in plan.groups)


def checkpoint_bytes(plan: Plan) -> int:
    """The disk that the checkpoints which are still to be made will take."""
    sizes = {scheme.folder: memory.weight_bytes(scheme) for scheme in plan.ready_schemes if scheme.needs_quantizing}
    for scheme in plan.awaiting_search:
        if scheme.weights.search and not scheme.weights.search.bits:
            # A search holds its candidates at once, and each can be nearly as large as the model.
            sizes[scheme.folder] = MOST_TRIALS * scheme.weights.unquantized_bytes
    return sum(sizes.values())


def download_bytes(plan: Plan) -> dict[str, int]:
    """What is still to download, by source. Where a mirror of the hub gives no sizes, they are estimated."""
    downloads = {}
    for scheme in plan.ready_schemes:
        missing = scheme.source.missing_files()
        if missing:
            estimate = memory.weight_bytes(scheme) if scheme.source.quantization else scheme.weights.unquantized_bytes
            downloads[scheme.source.source] = sum(missing.values()) or estimate
    return downloads


def peak_memory_bytes(plan: Plan) -> int:
    """The main memory of the study itself, with its largest quantizer or its largest group of CPU servers."""
    peaks = [memory.quantizer_bytes(scheme) for scheme in plan.ready_schemes]
    for scheme in plan.awaiting_search:
        main, _ = memory.search_bytes(scheme, plan.machine)
        peaks.append(main)
    if not plan.machine.gpus:
        for group in plan.groups:
            servers = [memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan) for key in group.variants]
            peaks.append(sum(servers))
    return memory.STUDY_BYTES + max(peaks, default=0)


def step_seconds(plan: Plan) -> dict[int, dict[str, float]]:
    """Guesses how long each step of each group takes, from its starts, its fixed work and the time limits."""
    study = plan.study
    searched = searched_workloads(plan.workloads)
    seconds: dict[int, dict[str, float]] = {}
    seen: set[str] = set()
    for group in plan.groups:
        new = [plan.scheme(name) for name in group.schemes if name not in seen]
        seen.update(group.schemes)
        timed = [workload for workload in plan.workloads for _ in group.timed.get(workload.name, [])]
        searches = 0 if group.only_scores else len(searched) * len(group.variants)
        seconds[group.number] = {
            "quantizing": sum(_quantizing_seconds(scheme, plan) for scheme in new),
            "starting": sum(_start_seconds(key.mode, plan) for key in group.variants),
            "scoring": _scoring_seconds(plan) * len(new),
            "timing": sum(_timing_seconds(workload, plan) for workload in timed),
            "searching": _USED_SHARE * study.confirm_seconds * searches,
        }
    return seconds


def _pace_of(plan: Plan) -> _Pace:
    """The seconds that the plan's model takes on the plan's machine."""
    billions = plan.model.shape.parameters / 1e9
    if plan.machine.gpus:
        return _Pace(*(billions * seconds for seconds in _ONE_GPU))
    per_core = billions / plan.machine.cores
    arithmetic = per_core / (_NATIVE_BFLOAT16 if plan.machine.has_native_bfloat16 else 1)
    return _Pace(
        decoding_step=_ONE_CORE.decoding_step * per_core,
        served_token=_ONE_CORE.served_token * arithmetic,
        calibration_token=_ONE_CORE.calibration_token * per_core,
        scored_item=_ONE_CORE.scored_item * arithmetic,
    )


def _timing_seconds(workload: Workload, plan: Plan) -> float:
    """A variant takes a share of its time limit, or longer where its fewest rounds do."""
    pace = _pace_of(plan)
    steps = math.ceil(workload.requests / workload.concurrency) * workload.mean_output_tokens
    tokens = workload.requests * (workload.mean_input_tokens + workload.mean_output_tokens)
    serving = steps * pace.decoding_step + tokens * pace.served_token
    arriving = workload.requests / workload.rate if workload.rate else 0
    return max(_USED_SHARE * plan.study.timing_seconds, plan.study.rounds * max(serving, arriving))


def _scoring_seconds(plan: Plan) -> float:
    """A scheme answers every item that a `limit` fixes, and takes a share of its time limit for the other tasks."""
    limits = [plan.limit_of(task) for task in plan.tasks]
    fixed = [limit for limit in limits if isinstance(limit, int)]
    growing = _USED_SHARE * plan.study.accuracy_seconds if len(fixed) < len(limits) else 0
    return sum(fixed) * _pace_of(plan).scored_item + growing


def forecast_seconds(plan: Plan) -> int:
    """A rough figure for all the work that the plan has left, with its bundles side by side where they can be."""
    steps = step_seconds(plan)
    bundles: dict[int, float] = defaultdict(float)
    device_seconds = 0.0
    for group in plan.groups:
        seconds = sum(steps[group.number].values())
        bundles[group.bundle] += seconds
        device_seconds += seconds * max(plan.variant(key).devices for key in group.variants)
    shared_out = min(sum(bundles.values()), device_seconds / plan.machine.places)
    working = max([shared_out, *bundles.values()])
    return round(working + sum(_search_seconds(scheme, plan) for scheme in plan.awaiting_search))


def _search_seconds(scheme: Scheme, plan: Plan) -> float:
    assert scheme.weights.search
    quantizing = _quantizing_seconds(scheme, plan)
    trials = 0 if scheme.weights.search.bits else MOST_TRIALS
    return quantizing / 2 + trials * (quantizing + _start_seconds("eager", plan))


def _start_seconds(mode: str, plan: Plan) -> float:
    seconds = _GPU_START_SECONDS if plan.machine.gpus else _CPU_START_SECONDS
    return _COMPILED_START * seconds if mode == "compiled" else seconds


def _quantizing_seconds(scheme: Scheme, plan: Plan) -> float:
    """The time to make a scheme's checkpoint, as if none were cached, so that a plan is the same each time."""
    if scheme.weights.load != "checkpoint":
        return 0
    writing = scheme.weights.unquantized_bytes / _WRITTEN_BYTES_PER_SECOND
    return writing + (calibrating_seconds(plan, scheme.calibration) if scheme.calibration else 0)


def calibrating_seconds(plan: Plan, calibration: Calibration | None = None) -> float:
    """The time to calibrate the plan's model on some text, by default the study's."""
    calibration = calibration or plan.study.calibration
    samples = calibration.samples or (MOST_SAMPLES if plan.machine.gpus else FEWEST_SAMPLES)
    return samples * calibration.length * _pace_of(plan).calibration_token
