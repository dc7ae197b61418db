"""The stand-in for vLLM's int4 kernel, against plain arithmetic. It is PyTorch's, so it runs on any processor."""

import pytest

INPUTS, OUTPUTS = 192, 64


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("group_size", [32, 96, -1])
def test_it_multiplies_by_the_weights_that_were_packed(group_size, has_zero_points, dtype):
    import torch
    from quantstudy.vllm_plugin.int4_kernel import PyTorchWNA16LinearKernel
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig
    from vllm.model_executor.layers.quantization.utils.quant_utils import pack_quantized_values_into_int32
    from vllm.scalar_type import scalar_types

    def parameter(tensor, **layout):
        made = torch.nn.Parameter(tensor, requires_grad=False)
        vars(made).update(layout)
        return made

    torch.manual_seed(0)
    dtype, kind = getattr(torch, dtype), scalar_types.uint4 if has_zero_points else scalar_types.uint4b8
    groups = INPUTS // group_size if group_size > 0 else 1
    values = torch.randint(16, (OUTPUTS, INPUTS), dtype=torch.int32)
    zeros = torch.randint(16, (OUTPUTS, groups), dtype=torch.int32) if has_zero_points else torch.tensor([[8] * groups])
    scales = (torch.rand(OUTPUTS, groups) / 50).to(dtype)
    layer = torch.nn.Module()  # as compressed-tensors lays it out
    layer.weight = parameter(pack_quantized_values_into_int32(values, kind, 1), input_dim=1, packed_dim=1)
    layer.scale = parameter(scales, output_dim=0)
    if has_zero_points:
        layer.zero = parameter(pack_quantized_values_into_int32(zeros, kind, 0), output_dim=0)
    config = MPLinearLayerConfig((INPUTS, OUTPUTS), (INPUTS, OUTPUTS), kind, dtype, group_size, has_zero_points)
    kernel = PyTorchWNA16LinearKernel(config, "weight", "scale", "zero")
    kernel._process_gptq_weights_w4a8 = kernel._process_gptq_weights_w4a16  # which vLLM would choose with AMX
    kernel.process_weights_after_loading(layer)

    x, bias = torch.randn(5, INPUTS).to(dtype), torch.randn(OUTPUTS).to(dtype)
    weights = (values.view(OUTPUTS, groups, -1) - zeros[..., None]) * scales.float()[..., None]
    expected = x.float() @ weights.view(OUTPUTS, INPUTS).T + bias
    error = (kernel.apply_weights(layer, x, bias) - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 0.01)
