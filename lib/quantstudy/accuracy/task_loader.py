"""Loading lm-eval tasks, checking that they measure what their authors meant, and drawing the items to score."""

import contextlib
import itertools
import random
import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import numpy as np
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from quantstudy.accuracy.task_configs import builtin_configs, task_config, windowed_config
from quantstudy.analysis.looks import GrowingTask, Kind
from quantstudy.config.study import Study
from quantstudy.config.tasks import Task
from quantstudy.data.lm_eval_tasks import config_files, matching_tasks, remember, task_manager
from quantstudy.errors import BadInputError, at_place
from quantstudy.files import digest
from quantstudy.models.thinking import uses_chat_template
from quantstudy.paths import COMMAND
from quantstudy.runs.records import TaskScore

DEFAULT_ANSWER_TOKENS = 256

_ITEMS_TRIED = 20


class Sample:
    """The items of an entry that are scored in one pass: for each of its tasks, the start of that task's shuffle."""

    def __init__(self, shuffles: dict[str, list[int]], limit: int, earlier: list[TaskScore]) -> None:
        """Takes `limit` items of each task, and no fewer than the scheme has answered in its `earlier` scores."""
        limits = dict.fromkeys(shuffles, limit) | {score.task: max(limit, len(score.items)) for score in earlier}
        self.available = {task: len(shuffle) for task, shuffle in shuffles.items()}
        self.items = {task: sorted(shuffle[: limits[task]]) for task, shuffle in shuffles.items()}  # as lm-eval does
        self._ranks = {task: {item: rank for rank, item in enumerate(shuffle)} for task, shuffle in shuffles.items()}

    def rank(self, task: str, doc_id: int) -> int:
        """An item's place in the shuffle. lm-eval numbers the items by their place in `items`."""
        return self._ranks[task][self.items[task][doc_id]]


@dataclass(frozen=True)
class LoadedTask:
    """A task, or a group with a score of its own. An entry of `tasks` holds one or more."""

    name: str
    entry: str
    tree: dict[str, Any]  # as lm-eval's TaskManager returns it
    shuffles: dict[str, list[int]]  # all the items of each of its tasks, in a seeded order
    chat_template: bool
    in_windows: bool = False
    metric: str | None = None  # as the entry names it

    @property
    def output_types(self) -> set[str]:
        return {leaf.get_config("output_type") for leaf in self.tree["tasks"].values()}

    @property
    def growing(self) -> GrowingTask:
        sizes = [len(shuffle) for shuffle in self.shuffles.values()]
        is_perplexity = self.output_types == {"loglikelihood_rolling"}
        kind: Kind = "perplexity" if is_perplexity else "generation" if self.only_generates else "choices"
        return GrowingTask(self.name, sizes, kind, self.entry)

    @property
    def longest_answer(self) -> int:
        settings = [
            normalize_gen_kwargs(leaf.get_config("generation_kwargs") or {}, DEFAULT_ANSWER_TOKENS)
            for leaf in self.tree["tasks"].values()
            if leaf.get_config("output_type") == "generate_until"
        ]
        return max((setting["max_gen_toks"] for setting in settings), default=0)

    @property
    def only_generates(self) -> bool:
        return self.output_types == {"generate_until"}


def load_tokenizer(folder: str, study: Study) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=study.trust_remote_code)


def load_tasks(entries: list[Task], study: Study, tokenizer: Any, windowed: Container[str] = ()) -> list[LoadedTask]:
    """Loads those of the entries that lm-eval scores. In `windowed` ones, long documents are cut into shorter items."""
    tasks = [_in_its_format(task, tokenizer) for task in entries if not task.is_requests]
    needs_index = any(task.is_from_lm_eval for task in tasks)  # thousands of files
    datasets.disable_caching()  # or a task that shuffles as it loads would get the shuffle of whoever loaded it first
    manager = task_manager(
        include_defaults=needs_index,
        include_path=str(Path(study.task_dir).expanduser().resolve()) if study.task_dir else None,
        metadata={"tokenizer": tokenizer.name_or_path},
    )
    loaded = []
    written = [task.name for task in study.tasks]
    for task in tasks:
        with at_place(study.place("tasks", written.index(task.name)) if task.name in written else ""):
            whole = _load(manager, task, study, tokenizer)
            _check(whole, task)
            for name, tree in _parts(whole).items():
                is_cuttable = task.name in windowed and not task.file and not tree["groups"]
                config = windowed_config(tree["tasks"][name]) if is_cuttable else None
                tree = manager.load([config]) if config else tree
                shuffles = {member: _prepare(member, leaf, task, study.seed) for member, leaf in tree["tasks"].items()}
                is_chat = uses_chat_template(task, study)
                loaded.append(LoadedTask(name, task.name, tree, shuffles, is_chat, bool(config), task.metric))
    names = [name for task in loaded for name in task.shuffles]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadInputError(f"The task `{twice[0]}` is there twice, once through a group. Keep one.")
    return loaded


