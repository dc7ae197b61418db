"""Checks that a loaded task measures what its author meant: that its items make prompts, and can be got right."""

import itertools
import re
import traceback
from typing import Any

import lm_eval.api.task

from quantstudy.errors import BadInputError
from quantstudy.paths import COMMAND

_ITEMS_TRIED = 20


def explain_loading(error: Exception, name: str) -> str:
    """A task that fails with its data in hand is at fault itself. Any other lacks its data."""
    said = f"{type(error).__name__}: {str(error)[:300]}"
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    tasks = [task for frame in frames if isinstance(task := frame.f_locals.get("self"), lm_eval.api.task.Task)]
    splits = getattr(tasks[-1], "dataset", None) if tasks else None
    if not splits:
        return (
            f"The data of the task `{name}` cannot be loaded ({said}). Check its path if it is a file. If not, "
            f"fetch it with `{COMMAND} plan --download` while online, or point `data_dir` at a mirror."
        )
    if "out of bounds for size 0" in said:  # lm-eval looks at the first item as it loads
        return f"{_named(tasks[-1])} has no items. Check its data, its split and its `process_docs`."
    columns = next(iter(splits.values())).column_names
    return (
        f"{_named(tasks[-1])} does not fit its data ({said}), whose splits are {', '.join(splits)} and whose columns "
        f"are {', '.join(columns)}. Mend the task's file."
    )


def check_task(leaf: Any) -> None:
    """Refuses a task of the user's own on which a right answer would not score."""
    if not own_file(leaf):
        return
    documents = list(itertools.islice(leaf.eval_docs, _ITEMS_TRIED))
    for key in ("doc_to_text", "doc_to_target"):
        given = leaf.get_config(key)
        is_a_name = isinstance(given, str) and re.fullmatch(r"[a-z_]\w*", given) and given not in documents[0]
        if is_a_name and (key == "doc_to_text" or leaf.get_config("output_type") != "multiple_choice"):
            raise BadInputError(
                f"{_named(leaf)} has `{key}: {given}`, which is no column, and so stands for that very word in every "
                f"item. The columns are {', '.join(documents[0])}."
            )
    has_choices = leaf.get_config("output_type") == "multiple_choice"
    if has_choices and not any(_has_right_choice(leaf, document) for document in documents):
        choices = ", ".join(map(str, leaf.doc_to_choice(documents[0])))[:100]
        raise BadInputError(
            f"{_named(leaf)} cannot be got right: `doc_to_target` gives `{leaf.doc_to_target(documents[0])}`, which "
            f"is none of the choices ({choices}). Give the choice's text, or its place from 0."
        )


def _has_right_choice(leaf: Any, document: dict[str, Any]) -> bool:
    """Whether the task's own scoring tells a model that is sure of one choice from a model that is sure of another."""
    count = len(leaf.doc_to_choice(document))
    asked = count * (2 if "acc_mutual_info" in leaf.aggregation() else 1)
    answers = [[(-1e-3 if place == sure else -1e3, place == sure) for place in range(asked)] for sure in range(count)]
    results = [leaf.process_results(document, answer) for answer in answers]
    scores = [{name: value for name, value in result.items() if isinstance(value, int | float)} for result in results]
    return not scores[0] or any(any(score.values()) for score in scores)


def headline_of(leaf: Any, wanted: str) -> str | None:
    """The metric that an entry's `metric` names: by its own name, its filter's, or both as lm-eval prints them."""
    names = metric_names(leaf)
    return next((name for name in names if wanted.removesuffix(",none") in (name, *name.split(","))), None)


def metric_names(leaf: Any) -> list[str]:
    pairs = itertools.product(leaf.aggregation(), [ensemble.name for ensemble in leaf._filters])
    return [f"{metric},{kept}".removesuffix(",none") for metric, kept in pairs]


def own_file(leaf: Any) -> str | None:
    source = (leaf.get_config("metadata") or {}).get("config_source", "")
    return source if source.endswith("ml") and not source.startswith(lm_eval.__path__[0]) else None


def _named(leaf: Any) -> str:
    file = own_file(leaf)
    return f"The task `{leaf.get_config('task')}`" + (f" ({file})" if file else "")
