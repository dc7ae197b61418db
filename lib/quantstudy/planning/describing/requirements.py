"""What a whole study will take: downloads, disk, memory and server starts."""

from dataclasses import dataclass

from quantstudy.data.calibration import is_on_hub
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning.estimates import memory
from quantstudy.runs.plan import Group, Plan
from quantstudy.schemes.mixed.search import MOST_TRIALS, Search
from quantstudy.schemes.scheme import Scheme


@dataclass(frozen=True)
class Requirements:
    """Estimates for the work that a plan has left."""

    download_bytes: dict[str, int]
    data_sets: list[str]
    checkpoint_bytes: int
    memory_bytes: int
    server_starts: int


def checkpoints_of(plan: Plan) -> list[Checkpoint]:
    """The models and given checkpoints that the plan's ready schemes read, each once."""
    by_folder = {scheme.source.folder: scheme.source for scheme in plan.ready_schemes}
    return list(by_folder.values())


def study_requirements(plan: Plan) -> Requirements:
    to_quantize = [scheme for scheme in plan.ready_schemes if scheme.needs_quantizing]
    checkpoint_bytes = {scheme.folder: memory.weight_bytes(scheme) for scheme in to_quantize}
    for scheme in plan.awaiting_search:
        if scheme.weights.search and not scheme.weights.search.bits:
            checkpoint_bytes[scheme.folder] = _search_bytes(scheme, scheme.weights.search)
    return Requirements(
        download_bytes=_download_bytes(plan),
        data_sets=_data_sets(plan),
        checkpoint_bytes=sum(checkpoint_bytes.values()),
        memory_bytes=_peak_memory_bytes(plan),
        server_starts=starts_in(plan, plan.groups),
    )


def starts_in(plan: Plan, groups: list[Group]) -> int:
    return sum(len(group.variants) - len(plan.staying_up(group)) for group in groups)


def _search_bytes(scheme: Scheme, search: Search) -> int:
    """A search holds the model in each format while it times them, and then its candidates, which can be as large."""
    whole = memory.unquantized_bytes(scheme)
    sizes = [
        whole - sum(unit.parameters * (16 - unit.bits.get(stored_as.name, 16)) for unit in search.units) / 8
        for stored_as in search.formats
        if stored_as.weights
    ]
    return int(max(sum(sizes), MOST_TRIALS * whole))


def _download_bytes(plan: Plan) -> dict[str, int]:
    """What is still to download, by source. Where a mirror of the hub gives no sizes, they are estimated."""
    downloads = {}
    for scheme in plan.ready_schemes:
        missing = scheme.source.missing_files()
        if missing:
            estimate = memory.weight_bytes(scheme) if scheme.source.quantization else memory.unquantized_bytes(scheme)
            downloads[scheme.source.source] = sum(missing.values()) or estimate
    return downloads


def _data_sets(plan: Plan) -> list[str]:
    """The tasks and calibration texts that come from the hub."""
    names = []
    if not plan.study.data_dir:
        names += [task.name for task in plan.tasks if task.is_from_lm_eval]
    for scheme in plan.ready_schemes:
        if scheme.calibration and scheme.needs_quantizing and is_on_hub(scheme.calibration):
            names.append(scheme.calibration.source)
    return list(dict.fromkeys(names))


def _peak_memory_bytes(plan: Plan) -> int:
    """The main memory of the study itself, with its largest quantizer or its largest group of CPU servers."""
    peaks = [memory.quantizer_bytes(scheme) for scheme in plan.ready_schemes]
    for scheme in plan.awaiting_search:
        needs = memory.sensitivity_bytes(scheme)
        peaks.append(needs.model if plan.machine.gpus else needs.model + needs.working)
    if not plan.machine.gpus:
        for group in plan.groups:
            servers = [memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan) for key in group.variants]
            peaks.append(sum(servers))
    return memory.STUDY_BYTES + max(peaks, default=0)
