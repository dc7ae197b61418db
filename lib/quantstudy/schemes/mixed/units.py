"""From a model's layers to units, and from a choice of their formats to a recipe."""

import re
from collections import defaultdict
from typing import Any

from quantstudy.models.shape import Linear
from quantstudy.schemes import recipes
from quantstudy.schemes.formats import UNQUANTIZED, Format
from quantstudy.schemes.layers import FUSED
from quantstudy.schemes.mixed.search import Search, Unit

# vLLM's names for the layers that it fuses, with one of their parts.
_FUSED_WITH = {fused: pieces[0] for fused, pieces in FUSED.items()} | {
    "fused_qkv_a_proj": "q_a_proj",
    "in_proj_qkvz": "in_proj_qkv",
    "in_proj_ba": "in_proj_b",
    "w13": "w1",
}


def units_of(linears: list[Linear], hidden_size: int, formats: list[Format]) -> list[Unit]:
    """Groups layers as vLLM may fuse them: a block's experts, and the layers of a module that read the same input."""
    members: dict[tuple[int, str, str], list[Linear]] = defaultdict(list)
    for linear in linears:
        parent, _, last = linear.name.rpartition(".")
        is_shared = linear.is_expert or (linear.inputs == hidden_size and not linear.splits_inputs)
        for block in linear.blocks:
            members[block, parent, "" if is_shared else last].append(linear)
    in_order = sorted(members.items(), key=lambda member: member[0][0])
    return [_unit(block, parent, layers, formats) for (block, parent, _), layers in in_order]


def _unit(block: int, parent: str, layers: list[Linear], formats: list[Format]) -> Unit:
    sizes = [layer.parameters // len(layer.blocks) for layer in layers]
    is_expert = layers[0].is_expert

    def mean_bits(stored_as: Format) -> float:
        stored = [size * stored_as.stored_bits(layer.inputs) for size, layer in zip(sizes, layers, strict=True)]
        return sum(stored) / sum(sizes)

    return Unit(
        block=block,
        parent=parent,
        layers=[layer.name.rpartition(".")[2] for layer in layers],
        is_expert=is_expert,
        parameters=sum(sizes),
        bits={
            stored_as.name: mean_bits(stored_as) for stored_as in formats if stored_as.serves_experts or not is_expert
        },
    )


def mixed_recipe(search: Search, ignore: list[str]) -> recipes.Recipe:
    """GPTQ, with a group of layers for each format that was chosen."""
    groups = {
        stored_as.name: stored_as.config_group(_patterns(search, stored_as.name))
        for stored_as in search.chosen_formats()
    }
    left = recipes.ignored(ignore) + _patterns(search, UNQUANTIZED.name)
    return recipes.gptq_of({"ignore": left, "config_groups": groups})


def _patterns(search: Search, format_name: str) -> list[str]:
    """Patterns for the units in this format, which match both transformers' names and vLLM's."""
    blocks: dict[tuple[str, str], list[str]] = defaultdict(list)
    for unit, chosen in zip(search.units, search.choice, strict=True):
        if chosen == format_name:
            fused = [name for name, piece in _FUSED_WITH.items() if piece in unit.layers]
            ending = r"(\..*)?" if unit.is_expert else rf"\.({'|'.join([*unit.layers, *fused])})"
            module = re.escape(f".{unit.module}") if unit.module else ""
            blocks[unit.stack, module + ending].append(str(unit.block))
    return [rf"re:(.*\.)?{stack}\.({'|'.join(numbers)}){ending}$" for (stack, ending), numbers in blocks.items()]


def is_mixed(recipe: recipes.Recipe) -> bool:
    """Whether the recipe gives each layer its format by a pattern, as those of a search do."""
    groups = _config_groups(recipe)
    return bool(groups) and all(target.startswith("re:") for group in groups for target in group.get("targets", [""]))


def group_for(recipe: recipes.Recipe, layer: str) -> dict[str, Any] | None:
    """The config group that a mixed recipe puts the layer in, or None if it stays unquantized."""

    def is_among(targets: list[str]) -> bool:
        return any(re.match(target.removeprefix("re:"), layer) for target in targets)

    if any(is_among(settings.get("ignore") or []) for settings in recipes.quantizers_of(recipe)):
        return None
    return next((group for group in _config_groups(recipe) if is_among(group["targets"])), None)


def _config_groups(recipe: recipes.Recipe) -> list[dict[str, Any]]:
    quantizers = recipes.quantizers_of(recipe)
    return [group for settings in quantizers for group in (settings.get("config_groups") or {}).values()]
