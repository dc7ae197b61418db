"""llm-compressor's recipes, as the content of its YAML files. docs/benchmarks.md has what each one gains."""

import copy
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantstudy.models.quant_config import bits_in_name
from quantstudy.models.shape import Shape
from quantstudy.schemes import formats
from quantstudy.schemes.formats import Format
from quantstudy.schemes.layers import ROUTERS, VISION_PARTS, in_both_spellings

Recipe = dict[str, Any]

RECIPE_FILE = "quantstudy-recipe.json"  # in an export
# Those whose norms only scale, and come before each layer, so that they can be folded into its weights.
ROTATABLE = ("llama", "mistral", "qwen2", "qwen3")

_DAMPENING = 0.1  # at the library's 0.01, GPTQ overfits its calibration text
_AWQ_STEPS = 8
_FP8_KV = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}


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


def preset(name: str, target: Target) -> Recipe:
    return recipe(QuantizationModifier={"ignore": ignored(target.ignore), "targets": ["Linear"], "scheme": name})


def w4a16(target: Target) -> Recipe:
    return rounded(formats.int4(target.group_size, symmetric=True, by_importance=False), target)


def w8a16(target: Target) -> Recipe:
    return rounded(formats.w8a16(), target)


def w8a8(target: Target) -> Recipe:
    if not target.lacks_vnni:
        return preset("W8A8", target)
    return rounded(formats.w8a8(lacks_vnni=True, symmetric_activations=True), target)


def imatrix(target: Target) -> Recipe:
    return rounded(best_int4(target), target)


def awq(target: Target) -> Recipe:
    rounding = _everywhere(formats.int4(target.group_size, symmetric=False, by_importance=True), target)
    return recipe(AWQModifier={"duo_scaling": True, "n_grid": _AWQ_STEPS}, QuantizationModifier=rounding)


def gptq(target: Target) -> Recipe:
    return gptq_of(_everywhere(best_int4(target), target))


def gptq_of(layers: dict[str, Any]) -> Recipe:
    return recipe(GPTQModifier=layers | {"dampening_frac": _DAMPENING})


def autoround(target: Target) -> Recipe:
    """It is symmetric because llm-compressor drops the zero points that AutoRound tunes."""
    layers = _everywhere(formats.int4(target.group_size, symmetric=True, by_importance=False), target)
    effort = {"iters": 200, "batch_size": 8} if target.on_gpu else {"iters": 50, "batch_size": 1}
    return recipe(AutoRoundModifier=layers | effort | {"enable_torch_compile": False})


def smoothquant(target: Target) -> Recipe:
    layers = _everywhere(formats.w8a8(target.lacks_vnni, symmetric_activations=True), target)
    return recipe(SmoothQuantModifier={"smoothing_strength": 0.8}, GPTQModifier=layers | {"dampening_frac": _DAMPENING})


def best_int4(target: Target) -> Format:
    """With zero points, unless there are experts, for which fewer kernels take them."""
    return formats.int4(target.group_size, symmetric=target.has_experts, by_importance=True)


def ignored(parts: list[str]) -> list[str]:
    """A modifier's `ignore`: what no scheme touches, and the layers whose dotted names hold one of `parts` whole."""
    alternatives = "|".join(map(re.escape, [*ROUTERS, *VISION_PARTS, *in_both_spellings(parts)]))
    return ["lm_head", rf"re:(.*\.)?({alternatives})(\..*)?$"]


def _everywhere(stored_as: Format, target: Target) -> dict[str, Any]:
    return {"ignore": ignored(target.ignore), "config_groups": {"group_0": stored_as.config_group(["Linear"])}}


def rounded(stored_as: Format, target: Target) -> Recipe:
    return recipe(QuantizationModifier=_everywhere(stored_as, target))


def with_rotations(plain: Recipe, shape: Shape) -> Recipe:
    """Puts SpinQuant's R1 and R2 first. They fold into the weights, and so cost nothing in the server."""
    widths = math.gcd(shape.hidden_size, shape.head_size)
    rotating = {"rotations": ["R1", "R2"], "transform_block_size": widths & -widths}  # a Hadamard's is a power of two
    return recipe(SpinQuantModifier=rotating, **dict(modifiers_of(plain)))


def with_kv_scales(plain: Recipe) -> Recipe:
    changed = copy.deepcopy(plain)
    quantizers_of(changed)[-1]["kv_cache_scheme"] = _FP8_KV
    return changed


def with_ignored(plain: Recipe, parts: list[str]) -> Recipe:
    changed = copy.deepcopy(plain)
    for settings in quantizers_of(changed) if parts else []:
        own = settings.get("ignore") or []
        settings["ignore"] = [*([own] if isinstance(own, str) else own), *ignored(parts)]
    return changed


def modifiers_of(node: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each modifier's name and settings, in whichever stage."""
    for name, value in node.items():
        if isinstance(value, dict) and str(name).endswith("Modifier"):
            yield name, value
        elif isinstance(value, dict):
            yield from modifiers_of(value)


def quantizers_of(node: Recipe) -> list[dict[str, Any]]:
    """The settings of the modifiers that give layers a format."""
    return [settings for _, settings in modifiers_of(node) if settings.keys() & {"config_groups", "scheme"}]


def stated_bits(node: Recipe) -> float | None:
    """The bits of a weight as a recipe's text gives them, for when llm-compressor cannot be asked."""
    text = json.dumps(node)
    if stated := re.search(r'"weights": {[^}]*"num_bits": (\d+)', text):
        return int(stated[1])
    return bits_in_name(" ".join(re.findall(r'"scheme": {?"(\w+)"', text)))
