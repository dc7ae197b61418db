"""What a device's cache would hold, by the steps that vLLM's engine takes to lay it out."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.attention.backends import utils as backends
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from quantstudy.models.footprint import CacheGroup, Footprint
from quantstudy.vllm_plugin.meta_engine import as_first_worker, build_draft

_ENDLESS = 10**9  # tokens, beyond any window


class _Layers(NamedTuple):
    """Layers that take blocks together."""

    specs: list[Any]
    block_tokens: int
    most_blocks: Callable[[], int]  # for a request of the config's `max_model_len`


def has_cache_planning() -> bool:
    """Whether this vLLM keeps a layer's policy for blocks apart from its spec, as releases after 0.32 came to."""
    return bool(find_spec("vllm.v1.core.kv_cache_planning"))


def footprint_of(model: torch.nn.Module, config: Any) -> Footprint:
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
        kv_layers=len(attending),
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
    speculation = config.speculative_config
    if not speculation or speculation.draft_model_config in (None, config.model_config):  # as with n-grams
        return 0
    draft = build_draft(config)
    shared = () if speculation.method == "draft_model" else ("embed_tokens", "lm_head")  # a head uses the model's
    return sum(weight.nbytes for name, weight in draft.named_parameters() if not any(part in name for part in shared))


def _allows_whole_graphs(config: Any, spec: Any) -> bool:
    if not current_platform.is_cuda():
        return True
    layers = [layer for layer in config.compilation_config.static_forward_context.values() if hasattr(layer, "impl")]
    builders = {layer.get_attn_backend().get_builder_cls() for layer in layers}
    return all(builder.get_cudagraph_support(config, spec).name != "NEVER" for builder in builders)


def _choose_layout(config: Any, layers: dict[str, Any]) -> None:
    layouts = backends.get_supported_kv_cache_layouts(get_current_attn_backends(config))
    backends.resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], list(layers.values()))


def _lay_out_by_specs(config: Any) -> tuple[int, list[_Layers]]:
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    def layers_of(group: Any) -> _Layers:
        spec = group.kv_cache_spec
        own = [layers[name] for name in group.layer_names]
        return _Layers(
            own, spec.block_size, lambda: math.ceil(spec.max_memory_usage_bytes(config) / spec.page_size_bytes)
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
        own = [layers[name].spec for name in group.layer_names]
        return _Layers(own, group.block_size, lambda: group.max_allocated_blocks_per_request(config))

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
