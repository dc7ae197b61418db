"""The plan of a study: every variant with its command, or why it cannot run."""

from importlib.util import find_spec
from pathlib import Path

from pydantic import BaseModel

from quantstudy.config.study import CONTROL, Study
from quantstudy.config.workloads import Workload
from quantstudy.errors import BadInputError, suggest
from quantstudy.hardware import Machine, detect_machine, vllm_build
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning.cache_keys import CacheKeys, make_cache_keys
from quantstudy.planning.engine_args import Variant, plan_variant
from quantstudy.planning.lengths import check_lengths, scoring_context
from quantstudy.planning.notes import study_notes
from quantstudy.planning.resolve import resolve_schemes
from quantstudy.planning.scheduler import Done, Group, Scheduler
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.scheme import Scheme

MAX_VARIANTS = 500


class Plan(BaseModel):
    study: Study
    machine: Machine
    schemes: list[Scheme]
    variants: list[Variant]
    workloads: list[Workload]
    groups: list[Group] = []  # those that are left to do
    cache_keys: CacheKeys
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
        following = [each for each in self.groups if (each.number, each.bundle) == (group.number + 1, group.bundle)]
        return [key for key in group.variants if following and key in following[0].variants]

    def after(self, done: Done) -> "Plan":
        """This plan, with groups for the work that is left."""
        ready = [variant.key for variant in self.variants if variant.status == "ready"]
        schemes = {scheme.name: scheme for scheme in self.schemes}
        groups = Scheduler(self.study, self.machine, schemes, ready, self.reference or "").groups(done)
        return self.model_copy(update={"groups": groups})

    def with_commands_for(self, machine: Machine) -> "Plan":
        """For another machine of the same kind, where devices and folders differ."""
        variants = [
            plan_variant(self.scheme(each.scheme), each.mode, self.schemes[0], self.study, machine)
            for each in self.variants
        ]
        return self.model_copy(update={"machine": machine, "variants": variants})

    def require_something_to_run(self) -> None:
        if not self.ready_schemes:
            causes = {f"  {each.scheme}: {each.reason}": None for each in self.variants}
            raise BadInputError("\n".join(["Nothing in this study can run.", *causes]))


def make_plan(study: Study, machine: Machine | None = None) -> Plan:
    machine = _choose_devices(study, machine or detect_machine())
    for key in ("data_dir", "task_dir"):
        if not (folder := Path(getattr(study, key) or ".").expanduser().resolve()).is_dir():
            raise BadInputError(f"{study.place(key)}the folder {folder} does not exist. Check `{key}`.")
    if study.tasks and not machine.assumed and not find_spec("lm_eval"):
        raise BadInputError("Tasks need lm-eval. Install quantstudy with its extra, `[measure]`, or set `tasks: []`.")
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
    if study.control:
        twin = {"name": CONTROL, "is_control": True, "summary": f"a second server of {reference}, for the noise floor"}
        schemes.insert(1, schemes[names.index(reference)].model_copy(update=twin))
    if (count := sum(len(scheme.modes) for scheme in schemes)) > MAX_VARIANTS:
        raise BadInputError(
            f"{study.place('schemes')}{count} variants are more than the limit of {MAX_VARIANTS}. Split the study."
        )
    variants = [plan_variant(scheme, mode, schemes[0], study, machine) for scheme in schemes for mode in scheme.modes]
    ready = [variant.key for variant in variants if variant.status == "ready"]
    can_compare = any(key.scheme == reference for key in ready)
    return Plan(
        study=study,
        machine=machine,
        schemes=schemes,
        variants=variants,
        workloads=study.swept,
        cache_keys=make_cache_keys(study, machine, schemes, reference, scoring_context(study, shape)),
        reference=reference if can_compare else None,
        context_length=scoring_context(study, shape),
        notes=study_notes(study, machine, schemes, None if can_compare or not ready else reference),
    ).after(Done())


def _choose_devices(study: Study, machine: Machine) -> Machine:
    if not machine.assumed and not vllm_build():
        raise BadInputError("vLLM is not installed here. Run `quantstudy setup`, or start through a checkout's ./run.")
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
