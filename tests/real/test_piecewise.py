"""The compiler that GPUs use, forced on for a CPU server."""

import numpy as np
import pytest
from helpers import configs, faulty_plugin
from quantstudy.accuracy.passages import Passage, score_passages
from quantstudy.hardware import detect_machine
from quantstudy.runs.records import VariantKey
from quantstudy.stages.whole_group import served_alone

PASSAGES = [Passage(list(range(300, 300 + length)), start=1) for length in (2, 5, 38, 200)]


def scored(model, scheme, mode, env):
    plan = configs.plan_for(str(model), detect_machine(), schemes=[scheme], modes=[mode], env=env)
    key = VariantKey(scheme, mode)
    with served_alone(plan, key) as measurement:
        server = measurement.servers[key]
        logprobs = [score_passages(server.endpoint, [passage])[0].logprobs for passage in PASSAGES]
        return np.concatenate(logprobs), measurement.outcomes[key].proof, server.log.read_text()


@pytest.mark.parametrize("scheme", ["int8wo", "bnb-nf4"])
def test_a_scheme_compiles_in_pieces_and_a_start_from_the_cache_reports_no_time(tiny_model, tmp_path, scheme):
    env = faulty_plugin.install(tmp_path / "plugin") | {"PLUGIN_PIECEWISE": "1"}
    env |= {"VLLM_CACHE_ROOT": str(tmp_path / "vllm"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    eager, _, _ = scored(tiny_model, scheme, "eager", {})
    compiled, proof, log = scored(tiny_model, scheme, "compiled", env)
    assert "Compiling a graph for compile range" in log
    assert np.abs(compiled - eager).mean() < 0.02 * eager.std()
    assert proof.compile_seconds > 0
    if scheme == "int8wo":  # vLLM cannot save its graph, and traces it again
        assert scored(tiny_model, scheme, "compiled", env)[1].compile_seconds is None
