"""A study's entries are completed and checked here, as far as that needs no model. vLLM's parser reads their flags."""

import re
from pathlib import Path

from quantstudy.accuracy.task_configs import read_task
from quantstudy.config.fields import AUTO
from quantstudy.config.flags import Flags, as_words, merged, with_files
from quantstudy.config.loader import differences
from quantstudy.config.study import BASELINE, CONTROL, FLOAT32, SOURCES, SchemeEntry, Study, repeated
from quantstudy.data.documents import read_prompts
from quantstudy.data.lm_eval_tasks import config_files
from quantstudy.data.traces import trace_of
from quantstudy.errors import BadInputError, Mistakes, at_place, suggest
from quantstudy.files import user_path
from quantstudy.models.shape import FUSED
from quantstudy.processes.inspector import parse_flags
from quantstudy.schemes.catalogue import ALIASES, CATALOGUE, KV_FP8, LIBRARIES, split_name
from quantstudy.units import format_limit

TEMPLATE_KWARGS = "default_chat_template_kwargs"
_DEGREES = {"tensor_parallel_size": "tensor_parallel", "pipeline_parallel_size": "pipeline_parallel"}
_SET_ELSEWHERE = {
    "trust_remote_code": "set the study's `trust_remote_code`",
    "revision": "set the study's `revision`",
} | dict.fromkeys(["model", "host", "uds", "middleware", "worker_extension_cls"], "the study sets it")
# The plan computes with these, so a `${NAME}` cannot stand for them.
_MAPPINGS = ("compilation_config", "hf_overrides", "speculative_config", TEMPLATE_KWARGS)
_NUMBERS = ("max_model_len", "max_num_seqs", "data_parallel_size", "cpu_offload_gb", *_DEGREES)
_FORMAT_NAME = re.compile(
    r"""(
        w\d+a\d+ | w\d+a?fp\d | (bnb-|kv-)?(mx|nv)?(fp|nf|float)\d+(wo|dq|a\d+)? | (bnb-|kv-|mx)int\d+ | int\d+(wo|dq)
        | int[^48] | i?q\d | exl\d | hqq | gguf | aqlm | quip | qqq | eetq | vptq | spqr
    )(-.*)?""",
    re.VERBOSE,
)


def check_inputs(study: Study) -> None:
    """Makes the checks that need neither the model nor the machine, and names every mistake at once."""
    mistakes = Mistakes()
    with mistakes.noted():
        complete_entries(study)
    for key in ("data_dir", "task_dir"):
        folder = Path(getattr(study, key) or ".").expanduser().resolve()
        with mistakes.noted():
            if not folder.is_dir():
                raise BadInputError(f"{study.place(key)}the folder {folder} does not exist. Check `{key}`.")
    for entry in study.workloads:
        with mistakes.noted():
            if entry.prompts:
                read_prompts(user_path(entry.prompts))
            if entry.trace:
                trace_of(entry)
    for task in study.tasks:
        with mistakes.noted():
            config_files(task)
            if task.file:
                read_task(task)
    mistakes.refuse()


def read_entries(study: Study, on_gpu: bool) -> tuple[SchemeEntry, list[SchemeEntry]]:
    """Returns the settings that every entry inherits from the study, and the entries, with their flags read."""
    settings = {key: getattr(study, key) for key in ("engine_args", *_DEGREES.values())}
    inherited = SchemeEntry(scheme=BASELINE).model_copy(update=settings)
    mistakes = Mistakes()
    entries = []
    with mistakes.noted(), at_place(study.place("engine_args")):
        inherited = _with_flags_read(inherited, on_gpu)
    for index, entry in enumerate(study.schemes or []):
        with mistakes.noted(), at_place(study.place("schemes", index)):
            entries.append(_with_flags_read(entry, on_gpu))
    mistakes.refuse()
    if kwargs := inherited.engine_args.get(TEMPLATE_KWARGS):  # the study's own key adds to the flag
        inherited.engine_args[TEMPLATE_KWARGS] = merged(kwargs, study.chat_template_kwargs)
    return inherited, complete_entries(study, entries)


