"""Field types that read values as people type them: `a, b` for a list, any letter case, YAML inside a string."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError
from ruamel.yaml import YAML, YAMLError

from quantstudy.errors import suggest

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECRET_NAME = re.compile(r"(^|_)(token|key|secret|password|credentials?)$", re.IGNORECASE)
# A password in a URL, or a nested key. Those may also name a tokenizer's tokens, so fewer endings count.
_SECRET_INSIDE = re.compile(
    r'://[^/\s:@]*:[^/\s@]*@|(secret|password|credentials?|(access|api|secret)[_-]key|(hf|auth|access)[_-]token)\\*":',
    re.IGNORECASE,
)


def normal_key(key: object) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")


def _parse(value: Any) -> Any:
    """papermill's -p hands over `[1, 2]` and `null` as strings."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("", "null", "none", "~"):
        return None
    if not text.startswith(("[", "{")):
        return text
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        raise ValueError(f"`{text}` starts like a list or a mapping but is not one; check its brackets") from None


def _as_list(value: Any) -> Any:
    value = _off_as_none(value)
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _as_word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _off_as_none(value: Any) -> Any:
    value = _parse(value)
    return None if value is False or (isinstance(value, str) and _WORDS.get(value.lower()) is False) else value


def _as_numbers(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value.strip()):
        raise ValueError(f"`{value}` could be one number or several; write {value.replace(',', '')} or [{value}]")
    return None if _parse(value) is None else _as_list(value)


def _as_share(value: Any) -> Any:
    """`3%` is 0.03."""
    value = _not_boolean(_off_as_none(value))
    if isinstance(value, str) and (percent := re.fullmatch(r"(\d+\.?\d*) ?%", value)):
        return float(percent[1]) / 100
    return value


def _as_mapping(value: Any) -> dict[str, Any]:
    value = _parse(value) or {}
    if not isinstance(value, dict):
        raise ValueError("must be a mapping, such as {name: value}")
    for key, item in value.items():
        if _SECRET_NAME.search(normal_key(key)) or _SECRET_INSIDE.search(json.dumps(item, default=str)):
            raise ValueError(
                f"`{key}` looks like a secret, and a study is copied into its run; export it in your shell"
            )
    return value


def _as_engine_args(value: Any) -> dict[str, Any]:
    def as_meant(text: str) -> Any:
        is_number = re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d*[1-9])?", text)  # written so, it is passed on unchanged
        return json.loads(text) if is_number else _WORDS.get(text.lower(), text)

    return {
        normal_key(key): as_meant(item) if isinstance(item, str) else item for key, item in _as_mapping(value).items()
    }


def _as_environment(value: Any) -> dict[str, str]:
    def as_text(item: Any) -> str:
        item = _WORDS.get(item.lower(), item) if isinstance(item, str) else item
        return "" if item is None else str(int(item) if isinstance(item, bool) else item)

    return {str(key): as_text(item) for key, item in _as_mapping(value).items()}


Parsed = BeforeValidator(_parse)
Listed = BeforeValidator(_as_list)
ListedOrNone = BeforeValidator(lambda value: None if _parse(value) is None else _as_list(value))
OrOff = BeforeValidator(_off_as_none)
Numbers = BeforeValidator(_as_numbers)
Share = BeforeValidator(_as_share)
Word = BeforeValidator(_as_word)
Numeric = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1), Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Numeric]
Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]
OptionalText = Annotated[str | None, Parsed]
OptionalCount = Annotated[Count | None, Parsed]
OptionalPositive = Annotated[Positive | None, Parsed]
OptionalFlag = Annotated[bool | None, Parsed]
EngineArgs = Annotated[dict[str, Any], BeforeValidator(_as_engine_args)]
Environment = Annotated[dict[str, str], BeforeValidator(_as_environment)]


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

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        given = _parse(given)
        if isinstance(given, str | int | float) and not isinstance(given, bool):
            given = cls.from_text(str(given))
        if not isinstance(given, dict):
            return given
        values: dict[str, Any] = {}
        for key, value in given.items():
            name = normal_key(key)
            if name not in cls.model_fields or name in values:
                problem = "duplicate" if name in values else "unknown"
                advice = "Keep one of the two." if name in values else suggest(name, cls.model_fields)
                context = {"problem": problem, "key": key, "advice": advice}
                raise PydanticCustomError("key", "{problem} key `{key}`. {advice}", context)
            values[name] = value
        return cls.complete(values)
