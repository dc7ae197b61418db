"""Reading a study's values as people type them: YAML with its lines, `a, b` for a list, and any letter case."""

import contextlib
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError

from quantstudy.errors import BadInputError, suggest
from quantstudy.files import read_text, user_path
from quantstudy.redaction import is_credential_key

MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 20
MAX_FILE_BYTES = 256_000
_PASTED = re.compile("[\u00a0\u200b]|^[\u2018\u201c\u201e]")  # invisible spaces, and curly quotes

KeyPath = tuple[str | int, ...]  # the keys and indices that lead to a value

# The validation context for what a user wrote. A stored study is loaded without it, so no new refusal can lock it out.
USER_INPUT = "user input"

OFF: Literal["off"] = "off"
AUTO: Literal["auto"] = "auto"

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Far beyond any real study. Past these, a plan's arithmetic or a block's memory would fail before a server did.
_LARGEST_NUMBER = 10**12
_SMALLEST_NUMBER = 1e-9
_FEWEST_BARE_BYTES = 100_000
_LARGEST = dict.fromkeys(
    ["rounds", "rate", "concurrency", "prefixes", "samples", "num_fewshot", "tensor_parallel", "pipeline_parallel"],
    100_000,
) | dict.fromkeys(["input_tokens", "output_tokens", "length", "context_length", "thinking_tokens", "group_size"], 10**8)


Role = Literal["model", "setting", "requests", "trace", "items", "tasks", "mirror", "output"]


def read_yaml(path: Path) -> Any:
    """Reads a user's YAML file. Dates stay text, and a fault is refused with its line."""
    return parse_yaml(read_text(path, MAX_FILE_BYTES), str(path))[0]


