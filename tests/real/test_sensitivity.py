"""The predicted divergences, against those of models that are really rounded. No server starts."""

import copy

import pytest
import torch
from helpers import tiny_models
from quantstudy.config.loader import check_study
from quantstudy.data.calibration import calibration_samples
from quantstudy.hardware import detect_machine
from quantstudy.planning import searches
from quantstudy.planning.planner import make_plan
from quantstudy.schemes.llm_compressor import rotate
from quantstudy.schemes.quantizer import write_checkpoint
from quantstudy.schemes.search import mixed_recipe
from quantstudy.stages.sensitivity_scorer import LEFT_BY_GPTQ, round_to_nearest, score_units
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def planned(model, gpu=None, **aim):
    entry = {"scheme": "auto"} | (aim or {"bits": 6})
    study = check_study({"model": str(model), "schemes": [entry], "calibration": {"samples": 24, "length": 96}})
    weights = make_plan(study, detect_machine(gpu)).schemes[1].weights
    return weights.model_copy(update={"working_dtype": "float32"})


def test_each_prediction_is_near_the_divergence_of_rounding_that_unit_alone(tiny_model):
    weights = planned(tiny_model)
    search = score_units(weights)
    smallest = search.formats[0]
    tokens = torch.tensor(calibration_samples(weights.calibration, AutoTokenizer.from_pretrained(tiny_model), 0))
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32).requires_grad_(False)
    theirs = model(tokens).logits.log_softmax(-1)
    for unit in search.units:
        rounded = copy.deepcopy(model)
        for name in unit.layers:
            layer = rounded.get_submodule(f"{unit.parent.replace('*', str(unit.block))}.{name}")
            layer.weight.copy_(round_to_nearest(layer.weight, smallest.weights))
        kl = (theirs.exp() * (theirs - rounded(tokens).logits.log_softmax(-1))).sum(-1).mean().item()
        assert unit.kl[smallest.name] == pytest.approx(LEFT_BY_GPTQ * kl, rel=0.25), unit.label
    # In one small unit, larger groups can round better by luck.
    totals = [sum(unit.kl[name] for unit in search.units) for name in ("w8a8", "int4-32", smallest.name)]
    assert totals[0] < totals[1] < totals[2]


def test_the_tables_are_scored_too_and_after_the_rotation(tiny_model):
    weights = planned(tiny_model, size="0.6MB")
    search = score_units(weights)
    tokens = torch.tensor(calibration_samples(weights.calibration, AutoTokenizer.from_pretrained(tiny_model), 0))
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32).requires_grad_(False)
    theirs = model(tokens).logits.log_softmax(-1)
    rotate(model, weights.source.shape)
    for unit, name, share in zip(search.units[-2:], ["model.embed_tokens", "lm_head"], [1, LEFT_BY_GPTQ], strict=True):
        smallest = search.formats_of(unit)[0]
        rounded = copy.deepcopy(model).requires_grad_(False)
        table = rounded.get_submodule(name).weight
        table.copy_(round_to_nearest(table, smallest.weights))
        kl = (theirs.exp() * (theirs - rounded(tokens).logits.log_softmax(-1))).sum(-1).mean().item()
        assert unit.kl[smallest.name] == pytest.approx(share * kl, rel=0.25), unit.label


@pytest.mark.parametrize("write", [tiny_models.write_latent, tiny_models.write_hybrid, tiny_models.write_multimodal])
def test_other_kinds_of_model_are_scored_and_get_the_formats_that_were_chosen(trained, write, monkeypatch):
    if write is tiny_models.write_latent:  # vLLM has no attention for its sizes on a GPU, and would rule out any format
        monkeypatch.setattr(searches, "check_variant", lambda *_, **__: (None, None))
    weights = planned(trained(write), "H100")
    search = score_units(weights)
    assert all(0 < unit.kl["w8a16"] < unit.kl[search.formats[0].name] for unit in search.units)
    search.choice = ["w8a16" if unit.block else search.formats[0].name for unit in search.units]
    weights.recipe = mixed_recipe(search, weights.source.shape.fixed_parts)
    weights.search = search
    write_checkpoint(weights)
    tensors = load_file(weights.folder / "model.safetensors")
    packed = {name: tensor for name, tensor in tensors.items() if name.endswith("weight_packed")}
    stored_bits = 32 * sum(tensor.numel() for tensor in packed.values())
    assert stored_bits == sum(unit.parameters * (8 if unit.block else 4) for unit in search.units)
