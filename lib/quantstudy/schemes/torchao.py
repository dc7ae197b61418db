"""torchao, whose recipes are its configs as `config_to_dict` writes them.

torchao knows layers by transformers' names and vLLM by its fused ones, so a config that names layers is spelt anew.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from quantstudy.config.flags import Flags
from quantstudy.config.study import SchemeEntry
from quantstudy.errors import BadInputError
from quantstudy.files import parse_json, read_text, user_path
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import bits_in_name, leaves_unquantized
from quantstudy.models.shape import (
    ROUTERS,
    VISION_PARTS,
    Shape,
    has_part,
    in_both_spellings,
    served_names,
    within_stack,
)
from quantstudy.processes.inspector import Answer
from quantstudy.schemes.library import Library, Method, Rule, layers_to_leave, layouts, setting
from quantstudy.schemes.recipes import Target
from quantstudy.schemes.scheme import Packing, Part, Scheme, Weights

Config = dict[str, Any]

UNREADABLE = "torchao cannot read its config"
_DEFAULT = "_default"
_REMAKE = "Use `int4wo`, `int8wo` or a `torchao_config` on the unquantized model."
_TILE_WIDTH = 1024
# The bytes that quantizing takes, at its peak, for each weight of the layer in hand.
_QUANTIZING_BYTES = {"Int8WeightOnlyConfig": 8, "Int4WeightOnlyConfig": 10, "PrototypeInt4WeightOnlyConfig": 10}
_USUAL_QUANTIZING_BYTES = 13


class Torchao(Library):
    name = "torchao"
    packages: ClassVar = {"torchao": "torchao"}
    question = "torchao"  # it tries the config on small layers, with vLLM's help
    scale_bits = 32  # its zero point has 16 bits too
    ignores_on_the_fly = True

    def read_entry(self, entry: SchemeEntry, weights: Weights, target: Target) -> tuple[Weights, str] | None:
        given = entry.torchao_config
        if not given:
            return None
        recipe = given if isinstance(given, dict) else parse_json(read_text(user_path(given)), given)
        if not isinstance(recipe, dict) or not {"_type", "_data"} <= recipe.keys():
            raise BadInputError("a `torchao_config` needs `_type` and `_data`. Write it with `config_to_dict`.")
        if is_by_layer(recipe):
            _check_keys(recipe, weights.source.shape)
        found = {"recipe": recipe, "bits": bits_in_name(json.dumps(recipe)), "load": entry.load or "on-the-fly"}
        return weights.model_copy(update=found | {"library": self.name}), f"torchao {recipe['_type']}"

    def laid_out(self, weights: Weights) -> Weights:
        if not (found := config_of(weights)):
            return weights
        return weights.model_copy(update={"packing": packing_of(found), "parts": _parts_of(weights, found)})

    def has_question(self, weights: Weights) -> bool:
        return bool(config_of(weights))

    def rule_for_refusal(self, scheme: Scheme, answer: Answer) -> Rule:
        """If the trial itself failed, the variant is tried, and the proof judges it."""
        if scheme.source.quantization:
            age = "An older torchao wrote it, or a newer one: " if UNREADABLE in answer.reason else ""
            return Rule(answer.refusal, f"{age}{answer.reason}", _REMAKE)
        if UNREADABLE in answer.reason:
            raise BadInputError(f"`{scheme.name}`: {answer.reason} Write it with `config_to_dict`.")
        tries = [setting("dtype", "bfloat16"), setting("load", "on-the-fly"), layouts(scheme, scheme.devices)]
        return Rule(answer.refusal, answer.reason, "Change the config, or use `int4wo` or `int8wo`.", tries)

    def quantized_names(self, weights: Weights) -> Collection[str]:
        if not config_of(weights):
            return super().quantized_names(weights)
        return [name for part in weights.parts for name in part.layers]

    def load_peak_bytes(self, scheme: Scheme) -> int | None:
        """On the fly, the whole model is loaded unquantized, and then one fused layer after another is copied."""
        weights = scheme.weights
        if weights.load != "on-the-fly" or not weights.recipe:
            return None
        served = served_names(scheme.source.shape)
        fused: Counter[str] = Counter()
        for linear in self.quantized_linears(scheme):
            fused[served[linear.names[0]]] += linear.inputs * linear.outputs
        bytes_per_weight = _QUANTIZING_BYTES.get(weights.recipe["_type"], _USUAL_QUANTIZING_BYTES)
        copies = max(fused.values(), default=0) * bytes_per_weight
        return weights.unquantized_bytes + copies * scheme.settings.pipeline_parallel

    def rules(
        self, scheme: Scheme, method: Method | None, mode: str, machine: Machine, stored: list[str]
    ) -> list[Rule]:
        weights = scheme.weights
        shape = scheme.source.shape
        found = config_of(weights)
        if not found:
            return [Rule(True, "An older torchao wrote it, and vLLM reads such configs no longer.", _REMAKE)]
        tables = {within_stack(name) for name in shape.tables}
        not_dense = [name for name in stored if within_stack(name) in tables or ".experts." in name]
        keys = _Keys(found, shape)
        not_dense += [name for name in shape.tables if keys.matching(name) and keys.config_for(name)]
        # A file's padding is shared out with the weights, which raises or, worse, misplaces them.
        degree = scheme.settings.tensor_parallel
        split = [linear for linear in self.quantized_linears(scheme) if linear.splits_inputs and degree > 1]
        uneven = [linear.inputs // degree for linear in split if linear.inputs // degree % weights.packing.tile_width]
        on_the_fly = setting("load", "on-the-fly") if weights.library else []
        compile_sizes = scheme.settings.flags.get("compilation_config", {}).get("compile_sizes")
        types = {part.config.get("_type") for part in weights.parts}
        return [
            Rule(
                not_dense,
                f"It quantizes {min(not_dense, default='')}, and vLLM loads torchao's tensors only into dense linear "
                "layers.",
                _REMAKE if scheme.source.quantization else "Leave that out of the config.",
            ),
            Rule(
                uneven and weights.load != "on-the-fly",
                f"Saved tile-packed int4 splits only into multiples of {_TILE_WIDTH}, not {max(uneven, default=0)}.",
                tries=[on_the_fly, layouts(scheme, scheme.devices), setting("scheme", "w4a16")],
            ),
            Rule(
                mode == "graphs" and "Int8DynamicActivationInt8WeightConfig" in types,
                "Uncompiled, its matmul waits for the GPU, which a CUDA graph cannot do.",
                tries=[setting("scheme", "w8a8")],
            ),
            Rule(
                machine.gpus and mode == "compiled" and compile_sizes,
                "For `compile_sizes`, vLLM compiles with plain tensors in place of torchao's, and dies at such a step.",
                "Remove `compile_sizes`, or use `w8a16` or `w4a16`.",
            ),
        ]

    def notes(self, scheme: Scheme, machine: Machine) -> list[str]:
        notes = []
        tile = scheme.weights.packing.tile_width
        widths = [linear.shard(scheme.settings.tensor_parallel)[0] for linear in self.quantized_linears(scheme)]
        if any(width % tile for width in widths):
            notes.append(f"its kernel pads each layer's width to a multiple of {tile:,}, which makes it larger")
        if scheme.source.shape.has_experts:
            notes.append("torchao leaves the experts, most of this model's weights, unquantized")
        return notes

    def on_the_fly_flags(self, weights: Weights, method: Method | None) -> Flags:
        """The config goes inline: vLLM's compile cache would key on a file's path and miss a change to its content."""
        recipe = served_config(weights)
        unquantized = in_both_spellings(weights.ignore)
        if weights.source.shape.has_experts:
            unquantized += ROUTERS
        if unquantized and not is_by_layer(recipe):
            recipe = _by_layer({_DEFAULT: recipe} | dict.fromkeys(unquantized))
        return {"quantization": "torchao", "hf_overrides": {"quantization_config_dict_json": json.dumps(recipe)}}

    def needs_to_serve(self, weights: Weights) -> str:
        if weights.packing.needs_plugin:
            return "torchao, and quantstudy for its plugin: without it torchao refuses its own int4 config for CPUs"
        return "torchao"

    def saving_config(self, weights: Weights) -> Any:
        from torchao.core.config import config_from_dict
        from transformers import TorchAoConfig

        return TorchAoConfig(config_from_dict(served_config(weights)), modules_to_not_convert=layers_to_leave(weights))


def config(name: str, version: int = 2, **data: Any) -> dict[str, Any]:
    return {"_type": name, "_version": version, "_data": data}


def int4_config(target: Target) -> dict[str, Any]:
    if not target.on_gpu:
        return config("PrototypeInt4WeightOnlyConfig", version=1, group_size=target.group_size)
    # The default packing needs one more library, whose kernels are for Hopper alone. This one is part of PyTorch.
    return config("Int4WeightOnlyConfig", group_size=target.group_size, int4_packing_format="tile_packed_to_4d")


def packing_of(recipe: Config) -> Packing:
    """The packing that a config asks for, itself or in the configs that it holds for single layers."""
    configs = [config for config in _configs_by_key(recipe).values() if isinstance(config, dict)]
    is_tiled = "tile_packed_to_4d" in json.dumps(configs).lower()  # as a text, or as a member of an enumeration
    return Packing(
        tile_width=_TILE_WIDTH if is_tiled else 1,
        needs_plugin=any(config.get("_type") == "PrototypeInt4WeightOnlyConfig" for config in configs),
    )


def _configs_by_key(config: Config) -> dict[str, Config | None]:
    """The configs that a config gives to the layers that its keys name. A plain one is the default of all layers."""
    if not is_by_layer(config):
        return {_DEFAULT: config}
    return config["_data"].get("fqn_to_config") or config["_data"].get("module_fqn_to_config") or {}


def _by_layer(configs: dict[str, Any]) -> Config:
    return config("FqnToConfig", version=1, module_fqn_to_config=configs)


def served_config(weights: Weights) -> dict[str, Any]:
    """The recipe, spelt so that vLLM and transformers both read it as torchao does."""
    assert weights.recipe
    if not is_by_layer(weights.recipe):
        return weights.recipe
    return _by_layer(_in_both_libraries(weights.parts, weights.source.shape))


def config_of(weights: Weights) -> Config | None:
    """The config of a torchao scheme or checkpoint, or None for what an older torchao wrote."""
    if not weights.source.quantization:
        return weights.recipe
    quant_type = weights.source.quantization.get("quant_type")
    return quant_type.get("default") if isinstance(quant_type, dict) else None


def is_by_layer(config: Config) -> bool:
    return str(config.get("_type")).endswith("FqnToConfig")


def _is_named(key: str, name: str) -> bool:
    return bool(re.fullmatch(key.removeprefix("re:"), name)) if key.startswith("re:") else key == name


class _Keys:
    """Finds the key that decides each layer's config."""

    def __init__(self, config: Config, shape: Shape) -> None:
        self.configs = _configs_by_key(config)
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


