"""The process that predicts, in one pass, how much KL divergence each unit would add in each format."""

import functools
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch.func import functional_call
from transformers import AutoTokenizer

from quantstudy.cache import work_folder
from quantstudy.files import write_atomically
from quantstudy.models.shape import ROUTERS, has_part
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.schemes.recipes import Format
from quantstudy.schemes.scheme import Weights
from quantstudy.schemes.search import Search, Unit
from quantstudy.schemes.writer import samples_for
from quantstudy.stages.gradients import Call, OutputScorer, StreamedModel

LEFT_BY_GPTQ = 0.3  # of the divergence that plain rounding of a layer's weights causes
_ROUNDED_AT_ONCE = 2**20  # values, so that a table is never whole in float32


def score_units(weights: Weights) -> Search:
    """The weights' search, with each unit's predicted KL filled in."""
    assert weights.search and weights.calibration
    search = weights.search.model_copy(deep=True)
    tokenizer = AutoTokenizer.from_pretrained(weights.source.folder, trust_remote_code=weights.trust_remote_code)
    work_folder("searches").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_folder("searches")) as scratch:
        samples = samples_for(weights, tokenizer, Path(scratch))
    streamed = StreamedModel(weights, search.units[0].stack)
    scorers = [_scorer_of(unit, search.formats_of(unit), streamed) for unit in search.units]
    tokens = streamed.backpropagate(samples)
    for unit, scorer in zip(search.units, scorers, strict=True):
        unit.kl = scorer.kl(tokens)
        if not unit.kl:
            raise RuntimeError(f"No gradient reached {unit.label} of block {unit.block}, so it cannot be scored")
    return search


def _scorer_of(unit: Unit, formats: list[Format], streamed: StreamedModel) -> OutputScorer:
    share_of_error = 1 if unit.table == "embeddings" else math.sqrt(LEFT_BY_GPTQ)
    rivals = {each.name: functools.partial(output_in, each, share_of_error) for each in formats if each.weights}
    return OutputScorer(_modules_of(unit, streamed.model, streamed.blocks), dict(rivals))


def _modules_of(unit: Unit, model: Any, blocks: Any) -> list[Any]:
    if unit.table:
        return [model.get_input_embeddings() if unit.table == "embeddings" else model.get_output_embeddings()]
    parent = blocks[unit.block].get_submodule(unit.module)
    if unit.is_expert and not isinstance(parent, torch.nn.ModuleList):  # such experts are called together
        return [parent]
    return [module for name, module in parent.named_modules() if name.rpartition(".")[2] in unit.layers]


def output_in(stored_as: Format, share_of_error: float, call: Call) -> Any:
    """A module's output in this format, with as much of its weights' error as the recipe will leave."""
    rounded = call.weights | {
        name: round_to_nearest(weight, stored_as.weights).lerp_(weight, 1 - share_of_error)
        for name, weight in call.weights.items()
        if "bias" not in name and not has_part(name, ROUTERS)
    }
    inputs = round_to_nearest(call.args[0], stored_as.input_activations)
    return functional_call(call.module, rounded, (inputs, *call.args[1:]), call.kwargs)


def round_to_nearest(values: torch.Tensor, settings: dict[str, Any] | None) -> torch.Tensor:
    """The values as a format would hold them, with a scale for each group or else each row."""
    if not settings:
        return values
    rows = values.reshape(-1, settings.get("group_size", values.shape[-1]))
    reach = settings.get("observer_kwargs", {}).get("expand", 1)
    by_row = QuantizationArgs(**{key: settings[key] for key in ("num_bits", "type", "symmetric")}, strategy="channel")

    def rounded(some: torch.Tensor) -> torch.Tensor:
        lowest, highest = torch.aminmax(some, dim=1, keepdim=True)
        scales, zero_points = calculate_qparams(reach * lowest, reach * highest, by_row)
        return fake_quantize(some, scales, zero_points, by_row).to(values.dtype)

    pieces = rows.split(math.ceil(_ROUNDED_AT_ONCE / rows.shape[1]))
    return torch.cat([rounded(piece.float()) for piece in pieces]).reshape(values.shape)


if __name__ == "__main__":
    collect_garbage_rarely()
    _job = read_job()
    write_atomically(Path(_job["output"]), score_units(Weights.model_validate(_job["weights"])).model_dump_json())
