"""Builds vLLM's own model on the meta device, as one worker would, to learn its layers and the layout of its cache."""

import contextlib
import copy
import math
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.experimental import _config as tracing_config
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.worker import workspace

from quantstudy.models.shape import CacheGroup, Footprint, Table
from quantstudy.vllm_plugin import pretended_gpu

_ENDLESS = 10**9  # tokens, beyond any window


class NoQuantization(QuantizationConfig):
    """A config that quantizes nothing, and so needs no kernel. A layer that is not handed it is never quantized."""

    def __init__(self) -> None:
        super().__init__()
        self.tables: list[Table] = []  # that the model has handed it

    def get_name(self) -> Any:
        return "none"

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, VocabParallelEmbedding):
            self.tables.append("head" if isinstance(layer, ParallelLMHead) else "embeddings")
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


# vLLM calls the other abstract methods only while it reads a config from a checkpoint.
NoQuantization.__abstractmethods__ = frozenset()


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
    # What vLLM notes for reloading weights takes longer than the building itself.
    with _on_meta_device(config), mock.patch.object(utils, "record_metadata_for_reloading", create=True):
        return utils.initialize_model(config)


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


class _Layers(NamedTuple):
    """Layers that take blocks together."""

    specs: list[Any]
    block_tokens: int
    most_blocks: Callable[[], int]  # for a request of the config's `max_model_len`


def has_cache_planning() -> bool:
    """Whether this vLLM keeps a layer's policy for blocks apart from its spec, as releases after 0.32 came to."""
    return bool(find_spec("vllm.v1.core.kv_cache_planning"))


def footprint_of(model: torch.nn.Module, config: Any) -> Footprint:
    """Finds what a device's cache would hold, by the steps that vLLM's engine takes to lay it out."""
    draft_bytes = _draft_bytes(config)  # first, as a draft's attention takes its share of the cache
    lora = config.lora_config
    with as_first_worker(config):
        current_platform.update_block_size_for_backend(config)
        block_bytes, grouped = _lay_out_by_planning(config) if has_cache_planning() else _lay_out_by_specs(config)
    groups = [_cache_group(layers, config) for layers in grouped]
    attending = [
        (spec, group)
        for layers, group in zip(grouped, groups, strict=True)
        for spec in layers.specs
        if isinstance(spec, AttentionSpec)
    ]
    growing = [spec for spec, group in attending if group.most_blocks is None]
    stages = config.parallel_config.pipeline_parallel_size
    return Footprint(
        parameters=sum(weight.numel() for weight in model.parameters()) // stages,
        block_bytes=block_bytes // stages,
        groups=groups,
        kv_bytes_per_token=sum(spec.real_page_size_bytes // spec.block_size for spec in growing) // stages,
        kv_cache_dtype=config.cache_config.cache_dtype,
        memory_share=config.cache_config.gpu_memory_utilization,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        most_requests=config.scheduler_config.max_num_seqs,
        draft_bytes=draft_bytes,
        lora_ranks=lora.max_loras * lora.max_lora_rank if lora else 0,
        allows_whole_graphs=_allows_whole_graphs(config, attending[0][0]) if attending else True,
    )


def _draft_bytes(config: Any) -> int:
    """Builds and weighs the draft. A whole draft model has a config of its own, and a head has the model's."""
    speculation = config.speculative_config
    if not speculation or speculation.draft_model_config in (None, config.model_config):  # as with n-grams
        return 0
    is_whole = speculation.method == "draft_model"
    draft_config = copy.copy(config)
    if is_whole:
        draft_config.model_config = speculation.draft_model_config
    with _on_meta_device(draft_config):
        draft = utils.initialize_model(draft_config, model_config=speculation.draft_model_config, prefix="draft_model")
    shared = () if is_whole else ("embed_tokens", "lm_head")  # a head uses the model's
    return sum(weight.nbytes for name, weight in draft.named_parameters() if not any(part in name for part in shared))


def _allows_whole_graphs(config: Any, spec: Any) -> bool:
    if not current_platform.is_cuda():
        return True
    layers = [layer for layer in config.compilation_config.static_forward_context.values() if hasattr(layer, "impl")]
    builders = {layer.get_attn_backend().get_builder_cls() for layer in layers}
    return all(builder.get_cudagraph_support(config, spec).name != "NEVER" for builder in builders)


def _choose_layout(config: Any, layers: dict[str, Any]) -> None:
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.v1.attention.backends import utils as backends

    layouts = backends.get_supported_kv_cache_layouts(get_current_attn_backends(config))
    backends.resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], list(layers.values()))


def _lay_out_by_specs(config: Any) -> tuple[int, list[_Layers]]:
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    def layers_of(group: Any) -> _Layers:
        spec = group.kv_cache_spec
        specs = [layers[name] for name in group.layer_names]
        return _Layers(
            specs, spec.block_size, lambda: math.ceil(spec.max_memory_usage_bytes(config) / spec.page_size_bytes)
        )

    register_all_kvcache_specs(config)
    layers = get_kv_cache_spec(config)
    _choose_layout(config, layers)
    groups = kv_cache_utils.get_kv_cache_groups(config, dict(layers))
    return kv_cache_utils._pool_bytes_per_block(config, groups), list(map(layers_of, groups))


def _lay_out_by_planning(config: Any) -> tuple[int, list[_Layers]]:
    from vllm.v1.core import kv_cache_planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    def layers_of(group: Any) -> _Layers:
        specs = [layers[name].spec for name in group.layer_names]
        return _Layers(specs, group.block_size, lambda: group.max_allocated_blocks_per_request(config))

    if state_tokens := kv_cache_planning.resolve_mamba_block_size(config, [get_kv_cache_layer_configs(config)]):
        config.cache_config.mamba_block_size = state_tokens
    layers = get_kv_cache_layer_configs(config)
    _choose_layout(config, layers)
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [dict(layers)])
    return kv_cache_planning._pool_bytes_per_block(config, groups), list(map(layers_of, groups))


def _cache_group(layers: _Layers, config: Any) -> CacheGroup:
    def blocks_for(tokens: int) -> int:
        with mock.patch.object(config.model_config, "max_model_len", tokens):
            return layers.most_blocks()

    most = blocks_for(_ENDLESS)
    return CacheGroup(
        block_tokens=layers.block_tokens,
        spare_blocks=blocks_for(1) - 1,
        most_blocks=most if most == blocks_for(2 * _ENDLESS) else None,
        is_recurrent=any(isinstance(spec, MambaSpec) for spec in layers.specs),
    )
