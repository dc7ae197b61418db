import json

import pytest
from helpers.configs import SMOL_135M, plan_for, write_config
from helpers.made_up_runs import outcome
from quantstudy.runs.records import Layer
from quantstudy.serving.proof import ask_for_proof, find_mismatch

PLAIN = Layer(name="layers.1.down_proj", is_experts=False, parameters=5, quantized=False, kernel="unquantized")


@pytest.mark.parametrize(
    ("mode", "on_gpu", "change", "mismatch"),
    [
        ("compiled", False, {"compiled": False}, "was not compiled"),
        ("eager", False, {"compiled": True}, "was compiled"),
        ("graphs", True, {"cudagraph_mode": "NONE"}, "captured 0 CUDA graphs"),
        ("eager", False, {"dtype": "float16"}, "runs in float16"),
        ("eager", False, {"layers": [PLAIN]}, "0 of 1 layers"),
        ("eager", False, {"layers": [PLAIN, *outcome("a", "eager").proof.layers]}, "1 of 2 linear layers were left"),
    ],
)
def test_a_server_that_is_not_its_label_is_caught(tmp_path, mode, on_gpu, change, mismatch):
    scheme = plan_for(write_config(tmp_path, SMOL_135M), schemes="int8wo").scheme("int8wo")
    proof = outcome("int8wo", mode, "FULL_DECODE_ONLY" if on_gpu else "NONE").proof
    assert find_mismatch(proof.model_copy(update={"graphs_captured": int(on_gpu)}), scheme, mode, on_gpu) is None
    assert mismatch in find_mismatch(proof.model_copy(update=change), scheme, mode, on_gpu)


def test_the_shards_of_a_layer_count_once():
    class TwoWorkers:
        def call(self, route):
            workers = [outcome("a", "eager").proof.model_dump()] * 2
            return json.dumps({"workers": workers, "kv_cache_tokens": 7, "ready_at": 0})

    proof, _ = ask_for_proof(TwoWorkers())
    assert (len(proof.layers), proof.weight_bytes, proof.quantized_share) == (1, 2_000_000, 0.5)


@pytest.mark.parametrize(("configured", "mismatch"), [(True, None), (False, "vLLM's config has no quantization")])
def test_without_the_hook_for_layers_the_config_is_judged(tmp_path, configured, mismatch):
    scheme = plan_for(write_config(tmp_path, SMOL_135M), schemes="int8wo").scheme("int8wo")
    lacking = {"layers": [], "unproved": ["layers"], "is_configured_quantized": configured}
    assert (
        find_mismatch(outcome("int8wo", "eager").proof.model_copy(update=lacking), scheme, "eager", False) == mismatch
    )


@pytest.mark.parametrize(
    ("entry", "served", "mismatch"),
    [
        ({"embeddings": "int4"}, {"embeddings": (4, 32)}, None),
        ({"embeddings": "int4"}, {}, "embeddings is unquantized"),
        ({"embeddings": "int8"}, {"embeddings": (4, 32)}, "the recipe's is 8-bit"),
        ({"head": "int4"}, {"head": (4, 64)}, None),
        ({"head": "int4"}, {"embeddings": (4, 32), "head": (4, 64)}, "the recipe's is unquantized"),
        ({}, {"head": (4, 64)}, "head is 4-bit in groups of 64"),
    ],
)
def test_both_tables_are_held_to_the_recipe(tmp_path, entry, served, mismatch):
    scheme = plan_for(write_config(tmp_path, SMOL_135M), schemes=[{"scheme": "gptq"} | entry]).schemes[1]
    proof = outcome("gptq", "eager").proof
    for table, (bits, group_size) in served.items():
        stored = {"name": table, "table": table, "quantized": True, "weight_bits": bits, "group_size": group_size}
        proof.layers.append(PLAIN.model_copy(update=stored))
    found = find_mismatch(proof, scheme, "eager", False)
    assert mismatch in found if mismatch else found is None
