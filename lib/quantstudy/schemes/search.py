"""A search for mixed precision gives each unit of layers a format, and makes a recipe of that choice.

The units' divergences are taken to add up, which makes the choice an integer program.
"""

import contextlib
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from quantstudy.models.shape import FUSED, Linear, Shape, Table
from quantstudy.schemes import recipes
from quantstudy.schemes.recipes import TABLE_TARGETS, UNQUANTIZED, Format
from quantstudy.units import format_bytes

Choice = list[str]  # a format's name for each unit

TIED = "tied"  # the choice of a head that goes on sharing the unquantized embeddings

SENSITIVITY_TOKENS = 4096  # of the calibration text
SENSITIVITY_BATCH_TOKENS = 2048
MOST_TRIALS = 3
TRIAL_TOKENS = 10_000  # about, of held-out text
_FRONT_POINTS = 16
_FRONT_MOST_BITS = 12  # beyond which little divergence is left
_GAP = 0.002  # from the optimum; the predictions are far less exact
_ROUNDING = 1e-6
_LAYER_BYTES = 64  # at most, for what a layer stores of its shape and of its cache's scales
# vLLM's names for the layers that it fuses, with one of their parts.
_FUSED_WITH = {fused: pieces[0] for fused, pieces in FUSED.items()} | {
    "fused_qkv_a_proj": "q_a_proj",
    "in_proj_qkvz": "in_proj_qkv",
    "in_proj_ba": "in_proj_b",
    "w13": "w1",
}


class Unit(BaseModel):
    """Layers of one block that must share a format, because vLLM fuses them. Each table is a unit too."""

    block: int
    parent: str  # the module that holds them, with `*` for the block's number
    layers: list[str]
    is_expert: bool
    parameters: int
    bits: dict[str, float]  # of a weight with its scales, in each format that it can take
    kl: dict[str, float] = {}  # that each format would add, as one pass over the calibration text predicts it
    table: Table | None = None

    @property
    def stack(self) -> str:
        """What the model calls its list of blocks, such as `layers`."""
        return self.parent.partition(".*")[0].rpartition(".")[2]

    @property
    def module(self) -> str:
        """The parent's name within its block, such as `self_attn`."""
        return self.parent.partition(".*")[2].removeprefix(".")

    @property
    def label(self) -> str:
        if self.table or self.is_expert:
            return self.table or "experts"
        names = ", ".join(layer.removesuffix("_proj") for layer in self.layers)
        return f"{self.module}: {names}" if self.module else names


class Point(BaseModel):
    """A mix of formats on the front of size against divergence."""

    bits: float
    predicted_kl: float


class Trial(Point):
    """A mix that was served, and scored on text that neither calibrates nor judges it."""

    kl: float | None = None
    recovery: float | None = None
    budget_used: float | None = None  # above 1 is outside; None if it was too large to serve


class Search(BaseModel):
    """What a search may choose from, what it has measured, and what it chose."""

    bits: float | None  # the most that a weight may take on average; None to search for the accuracy budget
    formats: list[Format]  # smallest first
    embedding_formats: list[Format] = []
    units: list[Unit] = []
    size: int | None = None  # the most bytes of the whole model, if `bits` was worked out from that
    other_bytes: int = 0  # of the weights that are in no unit
    slowness: dict[str, float] = {}  # of each format, against the fastest
    front: list[Point] = []
    trials: list[Trial] = []
    choice: Choice = []
    key: str = ""  # a digest of all that the choice depends on
    seconds: float = 0  # spent on scoring units, choosing, and quantizing candidates

    def point(self, choice: Choice) -> Point:
        chosen = list(zip(self.units, choice, strict=True))
        stored_bits = sum(_stored_bits(unit, name) for unit, name in chosen)
        kl = sum(_kl(unit, name) for unit, name in chosen)
        return Point(bits=stored_bits / sum(unit.parameters for unit in self.units), predicted_kl=kl)

    @property
    def layer_units(self) -> list[Unit]:
        return [unit for unit in self.units if not unit.table]

    def formats_of(self, unit: Unit) -> list[Format]:
        menu = self.embedding_formats if unit.table == "embeddings" else self.formats
        return [stored_as for stored_as in menu if stored_as.name in unit.bits]

    def bytes_at(self, bits: float) -> int:
        """The size of the whole model, if its units take so many bits a weight."""
        return math.ceil(self.other_bytes + bits * sum(unit.parameters for unit in self.units) / 8)

    def within(self, size: int) -> Self:
        """The search for a whole model of at most so many bytes."""
        bits = 8 * (size - self.other_bytes) / sum(unit.parameters for unit in self.units)
        return self.model_copy(update={"bits": bits, "size": size})

    @property
    def smallest(self) -> Choice:
        return _least(self, _stored_bits)

    def describe(self) -> str:
        if not self.choice:
            aim = f"at most {self.bits:g} bits" if self.bits else "the accuracy budget"
            aim = f"at most {format_bytes(self.size)}" if self.size else aim
            names = ", ".join(stored_as.name for stored_as in self.formats)
            return f"mixed precision for {aim}, to be chosen from {names}"
        chosen = list(zip(self.units, self.choice, strict=True))
        layers = [(unit, name) for unit, name in chosen if not unit.table]
        parameters: Counter[str] = Counter()
        for unit, name in layers:
            parameters[name] += unit.parameters
        bits = sum(_stored_bits(unit, name) for unit, name in layers) / parameters.total()
        shares = [f"{count / parameters.total():.0%} {name}" for name, count in parameters.most_common()]
        tables = [f"{unit.table} {name}" for unit, name in chosen if unit.table]
        return f"mixed precision at {bits:.2f} bits in its layers: {', '.join([*shares, *tables])}"

    def chosen_formats(self) -> list[Format]:
        """The quantized formats that some layer has, but for the tables."""
        names = {name for unit, name in zip(self.units, self.choice, strict=True) if not unit.table}
        return [stored_as for stored_as in self.formats if stored_as.name in names and stored_as.weights]

    def chosen_tables(self) -> dict[Table, Format]:
        return {
            unit.table: stored_as
            for unit, name in zip(self.units, self.choice, strict=True)
            for stored_as in self.formats_of(unit)
            if unit.table and stored_as.name == name and stored_as.weights
        }


