"""vLLM's flags as a mapping, which is how a study holds its `engine_args`."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quantstudy.config.yaml_reader import read_yaml
from quantstudy.errors import BadInputError

Flags = dict[str, Any]
_TAKING_A_PATH = ("model", "tokenizer", "template", "path", "file", "certs", "plugin", "modules", "config")
_MARKS_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer_config.json", "generation_config.json")
_SHORT = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_SIZES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """The flags of a command line. Those that are None are left to vLLM."""
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-") if "." not in name else name
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
    return words


def from_words(words: list[str]) -> Flags:
    """The reverse, for words that are all long flags and their values."""
    values: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            own = values[name.replace("-", "_")] = [value] if equals else []
        else:
            own.append(word)
    flags: Flags = {name.removeprefix("no_"): not name.startswith("no_") for name, own in values.items() if not own}
    return flags | {name: own if len(own) > 1 else own[0] for name, own in values.items() if own}


def merged(flags: Flags, more: Flags) -> Flags:
    """Those of `more` replace plain values, and add to mappings."""
    both = [name for name in more if isinstance(flags.get(name), dict) and isinstance(more[name], dict)]
    return flags | more | {name: merged(flags[name], more[name]) for name in both}


def config_file_flags(path: str) -> Flags:
    """Those of vLLM's own --config file."""
    flags = read_yaml(Path(path).expanduser())
    if not isinstance(flags, dict):
        raise BadInputError(f"{path} is no config file of vLLM's, which has a `flag: value` on each line.")
    return {name: value for name, value in flags.items() if value != []}


def roughly_as_vllm_reads(flags: Flags) -> Flags:
    """The commonest of vLLM's other spellings, for a plan that cannot ask its parser."""
    read: Flags = {}
    for name, value in flags.items():
        if size := re.fullmatch(r"(\d+\.?\d*)([kmgKMG])", str(value)):
            value = int(float(size[1]) * _SIZES[size[2]])
        if (name, value) == ("max_model_len", "auto"):
            value = -1
        name, *inner = name.split(".")
        for key in reversed(inner):
            value = {key: value}
        read = merged(read, {_SHORT.get(name, name): value})
    return read


def with_files(value: Any, change: Callable[[str], str], flag: str = "") -> Any:
    """The flags, with `change` applied to each path of a file or a model that they name, as in `lora=PATH` too."""
    if isinstance(value, dict):
        return {name: with_files(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_files(item, change, flag) for item in value]
    if not (isinstance(value, str) and flag.endswith(_TAKING_A_PATH)):
        return value
    label, equals, path = value.rpartition("=")
    is_read = path and any(os.path.isfile(file) for file in [path, *(f"{path}/{mark}" for mark in _MARKS_OF_A_MODEL)])  # noqa: PTH113
    return f"{label}{equals}{change(path)}" if is_read else value
