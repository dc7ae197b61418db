"""vLLM's CUDA platform without a device, so that its own checks can judge a plan for any GPU.

Either build of vLLM has that platform's Python. vLLM settles on a platform once, so this comes before other imports.
"""

import contextlib
import functools
import importlib.machinery
import re
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from quantstudy.hardware import Gpu

# They link to the driver, and no check runs a kernel.
_KERNEL_LIBRARIES = ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")
# These hold kernels in languages that only the build for GPUs installs.
_KERNEL_SOURCES = re.compile(r"vllm\.(tilelang_utils|.*_cutedsl|.*\.cute_dsl\.gemm_rs_ar)")
_REMEMBER_THE_DEVICE = ("vllm.v1.attention", "vllm.model_executor.layers.quantization.utils", "vllm.utils.deep_gemm")

gpus: list[Gpu] = []  # what the questions to the device answer


def _triton_config(kwargs: Any = None, num_warps: int = 4, num_stages: int = 3, **_: Any) -> Any:
    return types.SimpleNamespace(kwargs=kwargs or {}, num_warps=num_warps, num_stages=num_stages)


class _KernelStandIns:
    """An importer that gives an empty stand-in for each of `_KERNEL_SOURCES`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        return importlib.machinery.ModuleSpec(name, self) if _KERNEL_SOURCES.fullmatch(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> Any:
        return mock.MagicMock()

    def exec_module(self, module: Any) -> None:
        pass


def choose(chosen: list[Gpu]) -> None:
    """Pretends to have these GPUs. vLLM forgets what it had worked out for others."""
    if chosen[:1] != gpus[:1]:
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(_REMEMBER_THE_DEVICE)]
        for function in (member for module in modules for member in list(vars(module).values())):
            if isinstance(function, functools._lru_cache_wrapper):
                function.cache_clear()
    gpus[:] = chosen


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Lets vLLM look up CUDA operators, open streams and put tensors on a pretended GPU. Nothing runs there."""
    if not gpus:
        yield
        return
    import torch
    from vllm.model_executor.layers import sparse_attn_indexer

    namespace = type(torch.ops._C)
    look_up = namespace.__getattr__

    def look_up_or_pretend(operators: Any, name: str) -> Any:
        try:
            return look_up(operators, name)
        except AttributeError:
            if operators.name != "_C" or name.startswith("__"):
                raise
            return mock.Mock(name=name)

    gpu = gpus[0]
    major, minor = gpu.capability
    sizes = {"total_memory": gpu.memory_bytes, "multi_processor_count": 132, "L2_cache_size": 50 * 2**20}
    properties = types.SimpleNamespace(name=gpu.name, major=major, minor=minor, **sizes)
    reading_values = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu)

    class OnMetaDevice(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in reading_values and args[0].is_meta:  # such as slopes, or a line of the log
                return function(torch.zeros_like(args[0], device="cpu"))
            kwargs = dict(kwargs or {})
            if isinstance(kwargs.get("device"), int) or str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "meta"
            return function(*args, **kwargs)

    with (
        mock.patch.object(namespace, "__getattr__", look_up_or_pretend),
        mock.patch.multiple(torch.cuda, Stream=mock.MagicMock, Event=mock.MagicMock, current_device=lambda: 0),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device=0: properties),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device=0: gpu.capability),
        mock.patch.multiple(
            torch.accelerator, current_device_index=lambda: 0, empty_cache=mock.Mock, synchronize=mock.Mock
        ),
        mock.patch.object(sparse_attn_indexer, "has_deep_gemm", lambda: True),  # the build for GPUs has it
        OnMetaDevice(),
    ):
        yield


def install() -> None:
    sys.meta_path.insert(0, _KernelStandIns())
    for name in _KERNEL_LIBRARIES:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class PretendedGpu(CudaPlatformBase):
        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:
            return DeviceCapability(*gpus[0].capability)

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return gpus[0].memory_bytes

        @classmethod
        def get_device_name(cls, device_id: int = 0) -> str:
            return gpus[0].name

        @classmethod
        def device_count(cls) -> int:
            return len(gpus)

    vllm.platforms.current_platform = PretendedGpu()
    from vllm import _custom_ops, triton_utils
    from vllm.config import vllm as engine_config

    engine_config.HAS_TRITON = True  # Triton finds no driver, and vLLM would fall back to its older model runner
    if not triton_utils.HAS_TRITON:  # some modules read their kernels' configs, which vLLM's placeholder lacks
        triton_utils.triton.Config = _triton_config
        triton_utils.triton.set_allocator = lambda allocator: None
    _custom_ops.cutlass_scaled_mm_supports_fp8 = lambda capability: capability >= 89
    _custom_ops.cutlass_scaled_mm_supports_block_fp8 = lambda capability: capability >= 90
