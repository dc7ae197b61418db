"""Does each variant of the quick study get a kernel on a GPU that has no CUDA toolkit? No GPU is needed, or used.

Run it under the GPU's lock: `QUANTSTUDY_DEVICE=gpu ./run exec python benchmarks/gpu_kernels.py`. vLLM builds each
variant's layers on a pretended card. A ready-built kernel must be in a library that has code for that card, and
Humming's are built here, with the variables that the plan gives the server.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any
from unittest import mock

from common import options
from quantstudy.config.loader import read_study
from quantstudy.hardware import detect_machine
from quantstudy.paths import READY_STUDIES
from quantstudy.planning.planner import make_plan
from quantstudy.vllm_plugin import dry_run, pretended_gpu

PACKAGES = Path(sysconfig.get_path("purelib"))
LIBRARIES = {
    "unquantized|torchao": "torch/lib/libtorch_cuda.so",
    "bitsandbytes": "bitsandbytes/libbitsandbytes_cuda130.so",
    "Marlin|Machete": "vllm/_C_stable_libtorch.abi3.so",
    "FlashAttention 2": "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so",
    "FlashAttention 3": "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so",
}
# From NVIDIA's data sheets. Humming chooses its tiles by them.
H100 = {"sm_major": 9, "sm_minor": 0, "sm_version": 90, "sm_count": 132, "max_smem_size": 227 * 1024, "name": "H100"}
H100 |= {"max_registers_per_sm": 65536, "max_threads_per_sm": 2048, "l2_cache_size": 50 * 2**20, "index": 0}
H100 |= {
    "memory_bandwidth_gbps": 3350,
    "sm_clock_khz": 1_980_000,
    "is_ppu": False,
    "tensorcore_tops": {"bfloat16": 989},
}


@functools.cache
def architectures_in(library: str) -> set[int]:
    listing = subprocess.check_output([PACKAGES / "triton/backends/nvidia/bin/cuobjdump", "-lelf", PACKAGES / library])
    return {int(number) for number in re.findall(rb"sm_(\d+)", listing)}


def has_code_for(kernel: str, capability: tuple[int, int]) -> bool:
    """Code for a generation runs on its later members."""
    major, minor = capability
    library = next((path for pattern, path in LIBRARIES.items() if re.search(pattern, kernel)), None)
    return bool(library) and any(10 * major <= built <= 10 * major + minor for built in architectures_in(library))


@contextlib.contextmanager
def humming_on_an_h100() -> Any:
    import torch
    from humming import device
    from humming.kernel.humming import HummingKernel

    extension = types.SimpleNamespace(_DeviceInfo=lambda index: types.SimpleNamespace(**H100))
    with (
        mock.patch.object(device, "_get_device_info_extension", lambda: extension),
        mock.patch.object(HummingKernel, "register_kernel", lambda kernel: setattr(kernel, "kernel_id", 0)),
        mock.patch.multiple(torch.cuda, device=lambda index: contextlib.nullcontext(), current_device=lambda: 0),
    ):
        yield


@functools.cache
def build_humming(inputs: int, outputs: int, group_size: int, has_zero_point: bool) -> int:
    """Builds what one layer needs, to repack its weights and to multiply at every batch size. Returns how many."""
    import torch
    from humming.kernel.humming import HummingKernel
    from humming.kernel.repack_weight import RepackWeightKernel
    from humming.transform import prepare_layer_config
    from vllm.model_executor.layers.quantization.utils.humming import get_humming_linear_compute_config
    from vllm.utils.humming import BaseWeightSchema

    stored = {"quant_method": "humming", "dtype": "int4", "group_size": group_size, "has_zero_point": has_zero_point}
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # as vLLM asks
    with humming_on_an_h100():
        RepackWeightKernel(weight_bits=4, activation_bits=16, is_weight_packed=True)
        schema = BaseWeightSchema.from_config(stored)
        config = prepare_layer_config(outputs, inputs, schema, torch_dtype=torch.bfloat16, **padding)
        return 1 + len(HummingKernel.prepare_kernels(config.to_str(), get_humming_linear_compute_config())) // 4


@functools.cache
def build_flash_attention_4(heads: int, kv_heads: int, head_size: int) -> int:
    """For a step that decodes and one that reads a prompt, from a paged cache. Its compiler comes from pip."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    with mock.patch.dict(os.environ, FLASH_ATTENTION_ARCH="sm_100", CUTE_DSL_ARCH="sm_100a"):
        from vllm.vllm_flash_attn.cute.interface import _flash_attn_fwd

        b200 = types.SimpleNamespace(get_device_multiprocessor_count=lambda: 148)
        properties = types.SimpleNamespace(multi_processor_count=148, major=10, minor=0)
        with (
            mock.patch("cutlass.utils.HardwareInfo", lambda: b200),
            mock.patch("torch.cuda.get_device_properties", lambda device=0: properties),
            FakeTensorMode(),
        ):
            for tokens in (1, 512):
                queries = torch.empty(tokens, heads, head_size, dtype=torch.bfloat16, device="cuda")
                cache = torch.empty(64, 16, kv_heads, head_size, dtype=torch.bfloat16, device="cuda")
                shapes = {"cu_seqlens_q": [2], "seqused_k": [1], "page_table": [1, 64]}
                indexes = {name: torch.empty(size, dtype=torch.int32, device="cuda") for name, size in shapes.items()}
                _flash_attn_fwd(queries, cache, cache, max_seqlen_q=tokens, max_seqlen_k=1024, causal=True, **indexes)
    return len(_flash_attn_fwd.compile_cache.cache)


