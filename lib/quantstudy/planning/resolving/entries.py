"""Completing and checking the entries of `schemes`, as far as that needs neither the model nor the machine."""

import re
from pathlib import Path

from quantstudy.config.fields import AUTO
from quantstudy.config.study import BASELINE, CONTROL, FLOAT32, SchemeEntry, Study, repeated
from quantstudy.config.sweeps import differences
from quantstudy.errors import BadInputError, Mistakes, suggest
from quantstudy.schemes.catalogue import ALIASES, CATALOGUE, KV_FP8, split_name
from quantstudy.schemes.layers import FUSED

_FORMAT_NAME = re.compile(
    r"""(
        w\d+a\d+ | w\d+a?fp\d | (bnb-|kv-)?(mx|nv)?(fp|nf|float)\d+(wo|dq|a\d+)? | (bnb-|kv-|mx)int\d+ | int\d+(wo|dq)
        | int[^48] | i?q\d | exl\d | hqq | gguf | aqlm | quip | qqq | eetq | vptq | spqr
    )(-.*)?""",
    re.VERBOSE,
)


def complete_entries(study: Study) -> list[SchemeEntry]:
    """The study's entries, each with a name of its own."""
    mistakes = Mistakes()
    entries = []
    for index, entry in enumerate(study.schemes or []):
        place = study.place("schemes", index)
        with mistakes.noted():
            entries.append(_complete(entry, place))
            if entries[-1].scheme == AUTO and not (entry.bits or study.accuracy_budget):
                raise BadInputError(
                    f"{place}`auto` has nothing to aim at. Give it `bits`, or give the study an `accuracy_budget`."
                )
    mistakes.refuse()
    for name in repeated(entry.name for entry in entries):
        places = [at for at, given in enumerate(study.schemes or []) if entries[at].name == name and not given.name]
        labels = differences([entries[at].model_dump() for at in places])
        for at, label in zip(places, labels, strict=True):
            entries[at] = entries[at].model_copy(update={"name": f"{name}-{label}".rstrip("-")})
    names = [entry.name for entry in entries]
    if study.control:
        names.append(CONTROL)
    twice = repeated(names)
    if twice:
        raise BadInputError(f"{study.place('schemes')}two schemes are called `{twice[0]}`. Give one another `name`.")
    return entries


def degrees_of(entry: SchemeEntry, study: Study) -> list[int]:
    degrees = entry.tensor_parallel or study.tensor_parallel
    return degrees if isinstance(degrees, list) else [degrees]


def in_each_layout(entries: list[SchemeEntry], study: Study) -> list[SchemeEntry]:
    """An entry for each of a list's degrees of tensor parallelism. The first keeps the plain name."""
    swept = [
        entry.model_copy(
            update={"tensor_parallel": degree, "name": f"{entry.name}-tp{degree}" if place else entry.name}
        )
        for entry in entries
        for place, degree in enumerate(degrees_of(entry, study))
    ]
    if twice := repeated(entry.name for entry in swept):
        raise BadInputError(f"{study.place('schemes')}a layout and a scheme are both called `{twice[0]}`. Rename it.")
    return swept


def _complete(entry: SchemeEntry, place: str) -> SchemeEntry:
    """Fills in the name and the scheme, and refuses options that would do nothing."""
    scheme = entry.scheme
    kv_cache_dtype = entry.kv_cache_dtype or ("fp8" if entry.kv_scales else None)
    if not (scheme or entry.checkpoint or entry.torchao_config or entry.recipe):
        named = str(entry.name).lower().replace("_", "-")
        scheme = BASELINE if kv_cache_dtype and split_name(named)[0] not in [*CATALOGUE, FLOAT32] else named
    name = name_of(entry)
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
    entry = entry.model_copy(
        update={
            "name": name,
            "scheme": scheme,
            "group_size": size,
            "kv_cache_dtype": kv_cache_dtype,
            "engine_args": engine_args,
        }
    )
    _check_options(entry, place)
    _check_ignore(entry.ignore, place)
    return entry


def _advice_on(unknown: str, known: list[str]) -> str:
    """What to write instead. A name that is spelt like a format's is no typing error, however near another it is."""
    if "/" in unknown:
        return "For a checkpoint, write {checkpoint: ...}."
    if unknown in ("spinquant", "quarot"):
        return "For rotations, add `rotate: true` to a scheme, as in {scheme: w8a8, rotate: true}."
    own = "For any other format, give an llm-compressor `recipe:`, or a ready-made `checkpoint:`."
    if _FORMAT_NAME.fullmatch(unknown):
        return f"{own} The built-in schemes are {', '.join(known)}."
    return f"{suggest(unknown, known)} {own}"


def name_of(entry: SchemeEntry) -> str:
    """What plans and reports call an entry: its own `name`, or one made of its scheme and options."""
    if entry.name:
        return entry.name
    if entry.checkpoint:
        name = Path(entry.checkpoint).resolve().name
    elif entry.scheme:
        name = entry.scheme
    elif entry.recipe:
        name = Path(entry.recipe).stem
    elif entry.torchao_config:
        name = "torchao"
    else:
        name = BASELINE
    if entry.group_size and not split_name(name)[1]:
        name += f"-{entry.group_size}"
    if entry.bits:
        name += f"-{entry.bits:g}bit"
    if entry.rotate:
        name += "-rotated"
    if entry.kv_scales:
        return f"{name}-kv-scales"
    if entry.kv_cache_dtype:
        return f"{name}-kv-{entry.kv_cache_dtype}".removeprefix("baseline-")
    return name


def _check_options(entry: SchemeEntry, place: str) -> None:
    method = CATALOGUE.get(entry.scheme or "")
    takes_steps = method and method.library == "llmcompressor" and entry.scheme != AUTO and entry.load != "on-the-fly"
    if entry.bits and entry.scheme != AUTO:
        raise BadInputError(f"{place}`bits` is for `scheme: auto`, and `{entry.name}` has its own. Remove one of them.")
    for option in ("rotate", "kv_scales"):
        if getattr(entry, option) and not takes_steps:
            raise BadInputError(
                f"{place}`{option}` adds a step to the recipe of a checkpoint such as `w8a8`, `fp8` or `gptq`, and "
                f"`{entry.name}` takes none. Remove it, or choose such a scheme."
            )
    if entry.kv_scales and not str(entry.kv_cache_dtype).startswith("fp8"):
        raise BadInputError(f"{place}`kv_scales` are for a KV cache in FP8. Remove `kv_cache_dtype`.")
    applies = {
        "group_size": method and method.grouped,
        "calibration": (method and method.calibration_passes) or entry.recipe or entry.kv_scales,
        "ignore": method or entry.torchao_config or entry.recipe,
        "load": method or entry.torchao_config,
        "revision": entry.checkpoint,
    }
    for option, does_apply in applies.items():
        if getattr(entry, option) not in (None, []) and not does_apply:
            raise BadInputError(f"{place}`{option}` has no effect on `{entry.name}`. Remove it.")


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
