"""Tables of a scheme's layers, before and after quantizing."""

import math
import re
from pathlib import Path

import pandas as pd

from quantstudy.models.weight_files import tensors_in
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
    stored = [tensor for path in sorted(folder.glob("[!.]*.safetensors")) for tensor in tensors_in(path)]
    rows = [(re.sub(r"\.\d+\.", ".*.", name), dtype, math.prod(shape)) for name, _, dtype, shape in stored]
    tensors = pd.DataFrame(rows, columns=["tensor", "dtype", "values"])
    bits = tensors["dtype"].str.extract(r"(\d+)")[0].fillna(8).astype(int)  # as in BF16 and F8_E4M3; BOOL takes a byte
    tensors["MB"] = tensors["values"] * bits / 8 / MB
    totals = tensors.groupby(["tensor", "dtype"]).agg(count=("MB", "size"), values=("values", "sum"), MB=("MB", "sum"))
    return totals.round(3)
