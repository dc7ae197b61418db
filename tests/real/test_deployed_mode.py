"""A scheme is scored in the mode that would be deployed, on real vLLM."""

import os

import pytest
from helpers import faulty_plugin, studies
from quantstudy.api import open_run


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modes")
    schemes = [
        {"scheme": "baseline", "name": fault, "engine_args": {"additional_config": {"fault": fault}}}
        for fault in ("sharp_when_compiled", "untraceable")
    ]
    # A race starts only the modes that it scores, so that no eager server is up when a compiled one fails.
    own = {"schemes": schemes, "race": True, "workloads": [], "tasks": ["builtin_perplexity"]}
    file = studies.write_study(folder, model=tiny_model, accuracy_budget={"kl": 0.005}, **studies.SMALL | own)
    finished = studies.quantstudy("study", file, env=os.environ | faulty_plugin.install(folder / "plugin"))
    assert finished.returncode == 1, finished.stdout + finished.stderr
    return open_run(folder / "run")


def test_a_fault_of_the_compiled_mode_alone_rules_the_scheme_out(results):
    assert results.scores["baseline"].mode == results.scores["sharp_when_compiled"].mode == "compiled"
    assert results.decision.grades["sharp_when_compiled"] == "outside"


def test_a_scheme_that_cannot_be_compiled_is_scored_eagerly(results):
    assert results.statuses["untraceable", "compiled"] == "failed"
    assert results.scores["untraceable"].mode == "eager"
    assert results.decision.grades["untraceable"] == "shown"
    assert results.is_finished
