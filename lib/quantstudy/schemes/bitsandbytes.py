"""bitsandbytes schemes. A recipe holds the arguments of transformers' `BitsAndBytesConfig`."""

from pathlib import Path
from typing import Any

from quantstudy.schemes.loading import layers_to_leave, load_model
from quantstudy.schemes.weights import Weights


def on_the_fly_args(weights: Weights) -> dict[str, Any]:
    return {"quantization": "bitsandbytes"}


def write_checkpoint(weights: Weights, folder: Path) -> None:
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**(weights.recipe or {}), llm_int8_skip_modules=layers_to_leave(weights))
    load_model(weights, config).save_pretrained(folder)
