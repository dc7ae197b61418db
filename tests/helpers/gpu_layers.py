"""Builds checkpoints' layers with vLLM's own code on pretended GPUs: python gpu_layers.py CASES.json ANSWERS.json

It needs a process of its own, because vLLM settles on a platform once, on import.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from quantstudy.hardware import Gpu
from quantstudy.vllm_plugin import dry_run, pretended_gpu


def build(case):
    pretended_gpu.choose([Gpu.model_validate(case["gpu"])])
    from quantstudy.vllm_plugin import layers, meta_engine
    from vllm import _custom_ops
    from vllm.model_executor.kernels.linear.mixed_precision import humming

    with (  # what the build for GPUs would answer
        mock.patch.object(humming, "has_humming", lambda: True),
        mock.patch.object(_custom_ops, "cutlass_scaled_mm_supports_fp4", lambda capability: capability >= 100),
    ):
        model = meta_engine.build_model(dry_run.engine_config(case["command"]))
    described = list(layers.describe_layers(model, is_quantized=True))
    return {"layers": described, "weight_bytes": sum(weight.nbytes for weight in model.parameters())}


if __name__ == "__main__":
    pretended_gpu.install()
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: build(case) for name, case in cases.items()}))
