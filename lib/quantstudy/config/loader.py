"""Reading and validating a study from anywhere, with its lists swept, and errors that name the file and the line."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantstudy import redaction
from quantstudy.config.fields import MAX_FILE_BYTES, USER_INPUT, KeyPath, Name, Section, as_list, normal_key, parse_yaml
from quantstudy.config.python_objects import is_of_class, with_objects_written
from quantstudy.config.serve_command import with_command_read
from quantstudy.config.study import SWEPT_OPTIONS, Study, normal_path, place_in
from quantstudy.errors import BadInputError, Mistakes, at_place
from quantstudy.files import read_text, user_path
from quantstudy.paths import READY_STUDIES

STUDY_FILE = "study.yaml"  # in a run
INPUTS = "inputs"  # beside it: the files that it names

_TEXT_KEYS = {
    key
    for section in Section.__subclasses__()
    for key, field in section.model_fields.items()
    if field.annotation in (str, str | None, Name | None)
}

Places = dict[KeyPath, str]  # the file and line of each value
Check = Callable[[Study], object]

_MOST_COMBINATIONS = 200
_UNTELLING = ("_version", "code")  # keys whose values never go into the name of a swept scheme
_SELF_EVIDENT = ("group_size", "_data")  # keys whose numbers go into it alone, as in `awq-32` beside `awq-samples8`


def find_study_file(name: str) -> Path:
    """The file that a path, a run's folder or the name of a ready study stands for."""
    if (user_path(name) / STUDY_FILE).is_file():
        return Path(name, STUDY_FILE)
    ready = {path.stem: path for path in sorted(READY_STUDIES.glob("*.yaml"))}
    if user_path(name).is_file() or name not in ready:
        return Path(name)
    return ready[name]


def read_study(path: str | Path, also: Check | None = None, /, **overrides: Any) -> Study:
    """The study in a file, with `overrides` in place of its keys."""
    values, places = read_values(user_path(path))
    kept = {key: value for key, value in values.items() if normal_key(key) not in overrides}
    return check_study(kept | overrides, places, also)


def read_values(path: Path) -> tuple[dict[str, Any], Places]:
    """A study file's values before validation, and the file and line of each."""
    values, lines = parse_yaml(read_text(path, MAX_FILE_BYTES), str(path), _TEXT_KEYS)
    if not isinstance(values, dict):
        raise BadInputError(f"{path} holds no parameters. A study is `key: value` lines, at least `model: ...`.")
    places: Places = {(): str(path)}
    for keys, line in lines.items():
        places[normal_path(keys)] = f"{path}, line {line}"
    folder = path.resolve().parent
    if path.name == STUDY_FILE and (folder / "run.json").exists():
        # A run's study names the run's copies of its inputs, and must find them from any working folder.
        values = redaction.with_texts(
            values, lambda text: str(folder / text) if text.startswith(f"{INPUTS}/") else text
        )
    return values, places


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads the command's `KEY=VALUE` words, each as the line `KEY: VALUE` of a study file would be."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        if not (found := re.fullmatch(r"([\w-]+)=(.+)", assignment)):
            raise BadInputError("--set takes a study's key and its value on one line, as in `--set limit=200`.")
        key = normal_key(found[1])
        values |= parse_yaml(f"{key}: {found[2]}", f"--set {key}", _TEXT_KEYS)[0]
    return values


def _with_sweeps_spelt_out(values: dict[str, Any], places: Places) -> tuple[dict[str, Any], Places]:
    """Expands the lists within `schemes`. Each new entry has the line of the one that it came from."""
    key = next((key for key in values if normal_key(key) == "schemes"), "schemes")
    try:
        given = as_list(values.get(key))
    except BadInputError:  # which validation names, with the study's other mistakes
        given = []
    entries = [(index, entry) for index, written in enumerate(given) for entry in swept(written)]
    if not entries:
        return values, places
    moved = {path: place for path, place in places.items() if path[:1] != ("schemes",) or len(path) == 1}
    for new, (old, _) in enumerate(entries):
        moved |= {("schemes", new, *path[2:]): place for path, place in places.items() if path[:2] == ("schemes", old)}
    return values | {key: [entry for _, entry in entries]}, moved


def check_study(values: Mapping[str, Any], places: Places | None = None, also: Check | None = None) -> Study:
    """Validates what a user wrote, which is stricter than loading a stored study, and takes its secrets out.

    If it is refused, `also` looks for further mistakes in the keys that have none, so that all are named at once.
    """
    with at_place(place_in(places or {}, ("serve",))):
        values = with_command_read(as_written(dict(values)))
    values, places = _with_sweeps_spelt_out(values, places or {})
    try:
        return _concealed(_validated(values, places))
    except ValidationError as error:
        mistakes = Mistakes()
        mistakes.messages += [line for problem in error.errors() for line in _describe(problem, places)]
        faulty = {normal_key(problem["loc"][0]) for problem in error.errors() if problem["loc"]}
        rest = {key: value for key, value in values.items() if normal_key(key) not in faulty}
        with mistakes.noted(), contextlib.suppress(ValidationError):
            if also:
                also(_validated(rest, places))
        raise BadInputError("\n".join(dict.fromkeys(mistakes.messages))) from None


