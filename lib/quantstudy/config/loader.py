"""One validation for parameters from anywhere, with errors that name the file and the line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantstudy.config.fields import USER_INPUT, normal_key
from quantstudy.config.study import Study, normal_path, place_in
from quantstudy.config.yaml_reader import KeyPath, no_break_space_hint, parse_yaml
from quantstudy.errors import BadInputError
from quantstudy.files import read_text, user_path
from quantstudy.paths import READY_STUDIES

Places = dict[KeyPath, str]

MAX_FILE_BYTES = 256_000


def find_study_file(name: str) -> Path:
    """The file that a path or the name of a ready study stands for."""
    ready = {path.stem: path for path in sorted(READY_STUDIES.glob("*.yaml"))}
    if user_path(name).is_file() or name not in ready:
        return Path(name)
    return ready[name]


def read_study(path: str | Path, **overrides: Any) -> Study:
    """The study in a file, with `overrides` in place of its keys."""
    values, places = read_values(user_path(path))
    kept = {key: value for key, value in values.items() if normal_key(key) not in overrides}
    return check_study(kept | overrides, places)


def read_values(path: Path) -> tuple[dict[str, Any], Places]:
    """A study file's values before validation, and the file and line of each."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise BadInputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a study. Is it one?")
    text = read_text(path)
    values, lines = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        advice = "A study is `key: value` lines, at least `model: ...`."
        raise BadInputError(f"{path} holds no parameters. {advice}{no_break_space_hint(text)}")
    places: Places = {(): str(path)}
    for keys, line in lines.items():
        places[normal_path(keys)] = f"{path}, line {line}"
    return values, places


def check_study(values: Mapping[str, Any], places: Places | None = None) -> Study:
    """Validates what a user wrote, which is stricter than loading a stored study."""
    try:
        study = Study.model_validate(dict(values), context=USER_INPUT)
    except ValidationError as error:
        raise BadInputError("\n".join(_describe(problem, places or {}) for problem in error.errors())) from None
    study._places = places or {}
    return study


def _describe(problem: ErrorDetails, places: Places) -> str:
    path = problem["loc"]
    name = ".".join(str(part + 1 if isinstance(part, int) else part) for part in path)
    if problem["type"] == "key":
        where = f"in `{name}`, " if name else ""
        return f"{place_in(places, (*path, str(problem['ctx']['key'])))}{where}{problem['msg']}"
    if problem["type"] == "missing":
        return f"{place_in(places, path)}`{name}` is required. Add it."
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "must be a mapping, such as {name: value}"
    # Only plain mistakes echo the value: a refused mapping may hold a secret.
    is_plain_mistake = problem["type"] != "value_error" and _is_scalar(problem["input"])
    echo = f", not `{problem['input']}`" if is_plain_mistake else ""
    subject = f"`{name}`: " if name else ""
    sentence = f"{message[0].lower()}{message[1:]}{echo}"
    stop = "" if sentence.endswith((".", "?")) else "."
    return f"{place_in(places, path)}{subject}{sentence}{stop}"


def _is_scalar(value: object) -> bool:
    return not isinstance(value, dict | list)
