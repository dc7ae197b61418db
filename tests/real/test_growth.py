"""A run that grows, on real vLLM. The steps are those of the notebooks, on servers that stay up from pass to pass."""

import json
import math
import random
import statistics

import psutil
import pytest
from helpers import in_process, studies, tiny_models
from quantstudy import steps
from quantstudy.config.loader import check_study
from quantstudy.data.builtin import evaluation_paragraphs, last_word_items, perplexity_paragraphs
from quantstudy.report.summary import verdict_json

TWIN = {"name": "twin", "scheme": "int4wo", "engine_args": {"max_num_seqs": 4}}
LONG_DOCUMENTS = """
task: long
dataset_path: org/long
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: word_perplexity}, {metric: bits_per_byte}]
"""
WHOLE_CORPUS = """
task: corpus
dataset_path: org/corpus
test_split: test
output_type: generate_until
doc_to_text: start
doc_to_target: rest
generation_kwargs: {max_gen_toks: 3, until: ["\\n"]}
metric_list: [{metric: chrf}]
"""
TASKS = ["builtin_chat", "builtin_perplexity", "builtin_last_word", "quiz"]


@pytest.fixture(scope="module")
def measure(tiny_model, tmp_path_factory, launcher):
    folder = tmp_path_factory.mktemp("growth")
    words = [text.split() for text in evaluation_paragraphs()[:60]]
    rows = [{"question": " ".join(text[:6]), "answer": text[6]} for text in words]
    (folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    quiz = {"file": str(folder / "quiz.jsonl"), "num_fewshot": 2, "max_gen_tokens": 2}
    # Fewer positions than 40 paragraphs have, so that the share of each matters.
    common = studies.SMALL | {"tasks": ["builtin", quiz], "divergence_tokens": 1600, "context_length": 512}
    common |= {"model": str(tiny_model), "schemes": ["int4wo", TWIN], "modes": "eager", "output_dir": str(folder)}

    def measure(**parameters):
        return in_process.measure(check_study(common | parameters))

    with in_process.servers_from(launcher):
        yield measure


@pytest.fixture(scope="module")
def passes(measure):
    first = measure(name="grown", limit=20, rounds=2)
    grown = measure(name="grown", limit=40, rounds=5)
    fresh = measure(name="fresh", limit=40, workloads=[], schemes=["int4wo"])
    return first, grown, fresh


@pytest.mark.parametrize("scheme", ["baseline", "int4wo"])
def test_a_higher_limit_scores_only_the_new_items(passes, scheme):
    first, grown, _ = passes
    assert [task.task for task in grown.scores[scheme].tasks] == TASKS
    for before, after in zip(first.scores[scheme].tasks, grown.scores[scheme].tasks, strict=True):
        assert set(before.items) < set(after.items)
        assert (before.newly_scored, after.newly_scored, len(after.items)) == (20, 20, 40)


def test_the_figures_are_those_of_a_fresh_run(passes):
    _, grown, fresh = passes
    index = ["scheme", "workload", "metric"]
    expected = fresh.figures.set_index(index)[["value", "low", "high"]]
    assert {"kl", "p99_kl", "recovery_word_perplexity", "exact_match"} <= set(fresh.figures["metric"])
    found = grown.figures.set_index(index).loc[expected.index, expected.columns]
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-3, abs=1e-6, nan_ok=True)


def test_more_rounds_are_added_to_the_earlier_ones(passes):
    first, grown, _ = passes
    assert all(block in grown.blocks for block in first.blocks)
    for scheme in ("int4wo", "twin"):
        assert [block.round for block in grown.blocks if block.scheme == scheme] == [0, 1, 2, 3, 4]
    assert not (grown.run.folder.parent / ".earlier").exists()


def test_entries_that_share_weights_are_scored_once(passes):
    _, grown, _ = passes
    assert grown.evidence.scores["twin"].scheme == "int4wo"
    assert len(list(grown.run.answers.iterdir())) == 2
    kl = grown.pick("builtin_perplexity", "kl").set_index("scheme")["value"]
    assert kl["twin"] == kl["int4wo"] > 0


