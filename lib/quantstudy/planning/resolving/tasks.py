"""Filling in the tasks: the log or the built-in requests, and those of `standard` whose data can be had."""

from quantstudy.accuracy.own_data import read_rows
from quantstudy.accuracy.replies import request_set
from quantstudy.config.scope import Scope
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN, BUILTIN_CHAT, LOG, STANDARD_TASKS, Task
from quantstudy.data.log import log_of
from quantstudy.data.questions import TURNS_MARK
from quantstudy.errors import BadInputError
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.hub import has_data_set
from quantstudy.models.thinking import chat_template_of
from quantstudy.planning.estimates.tokens import prompt_tokens, room_for
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import format_count

# The tokens of an answer that are judged, and of the longest built-in request. A CPU generates a few hundred a second.
_ON_A_CPU = (64, 1536)
_ON_A_GPU = (1024, 4096)


def spelt_out_tasks(study: Study) -> tuple[list[Task], dict[str, str]]:
    """The study's tasks, with the requests first as they decide soonest, and why any of `standard` cannot be had."""
    named = {task.name for task in study.tasks}
    untested = {}
    tasks = []
    for task in study.tasks:
        if not task.is_standard:
            tasks.append(task)
            continue
        for name, data_set in STANDARD_TASKS.items():
            if name not in named and ((study.data_folder / data_set).is_dir() or has_data_set(data_set)):
                tasks.append(task.model_copy(update={"name": name}))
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


def tasks_for(scope: Scope, model: Checkpoint, machine: Machine, context: int | None) -> list[Task]:
    """Gives requests their lengths, and the chat format to those tasks that call for it."""
    is_chat = bool(scope.study.engine_args.get("chat_template") or chat_template_of(model))
    tasks = []
    for task in scope.tasks:
        if task.chat_template is None and (task.is_requests or _asks_in_turns(task)):
            task = task.model_copy(update={"chat_template": is_chat})
        tasks.append(_with_lengths(task, scope, model, machine, context or 10**9) if task.is_requests else task)
    budget = scope.study.accuracy_budget
    if budget and not budget.kl and tasks and all(task.is_requests for task in tasks):
        raise BadInputError(
            "Requests have no right answers, so they give no recovery. Add `kl` to the budget, or a task."
        )
    return tasks


def _with_lengths(task: Task, scope: Scope, model: Checkpoint, machine: Machine, context: int) -> Task:
    usual_answer, longest_builtin = _ON_A_GPU if machine.gpus else _ON_A_CPU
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
            untested["tool calls"] = "`engine_args` has no `tool_call_parser` with `enable_auto_tool_choice`"
    if reference.settings.flags.get("lora_modules"):
        untested["the LoRA adapters"] = "every request goes to the base model"
    if scope.kept_log and (count := sum(log_of(scope).left_out.values())):
        untested[f"{format_count(count, 'row')} of the log"] = "the plan says why"
    return untested


def _asks_in_turns(task: Task) -> bool:
    return bool(task.file) and any(row.get("question", "").startswith(TURNS_MARK) for row in read_rows(task))
