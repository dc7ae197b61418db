"""The ways in which a compressed-tensors checkpoint can store a layer."""

from typing import Any

from pydantic import BaseModel

_SCALE_BITS = 16
# The library's search for a range, held to one step: twice the weights' own range, which leaves them 7 bits.
_SEVEN_BITS = {"observer": "memoryless_mse", "observer_kwargs": {"expand": 2.0, "maxshrink": 0.001, "grid": 1000}}
# Clips each group to the range with the least squared error, in which an input counts as much as it is active.
_IMPORTANCE_WEIGHTED = {"observer": "imatrix_mse", "observer_kwargs": {"norm": 2.0, "grid": 40, "maxshrink": 0.4}}


class Format(BaseModel):
    """`weights` and `input_activations` are as compressed-tensors spells them."""

    name: str
    like: str  # the scheme that runs the same kernel
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None
    serves_experts: bool = True

    def stored_bits(self, inputs: int) -> float:
        """The bits of a weight in a layer of this width, with its share of the scales and zero points."""
        if not self.weights:
            return 16
        bits = self.weights["num_bits"]
        zero_point_bits = 0 if self.weights["symmetric"] else bits
        return bits + (_SCALE_BITS + zero_point_bits) / self.weights.get("group_size", inputs)

    def to_nearest(self) -> "Format":
        """The same format, with ranges that need no calibration."""
        plain = {key: value for key, value in (self.weights or {}).items() if not key.startswith("observer")}
        return self.model_copy(update={"weights": plain})

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        return {"targets": targets} | self.model_dump(include={"weights", "input_activations"}, exclude_none=True)


UNQUANTIZED = Format(name="unquantized", like="baseline")


def int4(group_size: int | None, symmetric: bool, by_importance: bool) -> Format:
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group_size}
    if by_importance:
        weights |= _IMPORTANCE_WEIGHTED
    return Format(name=f"int4-{group_size}", like="w4a16", weights=weights)


def w8a16() -> Format:
    return Format(name="w8a16", like="w8a16", weights=_by_channel("int"))


def w8a8(lacks_vnni: bool, symmetric_activations: bool) -> Format:
    """Without VNNI the kernel sums pairs of products in 16 bits, which weights of 7 bits cannot overflow."""
    weights = _by_channel("int") | (_SEVEN_BITS if lacks_vnni else {})
    return Format(name="w8a8", like="w8a8", weights=weights, input_activations=_by_token("int", symmetric_activations))


def fp8() -> Format:
    return Format(name="fp8", like="fp8", weights=_by_channel("float"), input_activations=_by_token("float", True))


def _by_channel(kind: str) -> dict[str, Any]:
    return {"num_bits": 8, "type": kind, "symmetric": True, "strategy": "channel"}


def _by_token(kind: str, symmetric: bool) -> dict[str, Any]:
    return {"num_bits": 8, "type": kind, "symmetric": symmetric, "strategy": "token", "dynamic": True}
