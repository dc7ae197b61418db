"""Loading lm-eval tasks, and drawing the items that every scheme will answer."""

import random
from dataclasses import dataclass
from typing import Any

from lm_eval.tasks import TaskManager

from quantstudy.accuracy import builtin
from quantstudy.errors import BadInputError, suggest
from quantstudy.study.parameters import BUILTIN, Study, Task


@dataclass(frozen=True)
class LoadedTask:
    """One entry of `tasks`, which may be a group of many."""

    tree: dict[str, Any]  # as lm-eval's TaskManager returns it
    items: dict[str, list[int]]
    chat_template: bool


def load_tasks(study: Study, tokenizer_folder: str) -> list[LoadedTask]:
    needs_index = any(task.name != BUILTIN for task in study.tasks)  # reading thousands of task files takes a while
    manager = TaskManager(include_defaults=needs_index, metadata={"tokenizer": tokenizer_folder})
    loaded = [_load(manager, task, study, study.place("tasks", index)) for index, task in enumerate(study.tasks)]
    names = [name for task in loaded for name in task.items]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadInputError(f"The task `{twice[0]}` is there twice, once through a group. Keep one.")
    return loaded


def _load(manager: TaskManager, task: Task, study: Study, place: str) -> LoadedTask:
    is_builtin = task.name == BUILTIN
    name = {known.lower(): known for known in manager.all_tasks}.get(task.name.lower(), task.name)
    if not is_builtin and name not in manager.all_tasks:
        nearest = suggest(name.lower(), [BUILTIN, *manager.all_tasks])
        advice = nearest if nearest.startswith("Did") else "List them with `./run exec lm-eval ls tasks`."
        raise BadInputError(f"{place}lm-eval has no task `{task.name}`. {advice}")
    try:
        tree = manager.load(builtin.task_configs() if is_builtin else [name])
    except ImportError as error:
        raise BadInputError(f"The task `{name}` needs a library that is missing: {error}") from error
    except Exception as error:
        raise BadInputError(
            f"The data of the task `{name}` cannot be loaded ({type(error).__name__}: {str(error)[:300]}). "
            "Fetch it with `./run plan --download` while online, or point `data_dir` at a mirror."
        ) from error
    items = {}
    for leaf_name, leaf in tree["tasks"].items():
        if getattr(leaf, "UNSAFE_CODE", False):
            raise BadInputError(f"The task `{leaf_name}` runs code that the model writes, which a study never does.")
        _configure(leaf, task, study.seed)
        available, limit = len(leaf.eval_docs), task.limit or study.limit
        drawn = random.Random(f"{study.seed} {leaf_name}").sample(range(available), min(limit or available, available))
        items[leaf_name] = sorted(drawn)
    chat_template = study.chat_template and not is_builtin if task.chat_template is None else task.chat_template
    return LoadedTask(tree, items, chat_template)


def _configure(leaf: Any, task: Task, seed: int) -> None:
    shots = leaf.get_config("num_fewshot") if task.num_fewshot is None else task.num_fewshot
    leaf.set_config(key="num_fewshot", value=shots or 0)
    if task.max_gen_tokens and leaf.get_config("output_type") == "generate_until":
        leaf.set_config(key="generation_kwargs", value={"max_gen_toks": task.max_gen_tokens}, update=True)
    leaf.set_fewshot_seed(seed=seed)
