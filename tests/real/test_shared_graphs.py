"""Checkpoints of one format share a compiled graph, and no other checkpoint gets it."""

import json
import shutil

import numpy as np
import pytest
from helpers import configs
from helpers.tiny_models import write_damaged
from quantstudy.accuracy.passages import Passage, score_passages
from quantstudy.hardware import detect_machine
from quantstudy.runs.records import VariantKey
from quantstudy.stages.whole_group import served_alone

PASSAGE = Passage(list(range(300, 360)), start=1)


def graphs_in(caches):
    return len(list(caches.glob("inductor/format-*/aotautograd/*")))


def served(model, caches, scheme="baseline"):
    """Its log-probabilities, its time to compile, and how many graphs the caches then hold."""
    env = {"VLLM_CACHE_ROOT": str(caches / "vllm"), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
    plan = configs.plan_for(str(model), detect_machine(), schemes=[scheme], modes=["compiled"], env=env)
    key = VariantKey(scheme, "compiled")
    with served_alone(plan, key) as measurement:
        logprobs = score_passages(measurement.servers[key].endpoint, [PASSAGE])[0].logprobs
        seconds = measurement.outcomes[key].proof.compile_seconds
    return logprobs, seconds, graphs_in(caches)


@pytest.fixture(scope="module")
def first(tiny_model, tmp_path_factory):
    caches = tmp_path_factory.mktemp("caches")
    return caches, *served(tiny_model, caches)


def test_other_weights_take_the_graph_and_compute_what_a_fresh_one_does(first, tiny_model, tmp_path):
    caches, original, cold_seconds, _ = first
    other = write_damaged(tiny_model, tmp_path / "other")
    graphs_before = graphs_in(caches)
    shared, seconds, graphs = served(other, caches)
    fresh, _, _ = served(other, tmp_path)
    assert graphs == graphs_before > 0
    assert np.array_equal(shared, fresh)
    assert not np.allclose(shared, original)
    assert (cold_seconds > 0, seconds) == (True, None)


def test_another_format_or_another_constant_compiles_a_graph_of_its_own(first, tiny_model, tmp_path):
    caches, original, _, graphs = first
    kernels = {path: path.stat().st_mtime_ns for path in caches.glob("inductor/kernels/*/*.so")}
    _, seconds, with_int8 = served(tiny_model, caches, "int8wo")
    assert seconds > 0
    assert kernels and all(path.stat().st_mtime_ns == built for path, built in kernels.items())
    assert not list(caches.glob("inductor/format-*/*/*.so"))
    assert with_int8 > graphs

    other = shutil.copytree(tiny_model, tmp_path / "other")  # its tensors are alike, so it looks in the same cache
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    logprobs, _, with_other = served(other, caches)
    assert with_other > with_int8
    assert not np.allclose(logprobs, original)
