"""The process that predicts, in one pass, how much KL divergence each unit would add in each format.

To second order, an error in a layer's output adds half the square of its product with the gradient there, where the
gradient is that of the log-probability of tokens drawn from the model itself.
"""

import functools
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from quantstudy.cache import work_folder
from quantstudy.files import write_atomically
from quantstudy.models.shape import ROUTERS, VISION_PARTS, has_part
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.schemes.library import load_whole
from quantstudy.schemes.llm_compressor import rotate
from quantstudy.schemes.recipes import Format
from quantstudy.schemes.scheme import Weights
from quantstudy.schemes.search import SENSITIVITY_BATCH_TOKENS, SENSITIVITY_TOKENS, Search, Unit
from quantstudy.schemes.writer import samples_for

LEFT_BY_GPTQ = 0.3  # of the divergence that plain rounding of a layer's weights causes
_ROUNDED_AT_ONCE = 2**20  # values, so that a table is never whole in float32

_Call = tuple[tuple[Any, ...], dict[str, Any]]  # a module's arguments, by place and by name


def score_units(weights: Weights) -> Search:
    """The weights' search, with each unit's predicted KL filled in."""
    from transformers import AutoTokenizer

    assert weights.search and weights.calibration
    search = weights.search.model_copy(deep=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    folder = weights.source.folder
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=weights.trust_remote_code)
    work_folder("searches").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_folder("searches")) as scratch:
        samples = samples_for(weights, tokenizer, Path(scratch))
    tokens = torch.tensor(samples)[:, :SENSITIVITY_BATCH_TOKENS]
    tokens = tokens[: SENSITIVITY_TOKENS // tokens.shape[1]]
    model = load_whole(weights, dtype=weights.dtype)
    if weights.is_rotated:
        rotate(model, weights.source.shape)
    model.requires_grad_(False)
    # Gradients underflow in float16.
    dtype = torch.float32 if weights.working_dtype == "float16" else getattr(torch, weights.working_dtype)
    blocks = _blocks_of(model, weights)
    _stream_blocks(model, blocks, device, dtype)
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
    scorers = [UnitScorer(_modules_of(unit, model, blocks), unit, search.formats_of(unit)) for unit in search.units]
    torch.manual_seed(weights.seed)
    for batch in tokens.split(SENSITIVITY_BATCH_TOKENS // tokens.shape[1]):
        logits = model(input_ids=batch.to(device), use_cache=False).logits.flatten(0, 1).float()
        drawn = torch.multinomial(logits.detach().softmax(-1), 1).squeeze(1)
        torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    for unit, scorer in zip(search.units, scorers, strict=True):
        if not scorer.squares:
            raise RuntimeError(f"No gradient reached {unit.label} of block {unit.block}, so it cannot be scored")
        unit.kl = {name: squares / 2 / tokens.numel() for name, squares in scorer.squares.items()}
    return search


def _blocks_of(model: Any, weights: Weights) -> Any:
    """The language model's list of blocks. A checkpoint may put other wrappers around it than transformers does."""
    assert weights.search
    stack = weights.search.units[0].stack
    towers = [*VISION_PARTS, *weights.source.shape.fixed_parts]
    return next(
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == stack and not has_part(name, towers)
    )


def _modules_of(unit: Unit, model: Any, blocks: Any) -> list[Any]:
    if unit.table:
        return [model.get_input_embeddings() if unit.table == "embeddings" else model.get_output_embeddings()]
    parent = blocks[unit.block].get_submodule(unit.module)
    if unit.is_expert and not isinstance(parent, torch.nn.ModuleList):  # such experts are called together
        return [parent]
    return [module for name, module in parent.named_modules() if name.rpartition(".")[2] in unit.layers]


def _stream_blocks(model: Any, blocks: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Leaves the blocks in main memory. Each is copied to the device for its turn, forward and again backward."""
    streamed = {id(weight) for weight in blocks.parameters()}
    for weight in model.parameters():
        if id(weight) not in streamed:
            weight.data = weight.data.to(device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    for block in blocks:
        block.forward = functools.partial(_streamed_forward, block, block.forward)


def _streamed_forward(block: Any, forward: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    def on_device(hidden: torch.Tensor) -> Any:
        stored = [(module, dict(module.named_parameters(recurse=False))) for module in block.modules()]
        for module, weights in stored:
            for name, weight in weights.items():
                setattr(module, name, torch.nn.Parameter(weight.to(hidden), requires_grad=False))
        output = forward(hidden, *args, **kwargs)
        for module, weights in stored:
            for name, weight in weights.items():
                setattr(module, name, weight)
        return output

    # The reentrant kind keeps only the block's input, and runs the block again when its gradient is needed.
    return checkpoint(on_device, hidden_states, use_reentrant=True)


class UnitScorer:
    """Sums, over tokens, the squared product of the gradient at a unit's outputs and each format's error there."""

    def __init__(self, modules: list[Any], unit: Unit, formats: list[Format]) -> None:
        self.squares: dict[str, float] = defaultdict(float)
        self._formats = [stored_as for stored_as in formats if stored_as.weights]
        self._share_of_error = 1 if unit.table == "embeddings" else math.sqrt(LEFT_BY_GPTQ)
        self._is_quantizing = False
        for module in modules:
            module.register_forward_hook(self._await_gradient, with_kwargs=True)

    def _await_gradient(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        output = _first(output)
        if self._is_quantizing or not output.requires_grad:
            return
        weights = dict(module.named_parameters())  # as they are on the device, which a block then leaves
        exact = output.detach()

        def add(gradient: torch.Tensor) -> None:
            for stored_as in self._formats:  # one at a time, since a head's output is large
                error = self._quantized(module, weights, (args, kwargs), stored_as).sub_(exact)
                products = error.mul_(gradient).sum(-1, dtype=torch.float32)
                self.squares[stored_as.name] += products.square().sum().item()

        output.register_hook(add)

    @torch.no_grad()
    def _quantized(self, module: Any, weights: dict[str, Any], call: _Call, stored_as: Format) -> torch.Tensor:
        """The module's output in this format, with as much of its weights' error as the recipe will leave."""
        args, kwargs = call
        rounded = weights | {
            name: round_to_nearest(weight, stored_as.weights).lerp_(weight, 1 - self._share_of_error)
            for name, weight in weights.items()
            if "bias" not in name and not has_part(name, ROUTERS)
        }
        inputs = round_to_nearest(args[0], stored_as.input_activations)
        self._is_quantizing = True
        output = functional_call(module, rounded, (inputs, *args[1:]), kwargs)
        self._is_quantizing = False
        return _first(output)


def _first(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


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
