"""Predicting, in one pass over some text, how much KL divergence an error in a layer's output would add.

To second order, it adds half the square of its product with the gradient there, where the gradient is that of the
log-probability of tokens drawn from the model itself.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from quantstudy.models.shape import VISION_PARTS, has_part
from quantstudy.schemes.library import load_whole
from quantstudy.schemes.llm_compressor import rotate
from quantstudy.schemes.scheme import Weights
from quantstudy.schemes.search import SENSITIVITY_BATCH_TOKENS, SENSITIVITY_TOKENS


class Call(NamedTuple):
    """One call of a module, with its weights as they were on the device, which its block has left since."""

    module: Any
    weights: dict[str, Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Rival = Callable[[Call], Any]  # gives the output that another form of the module would have given


class OutputScorer:
    """Sums, over tokens, the squared product of the gradient at some modules' outputs and each rival's error there."""

    def __init__(self, modules: list[Any], rivals: dict[str, Rival]) -> None:
        self._squares: dict[str, float] = defaultdict(float)
        self._rivals = rivals
        for module in modules:
            module.register_forward_hook(self._await_gradient, with_kwargs=True)

    def kl(self, tokens: int) -> dict[str, float]:
        """What each rival adds for a token. It is empty if no gradient reached the modules."""
        return {name: squares / 2 / tokens for name, squares in self._squares.items()}

    def _await_gradient(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        output = _first(output)
        if not (torch.is_grad_enabled() and output.requires_grad):  # as when a rival calls the module
            return
        call = Call(module, dict(module.named_parameters()), args, kwargs)
        exact = output.detach()

        @torch.no_grad()
        def add(gradient: torch.Tensor) -> None:
            for name, rival in self._rivals.items():  # one at a time, since a head's output is large
                error = _first(rival(call)).to(exact).sub_(exact)
                products = error.mul_(gradient).sum(-1, dtype=torch.float32)
                self._squares[name] += products.square().sum().item()

        output.register_hook(add)


def _first(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


class StreamedModel:
    """The unquantized model, rotated if the weights are. Its blocks go to the GPU, if there is one, one at a time."""

    def __init__(self, weights: Weights, stack: str) -> None:
        """`stack` is the last name of the list of blocks, around which a checkpoint may put other wrappers."""
        self.model = model = load_whole(weights, dtype=weights.dtype)
        if weights.is_rotated:
            rotate(model, weights.source.shape)
        model.requires_grad_(False)
        towers = [*VISION_PARTS, *weights.source.shape.fixed_parts]
        self.blocks = next(
            module
            for name, module in model.named_modules()
            if name.rpartition(".")[2] == stack and not has_part(name, towers)
        )
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # Gradients underflow in float16.
        self.dtype = torch.float32 if weights.working_dtype == "float16" else getattr(torch, weights.working_dtype)
        self._seed = weights.seed
        self._stream_blocks()
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))

    def backpropagate(self, samples: list[list[int]]) -> int:
        """Runs the samples forward and backward, which feeds every scorer. Returns the number of tokens."""
        tokens = torch.tensor(samples)[:, :SENSITIVITY_BATCH_TOKENS]
        tokens = tokens[: SENSITIVITY_TOKENS // tokens.shape[1]]
        torch.manual_seed(self._seed)
        for batch in tokens.split(SENSITIVITY_BATCH_TOKENS // tokens.shape[1]):
            logits = self.model(input_ids=batch.to(self.device), use_cache=False).logits.flatten(0, 1).float()
            drawn = torch.multinomial(logits.detach().softmax(-1), 1).squeeze(1)
            torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
        return tokens.numel()

    def _stream_blocks(self) -> None:
        """Leaves the blocks in main memory. Each is copied to the device for its turn, forward and again backward."""
        streamed = {id(weight) for weight in self.blocks.parameters()}
        for weight in self.model.parameters():
            if id(weight) not in streamed:
                weight.data = weight.data.to(self.device, self.dtype)
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        for block in self.blocks:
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
