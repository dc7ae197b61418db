"""Planning `scheme: auto`: the formats that this machine serves, and the recipe once a search has chosen."""

from collections.abc import Iterator
from dataclasses import replace

from quantstudy.config.scope import Scope
from quantstudy.hardware import Machine
from quantstudy.planning.checks.compatibility import find_incompatibility
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.estimates.layers import fitting_group_sizes, quantized_linears
from quantstudy.planning.resolving.schemes import target_of, with_change
from quantstudy.schemes import formats, recipes
from quantstudy.schemes.catalogue import FP8_CAPABILITY, method_of
from quantstudy.schemes.formats import UNQUANTIZED, Format
from quantstudy.schemes.mixed.search import Search
from quantstudy.schemes.mixed.units import mixed_recipe, units_of
from quantstudy.schemes.scheme import Scheme


def plan_searches(schemes: list[Scheme], scope: Scope, machine: Machine, libraries: LibraryChecks) -> None:
    """Gives each `auto` scheme the search that it has yet to make."""
    for scheme in schemes:
        method = method_of(scheme.weights)
        if method and method.is_searched:
            assert scheme.entry
            menu = [*_int4_formats(scheme, machine), *_int8_formats(scheme, schemes[0], scope, machine, libraries)]
            menu.append(UNQUANTIZED)
            units = units_of(quantized_linears(scheme), scheme.source.shape.hidden_size, menu)
            _set_search(scheme, Search(bits=scheme.entry.bits, formats=menu, units=units))
            scheme.notes = []  # of its one group size


def take_choice(scheme: Scheme, search: Search, machine: Machine) -> None:
    """Gives an `auto` scheme the recipe that its search has chosen."""
    weights = scheme.weights
    _set_search(scheme, search)
    weights.recipe = mixed_recipe(search, target_of(weights, machine).ignore)
    weights.bits = search.point(search.choice).bits
    weights.packing.in_int32 = any(stored_as.like == "w4a16" for stored_as in search.chosen_formats())


def _set_search(scheme: Scheme, search: Search) -> None:
    scheme.weights.search = search
    _, separator, about_server = scheme.summary.partition("; ")
    scheme.summary = scheme.summary if scheme.is_control else f"{search.describe()}{separator}{about_server}"


def _int4_formats(scheme: Scheme, machine: Machine) -> list[Format]:
    """The scheme's own group size and, unless the user set that, the smaller ones."""
    assert scheme.entry
    target = target_of(scheme.weights, machine)
    fitting = [] if scheme.entry.group_size else fitting_group_sizes(scheme, scheme.settings.tensor_parallel)
    return [recipes.best_int4(sized) for sized in [target, *(replace(target, group_size=size) for size in fitting[1:])]]


def _int8_formats(
    scheme: Scheme, baseline: Scheme, scope: Scope, machine: Machine, libraries: LibraryChecks
) -> Iterator[Format]:
    """Those whose own scheme could run here, if only without the experts."""
    has_experts = scheme.source.shape.has_experts
    candidates = [formats.w8a16(), formats.w8a8(machine.lacks_vnni, symmetric_activations=has_experts)]
    if machine.gpus and machine.capability >= FP8_CAPABILITY:  # elsewhere it is emulated, or no better than w8a16
        candidates.append(formats.fp8())

    def can_run(stored_as: Format, ignore: list[str]) -> bool:
        uniform = with_change(scheme, {"scheme": stored_as.like, "ignore": ignore}, baseline, scope, machine)
        with libraries.only_trying():
            return not find_incompatibility(uniform, "eager", scope, machine, libraries, must_fit=False)

    for stored_as in candidates:
        if can_run(stored_as, scheme.weights.ignore):
            yield stored_as
        elif has_experts and can_run(stored_as, [*scheme.weights.ignore, "experts"]):
            yield stored_as.model_copy(update={"serves_experts": False})
