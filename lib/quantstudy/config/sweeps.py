"""Entries of `schemes` whose options are lists, and names that say how entries differ."""

import itertools
import math
import os
from pathlib import Path
from typing import Any

from quantstudy.config.fields import normal_key
from quantstudy.errors import BadInputError

SWEPT_OPTIONS = (
    *("scheme", "checkpoint", "revision", "torchao_config", "recipe", "group_size", "bits", "rotate", "kv_scales"),
    *("load", "kv_cache_dtype", "pipeline_parallel", "calibration"),
)

_MOST_COMBINATIONS = 200
_SELF_EVIDENT = ("group_size", "_data")  # whose numbers need no word before them


def as_written(value: Any) -> Any:
    """Python's objects as a study file would hold them: paths, tuples, NumPy's numbers and torchao's configs."""
    if isinstance(value, dict):
        return {key: as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_written(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if any(kind.__name__ == "AOBaseConfig" for kind in type(value).__mro__):
        from torchao.core.config import config_to_dict

        try:
            return config_to_dict(value)
        except (TypeError, ValueError) as error:
            raise BadInputError(
                f"torchao cannot write this {type(value).__name__}, so no server can: {error}"
            ) from None
    return value.tolist() if type(value).__module__ == "numpy" else value


def swept(entry: Any) -> list[Any]:
    """An entry for each combination of the options that are lists."""
    if not isinstance(entry, dict):
        return [entry]
    if "_type" in entry:
        return [{"torchao_config": entry}]
    combinations = _combinations(entry, SWEPT_OPTIONS)
    name_key = next((key for key in entry if normal_key(key) == "name"), None)
    if not (name_key and entry[name_key] and len(combinations) > 1):
        return combinations
    return [
        own | {name_key: f"{entry[name_key]}-{label}".rstrip("-")}
        for own, label in zip(combinations, differences(combinations), strict=True)
    ]


def _combinations(options: dict[str, Any], sweeps: tuple[str, ...] | None) -> list[dict[str, Any]]:
    choices = {}
    for key, value in options.items():
        if normal_key(key) == "calibration" and isinstance(value, dict):
            choices[key] = _combinations(value, None)
        else:
            is_swept = value and isinstance(value, list) and (sweeps is None or normal_key(key) in sweeps)
            choices[key] = value if is_swept else [value]
    if math.prod(map(len, choices.values())) > _MOST_COMBINATIONS:
        raise BadInputError(f"The lists of one scheme make more than {_MOST_COMBINATIONS} entries. Shorten them.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def differences(entries: list[dict[str, Any]]) -> list[str]:
    """For each entry, the values in which the entries are not all alike."""
    flat = [_flattened(entry) for entry in entries]
    paths = dict.fromkeys(path for own in flat for path in own)
    differing = [path for path in paths if any(own.get(path) != flat[0].get(path) for own in flat)]
    return ["-".join(filter(None, (_label(path, own.get(path)) for path in differing)))[:60] for own in flat]


def _flattened(value: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    if not isinstance(value, dict):
        return {path: value}
    parts = (_flattened(item, (*path, normal_key(key))) for key, item in value.items() if key != "_version")
    return {inner: item for part in parts for inner, item in part.items()}


def _label(path: tuple[str, ...], value: Any) -> str:
    if value is None or isinstance(value, bool):
        return path[-1] if value else ""
    if isinstance(value, list):
        return "+".join(map(str, value))
    if isinstance(value, str):
        return Path(value).name.removesuffix("Config")
    return f"{value:g}" if path[-1] in _SELF_EVIDENT else f"{path[-1]}{value:g}"
