"""What a quantizing library makes of a recipe: the layers that it reaches, and the config that it would write."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from quantstudy.models.shape import Shape
from quantstudy.schemes.loading import bitsandbytes_config
from quantstudy.schemes.weights import Reach, Weights


def reach_of(weights: Weights) -> Reach:
    if weights.library == "llmcompressor":
        return _llm_compressor(weights)
    return Reach(config=bitsandbytes_config(weights).to_dict() if weights.load == "checkpoint" else None)


def _llm_compressor(weights: Weights) -> Reach:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.utils.match import match_named_modules
    from llmcompressor.recipe import Recipe

    modifiers = Recipe.create_instance(json.dumps(weights.recipe)).modifiers
    configs = [modifier.resolved_config for modifier in modifiers if hasattr(modifier, "resolved_config")]
    model, shape_names = _skeleton(weights.source.shape)
    bits = {}
    for config in configs:
        for scheme in config.config_groups.values():
            for name, layer in match_named_modules(model, scheme.targets, config.ignore):
                if scheme.weights and name in shape_names:
                    layer.quantization_scheme = scheme
                    layer.quantization_status = "frozen"
                    bits[shape_names[name]] = _stored_bits(scheme.weights)
    if not bits:
        return Reach(bits={})
    compressor = ModelCompressor.from_pretrained_model(model)
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, "config.json")
        written.write_text("{}")
        compressor.update_config(folder)
        quantization = json.loads(written.read_text())["quantization_config"]
    # The whole model's config would also list the ignored layers that the skeleton lacks, such as a vision tower's.
    quantization["ignore"] += [pattern for config in configs for pattern in config.ignore or []]
    for config in configs:
        if config.kv_cache_scheme:  # the skeleton has no attention to carry it
            quantization["kv_cache_scheme"] = config.kv_cache_scheme.model_dump(mode="json")
    return Reach(bits=bits, config=quantization)


def _stored_bits(settings: Any) -> float:
    """The bits of a weight, with its share of its group's scale and zero point."""
    if not settings.group_size or settings.group_size < 0:
        return settings.num_bits
    scale_bits = settings.scale_dtype.itemsize * 8 if settings.scale_dtype else 16
    zero_point_bits = 0 if settings.symmetric else settings.num_bits
    return settings.num_bits + (scale_bits + zero_point_bits) / settings.group_size


def _skeleton(shape: Shape) -> tuple[torch.nn.Module, dict[str, str]]:
    """The model's linear layers alone, with one expert for each block, and the name that the shape has for each."""
    model = torch.nn.Module()
    model.lm_head = torch.nn.Linear(shape.hidden_size, shape.vocabulary, device="meta")
    shape_names = {}
    for name, own_name, layer in _layers(shape):
        *path, last = name.split(".")
        parent = model
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, layer)
        shape_names[name] = own_name
    return model, shape_names


def _layers(shape: Shape) -> Iterator[tuple[str, str, torch.nn.Module]]:
    for linear in shape.linears:
        for name in linear.names if linear.is_plain else []:
            layer = torch.nn.Linear(linear.inputs, linear.outputs, bias=False, device="meta")
            yield name.replace(".experts.", ".experts.0."), name, layer
