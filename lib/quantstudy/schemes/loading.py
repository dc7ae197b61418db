"""Loading the source model with transformers, in the quantizing process."""

from typing import Any

from quantstudy.schemes.layers import ROUTERS, VISION_PARTS, has_part, in_both_spellings
from quantstudy.schemes.weights import Weights


def load_model(weights: Weights, quantization_config: Any) -> Any:
    """Loads the model, quantizing each layer as it arrives on its device, so GPUs need room only for the result."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        weights.source.folder,
        dtype=weights.dtype,
        quantization_config=quantization_config,
        device_map="auto" if torch.cuda.is_available() else "cpu",
        trust_remote_code=weights.trust_remote_code,
    )


def layers_to_leave(weights: Weights) -> list[str]:
    """The layers that stay unquantized, by their full names: the one form that transformers and vLLM match alike."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(weights.source.folder, trust_remote_code=weights.trust_remote_code)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=weights.trust_remote_code)
    parts = ["lm_head", *ROUTERS, *VISION_PARTS, *in_both_spellings(weights.ignore)]
    leaves = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    return in_both_spellings([name for name in leaves if has_part(name, parts)])
