"""The plan of a study: every variant with its command, or why it cannot run."""

from typing import Any, Literal

from pydantic import BaseModel

from quantstudy.errors import BadInputError, suggest
from quantstudy.planning import memory
from quantstudy.planning.gpu_kernels import kernel_args, kernel_environment
from quantstudy.planning.groups import Group, one_at_a_time, taking_turns
from quantstudy.planning.lengths import check_lengths, model_length, most_requests, scoring_context
from quantstudy.planning.notes import scheme_notes, study_notes
from quantstudy.planning.obstacles import find_obstacle
from quantstudy.planning.resolve import resolve_schemes
from quantstudy.runs.records import VariantKey, VariantRecord
from quantstudy.schemes import with_bitsandbytes, with_torchao
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.command import cpu_threads, device_environment, mode_args, serve_command
from quantstudy.serving.endpoint import HOST
from quantstudy.study.checkpoints import Checkpoint
from quantstudy.study.machine import Machine, detect_machine, vllm_build
from quantstudy.study.parameters import Study
from quantstudy.units import GB


class Variant(VariantRecord):
    status: Literal["ready", "skipped"]
    reason: str = ""
    remedy: str = ""
    summary: str
    notes: list[str]
    dtype: str
    group_size: int | None
    load: str
    devices: int
    weight_bytes: int  # estimated, like the next
    load_peak_bytes: int
    command: list[str] = []
    env: dict[str, str] = {}


class Plan(BaseModel):
    study: Study
    machine: Machine
    schemes: list[Scheme]
    variants: list[Variant]
    groups: list[Group]
    reference: str | None  # None if it cannot run
    context_length: int
    notes: list[str]

    @property
    def model(self) -> Checkpoint:
        return self.schemes[0].source

    @property
    def ready_schemes(self) -> list[Scheme]:
        names = {variant.scheme for variant in self.variants if variant.status == "ready"}
        return [scheme for scheme in self.schemes if scheme.name in names]

    def scheme(self, name: str) -> Scheme:
        return next(scheme for scheme in self.schemes if scheme.name == name)

    def variant(self, key: VariantKey) -> Variant:
        return next(variant for variant in self.variants if variant.key == key)

    def staying_up(self, group: Group) -> list[VariantKey]:
        """The group's variants that the next group needs too."""
        following = self.groups[group.number : group.number + 1]
        return [key for key in group.variants if following and key in following[0].variants]

    def require_something_to_run(self) -> None:
        if not self.groups:
            causes = {f"  {each.scheme}: {each.reason}": None for each in self.variants}
            raise BadInputError("\n".join(["Nothing in this study can run.", *causes]))


def make_plan(study: Study, machine: Machine | None = None) -> Plan:
    machine = _choose_devices(study, machine or detect_machine())
    if not study.data_folder.is_dir():
        raise BadInputError(
            f"{study.place('data_dir')}the folder {study.data_folder} does not exist. Check `data_dir`."
        )
    schemes = resolve_schemes(study, machine)
    shape = schemes[0].source.shape
    check_lengths(study, shape)
    names = [scheme.name for scheme in schemes]
    reference = next(
        (name for name in [study.reference, study.reference.lower().replace("_", "-")] if name in names), None
    )
    if not reference:
        advice = suggest(study.reference, names)
        raise BadInputError(f"{study.place('reference')}the reference `{study.reference}` is not a scheme. {advice}")
    variants = [_plan_variant(scheme, mode, schemes[0], study, machine) for scheme in schemes for mode in scheme.modes]
    ready = [variant.key for variant in variants if variant.status == "ready"]
    can_compare = any(key.scheme == reference for key in ready)
    return Plan(
        study=study,
        machine=machine,
        schemes=schemes,
        variants=variants,
        groups=_plan_groups(ready, dict(zip(names, schemes, strict=True)), reference, study, machine),
        reference=reference if can_compare else None,
        context_length=scoring_context(study, shape),
        notes=study_notes(study, machine, schemes, None if can_compare or not ready else reference),
    )


def _choose_devices(study: Study, machine: Machine) -> Machine:
    if not machine.assumed and not vllm_build():
        raise BadInputError("vLLM is not installed here. Start quantstudy through ./run, which builds its environment.")
    if not machine.gpus and vllm_build() == "gpu":
        raise BadInputError(
            "This vLLM is built for NVIDIA GPUs, and none is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or set QUANTSTUDY_DEVICE=cpu."
        )
    if not study.devices:
        return machine
    visible = {gpu.index: gpu for gpu in machine.gpus}
    if missing := [index for index in study.devices if index not in visible]:
        remedy = f"Choose from {', '.join(map(str, visible))}." if visible else "On a CPU, remove `devices`."
        raise BadInputError(f"{study.place('devices')}there is no GPU {missing[0]}. {remedy}")
    return machine.model_copy(update={"gpus": [visible[index] for index in study.devices]})


