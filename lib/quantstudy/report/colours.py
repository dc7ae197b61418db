"""A colour means one scheme on a page, and the common schemes keep theirs on every page."""

import colorsys
import itertools
from collections.abc import Iterator

from matplotlib.colors import to_hex

GREY = "#555555"
# These first ones are safe for colour-blind readers.
_COMMON = {
    "baseline": GREY,
    "int8wo": "#0072b2",
    "int4wo": "#e69f00",
    "awq": "#009e73",
    "bnb-nf4": "#cc79a7",
    "w8a8": "#d55e00",
    "fp8": "#56b4e9",
    "gptq": "#882255",
    "w4a16": "#999933",
    "auto": "#332288",
}
_FURTHER = [
    "#8877ee",
    "#661100",
    "#ee3377",
    "#66cc33",
    "#000000",
    "#aa4499",
    "#aa7755",
    "#117733",
    "#b8860b",
    "#44aa99",
]
_GOLDEN_RATIO = 0.618  # steps of it round the hues never repeat, and lie far apart


def colours(schemes: list[str]) -> dict[str, str]:
    further = _further()
    return {name: _COMMON.get(name) or next(further) for name in schemes}


def _further() -> Iterator[str]:
    yield from _FURTHER
    for step in itertools.count():
        yield to_hex(colorsys.hls_to_rgb(step * _GOLDEN_RATIO % 1, 0.3 + 0.1 * (step % 4), 0.6))
