"""Each kind of model goes through a whole study, and its servers have the KV cache that the plan said."""

import pytest
from helpers import studies, tiny_models

KINDS = {
    "hybrid": (tiny_models.write_hybrid, ["w8a8", "int8wo"]),
    "multimodal": (tiny_models.write_multimodal, ["w4a16", "int8wo"]),
    "experts": (tiny_models.write_mixture_of_experts, ["w8a8", "w4a16", "int8wo"]),
    "latent": (tiny_models.write_latent, [{"scheme": "w8a8", "ignore": "experts, kv_b_proj"}, "w4a16"]),
    "mamba": (tiny_models.write_mamba, ["w8a8", "int8wo"]),
}


@pytest.mark.parametrize(("write", "schemes"), KINDS.values(), ids=KINDS)
def test_a_study_measures_all_that_its_plan_allows(tmp_path, run_study, write, schemes):
    results = run_study(model=write(tmp_path / "tiny"), schemes=schemes, modes="eager", **studies.SMALL)
    ready = results.plan.ready_variants  # a processor may lack a scheme's kernel
    assert len(ready) > 1
    assert results.measured == ready
    for key in ready:
        proof = results.proof(key)
        assert (proof.quantized_share > 0) == (key.scheme != "baseline")
        assert proof.kv_cache_tokens == results.plan.variant(key).kv_cache_tokens
        assert results.scores[key.scheme].task("builtin_perplexity")