def _validated(values: dict[str, Any], places: Places) -> Study:
    study = Study.model_validate(values, context=USER_INPUT)
    study._places = places
    return study


def _concealed(study: Study) -> Study:
    """Replaces a study's secrets with references. A reference that the user wrote must have a value."""
    entries = study.schemes or []
    given = [part.model_dump(include={"env", "engine_args"}, exclude_unset=True) for part in (study, *entries)]
    found: redaction.Secrets = {}
    for name in redaction.references_in(given):
        value = redaction.value_of(name)
        if value is None:
            raise BadInputError(f"{study.place('env')}the study refers to ${{{name}}}. Export {name} in your shell.")
        found[name] = value
    of_study, *of_entries = redaction.conceal(given, found)
    redaction.keep(found)
    if entries:
        pairs = zip(entries, of_entries, strict=True)
        of_study["schemes"] = [entry.model_copy(update=update) for entry, update in pairs]
    return study.model_copy(update=of_study)


def _describe(problem: ErrorDetails, places: Places) -> list[str]:
    path = problem["loc"]
    name = ".".join(str(part + 1 if isinstance(part, int) else part) for part in path)
    if problem["type"] == "extra_forbidden":  # whose value `Section` has replaced with advice
        where = f"in `{name.rpartition('.-')[0]}`, " if len(path) > 1 else ""
        return [f"{place_in(places, path)}{where}{problem['input']}"]
    if problem["type"] == "missing":
        return [f"{place_in(places, path)}`{name}` is required. Add it."]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "must be a mapping, such as {name: value}"
    # Only plain mistakes echo the value: a refused mapping may hold a secret.
    is_plain_mistake = problem["type"] != "value_error" and not isinstance(problem["input"], dict | list)
    echo = f", not `{problem['input']}`" if is_plain_mistake else ""
    subject = f"`{name}`: " if name else ""
    sentences = f"{message[0].lower()}{message[1:]}{echo}".splitlines()
    return [f"{place_in(places, path)}{subject}{line}{'' if line.endswith(('.', '?')) else '.'}" for line in sentences]


def as_written(value: Any) -> Any:
    """Python's objects as a study file would hold them: paths, tuples, NumPy's numbers, configs and methods."""
    if isinstance(value, dict):
        return {key: as_written(item) for key, item in with_objects_written(value).items()}
    if isinstance(value, list | tuple | range):
        return [as_written(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_of_class(value, "AOBaseConfig"):
        from torchao.core.config import config_to_dict

        try:
            return config_to_dict(value)
        except (TypeError, ValueError) as error:
            raise BadInputError(f"torchao cannot write this {type(value).__name__} for a server: {error}") from None
    return value.tolist() if type(value).__module__ == "numpy" else value


def swept(entry: Any) -> list[Any]:
    """An entry for each combination of the options that are lists."""
    if not isinstance(entry, dict):
        return [entry]
    if "_type" in entry:
        return [{"torchao_config": entry}]
    combinations = _combinations(entry, SWEPT_OPTIONS)
    name_key = next((key for key in entry if normal_key(key) == "name"), None)
    if not (name_key and entry[name_key] and len(combinations) > 1):
        return combinations
    return [
        combination | {name_key: f"{entry[name_key]}-{label}".rstrip("-")}
        for combination, label in zip(combinations, differences(combinations), strict=True)
    ]


def _combinations(options: dict[str, Any], sweeps: tuple[str, ...] | None) -> list[dict[str, Any]]:
    choices = {}
    for key, value in options.items():
        if normal_key(key) == "calibration" and isinstance(value, dict):
            choices[key] = _combinations(value, None)
        else:
            is_swept = value and isinstance(value, list) and (sweeps is None or normal_key(key) in sweeps)
            choices[key] = value if is_swept else [value]
    if math.prod(map(len, choices.values())) > _MOST_COMBINATIONS:
        raise BadInputError(f"The lists of one scheme make more than {_MOST_COMBINATIONS} entries. Shorten them.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def differences(entries: list[dict[str, Any]]) -> list[str]:
    """For each entry, the values in which the entries are not all alike."""
    flat = [_flattened(entry) for entry in entries]
    paths = dict.fromkeys(path for entry in flat for path in entry)
    differing = [path for path in paths if any(entry.get(path) != flat[0].get(path) for entry in flat)]
    return ["-".join(filter(None, (_label(path, entry.get(path)) for path in differing)))[:60] for entry in flat]


def _flattened(value: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    if not isinstance(value, dict):
        return {path: value}
    parts = (_flattened(item, (*path, normal_key(key))) for key, item in value.items() if key not in _UNTELLING)
    return {inner: item for part in parts for inner, item in part.items()}


def _label(path: tuple[str, ...], value: Any) -> str:
    if value is None or isinstance(value, bool):
        return path[-1] if value else ""
    if isinstance(value, list):
        return "+".join(map(str, value))
    if isinstance(value, str):
        return Path(value).name.removesuffix("Config")
    return f"{value:g}" if path[-1] in _SELF_EVIDENT else f"{path[-1]}{value:g}"
