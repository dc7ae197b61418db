"""One validation for parameters from anywhere, with errors that name the file and the line."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantstudy import redaction
from quantstudy.config.fields import USER_INPUT, as_list, normal_key
from quantstudy.config.serve_command import with_command_read
from quantstudy.config.study import Study, normal_path, place_in
from quantstudy.config.sweeps import as_written, swept
from quantstudy.config.yaml_reader import MAX_FILE_BYTES, KeyPath, no_break_space_hint, parse_yaml
from quantstudy.errors import BadInputError, Mistakes, at_place
from quantstudy.files import read_text, user_path
from quantstudy.paths import READY_STUDIES

STUDY_FILE = "study.yaml"  # in a run
INPUTS = "inputs"  # beside it: the files that it names

Places = dict[KeyPath, str]

Check = Callable[[Study], object]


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
    text = read_text(path, MAX_FILE_BYTES)
    values, lines = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        advice = "A study is `key: value` lines, at least `model: ...`."
        raise BadInputError(f"{path} holds no parameters. {advice}{no_break_space_hint(text)}")
    places: Places = {(): str(path)}
    for keys, line in lines.items():
        places[normal_path(keys)] = f"{path}, line {line}"
    return _with_inputs_beside(values, path.resolve().parent) if path.name == STUDY_FILE else values, places


def _with_inputs_beside(value: Any, folder: Path) -> Any:
    """A run's study file names the run's own copies of its inputs, and so works from any folder."""
    if isinstance(value, dict):
        return {key: _with_inputs_beside(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_inputs_beside(item, folder) for item in value]
    is_input = isinstance(value, str) and value.startswith(f"{INPUTS}/") and (folder / "run.json").exists()
    return str(folder / value) if is_input else value


def _with_sweeps_spelt_out(values: dict[str, Any], places: Places) -> tuple[dict[str, Any], Places]:
    """Each of the new entries has the place of the one that it came from."""
    key = next((key for key in values if normal_key(key) == "schemes"), None)
    try:
        given = as_list(values[key]) if key else []
    except ValueError:  # which validation names
        given = []
    entries = [(index, entry) for index, own in enumerate(given) for entry in swept(own)]
    if not (key and entries):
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
        study = Study.model_validate(dict(values), context=USER_INPUT)
    except ValidationError as error:
        mistakes = Mistakes()
        mistakes.messages += [line for problem in error.errors() for line in _describe(problem, places)]
        faulty = {normal_key((*problem["loc"], problem.get("ctx", {}).get("key"))[0]) for problem in error.errors()}
        rest = {key: value for key, value in values.items() if normal_key(key) not in faulty}
        with mistakes.noted(), contextlib.suppress(ValidationError):
            if also:
                also(_placed(Study.model_validate(rest, context=USER_INPUT), places))
        raise BadInputError("\n".join(dict.fromkeys(mistakes.messages))) from None
    return _concealed(_placed(study, places))


def _placed(study: Study, places: Places) -> Study:
    study._places = places
    return study


def _concealed(study: Study) -> Study:
    """The study with references in place of its secrets. Those that the user wrote must have a value."""
    entries = study.schemes or []
    given = [part.model_dump(include={"env", "engine_args"}, exclude_unset=True) for part in (study, *entries)]
    found: redaction.Secrets = {}
    for name in redaction.references_in(given):
        value = redaction.value_of(name)
        if value is None:
            raise BadInputError(f"{study.place('env')}the study refers to ${{{name}}}. Export {name} in your shell.")
        found[name] = value
    own, *theirs = redaction.conceal(given, found)
    redaction.keep(found)
    if entries:
        own["schemes"] = [entry.model_copy(update=update) for entry, update in zip(entries, theirs, strict=True)]
    return study.model_copy(update=own)


def _describe(problem: ErrorDetails, places: Places) -> list[str]:
    path = problem["loc"]
    name = ".".join(str(part + 1 if isinstance(part, int) else part) for part in path)
    if problem["type"] == "key":
        where = f"in `{name}`, " if name else ""
        return [f"{place_in(places, (*path, str(problem['ctx']['key'])))}{where}{problem['msg']}"]
    if problem["type"] == "missing":
        return [f"{place_in(places, path)}`{name}` is required. Add it."]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "must be a mapping, such as {name: value}"
    # Only plain mistakes echo the value: a refused mapping may hold a secret.
    is_plain_mistake = problem["type"] != "value_error" and _is_scalar(problem["input"])
    echo = f", not `{problem['input']}`" if is_plain_mistake else ""
    subject = f"`{name}`: " if name else ""
    sentences = f"{message[0].lower()}{message[1:]}{echo}".splitlines()
    return [f"{place_in(places, path)}{subject}{line}{'' if line.endswith(('.', '?')) else '.'}" for line in sentences]


def _is_scalar(value: object) -> bool:
    return not isinstance(value, dict | list)
