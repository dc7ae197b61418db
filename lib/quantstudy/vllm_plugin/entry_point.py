"""How vLLM's processes start: the hook that vLLM calls in each, and a quicker `vllm serve` for a CPU.

Run as a module, it is that command, which imports vLLM once and not in each of a server's three processes.
"""

import faulthandler
import functools
import gc
import os
import signal
import sys

from quantstudy.vllm_plugin import KEY_VARIABLE


@functools.cache
def register() -> None:
    """Applies the workarounds for this device, and lets a study learn where a server hung or crashed."""
    from vllm.platforms import current_platform

    from quantstudy.vllm_plugin import patches  # late, as it imports PyTorch

    if KEY_VARIABLE in os.environ:  # only in a study's server
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
        faulthandler.enable(file=2, all_threads=False)  # or a crash in native code would look like a kill
    if current_platform.is_cpu():
        patches.apply(
            patches.allow_torchao_cpu_int4,
            patches.ask_for_amx,
            patches.let_cpu_compile_cache_load,
            patches.rank_tokens_without_compiling,
            patches.rewind_cpu_generators,
            patches.serve_int4_without_avx512,
            patches.serve_int4_experts_without_amx,
            patches.look_up_quantized_embeddings,
        )


def import_vllm() -> None:
    """Imports what a server's processes need, so that those forked from this one share it."""
    gc.disable()  # it would walk the growing heap again and again
    import vllm.entrypoints.cli.benchmark.main
    import vllm.entrypoints.cli.main
    import vllm.entrypoints.cli.serve
    import vllm.v1.engine.core
    import vllm.v1.worker.cpu_worker  # noqa: F401

    from quantstudy.vllm_plugin import patches

    patches.apply(patches.reuse_imports_in_cpu_server, patches.start_cpu_engine_sooner)
    gc.freeze()  # or the collector's bookkeeping would copy every shared page
    gc.enable()


def serve_on_cpu(command: list[str]) -> None:
    """Runs a `vllm` command line in this process."""
    from vllm.entrypoints.cli.main import main

    sys.argv = command
    main()


if __name__ == "__main__":
    import_vllm()
    serve_on_cpu(["vllm", *sys.argv[1:]])