def _parts_of(weights: Weights, config: Config) -> list[Part]:
    """The layers that the config quantizes, by what it gives them. vLLM hands torchao no experts."""
    shape = weights.source.shape
    keys = _Keys(config, shape)
    ignored = in_both_spellings(weights.ignore)
    # When it saves, transformers hands torchao only torch's own linear layers.
    linears = [linear for linear in shape.linears if linear.is_plain or weights.load == "on-the-fly"]
    layers = defaultdict(list)
    for name in (name for linear in linears if not linear.is_expert for name in linear.names):
        is_left = has_part(name, ignored) or leaves_unquantized(weights.source.quantization or {}, name)
        if not is_left and (given := keys.config_for(name)):
            layers[json.dumps(given, sort_keys=True)].append(name)
    return [Part(config=json.loads(text), layers=names) for text, names in layers.items()]


def _check_keys(config: Config, shape: Shape) -> None:
    """Refuses a key that names no layer, and configs that differ within a layer that vLLM fuses."""
    try:
        keys = _Keys(config, shape)
        names = [*(name for linear in shape.linears for name in linear.names), *shape.tables]
        used = {key for name in names for key in keys.matching(name)}
    except re.error as error:
        raise BadInputError(f"the key `re:{error.pattern!s}` is no regular expression: {error}. Mend it.") from None
    never_quantized = [*ROUTERS, *VISION_PARTS, *shape.fixed_parts]
    for key, given in keys.configs.items():
        if key not in {*used, _DEFAULT} and not (given is None and any(part in key for part in never_quantized)):
            raise BadInputError(f"the key `{key}` names no linear layer. Their names are like {names[0]}.")
    for served, pieces in keys.pieces.items():
        if len({json.dumps(keys.config_for(piece), sort_keys=True) for piece in pieces}) > 1:
            short = ", ".join(piece.rpartition(".")[2] for piece in pieces)
            raise BadInputError(f"vLLM fuses {short} into {served}, and their configs differ. Give them the same.")


def _in_both_libraries(parts: Iterable[Part], shape: Shape) -> dict[str, Config]:
    """Keys for `FqnToConfig` by which transformers and vLLM each find exactly these layers."""
    served = served_names(shape)
    keys = {}
    for part in parts:
        blocks = defaultdict(list)
        for name in dict.fromkeys(spelt for layer in part.layers for spelt in (layer, served[layer])):
            block, _, rest = within_stack(name).partition(".")
            blocks[rest].append(block)
        for rest, numbers in blocks.items():
            ending = re.escape(f".{rest}") if rest else ""
            keys[rf"re:.*\.({'|'.join(numbers)}){ending}"] = part.config
    return keys
