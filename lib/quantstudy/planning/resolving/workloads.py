"""Filling in the workloads: what `auto` stands for on this machine, and what a user's files say of lengths and pace."""

import math
import statistics
from typing import Any

from pydantic import ValidationError

from quantstudy.config.study import Study
from quantstudy.config.workloads import WorkloadEntry
from quantstudy.data.prompts import read_prompts, turn_by_turn
from quantstudy.data.traces import Request, mean_rate, read_trace
from quantstudy.errors import BadInputError
from quantstudy.files import user_path
from quantstudy.hardware import Machine
from quantstudy.units import GB

_CPU_LENGTHS = (128, 32)
_GPU_LENGTHS = (1024, 256)
_LONGEST_OWN_ANSWER = 1024
_CHARACTERS_PER_TOKEN = 4


def with_default_workloads(study: Study, machine: Machine, context: int | None) -> Study:
    if not any(entry.by_device for entry in study.workloads):
        return _with_files(study, context)
    is_long_enough = (context or math.inf) >= sum(_GPU_LENGTHS)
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


def _with_files(study: Study, context: int | None) -> Study:
    filled = study.model_copy(update={"workloads": [_with_its_file(entry, context) for entry in study.workloads]})
    try:
        Study.model_validate(filled.model_dump())  # a trace may have brought a rate
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise BadInputError(f"{study.place('workloads')}with what its files give, {problem}.") from None
    return filled


def _with_its_file(entry: WorkloadEntry, context: int | None) -> WorkloadEntry:
    """The entry, with what its file gives in place of the keys that the user left out."""
    if entry.trace:
        return entry.model_copy(update=_from_trace(entry, read_trace(user_path(entry.trace)).items, context))
    if not entry.prompts or entry.output_tokens:
        return entry
    prompts = read_prompts(user_path(entry.prompts)).items
    turns = [turn for prompt in prompts for turn in turn_by_turn(prompt)] if entry.by_turn else prompts
    # No answer has more tokens than characters, or hardly.
    longest = max(len(turn.answer or "") or turn.max_tokens or 0 for turn in turns)
    if not longest:
        return entry
    room = (context or math.inf) - max(workload.input_tokens for workload in entry.sweep())
    most = max(2, int(min(longest, _LONGEST_OWN_ANSWER, room)))
    lengths = [len(turn.answer or "") / _CHARACTERS_PER_TOKEN or turn.max_tokens for turn in turns]
    usual = statistics.mean(min(length, most) for length in lengths if length)
    return entry.model_copy(update={"output_tokens": [most], "own_output_lengths": True, "usual_output_tokens": usual})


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