def _plan_variant(scheme: Scheme, mode: str, baseline: Scheme, study: Study, machine: Machine) -> Variant:
    obstacle = find_obstacle(scheme, mode, study, machine)
    variant = Variant(
        scheme=scheme.name,
        mode=mode,
        status="skipped" if obstacle else "ready",
        summary=scheme.summary,
        notes=[] if obstacle else scheme_notes(scheme, baseline, study, machine),
        dtype=scheme.dtype,
        group_size=scheme.group_size,
        load=scheme.load,
        devices=scheme.devices,
        weight_bytes=memory.weight_bytes(scheme),
        load_peak_bytes=memory.load_peak_bytes(scheme),
    )
    if obstacle:
        variant.reason, variant.remedy = f"{obstacle.reason} {obstacle.remedy}", obstacle.remedy
    else:
        variant.command = serve_command(scheme.folder, _engine_args(scheme, mode, baseline, study, machine))
        variant.env = _environment(scheme, machine) | scheme.env
    return variant


def _engine_args(scheme: Scheme, mode: str, baseline: Scheme, study: Study, machine: Machine) -> dict[str, Any]:
    on_gpu = bool(machine.gpus)
    args: dict[str, Any] = {
        "host": HOST,
        "dtype": scheme.dtype,
        "max_model_len": model_length(study, baseline.source.shape),
        "max_num_seqs": most_requests(study, on_gpu),
        "enable_prefix_caching": False,
        "generation_config": "vllm",  # a checkpoint's own sampling defaults would change its answers
        "disable_uvicorn_access_log": True,
        "worker_extension_cls": "quantstudy.serving.worker.Witness",
        "tensor_parallel_size": scheme.tensor_parallel if scheme.tensor_parallel > 1 else None,
        "pipeline_parallel_size": scheme.pipeline_parallel if scheme.pipeline_parallel > 1 else None,
        "kv_cache_dtype": None if scheme.kv_cache_dtype == "auto" else scheme.kv_cache_dtype,
        "trust_remote_code": scheme.trust_remote_code or None,
        "gpu_memory_utilization": study.gpu_memory_utilization if on_gpu else None,
        "kv_cache_memory_bytes": None if on_gpu else memory.cpu_kv_bytes(scheme, study),
    }
    args |= mode_args(mode, on_gpu) | _quantizing_args(scheme)
    if on_gpu:
        args |= kernel_args(scheme, mode, scheme.engine_args.get("max_num_seqs", args["max_num_seqs"]), machine)
    for name, value in scheme.engine_args.items():
        args[name] = value | args[name] if isinstance(args.get(name), dict) else value
    return args


def _quantizing_args(scheme: Scheme) -> dict[str, Any]:
    """None for a checkpoint: vLLM reads its config and picks the best kernel."""
    if scheme.load != "on-the-fly":
        return {}
    if scheme.library == "torchao":
        return with_torchao.on_the_fly_args(scheme)
    if scheme.library == "bitsandbytes":
        return with_bitsandbytes.on_the_fly_args(scheme)
    return {"quantization": CATALOGUE[str(scheme.method)].online_quantization}


def _environment(scheme: Scheme, machine: Machine) -> dict[str, str]:
    if machine.gpus:
        return device_environment(machine, scheme.devices) | kernel_environment(machine)
    return {"OMP_NUM_THREADS": str(max(1, cpu_threads(machine) // scheme.devices))} if scheme.devices > 1 else {}


def _plan_groups(
    ready: list[VariantKey], schemes: dict[str, Scheme], reference: str, study: Study, machine: Machine
) -> list[Group]:
    if machine.gpus:
        return one_at_a_time(ready, reference)
    servers = {key: memory.cpu_server_bytes(schemes[key.scheme], key.mode, study) for key in ready}
    quantizers = {name: memory.quantizer_bytes(scheme) for name, scheme in schemes.items()}
    return taking_turns(servers, quantizers, reference, memory_budget(study, machine))


def memory_budget(study: Study, machine: Machine) -> int:
    """Main memory for servers and quantizing."""
    return int(min(machine.free_memory_bytes, (study.memory_gb or float("inf")) * GB)) - memory.STUDY_BYTES
