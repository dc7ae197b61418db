"""A run that grows, on real vLLM. The steps are those of the notebooks, on servers that stay up from pass to pass."""

import json

import pytest
from helpers import studies
from quantstudy import steps
from quantstudy.api import Results
from quantstudy.config.loader import check_study
from quantstudy.data.builtin_text import evaluation_paragraphs
from quantstudy.hardware import detect_machine
from quantstudy.runs.folder import release
from quantstudy.serving.launcher import ADDRESS_VARIABLE, Launcher

TWIN = {"name": "twin", "scheme": "int4wo", "engine_args": {"max_num_seqs": 4}}
TASKS = ["builtin_perplexity", "builtin_last_word", "quiz"]


@pytest.fixture(scope="module")
def passes(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("growth")
    words = [text.split() for text in evaluation_paragraphs()[:60]]
    rows = [{"question": " ".join(text[:6]), "answer": text[6]} for text in words]
    (folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    quiz = {"file": str(folder / "quiz.jsonl"), "num_fewshot": 2, "max_gen_tokens": 2}
    # Fewer positions than 40 paragraphs have, so that the share of each matters.
    common = studies.SMALL | {"tasks": ["builtin", quiz], "divergence_tokens": 1600, "context_length": 512}
    common |= {"model": str(tiny_model), "schemes": ["int4wo", TWIN], "modes": "eager", "output_dir": str(folder)}

    def measure(**parameters):
        run, plan = steps.start_run(steps.make_plan(check_study(common | parameters)))
        for group in plan.groups:
            measurement = steps.Measurement(run, plan, group.number)
            measurement.start_servers()
            measurement.prove()
            steps.check_modes(measurement)
            steps.Timing(measurement).take_turns()
            steps.score(measurement)
            measurement.finish()
        release(run.folder)
        return Results(run)

    with Launcher(detect_machine(), folder / "launcher.log") as launcher, pytest.MonkeyPatch.context() as patch:
        patch.setenv(ADDRESS_VARIABLE, launcher.address)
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
    assert set(grown.run.scores()) == {"baseline", "int4wo"}
    assert len(list(grown.run.answers.iterdir())) == 2
    kl = grown.pick("builtin_perplexity", "kl").set_index("scheme")["value"]
    assert kl["twin"] == kl["int4wo"] > 0
