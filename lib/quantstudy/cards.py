"""Common NVIDIA cards, for planning before one is rented.

Bandwidth and arithmetic are NVIDIA's stated peaks (dense, without sparsity). docs/traffic.md says which were checked,
and where. Memory is about what CUDA can use of it.
"""

from typing import NamedTuple


class Card(NamedTuple):
    capability: tuple[int, int]
    gibibytes: float
    gigabytes_per_second: float
    teraflops: dict[int, float]  # by the bits of the operands


CARDS = {
    "T4": Card((7, 5), 14.6, 320, {16: 65, 8: 130}),
    "A10": Card((8, 6), 22, 600, {16: 125, 8: 250}),
    "A100-40": Card((8, 0), 39.4, 1555, {16: 312, 8: 624}),
    "A100": Card((8, 0), 79.2, 2039, {16: 312, 8: 624}),
    "L4": Card((8, 9), 22, 300, {16: 121, 8: 242}),
    "L40S": Card((8, 9), 44.4, 864, {16: 362, 8: 733}),
    "H100-PCIe": Card((9, 0), 79.2, 2000, {16: 756, 8: 1513}),
    "H100": Card((9, 0), 79.2, 3350, {16: 989, 8: 1979}),
    "H200": Card((9, 0), 139.8, 4800, {16: 989, 8: 1979}),
    "B200": Card((10, 0), 178.4, 8000, {16: 2250, 8: 4500, 4: 9000}),
    "RTX4090": Card((8, 9), 23.5, 1008, {16: 330, 8: 661}),
}
_ALIASES = {
    "a10080": "A100",
    "h10080": "H100",
    "h100sxm": "H100",
    "4090": "RTX4090",
}


def card_named(text: str) -> str | None:
    """The card that a user means, whatever the case, spaces and hyphens."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower())).removeprefix("nvidia").removesuffix("gb")

    return ({letters(name): name for name in CARDS} | _ALIASES).get(letters(text))
