"""A user's function as a step of an llm-compressor recipe, which brings it one layer after another."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from compressed_tensors.offload import get_execution_device, update_offload_parameter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.utils.match import is_match, match_named_modules
from llmcompressor.modifiers import Modifier
from pydantic import PrivateAttr

from quantstudy.models.shape import Shape
from quantstudy.schemes.own_code import imported
from quantstudy.schemes.recipes import Format

_GROUP_SIZES = (32, 64, 128)  # that vLLM's kernels take
_TRIAL_SHAPE = (256, 4096)  # the most outputs and inputs of a layer on which the plan tries a function


@dataclass(frozen=True)
class Layer:
    """What a function is told of the layer whose weight it gets."""

    name: str
    statistics: torch.Tensor | None

    @property
    def hessian(self) -> torch.Tensor:
        """The mean of `x xᵀ` over the calibration tokens, where `x` is the layer's input."""
        if self.statistics is None:
            raise ValueError("`layer.hessian` needs calibration text. Give the scheme a `calibration`")
        return self.statistics


class Codes(NamedTuple):
    """A weight as `(codes - zero_points) * scales`, where a row's inputs share each scale in equal groups."""

    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None

    def values(self) -> torch.Tensor:
        groups = self.codes.reshape(*self.scales.shape, -1)
        offsets = 0 if self.zero_points is None else self.zero_points.unsqueeze(-1)
        return ((groups - offsets) * self.scales.unsqueeze(-1)).flatten(1)

    def signed(self, bits: int) -> "Codes | None":
        """The same weight with codes that are signed integers of this width, or None if they do not fit."""
        half = 2 ** (bits - 1)
        shifts = [0] if self.zero_points is None else [0, half]
        whole = torch.cat([part.flatten() for part in (self.codes, self.zero_points) if part is not None])
        for shift in shifts if whole.equal(whole.round()) else []:
            if -half <= whole.min() - shift and whole.max() - shift < half:
                zero_points = None if self.zero_points is None else self.zero_points - shift
                return Codes(self.codes - shift, self.scales, zero_points)
        return None

    def settings(self, bits: int) -> dict[str, Any]:
        """The layout, as compressed-tensors spells it."""
        groups = self.scales.shape[1]
        grouping = {"strategy": "group", "group_size": self.codes.shape[1] // groups}
        kind = {"num_bits": bits, "type": "int", "symmetric": self.zero_points is None}
        return kind | (grouping if groups > 1 else {"strategy": "channel"})


def _checked(result: Any, weight: torch.Tensor) -> torch.Tensor | Codes:
    """What a function returned, in float32, with a row of scales and of zero points for each row of the weight."""
    parts = list(result) if isinstance(result, tuple | list) else [result]
    tensors = parts[:2] if len(parts) == 3 and parts[2] is None else parts
    if len(parts) not in (1, 3) or not all(map(torch.is_tensor, tensors)):
        raise TypeError("the function must return a tensor like the weight, or (codes, scales, zero_points)")
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ValueError("the function returned NaN or infinity, as dividing by a scale of 0 gives")
    first, *others = (tensor.detach().to(weight) for tensor in tensors)
    outputs, inputs = weight.shape
    if first.shape[:1] != (outputs,) or first.numel() != weight.numel():
        raise ValueError(f"the function returned the shape {list(first.shape)} for a weight of {list(weight.shape)}")
    if not others:
        return first.reshape(weight.shape)
    shapes = {tuple(other.shape) for other in others}
    if len(shapes) > 1 or others[0].shape[:1] != (outputs,) or inputs % others[0][0].numel():
        raise ValueError(
            f"scales and zero points must have the shape [{outputs}, groups], where groups divide {inputs}"
        )
    scales, *zero_points = (other.reshape(outputs, -1) for other in others)
    return Codes(first.reshape(weight.shape), scales, next(iter(zero_points), None))


class FunctionModifier(Modifier):
    function: str
    ignore: list[str]
    served_bits: list[int]  # the widths of the codes that this machine has a kernel for
    stored_as: Format | None = None  # if the plan found that its codes can be packed

    _names: dict[Any, str] = PrivateAttr(default_factory=dict)
    _moments: dict[Any, tuple[torch.Tensor, int]] = PrivateAttr(default_factory=dict)  # the sum, and the tokens

    def on_initialize(self, state: Any, **kwargs: Any) -> bool:
        self._names = {layer: name for name, layer in match_named_modules(state.model, ["Linear"], self.ignore)}
        if self.stored_as:
            apply_quantization_config(state.model, self.resolved_config)
        return True

    @property
    def resolved_config(self) -> Any:
        groups = {"group_0": self.stored_as.config_group(["Linear"])} if self.stored_as else {}
        return QuantizationConfig(config_groups=groups, ignore=self.ignore)

    def on_calibration_start(self, state: Any, event: Any, **kwargs: Any) -> None:
        for layer in self._names:
            layer.quantization_enabled = False  # its weight is rounded here, once
            if self.requires_calibration_data:
                self.register_hook(layer, self._add_moments, "forward_pre")

    def _add_moments(self, layer: Any, args: tuple[torch.Tensor, ...]) -> None:
        inputs = args[0].flatten(0, -2).float()
        total, tokens = self._moments.get(layer, (0, 0))
        self._moments[layer] = (inputs.T @ inputs + total, tokens + len(inputs))

    def on_sequential_epoch_end(self, state: Any, event: Any, modules: list[Any], **kwargs: Any) -> None:
        for layer in (layer for layer in modules if layer in self._names):
            name = self._names.pop(layer)
            total, tokens = self._moments.pop(layer, (None, 0))
            weight = layer.weight.detach().to(get_execution_device(layer), torch.float32, copy=True)
            try:
                self._store(layer, self._apply(weight, Layer(name, None if total is None else total / max(1, tokens))))
            except Exception as error:
                error.add_note(f"in the layer {name}")
                raise

    def on_calibration_end(self, state: Any, event: Any, **kwargs: Any) -> None:
        self.remove_hooks()
        if self._names:
            raise RuntimeError(f"No calibration token reached {min(self._names.values())}, so it was not rounded")

    def _apply(self, weight: torch.Tensor, layer: Layer) -> torch.Tensor | Codes:
        with torch.enable_grad():  # a method may tune its rounding
            return _checked(imported(self.function)(weight, layer), weight)

    def _store(self, layer: Any, result: torch.Tensor | Codes) -> None:
        dtype = layer.weight.dtype
        if self.stored_as and (settings := self.stored_as.weights):
            bits = settings["num_bits"]
            codes = result.signed(bits) if isinstance(result, Codes) else None
            if not codes or settings != codes.settings(bits):
                raise ValueError(
                    f"the function's result is not the {self.stored_as.name} that it gave when the plan tried it. "
                    "Return one format for all layers, leave some out with `ignore`, or return floats"
                )
            result = codes._replace(scales=codes.scales.to(dtype).float())
            update_offload_parameter(layer, "weight_scale", result.scales.to(dtype))
            if result.zero_points is not None:
                update_offload_parameter(layer, "weight_zero_point", result.zero_points.to(torch.int8))
        update_offload_parameter(layer, "weight", (result.values() if isinstance(result, Codes) else result).to(dtype))

    def try_on(self, shape: Shape) -> str:
        """Calls the function on a random layer of each kind, to find its format. Returns why it has none, if so."""
        torch.manual_seed(0)
        results = []
        for linear in (linear for linear in shape.linears if linear.is_plain):
            names = [name for name in linear.names if not is_match(name, torch.nn.Module(), self.ignore)]
            outputs, inputs = map(min, (linear.outputs, linear.inputs), _TRIAL_SHAPE)
            layer = Layer(next(iter(names), ""), torch.eye(inputs) if self.requires_calibration_data else None)
            results += [self._apply(torch.randn(outputs, inputs) / 50, layer)] if names else []
        coded = [result for result in results if isinstance(result, Codes)]
        if not coded or len(coded) < len(results):
            return "it returns floats"
        bits = next((bits for bits in range(1, 9) if all(codes.signed(bits) for codes in coded)), None)
        if not bits:
            return "its codes and zero points are not integers of up to 8 bits, or are unsigned without zero points"
        if bits not in self.served_bits:
            return f"vLLM has no kernel here for its codes of {bits} bits"
        settings, *others = (codes.settings(bits) for codes in coded)
        if any(other != settings for other in others):
            return "its layers differ in their groups or their zero points"
        if settings.get("group_size", _GROUP_SIZES[0]) not in _GROUP_SIZES:
            return f"vLLM has no kernel for its groups of {settings['group_size']}"
        grouping = f"in groups of {settings['group_size']}" if "group_size" in settings else "with a scale for each row"
        self.stored_as = Format(name=f"int{bits} {grouping}", like="w4a16", weights=settings)
        return ""
