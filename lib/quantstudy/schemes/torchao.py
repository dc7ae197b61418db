"""torchao schemes. A recipe is a config as `config_to_dict` writes it, so that planning need not import torch."""

import json
from pathlib import Path
from typing import Any

from quantstudy.schemes.loading import layers_to_leave, load_model
from quantstudy.schemes.scheme import ROUTERS, Scheme, Target, in_both_spellings


def _config(name: str, version: int = 2, **data: Any) -> dict[str, Any]:
    return {"_type": name, "_version": version, "_data": data}


def int8_weights(target: Target) -> dict[str, Any]:
    return _config("Int8WeightOnlyConfig")


def int8_dynamic(target: Target) -> dict[str, Any]:
    return _config("Int8DynamicActivationInt8WeightConfig")


def int4_weights(target: Target) -> dict[str, Any]:
    if not target.on_gpu:
        return _config("PrototypeInt4WeightOnlyConfig", version=1, group_size=target.group_size)
    # The default packing needs one more library, whose kernels are for Hopper alone. This one is part of PyTorch.
    return _config("Int4WeightOnlyConfig", group_size=target.group_size, int4_packing_format="tile_packed_to_4d")


def float8_weights(target: Target) -> dict[str, Any]:
    return _config("Float8WeightOnlyConfig")


def float8_dynamic(target: Target) -> dict[str, Any]:
    return _config("Float8DynamicActivationFloat8WeightConfig", granularity=_config("PerRow", version=1))


def on_the_fly_args(scheme: Scheme) -> dict[str, Any]:
    """The config goes inline: vLLM's compile cache would key on a file's path and miss a change to its content."""
    config = scheme.recipe
    if left := in_both_spellings(scheme.ignore) + (list(ROUTERS) if scheme.source.shape.has_experts else []):
        config = _config("FqnToConfig", version=1, module_fqn_to_config={"_default": config} | dict.fromkeys(left))
    return {"quantization": "torchao", "hf_overrides": {"quantization_config_dict_json": json.dumps(config)}}


def write_checkpoint(scheme: Scheme, folder: Path) -> None:
    from torchao.core.config import config_from_dict
    from transformers import TorchAoConfig

    config = TorchAoConfig(config_from_dict(scheme.recipe), modules_to_not_convert=layers_to_leave(scheme))
    load_model(scheme, config).save_pretrained(folder)
