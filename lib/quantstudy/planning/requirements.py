"""What a whole study will take: downloads, disk, memory and server starts."""

from dataclasses import dataclass

from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import is_on_hub
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning import memory
from quantstudy.runs.plan import Plan


@dataclass(frozen=True)
class Requirements:
    download_bytes: dict[str, int]
    data_sets: list[str]
    checkpoint_bytes: int
    memory_bytes: int
    server_starts: int


def checkpoints_of(plan: Plan) -> list[Checkpoint]:
    return list({scheme.source.folder: scheme.source for scheme in plan.ready_schemes}.values())


def study_requirements(plan: Plan) -> Requirements:
    schemes = plan.ready_schemes
    downloads = {}
    for scheme in schemes:
        if missing := scheme.source.missing_files():
            stored = memory.weight_bytes(scheme) if scheme.source.quantization else memory.unquantized_bytes(scheme)
            downloads[scheme.source.source] = sum(missing.values()) or stored
    calibrations = [scheme.calibration for scheme in schemes if scheme.calibration and scheme.needs_quantizing]
    tasks = (
        []
        if plan.study.data_dir
        else [task.name for task in plan.study.tasks if task.name != BUILTIN and not task.file]
    )
    quantizing = max(map(memory.quantizer_bytes, schemes), default=0)
    serving = [
        sum(memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan.study) for key in group.variants)
        for group in ([] if plan.machine.gpus else plan.groups)
    ]
    return Requirements(
        download_bytes=downloads,
        data_sets=list(dict.fromkeys([*tasks, *(each.source for each in calibrations if is_on_hub(each))])),
        checkpoint_bytes=sum(
            {each.folder: memory.weight_bytes(each) for each in schemes if each.needs_quantizing}.values()
        ),
        memory_bytes=memory.STUDY_BYTES + max([quantizing, *serving]),
        server_starts=sum(len(group.variants) - len(plan.staying_up(group)) for group in plan.groups),
    )
