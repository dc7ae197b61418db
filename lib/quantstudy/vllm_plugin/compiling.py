"""Runs inside each vLLM worker. It lets checkpoints of one format share a compiled graph, and times first compilations.

vLLM gives each model's path a cache of its own, so `awq`, `gptq` and every fine-tune would compile the same code again.
Here each format has one. What is taken from it is PyTorch's decision: every server traces its own model, and Inductor
keys a graph by its operators, constants and shapes. So a format's name only says where to look.
A CPU's kernels are keyed by their source, and most are alike in every format, so all formats share those.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from filelock import FileLock, Timeout

from quantstudy.files import digest, write_atomically

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_PATIENCE_SECONDS = 600  # with another server's compilation, which may have been suspended

_seconds: list[float] = []  # of each compilation
_saved_seconds: list[float] = []  # by each kernel that another server had built
_found_a_cache = False


def first_compilation_seconds() -> float | None:
    """How long this worker compiled, with what its shared kernels took to build. None if it found its graph."""
    if _found_a_cache or not _seconds:
        return None
    return sum(_seconds) + sum(_saved_seconds)


def install_timer() -> None:
    """Patches vLLM to time each compilation, as its own figure stays at 0 on a CPU. Call it before the model loads."""
    from vllm.compilation import decorators

    monitor = decorators.monitor_torch_compile

    @contextlib.contextmanager
    def timed_monitor(*args: Any, **kwargs: Any) -> Iterator[None]:
        began = time.perf_counter()
        cpu_began = _cpu_seconds()
        with monitor(*args, **kwargs):
            yield
        # Servers compile side by side. Where they crowd each other, processor time is what one alone would have taken.
        _seconds.append(min(time.perf_counter() - began, _cpu_seconds() - cpu_began))

    decorators.monitor_torch_compile = timed_monitor


def install_sharing() -> None:
    """Patches vLLM to use the cache of the model's format. Of servers that start together, one compiles for all."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    from vllm.compilation import decorators
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    load = decorators._try_load_aot_compiled_fn
    compile_ahead = TorchCompileWithNoGuardsWrapper.aot_compile
    root = Path(cache_dir())

    def use_cache_of(model: Any) -> Path:
        folder = root / f"format-{_format_of(model)}"
        os.environ[_CACHE_VARIABLE] = str(folder)  # in place of the one that vLLM has just set
        return folder

    def load_with_shared_cache(model: Any, *args: Any) -> Any:
        use_cache_of(model)
        return load(model, *args)

    def compile_in_turn(model: Any, *args: Any, **kwargs: Any) -> Any:
        global _found_a_cache
        folder = use_cache_of(model)
        with _turn_at(folder):
            _found_a_cache |= folder.exists()
            return compile_ahead(model, *args, **kwargs)

    _key_graphs_by_content()
    decorators._try_load_aot_compiled_fn = load_with_shared_cache
    TorchCompileWithNoGuardsWrapper.aot_compile = compile_in_turn


def install_kernel_sharing() -> None:
    """Patches Inductor to keep all formats' C++ kernels in one folder, each with the time that it took to build."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    load = CppPythonBindingsCodeCache.load_pybinding.__func__
    folder = Path(cache_dir()) / "kernels"

    def load_from_shared_folder(cache: Any, *source: Any, **options: Any) -> Any:
        note = folder / f"{digest([source, options])}.seconds"
        with _turn_at(note), mock.patch.dict(os.environ, {_CACHE_VARIABLE: str(folder)}):
            began = _cpu_seconds()
            kernel = load(cache, *source, **options)
            seconds = _cpu_seconds() - began
            if note.exists():
                _saved_seconds.append(max(0, float(note.read_text()) - seconds))
            else:
                write_atomically(note, str(seconds))
        return kernel

    CppPythonBindingsCodeCache.load_pybinding = classmethod(load_from_shared_folder)


@contextlib.contextmanager
def _turn_at(path: Path) -> Iterator[None]:
    """Waits while another server builds the same thing."""
    with contextlib.ExitStack() as turn:
        with contextlib.suppress(Timeout):
            turn.enter_context(FileLock(f"{path}.lock", timeout=_PATIENCE_SECONDS))
        yield


def _key_graphs_by_content() -> None:
    """Leaves out of a graph's key the random name that Dynamo gives each, with which no key would ever come twice."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler

    reduce = AOTAutogradCachePickler._reduce_aot_config

    def reduce_without_name(pickler: Any, config: Any) -> Any:
        return reduce(pickler, dataclasses.replace(config, precompile_backend_id=None))

    AOTAutogradCachePickler._reduce_aot_config = reduce_without_name


def _format_of(model: Any) -> str:
    """A name for the kinds and shapes of a model's tensors, and for this worker's part of it."""
    tensors = [
        (name, type(each).__name__, str(each.dtype), list(each.shape)) for name, each in model.named_parameters()
    ]
    return digest([tensors, model.vllm_config.parallel_config.rank])


def _cpu_seconds() -> float:
    """The processor time of this process and of its finished children, such as the C++ compiler."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
