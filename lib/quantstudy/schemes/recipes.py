"""llm-compressor's recipes, as the content of its YAML files, and the formats in which they store a layer.

docs/benchmarks.md has what each recipe gains.
"""

import copy
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from quantstudy.models.shape import ROUTERS, VISION_PARTS, Shape, Table, in_both_spellings

Recipe = dict[str, Any]

RECIPE_FILE = "quantstudy-recipe.json"  # in an export
_DAMPENING = 0.1  # at the library's 0.01, GPTQ overfits its calibration text
_AWQ_STEPS = 8
_FP8_KV = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
# Some of vLLM's models give their embeddings no name, so a recipe goes by their class. The head may be in a wrapper.
TABLE_NAMES: dict[Table, str] = {"embeddings": "Embedding", "head": "lm_head"}
TABLE_TARGETS: dict[Table, str] = {"embeddings": "Embedding", "head": r"re:(.*\.)?lm_head$"}
_EMBEDDING_GROUP_SIZE = 32
_WORD_BITS = 32
# The library's search for a range, held to one step: twice the weights' own range, which leaves them 7 bits.
_SEVEN_BITS = {"observer": "memoryless_mse", "observer_kwargs": {"expand": 2.0, "maxshrink": 0.001, "grid": 1000}}
# Clips each group to the range with the least squared error, in which an input counts as much as it is active.
_IMPORTANCE_WEIGHTED = {"observer": "imatrix_mse", "observer_kwargs": {"norm": 2.0, "grid": 40, "maxshrink": 0.4}}
_LEAST_SQUARES = {"observer": "memoryless_mse", "observer_kwargs": {"norm": 2.0, "grid": 20, "maxshrink": 0.3}}
_FP4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16}
_FP4 |= dict.fromkeys(["scale_dtype", "zp_dtype"], "torch.float8_e4m3fn")


class Format(BaseModel):
    """A way to store a layer. `weights` and `input_activations` are as compressed-tensors spells them."""

    name: str
    like: str  # the scheme that runs the same kernel
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None
    serves_experts: bool = True

    def stored_bits(self, inputs: int, plain_bits: int = 16) -> float:
        """The bits of a weight in a layer of this width, with its share of the scales and zero points."""
        if not self.weights:
            return plain_bits
        bits = self.weights["num_bits"]
        scale_bits = 32 if self.input_activations else plain_bits  # as vLLM holds them
        if "scale_dtype" in self.weights:
            scale_bits = 8
        zero_point_bits = 0 if self.weights["symmetric"] else bits
        return bits + (scale_bits + zero_point_bits) / self.weights.get("group_size", inputs)

    def serves_head_of(self, shape: Shape, tensor_parallel: int) -> bool:
        """Whether a head can take it. vLLM reads zero points rightly only if each device's fill whole words."""
        if not self.weights or self.weights["symmetric"]:
            return True
        shard_rows = shape.table_parameters // shape.hidden_size // tensor_parallel
        return not (shape.vocabulary % _WORD_BITS or shard_rows * self.weights["num_bits"] % _WORD_BITS)

    def to_nearest(self) -> "Format":
        """The same format, with ranges that need no calibration."""
        plain = {key: value for key, value in (self.weights or {}).items() if not key.startswith("observer")}
        return self.model_copy(update={"weights": plain})

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        return {"targets": targets} | self.model_dump(include={"weights", "input_activations"}, exclude_none=True)


def _by_channel(kind: str) -> dict[str, Any]:
    return {"num_bits": 8, "type": kind, "symmetric": True, "strategy": "channel"}


def _by_token(kind: str, symmetric: bool) -> dict[str, Any]:
    return {"num_bits": 8, "type": kind, "symmetric": symmetric, "strategy": "token", "dynamic": True}


def int4(group_size: int | None, symmetric: bool, by_importance: bool) -> Format:
    return packed(4, group_size, symmetric, by_importance)


def packed(bits: int, group_size: int | None, symmetric: bool, by_importance: bool) -> Format:
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group_size}
    if by_importance:
        weights |= _IMPORTANCE_WEIGHTED
    return Format(name=f"int{bits}-{group_size}", like="w4a16", weights=weights, serves_experts=bits == 4)


