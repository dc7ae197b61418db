"""The plan of an `auto` scheme: the formats that its search may choose from, and its recipe once it has chosen."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from quantstudy.config.scope import Scope
from quantstudy.errors import BadInputError
from quantstudy.models.shape import Table, dtype_bytes
from quantstudy.planning.compatibility import check_variant
from quantstudy.planning.library_checks import LibraryChecks
from quantstudy.planning.memory import weight_bytes
from quantstudy.planning.schemes import fitting_group_sizes, searched_tables, target_of, with_change
from quantstudy.runs.plan import Variant
from quantstudy.schemes import recipes
from quantstudy.schemes.catalogue import FP4_CAPABILITY, FP8_CAPABILITY, GROUP_SIZES, method_of, quantized_linears
from quantstudy.schemes.recipes import UNQUANTIZED, Format
from quantstudy.schemes.scheme import Packing, Scheme
from quantstudy.schemes.search import Search, bytes_outside, mixed_recipe, table_units, units_of
from quantstudy.units import format_limit

_HUMMING_BITS = (5, 6)  # which only vLLM's Humming kernels serve


def with_search(scheme: Scheme, scope: Scope, libraries: LibraryChecks) -> Scheme:
    """Gives an `auto` scheme the search that it has yet to make."""
    method = method_of(scheme.weights)
    if not (method and method.is_searched and scheme.entry):
        return scheme
    shape, is_rotated = scheme.source.shape, scheme.weights.is_rotated
    plain_bits = 8 * dtype_bytes(scheme.weights.dtype)
    menu = list(_formats_for(scheme, scope, libraries.for_trying()))
    tables = _table_formats(scheme, menu, scope)
    units = units_of(quantized_linears(scheme), shape.hidden_size, menu, plain_bits)
    units += table_units(shape, tables, is_rotated, plain_bits) if units else []
    search = Search(
        bits=scheme.entry.bits,
        formats=menu,
        embedding_formats=tables.get("embeddings", []),
        units=units,
        other_bytes=bytes_outside(units, shape, is_rotated, plain_bits),
    )
    if scheme.entry.size and units:
        search = search.within(scheme.entry.size)
    return _labelled(scheme, search).with_weights(search=search)


def _formats_for(scheme: Scheme, scope: Scope, libraries: LibraryChecks) -> Iterator[Format]:
    """The formats that a search may choose from, smallest first: those whose own scheme could run on this machine."""
    machine = scope.machine
    target = target_of(scheme.weights, machine)
    smaller_groups = [] if scheme.entry and scheme.entry.group_size else fitting_group_sizes(scheme)[1:]
    for size in [target.group_size, *smaller_groups]:
        yield recipes.best_int4(replace(target, group_size=size))
    if machine.gpus and (machine.assumed or find_spec("humming")):
        for bits in _HUMMING_BITS:
            yield recipes.packed(bits, target.group_size, symmetric=False, by_importance=True)

    def can_run(stored_as: Format, ignore: list[str]) -> bool:
        uniform = with_change(scheme, {"scheme": stored_as.like, "ignore": ignore}, scheme.source, scope)
        _, rule = check_variant(uniform, "eager", scope, libraries, must_fit=False)
        return not rule

    others = [recipes.W8A16]
    if not machine.gpus or machine.capability < FP4_CAPABILITY:  # from which vLLM's int8 kernel in CUTLASS is gone
        others.append(recipes.int8(machine.lacks_vnni, symmetric_activations=target.has_experts))
    # An older GPU has no arithmetic for these, and runs them no faster than the integers of their size.
    for stored_as, capability in [(recipes.FP8, FP8_CAPABILITY), (recipes.NVFP4, FP4_CAPABILITY)]:
        if machine.gpus and machine.capability >= capability:
            others.append(stored_as)
    for stored_as in others:
        if can_run(stored_as, scheme.weights.ignore):
            yield stored_as
        elif target.has_experts and can_run(stored_as, [*scheme.weights.ignore, "experts"]):
            yield stored_as.model_copy(update={"serves_experts": False})
    yield UNQUANTIZED


def _table_formats(scheme: Scheme, menu: list[Format], scope: Scope) -> dict[Table, list[Format]]:
    shape = scheme.source.shape
    grouped = [recipes.int4_embeddings(size) for size in GROUP_SIZES if shape.hidden_size % size == 0]
    for_head = [stored_as for stored_as in menu if stored_as.serves_head_of(shape, scheme.settings.tensor_parallel)]
    formats: dict[Table, list[Format]] = {
        "embeddings": [*grouped, recipes.INT8_EMBEDDINGS, UNQUANTIZED],
        "head": [stored_as for stored_as in for_head if not (scope.machine.gpus and stored_as.input_activations)],
    }
    return {table: formats[table] for table in searched_tables(scheme)}


def with_choice(scheme: Scheme, search: Search, scope: Scope) -> Scheme:
    """The scheme with the recipe of a search that has ended."""
    recipe = mixed_recipe(search, target_of(scheme.weights, scope.machine).ignore)
    formats = [*search.chosen_formats(), search.chosen_tables().get("head", UNQUANTIZED)]
    return _labelled(scheme, search).with_weights(
        search=search,
        recipe=recipes.with_rotations(recipe, scheme.source.shape) if scheme.weights.is_rotated else recipe,
        bits=search.point(search.choice).bits,
        packing=Packing(in_int32=any(stored_as.like == "w4a16" for stored_as in formats)),
    )


def _labelled(scheme: Scheme, search: Search) -> Scheme:
    return scheme.labelled(f"rotated {search.describe()}" if scheme.weights.is_rotated else search.describe())


def check_max_size(scope: Scope, schemes: list[Scheme], variants: list[Variant], reference: Scheme) -> None:
    """Refuses a `max_size` that no scheme can reach, or that a quantized reference would win by being itself."""
    study = scope.study
    if not study.max_size:
        return
    if reference.weights.identity != schemes[0].weights.identity and weight_bytes(reference) <= study.max_size:
        raise BadInputError(
            f"{study.place('reference')}`{reference.name}` is within `max_size`, and nothing can be closer to it than "
            "itself. Name the baseline or a larger scheme as `reference`."
        )
    searches = [scheme.weights.search for scheme in schemes if scheme.weights.search and scheme.weights.search.size]
    sizes = [search.bytes_at(search.point(search.smallest).bits) for search in searches]
    sizes += [variant.weight_bytes for variant in variants if variant.status == "ready"]
    if sizes and min(sizes) > study.max_size:
        raise BadInputError(
            f"{study.place('max_size')}nothing that vLLM serves here fits in {format_limit(study.max_size)}. "
            f"The least is {format_limit(min(sizes))}. Raise `max_size` to that, or take a smaller model."
        )
