"""Models that are not shaped like Llama are planned, quantized, served and proved. tests/slow has more."""

import numpy as np
import pytest
from helpers import in_process, tiny_models
from quantstudy.accuracy.passages import Passage, score_passages
from quantstudy.schemes.library import model_class
from quantstudy.schemes.quantizer import write_checkpoint
from quantstudy.stages.whole_group import served_alone


@pytest.mark.parametrize(
    ("write", "scheme"),
    [
        (tiny_models.write_hybrid, "int8wo"),
        (tiny_models.write_multimodal, "w4a16"),
        (tiny_models.write_mixture_of_experts, "w4a16"),
    ],
)
def test_a_quantized_model_is_proved_scores_as_in_transformers_and_has_the_planned_cache(
    checked, launcher, trained, write, scheme
):
    import torch

    model = trained(write)
    plan = checked(model, schemes=scheme)
    variant = plan.variants[-1]
    if plan.schemes[-1].needs_quantizing:
        write_checkpoint(plan.schemes[-1].weights)
    tokens = list(range(300, 400))
    with in_process.servers_from(launcher), served_alone(plan, variant.key) as measurement:
        (scored,) = score_passages(measurement.servers[variant.key].endpoint, [Passage(tokens, start=1)])
    assert measurement.outcomes[variant.key].proof.kv_cache_tokens == variant.kv_cache_tokens
    with torch.no_grad():
        logits = model_class(model, False).from_pretrained(model, dtype="float32")(torch.tensor([tokens])).logits[0]
    expected = logits.log_softmax(-1)[range(99), tokens[1:]].numpy()
    assert np.abs(scored.logprobs - expected).mean() < 0.1 * expected.std()


def test_experts_that_are_ignored_stay_unquantized(checked, launcher, trained):
    plan = checked(trained(tiny_models.write_mixture_of_experts), schemes=[{"scheme": "w8a8", "ignore": "experts"}])
    write_checkpoint(plan.schemes[-1].weights)
    key = plan.variants[-1].key
    with in_process.servers_from(launcher), served_alone(plan, key) as measurement:
        layers = measurement.outcomes[key].proof.layers
    assert sum(layer.parameters for layer in layers if layer.quantized) == tiny_models.ATTENTION_PARAMETERS
