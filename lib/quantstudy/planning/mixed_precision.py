"""Planning `scheme: auto`: the formats that this machine serves, and the recipe once a search has chosen."""

from collections.abc import Iterator
from dataclasses import replace

from quantstudy.config.study import Study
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


def plan_searches(
    schemes: list[Scheme], study: Study, machine: Machine, libraries: LibraryChecks, found: dict[str, Search]
) -> None:
    """Gives each `auto` scheme its search: the one that was found for it, or else one to be made."""
    for scheme in schemes:
        weights = scheme.weights
        method = method_of(weights)
        if not (method and method.is_searched):
            continue
        assert scheme.entry
        if scheme.name in found:
            weights.search = found[scheme.name]
            weights.recipe = mixed_recipe(weights.search, target_of(weights, machine).ignore)
            weights.bits = weights.search.point(weights.search.choice).bits
            weights.packing.in_int32 = any(stored_as.like == "w4a16" for stored_as in weights.search.chosen_formats())
        else:
            menu = [*_int4_formats(scheme, machine), *_int8_formats(scheme, schemes[0], study, machine, libraries)]
            menu.append(UNQUANTIZED)
            units = units_of(quantized_linears(scheme), scheme.source.shape.hidden_size, menu)
            weights.search = Search(bits=scheme.entry.bits, formats=menu, units=units)
        _, separator, about_server = scheme.summary.partition("; ")
        scheme.summary = f"{weights.search.describe()}{separator}{about_server}"
        scheme.notes = []  # of its one group size


def _int4_formats(scheme: Scheme, machine: Machine) -> list[Format]:
    """The scheme's own group size and, unless the user set that, the smaller ones."""
    assert scheme.entry
    target = target_of(scheme.weights, machine)
    fitting = [] if scheme.entry.group_size else fitting_group_sizes(scheme, scheme.settings.tensor_parallel)
    return [recipes.best_int4(sized) for sized in [target, *(replace(target, group_size=size) for size in fitting[1:])]]


def _int8_formats(
    scheme: Scheme, baseline: Scheme, study: Study, machine: Machine, libraries: LibraryChecks
) -> Iterator[Format]:
    """Those whose own scheme could run here, if only without the experts."""
    has_experts = scheme.source.shape.has_experts
    candidates = [formats.w8a16(), formats.w8a8(machine.lacks_vnni, symmetric_activations=has_experts)]
    if machine.gpus and machine.capability >= FP8_CAPABILITY:  # elsewhere it is emulated, or no better than w8a16
        candidates.append(formats.fp8())

    def can_run(stored_as: Format, ignore: list[str]) -> bool:
        uniform = with_change(scheme, {"scheme": stored_as.like, "ignore": ignore}, baseline, study, machine)
        with libraries.only_trying():
            return not find_incompatibility(uniform, "eager", study, machine, libraries, must_fit=False)

    for stored_as in candidates:
        if can_run(stored_as, scheme.weights.ignore):
            yield stored_as
        elif has_experts and can_run(stored_as, [*scheme.weights.ignore, "experts"]):
            yield stored_as.model_copy(update={"serves_experts": False})