def table_units(shape: Shape, formats: dict[Table, list[Format]], is_rotated: bool, plain_bits: int) -> list[Unit]:
    """A unit for each table that has formats to choose from. Unless it is rotated, a tied head may stay so."""
    units = []
    for table, menu in formats.items():
        bits = {stored_as.name: stored_as.stored_bits(shape.hidden_size, plain_bits) for stored_as in menu}
        if table == "head" and shape.is_tied and not is_rotated:
            bits[TIED] = 0
        place = {"block": -1, "parent": "", "layers": [], "is_expert": False}
        units.append(Unit.model_validate(place | {"table": table, "parameters": shape.table_parameters, "bits": bits}))
    return units


def bytes_outside(units: list[Unit], shape: Shape, is_rotated: bool, plain_bits: int) -> int:
    """The size of all the weights that are in none of the units."""
    tables = 1 if shape.is_tied and not is_rotated and not any(unit.table for unit in units) else 2
    parameters = shape.parameters - shape.embedding_parameters + tables * shape.table_parameters
    small_change = _LAYER_BYTES * sum(linear.count for linear in shape.linears)
    return (parameters - sum(unit.parameters for unit in units)) * plain_bits // 8 + small_change


def units_of(linears: list[Linear], hidden_size: int, formats: list[Format], plain_bits: int = 16) -> list[Unit]:
    """Groups layers as vLLM may fuse them: a block's experts, and the layers of a module that read the same input."""
    members: dict[tuple[int, str, str], list[Linear]] = defaultdict(list)
    for linear in linears:
        parent, _, last = linear.name.rpartition(".")
        is_shared = linear.is_expert or (linear.inputs == hidden_size and not linear.splits_inputs)
        for block in linear.blocks:
            members[block, parent, "" if is_shared else last].append(linear)
    in_order = sorted(members.items(), key=lambda member: member[0][0])
    return [_unit(block, parent, layers, formats, plain_bits) for (block, parent, _), layers in in_order]


