"""The work that every variant does is filled in here: its tasks, its workloads and their lengths in tokens.

Tokens are counted with the `tokenizers` library alone, since a plan loads no transformers.
"""

import contextlib
import functools
import json
import math
import statistics
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantstudy.accuracy import mode_check
from quantstudy.accuracy.replies import request_set
from quantstudy.accuracy.task_configs import read_rows
from quantstudy.config.scope import Scope
from quantstudy.config.study import Calibration, Study
from quantstudy.config.tasks import BUILTIN, BUILTIN_CHAT, CARD_TASKS, DATA_SETS, LOG, STANDARD_TASKS, Task
from quantstudy.config.workloads import Workload, WorkloadEntry
from quantstudy.data.calibration import calibration_entries, can_be_written, is_on_hub
from quantstudy.data.documents import read_prompts
from quantstudy.data.log import log_of
from quantstudy.data.questions import TURNS_MARK
from quantstudy.data.requests import Prompt, turn_by_turn
from quantstudy.data.traces import Request, mean_rate, trace_of
from quantstudy.errors import BadInputError
from quantstudy.files import user_path
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.hub import has_data_set
from quantstudy.models.thinking import chat_template_of
from quantstudy.planning.memory import scoring_context
from quantstudy.schemes.scheme import Scheme
from quantstudy.speed.traffic import busy_period_of
from quantstudy.units import GB, format_count

# The tokens of an answer that are judged, and of the longest built-in request. A CPU generates a few hundred a second.
_ON_A_CPU = (64, 1536)
_ON_A_GPU = (1024, 4096)
_CPU_LENGTHS = (128, 32)
_GPU_LENGTHS = (1024, 256)
_LONGEST_OWN_ANSWER = 1024
_USUAL_ANSWER = 200
_NO_LENGTHS = (
    "the log does not say how long most answers were. Log their `completion_tokens`, or give their mean, as in "
    "`workloads: [{name: log, output_tokens: 300}]`"
)
_SAMPLE = 200
_TEMPLATE_TOKENS = 64  # a default system prompt, and the marks of a turn
_TOKENS_OF_A_TURN = 8
_LONGEST_PREAMBLE = 1024  # tokens that a chat template may put before a conversation
_SLACK = 1.25  # a template may indent its tools, and explain them in a few hundred tokens
_TOOL_INSTRUCTIONS = 256
_BYTES_OF_A_TOKEN = 3  # without a tokenizer


def spelt_out_tasks(study: Study, on_gpu: bool) -> tuple[list[Task], dict[str, str]]:
    """The study's tasks, with the requests first as they decide soonest, and why any of `standard` cannot be had."""
    named = {task.name for task in study.tasks}
    untested = {}
    tasks = []
    for task in study.tasks:
        if not task.is_standard:
            tasks.append(task)
            continue
        for name, usual in (CARD_TASKS if on_gpu else STANDARD_TASKS).items():
            data_set = DATA_SETS[name]
            if name not in named and ((study.data_folder / data_set).is_dir() or has_data_set(data_set)):
                tasks.append(task.model_copy(update=usual | task.model_dump(exclude_defaults=True) | {"name": name}))
            elif name not in named:
                untested[name] = "no data in `data_dir`, in the cache or on the hub"
    builtin = next((task for task in study.tasks if task.name == BUILTIN), None)
    if study.log and study.tasks and not any(task.is_requests and task.name == LOG for task in tasks):
        if LOG in named:
            raise BadInputError(f"{study.place('tasks')}the name `log` is the log's. Give that task another `name`.")
        tasks.append(Task(name=LOG))
    elif builtin and not study.log and BUILTIN_CHAT not in named:
        tasks.append(Task(name=BUILTIN_CHAT, limit=builtin.limit, chat_template=builtin.chat_template))
    if study.tasks and not tasks:
        raise BadInputError(f"No task of `standard` can be had: {next(iter(untested.values()))}. Add `builtin`.")
    tasks.sort(key=lambda task: not task.is_requests)
    return tasks, untested