def _in_its_format(task: Task, tokenizer: Any) -> Task:
    is_chat = task.is_builtin and task.chat_template is None and tokenizer.chat_template
    return task.model_copy(update={"chat_template": True}) if is_chat else task


def remember_items(entries: list[Task], study: Study, tasks: list[LoadedTask]) -> None:
    for entry in entries:
        leaves = [leaf for task in tasks if task.entry == entry.name for leaf in task.tree["tasks"].values()]
        if entry.is_from_lm_eval:
            data_sets = [str(leaf.get_config("dataset_path")) for leaf in leaves]
            remember(study, entry.name, digest(sorted(map(_content, leaves))), data_sets)


def _content(leaf: Any) -> str:
    """A digest of a task's items, and of how it asks and scores them."""
    config = {key: value for key, value in leaf.dump_config().items() if key not in ("metadata", "dataset_kwargs")}
    examples = list(leaf.fewshot_docs() or []) if leaf.get_config("num_fewshot") else []
    code = [path.read_text() for path in sorted(Path(file).parent.glob("*.py"))] if (file := _users_file(leaf)) else []
    return digest([list(leaf.eval_docs), examples, re.sub(r" at 0x[0-9a-f]+", "", str(config)), code])


def _parts(tree: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Splits what an entry loaded into the largest groups that have a score of their own, and single tasks."""
    members = {name: [leaf.task_name for leaf in group.get_all_tasks()] for name, group in tree["groups"].items()}
    scored = [name for name, group in tree["groups"].items() if group.aggregate_metric_list]
    parts = {}
    taken: set[str] = set()
    for name in sorted(scored, key=lambda name: -len(members[name])):
        if taken.isdisjoint(members[name]):
            taken.update(members[name])
            inner = {
                other: group for other, group in tree["groups"].items() if set(members[other]) <= set(members[name])
            }
            parts[name] = {"tasks": {leaf: tree["tasks"][leaf] for leaf in members[name]}, "groups": inner}
    singles = {name: {"tasks": {name: leaf}, "groups": {}} for name, leaf in tree["tasks"].items() if name not in taken}
    return parts | singles


def _load(manager: TaskManager, task: Task, study: Study, tokenizer: Any) -> dict[str, Any]:
    specs: list[Any]
    if task.is_from_lm_eval:
        specs = list(map(str, config_files(task))) or matching_tasks(task, manager.all_tasks, study)
    elif task.file:
        specs = [task_config(task, tokenizer.encode)]
    else:
        specs = builtin_configs(task.name, bool(task.chat_template))
    random.seed(study.seed)  # some tasks draw their documents, or shuffle their choices, as they load
    np.random.seed(study.seed)
    try:
        with contextlib.chdir(study.data_folder):
            return manager.load(specs)
    except Exception as error:
        raise BadInputError(
            f"The task `{task.name}` cannot be loaded ({type(error).__name__}: {str(error)[:300]}). If it is yours, "
            "check that its file fits the splits and columns of its data, and that it has items. If its data is "
            f"missing, fetch it with `{COMMAND} plan --download` while online, or point `data_dir` at a mirror."
        ) from error


def _check(tree: dict[str, Any], task: Task) -> None:
    if not tree["tasks"]:
        raise BadInputError(f"`{task.name}` holds no task. List its members under `task` in its file.")
    for name, leaf in tree["tasks"].items():
        if getattr(leaf, "UNSAFE_CODE", False):
            raise BadInputError(f"The task `{name}` runs code that the model writes, which a study never does.")
        if file := _users_file(leaf):
            with at_place(f"The task `{name}` ({file}) "):
                _check_scoring(leaf)
    if task.metric and not any(headline_of(leaf, task.metric) for leaf in tree["tasks"].values()):
        names = dict.fromkeys(name for leaf in tree["tasks"].values() for name in _metric_names(leaf))
        raise BadInputError(f"`{task.name}` has no metric `{task.metric}`. Choose from: {'; '.join(names)}.")


def _prepare(name: str, leaf: Any, task: Task, seed: int) -> list[int]:
    """Gives one of lm-eval's tasks the settings of its entry, and returns its items in a seeded order."""
    available = len(leaf.eval_docs)
    if task.file and (task.num_fewshot or 0) >= available:
        raise BadInputError(f"{task.file} has {available} rows, too few for examples. Lower `num_fewshot`.")
    shots = leaf.get_config("num_fewshot") if task.num_fewshot is None else task.num_fewshot
    leaf.set_config(key="num_fewshot", value=shots or 0)
    if task.max_gen_tokens and leaf.get_config("output_type") == "generate_until":
        leaf.set_config(key="generation_kwargs", value={"max_gen_toks": task.max_gen_tokens}, update=True)
    _seed_examples_by_item(leaf, seed)
    return random.Random(f"{seed} {name}").sample(range(available), available)


def _seed_examples_by_item(leaf: Any, seed: int) -> None:
    """Seeds each item's examples by the item. lm-eval draws them in turn, so they would change with the `limit`."""
    build_context = leaf.fewshot_context

    def fewshot_context(doc: Any, *arguments: Any, **options: Any) -> Any:
        leaf.set_fewshot_seed(seed=int(digest([seed, doc]), 16))
        return build_context(doc, *arguments, **options)

    leaf.fewshot_context = fewshot_context


def _check_scoring(leaf: Any) -> None:
    """Refuses a task of the user's own on which a right answer would not score."""
    documents = list(itertools.islice(leaf.eval_docs, _ITEMS_TRIED))
    for key in ("doc_to_text", "doc_to_target"):
        given = leaf.get_config(key)
        is_a_name = isinstance(given, str) and re.fullmatch(r"[a-z_]\w*", given) and given not in documents[0]
        if is_a_name and (key == "doc_to_text" or leaf.get_config("output_type") != "multiple_choice"):
            raise BadInputError(
                f"has `{key}: {given}`, which is no column, and so stands for that very word in every "
                f"item. The columns are {', '.join(documents[0])}."
            )
    if leaf.get_config("output_type") != "multiple_choice":
        return
    if not isinstance(leaf.get_config("doc_to_target"), int) and _counts_from_1(leaf):
        raise BadInputError(
            "has targets that seem to count the choices from 1, and lm-eval counts from 0. Subtract 1 "
            "in `doc_to_target`, or give the choice's text."
        )
    if not any(_has_right_choice(leaf, document) for document in documents):
        choices = ", ".join(map(str, leaf.doc_to_choice(documents[0])))[:100]
        raise BadInputError(
            f"cannot be got right: `doc_to_target` gives `{leaf.doc_to_target(documents[0])}`, which "
            f"is none of the choices ({choices}). Give the choice's text, or its place from 0."
        )


def _counts_from_1(leaf: Any) -> bool:
    """Whether a task's targets are numbers of which one lies just past its choices, or of which none of many is 0."""
    pairs = [(leaf.doc_to_target(document), document) for document in leaf.eval_docs]
    if not all(isinstance(target, int) for target, _ in pairs):
        return False
    is_past_the_end = any(target == len(leaf.doc_to_choice(document)) for target, document in pairs)
    return is_past_the_end or (len(pairs) >= _ITEMS_TRIED and min(target for target, _ in pairs) > 0)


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
    names = _metric_names(leaf)
    return next((name for name in names if wanted.removesuffix(",none") in (name, *name.split(","))), None)


def _metric_names(leaf: Any) -> list[str]:
    pairs = itertools.product(leaf.aggregation(), [ensemble.name for ensemble in leaf._filters])
    return [f"{metric},{kept}".removesuffix(",none") for metric, kept in pairs]


def _users_file(leaf: Any) -> str | None:
    source = (leaf.get_config("metadata") or {}).get("config_source", "")
    return source if source.endswith("ml") and not source.startswith(lm_eval.__path__[0]) else None