def _unit(block: int, parent: str, layers: list[Linear], formats: list[Format], plain_bits: int) -> Unit:
    sizes = [layer.parameters // len(layer.blocks) for layer in layers]
    is_expert = layers[0].is_expert
    bits = {}
    for stored_as in formats:
        if stored_as.serves_experts or not is_expert:
            layer_bits = [stored_as.stored_bits(layer.inputs, plain_bits) for layer in layers]
            stored = [size * each for size, each in zip(sizes, layer_bits, strict=True)]
            bits[stored_as.name] = sum(stored) / sum(sizes)
    names = [layer.name.rpartition(".")[2] for layer in layers]
    return Unit(block=block, parent=parent, layers=names, is_expert=is_expert, parameters=sum(sizes), bits=bits)


Measure = Callable[[Unit, str], float]


def least_divergent(search: Search, bits: float) -> Choice:
    """The choice with the least predicted KL among those of at most this mean size."""
    parameters = sum(unit.parameters for unit in search.units)
    return _solve(search, minimize=_kl, limit=_stored_bits, most=bits * parameters)


def cheapest(search: Search, kl: float) -> Choice:
    """The cheapest choice with at most this predicted KL. A format that is twice as slow counts as twice as large."""
    slowest = max(search.slowness.values(), default=1)

    def cost(unit: Unit, name: str) -> float:
        is_looked_up = unit.table == "embeddings"  # which takes no time in any format
        return _stored_bits(unit, name) * (1 if is_looked_up else search.slowness.get(name, slowest))

    return _solve(search, minimize=cost, limit=_kl, most=kl)


def front(search: Search) -> list[Point]:
    """The least predicted KL at each of a range of sizes."""
    import numpy as np

    sizes = np.geomspace(search.point(search.smallest).bits, _FRONT_MOST_BITS, _FRONT_POINTS)
    return [search.point(least_divergent(search, bits)) for bits in sizes]


def _kl(unit: Unit, name: str) -> float:
    return unit.kl.get(name, 0)


def _stored_bits(unit: Unit, name: str) -> float:
    return unit.parameters * unit.bits[name]


def _least(search: Search, measure: Measure) -> Choice:
    """Gives each unit the format that has the least of this measure. The head is untied, as the embeddings may be."""
    return [min(unit.bits.keys() - {TIED}, key=lambda name: (measure(unit, name), name)) for unit in search.units]


def _solve(search: Search, minimize: Measure, limit: Measure, most: float) -> Choice:
    """Gives each unit one format. If the limit cannot be kept, each gets the one that comes nearest."""
    import numpy as np  # these are slow to import, and every stored plan needs this module
    from scipy import optimize, sparse

    options = [(place, unit, name) for place, unit in enumerate(search.units) for name in unit.bits]
    objective = np.array([minimize(unit, name) for _, unit, name in options])
    usage = np.array([limit(unit, name) for _, unit, name in options])
    places = [place for place, _, _ in options]
    one_each = sparse.coo_array((np.ones(len(options)), (places, range(len(options)))))
    is_quantized = [name != UNQUANTIZED.name and not unit.table for _, unit, name in options]
    is_tied = np.array([name == TIED for _, _, name in options], dtype=int)
    is_shareable = [unit.table == "embeddings" and name == UNQUANTIZED.name for _, unit, name in options]
    constraints = [
        optimize.LinearConstraint(one_each, 1, 1),
        optimize.LinearConstraint(usage / most, ub=1 - _ROUNDING),
        optimize.LinearConstraint(is_quantized, lb=1),  # or it would be the baseline under another name
        optimize.LinearConstraint(is_tied - is_shareable, ub=0),  # one quantized table cannot serve as both
    ]
    with _solver_silenced():
        solution = optimize.milp(
            objective / (objective.mean() or 1),  # the solver's tolerances are absolute
            constraints=constraints,
            integrality=np.ones(len(options)),
            bounds=optimize.Bounds(0, 1),
            options={"mip_rel_gap": _GAP},
        )
    if not solution.success:
        return _least(search, limit)
    return [name for (_, _, name), taken in zip(options, solution.x, strict=True) if taken > 0.5]


@contextlib.contextmanager
def _solver_silenced() -> Iterator[None]:
    """HiGHS prints a debugging line from C++, whatever its options say."""
    with os.fdopen(os.dup(1), "wb") as stdout, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


def mixed_recipe(search: Search, ignore: list[str]) -> recipes.Recipe:
    """The recipe of a choice is GPTQ, with a group of layers for each format that was chosen."""
    groups = {
        stored_as.name: stored_as.config_group(_patterns(search, stored_as.name))
        for stored_as in search.chosen_formats()
    }
    left = recipes.ignored(ignore) + _patterns(search, UNQUANTIZED.name)
    return recipes.with_tables(recipes.gptq_of({"ignore": left, "config_groups": groups}), search.chosen_tables())


def _patterns(search: Search, format_name: str) -> list[str]:
    """Patterns for the units in this format, which match both transformers' names and vLLM's."""
    blocks: dict[tuple[str, str], list[str]] = defaultdict(list)
    for unit, chosen in zip(search.units, search.choice, strict=True):
        if chosen == format_name and not unit.table:
            fused = [name for name, piece in _FUSED_WITH.items() if piece in unit.layers]
            ending = r"(\..*)?" if unit.is_expert else rf"\.({'|'.join([*unit.layers, *fused])})"
            module = re.escape(f".{unit.module}") if unit.module else ""
            blocks[unit.stack, module + ending].append(str(unit.block))
    return [rf"re:(.*\.)?{stack}\.({'|'.join(numbers)}){ending}$" for (stack, ending), numbers in blocks.items()]


def is_mixed(recipe: recipes.Recipe) -> bool:
    """Whether the recipe gives each layer its format by a pattern, as those of a search do."""
    targets = [target for target in _targets(recipe) if target not in TABLE_TARGETS.values()]
    return bool(targets) and all(target.startswith("re:") for target in targets)


def names_tables(recipe: recipes.Recipe) -> bool:
    return any(target in TABLE_TARGETS.values() for target in _targets(recipe))


def group_for(recipe: recipes.Recipe, layer: str) -> dict[str, Any] | None:
    """The config group in which the recipe names the layer, or None if it names it in none."""

    def is_among(targets: list[str]) -> bool:
        return any(re.match(target[3:], layer) if target.startswith("re:") else target == layer for target in targets)

    for settings in recipes.quantizers_of(recipe):
        for group in (settings.get("config_groups") or {}).values():
            if is_among(group["targets"]) and not is_among(settings.get("ignore") or []):
                return group
    return None


def _targets(recipe: recipes.Recipe) -> list[str]:
    """What the recipe's groups apply to. A preset applies to a class of layers."""
    presets = [{"targets": ["Linear"]}]
    groups = (
        group
        for settings in recipes.quantizers_of(recipe)
        for group in ((settings.get("config_groups") or {}).values() or presets)
    )
    return [target for group in groups for target in group.get("targets", ["Linear"])]
