"""Choosing a format for each unit. Their divergences are taken to add up, which makes it an integer program."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from quantstudy.schemes.formats import UNQUANTIZED
from quantstudy.schemes.mixed.search import Choice, Point, Search, Unit

Measure = Callable[[Unit, str], float]

_FRONT_POINTS = 16
_FRONT_MOST_BITS = 12  # beyond which little divergence is left
_GAP = 0.002  # from the optimum; the predictions are far less exact
_ROUNDING = 1e-6


def least_divergent(search: Search, bits: float) -> Choice:
    """The choice with the least predicted KL among those of at most this mean size."""
    parameters = sum(unit.parameters for unit in search.units)
    return _solve(search, minimize=_kl, limit=_stored_bits, most=bits * parameters)


def cheapest(search: Search, kl: float) -> Choice:
    """The cheapest choice with at most this predicted KL. A format that is twice as slow counts as twice as large."""
    slowest = max(search.slowness.values(), default=1)

    def cost(unit: Unit, name: str) -> float:
        return _stored_bits(unit, name) * search.slowness.get(name, slowest)

    return _solve(search, minimize=cost, limit=_kl, most=kl)


def front(search: Search) -> list[Point]:
    """The least predicted KL at each of a range of sizes."""
    sizes = np.geomspace(search.point(search.smallest).bits, _FRONT_MOST_BITS, _FRONT_POINTS)
    return [search.point(least_divergent(search, bits)) for bits in sizes]


def _kl(unit: Unit, name: str) -> float:
    return unit.kl.get(name, 0)


def _stored_bits(unit: Unit, name: str) -> float:
    return unit.parameters * unit.bits[name]


def _solve(search: Search, minimize: Measure, limit: Measure, most: float) -> Choice:
    """Gives each unit one format. If the limit cannot be kept, each gets the one that comes nearest."""
    options = [(place, unit, name) for place, unit in enumerate(search.units) for name in unit.bits]
    objective = np.array([minimize(unit, name) for _, unit, name in options])
    usage = np.array([limit(unit, name) for _, unit, name in options])
    places = [place for place, _, _ in options]
    one_each = sparse.coo_array((np.ones(len(options)), (places, range(len(options)))))
    is_quantized = [name != UNQUANTIZED.name for _, _, name in options]
    constraints = [
        LinearConstraint(one_each, 1, 1),
        LinearConstraint(usage / most, ub=1 - _ROUNDING),
        LinearConstraint(is_quantized, lb=1),  # or it would be the baseline under another name
    ]
    with _solver_silenced():
        solution = milp(
            objective / (objective.mean() or 1),  # the solver's tolerances are absolute
            constraints=constraints,
            integrality=np.ones(len(options)),
            bounds=Bounds(0, 1),
            options={"mip_rel_gap": _GAP},
        )
    if not solution.success:
        return [min(unit.bits, key=lambda name: limit(unit, name)) for unit in search.units]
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
