"""The `engine_args` of a study and of its entries, as vLLM's parser reads them."""

from pathlib import Path
from typing import TypeVar

from quantstudy.config.flags import Flags, as_words, merged, with_files
from quantstudy.config.study import SchemeEntry, Study
from quantstudy.errors import BadInputError, Mistakes, at_place
from quantstudy.processes.inspector import parse_flags

Holder = TypeVar("Holder", Study, SchemeEntry)
_DEGREES = {"tensor_parallel_size": "tensor_parallel", "pipeline_parallel_size": "pipeline_parallel"}
_SET_ELSEWHERE = {
    "trust_remote_code": "set the study's `trust_remote_code`",
    "revision": "set the study's `revision`",
} | dict.fromkeys(["model", "host", "uds", "middleware", "worker_extension_cls"], "the study sets it")
# The plan computes with these, so a `${NAME}` cannot stand for them.
_MAPPINGS = ("compilation_config", "hf_overrides", "speculative_config", "default_chat_template_kwargs")
_NUMBERS = ("max_model_len", "max_num_seqs", "data_parallel_size", "cpu_offload_gb", *_DEGREES)


def with_flags_read(study: Study, on_gpu: bool) -> Study:
    """The study with all its flags under their full names, sizes as numbers and dotted flags as mappings."""
    mistakes = Mistakes()
    entries = []
    with mistakes.noted(), at_place(study.place("engine_args")):
        study = _with_template_kwargs(_with_engine_args_read(study, on_gpu))
    for index, entry in enumerate(study.schemes or []):
        with mistakes.noted(), at_place(study.place("schemes", index)):
            entries.append(_with_engine_args_read(entry, on_gpu))
    mistakes.refuse()
    return study.model_copy(update={"schemes": entries}) if entries else study


def _with_engine_args_read(holder: Holder, on_gpu: bool) -> Holder:
    if not holder.engine_args:
        return holder
    _refuse_those_set_elsewhere(holder.engine_args)  # at once, and again under the names that vLLM finds
    flags = parse_flags(as_words(holder.engine_args), on_gpu, from_study=True)
    _refuse_those_set_elsewhere(flags)
    _check_types(flags)
    update: Flags = {key: flags.pop(flag) for flag, key in _DEGREES.items() if flag in flags}
    for key, degree in update.items():
        if getattr(holder, key) not in (None, 1, degree):
            raise BadInputError(f"`{key}` and `engine_args` give it different values. Keep one.")
    flags |= {name: None for name, value in holder.engine_args.items() if value is None}  # they take a flag away
    flags = with_files(flags, lambda path: str(Path(path).absolute()))  # a deployment starts from another folder
    return holder.model_copy(update=update | {"engine_args": flags})


def _with_template_kwargs(study: Study) -> Study:
    """The study puts its prompts into the chat template as its servers do, and so thinks if they do."""
    flag = "default_chat_template_kwargs"
    if not study.engine_args.get(flag):
        return study
    kwargs = merged(study.engine_args[flag], study.chat_template_kwargs)
    return study.model_copy(update={"chat_template_kwargs": kwargs, "engine_args": study.engine_args | {flag: kwargs}})


def _refuse_those_set_elsewhere(flags: Flags) -> None:
    if refused := [name for name in flags if name in _SET_ELSEWHERE]:
        lines = [f"`{name}` cannot be among the `engine_args`: {_SET_ELSEWHERE[name]}." for name in refused]
        raise BadInputError("\n".join(lines))


def _check_types(flags: Flags) -> None:
    for names, kind, noun in [(_MAPPINGS, dict, "a mapping"), (_NUMBERS, int | float, "a number")]:
        for name in flags.keys() & names:
            if not isinstance(flags[name], kind):
                raise BadInputError(f"`{name}` in `engine_args` must be {noun}.")
