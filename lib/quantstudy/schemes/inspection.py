"""Tables of a scheme's layers, before and after quantizing."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from safetensors import safe_open

from quantstudy.schemes.scheme import Scheme
from quantstudy.units import MB


def planned_layers(scheme: Scheme) -> pd.DataFrame:
    """The model's linear layers that can be quantized, with those of all its blocks taken together."""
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
    """Yields each tensor's name, dtype, number of values and size in MB, without reading its values."""
    for path in sorted(folder.glob("[!.]*.safetensors")):
        with safe_open(path, framework="numpy") as file:
            for name in file.offset_keys():
                tensor = file.get_slice(name)
                values = math.prod(tensor.get_shape())
                dtype = tensor.get_dtype()
                yield re.sub(r"\.\d+\.", ".*.", name), dtype, values, values * _bits(dtype) / 8 / MB


def _bits(dtype: str) -> int:
    """The width of a safetensors dtype, which is in its name, as in BF16 and F8_E4M3. BOOL takes a byte."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8
