"""Tables of a scheme's layers, before and after quantizing."""

import json
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from quantstudy.schemes.scheme import Scheme
from quantstudy.units import MB


def planned_layers(scheme: Scheme) -> pd.DataFrame:
    """The model's linear layers, fused as vLLM will serve them."""
    rows = [
        {"layer": linear.name, "count": linear.count, "inputs": linear.inputs, "outputs": linear.outputs}
        | {"million parameters": round(linear.parameters / 1e6, 2)}
        for linear in scheme.source.shape.linears
    ]
    return pd.DataFrame(rows).set_index("layer")


def stored_tensors(folder: Path) -> pd.DataFrame:
    """What a checkpoint's files hold, with the numbered layers taken together."""
    tensors = pd.DataFrame(_headers(folder), columns=["tensor", "dtype", "values", "MB"])
    totals = tensors.groupby(["tensor", "dtype"]).agg(count=("MB", "size"), values=("values", "sum"), MB=("MB", "sum"))
    return totals.round(3)


def _headers(folder: Path) -> Iterator[tuple[str, str, int, float]]:
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            yield re.sub(r"\.\d+\.", ".*.", name), tensor["dtype"], math.prod(tensor["shape"]), (end - start) / MB
