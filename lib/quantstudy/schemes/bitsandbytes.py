"""bitsandbytes schemes. A recipe holds the arguments of transformers' `BitsAndBytesConfig`."""

from pathlib import Path
from typing import Any

from quantstudy.schemes.loading import layers_to_leave, load_model
from quantstudy.schemes.scheme import Scheme, Target


def nf4(target: Target) -> dict[str, Any]:
    """The same settings that vLLM uses on the fly, so the two loads hold the same weights."""
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": target.dtype,
    }


def int8(target: Target) -> dict[str, Any]:
    return {"load_in_8bit": True}


def on_the_fly_args(scheme: Scheme) -> dict[str, Any]:
    return {"quantization": "bitsandbytes"}


def write_checkpoint(scheme: Scheme, folder: Path) -> None:
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**(scheme.recipe or {}), llm_int8_skip_modules=layers_to_leave(scheme))
    load_model(scheme, config).save_pretrained(folder)