def int4_embeddings(group_size: int) -> Format:
    """vLLM looks up symmetric codes alone. No input weighs their errors, so each group is clipped for the least."""
    plain = int4(group_size, symmetric=True, by_importance=False)
    return plain.model_copy(update={"weights": (plain.weights or {}) | _LEAST_SQUARES})


def int8(lacks_vnni: bool, symmetric_activations: bool) -> Format:
    """int8 weights and activations. Without VNNI, sums have 16 bits, which weights of 7 bits cannot overflow."""
    weights = _by_channel("int") | (_SEVEN_BITS if lacks_vnni else {})
    return Format(name="w8a8", like="w8a8", weights=weights, input_activations=_by_token("int", symmetric_activations))


UNQUANTIZED = Format(name="unquantized", like="baseline")
W8A16 = Format(name="w8a16", like="w8a16", weights=_by_channel("int"))
FP8 = Format(name="fp8", like="fp8", weights=_by_channel("float"), input_activations=_by_token("float", True))
NVFP4 = Format(
    name="nvfp4",
    like="nvfp4",
    weights=_FP4,
    input_activations=_FP4 | {"dynamic": "local", "observer": "static_minmax"},
    serves_experts=False,
)
INT8_EMBEDDINGS = W8A16.model_copy(update={"name": "int8"})


@dataclass(frozen=True)
class Target:
    """What a recipe may depend on."""

    on_gpu: bool
    dtype: str
    group_size: int | None
    ignore: list[str]
    has_experts: bool = False
    lacks_vnni: bool = False


def recipe(**modifiers: dict[str, Any]) -> Recipe:
    return {"quantize_stage": {"quantize_modifiers": modifiers}}


def exported_recipe(checkpoint: Path) -> Recipe | None:
    path = checkpoint / RECIPE_FILE
    return json.loads(path.read_bytes()) if path.exists() else None


def preset(name: str, target: Target) -> Recipe:
    return recipe(QuantizationModifier={"ignore": ignored(target.ignore), "targets": ["Linear"], "scheme": name})


def calibrated_preset(name: str, target: Target) -> Recipe:
    return gptq_of({"ignore": ignored(target.ignore), "targets": ["Linear"], "scheme": name})


def w4a16(target: Target) -> Recipe:
    return rounded(int4(target.group_size, symmetric=True, by_importance=False), target)


def w8a8(target: Target) -> Recipe:
    if not target.lacks_vnni:
        return preset("W8A8", target)
    return rounded(int8(lacks_vnni=True, symmetric_activations=True), target)


def awq(target: Target) -> Recipe:
    rounding = _everywhere(int4(target.group_size, symmetric=False, by_importance=True), target)
    return recipe(AWQModifier={"duo_scaling": True, "n_grid": _AWQ_STEPS}, QuantizationModifier=rounding)


def imatrix(target: Target) -> Recipe:
    return rounded(best_int4(target), target)


def gptq(target: Target) -> Recipe:
    return gptq_of(_everywhere(best_int4(target), target))


def gptq_of(layers: dict[str, Any]) -> Recipe:
    return recipe(GPTQModifier=layers | {"dampening_frac": _DAMPENING})


def autoround(target: Target) -> Recipe:
    """AutoRound's format is symmetric, because llm-compressor drops the zero points that AutoRound tunes."""
    layers = _everywhere(int4(target.group_size, symmetric=True, by_importance=False), target)
    effort = {"iters": 200, "batch_size": 8} if target.on_gpu else {"iters": 50, "batch_size": 1}
    return recipe(AutoRoundModifier=layers | effort | {"enable_torch_compile": False})


def smoothquant(target: Target) -> Recipe:
    layers = _everywhere(int8(target.lacks_vnni, symmetric_activations=True), target)
    return recipe(SmoothQuantModifier={"smoothing_strength": 0.8}, GPTQModifier=layers | {"dampening_frac": _DAMPENING})


def best_int4(target: Target) -> Format:
    """The best int4 format has zero points, unless there are experts, for which fewer kernels take them."""
    return int4(target.group_size, symmetric=target.has_experts, by_importance=True)


