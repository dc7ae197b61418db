"""torchao schemes. A recipe is a config as `config_to_dict` writes it, so that planning need not import torch."""

import json
from collections.abc import Iterator
from typing import Any

from quantstudy.schemes.layers import ROUTERS, in_both_spellings
from quantstudy.schemes.loading import layers_to_leave
from quantstudy.schemes.torchao_layers import in_both_libraries, is_by_layer
from quantstudy.schemes.weights import Packing, Weights

_TILE_WIDTH = 1024


def config(name: str, version: int = 2, **data: Any) -> dict[str, Any]:
    return {"_type": name, "_version": version, "_data": data}


def packing_of(recipe: dict[str, Any]) -> Packing:
    """The packing that a config asks for, itself or in the configs that it holds for single layers."""
    configs = list(_nested_configs(recipe))
    formats = [part["_data"].get("int4_packing_format") for part in configs if isinstance(part["_data"], dict)]
    # `config_to_dict` writes a member of an enumeration as a config of its own.
    names = [name["_data"] if isinstance(name, dict) else name for name in formats if name]
    return Packing(
        tile_width=_TILE_WIDTH if "tile_packed_to_4d" in map(str.lower, names) else 1,
        needs_plugin=any(part["_type"] == "PrototypeInt4WeightOnlyConfig" for part in configs),
    )


def _nested_configs(value: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(value, dict):
        return
    if {"_type", "_data"} <= value.keys():
        yield value
    for inner in value.values():
        yield from _nested_configs(inner)


def served_config(weights: Weights) -> dict[str, Any]:
    """The recipe. One that names layers is spelt anew, so that vLLM and transformers both read it as torchao does."""
    assert weights.recipe
    if not is_by_layer(weights.recipe):
        return weights.recipe
    return config("FqnToConfig", version=1, module_fqn_to_config=in_both_libraries(weights.parts, weights.source.shape))


def saving_config(weights: Weights) -> Any:
    """What transformers quantizes the model by, and writes into the checkpoint's config."""
    from torchao.core.config import config_from_dict
    from transformers import TorchAoConfig

    return TorchAoConfig(config_from_dict(served_config(weights)), modules_to_not_convert=layers_to_leave(weights))


def on_the_fly_args(weights: Weights) -> dict[str, Any]:
    """vLLM's arguments for quantizing as it loads.

    The config goes inline: vLLM's compile cache would key on a file's path and miss a change to its content.
    """
    recipe = served_config(weights)
    unquantized = in_both_spellings(weights.ignore)
    if weights.source.shape.has_experts:
        unquantized += ROUTERS
    if unquantized and not is_by_layer(recipe):
        by_layer = {"_default": recipe} | dict.fromkeys(unquantized)
        recipe = config("FqnToConfig", version=1, module_fqn_to_config=by_layer)
    return {"quantization": "torchao", "hf_overrides": {"quantization_config_dict_json": json.dumps(recipe)}}
