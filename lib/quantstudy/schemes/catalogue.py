"""Every scheme that quantstudy can make, and what each needs. docs/schemes.md is the same list for users."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from quantstudy.schemes import bitsandbytes, llm_compressor, torchao
from quantstudy.schemes.scheme import Library, Target

Making = Literal["on-the-fly", "checkpoint"]

EITHER: tuple[Making, ...] = ("on-the-fly", "checkpoint")
SAVED: tuple[Making, ...] = ("checkpoint",)
GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class Method:
    summary: str
    library: Library
    bits: float  # for each weight, without the scales of its group
    recipe: Callable[[Target], dict[str, Any]]
    cpu_loads: tuple[Making, ...] = SAVED  # the first is the default; none if a CPU cannot run it
    gpu_loads: tuple[Making, ...] = SAVED
    grouped: bool = False
    calibrated: bool = False
    min_capability: tuple[int, int] = (7, 5)
    needs_bfloat16_on_gpu: bool = False
    weight_only_below: tuple[int, int] | None = None  # on older GPUs its activations stay in 16 bits
    online_quantization: str | None = None  # vLLM's own name for making it on the fly


CATALOGUE: dict[str, Method] = {
    "int8wo": Method("torchao int8 weights", "torchao", 8, torchao.int8_weights, EITHER, EITHER),
    "int4wo": Method(
        "torchao int4 weights",
        "torchao",
        4,
        torchao.int4_weights,
        cpu_loads=("on-the-fly",),  # safetensors cannot hold the CPU's packing
        gpu_loads=EITHER,
        grouped=True,
        min_capability=(8, 0),
        needs_bfloat16_on_gpu=True,
    ),
    "int8dq": Method(
        "torchao int8 weights, dynamic int8 activations", "torchao", 8, torchao.int8_dynamic, EITHER, EITHER
    ),
    "float8wo": Method(
        "torchao float8 weights", "torchao", 8, torchao.float8_weights, EITHER, EITHER, min_capability=(8, 9)
    ),
    "float8dq": Method(
        "torchao float8 weights, dynamic float8 activations",
        "torchao",
        8,
        torchao.float8_dynamic,
        cpu_loads=(),
        gpu_loads=EITHER,
        min_capability=(8, 9),
        needs_bfloat16_on_gpu=True,
    ),
    "awq": Method("AWQ int4 weights", "llmcompressor", 4, llm_compressor.awq, grouped=True, calibrated=True),
    "gptq": Method("GPTQ int4 weights", "llmcompressor", 4, llm_compressor.gptq, grouped=True, calibrated=True),
    "w4a16": Method("int4 weights rounded to nearest", "llmcompressor", 4, llm_compressor.w4a16, grouped=True),
    "w8a8": Method("int8 weights, dynamic int8 activations", "llmcompressor", 8, llm_compressor.w8a8),
    "fp8": Method(
        "FP8 weights, dynamic FP8 activations",
        "llmcompressor",
        8,
        llm_compressor.fp8,
        gpu_loads=("checkpoint", "on-the-fly"),
        weight_only_below=(8, 9),
        online_quantization="fp8_per_channel",
    ),
    "bnb-nf4": Method("bitsandbytes NF4 weights", "bitsandbytes", 4.5, bitsandbytes.nf4, EITHER, EITHER),
    "bnb-int8": Method("bitsandbytes LLM.int8", "bitsandbytes", 8, bitsandbytes.int8),
}

ALIASES = {"float8": "float8dq", "nf4": "bnb-nf4"}
KV_FP8 = "kv-fp8"


def split_name(name: str) -> tuple[str, int | None]:
    """`awq-128` is `awq` with a group size of 128."""
    sized = re.fullmatch(r"(.+)-(\d{1,6})", name)
    if sized and sized[1] in CATALOGUE:
        return sized[1], int(sized[2])
    return ALIASES.get(name, name), None
