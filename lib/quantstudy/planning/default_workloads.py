"""What `workloads: auto` stands for: one user, and a load that fills the server."""

from quantstudy.config.study import Study
from quantstudy.config.workloads import WorkloadEntry
from quantstudy.hardware import Machine
from quantstudy.models.shape import Shape
from quantstudy.units import GB

_CPU_LENGTHS = (128, 32)
_GPU_LENGTHS = (1024, 256)


def with_default_workloads(study: Study, machine: Machine, shape: Shape) -> Study:
    if not any(entry.by_device for entry in study.workloads):
        return study
    engine_args = [study.engine_args, *(entry.engine_args for entry in study.schemes or [])]
    contexts = [shape.max_context, *(own.get("max_model_len") for own in engine_args)]
    is_long_enough = not any(0 < (context or 0) < sum(_GPU_LENGTHS) for context in contexts)
    input_tokens, output_tokens = _GPU_LENGTHS if machine.gpus and is_long_enough else _CPU_LENGTHS
    workloads = [
        WorkloadEntry(name=name, input_tokens=[input_tokens], output_tokens=[output_tokens], concurrency=[users])
        for name, users in {"latency": 1, "throughput": _full_load(machine)}.items()
    ]
    return study.model_copy(update={"workloads": workloads})


def _full_load(machine: Machine) -> int:
    """Enough requests that arithmetic and not memory bounds a step. A few would favour the smallest weights."""
    if not machine.gpus:
        return 8
    return 256 if machine.gpus[0].memory_bytes >= 40 * GB else 64