def _with_flags_read(entry: SchemeEntry, on_gpu: bool) -> SchemeEntry:
    """The entry with its flags under their full names, sizes as numbers and dotted flags as mappings."""
    if not entry.engine_args:
        return entry
    _refuse_those_set_elsewhere(entry.engine_args)  # at once, and again under the names that vLLM finds
    flags = parse_flags(as_words(entry.engine_args), on_gpu, from_study=True)
    _refuse_those_set_elsewhere(flags)
    _check_types(flags)
    update: Flags = {key: flags.pop(flag) for flag, key in _DEGREES.items() if flag in flags}
    for key, degree in update.items():
        if getattr(entry, key) not in (None, 1, degree):
            raise BadInputError(f"`{key}` and `engine_args` give it different values. Keep one.")
    flags |= {name: None for name, value in entry.engine_args.items() if value is None}  # they take a flag away
    flags = with_files(flags, lambda path: str(Path(path).absolute()))  # a deployment starts from another folder
    return entry.model_copy(update=update | {"engine_args": flags})


def _refuse_those_set_elsewhere(flags: Flags) -> None:
    if refused := [name for name in flags if name in _SET_ELSEWHERE]:
        lines = [f"`{name}` cannot be among the `engine_args`: {_SET_ELSEWHERE[name]}." for name in refused]
        raise BadInputError("\n".join(lines))


def _check_types(flags: Flags) -> None:
    for names, kind, noun in [(_MAPPINGS, dict, "a mapping"), (_NUMBERS, int | float, "a number")]:
        for name in flags.keys() & names:
            if not isinstance(flags[name], kind):
                raise BadInputError(f"`{name}` in `engine_args` must be {noun}.")


def complete_entries(study: Study, as_read: list[SchemeEntry] | None = None) -> list[SchemeEntry]:
    """Gives each of the study's entries its scheme and a unique name. `as_read` has them with their flags read."""
    mistakes = Mistakes()
    entries = []
    for index, entry in enumerate(as_read or study.schemes or []):
        place = study.place("schemes", index)
        with mistakes.noted():
            entries.append(_complete(entry, place))
            if entries[-1].scheme == AUTO and not (entry.bits or entry.size or study.max_size or study.accuracy_budget):
                raise BadInputError(
                    f"{place}`auto` has nothing to aim at. Give it a `size`, or give the study an `accuracy_budget`."
                )
    mistakes.refuse()
    for name in repeated(entry.name for entry in entries):  # entries of one scheme are named by how they differ
        places = [at for at, given in enumerate(study.schemes or []) if entries[at].name == name and not given.name]
        labels = differences([entries[at].model_dump() for at in places])
        for at, label in zip(places, labels, strict=True):
            entries[at] = entries[at].model_copy(update={"name": f"{name}-{label}".rstrip("-")})
    names = [entry.name for entry in entries]
    if study.control:
        names.append(CONTROL)
    if twice := repeated(names):
        raise BadInputError(f"{study.place('schemes')}two schemes are called `{twice[0]}`. Give one another `name`.")
    return entries


def with_best_that_fits(entries: list[SchemeEntry], max_size: int | None) -> list[SchemeEntry]:
    """The entries with an `auto` of `max_size` among them. One that aims at nothing else takes that size."""
    if not max_size:
        return entries
    sized = [
        entry.model_copy(update={"size": entry.size or max_size}) if entry.scheme == AUTO and not entry.bits else entry
        for entry in entries
    ]
    if any(entry.size == max_size for entry in sized):
        return sized
    added = SchemeEntry(scheme=AUTO, size=max_size)
    is_taken = any(entry.name == AUTO for entry in entries)
    return [*sized, added.model_copy(update={"name": _name_of(added) if is_taken else AUTO})]


def _complete(entry: SchemeEntry, place: str) -> SchemeEntry:
    """Fills in the name and the scheme, and refuses options that would do nothing."""
    scheme = entry.scheme
    kv_cache_dtype = entry.kv_cache_dtype or ("fp8" if entry.kv_scales else None)
    if not any(getattr(entry, key) for key in SOURCES):
        named = str(entry.name).lower().replace("_", "-")
        scheme = BASELINE if kv_cache_dtype and split_name(named)[0] not in [*CATALOGUE, FLOAT32] else named
    name = _name_of(entry)
    if scheme == KV_FP8:
        scheme = BASELINE
        kv_cache_dtype = kv_cache_dtype or "fp8"
    engine_args = entry.engine_args
    if scheme == FLOAT32:
        scheme = BASELINE
        engine_args = engine_args | {"dtype": FLOAT32}
    size = None
    if scheme:
        scheme, size = split_name(scheme)
        known = [BASELINE, *CATALOGUE, KV_FP8, FLOAT32, *ALIASES]
        if scheme not in known:
            raise BadInputError(f"{place}unknown scheme `{scheme}`. {_advice_on(scheme, known)}")
    if size is not None and entry.group_size not in (None, size):
        raise BadInputError(f"{place}`{name}` has two group sizes, {size} and {entry.group_size}. Keep one.")
    if name == BASELINE and (scheme != BASELINE or kv_cache_dtype):
        raise BadInputError(f"{place}the name `baseline` is kept for the model as it is. Choose another.")
    size = entry.group_size if size is None else size
    completed = {"name": name, "scheme": scheme, "group_size": size, "kv_cache_dtype": kv_cache_dtype}
    entry = entry.model_copy(update=completed | {"engine_args": engine_args})
    _check_options(entry, place)
    _check_ignore(entry.ignore, place)
    return entry