def kernels_of(plan: Any, variant: Any) -> dict[str, Any]:
    """A layer of each shape, by the kernel that vLLM gives it."""
    from quantstudy.inspector.questions import _with_quantization
    from quantstudy.vllm_plugin import layers, meta_engine
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    scheme = plan.scheme(variant.scheme)
    with _with_quantization(str(scheme.source.folder), scheme.weights.reach.config) as folder:
        config = dry_run.engine_config(["vllm", "serve", folder, *variant.command.words[3:]])
        model = meta_engine.build_model(config)
    kernels: dict[str, Any] = {}
    for layer in model.modules():
        if isinstance(layer, layers.LinearBase):
            kernel = layers._kernel(layer)[1] if scheme.weights.load == "checkpoint" else scheme.weights.library
            kernels.setdefault(kernel or "unquantized", {})[layer.input_size, layer.output_size] = layer
    backend = model.model.layers[0].self_attn.attn.get_attn_backend().__name__
    with meta_engine.as_first_worker(config), pretended_gpu.without_kernels():
        version = get_flash_attn_version(head_size=scheme.source.shape.head_size)
    return kernels | {f"FlashAttention {version}" if backend == "FlashAttentionBackend" else backend: {}}


def check(plan: Any, variant: Any) -> tuple[bool, str]:
    findings = {}
    for kernel, layers in kernels_of(plan, variant).items():
        if "Humming" in kernel:
            configs = [layer.scheme.kernel.config for layer in layers.values()]
            count = sum(build_humming(*c.partition_weight_shape, c.group_size, c.zero_points) for c in configs)
            findings[f"{kernel} ({count} built)"] = True
        elif kernel == "FlashAttention 4":
            shape = plan.model.shape
            count = build_flash_attention_4(shape.heads, shape.kv_heads, shape.head_size)
            findings[f"{kernel} ({count} built)"] = count > 0
        else:
            findings[kernel] = has_code_for(kernel, plan.machine.capability)
    return all(findings.values()), ", ".join(
        name + ("" if is_there else " (NONE)") for name, is_there in findings.items()
    )


def main() -> None:
    chosen = options(__doc__, cards="A100,H100,L4,B200")
    os.environ |= {"HUMMING_CACHE_DIR": str(chosen.folder / "humming"), "VLLM_LOGGING_LEVEL": "ERROR"}
    folders = os.environ["PATH"].split(":")
    os.environ["PATH"] = ":".join(folder for folder in folders if not Path(folder, "nvcc").exists())
    if os.environ.keys() & {"CUDA_HOME", "CUDA_PATH"} or list(Path("/usr/local").glob("cuda*/bin/nvcc")):
        sys.exit("This machine has a CUDA toolkit, which the builds would use. Hide it, as in a mount namespace.")
    pretended_gpu.install()
    failures = 0
    for card in chosen.cards.split(","):
        machine = detect_machine(card).model_copy(update={"can_build_kernels": False, "has_cuda_toolkit": False})
        plan = make_plan(read_study(READY_STUDIES / "quick.yaml"), machine)
        pretended_gpu.choose(machine.gpus)
        for variant in plan.variants:
            if card == "H100" and variant.key == ("awq", "eager"):
                try:
                    check(plan, variant)
                    print("H100  awq builds without the plan's variables too")
                except RuntimeError as error:
                    print(f"H100  awq without the plan's variables: {error}")
            with mock.patch.dict(os.environ, variant.command.env if variant.server else {}):
                is_served, kernels = check(plan, variant) if variant.status == "ready" else (False, variant.reason)
            failures += not is_served
            print(f"{card:5} {variant.key!s:22} {kernels}", flush=True)
    sys.exit(f"{failures} variants have no kernel" if failures else 0)


if __name__ == "__main__":
    main()
