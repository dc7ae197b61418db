"""The entry point that vLLM calls in each of its processes."""

import faulthandler
import functools
import os
import signal

from quantstudy import workarounds
from quantstudy.serving.endpoint import KEY_VARIABLE


@functools.cache
def register() -> None:
    from vllm.platforms import current_platform

    if KEY_VARIABLE in os.environ:  # in a study's server alone
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
    if current_platform.is_cpu():
        workarounds.allow_torchao_cpu_int4()
        workarounds.let_cpu_compile_cache_load()
        workarounds.rank_tokens_without_compiling()
        workarounds.serve_int4_without_avx512()