def _advice_on(unknown: str, known: list[str]) -> str:
    """Says what to write instead. A name that is spelt like a format's is no typing error, however near it is."""
    if "/" in unknown:
        return "For a checkpoint, write {checkpoint: ...}."
    if unknown in ("spinquant", "quarot"):
        return "For rotations, add `rotate: true` to a scheme, as in {scheme: w8a8, rotate: true}."
    otherwise = "For any other format, give an llm-compressor `recipe:`, or a ready-made `checkpoint:`."
    if _FORMAT_NAME.fullmatch(unknown):
        return f"{otherwise} The built-in schemes are {', '.join(known)}."
    return f"{suggest(unknown, known)} {otherwise}"


def _name_of(entry: SchemeEntry) -> str:
    """What plans and reports call an entry: its own `name`, or one made of its scheme and options."""
    if entry.name:
        return entry.name
    if entry.checkpoint:
        name = Path(entry.checkpoint).resolve().name
    elif entry.scheme:
        name = entry.scheme
    elif entry.recipe:
        name = Path(entry.recipe).stem if isinstance(entry.recipe, str) else "recipe"
    elif entry.function:
        name = entry.function.rpartition(":")[2]
    elif entry.torchao_config:
        name = "torchao"
    else:
        name = BASELINE
    if entry.group_size and not split_name(name)[1]:
        name += f"-{entry.group_size}"
    if entry.bits:
        name += f"-{entry.bits:g}bit"
    if entry.size:
        name += f"-{format_limit(entry.size)}"
    if entry.embeddings:
        name += f"-{entry.embeddings}-embeddings"
    if entry.head:
        name += f"-{entry.head}-head"
    if entry.rotate:
        name += "-rotated"
    if entry.kv_scales:
        return f"{name}-kv-scales"
    if entry.kv_cache_dtype:
        return f"{name}-kv-{entry.kv_cache_dtype}".removeprefix("baseline-")
    return name


def _check_options(entry: SchemeEntry, place: str) -> None:
    method = CATALOGUE.get(entry.scheme or "")
    is_searched = method and method.is_searched
    takes_steps = not is_searched and entry.load != "on-the-fly"
    steps = LIBRARIES[method.library].options if method and takes_steps else ()
    if entry.kv_scales and not str(entry.kv_cache_dtype).startswith("fp8"):
        raise BadInputError(f"{place}`kv_scales` are for a KV cache in FP8. Remove `kv_cache_dtype`.")
    applies = {
        "bits": is_searched or entry.function,
        "size": is_searched,
        **{option: option in steps for library in LIBRARIES.values() for option in library.options},
        "rotate": is_searched or "rotate" in steps,
        "group_size": method and method.grouped,
        "calibration": (method and method.is_calibrated) or entry.recipe or entry.function or entry.kv_scales,
        "ignore": method or entry.torchao_config or entry.recipe or entry.function,
        "load": method or entry.torchao_config,
        "revision": entry.checkpoint,
    }
    for option, does_apply in applies.items():
        if getattr(entry, option) not in (None, False, []) and not does_apply:
            raise BadInputError(
                f"{place}`{option}` has no effect on `{entry.name}`. Remove it, or see docs/schemes.md."
            )


def _check_ignore(ignore: list[str], place: str) -> None:
    for name in ignore:
        if name.startswith("re:") or "*" in name:
            raise BadInputError(
                f"{place}`ignore` takes parts of layer names, such as down_proj or layers.0, not `{name}`."
            )
        head, dot, last = name.rpartition(".")
        for pieces in FUSED.values():
            together = [f"{head}{dot}{piece}" for piece in pieces]
            if last in pieces and not set(together) <= set(ignore):
                raise BadInputError(f"{place}vLLM fuses {', '.join(together)} into one layer. Ignore all or none.")
