"""One validation for parameters from anywhere, with errors that name the file and the line."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, MappingNode, Node, SequenceNode, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from quantstudy.config.fields import normal_key
from quantstudy.config.study import Study, place_in
from quantstudy.errors import BadInputError
from quantstudy.files import read_text
from quantstudy.paths import READY_STUDIES

Places = dict[tuple[str | int, ...], str]

MAX_FILE_BYTES = 256_000
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 20


def find_study_file(name: str) -> Path:
    """A path, or the name of a ready study."""
    ready = {path.stem: path for path in sorted(READY_STUDIES.glob("*.yaml"))}
    if Path(name).expanduser().is_file() or name not in ready:
        return Path(name)
    return ready[name]


def read_study(path: str | Path, **overrides: Any) -> Study:
    values, places = read_values(Path(path).expanduser())
    kept = {key: value for key, value in values.items() if normal_key(key) not in overrides}
    return check_study(kept | overrides, places)


def read_values(path: Path) -> tuple[dict[str, Any], Places]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise BadInputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a study. Is it one?")
    text = read_text(path)
    if odd := re.search(r"[\u00a0\u200b\u2018\u2019\u201c\u201d]", re.sub(r"(?m)(^|\s)#.*", r"\1", text)):
        line = odd.string.count("\n", 0, odd.start()) + 1
        name = unicodedata.name(odd[0]).lower()
        raise BadInputError(f"{path}, line {line}: YAML reads this {name} as a letter. Retype it as a plain one.")
    try:
        places = _locate_values(YAML(typ="safe", pure=True).compose(text), path)
        values = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        raise BadInputError(_describe_yaml_error(error, path)) from None
    except RecursionError:
        raise BadInputError(f"{path} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    if not isinstance(values, dict):
        raise BadInputError(f"{path} holds no parameters. A study is `key: value` lines, at least `model: ...`.")
    return values, places


def check_study(values: Mapping[str, Any], places: Places | None = None) -> Study:
    try:
        study = Study.model_validate(dict(values))
    except ValidationError as error:
        raise BadInputError("\n".join(_describe(problem, places or {}) for problem in error.errors())) from None
    study._places = places or {}
    return study


def _locate_values(root: Node | None, file: Path) -> Places:
    def walk(node: Node, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], int]]:
        if len(path) > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, MappingNode):
            for key, value in node.value:
                here = (*path, normal_key(key.value))
                yield here, key.start_mark.line
                yield from walk(value, here)
        elif isinstance(node, SequenceNode):
            for index, value in enumerate(node.value):
                yield (*path, index), value.start_mark.line
                yield from walk(value, (*path, index))

    places: Places = {(): str(file)}
    for count, (path, line) in enumerate(walk(root, ()) if root else ()):
        if count >= MAX_VALUES:
            raise BadInputError(f"{file} expands to more than {MAX_VALUES:,} values. Use fewer aliases.")
        places[path] = f"{file}, line {line + 1}"
    return places


def _describe_yaml_error(error: Exception, file: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    place = f"{file}, line {mark.line + 1}" if mark else str(file)
    problem = str(getattr(error, "problem", None) or error).splitlines()[0]
    if isinstance(error, DuplicateKeyError):
        return f"{place}: {problem.partition(' with value')[0]}. Keep one of the two."
    return f"{place}: this is not valid YAML ({problem}). Check brackets and quotes, and indent with spaces."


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
    echo = f", not `{problem['input']}`" if problem["type"] != "value_error" and _is_scalar(problem["input"]) else ""
    subject = f"`{name}`: " if name else ""
    return f"{place_in(places, path)}{subject}{message[0].lower()}{message[1:]}{echo}."


def _is_scalar(value: object) -> bool:
    return not isinstance(value, dict | list)
