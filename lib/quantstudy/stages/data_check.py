"""The process that loads a study's tasks and calibration text before any server starts, and so also fetches them."""

import sys
from pathlib import Path
from typing import Any

from quantstudy.accuracy.task_configs import read_task
from quantstudy.accuracy.task_loader import LoadedTask, load_tasks, load_tokenizer, remember_items
from quantstudy.data.builtin import held_out_text
from quantstudy.data.calibration import calibration_samples, count_shared, flatters
from quantstudy.data.log import read_log
from quantstudy.errors import BadInputError
from quantstudy.processes.child import collect_garbage_rarely, serve_calls
from quantstudy.runs.plan import Plan
from quantstudy.speed.traffic import tokenize_prompts
from quantstudy.vllm_plugin.other_apis import as_chat_requests


def check(plan: Plan) -> None:
    """Loads all the data that the study reads, and refuses what would fail once the servers are up."""
    study = plan.study
    if plan.kept_log and not Path(plan.kept_log).exists():  # the run is not open yet
        read_log(plan, as_chat_requests)
    tokenizer = load_tokenizer(str(plan.model.folder), study)
    for workload in {workload.entry: workload for workload in plan.workloads if workload.prompts}.values():
        tokenize_prompts(workload, plan, plan.model, tokenizer)
    tasks = load_tasks(plan.tasks, study, tokenizer)
    remember_items(plan.tasks, study, tasks)
    _check_calibration(plan, tasks, tokenizer)
    for task in tasks:
        longest = task.longest_answer
        if longest >= plan.context_length:
            raise BadInputError(
                f"The answers of `{task.entry}`, of {longest} tokens, leave no room for a prompt in a context of "
                f"{plan.context_length}. Raise `context_length`, or lower the task's `max_gen_tokens`."
            )
    has_kl = any(task.is_requests for task in plan.tasks) or not all(task.only_generates for task in tasks)
    if study.accuracy_budget and not study.accuracy_budget.recovery and tasks and not has_kl:
        raise BadInputError("A budget for `kl` needs a task that scores text, and these only generate. Add `builtin`.")
    has_conversations = any(task.file and read_task(task).kind == "conversation" for task in plan.tasks)
    if (has_conversations or any(task.chat_template for task in tasks)) and not tokenizer.chat_template:
        raise BadInputError(
            f"{study.model} has no chat template, which a task of conversations or with `chat_template` needs. "
            "Give plain text and set `chat_template: false`, or choose a chat model."
        )


def _check_calibration(plan: Plan, tasks: list[LoadedTask], tokenizer: Any) -> None:
    """Loads each scheme's calibration text, and refuses one that holds a task's items."""
    for scheme in plan.ready_schemes:
        if not scheme.calibration:
            continue
        texts = tokenizer.batch_decode(calibration_samples(scheme.calibration, tokenizer, plan.study.seed))
        if scheme.weights.search and not scheme.weights.search.bits:
            texts.append(held_out_text())
        for task in tasks:
            items = [item for leaf in task.tree["tasks"].values() for item in leaf.eval_docs]
            shared = count_shared(texts, items)
            if flatters(shared, len(items)):
                raise BadInputError(
                    f"`{scheme.name}` would be tuned on text that is in {shared:,} of the items of `{task.name}`, "
                    "which then could not judge it. Calibrate on other text."
                )


if __name__ == "__main__":
    collect_garbage_rarely()
    serve_calls(sys.modules[__name__], passed_on=(BadInputError,))
