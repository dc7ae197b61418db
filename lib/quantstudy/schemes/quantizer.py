"""The quantizer is the process that writes one checkpoint into the cache. Two tables show its input and its result."""

import math
import re
import shutil
import time
from pathlib import Path

import pandas as pd

from quantstudy.cache import mark_checkpoint
from quantstudy.models.checkpoint import tensors_in
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.schemes.catalogue import library_of
from quantstudy.schemes.scheme import Scheme, Weights
from quantstudy.units import MB


def write_checkpoint(weights: Weights) -> None:
    """Quantizes the model into the cache. The folder appears whole or not at all."""
    began = time.monotonic()
    from transformers import AutoTokenizer, set_seed

    folder = weights.folder
    workspace = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(workspace, ignore_errors=True)
    partial = workspace / "checkpoint"
    partial.mkdir(parents=True)
    try:
        set_seed(weights.seed)
        library_of(weights).write_checkpoint(weights, partial)
        tokenizer = AutoTokenizer.from_pretrained(weights.source.folder, trust_remote_code=weights.trust_remote_code)
        tokenizer.save_pretrained(partial)
        for path in weights.source.folder.glob("*process*.json"):  # a multimodal model's
            shutil.copyfile(path, partial / path.name)
        mark_checkpoint(partial, time.monotonic() - began)
        partial.rename(folder)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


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


if __name__ == "__main__":
    collect_garbage_rarely()
    write_checkpoint(Weights.model_validate(read_job()))
