"""Why a variant cannot run, and what to do about it."""

from typing import NamedTuple


class Incompatibility(NamedTuple):
    """Two sentences for the user: what stops the variant, and what to change."""

    reason: str
    remedy: str
