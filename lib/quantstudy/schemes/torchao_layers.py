"""Which layers a torchao config reaches. torchao knows them by transformers' names, and vLLM by its fused ones."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from quantstudy.errors import BadInputError
from quantstudy.models.quant_config import leaves_unquantized
from quantstudy.models.shape import Shape
from quantstudy.schemes.layers import ROUTERS, VISION_PARTS, has_part, in_both_spellings, served_names, within_stack
from quantstudy.schemes.weights import Part, Weights

Config = dict[str, Any]
_DEFAULT = "_default"


def config_of(weights: Weights) -> Config | None:
    """The config of a torchao scheme or checkpoint. None for others, and for what an older torchao wrote."""
    if weights.stored_format != "torchao":
        return None
    if not weights.source.quantization:
        return weights.recipe
    quant_type = weights.source.quantization.get("quant_type")
    return quant_type.get("default") if isinstance(quant_type, dict) else None


def is_by_layer(config: Config) -> bool:
    return str(config.get("_type")).endswith("FqnToConfig")


def _by_key(config: Config) -> dict[str, Config | None]:
    """Its configs under their keys, in the order in which torchao tries them: names, and then patterns."""
    if not is_by_layer(config):
        return {_DEFAULT: config}
    given = config["_data"].get("fqn_to_config") or config["_data"].get("module_fqn_to_config") or {}
    return {key: given[key] for key in sorted(given, key=lambda key: key.startswith("re:"))}


def _is_named(key: str, name: str) -> bool:
    return bool(re.fullmatch(key.removeprefix("re:"), name)) if key.startswith("re:") else key == name


class _Keys:
    """Finds the key that decides each layer's config."""

    def __init__(self, config: Config, shape: Shape) -> None:
        self.configs = _by_key(config)
        self.served = served_names(shape)
        self.pieces = defaultdict(list)
        for name, served in self.served.items():
            self.pieces[served].append(name)
        self._patterns = [key for key in self.configs if key.startswith("re:")]
        self._spared = [key for key, config in self.configs.items() if config is None]

    def matching(self, layer: str) -> list[str]:
        """The keys that name the layer, the strongest first. A fused name stands for its pieces."""
        served = self.served.get(layer, layer)
        names = [f"{layer}.weight", layer, f"{served}.weight", served]
        keys = [name for name in names if name in self.configs]
        keys += [key for key in self._spared if has_part(served, [key]) or has_part(layer, [key])]  # as vLLM allows
        keys += [key for name in names[:2] for key in self._patterns if _is_named(key, name)]
        for key in self._patterns if served != layer else []:
            if _is_named(key, served) and not any(_is_named(key, piece) for piece in self.pieces[served]):
                keys.append(key)
        return keys

    def config_for(self, layer: str) -> Config | None:
        return self.configs.get(next(iter(self.matching(layer)), _DEFAULT))


def parts_of(weights: Weights) -> list[Part]:
    """The layers that the config quantizes, by what it gives them. vLLM hands torchao no experts."""
    config = config_of(weights)
    if not config:
        return []
    shape = weights.source.shape
    keys = _Keys(config, shape)
    ignored = in_both_spellings(weights.ignore)
    # When it saves, transformers hands torchao only torch's own linear layers.
    linears = [linear for linear in shape.linears if linear.is_plain or weights.load == "on-the-fly"]
    layers = defaultdict(list)
    for name in (name for linear in linears if not linear.is_expert for name in linear.names):
        is_left = has_part(name, ignored) or leaves_unquantized(weights.source.quantization or {}, name)
        if not is_left and (own := keys.config_for(name)):
            layers[json.dumps(own, sort_keys=True)].append(name)
    return [Part(config=json.loads(own), layers=names) for own, names in layers.items()]


def named_tables(config: Config, shape: Shape) -> list[str]:
    """The embeddings and output layer, if the config asks for them to be quantized."""
    keys = _Keys(config, shape)
    return [name for name in shape.tables if keys.matching(name) and keys.config_for(name)]


def check_keys(config: Config, shape: Shape) -> None:
    """Refuses a key that names no layer, and configs that differ within a layer that vLLM fuses."""
    try:
        keys = _Keys(config, shape)
        names = [*(name for linear in shape.linears for name in linear.names), *shape.tables]
        used = {key for name in names for key in keys.matching(name)}
    except re.error as error:
        raise BadInputError(f"the key `re:{error.pattern!s}` is no regular expression: {error}. Mend it.") from None
    never_quantized = [*ROUTERS, *VISION_PARTS, *shape.fixed_parts]
    for key, own in keys.configs.items():
        if key not in {*used, _DEFAULT} and not (own is None and any(part in key for part in never_quantized)):
            near = difflib.get_close_matches(key.removeprefix("re:"), names, n=1) or names
            raise BadInputError(f"the key `{key}` names no linear layer. Their names are like {near[0]}.")
    for served, pieces in keys.pieces.items():
        if len({json.dumps(keys.config_for(piece), sort_keys=True) for piece in pieces}) > 1:
            short = ", ".join(piece.rpartition(".")[2] for piece in pieces)
            raise BadInputError(f"vLLM fuses {short} into {served}, and their configs differ. Give them the same.")


def in_both_libraries(parts: Iterable[Part], shape: Shape) -> dict[str, Config]:
    """Keys for `FqnToConfig` by which transformers and vLLM each find exactly these layers."""
    served = served_names(shape)
    keys = {}
    for part in parts:
        blocks = defaultdict(list)
        for name in dict.fromkeys(spelt for layer in part.layers for spelt in (layer, served[layer])):
            block, _, rest = within_stack(name).partition(".")
            blocks[rest].append(block)
        for rest, own in blocks.items():
            ending = re.escape(f".{rest}") if rest else ""
            keys[rf"re:.*\.({'|'.join(own)}){ending}"] = part.config
    return keys