def parse_yaml(text: str, source: str, text_keys: Container[str] = ()) -> tuple[Any, dict[KeyPath, int]]:
    """Parses YAML 1.2 into its values and the line of each. `source` names the text in a refusal.

    A date stays text. So does a number under `env` or one of `text_keys`, since the tag `1.10` is not the tag `1.1`.
    """
    reader = YAML(typ="safe", pure=True)
    try:
        root = reader.compose(text)
        if root is None:
            return None, {}
        lines = _locate_values(root, source, text_keys)
        return reader.constructor.construct_document(root), lines
    except (YAMLError, ValueError, KeyError, TypeError) as error:  # the last three come from tags, as in `!!int x`
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = str(getattr(error, "problem", None) or error).splitlines()[0]
        problem = problem.partition(" with value")[0]  # which may be a secret
        raise BadInputError(f"{place}: this is not valid YAML ({problem}). Check keys, quotes and indents.") from None
    except RecursionError:
        raise BadInputError(f"{source} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None


def _locate_values(root: Node, source: str, text_keys: Container[str]) -> dict[KeyPath, int]:
    """Finds the line of each value, and refuses a text that is too large before anything is built from its nodes."""
    lines: dict[KeyPath, int] = {}
    for count, (path, node) in enumerate(_walk(root, ())):
        line = lines.setdefault(path, node.start_mark.line + 1)
        if count >= 2 * MAX_VALUES:  # a key and its value are two nodes
            raise BadInputError(f"{source} expands to more than {MAX_VALUES:,} values. Use fewer aliases.")
        if isinstance(node, ScalarNode) and not node.style and _PASTED.search(node.value):
            raise BadInputError(f"{source}, line {line}: this has curly quotes or an invisible space. Retype it.")
        keys = [normal_key(part) for part in path if isinstance(part, str)]
        is_text = bool(keys) and (keys[-1] in text_keys or "env" in keys) and "engine_args" not in keys
        if str(node.tag).endswith((":int", ":float", ":timestamp") if is_text else ":timestamp"):
            node.tag = "tag:yaml.org,2002:str"
    return {path: line for path, line in lines.items() if path}


def _walk(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    """Yields a node and all that lie below it. It removes the empty items that a lone `-` makes."""
    if len(path) > MAX_DEPTH:
        raise RecursionError
    yield path, node
    if isinstance(node, MappingNode):
        for key, value in node.value:
            below = (*path, key.value if isinstance(key, ScalarNode) else "?")
            yield below, key
            yield from _walk(value, below)
    elif isinstance(node, SequenceNode):
        node.value = [item for item in node.value if item.value != "" or item.style]
        for index, item in enumerate(node.value):
            yield from _walk(item, (*path, index))


@dataclass(frozen=True)
class NamesFile:
    """Marks a key whose value can be a path. `config/named_files.py` says what each role means."""

    role: Role


def role_of(section: type[BaseModel], key: str) -> Role | None:
    return next((mark.role for mark in section.model_fields[key].metadata if isinstance(mark, NamesFile)), None)


def normal_key(key: object) -> str:
    """Spells a key as the fields do: `--Trust-Remote-Code` is `trust_remote_code`."""
    return str(key).strip().lstrip("-").lower().replace("-", "_")


def _parse(value: Any) -> Any:
    """Reads a list, a mapping or a null out of text, since papermill's -p hands them over as text."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("", "null", "none", "~"):
        return None
    if not text.startswith(("[", "{")):
        return text
    return parse_yaml(text, "the value", ("name", "revision"))[0]


def as_list(value: Any) -> Any:
    value = _off_as_none(value)
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _as_list_or_none(value: Any) -> Any:
    return None if _parse(value) is None else as_list(value)


# For a setting whose None means "as the study says". It is left out of a dump, where it would read as "off".
AS_THE_STUDY: Any = Field(default=None, exclude_if=lambda value: value is None)


def off_or_unset(value: Any, info: ValidationInfo) -> Any:
    """Reads a value that is off as `OFF`. In a stored study, None means that the key was left out, and stays."""
    is_off = _off_as_none(value) is None and (value is not None or info.context == USER_INPUT)
    return OFF if is_off else value


def _as_word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _off_as_none(value: Any) -> Any:
    value = _parse(value)
    is_off = value is False or (isinstance(value, str) and _WORDS.get(value.lower()) is False)
    return None if is_off else value


def _as_numbers(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value.strip()):
        raise ValueError(f"`{value}` could be one number or several; write {value.replace(',', '')} or [{value}]")
    return _as_list_or_none(_off_as_none(value))


def _as_share(value: Any, info: ValidationInfo) -> Any:
    """Reads a percentage as a share: `3%` is 0.03."""
    value = _not_boolean(_off_as_none(value))
    percent = re.fullmatch(r"(\d+\.?\d*) ?%", value) if isinstance(value, str) else None
    if not percent:
        return value
    if float(percent[1]) > 100 and info.context == USER_INPUT:
        raise ValueError(f"`{value}` is more than the whole; write at most 100%")
    return float(percent[1]) / 100


def _as_bytes(value: Any, info: ValidationInfo) -> Any:
    """Reads a size, such as `5GB`, `4.5 GiB` or `114M`. A bare number is bytes, and a small one has lost its unit."""
    value = _not_boolean(_off_as_none(value))
    if value is None or info.context != USER_INPUT:
        return value
    size = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt]i?)b?)?", str(value).lower())
    if not size or (not size[2] and float(size[1]) < _FEWEST_BARE_BYTES):
        raise ValueError(f"`{value}` is not a size; write a number and its unit, such as 5GB, 4.5GiB or 114MB")
    return round(float(size[1]) * ByteSize.byte_sizes[f"{size[2] or ''}b"])


def as_mapping(value: Any) -> dict[str, Any]:
    value = _off_as_none(value) or {}
    if not isinstance(value, dict):
        raise ValueError("must be a mapping, such as {name: value}")
    return value


def _as_engine_args(value: Any, info: ValidationInfo) -> dict[str, Any]:
    """Reads vLLM's flags. A `config` file is read here, so that the study holds its content and hides its secrets."""
    flags = {_as_flag_name(key): _as_engine_value(item) for key, item in as_mapping(value).items()}
    if info.context != USER_INPUT or "config" not in flags:
        return flags
    in_file = read_yaml(user_path(str(flags.pop("config"))))
    if not isinstance(in_file, dict):
        raise ValueError("`config` names no config file of vLLM's, which has a `flag: value` on each line")
    return _as_engine_args({name: item for name, item in in_file.items() if item != []}, info) | flags


def _as_flag_name(key: object) -> str:
    """Spells a flag as the fields do. What follows a dot is a key within its mapping, and stays as it was typed."""
    flag, dot, inner = str(key).strip().partition(".")
    return f"{normal_key(flag)}{dot}{inner}"


def _as_template_kwargs(value: Any, info: ValidationInfo) -> dict[str, Any]:
    """Reads a chat template's variables, whose names stay as they were typed."""
    variables = {}
    for key, item in as_mapping(value).items():
        if info.context == USER_INPUT and is_credential_key(str(key)):
            raise ValueError(f"`{key}` looks like a secret, and these go into prompts and into the run; remove it")
        variables[str(key).strip()] = item if str(item).startswith("{") else _as_engine_value(item)
    return variables


def _as_engine_value(value: Any) -> Any:
    """Reads a switch or a JSON object out of text, and a number if it would be written the same way again."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        if value.lstrip().startswith("{"):
            return json.loads(value)
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d*[1-9])?", value):
        return json.loads(value)
    return _WORDS.get(value.lower(), value)


def _as_environment(value: Any, info: ValidationInfo) -> dict[str, str]:
    """Reads environment variables. A switch becomes 1 or 0, and anything else stays as it was typed."""
    variables = {}
    for name, item in as_mapping(value).items():
        if info.context == USER_INPUT and not _VARIABLE_NAME.fullmatch(str(name).strip()):
            raise ValueError(f"`{name}` cannot name a variable; use letters, digits and `_`, with no digit first")
        item = int(item) if isinstance(item, bool) else item
        variables[str(name)] = "" if item is None else str(item)
    return variables


def _check_size(value: Any, largest: float) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, largest)
    elif isinstance(value, int | float) and abs(value) > largest:
        raise ValueError(f"the limit is {largest:,}; lower it")
    elif isinstance(value, float) and 0 < value < _SMALLEST_NUMBER and largest < _LARGEST_NUMBER:
        raise ValueError(f"the least is {_SMALLEST_NUMBER:g}; raise it")


Parsed = BeforeValidator(_parse)
Listed = BeforeValidator(as_list)
ListedOrNone = BeforeValidator(_as_list_or_none)
OrOff = BeforeValidator(_off_as_none)
Numbers = BeforeValidator(_as_numbers)
Share = BeforeValidator(_as_share)
Word = BeforeValidator(_as_word)
Numeric = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1), Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Numeric]
Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]
OptionalText = Annotated[str | None, Parsed]
OptionalCount = Annotated[Count | None, OrOff]
OptionalPositive = Annotated[Positive | None, OrOff]
CountOrZero = Annotated[int, Field(ge=0), Numeric, BeforeValidator(lambda value: _off_as_none(value) or 0)]
OptionalSize = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_as_bytes)]
OptionalFlag = Annotated[bool | None, Parsed]
EngineArgs = Annotated[dict[str, Any], BeforeValidator(_as_engine_args)]
TemplateKwargs = Annotated[dict[str, Any], BeforeValidator(_as_template_kwargs)]
Environment = Annotated[dict[str, str], BeforeValidator(_as_environment)]
CountOrAuto = Annotated[CountOrZero, BeforeValidator(lambda value: 0 if _as_word(value) == AUTO else value)]


def _as_limit(value: Any) -> Any:
    """Checks a count by itself, so that a mistake gets one message and not one for each form."""
    if _as_word(value) == AUTO:
        return AUTO
    return TypeAdapter(Annotated[Count | None, OrOff]).validate_python(value)


Limit = Annotated[Count | Literal["auto"] | None, BeforeValidator(_as_limit)]


def _as_task_limit(value: Any, info: ValidationInfo) -> Any:
    return OFF if off_or_unset(value, info) == OFF else _as_limit(value)


TaskLimit = Annotated[Count | Literal["auto", "off"] | None, BeforeValidator(_as_task_limit)]


def _as_degrees(value: Any) -> Any:
    """Checks the counts by themselves, so that a mistake gets one message and not one for each form."""
    counts = TypeAdapter(Annotated[list[Count], Field(min_length=1), Numbers]).validate_python(value)
    return counts[0] if len(counts) == 1 else list(dict.fromkeys(counts))


Degrees = Annotated[Count | list[Count], BeforeValidator(_as_degrees)]


class Section(BaseModel):
    """A mapping in a study, which refuses an unknown key and names the nearest one."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    @classmethod
    def from_text(cls, text: str) -> Any:
        """What a bare word stands for, where the section has such a short form."""
        return text

    @classmethod
    def complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Fills in keys that follow from others."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        """Spells the keys as the fields do. A wrong key is left for pydantic to forbid, with advice as its value."""
        given = _parse(given)
        if isinstance(given, str | int | float) and not isinstance(given, bool):
            given = cls.from_text(str(given))
        if not isinstance(given, dict):
            return given
        values: dict[str, Any] = {}
        for key, value in given.items():
            name = normal_key(key)
            if name in values:
                values[f"-{name}"] = f"duplicate key `{key}`. Keep one of the two."
            elif name not in cls.model_fields:
                values[f"-{name}"] = f"unknown key `{key}`. {suggest(name, cls.model_fields)}"
            elif name == "revision" and type(value) in (int, float):  # as papermill and Python read 1.10 and 0123
                values[f"-{name}"] = f"number for the key `{key}`. Put it in quotes, or it may lose a 0."
            else:
                values[name] = value
        return cls.complete(values)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_value(cls, given: Any, read: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Checks a user's numbers and paths, and hands any refusal to pydantic, which adds the key that it is about."""
        key = str(info.field_name)
        try:
            value = read(given)
            if info.context == USER_INPUT:
                _check_size(value, _LARGEST.get(key, _LARGEST_NUMBER))
                if isinstance(value, str) and role_of(cls, key):
                    user_path(value)
        except BadInputError as error:
            raise ValueError(str(error)) from None
        return value
