"""Builds vLLM's own model on the meta device, as one worker would, to learn its layers and its cache."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import _config as tracing_config
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends import utils as backends
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

from quantstudy.models.footprint import CacheGroup, Footprint
from quantstudy.vllm_plugin import pretended_gpu

_ENDLESS = 10**9  # tokens, beyond any window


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


def build_model(config: Any) -> torch.nn.Module:
    """The model with no memory behind its weights. It raises what a server's layers would."""
    config.compilation_config.static_forward_context.clear()
    with (
        as_first_worker(config),
        pretended_gpu.making_layers() if pretended_gpu.gpus else contextlib.nullcontext(),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        tracing_config.patch(meta_nonzero_assume_all_nonzero=True),  # for the map of a rank's experts
    ):
        return initialize_model(config)


def never_quantized(model: torch.nn.Module) -> set[str]:
    """The last parts of the names of such linear layers, as vLLM and transformers spell them."""
    fixed: set[str] = set()
    others: set[str] = set()
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase):
            (fixed if layer.quant_config is None else others).add(name.rpartition(".")[2])
    pieces = getattr(model, "packed_modules_mapping", {})
    return {piece for name in fixed - others for piece in pieces.get(name, [name])}


def footprint_of(model: torch.nn.Module, config: Any) -> Footprint:
    """What a device holds, by the steps that the engine takes to lay its cache out."""
    with as_first_worker(config):
        current_platform.update_block_size_for_backend(config)
        register_all_kvcache_specs(config)
        layers = get_kv_cache_spec(config)
        layouts = backends.get_supported_kv_cache_layouts(get_current_attn_backends(config))
        backends.resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], layers.values())
        groups = kv_cache_utils.get_kv_cache_groups(config, dict(layers))
    attending = [spec for spec in layers.values() if isinstance(spec, specs.AttentionSpec)]
    growing = [spec for spec in attending if _cache_group(spec, config).most_blocks is None]
    stages = config.parallel_config.pipeline_parallel_size
    return Footprint(
        parameters=sum(weight.numel() for weight in model.parameters()) // stages,
        block_bytes=kv_cache_utils._pool_bytes_per_block(config, groups) // stages,
        groups=[_cache_group(group.kv_cache_spec, config) for group in groups],
        kv_layers=len(attending),
        kv_bytes_per_token=sum(spec.real_page_size_bytes // spec.block_size for spec in growing) // stages,
        kv_cache_dtype=config.cache_config.cache_dtype,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        most_requests=config.scheduler_config.max_num_seqs,
    )


def _cache_group(spec: Any, config: Any) -> CacheGroup:
    def blocks_for(tokens: int) -> int:
        with mock.patch.object(config.model_config, "max_model_len", tokens):
            return math.ceil(spec.max_memory_usage_bytes(config) / spec.page_size_bytes)

    most = blocks_for(_ENDLESS)
    return CacheGroup(
        block_tokens=spec.block_size,
        spare_blocks=blocks_for(1) - 1,
        most_blocks=most if most == blocks_for(2 * _ENDLESS) else None,
        is_recurrent=any(isinstance(layer, specs.MambaSpec) for layer in specs.iter_layer_specs(spec)),
    )
