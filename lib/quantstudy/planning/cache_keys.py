"""Digests of all that shapes each result. A stored result is reused only while its keys stay the same."""

import os
import re
from pathlib import Path

from quantstudy.accuracy import item_digests
from quantstudy.accuracy.own_data import read_rows
from quantstudy.config.study import Study
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload
from quantstudy.data.documents import count_words
from quantstudy.data.traces import read_trace
from quantstudy.files import digest, fingerprint, user_path
from quantstudy.hardware import Machine
from quantstudy.models.thinking import uses_chat_template
from quantstudy.planning.lengths import BUILTIN_CONTEXT, caches_prefixes
from quantstudy.runs.plan import CacheKeys
from quantstudy.schemes.scheme import Scheme
from quantstudy.speed.own_prompts import prompts_revision
from quantstudy.versions import provenance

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


def make_cache_keys(study: Study, machine: Machine, schemes: list[Scheme], reference: str, context: int) -> CacheKeys:
    """Leaves out what only adds evidence, such as `limit` and `rounds`, and limits that are sized never to bind."""
    about = provenance()
    setting = [
        about["packages"],
        about["python"],
        machine.hardware,
        machine.node_variables or shaping_variables(),
        # Whether kernels can be built decides which one does attention.
        [study.gpu_memory_utilization, machine.can_build_kernels] if machine.gpus else [],
    ]
    settings = {scheme.name: setting + _int4_setting(scheme, machine) for scheme in schemes}
    keys = CacheKeys(
        schemes={scheme.name: digest([scheme.identity, settings[scheme.name]]) for scheme in schemes},
        predictions={
            scheme.name: digest([scheme.prediction_identity, scheme.is_control, settings[scheme.name]])
            for scheme in schemes
        },
    )
    # Results are pairs with the reference, and every scheme reads with the model's tokenizer.
    common = [reference, schemes[0].source.revision, study.seed, "the checkpoint's own sampling defaults"]
    for workload in study.swept:
        timing = digest([common, keys.schemes[reference], _timing(workload, study, machine)])
        keys.timings[workload.name] = timing
        keys.searches[workload.name] = _search_key(timing, workload, study)
    for task in study.tasks:
        scoring = [common, keys.predictions[reference], _scoring(task, study, context)]
        if uses_chat_template(task, study) and (study.chat_template_kwargs or schemes[0].thinking_tokens):
            scoring.append([study.chat_template_kwargs, schemes[0].thinking_tokens])
        if _is_scored_anew(task):
            scoring.append(["symbols, scripts and JSON count", study.chat_template_kwargs])
        if task.is_from_lm_eval:
            scoring.append([item_digests.last_seen(study, task.name)])
        keys.tasks[task.name] = digest(scoring)
    return keys


def _int4_setting(scheme: Scheme, machine: Machine) -> list[str]:
    """With AMX, older runs served W4A16 as W4A8, which no new result may be compared with."""
    return ["16-bit activations"] if machine.has_amx and scheme.weights.may_pack_in_int32 else []


def _is_scored_anew(task: Task) -> bool:
    """Whether an older run judged this file's answers or counted its words by rules that have been corrected."""
    if not task.file:
        return False
    return not task.is_text or any(count_words(row["text"]) != len(row["text"].split()) for row in read_rows(task))


def _search_key(timing: str, workload: Workload, study: Study) -> str:
    most_requests = max(other.concurrency for other in study.swept)  # a search fills the server, so this limit binds
    return digest([timing, workload.slo, most_requests])


def _timing(workload: Workload, study: Study, machine: Machine) -> list[object]:
    prompts = workload.prompts and prompts_revision(workload, study)
    trace = workload.trace and digest(read_trace(user_path(workload.trace)).items)
    # On a GPU, older runs timed servers with other graphs and limits, which no new timing may be compared with.
    server: list[object] = ["vLLM's default graphs", machine.has_cuda_toolkit] if machine.gpus else []
    if caches_prefixes(study):  # another workload may have turned it on
        server.append("prefix cache")
    return [workload.identity, prompts or trace, *server]


def _scoring(task: Task, study: Study, context: int) -> tuple[object, object, list[object]]:
    if task.file:
        data: object = read_rows(task)
    elif task.is_builtin:
        data = None
        context = min(context, BUILTIN_CONTEXT)  # no passage is longer
    else:
        data = [
            fingerprint(Path(folder).expanduser().resolve()) for folder in (study.task_dir, study.data_dir) if folder
        ]
    settings: list[object] = [study.chat_template, study.add_bos, study.divergence_tokens, context]
    return task.model_dump(exclude={"file", "limit"}), data, settings
