"""Tasks of lm-eval's as users write and name them."""

import json
import types

import lm_eval.tasks
import pytest
from quantstudy.accuracy.task_loader import load_tasks
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError

TOKENIZER = types.SimpleNamespace(name_or_path="none", chat_template=None, encode=str.split)
ROWS = [{"question": f"{n} times 2?", "options": [str(2 * n), "odd"], "right": 0, "letter": "A"} for n in range(30)]
TASK = """task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: rows.jsonl}}}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{{{question}}}}"
doc_to_choice: options
doc_to_target: right
metric_list: [{{metric: acc}}, {{metric: acc_norm}}]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads an entry beside one task file, in which `old` has become `new`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(  # lm-eval's own thousands of files take seconds to list
        "quantstudy.accuracy.task_loader.task_manager",
        lambda **options: lm_eval.tasks.TaskManager(**options | {"include_defaults": False}),
    )
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/helpers.py").write_text(
        "import random\n"
        "def none(rows): return rows.select([])\n"
        "def drawn(rows): return rows.map(lambda row: {'question': str(random.random())})\n"
    )

    def load(entry, old="", new="", seed=0):
        (tmp_path / "tasks/doubles.yaml").write_text(TASK.format(name="doubles").replace(old, new, 1))
        study = check_study({"model": "any", "task_dir": "tasks", "tasks": [entry], "seed": seed})
        return load_tasks(study.tasks, study, TOKENIZER)

    return load


@pytest.mark.parametrize("entry", ["doubles", "Doubles", "dou*", "tasks/doubles.yaml", "tasks/*.yaml", "tasks/"])
def test_a_task_is_found_as_lm_evals_command_finds_it(load, entry):
    assert [task.name for task in load(entry)] == ["doubles"]


@pytest.mark.parametrize(
    ("entry", "old", "new", "cause"),
    [
        ("suite", "", "group: suite\n", "doubles.yaml has `group`.*Write `tag`"),
        ("doubles", "", "group: suite\n", "doubles.yaml has `group`.*Write `tag`"),
        ("doubles", '"{{question}}"', "{{question}} Answer:", "doubles.yaml is not YAML.*line 6"),
        ("doubles", "target: right", "target: letter", "gives `A`, which is none of the choices"),
        ("doubles", "target: right", 'target: "{{right + 1}}"', "count the choices from 1"),
        ("doubles", "target: right", 'target: "{{2 * (question|length % 2)}}"', "count the choices from 1"),
        ("doubles", "{{question}}", "{{query}}", "`doubles` cannot be loaded.*'query'.*columns"),
        ("doubles", '"{{question}}"', "questoin", "`doc_to_text: questoin`, which is no column"),
        ("doubles", "test_split: test", "test_split: dev", "`doubles` cannot be loaded.*'dev'.*splits"),
        ("doubles", "", "process_docs: !function helpers.none\n", "`doubles` cannot be loaded.*has items"),
        ({"name": "doubles", "metric": "f1"}, "", "", "no metric `f1`. Choose from: acc; acc_norm"),
        ("tasks/triples.yaml", "", "", "no task file at tasks/triples.yaml"),
    ],
)
def test_a_task_that_would_not_measure_what_its_user_thinks_is_refused(load, entry, old, new, cause):
    with pytest.raises(BadInputError, match=cause):
        load(entry, old, new)


def test_items_that_are_drawn_while_loading_follow_the_seed_and_no_cache(load):
    def questions(seed):
        (task,) = load("doubles", "", "process_docs: !function helpers.drawn\n", seed)
        return list(task.tree["tasks"]["doubles"].eval_docs["question"])

    assert questions(1) == questions(1) != questions(2)
