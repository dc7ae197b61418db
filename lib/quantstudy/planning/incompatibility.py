"""Why a variant cannot run, and what might let it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Change = dict[str, Any]  # keys of a scheme's entry; `dtype`; or `gpus`, for more than the machine has


class Incompatibility(NamedTuple):
    """What stops a variant.

    `advice` is what the user can do outside the study file. Changes within it go into `tries`, and are offered only
    once they are known to work: of each list, the first that does.
    """

    reason: str
    advice: str = ""
    tries: Sequence[Sequence[Change]] = ()


def setting(key: str, *values: Any) -> list[Change]:
    return [{key: value} for value in values]
