"""vLLM's flags as a mapping, which is how a study holds its `engine_args`."""

import json
import os
from collections.abc import Callable, Container, Mapping
from typing import Any

Flags = dict[str, Any]
_TAKING_A_PATH = ("model", "tokenizer", "template", "path", "file", "certs", "plugin", "modules", "config")
_MARKS_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer_config.json", "generation_config.json")


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """The flags of a command line. Those that are None are left to vLLM."""
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if value is None:
            continue
        if "." in name:  # a key within a mapping, whose value vLLM reads as JSON
            words += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "middleware" and isinstance(value, list):  # the one flag that is repeated for each of its values
            words += [word for item in value for word in (f"--{flag}", item)]
        else:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
    return words


def without_mode(flags: Flags) -> Flags:
    """The flags, less those that say whether vLLM compiles the model and captures CUDA graphs."""
    kept = {name: value for name, value in flags.items() if name != "enforce_eager"}
    if kept.get("optimization_level") in (0, "0"):
        del kept["optimization_level"]
    if compiling := kept.get("compilation_config"):
        kept["compilation_config"] = {key: compiling[key] for key in compiling if key not in ("mode", "cudagraph_mode")}
    return kept


def merged(flags: Flags, more: Flags) -> Flags:
    """Merges two sets of flags. Those of `more` replace plain values, and add to mappings."""
    both = [name for name in more if isinstance(flags.get(name), dict) and isinstance(more[name], dict)]
    return flags | more | {name: merged(flags[name], more[name]) for name in both}


def with_files(value: Any, change: Callable[[str], str], known: Container[str] = (), flag: str = "") -> Any:
    """The flags, with `change` applied to each path of a file or a model that they name, as in `lora=PATH` too.

    A path that is `known` to be one need not exist on this machine.
    """
    if isinstance(value, dict):
        return {name: with_files(item, change, known, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_files(item, change, known, flag) for item in value]
    if not (isinstance(value, str) and flag.endswith(_TAKING_A_PATH)):
        return value
    label, equals, path = value.rpartition("=")
    is_read = path and any(os.path.isfile(file) for file in [path, *(f"{path}/{mark}" for mark in _MARKS_OF_A_MODEL)])  # noqa: PTH113
    return f"{label}{equals}{change(path)}" if is_read or path in known else value
