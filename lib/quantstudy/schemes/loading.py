"""Loading the source model with transformers, in the quantizing process."""

from typing import Any

from quantstudy.schemes.scheme import ROUTERS, VISION_PARTS, Scheme, has_part, in_both_spellings


def load_model(scheme: Scheme, quantization_config: Any) -> Any:
    """transformers quantizes each layer as it arrives on its device, so the GPUs need room only for the result."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        scheme.source.folder,
        dtype=scheme.dtype,
        quantization_config=quantization_config,
        device_map="auto" if torch.cuda.is_available() else "cpu",
        trust_remote_code=scheme.trust_remote_code,
    )


def layers_to_leave(scheme: Scheme) -> list[str]:
    """Full names, the one form that transformers and vLLM match alike."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(scheme.source.folder, trust_remote_code=scheme.trust_remote_code)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=scheme.trust_remote_code)
    parts = ["lm_head", *ROUTERS, *VISION_PARTS, *in_both_spellings(scheme.ignore)]
    leaves = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    return in_both_spellings([name for name in leaves if has_part(name, parts)])
