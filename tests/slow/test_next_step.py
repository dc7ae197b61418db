"""From a study that recommends no quantized scheme, each printed next step works, and they end in a pick."""

import json
import os
import shlex

import pytest
from helpers import studies, tiny_models

STUDIES = {
    "a size": {"schemes": ["w4a16"], "accuracy_budget": {"recovery": 99.9, "kl": 0.001}},
    "a strict budget": {"schemes": ["w8a8"], "accuracy_budget": {"kl": 0.00002}},
    "too little time": {"schemes": ["w8a8"], "accuracy_budget": {"recovery": 99.9}, "accuracy_seconds": 0.01},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_dense(tmp_path_factory.mktemp("model") / "tiny")


def has_pick(verdict):
    return any(pick["scheme"] not in (None, "baseline") for pick in verdict["picks"])


@pytest.mark.parametrize("case", STUDIES)
def test_the_steps_end_in_a_pick(tmp_path, model, case):
    own = {"model": model, "modes": "eager", "workloads": [], "tasks": ["builtin_perplexity"], "limit": "auto"}
    words = ["study", studies.write_study(tmp_path, **studies.SMALL | own | STUDIES[case])]
    steps = []
    while len(steps) < 4:
        finished = studies.quantstudy(*words)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        verdict = json.loads(max(tmp_path.glob("run*/verdict.json"), key=os.path.getmtime).read_text())
        if has_pick(verdict):
            break
        steps.append(verdict["next_step"])
        assert steps[-1]["command"] in finished.stdout
        words = shlex.split(steps[-1]["command"])[1:]
    print(case, [step["keys"] for step in steps], verdict["accuracy"])
    assert steps
    assert has_pick(verdict)
