"""Digests of all that shapes each result. A stored result is reused only while its keys stay the same."""

import os
import re

from quantstudy.accuracy.replies import request_set
from quantstudy.accuracy.task_configs import read_rows, read_task
from quantstudy.config.scope import Scope
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload
from quantstudy.data import lm_eval_tasks as item_digests
from quantstudy.data.log import log_of
from quantstudy.data.traces import trace_of
from quantstudy.files import digest
from quantstudy.models.thinking import uses_chat_template
from quantstudy.planning.memory import BUILTIN_CONTEXT, busiest_load, caches_prefixes
from quantstudy.runs.plan import CacheKeys
from quantstudy.schemes.scheme import Scheme
from quantstudy.speed.traffic import prompts_revision
from quantstudy.versions import METHOD, provenance

# Servers inherit the shell's variables, and these change what they do.
_SHAPING_VARIABLE = re.compile(
    r"(VLLM|TORCH(DYNAMO|INDUCTOR|_COMPILE)|PYTORCH|OMP|KMP|MKL|ONEDNN|DNNL|NCCL)_.*|CXX|LD_PRELOAD"
)
_INDIFFERENT_VARIABLE = re.compile(r".*(KEY|TOKEN|_CACHE_ROOT|_CACHE_DIR|LOGGING_LEVEL)")


def shaping_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _SHAPING_VARIABLE.fullmatch(name) and not _INDIFFERENT_VARIABLE.fullmatch(name)
    }


def make_cache_keys(scope: Scope, schemes: list[Scheme], reference: str, context: int) -> CacheKeys:
    """Leaves out what only adds evidence, such as `limit` and `rounds`, and limits that are sized never to bind."""
    machine = scope.machine
    about = provenance()
    setting = [
        METHOD,
        about["packages"],
        about["python"],
        machine.hardware,
        machine.node_variables or shaping_variables(),
        # Whether kernels can be built decides which one does attention.
        [machine.can_build_kernels, machine.has_cuda_toolkit] if machine.gpus else [],
    ]
    room = scope.study.gpu_memory_utilization if machine.gpus else None
    keys = CacheKeys(
        schemes={scheme.name: digest([scheme.identity, setting, room]) for scheme in schemes},
        predictions={  # a scheme is scored in its last mode, which is the most optimized
            scheme.name: digest([scheme.prediction_identity, scheme.is_control, scheme.modes[-1], setting])
            for scheme in schemes
        },
    )
    # Results are pairs with the reference, and every scheme reads with the model's tokenizer.
    common = [reference, schemes[0].source.revision, scope.study.seed]
    for workload in scope.workloads:
        timing = digest([common, keys.schemes[reference], _timing(workload, scope)])
        keys.timings[workload.name] = timing
        # A search fills the server, so the most that any workload has in flight binds it.
        keys.searches[workload.name] = digest([timing, workload.slo, busiest_load(scope), scope.study.confirm_seconds])
    for task in scope.tasks:
        is_asked = task.is_requests or uses_chat_template(task, scope.study)
        is_chat = is_asked or task.is_builtin or (task.file and read_task(task).kind == "conversation")
        chat = [scope.chat_template_kwargs, is_asked and schemes[0].thinking_tokens] if is_chat else None
        keys.tasks[task.name] = digest([common, keys.predictions[reference], chat, _scoring(task, scope, context)])
    return keys


def _timing(workload: Workload, scope: Scope) -> list[object]:
    prompts = log_of(scope).revision if workload.from_log else workload.prompts and prompts_revision(workload, scope)
    trace = workload.trace and digest(trace_of(workload).items)
    return [workload.identity, prompts or trace, caches_prefixes(scope)]  # another workload may have turned that on


def _scoring(task: Task, scope: Scope, context: int) -> list[object]:
    if task.is_requests:
        return [task.model_dump(exclude={"limit"}), digest(request_set(task, scope).items)]
    if task.is_builtin:
        context = min(context, BUILTIN_CONTEXT)  # no passage is longer
    items = read_rows(task) if task.file else task.is_from_lm_eval and item_digests.last_seen(scope.study, task.name)
    return [
        task.model_dump(exclude={"file", "config", "limit"}),
        items,
        scope.study.add_bos,
        scope.study.divergence_tokens,
        context,
    ]
