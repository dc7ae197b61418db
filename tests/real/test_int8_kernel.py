"""The plan's warning about `w8a8` without VNNI is true of the pinned vLLM."""

import pytest
import torch
from quantstudy.hardware import detect_machine


@pytest.mark.skipif(not detect_machine().lacks_vnni, reason="only a processor without VNNI gets the warning")
@pytest.mark.parametrize(("largest_weight", "is_exact"), [(63, True), (127, False)])
def test_vllms_int8_product_overflows_on_weights_of_eight_bits(largest_weight, is_exact):
    from vllm import _custom_ops

    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(-largest_weight, largest_weight + 1, (64, 576), dtype=torch.int8, generator=generator)
    rows = torch.randint(-127, 128, (32, 576), dtype=torch.int8, generator=generator)
    scales = torch.ones(64, 1)  # the kernel keeps only a pointer to them
    kernel = _custom_ops.create_onednn_scaled_mm(weights.t(), scales, torch.float32, True, False)
    product = _custom_ops.onednn_scaled_mm(kernel, rows, torch.empty(32, 64), torch.ones(32, 1), None, None, None)
    assert torch.equal(product.double(), rows.double() @ weights.double().T) == is_exact
