"""Builds vLLM's own model on the meta device, as one worker would, to learn its layers."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import _config as tracing_config
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from quantstudy.vllm_plugin import pretended_gpu


class NoQuantization(QuantizationConfig):
    """A config that quantizes nothing, and so needs no kernel. A layer that is not handed it is never quantized."""

    def get_name(self) -> Any:
        return "none"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NoQuantization":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _first_rank_of(size: int) -> Any:
    """A process group that has a size and no connections."""
    group = parallel_state.GroupCoordinator.__new__(parallel_state.GroupCoordinator)
    vars(group).update(world_size=size, ranks=list(range(size)), rank=0, local_rank=0, rank_in_group=0)
    vars(group).update(device=torch.device("meta"), device_group=mock.Mock(size=lambda: size, rank=lambda: 0))
    vars(group).update(cpu_group=None, device_communicator=None, unique_name="meta")
    return group


@contextlib.contextmanager
def as_first_worker(config: Any) -> Iterator[None]:
    """One rank of the tensor parallelism, with the layers of all the pipeline's stages."""
    tensor = config.parallel_config.tensor_parallel_size
    data = config.parallel_config.data_parallel_size
    sizes = {"_WORLD": tensor * data, "_EP": tensor * data, "_TP": tensor, "_ETP": tensor, "_DP": data}
    sizes |= {"_PP": 1, "_PCP": 1, "_DCP": 1}
    groups = {name: _first_rank_of(size) for name, size in sizes.items()}
    with mock.patch.multiple(parallel_state, create=True, **groups), set_current_vllm_config(config):
        yield


@contextlib.contextmanager
def _on_meta_device(config: Any) -> Iterator[None]:
    if not workspace.is_workspace_manager_initialized():  # some layers reserve scratch memory as they are built
        workspace.init_workspace_manager(torch.device("meta"))
    with (
        as_first_worker(config),
        pretended_gpu.without_kernels(),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        tracing_config.patch(meta_nonzero_assume_all_nonzero=True),  # for the map of a rank's experts
    ):
        yield


def build_model(config: Any) -> torch.nn.Module:
    """The model with no memory behind its weights. It raises what a server's layers would."""
    config.compilation_config.static_forward_context.clear()
    with _on_meta_device(config):
        return initialize_model(config)


def build_draft(config: Any) -> torch.nn.Module:
    """After the model itself. A whole draft model is built from a config of its own, and a head from the model's."""
    draft = config.speculative_config.draft_model_config
    own = copy.copy(config)
    if config.speculative_config.method == "draft_model":
        own.model_config = draft
    with _on_meta_device(own):
        return initialize_model(own, model_config=draft, prefix="draft_model")


def fault_in_loading(model: Any, config: Any, tensors: dict[str, torch.Tensor]) -> str | None:
    """What vLLM's loader makes of these tensors, with the strictest of its checks that nothing is missing."""
    in_hand: list[str] = []

    def one_by_one() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors.items():
            in_hand[:] = [f"its tensor {name}"]
            yield name, tensor
        in_hand.clear()

    with as_first_worker(config), pretended_gpu.without_kernels():
        try:
            loaded = model.load_weights(one_by_one())
        except (ValueError, LookupError, AssertionError, AttributeError) as error:  # others come of the meta device
            return f"vLLM cannot load {next(iter(in_hand), 'it')} ({type(error).__name__}: {str(error)[:160]})."
    try:
        DefaultModelLoader(config.load_config).track_weights_loading(model, loaded, quantized=True)
    except ValueError as error:
        missing = re.findall(r"'(.+?)'", str(error))
        return f"Its files have nothing that vLLM loads into {min(missing)}."
    return None


def linear_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LinearBase)}


def never_quantized(model: torch.nn.Module) -> set[str]:
    """The last parts of the names of such linear layers, as vLLM and transformers spell them."""
    fixed: set[str] = set()
    others: set[str] = set()
    for name, layer in linear_layers(model).items():
        (fixed if layer.quant_config is None else others).add(name.rpartition(".")[2])
    pieces = getattr(model, "packed_modules_mapping", {})
    return {piece for name in fixed - others for piece in pieces.get(name, [name])}