@pytest.fixture(scope="module")
def raced(measure, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("race")
    texts = random.Random(0).sample(perplexity_paragraphs(), 240)
    (folder / "org/long").mkdir(parents=True)
    rows = [{"text": " ".join(texts[start : start + 40])} for start in range(0, 240, 40)]
    (folder / "org/long/test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "long.yaml").write_text(LONG_DOCUMENTS)
    damaged = {"name": "damaged", "checkpoint": str(tiny_models.write_damaged(tiny_model, folder / "damaged"))}
    damaged["modes"] = ["eager", "compiled"]
    data = {"tasks": ["builtin", "long"], "task_dir": str(folder), "data_dir": str(folder)}
    data["accuracy_budget"] = {"recovery": 99}  # so that the tasks decide
    return measure(name="raced", limit="auto", race=True, control=True, schemes=[damaged], **data)


def test_auto_stops_a_damaged_model_at_once_and_recommends_an_identical_one(raced):
    items = {name: {task.task: len(task.items) for task in scores.tasks} for name, scores in raced.scores.items()}
    assert items["damaged"] == {"builtin_chat": 32, "builtin_perplexity": 16}
    assert items["control"]["builtin_perplexity"] < raced.scores["control"].task("builtin_perplexity").available
    assert items["control"]["builtin_last_word"] == items["baseline"]["builtin_last_word"] == len(last_word_items())
    grades = json.loads(verdict_json(raced))["accuracy"]
    assert grades == {"baseline": "shown", "control": "no-loss-found", "damaged": "outside"}


def test_long_documents_are_scored_in_windows_with_their_share_of_the_words(raced):
    long, short = (raced.scores["baseline"].task(name) for name in ("long", "builtin_perplexity"))
    assert (long.in_windows, short.in_windows) == (True, False)
    assert long.available > 4 * 6
    assert 250 < statistics.median(long.metrics[0].denominators) < 450
    # The text is the same, but the tiny model has never trained on as many tokens in a row as a window has.
    assert math.log(long.metrics[0].value) == pytest.approx(math.log(short.metrics[0].value), rel=0.2)


def test_auto_gives_every_scheme_the_same_items_of_a_task_that_cannot_be_paired(measure, tmp_path):
    words = [text.split() for text in evaluation_paragraphs()[:70]]
    rows = [{"start": " ".join(text[:6]), "rest": " ".join(text[6:9])} for text in words]
    (tmp_path / "org/corpus").mkdir(parents=True)
    (tmp_path / "org/corpus/test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "corpus.yaml").write_text(WHOLE_CORPUS)
    data = {"tasks": ["corpus"], "task_dir": str(tmp_path), "data_dir": str(tmp_path)}
    results = measure(name="corpus", limit="auto", control=True, schemes=[], workloads=[], **data)
    ours, theirs = (results.scores[name].task("corpus") for name in ("control", "baseline"))
    assert (len(ours.items), ours.metrics[0].aggregation) == (70, "other")
    assert ours.items == theirs.items
    assert ours.metrics[0].value == pytest.approx(theirs.metrics[0].value, rel=0.05)


def test_the_races_loser_is_not_timed_and_starts_in_one_mode(raced):
    statuses = raced.variants.set_index(["scheme", "mode"])["status"].to_dict()
    assert statuses["damaged", "eager"] == statuses["damaged", "compiled"] == "dropped"
    assert {block.scheme for block in raced.blocks} == {"baseline", "control"}
    assert list((raced.run.folder / "logs").glob("serve-*-damaged-eager.log")) == []
    assert raced.is_finished


def test_while_one_server_has_its_turn_every_process_of_the_other_is_stopped(raced):
    study = raced.study.model_copy(update={"name": "turns", "schemes": [], "tasks": [], "race": False})
    measurement = steps.Measurement(*steps.start_run(steps.make_plan(study)), None)
    measurement.start_servers()
    (key, server), (_, other) = measurement.servers.items()
    processes = [psutil.Process(other.pid), *psutil.Process(other.pid).children(recursive=True)]

    def statuses_of_the_other(_):
        server.endpoint.complete(prompt="The", max_tokens=16, ignore_eos=True)
        return {process.status() for process in processes}

    assert measurement.attempt(key, "timing", statuses_of_the_other) == {psutil.STATUS_STOPPED}
    assert len(processes) > 1
    assert other.endpoint.complete(prompt="The", max_tokens=1)["choices"]
    measurement.finish()
