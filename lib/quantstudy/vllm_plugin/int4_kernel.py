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
    """A larger group, or a whole row, is cut into equal ones that share its scale. 0 if it cannot be."""
    own = config.group_size if config.group_size > 0 else config.partition_weight_shape[0]
    return next((size for size in _GROUP_SIZES if own % size == 0), 0)


class PyTorchWNA16LinearKernel(CPUWNA16LinearKernel):
    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if not _group_size(config):
            return False, "without AVX-512, the group size must be a multiple of 32"
        return super().can_implement(config)

    def _process_gptq_weights_w4a16(self, layer: torch.nn.Module) -> None:
        """By now every format has its inputs along the first axis, and its outputs along the second."""
        packed, scales, zero_points = self._get_weight_params(layer)
        kind, self._size = self.config.weight_type, _group_size(self.config)
        values = unpack_quantized_values_into_int32(packed.data, kind, 0).t().contiguous()
        zeros = _MIDDLE if zero_points is None else unpack_quantized_values_into_int32(zero_points.data, kind, 1)
        pairs = torch.stack([scales.data, (_MIDDLE - zeros) * scales.data], dim=-1).to(self.config.act_type)
        pairs = pairs.repeat_interleave(values.shape[1] // self._size // len(pairs), dim=0)
        for name, tensor in [
            (self.w_q_name, torch.ops.aten._convert_weight_to_int4pack_for_cpu(values, 1)),
            (self.w_s_name, pairs.contiguous()),
        ]:
            replace_parameter(layer, name, torch.nn.Parameter(tensor, requires_grad=False))

    def apply_weights(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        weights, pairs, _ = self._get_weight_params(layer)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        product = torch.ops.aten._weight_int4pack_mm_for_cpu(rows, weights, self._size, pairs)
        product = product.reshape(*x.shape[:-1], product.shape[-1])
        return product if bias is None else product + bias


def install() -> None:
    kernels = linear._POSSIBLE_KERNELS[PlatformEnum.CPU]
    kernels[kernels.index(CPUWNA16LinearKernel)] = PyTorchWNA16LinearKernel