def ignored(parts: list[str]) -> list[str]:
    """A modifier's `ignore`: what no scheme touches, and the layers whose dotted names hold one of `parts` whole."""
    alternatives = "|".join(map(re.escape, [*ROUTERS, *VISION_PARTS, *in_both_spellings(parts)]))
    return ["lm_head", rf"re:(.*\.)?({alternatives})(\..*)?$"]


def _everywhere(stored_as: Format, target: Target) -> dict[str, Any]:
    return {"ignore": ignored(target.ignore), "config_groups": {"group_0": stored_as.config_group(["Linear"])}}


def rounded(stored_as: Format, target: Target) -> Recipe:
    return recipe(QuantizationModifier=_everywhere(stored_as, target))


def rotations(shape: Shape) -> dict[str, Any]:
    """The settings of SpinQuant's R1 and R2. They fold into the weights, and so cost nothing in the server."""
    widths = math.gcd(shape.hidden_size, shape.head_size)
    return {"rotations": ["R1", "R2"], "transform_block_size": widths & -widths}  # a Hadamard's is a power of two


def with_rotations(plain: Recipe, shape: Shape) -> Recipe:
    return {"rotate_stage": {"rotate_modifiers": {"SpinQuantModifier": rotations(shape)}}} | plain


def table_format(table: Table, bits: str, target: Target, shape: Shape) -> Format:
    """The format that an entry's `embeddings` or `head` stands for, where `bits` is `int4` or `int8`."""
    if table == "embeddings":
        return INT8_EMBEDDINGS if bits == "int8" else int4_embeddings(_EMBEDDING_GROUP_SIZE)
    if bits == "int8":
        return W8A16 if target.on_gpu else int8(target.lacks_vnni, symmetric_activations=False)
    symmetric = bool(shape.vocabulary % _WORD_BITS)  # as vLLM could not load its zero points
    return int4(target.group_size or _EMBEDDING_GROUP_SIZE, symmetric, by_importance=True)


def with_tables(plain: Recipe, formats: dict[Table, Format]) -> Recipe:
    """Gives the tables these formats. A recipe's GPTQ also takes the head, and a stage of their own rounds the rest."""
    changed = copy.deepcopy(plain)
    gptq = dict(modifiers_of(changed)).get("GPTQModifier", {})
    rounded_groups = {}
    for table, stored_as in formats.items():
        if table == "head" and "config_groups" in gptq:
            gptq["config_groups"][table] = stored_as.config_group([TABLE_TARGETS[table]])
            gptq["ignore"].remove(TABLE_NAMES[table])
        else:
            without_text = stored_as.to_nearest() if table == "head" and stored_as.like == "w4a16" else stored_as
            rounded_groups[table] = without_text.config_group([TABLE_TARGETS[table]])
    if rounded_groups:
        changed["tables_stage"] = {"tables_modifiers": {"QuantizationModifier": {"config_groups": rounded_groups}}}
    return changed


def with_kv_scales(plain: Recipe) -> Recipe:
    changed = copy.deepcopy(plain)
    quantizers_of(changed)[-1]["kv_cache_scheme"] = _FP8_KV
    return changed


def with_ignored(plain: Recipe, parts: list[str]) -> Recipe:
    changed = copy.deepcopy(plain)
    for settings in quantizers_of(changed) if parts else []:
        given = settings.get("ignore") or []
        settings["ignore"] = [*([given] if isinstance(given, str) else given), *ignored(parts)]
    return changed


def modifiers_of(node: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each modifier's name and settings, in whichever stage. That of a user's own is `module:name`."""
    for name, value in node.items():
        if isinstance(value, dict) and (str(name).endswith("Modifier") or ":" in str(name)):
            yield name, value
        elif isinstance(value, dict):
            yield from modifiers_of(value)


def quantizers_of(node: Recipe) -> list[dict[str, Any]]:
    """The settings of the modifiers that give layers a format."""
    return [settings for _, settings in modifiers_of(node) if settings.keys() & {"config_groups", "scheme"}]
