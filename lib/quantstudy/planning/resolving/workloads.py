"""Filling in the workloads: what `auto` stands for on this machine, and what a user's files say of lengths and pace."""

import math
import statistics
from typing import Any

from pydantic import ValidationError

from quantstudy.config.scope import Scope
from quantstudy.config.study import Study
from quantstudy.config.tasks import LOG
from quantstudy.config.workloads import Workload, WorkloadEntry
from quantstudy.data.log import log_of
from quantstudy.data.prompts import Prompt, read_prompts, turn_by_turn
from quantstudy.data.traces import Request, mean_rate, trace_of
from quantstudy.errors import BadInputError
from quantstudy.files import user_path
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning.estimates.tokens import prompt_tokens, room_for
from quantstudy.speed.traffic import busy_period_of
from quantstudy.units import GB

_CPU_LENGTHS = (128, 32)
_GPU_LENGTHS = (1024, 256)
_LONGEST_OWN_ANSWER = 1024
_USUAL_ANSWER = 200


def workloads_for(scope: Scope, model: Checkpoint, machine: Machine, context: int | None) -> list[Workload]:
    """The study's workloads, with `auto` and sweeps spelt out, and with what their files give."""
    study = scope.study
    is_auto = any(entry.by_device for entry in study.workloads)
    entries = _usual_entries(study, machine, context) if is_auto else study.workloads
    flags = {*study.engine_args, *(flag for scheme in study.schemes or [] for flag in scheme.engine_args)}
    real = {"sampling": "own", "real_text": True}  # no draft can guess random tokens
    workloads = []
    for entry in entries:
        filled = entry.model_dump() | _from_its_file(entry, scope, model, context)
        try:
            entry = WorkloadEntry.model_validate(
                filled | (real if flags & {"speculative_config", "spec_model"} else {})
            )
        except ValidationError as error:  # a trace may have brought a rate
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise BadInputError(f"{study.place('workloads')}with what its files give, {problem}.") from None
        workloads += entry.sweep(study.slo)
    return workloads


def target_rate_for(scope: Scope) -> float | None:
    """The study's own, or else the rate of the busiest period in the files of the workloads that are billed."""
    billed = [load for load in scope.workloads if load.from_log or load.slo or scope.study.price_per_hour]
    rates = [busy.rate for load in billed if (busy := busy_period_of(load, scope))]
    return scope.study.target_rate or float(f"{max(rates, default=0):.3g}") or None


def _usual_entries(study: Study, machine: Machine, context: int | None) -> list[WorkloadEntry]:
    """One user and a full server, on the log if there is one."""
    if study.log:
        loads = {f"{LOG}-latency": 1, LOG: _full_load(machine)}
        return [WorkloadEntry(name=name, from_log=True, concurrency=[users]) for name, users in loads.items()]
    is_long_enough = (context or math.inf) >= sum(_GPU_LENGTHS)
    input_tokens, output_tokens = _GPU_LENGTHS if machine.gpus and is_long_enough else _CPU_LENGTHS
    return [
        WorkloadEntry(name=name, input_tokens=[input_tokens], output_tokens=[output_tokens], concurrency=[users])
        for name, users in {"latency": 1, "throughput": _full_load(machine)}.items()
    ]


def _full_load(machine: Machine) -> int:
    """Enough requests that arithmetic and not memory bounds a step. A few would favour the smallest weights."""
    if not machine.gpus:
        return 8
    return 256 if machine.gpus[0].memory_bytes >= 40 * GB else 64


def _from_its_file(entry: WorkloadEntry, scope: Scope, model: Checkpoint, context: int | None) -> dict[str, Any]:
    """What the entry's file gives in place of the keys that the user left out."""
    if entry.trace:
        return _from_trace(entry, trace_of(entry).items, context)
    if scope.kept_log and entry.name == LOG and not entry.prompts:
        entry = entry.model_copy(update={"from_log": True})
    if not (entry.prompts or entry.from_log):
        return {}
    prompts = own_prompts(entry, scope)
    found = {} if entry.output_tokens else _own_answers(prompts, entry.from_log, context)
    longest_answer = max(workload.output_tokens for workload in entry.model_copy(update=found).sweep())
    counts = prompt_tokens(prompts, model)
    longest = min(max(map(room_for, prompts, counts)), (context or math.inf) - longest_answer)
    return found | {
        "from_log": entry.from_log,
        "input_tokens": entry.input_tokens or [max(1, int(longest))],
        "usual_input_tokens": statistics.mean(counts) or 1,
    }


def own_prompts(entry: WorkloadEntry | Workload, scope: Scope) -> list[Prompt]:
    if entry.from_log:
        return [request.prompt for request in log_of(scope).requests]
    prompts = read_prompts(user_path(str(entry.prompts))).items
    return [turn for prompt in prompts for turn in turn_by_turn(prompt)] if entry.by_turn else prompts


def _own_answers(prompts: list[Prompt], is_log: bool, context: int | None) -> dict[str, Any]:
    """A log's answers are never cut, and where it has none, the model ends them by itself."""
    # No answer has more tokens than characters, or hardly.
    longest = max(prompt.answer_tokens or len(prompt.answer or "") or prompt.max_tokens or 0 for prompt in prompts)
    if not (longest or is_log):
        return {}
    told = [prompt.logged_tokens for prompt in prompts]
    most = max(told) if is_log else 0
    if not (is_log and all(told)):
        most = max(most, min(longest or _LONGEST_OWN_ANSWER, _LONGEST_OWN_ANSWER))
    most = max(2, int(min(most, (context or math.inf) / 2)))
    lengths = [
        length or prompt.max_tokens or is_log * _USUAL_ANSWER for length, prompt in zip(told, prompts, strict=True)
    ]
    usual = statistics.mean(min(length, most) for length in lengths if length)
    return {"output_tokens": [most], "own_output_lengths": True, "usual_output_tokens": usual}


def _from_trace(entry: WorkloadEntry, requests: list[Request], most_tokens: int | None) -> dict[str, Any]:
    """Its longest lengths, within the model's context, and its own pace unless the entry has a load."""
    context = most_tokens or math.inf
    longest_output = max(request.output_tokens for request in requests)
    output_tokens = entry.output_tokens or [max(2, int(min(longest_output, context // 2)))]
    longest_input = max(request.input_tokens for request in requests)
    own_rate = None if entry.concurrency else mean_rate(requests)
    return {
        "input_tokens": entry.input_tokens or [max(1, int(min(longest_input, context - max(output_tokens))))],
        "output_tokens": output_tokens,
        "own_output_lengths": True,
        "usual_input_tokens": statistics.mean(request.input_tokens for request in requests),
        "usual_output_tokens": statistics.mean(request.output_tokens for request in requests),
        "rate": entry.rate or (own_rate and [own_rate]),
        "prefix_cache": entry.prefix_cache or any(request.hash_ids for request in requests),
    }
