"""Serving packed 4-bit weights (AWQ, GPTQ, W4A16) through PyTorch's int4 matmul, where vLLM has no kernel on x86-64.

Without AVX-512, vLLM picks a kernel for linear layers that its library lacks, and crashes at the first request. Without
AMX it has none for experts, and the model does not load.
"""

from typing import Any

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearLayerConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization.utils import quant_utils, replace_parameter
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

_GROUP_SIZES = (256, 128, 64, 32)  # all that PyTorch takes
_MIDDLE = 8  # PyTorch computes (value - 8) * scale + offset


def _group_size(config: MPLinearLayerConfig) -> int:
    """The group size to give PyTorch, or 0 if none fits.

    A larger group, or a whole row, is cut into equal ones that share its scale.
    """
    whole = config.group_size if config.group_size > 0 else config.partition_weight_shape[0]
    return next((size for size in _GROUP_SIZES if whole % size == 0), 0)


class PyTorchWNA16LinearKernel(CPUWNA16LinearKernel):
    """vLLM's CPU kernel for packed 4-bit weights, with PyTorch's packing and matmul in place of its own."""

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if not _group_size(config):
            return False, "without AVX-512, the group size must be a multiple of 32"
        return super().can_implement(config)

    def _process_gptq_weights_w4a16(self, layer: torch.nn.Module) -> None:
        """Repacks a layer's weights into PyTorch's layout, with a scale and an offset for each group.

        By now every format has its inputs along the first axis, and its outputs along the second.
        """
        packed, scales, zero_points = self._get_weight_params(layer)
        weight_type = self.config.weight_type
        self._size = _group_size(self.config)
        values = unpack_quantized_values_into_int32(packed.data, weight_type, 0).t().contiguous()
        zeros = _MIDDLE if zero_points is None else unpack_quantized_values_into_int32(zero_points.data, weight_type, 1)
        offsets = (_MIDDLE - zeros) * scales.data
        pairs = torch.stack([scales.data, offsets], dim=-1).to(self.config.act_type)
        groups = values.shape[1] // self._size
        pairs = pairs.repeat_interleave(groups // len(pairs), dim=0).contiguous()
        weights = torch.ops.aten._convert_weight_to_int4pack_for_cpu(values, 1)
        replace_parameter(layer, self.w_q_name, torch.nn.Parameter(weights, requires_grad=False))
        replace_parameter(layer, self.w_s_name, torch.nn.Parameter(pairs, requires_grad=False))

    def apply_weights(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        weights, pairs, _ = self._get_weight_params(layer)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        product = torch.ops.aten._weight_int4pack_mm_for_cpu(rows, weights, self._size, pairs)
        product = product.reshape(*x.shape[:-1], product.shape[-1])
        return product if bias is None else product + bias


def install_linear() -> None:
    """Puts this kernel in the place of vLLM's own, among those that vLLM chooses from."""
    kernels = linear._POSSIBLE_KERNELS[PlatformEnum.CPU]
    kernels[kernels.index(CPUWNA16LinearKernel)] = PyTorchWNA16LinearKernel


def _repack(packed: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each expert's weights in PyTorch's layout, and a scale and an offset of 0 for each of its groups."""
    values = (unpack_quantized_values_into_int32(expert, scalar_types.uint4b8, 0) for expert in packed)
    weights = [torch.ops.aten._convert_weight_to_int4pack_for_cpu(expert.t().contiguous(), 1) for expert in values]
    return torch.stack(weights), torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()


def _prepare_layer(
    gate_up: torch.Tensor, down: torch.Tensor, gate_up_scales: torch.Tensor, down_scales: torch.Tensor, **_: Any
) -> tuple[torch.Tensor, ...]:
    """Takes the place of vLLM's repacking, which also returns zero points."""
    gate_up, gate_up_scales = _repack(gate_up, gate_up_scales)
    down, down_scales = _repack(down, down_scales)
    return gate_up, down, gate_up_scales, down_scales, torch.empty(0), torch.empty(0)


def _multiply(rows: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    group_size = rows.shape[1] // len(scales)
    return torch.ops.aten._weight_int4pack_mm_for_cpu(rows, weights, group_size, scales)


# An operator of its own, since torch.compile cannot trace a loop over the experts that were chosen.
@torch.library.custom_op("quantstudy::int4_experts", mutates_args=())
def _run_experts(
    tokens: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor, layer: list[torch.Tensor]
) -> torch.Tensor:
    gate_up, gate_up_scales, down, down_scales = layer
    total = torch.zeros_like(tokens, dtype=torch.float32)
    for expert in choices.unique().tolist():
        rows, ranks = torch.where(choices == expert)
        gate, up = _multiply(tokens[rows], gate_up[expert], gate_up_scales[expert]).chunk(2, dim=1)
        output = _multiply(torch.nn.functional.silu(gate) * up, down[expert], down_scales[expert])
        total.index_add_(0, rows, output.float() * shares[rows, ranks, None])
    return total.to(tokens.dtype)


_run_experts.register_fake(lambda tokens, *_: torch.empty_like(tokens))


class PyTorchInt4Experts(cpu_moe.CPUExpertsInt4):
    """vLLM's CPU experts for packed 4-bit weights, with PyTorch's matmul in place of its own."""

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key in (quant_utils.kInt4Static, quant_utils.kInt4Static32) and activation_key is None

    @staticmethod
    def _supports_routing_method(*_: Any, **__: Any) -> bool:
        return True  # the router has chosen before these run

    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, w1: Any, w2: Any, **step: Any) -> None:
        if step["apply_router_weight_on_input"] or step["expert_map"] is not None:
            raise NotImplementedError("Without AMX, int4 experts take neither weighted inputs nor expert parallelism.")
        layer = [w1, self.w1_scale, w2, self.w2_scale]
        output.copy_(_run_experts(hidden_states, step["topk_ids"], step["topk_weights"], layer))


def install_experts() -> None:
    """Puts these in the place of vLLM's own, which it imports from there when it loads a model."""
    cpu_moe.CPUExpertsInt4 = PyTorchInt4Experts
    cpu_moe.prepare_int4_moe_layer_for_cpu = _prepare_layer
