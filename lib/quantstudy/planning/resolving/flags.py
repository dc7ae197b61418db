"""The user's `engine_args`, under vLLM's own names."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from quantstudy.config.flags import Flags, roughly_as_vllm_reads, with_files
from quantstudy.config.study import SchemeEntry, Study
from quantstudy.errors import BadInputError, Mistakes, at_place

Holder = TypeVar("Holder", Study, SchemeEntry)
Read = Callable[[Flags], Flags | None]
_OWN_KEYS = {"tensor_parallel_size": "tensor_parallel", "pipeline_parallel_size": "pipeline_parallel"}
_SET_ELSEWHERE = {
    "trust_remote_code": "set the study's `trust_remote_code`",
    "revision": "set the study's `revision`",
    "enforce_eager": "choose `modes`",
} | dict.fromkeys(["model", "host", "uds", "middleware", "worker_extension_cls"], "the study sets it")
_MAPPINGS = ("compilation_config", "hf_overrides", "speculative_config")
_NUMBERS = (
    "gpu_memory_utilization",
    "max_model_len",
    "max_num_seqs",
    "data_parallel_size",
    "cpu_offload_gb",
    *_OWN_KEYS,
)


def with_flags_read(study: Study, read: Read = lambda flags: None) -> Study:
    """`read` asks vLLM's parser, and gives None if it cannot."""
    mistakes = Mistakes()
    entries = []
    with mistakes.noted(), at_place(study.place("engine_args")):
        study = _with_own_read(study, read)
    for index, entry in enumerate(study.schemes or []):
        with mistakes.noted(), at_place(study.place("schemes", index)):
            entries.append(_with_own_read(entry, read))
    mistakes.refuse()
    return study.model_copy(update={"schemes": entries}) if entries else study


def _with_own_read(holder: Holder, read: Read) -> Holder:
    if not holder.engine_args:
        return holder
    flags = read(holder.engine_args) or roughly_as_vllm_reads(holder.engine_args)
    _check(flags)
    update = {key: flags.pop(flag) for flag, key in _OWN_KEYS.items() if flag in flags}
    for key, degree in update.items():
        if getattr(holder, key) not in (None, 1, degree):
            raise BadInputError(f"`{key}` and `engine_args` give it different values. Keep one.")
    # A deployment starts from another folder.
    return holder.model_copy(
        update=update | {"engine_args": with_files(flags, lambda path: str(Path(path).absolute()))}
    )


def _check(flags: Flags) -> None:
    if refused := [name for name in flags if name in _SET_ELSEWHERE]:
        lines = [f"`{name}` cannot be among the `engine_args`: {_SET_ELSEWHERE[name]}." for name in refused]
        raise BadInputError("\n".join(lines))
    for names, kind, noun in [(_MAPPINGS, dict, "a mapping"), (_NUMBERS, int | float, "a number")]:
        for name in flags.keys() & names:
            if not isinstance(flags[name], kind):
                raise BadInputError(f"`{name}` in `engine_args` must be {noun}.")
    if flags.get("compilation_config", {}).keys() & {"mode", "cudagraph_mode"}:
        raise BadInputError("`compilation_config` cannot set `mode` or `cudagraph_mode`: choose `modes`.")
