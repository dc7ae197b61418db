"""The `lm_eval` commands that ask a deployed server what the study asked."""

import json
import shlex

from quantstudy.analysis.frames import Results
from quantstudy.files import file_name
from quantstudy.paths import COMMAND
from quantstudy.report.deploying import run_name, served_names
from quantstudy.runs.records import Scores, TaskScore

_TASKS = "lm_eval/as_studied"


def lm_eval_commands(results: Results) -> dict[str, str]:
    """For each scheme and task, under a line that names them. A run of an earlier format has none."""
    return {
        f"{scores.scheme}: {task.task}": _command(results, scores, task, leaves)
        for scores in results.scores.values()
        for task in scores.tasks
        if not task.is_member and (leaves := _leaves(task, scores)) and all(leaf.version for leaf in leaves)
    }


def task_files(results: Results) -> dict[str, str]:
    """lm-eval's YAML for each task that the study asks in a way of its own, by their names in the run."""
    return {
        f"{_TASKS}/{file_name(task.task)}/{file_name(leaf.task)}.yaml": (
            f"task: {json.dumps(leaf.task)}\nclass: !function quantstudy.accuracy.as_studied.AsStudied\n"
        )
        for scores in results.scores.values()
        for task in scores.tasks
        if task.metrics and not task.is_member and not _is_stock(results, task, _leaves(task, scores))
        for leaf in _leaves(task, scores)
    }


def _leaves(task: TaskScore, scores: Scores) -> list[TaskScore]:
    members = {item.rpartition("/")[0] for item in task.items}
    return [own for own in scores.tasks if own.task in members] or [task]


def _is_stock(results: Results, task: TaskScore, leaves: list[TaskScore]) -> bool:
    """A study draws each item's examples by that item alone, and cuts long documents. lm-eval does neither."""
    entry = next(entry for entry in results.plan.tasks if entry.name == task.entry)
    is_changed = entry.config or results.study.task_dir or entry.max_gen_tokens
    return entry.is_from_lm_eval and not (is_changed or any(leaf.num_fewshot or leaf.in_windows for leaf in leaves))


def _command(results: Results, scores: Scores, task: TaskScore, leaves: list[TaskScore]) -> str:
    model = results.plan.model
    model_args = {
        "model": served_names(results, scores.key)[-1],
        "base_url": "http://127.0.0.1:8000/v1/completions",
        "tokenizer": model.where,
        **({"revision": model.revision} if model.on_hub else {}),
        "max_length": scores.context_length + 2,  # lm-eval takes 2 off
        "add_bos_token": scores.add_bos,
        "num_concurrent": 8,
    }
    words = [COMMAND, "exec", "lm_eval", "--model", "local-completions", "--model_args", json.dumps(model_args)]
    if _is_stock(results, task, leaves):
        words[2:2] = ["env", "-C", results.study.data_dir] if results.study.data_dir else []
        words += ["--tasks", task.task, "--num_fewshot", "0"]
    else:
        words += ["--tasks", f"{run_name(results)}/{_TASKS}/{file_name(task.task)}"]
        words += ["--metadata", json.dumps({"run": run_name(results)})]
    words += ["--apply_chat_template", "--fewshot_as_multiturn"] if task.chat_template else []
    if any(len(leaf.items) != leaf.available for leaf in leaves):
        samples = {leaf.task: list(map(int, leaf.items)) for leaf in leaves}
        words += ["--samples", json.dumps(samples, separators=(",", ":"))]
    return shlex.join([*words, "--seed", str(results.study.seed)])
