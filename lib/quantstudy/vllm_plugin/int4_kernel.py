"""4-bit packed weights (AWQ, GPTQ, W4A16) on x86-64 without AVX-512, through PyTorch's own int4 matmul.

vLLM picks its kernel for these on any CPU, but its AVX2 library is built without it, so the first request would crash.
"""

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearLayerConfig
from vllm.model_executor.layers.quantization.utils import replace_parameter
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum

_GROUP_SIZES = (256, 128, 64, 32)  # all that PyTorch takes
_MIDDLE = 8  # PyTorch computes (value - 8) * scale + offset


def _group_size(config: MPLinearLayerConfig) -> int:
    """The group size to give PyTorch, or 0 if none fits.

    A larger group, or a whole row, is cut into equal ones that share its scale.
    """
    own = config.group_size if config.group_size > 0 else config.partition_weight_shape[0]
    return next((size for size in _GROUP_SIZES if own % size == 0), 0)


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


def install() -> None:
    """Puts this kernel in the place of vLLM's own, among those that vLLM chooses from."""
    kernels = linear._POSSIBLE_KERNELS[PlatformEnum.CPU]
    kernels[kernels.index(CPUWNA16LinearKernel)] = PyTorchWNA16LinearKernel
