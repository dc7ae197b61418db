"""Digests of all that shapes each result. A stored result is reused only while its stamps stay the same."""

import os
import re
from pathlib import Path

from pydantic import BaseModel

from quantstudy.accuracy.own_data import read_rows
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN, Task
from quantstudy.config.workloads import Workload
from quantstudy.files import digest, fingerprint
from quantstudy.hardware import Machine
from quantstudy.planning.lengths import BUILTIN_CONTEXT
from quantstudy.schemes.scheme import Scheme
from quantstudy.speed.traffic import prompts_revision
from quantstudy.versions import provenance

# Servers inherit the shell's variables, and these change what they do.
_SHAPING_VARIABLE = re.compile(
    r"(VLLM|TORCH(DYNAMO|INDUCTOR|_COMPILE)|PYTORCH|OMP|KMP|MKL|ONEDNN|DNNL|NCCL)_.*|CXX|LD_PRELOAD"
)
_INDIFFERENT_VARIABLE = re.compile(r".*(KEY|TOKEN|_CACHE_ROOT|_CACHE_DIR|LOGGING_LEVEL)")


class CacheKeys(BaseModel):
    schemes: dict[str, str]
    timings: dict[str, str]  # by workload
    searches: dict[str, str]
    tasks: dict[str, str]  # by entry


def shaping_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _SHAPING_VARIABLE.fullmatch(name) and not _INDIFFERENT_VARIABLE.fullmatch(name)
    }


def make_cache_keys(study: Study, machine: Machine, schemes: list[Scheme], reference: str, context: int) -> CacheKeys:
    """Limits that the plan sizes so that they never bind, such as the context length, are left out."""
    about = provenance()
    setting = [
        about["packages"],
        about["python"],
        machine.hardware,
        machine.node_variables or shaping_variables(),
        # Whether kernels can be built decides which one does attention.
        [study.gpu_memory_utilization, machine.can_build_kernels] if machine.gpus else [],
    ]
    stamps = {scheme.name: digest([scheme.identity, setting]) for scheme in schemes}
    # Results are pairs with the reference, and every scheme reads with the model's tokenizer.
    common = [reference, stamps[reference], schemes[0].source.revision, study.seed]
    timings = {each.name: digest([common, _timing(each, study)]) for each in study.swept}
    return CacheKeys(
        schemes=stamps,
        timings=timings,
        searches={each.name: digest([timings[each.name], each.slo, _most(study)]) for each in study.swept},
        tasks={task.name: digest([common, _scoring(task, study, context)]) for task in study.tasks},
    )


def _most(study: Study) -> int:
    """A search fills the server, so there its limit on requests does bind."""
    return max(workload.concurrency for workload in study.swept)


def _timing(workload: Workload, study: Study) -> list[object]:
    prompts = workload.prompts and prompts_revision(workload.prompts, study)
    effort = [study.rounds, study.precision, study.precision and study.timing_seconds]
    return [workload.model_dump(exclude={"slo", "prompts", "entry"}), prompts, effort]


def _scoring(task: Task, study: Study, context: int) -> list[object]:
    if task.file:
        data: object = read_rows(task)
    elif task.name == BUILTIN:
        data, context = None, min(context, BUILTIN_CONTEXT)  # no passage is longer
    else:
        data = [
            fingerprint(Path(folder).expanduser().resolve()) for folder in (study.task_dir, study.data_dir) if folder
        ]
    settings = [task.limit or study.limit, study.chat_template, study.add_bos, study.divergence_tokens, context]
    return [task.model_dump(exclude={"file", "limit"}), data, settings]
