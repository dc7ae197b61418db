"""bitsandbytes schemes. A recipe holds the arguments of transformers' `BitsAndBytesConfig`."""

from typing import Any

from quantstudy.schemes.loading import layers_to_leave
from quantstudy.schemes.weights import Weights


def saving_config(weights: Weights) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(**(weights.recipe or {}), llm_int8_skip_modules=layers_to_leave(weights))
