"""vLLM's own model and loader in the test's process, without an engine."""

import torch
from quantstudy.vllm_plugin import dry_run, meta_engine
from quantstudy.vllm_plugin.patches import allow_torchao_cpu_int4
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype


def load(command):
    """The model as the server would hold it, but for the repacking that CPU kernels do to plain weights."""
    allow_torchao_cpu_int4()
    config = dry_run.engine_config(command)
    with meta_engine.as_first_worker(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        model = initialize_model(config)
        for weight in model.parameters():
            if type(weight.data) is torch.Tensor and weight.is_floating_point():
                weight.fill_(torch.nan)  # so that one which is not loaded cannot pass by chance
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        for layer in model.modules():
            if type(getattr(layer, "quant_method", None)).__name__ == "TorchAOLinearMethod":
                layer.quant_method.process_weights_after_loading(layer)
    return model


def pieces_of(name, reference):
    """The modules of transformers' model that vLLM holds in its module of this name."""
    parent, _, last = name.rpartition(".")
    pieces = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}.get(last, [last])
    return [reference.get_submodule(f"{parent}.{piece}".lstrip(".")) for piece in pieces]
