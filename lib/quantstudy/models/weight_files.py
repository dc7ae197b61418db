"""A model's files of weights: which of them each library loads, and what their headers say."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from quantstudy.cache import work_folder
from quantstudy.files import digest, read_mapping, read_or_set_aside, write_atomically
from quantstudy.models import hub

WEIGHT_SUFFIXES = (".safetensors", ".bin")
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.safetensors|\.bin)")
MISTRAL_STEM = "consolidated"
_IN_TRANSFORMERS_ORDER = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_TRAINER_STATE = ("training_args.bin", "optimizer.bin")


class Tensor(NamedTuple):
    """One entry of a file's header."""

    name: str
    file: str
    dtype: str  # as safetensors spells it
    shape: list[int]


def read_by_vllm(folder: Path, names: Collection[str]) -> set[str]:
    """Every file of one format, unless an index chooses among them."""
    safetensors = {name for name in names if name.endswith(".safetensors")}
    if INDEX in names and safetensors:
        return indexed_files(folder / INDEX)
    return safetensors or {name for name in names if name.endswith(".bin") and not name.endswith(_TRAINER_STATE)}


def read_by_transformers(folder: Path, names: Collection[str]) -> set[str]:
    """The first that is there of the four names that it knows."""
    for name in _IN_TRANSFORMERS_ORDER:
        if name in names:
            return indexed_files(folder / name) if name.endswith(".json") else {name}
    return set()


def indexed_files(index: Path) -> set[str]:
    return set(read_mapping(index).get("weight_map", {}).values())


def tensors_in(path: Path) -> list[Tensor]:
    with safe_open(path, framework="numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return [Tensor(name, path.name, part.get_dtype(), part.get_shape()) for name, part in slices.items()]


def tensors_on_hub(source: str, revision: str) -> list[Tensor]:
    """Fetched once, as a commit never changes."""
    path = work_folder("headers") / f"{digest([source, revision])}.json"
    rows = read_or_set_aside(path, json.loads)
    if not rows:
        rows = hub.tensor_headers(source, revision)
        write_atomically(path, json.dumps(rows))
    return [Tensor(*row) for row in rows]
