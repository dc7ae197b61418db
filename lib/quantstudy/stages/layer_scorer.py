"""The process that predicts how much KL divergence each layer of a quantized model adds to the original's."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from quantstudy.data.builtin import perplexity_paragraphs
from quantstudy.files import write_atomically
from quantstudy.models.shape import ROUTERS, has_part
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.schemes.catalogue import library_of
from quantstudy.schemes.scheme import Weights
from quantstudy.stages.gradients import Call, OutputScorer, StreamedModel
from quantstudy.vllm_plugin.patches import allow_torchao_cpu_int4

_SAMPLE_TOKENS = 512
_LEAST_LIKENESS = 0.5  # the cosine between a typical layer's weights and the original's
_FITTING_ROUNDS = 5


def score_layers(original: Weights, changed: Weights, tokens: int) -> list[dict[str, Any]]:
    """A row for each layer, with the KL that it would add if it alone were the changed model's."""
    stack = original.source.shape.linears[0].name.partition(".*")[0].rpartition(".")[2]
    streamed = StreamedModel(original, stack)
    model = streamed.model
    rival = _load(changed, type(model), streamed.dtype)
    layers = _layers_of(streamed)
    theirs = {name: rival.get_submodule(name) for name in layers}
    linears = {name: layer for name, layer in layers.items() if isinstance(layer, torch.nn.Linear)}
    _require_same_basis(linears, theirs)
    is_rescaled = _has_other_norms(model, rival)
    scorers = {}
    for name, layer in layers.items():
        is_fitted = is_rescaled and name in linears and layer is not model.get_output_embeddings()
        scales = _fitted_scales(layer, theirs[name]) if is_fitted else None
        scorers[name] = OutputScorer([layer], {name: functools.partial(_output_of, theirs[name], scales)})
    count = streamed.backpropagate(_samples(original, tokens))
    return [{"layer": name, "kl": kl} for scorer in scorers.values() for name, kl in scorer.kl(count).items()]


def _load(weights: Weights, model_class: Any, dtype: torch.dtype) -> Any:
    class Loader(model_class):
        """transformers' own classes fail on packed embeddings, and a subclass does not."""

    options = {"dtype": dtype}
    if weights.load == "on-the-fly":
        allow_torchao_cpu_int4()
        options["quantization_config"] = library_of(weights).saving_config(weights)
    device_map = "auto" if torch.cuda.is_available() else "cpu"
    model = Loader.from_pretrained(weights.folder, device_map=device_map, **options)
    with torch.no_grad():  # compressed-tensors unpacks its layers at the model's first call
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device))
    return model


def _layers_of(streamed: StreamedModel) -> dict[str, Any]:
    """The two tables and the blocks' linear layers. Experts that are called together count as one layer."""
    tables = [streamed.model.get_input_embeddings(), streamed.model.get_output_embeddings()]
    in_blocks = set(streamed.blocks.modules())

    def is_layer(name: str, module: Any) -> bool:
        is_experts = name.endswith(".experts") and not isinstance(module, torch.nn.ModuleList)
        is_linear = isinstance(module, torch.nn.Linear) and not has_part(name, ROUTERS)
        return module in tables or (module in in_blocks and (is_linear or is_experts))

    return {name: module for name, module in streamed.model.named_modules() if is_layer(name, module)}


def _samples(weights: Weights, tokens: int) -> list[list[int]]:
    """Cuts the built-in perplexity task into samples. No scheme is calibrated on that text."""
    tokenizer = AutoTokenizer.from_pretrained(weights.source.folder, trust_remote_code=weights.trust_remote_code)
    text = tokenizer("\n\n".join(perplexity_paragraphs()), add_special_tokens=False).input_ids[:tokens]
    opening = tokenizer("").input_ids[:1]
    length = min(_SAMPLE_TOKENS, weights.source.shape.max_context or _SAMPLE_TOKENS, len(text))
    starts = range(0, len(text) - length + 1, length)
    return [(opening + text[start : start + length])[:length] for start in starts]


def _output_of(module: Any, scales: tuple[torch.Tensor, torch.Tensor] | None, call: Call) -> Any:
    device = next(module.parameters()).device
    inputs, *others = (argument.to(device) if torch.is_tensor(argument) else argument for argument in call.args)
    if not scales:
        return module(inputs, *others, **call.kwargs)
    of_rows, of_columns = scales
    return module((inputs / of_columns).to(inputs.dtype)) / of_rows


@torch.no_grad()
def _weight_pair(layer: Any, module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's weight, and the one that the module computes with, in whichever format it holds it."""
    device = next(module.parameters()).device
    probes = torch.eye(layer.in_features + 1, layer.in_features, dtype=layer.weight.dtype, device=device)
    outputs = module(probes).float()
    return layer.weight.to(outputs), (outputs[:-1] - outputs[-1]).T  # the last probe is zeros, and gives the bias


def _require_same_basis(linears: dict[str, Any], theirs: dict[str, Any]) -> None:
    some = list(linears)[:: max(1, len(linears) // 5)]
    pairs = (_weight_pair(linears[name], theirs[name]) for name in some)
    likeness = torch.stack([torch.cosine_similarity(ours.flatten(), other.flatten(), dim=0) for ours, other in pairs])
    if likeness.median() < _LEAST_LIKENESS:
        raise ValueError("its weights are unlike the model's: it is another model, or was rotated in an unknown way")


def _has_other_norms(model: Any, rival: Any) -> bool:
    """Whether scales were moved between layers, as AWQ and SmoothQuant move them into the norms."""
    norms = [(name, weight) for name, weight in model.named_parameters() if "norm" in name]
    return any(not torch.allclose(rival.get_parameter(name).to(ours), ours, rtol=0.02) for name, ours in norms)


def _fitted_scales(layer: Any, module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales of the rows and the columns that best turn the layer's weight into the module's."""
    ours, theirs = _weight_pair(layer, module)
    products, squares = ours * theirs, ours * ours
    of_rows = torch.ones(len(ours), device=ours.device)
    for _ in range(_FITTING_ROUNDS):
        of_columns = _or_one((of_rows @ products) / (of_rows.square() @ squares))
        of_rows = _or_one((products @ of_columns) / (squares @ of_columns.square()))
    return of_rows, of_columns


def _or_one(scales: torch.Tensor) -> torch.Tensor:
    """A row or a column of zeros has no scale."""
    return torch.where(scales > 0, scales, 1)


if __name__ == "__main__":
    collect_garbage_rarely()
    _job = read_job()
    _rows = score_layers(Weights(**_job["original"]), Weights(**_job["changed"]), _job["tokens"])
    write_atomically(Path(_job["output"]), json.dumps(_rows))
