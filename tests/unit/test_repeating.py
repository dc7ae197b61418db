"""What a run keeps in order to be repeated, and when two runs agree."""

import json
import shutil

import pytest
from helpers import configs, logs, studies
from helpers.made_up_answers import own_score, sliced
from helpers.made_up_runs import empty_run, timed_run, wobble
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import check_study, find_study_file, read_study
from quantstudy.errors import BadInputError
from quantstudy.planning.planner import make_plan
from quantstudy.planning.study_file import keep_study_file
from quantstudy.reproducing import compare_runs, study_that_repeats

FILES = {
    "config.json": json.dumps({"_type": "Int8WeightOnlyConfig", "_version": 2, "_data": {}}),
    "recipe.yaml": "a_stage: {a_modifiers: {QuantizationModifier: {targets: Linear, scheme: W8A16}}}",
    "quiz.csv": "question,answer\n1 + 1,2\n",
    "text.txt": "Some words to calibrate on.",
    "tasks/own.yaml": "task: own\ninclude: ../common\nprocess_docs: !function utils.clean\n",
    "tasks/utils.py": "def clean(docs): return docs\n",
    "tasks/unrelated.py": "",
    "common": "dataset_path: json\ndataset_kwargs: {data_files: {test: rows/test.jsonl}}\n",
    "rows/test.jsonl": "{}\n",
}


def test_the_study_file_works_without_the_folder_that_it_was_written_in(tmp_path, monkeypatch):
    work = tmp_path / "work"
    for name, text in FILES.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)
    chats = logs.write(tmp_path / "chats.jsonl", logs.requests(3, mark="MARK"))
    monkeypatch.chdir(work)
    run, plan = empty_run(
        tmp_path,
        schemes=[{"torchao_config": "config.json"}, {"recipe": "recipe.yaml"}],
        calibration="text.txt",
        tasks=["quiz.csv", "tasks/own.yaml"],
        workloads=[{"name": "chats", "prompts": chats}],
    )
    keep_study_file(run)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(work)
    study = read_study(find_study_file(str(run.folder)))
    again = make_plan(study, configs.cpu())
    assert (again.cache_keys.schemes, again.cache_keys.tasks["quiz"]) == (
        plan.cache_keys.schemes,
        plan.cache_keys.tasks["quiz"],
    )
    kept = {path.name for path in (run.folder / "inputs").rglob("*") if path.is_file()}
    assert kept == {"recipe.yaml", "quiz.csv", "text.txt", "own.yaml", "utils.py", "common", "test.jsonl"}
    assert (study.data_folder / "rows/test.jsonl").exists()
    assert studies.files_holding("MARK", run.folder) == []


def made_up(folder, speedup=2, loss=0.02, machine=None):
    def seconds(scheme, _, round):
        return wobble(scheme, round) / (1 if scheme == "baseline" else speedup)

    return Results(timed_run(folder, seconds, machine, {"int8wo": loss}, schemes=["int8wo"], modes="eager"))


OTHER = configs.cpu().model_copy(update={"processor": "other"})


@pytest.mark.parametrize(
    ("change", "agrees", "words"),
    [
        ({"speedup": 2.1, "loss": 0.021}, True, "agrees in accuracy and speed"),
        ({"loss": 0.06}, False, "int8wo: word_perplexity on text is"),
        ({"speedup": 1}, False, "int8wo (eager): speedup on latency is 1.00×"),
        ({"speedup": 1, "machine": OTHER}, True, "not judged on other hardware"),
    ],
)
def test_when_two_runs_agree(tmp_path, change, agrees, words):
    found, account = compare_runs(made_up(tmp_path / "a"), made_up(tmp_path / "b", **change))
    assert (found, words in account) == (agrees, True)


@pytest.mark.parametrize(
    ("salted", "words"),
    [("a", "agrees in"), ("b", "items: those of log are not the earlier run's"), ("", "be the same:\n  text\n  log")],
)
def test_a_log_whose_requests_are_others_differs_whatever_its_figures(tmp_path, salted, words):
    def with_log(folder, salted):
        results = made_up(folder)
        for scores in results.scores.values():
            log = own_score(sliced(1), [0.001] * 32)
            log.digests = [f"{salted}{item}" for item in log.items] if salted else []
            scores.tasks = [*scores.tasks, log]
        return results

    agrees, account = compare_runs(with_log(tmp_path / "a", "a"), with_log(tmp_path / "b", salted))
    assert words in account
    assert (agrees, account.endswith("differs")) == (salted != "b", salted == "b")


@pytest.mark.parametrize(("bandwidth", "is_named"), [(20e9, True), (30.5e9, False), (None, False)])
def test_a_machine_whose_memory_has_slowed_is_named_as_such(tmp_path, bandwidth, is_named):
    earlier, later = made_up(tmp_path / "a"), made_up(tmp_path / "b")
    earlier.evidence.outcomes[0].memory_bandwidth = 30e9
    later.evidence.outcomes[0].memory_bandwidth = bandwidth
    _, account = compare_runs(earlier, later)
    assert ("measured memory bandwidth" in account) == is_named


def test_a_run_whose_items_cannot_be_had_is_refused_before_it_starts():
    with pytest.raises(BadInputError, match="cannot be had again"):
        study_that_repeats(Results(studies.FIRST_RELEASE / "run"))


def test_a_run_of_the_last_release_is_repeated_as_it_was_judged():
    earlier = Results(studies.ROOT / "reports/catalogue-135m")
    study = study_that_repeats(earlier)
    assert (study.accuracy_budget, study.revision) == (earlier.study.accuracy_budget, earlier.plan.model.revision)
    assert not any(task.name == "builtin" or (task.is_builtin and task.chat_template) for task in study.tasks)
    assert study.repeats["baseline"] == {task.task: len(task.items) for task in earlier.scores["baseline"].tasks}


def test_a_run_that_is_planned_with_another_log_keeps_nothing_of_the_first(tmp_path):
    def log_of(name, seconds_apart, **shares):
        rows = enumerate(logs.requests(40, **shares))
        return logs.write(tmp_path / name, [row | {"timestamp": 1.7e9 + seconds_apart * n} for n, row in rows])

    def planned(study):
        plan = make_plan(study, machine)
        return plan.target_rate, [(load.rate, load.mean_input_tokens) for load in plan.workloads]

    first, second = log_of("first.jsonl", 1), log_of("second.jsonl", 10, long=0.5)
    run, plan = empty_run(tmp_path, log=first, workloads="auto", tasks=["log"], accuracy_budget={"kl": 0.1})
    keep_study_file(run)
    machine = plan.machine
    again = planned(read_study(find_study_file(str(run.folder)), log=second))
    assert again == planned(check_study({"model": plan.study.model, "log": second})) != planned(plan.study)
