"""`vllm serve` on a CPU, with vLLM imported once and not by each of its three processes."""

import gc
import sys

from quantstudy.vllm_plugin import patches


def import_vllm() -> None:
    """Imports what a server's processes need, so that those forked from this one share it."""
    gc.disable()  # it would walk the growing heap again and again
    import vllm.entrypoints.cli.benchmark.main
    import vllm.entrypoints.cli.main
    import vllm.entrypoints.cli.serve
    import vllm.v1.engine.core
    import vllm.v1.worker.cpu_worker  # noqa: F401

    patches.reuse_imports_in_cpu_server()
    patches.start_cpu_engine_sooner()
    gc.freeze()  # or the collector's bookkeeping would copy every shared page
    gc.enable()


def serve(command: list[str]) -> None:
    """Runs a `vllm` command line in this process."""
    from vllm.entrypoints.cli.main import main

    sys.argv = command
    main()


if __name__ == "__main__":
    import_vllm()
    serve(["vllm", *sys.argv[1:]])