def tasks_for(scope: Scope, baseline: Scheme, context: int | None) -> list[Task]:
    """Gives requests their lengths, and the chat format to those tasks that call for it."""
    model = baseline.source
    is_chat = bool(baseline.settings.chat_template or chat_template_of(model))
    written = {task.name for task in scope.study.tasks}
    tasks = []
    for task in scope.tasks:
        is_as_on_cards = scope.machine.gpus and task.name == "gsm8k" and task.name not in written
        if task.chat_template is None and (task.is_requests or is_as_on_cards or _asks_in_turns(task)):
            task = task.model_copy(update={"chat_template": is_chat})
        tasks.append(_with_lengths(task, scope, model, context or 10**9) if task.is_requests else task)
    budget = scope.study.accuracy_budget
    if budget and not budget.kl and tasks and all(task.is_requests for task in tasks):
        raise BadInputError(
            "Requests have no right answers, so they give no recovery. Add `kl` to the budget, or a task."
        )
    return tasks


def _with_lengths(task: Task, scope: Scope, model: Checkpoint, context: int) -> Task:
    usual_answer, longest_builtin = _ON_A_GPU if scope.machine.gpus else _ON_A_CPU
    answer_tokens = task.max_gen_tokens or min(usual_answer, context // 8)
    if task.name == BUILTIN_CHAT:
        wanted = task.input_tokens or scope.study.context_length or longest_builtin
    else:
        prompts = [item.prompt for item in request_set(task, scope).items]
        wanted = task.input_tokens or max(map(room_for, prompts, prompt_tokens(prompts, model)))
    input_tokens = min(wanted, context - 2 * answer_tokens)
    if input_tokens < 1:
        raise BadInputError(f"The answers of `{task.name}` would fill the context. Lower its `max_gen_tokens`.")
    return task.model_copy(update={"max_gen_tokens": answer_tokens, "input_tokens": input_tokens})


def gaps_in(scope: Scope, reference: Scheme) -> dict[str, str]:
    """Which requests, or what part of them, the study will not judge, and why."""
    untested = {}
    for task in (task for task in scope.tasks if task.is_requests):
        has_tools = any("tools" in item.prompt.options for item in request_set(task, scope).items)
        if has_tools and not reference.settings.parses_calls:
            untested["the parsing of tool calls"] = (
                "`engine_args` has no `tool_call_parser` with `enable_auto_tool_choice`"
            )
    if reference.settings.flags.get("lora_modules"):
        untested["the LoRA adapters"] = "every request goes to the base model"
    if scope.kept_log and (count := sum(log_of(scope).left_out.values())):
        untested[f"{format_count(count, 'row')} of the log"] = "the plan says why"
    if any(load.assumes_output_lengths for load in scope.workloads):
        untested["how many servers you need"] = _NO_LENGTHS
    return untested


def _asks_in_turns(task: Task) -> bool:
    return bool(task.file) and any(row.get("question", "").startswith(TURNS_MARK) for row in read_rows(task))


def workloads_for(scope: Scope, schemes: list[Scheme], context: int | None) -> list[Workload]:
    """The study's workloads, with `auto` and sweeps spelt out, and with what their files give."""
    study = scope.study
    is_auto = any(entry.by_device for entry in study.workloads)
    entries = _usual_entries(study, scope.machine, context) if is_auto else study.workloads
    speculates = any(scheme.settings.speculates for scheme in schemes)
    for_drafts = {"sampling": "own", "real_text": True} if speculates else {}  # no draft can guess random tokens
    workloads = []
    for entry in entries:
        filled = entry.model_dump() | _from_its_file(entry, scope, schemes[0].source, context)
        try:
            entry = WorkloadEntry.model_validate(filled | for_drafts)
        except ValidationError as error:  # a trace may have brought a rate
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise BadInputError(f"{study.place('workloads')}with what its files give, {problem}.") from None
        workloads += entry.sweep(study.slo)
    return workloads


def target_rate_for(scope: Scope) -> float | None:
    """The study's `target_rate`, or else the rate of the busiest period in the files of the billed workloads."""
    if any(load.assumes_output_lengths for load in scope.workloads):  # a count of servers would be a guess too
        if scope.study.target_rate:
            raise BadInputError(f"{scope.study.place('target_rate')}no servers can be counted, as {_NO_LENGTHS}.")
        return None
    billed = [load for load in scope.workloads if load.from_log or load.slo or scope.study.price_per_hour]
    rates = [busy.rate for load in billed if (busy := busy_period_of(load, scope))]
    return scope.study.target_rate or float(f"{max(rates, default=0):.3g}") or None


def _usual_entries(study: Study, machine: Machine, context: int | None) -> list[WorkloadEntry]:
    """The usual workloads are one user and a full server, on the log if there is one."""
    # A full load is so many requests that arithmetic and not memory bounds a step. Few favour small weights.
    full_load = 8
    if machine.gpus:
        full_load = 256 if machine.gpus[0].memory_bytes >= 40 * GB else 64
    if study.log:
        loads = {f"{LOG}-latency": 1, LOG: full_load}
        return [WorkloadEntry(name=name, from_log=True, concurrency=[users]) for name, users in loads.items()]
    is_long_enough = (context or math.inf) >= sum(_GPU_LENGTHS)
    input_tokens, output_tokens = _GPU_LENGTHS if machine.gpus and is_long_enough else _CPU_LENGTHS
    return [
        WorkloadEntry(name=name, input_tokens=[input_tokens], output_tokens=[output_tokens], concurrency=[users])
        for name, users in {"latency": 1, "throughput": full_load}.items()
    ]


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
    """Takes the lengths of answers from a file. A log's are never cut. Where it has none, a usual length stands in."""
    # No answer has more tokens than characters, or hardly.
    longest = max(prompt.answer_tokens or len(prompt.answer or "") or prompt.max_tokens or 0 for prompt in prompts)
    if not (longest or is_log):
        return {}
    told = [prompt.logged_tokens for prompt in prompts]
    most = max(told) if is_log else 0
    if not (is_log and all(told)):
        most = max(most, min(longest or _LONGEST_OWN_ANSWER, _LONGEST_OWN_ANSWER))
    most = max(2, int(min(most, (context or math.inf) / 2)))
    is_assumed = is_log and told.count(0) > len(told) / 2
    # In a log, a client's limit is no guide to how long its answers are.
    limits = [0 if is_log else prompt.max_tokens or 0 for prompt in prompts]
    if is_assumed:
        limits = [min(prompt.max_tokens or _USUAL_ANSWER, _USUAL_ANSWER) for prompt in prompts]
    lengths = [length or limit for length, limit in zip(told, limits, strict=True)]
    usual = statistics.mean(min(length, most) for length in lengths if length)
    return {
        "output_tokens": [most],
        "own_output_lengths": True,
        "assumes_output_lengths": is_assumed,
        "usual_output_tokens": usual,
    }


def _from_trace(entry: WorkloadEntry, requests: list[Request], most_tokens: int | None) -> dict[str, Any]:
    """Takes a trace's longest lengths, within the model's context, and its pace unless the entry has a load."""
    context = most_tokens or math.inf
    longest_output = max(request.output_tokens for request in requests)
    output_tokens = entry.output_tokens or [max(2, int(min(longest_output, context // 2)))]
    longest_input = max(request.input_tokens for request in requests)
    traced_rate = None if entry.concurrency else mean_rate(requests)
    return {
        "input_tokens": entry.input_tokens or [max(1, int(min(longest_input, context - max(output_tokens))))],
        "output_tokens": output_tokens,
        "own_output_lengths": True,
        "usual_input_tokens": statistics.mean(request.input_tokens for request in requests),
        "usual_output_tokens": statistics.mean(request.output_tokens for request in requests),
        "rate": entry.rate or (traced_rate and [traced_rate]),
        "prefix_cache": entry.prefix_cache or any(request.hash_ids for request in requests),
    }


def check_lengths(scope: Scope, shortest: Scheme, context: int | None) -> None:
    """Refuses workloads and tasks that do not fit in the context of the scheme that has the least."""
    limit = f"the model's context holds {context or 0:,}. Shorten it."
    if shortest.settings.max_model_len:
        limit = f"`max_model_len` is {context:,} for `{shortest.name}`. Raise that, or remove it."
    places = {entry.name: scope.study.place("workloads", index) for index, entry in enumerate(scope.study.workloads)}
    needs = {f"{places.get(load.entry, '')}the workload `{load.name}`": load.total_tokens for load in scope.workloads}
    needs[f"{scope.study.place('context_length')}`context_length`"] = scope.study.context_length or 0
    needs["The check of each mode"] = mode_check.CONTEXT if shortest.settings.max_model_len else 0
    for what, tokens in needs.items():
        if context and tokens > context:
            raise BadInputError(f"{what} needs {tokens:,} tokens, and {limit}")
    for task in scope.tasks:
        if not task.is_requests and (task.max_gen_tokens or 0) >= scoring_context(scope, context):
            raise BadInputError(f"The answers of `{task.name}` would fill the whole context. Raise `context_length`.")


def check_calibration(calibration: Calibration, model: Checkpoint) -> None:
    """Refuses a calibration whose text is surely too short. The count errs upwards; the study's is exact."""
    wanted = calibration.samples * calibration.length
    if can_be_written(calibration) or is_on_hub(calibration) or user_path(calibration.source).is_dir():
        return  # only the `datasets` library can read the last two
    most = 0
    for entry in calibration_entries(calibration):
        is_chat = not isinstance(entry.document, str)
        text = json.dumps([entry.document, entry.options], ensure_ascii=False) if is_chat else f"{entry.document}\n\n"
        most += math.ceil(_SLACK * count_tokens(text, model, bytes_of_a_token=1))
        most += _LONGEST_PREAMBLE if is_chat else 0
        if most >= wanted:
            return
    raise BadInputError(
        f"The calibration text ({calibration.source}) has at most {most:,} tokens, and {calibration.samples} samples "
        f"of {calibration.length} need {wanted:,}. Lower `samples` or `length`, or name a longer `source`."
    )


def prompt_tokens(prompts: list[Prompt], model: Checkpoint) -> list[int]:
    """Counts the tokens of the longest prompts and of a sample, and gives the rest theirs in proportion to bytes."""
    sizes = [len(prompt.text.encode(errors="replace")) for prompt in prompts]
    sampled = range(0, len(prompts), math.ceil(len(prompts) / _SAMPLE))
    longest = sorted(range(len(prompts)), key=sizes.__getitem__)[-_SAMPLE // 10 :]
    counted = {place: count_tokens(prompts[place].text, model) for place in {*sampled, *longest}}
    per_byte = sum(counted[place] for place in sampled) / max(1, sum(sizes[place] for place in sampled))
    return [counted.get(place) or math.ceil(size * per_byte) for place, size in enumerate(sizes)]


def room_for(prompt: Prompt, tokens: int) -> int:
    """The most that a prompt of so many tokens should take in any chat format."""
    if isinstance(prompt.document, str):
        return tokens + _TOKENS_OF_A_TURN
    if "tools" in prompt.options:
        tokens = math.ceil(_SLACK * tokens) + _TOOL_INSTRUCTIONS
    return tokens + _TEMPLATE_TOKENS + _TOKENS_OF_A_TURN * len(prompt.document)


def count_tokens(text: str, model: Checkpoint, bytes_of_a_token: int = _BYTES_OF_A_TOKEN) -> int:
    """Counts a text's tokens with the model's tokenizer or, if it has none, by the text's bytes."""
    model.fetch(["tokenizer.json"])
    tokenizer = _tokenizer(model.folder / "tokenizer.json")
    plain = text.encode(errors="replace")
    return len(tokenizer.encode(plain.decode())) if tokenizer else math.ceil(len(plain) / bytes_of_a_token)


@functools.cache
def _tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    with contextlib.suppress(Exception):  # its only kind of error. The check of the model names a damaged file
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        return tokenizer
    return None
