"""Field types that read values as people type them: `a, b` for a list, any letter case, YAML inside a string."""

import contextlib
import json
import re
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from quantstudy.config.flags import config_file_flags
from quantstudy.config.yaml_reader import Spelt, Unquoted, parse_yaml, plain
from quantstudy.errors import BadInputError, suggest
from quantstudy.files import user_path
from quantstudy.redaction import is_credential_key

# The validation context for what a user wrote. A stored study is loaded without it, so no new refusal can lock it out.
USER_INPUT = "user input"

OFF: Literal["off"] = "off"

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CURLY_QUOTED = re.compile(r"[\u2018\u201c\u201e].*[\u2018\u2019\u201c\u201d]")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Far beyond any real study. Past these, a plan's arithmetic or a block's memory would fail before a server did.
_LARGEST_NUMBER = 10**12
_SMALLEST_NUMBER = 1e-9
_LARGEST = dict.fromkeys(
    ["rounds", "rate", "concurrency", "prefixes", "samples", "num_fewshot", "tensor_parallel", "pipeline_parallel"],
    100_000,
) | dict.fromkeys(["input_tokens", "output_tokens", "length", "context_length", "thinking_tokens", "group_size"], 10**8)


Role = Literal["model", "setting", "requests", "trace", "items", "tasks", "mirror", "output"]


@dataclass(frozen=True)
class NamesFile:
    """Marks a key whose value can be a path. `config/named_files.py` says what each role means."""

    role: Role


def role_of(section: type[BaseModel], key: str) -> Role | None:
    return next((mark.role for mark in section.model_fields[key].metadata if isinstance(mark, NamesFile)), None)


def normal_key(key: object) -> str:
    """A key as the fields spell it: `--Trust-Remote-Code` is `trust_remote_code`."""
    return str(key).strip().lstrip("-").lower().replace("-", "_")


def _parse(value: Any) -> Any:
    """Reads a list, a mapping or a null out of text, which is how papermill's -p hands them over."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("", "null", "none", "~"):
        return None
    if not text.startswith(("[", "{")):
        return text
    try:
        return parse_yaml(text, "the value").value
    except BadInputError:
        raise ValueError("this starts like a list or a mapping but is not one; check its brackets") from None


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


def own_off(value: Any, info: ValidationInfo) -> Any:
    """A study that an earlier release stored has None where the key was left out."""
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


def as_mapping(value: Any) -> dict[str, Any]:
    value = _off_as_none(value) or {}
    if not isinstance(value, dict):
        raise ValueError("must be a mapping, such as {name: value}")
    return value


def _as_engine_args(value: Any, info: ValidationInfo) -> dict[str, Any]:
    """A config file is read here, so that the study holds its content, and none of its secrets."""
    flags = {_as_flag_name(key): _as_engine_value(item) for key, item in as_mapping(value).items()}
    if info.context != USER_INPUT or "config" not in flags:
        return flags
    try:
        return _as_engine_args(config_file_flags(str(flags.pop("config"))), info) | flags
    except BadInputError as error:
        raise ValueError(str(error)) from None


def _as_flag_name(key: object) -> str:
    """What follows a dot is a key within the flag's mapping, which stays as it was typed."""
    flag, dot, inner = str(key).strip().partition(".")
    return f"{normal_key(flag)}{dot}{inner}"


def _as_template_kwargs(value: Any, info: ValidationInfo) -> dict[str, Any]:
    """The keys are a template's own variables, so they stay as they were typed."""
    for key in as_mapping(value):
        if info.context == USER_INPUT and is_credential_key(str(key)):
            raise ValueError(f"`{key}` looks like a secret, and these go into prompts and into the run; remove it")
    return {
        str(key).strip(): item if str(item).startswith("{") else _as_engine_value(item)
        for key, item in as_mapping(value).items()
    }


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
    variables = {str(name): _as_variable_value(item) for name, item in as_mapping(value).items()}
    for name in variables:
        if info.context == USER_INPUT and not _VARIABLE_NAME.fullmatch(name.strip()):
            raise ValueError(f"`{name}` cannot name a variable; use letters, digits and `_`, with no digit first")
    return variables


def _as_variable_value(value: Any) -> str:
    """A switch becomes 1 or 0, and anything else stays as it was typed."""
    if isinstance(value, Unquoted):
        value = _WORDS.get(value.lower(), value)
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else str(_as_typed(value))


def _as_typed(value: Any) -> Any:
    """Turns numbers back into the text that they were read from."""
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    return value.text if isinstance(value, Spelt) else value


def _holds_text(annotation: Any) -> bool:
    """Whether a field's type is text, or a list of texts."""
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if origin is Annotated:
        return _holds_text(parts[0])
    if origin in (None, dict):
        return annotation in (str, NoneType)
    return all(_holds_text(part) for part in parts)


