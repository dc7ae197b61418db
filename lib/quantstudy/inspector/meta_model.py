"""A model's layers and size, from transformers on the meta device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import CONFIG_MAPPING
from transformers.pytorch_utils import Conv1D

from quantstudy.models.shape import Linear, merge_linears
from quantstudy.schemes.layers import ROUTERS, VISION_PARTS, has_part
from quantstudy.schemes.loading import empty_model


def as_transformers_builds_it(folder: Path, trust_remote_code: bool) -> Any:
    with mock.patch.dict(CONFIG_MAPPING._extra_content, clear=True):  # vLLM registers its own over some of them
        return empty_model(folder, trust_remote_code)


def sizes_of(model: Any, never_quantized: set[str]) -> dict[str, Any]:
    """The fields of a `Shape` that count parameters. `never_quantized` has last parts of layers' names."""
    towers = _towers(model)
    head = model.get_output_embeddings()
    ends = [layer for layer in (model.get_input_embeddings(), head) if layer is not None]
    tables = {id(layer.weight): layer.weight for layer in ends}
    matrices = [
        matrix
        for name, module in model.named_modules()
        if module is not head and not has_part(name, towers)
        for matrix in _matrices(name, module, model.config.get_text_config())
    ]
    fixed = sorted(part for part in never_quantized if any(matrix.name.endswith(f".{part}") for matrix in matrices))
    linears = merge_linears(matrix for matrix in matrices if not has_part(matrix.name, [*fixed, *ROUTERS]))
    sizes = {
        "embedding_parameters": sum(table.numel() for table in tables.values()),
        "tower_parameters": sum(weight.numel() for name, weight in model.named_parameters() if has_part(name, towers)),
    }
    total = sum(weight.numel() for weight in model.parameters())
    return sizes | {
        "linears": linears,
        "tables": [name for name, module in model.named_modules() if module in ends],
        "other_parameters": total - sum(sizes.values()) - sum(linear.parameters for linear in linears),
        "fixed_parts": [part for part in [*fixed, *towers] if part not in (*ROUTERS, *VISION_PARTS)],
    }


def _towers(model: Any) -> list[str]:
    """The modules that stand beside a multimodal model's language model, and have weights."""
    if model.config.get_text_config() is model.config:
        return []
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table).split(".")
    if "language_model" not in path:
        return [part for part in VISION_PARTS if any(has_part(name, [part]) for name, _ in model.named_modules())]
    towers = []
    for depth in range(path.index("language_model") + 1):
        for name, module in model.get_submodule(".".join(path[:depth])).named_children():
            if name not in (path[depth], "lm_head") and next(module.parameters(), None) is not None:
                towers.append(name)
    return towers


def _matrices(name: str, module: torch.nn.Module, config: Any) -> Iterator[Linear]:
    if isinstance(module, torch.nn.Linear):
        yield Linear(name=name, inputs=module.in_features, outputs=module.out_features, count=1)
    elif isinstance(module, Conv1D):
        yield Linear(name=name, inputs=module.nx, outputs=module.nf, count=1, is_plain=False)
    elif not isinstance(module, torch.nn.Conv1d):
        for part, weight in module.named_parameters(recurse=False):
            if weight.dim() == 3 and "expert" in f"{name} {type(module).__name__}".lower():
                yield from _experts(f"{name}.{part}".removesuffix(".weight"), weight.shape, config.hidden_size)


def _experts(name: str, shape: torch.Size, hidden: int) -> Iterator[Linear]:
    """The layers in one tensor of a block's experts. Families store its last two axes in either order."""
    count, first, second = shape
    width = second if first == hidden else first
    outer = first * second // width
    prefix, _, last = name.rpartition(".")
    common: dict[str, Any] = {"count": count, "is_expert": True}
    if last == "gate_up_proj":
        for piece in ("gate_proj", "up_proj"):
            yield Linear(name=f"{prefix}.{piece}", inputs=outer, outputs=width // 2, **common)
    elif last in ("down_proj", "output_linear", "w2"):
        yield Linear(name=name, inputs=width, outputs=outer, **common)
    else:
        yield Linear(name=name, inputs=outer, outputs=width, **common)
