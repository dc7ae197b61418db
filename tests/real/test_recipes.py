"""Every llm-compressor recipe on a tiny model, read back by transformers. No server starts."""

import json

import pytest
import torch
from helpers import tiny_models
from quantstudy.config.loader import check_study
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.hardware import detect_machine
from quantstudy.planning.memory import weight_bytes
from quantstudy.planning.planner import make_plan
from quantstudy.schemes import recipes
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.llm_compressor import rotate
from quantstudy.schemes.quantizer import write_checkpoint
from safetensors.torch import load_file
from transformers import AutoTokenizer, LlamaForCausalLM

FIXED = [name for name, method in CATALOGUE.items() if method.library == "llmcompressor" and name != "auto"]


class Llama(LlamaForCausalLM):
    """transformers loads packed embeddings only into a class of the user's, as an export's card says."""


def planned(model, entry):
    return planned_scheme_of(model, entry).weights


def planned_scheme_of(model, entry):
    """With the recipe for a GPU if no CPU serves it."""
    method = CATALOGUE[entry["scheme"]]
    needs_gpu = not method.cpu_loads or method.needs_amx_on_cpu or entry.get("kv_scales")
    study = check_study({"model": str(model), "schemes": [entry], "calibration": {"samples": 4, "length": 64}})
    plan = make_plan(study, detect_machine("B200" if needs_gpu else None))
    if entry["scheme"] == "fp8-block":  # it can be written, but the tiny model's keys are narrower than a block
        assert "not divisible by weight quantization block_n" in plan.variants[-1].reason
    else:
        assert plan.schemes[1] in plan.ready_schemes
    return plan.schemes[1]


def kl(model, folder):
    tokens = torch.tensor([AutoTokenizer.from_pretrained(model).encode(" ".join(evaluation_paragraphs()[:9]))[:256]])
    with torch.no_grad():
        theirs, ours = (Llama.from_pretrained(path)(tokens).logits.float().log_softmax(-1) for path in (model, folder))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


@pytest.mark.parametrize("scheme", FIXED)
def test_a_recipe_leaves_what_is_ignored_and_keeps_the_model_intact(tiny_model, scheme):
    weights = planned(tiny_model, {"scheme": scheme, "ignore": ["down_proj", "layers.0"]})
    write_checkpoint(weights)
    scaled = {name for name in load_file(weights.folder / "model.safetensors") if name.endswith(".weight_scale")}
    assert {name.split(".")[2] for name in scaled} == {"1"}
    assert {name.split(".")[4].removesuffix("_proj") for name in scaled} == {"q", "k", "v", "o", "gate", "up"}
    assert 0 < kl(tiny_model, weights.folder) < 0.05


def test_rotations_change_the_weights_and_not_the_model(tiny_model):
    weights = planned(tiny_model, {"scheme": "w8a8", "rotate": True})
    write_checkpoint(weights)
    name = "model.embed_tokens.weight"
    before, after = (load_file(folder / "model.safetensors")[name] for folder in (tiny_model, weights.folder))
    assert not torch.allclose(before, after, atol=0.01)
    assert not json.loads((weights.folder / "config.json").read_text())["quantization_config"].get("transform_config")
    assert kl(tiny_model, weights.folder) < 0.005


@pytest.mark.parametrize("scheme", ["gptq", "awq", "autoround", "fp8", "nvfp4"])
def test_a_scheme_takes_both_tables_and_its_planned_size_is_that_of_its_tensors(tiny_model, scheme):
    entry = {"scheme": scheme, "embeddings": "int4", "head": "int8" if scheme == "fp8" else "int4", "rotate": True}
    planned_scheme = planned_scheme_of(tiny_model, entry)
    write_checkpoint(planned_scheme.weights)
    tensors = load_file(planned_scheme.folder / "model.safetensors")
    assert {"model.embed_tokens.weight_packed", "lm_head.weight_scale"} <= tensors.keys()
    assert sum(tensor.nbytes for tensor in tensors.values()) == pytest.approx(weight_bytes(planned_scheme), rel=0.01)
    assert 0 < kl(tiny_model, planned_scheme.folder) < 0.05


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_a_rotation_leaves_each_family_as_it_was_with_its_biases_and_norms(tiny_model, family):
    model = tiny_models.untrained(family=family, attention_bias=True, mlp_bias=True, head_dim=64).float()
    tokens = torch.arange(64)[None]
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.dim() == 1):
            weight.add_(torch.randn_like(weight) / 4)
        before = model(tokens).logits
        rotate(model, planned(tiny_model, {"scheme": "w8a8"}).source.shape)
        assert torch.allclose(model(tokens).logits, before, atol=1e-4)


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4"])
def test_calibrated_fp4_diverges_less_than_rounded(tiny_model, preset):
    weights = planned(tiny_model, {"scheme": preset.lower(), "calibration": {"samples": 32}})
    rounded = weights.model_copy(update={"recipe": recipes.preset(preset, recipes.Target(True, "bfloat16", None, []))})
    for each in (weights, rounded):
        write_checkpoint(each)
    assert kl(tiny_model, weights.folder) < kl(tiny_model, rounded.folder)


def test_kv_scales_are_calibrated_and_declared(tiny_model):
    weights = planned(tiny_model, {"scheme": "fp8", "kv_scales": True})
    write_checkpoint(weights)
    tensors = load_file(weights.folder / "model.safetensors")
    scales = [tensor.item() for name, tensor in tensors.items() if name.endswith((".k_scale", ".v_scale"))]
    assert len(set(scales)) == 4
    assert all(0 < scale < 1 for scale in scales)
    config = json.loads((weights.folder / "config.json").read_text())["quantization_config"]
    assert config["kv_cache_scheme"]["num_bits"] == 8


def test_int8_weights_for_a_processor_without_vnni_cannot_overflow_its_sums(tiny_model):
    weights = planned(tiny_model, {"scheme": "w8a8"})
    weights.recipe = recipes.w8a8(recipes.Target(False, "bfloat16", None, [], lacks_vnni=True))
    if weights.needs_quantizing:  # on such a processor, another test has made it
        write_checkpoint(weights)
    stored = [
        tensor for tensor in load_file(weights.folder / "model.safetensors").values() if tensor.dtype == torch.int8
    ]
    assert max(tensor.int().abs().max().item() for tensor in stored) == 64  # 2 × 255 × 64 is below 2 ** 15