def _check_pasted_text(value: Any) -> None:
    """Refuses what a word processor puts around a value, which would become part of it."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _check_pasted_text(item)
    elif isinstance(value, str) and _CURLY_QUOTED.fullmatch(value):
        raise ValueError("its curly quotes would be part of the value; retype them as plain ones")
    elif isinstance(value, str) and "\u200b" in value:
        raise ValueError("holds a zero-width space, which does not show; retype it")


def _check_size(value: Any, largest: float) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, largest)
    elif isinstance(value, int | float) and abs(value) > largest:
        raise ValueError(f"the limit is {largest:,}; lower it")
    elif isinstance(value, float) and 0 < value < _SMALLEST_NUMBER and largest < _LARGEST_NUMBER:
        raise ValueError(f"the least is {_SMALLEST_NUMBER:g}; raise it")


def _check_path(path: str) -> None:
    if "\0" in path:
        raise ValueError("a path cannot hold a null character; in YAML, write `\\` only inside single quotes")
    try:
        user_path(path)
    except BadInputError as error:
        raise ValueError(str(error)) from None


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
OptionalFlag = Annotated[bool | None, Parsed]
EngineArgs = Annotated[dict[str, Any], BeforeValidator(_as_engine_args)]
TemplateKwargs = Annotated[dict[str, Any], BeforeValidator(_as_template_kwargs)]
Environment = Annotated[dict[str, str], BeforeValidator(_as_environment)]

AUTO: Literal["auto"] = "auto"


def _as_limit(value: Any) -> Any:
    """Checks a count by itself, so that a mistake gets one message and not one for each form."""
    if _as_word(value) == AUTO:
        return AUTO
    return TypeAdapter(Annotated[Count | None, OrOff]).validate_python(value)


Limit = Annotated[Count | Literal["auto"] | None, BeforeValidator(_as_limit)]


def _as_own_limit(value: Any, info: ValidationInfo) -> Any:
    return OFF if own_off(value, info) == OFF else _as_limit(value)


OwnLimit = Annotated[Count | Literal["auto", "off"] | None, BeforeValidator(_as_own_limit)]


def _as_degrees(value: Any) -> Any:
    """Checks the counts by themselves, so that a mistake gets one message and not one for each form."""
    counts = TypeAdapter(Annotated[list[Count], Field(min_length=1), Numbers]).validate_python(value)
    return counts[0] if len(counts) == 1 else list(dict.fromkeys(counts))


Degrees = Annotated[Count | list[Count], BeforeValidator(_as_degrees)]


def _key_mistake(kind: str, key: object, advice: str) -> InitErrorDetails:
    error = PydanticCustomError("key", "{kind} key `{key}`. {advice}", {"kind": kind, "key": key, "advice": advice})
    return {"type": error, "input": None}


def _as_raised(problem: Any) -> InitErrorDetails:
    error = PydanticCustomError(problem["type"], problem["msg"], problem.get("ctx"))
    return {"type": error, "loc": problem["loc"], "input": problem["input"]}


class Section(BaseModel):
    """A mapping in a study, which refuses an unknown key and names the nearest one."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    @classmethod
    def from_text(cls, text: str) -> Any:
        """What a bare word stands for, where the section has such a short form."""
        return text

    @classmethod
    def complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Fills in keys that follow from others."""
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _check_keys(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Reports the mistakes in keys together with those in the other keys' values."""
        given = _parse(given)
        if isinstance(given, str | int | float) and not isinstance(given, bool):
            given = cls.from_text(str(_as_typed(given)))
        if not isinstance(given, dict):
            return handler(given)
        values: dict[str, Any] = {}
        mistakes: list[InitErrorDetails] = []
        for key, value in given.items():
            name = normal_key(key)
            if name in values:
                mistakes.append(_key_mistake("duplicate", key, "Keep one of the two."))
            elif name not in cls.model_fields:
                mistakes.append(_key_mistake("unknown", key, suggest(name, cls.model_fields)))
            elif name == "revision" and type(value) in (int, float):  # as papermill and Python read 1.10 and 0123
                mistakes.append(_key_mistake("number for the", key, "Put it in quotes, or it may lose a 0."))
            else:
                is_text = isinstance(value, Spelt | list) and _holds_text(cls.model_fields[name].annotation)
                values[name] = _as_typed(value) if is_text else value
        if not mistakes:
            return handler(cls.complete(values))
        try:
            handler(cls.complete(values))
        except ValidationError as error:
            # What the section as a whole lacks may be the very key that was misspelt.
            mistakes += [_as_raised(each) for each in error.errors() if each["loc"] and each["type"] != "missing"]
        raise ValidationError.from_exception_data(cls.__name__, mistakes)

    @field_validator("*")
    @classmethod
    def _check_value(cls, value: Any, info: ValidationInfo) -> Any:
        if info.context != USER_INPUT:
            return plain(value)
        _check_pasted_text(value)
        _check_size(value, _LARGEST.get(str(info.field_name), _LARGEST_NUMBER))
        if isinstance(value, str) and role_of(cls, str(info.field_name)):
            _check_path(value)
        return plain(value)
