"""Loading the source model with transformers, in the quantizing process."""

from pathlib import Path
from typing import Any

from quantstudy.schemes.layers import ROUTERS, VISION_PARTS, has_part, in_both_spellings
from quantstudy.schemes.weights import Weights


def model_class(folder: Path, trust_remote_code: bool) -> Any:
    """The class that loads the whole checkpoint. A multimodal one keeps its wrapper, which is how vLLM knows it."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def empty_model(folder: Path, trust_remote_code: bool) -> Any:
    """The model on the meta device, with no memory behind its weights."""
    import torch
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        return model_class(folder, trust_remote_code).from_config(config, trust_remote_code=trust_remote_code)


def load_model(weights: Weights, quantization_config: Any) -> Any:
    """Loads the model, quantizing each layer as it arrives on its device, so GPUs need room only for the result."""
    import torch

    device_map = "auto" if torch.cuda.is_available() else "cpu"
    return load_whole(weights, dtype=weights.dtype, quantization_config=quantization_config, device_map=device_map)


def strict_loader(weights: Weights) -> Any:
    """The model's class, which fails where transformers would fill at random what the files lack, and only log that."""
    loader = model_class(weights.source.folder, weights.trust_remote_code)

    def from_pretrained(_: Any, folder: Path, **options: Any) -> Any:
        model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"The files of {weights.source.source} lack {len(missing)} weights, such as {missing[0]}")
        return model

    return type(loader.__name__, (loader,), {"from_pretrained": classmethod(from_pretrained)})


def load_whole(weights: Weights, **options: Any) -> Any:
    trusts = weights.trust_remote_code
    return strict_loader(weights).from_pretrained(weights.source.folder, trust_remote_code=trusts, **options)


def layers_to_leave(weights: Weights) -> list[str]:
    """The layers that stay unquantized, by their full names: the one form that transformers and vLLM match alike."""
    model = empty_model(weights.source.folder, weights.trust_remote_code)
    parts = ["lm_head", *ROUTERS, *VISION_PARTS, *weights.source.shape.fixed_parts, *in_both_spellings(weights.ignore)]
    leaves = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    return in_both_spellings([name for name in leaves if has_part(name, parts)])


def bitsandbytes_config(weights: Weights) -> Any:
    """The recipe of a bitsandbytes scheme holds the arguments of transformers' config for it."""
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(**(weights.recipe or {}), llm_int8_skip_modules=layers_to_leave(weights))
