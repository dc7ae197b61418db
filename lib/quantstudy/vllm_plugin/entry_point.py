"""The entry point that vLLM calls in each of its processes."""

import faulthandler
import functools
import os
import signal

from quantstudy.vllm_plugin import patches
from quantstudy.vllm_plugin.routes import KEY_VARIABLE


@functools.cache
def register() -> None:
    """Applies the workarounds for this device, and lets a study learn where a server hung or crashed."""
    from vllm.platforms import current_platform

    if KEY_VARIABLE in os.environ:  # only in a study's server
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
        faulthandler.enable(file=2, all_threads=False)  # or a crash in native code would look like a kill
    if current_platform.is_cpu():
        patches.allow_torchao_cpu_int4()
        patches.ask_for_amx()
        patches.let_cpu_compile_cache_load()
        patches.rank_tokens_without_compiling()
        patches.rewind_cpu_generators()
        patches.serve_int4_without_avx512()
        patches.serve_int4_experts_without_amx()
