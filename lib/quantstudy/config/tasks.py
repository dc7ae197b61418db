"""What is scored: the entries of `tasks`, and the accuracy that a scheme may lose."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from quantstudy.config.fields import (
    Name,
    Numeric,
    OptionalCount,
    OptionalFlag,
    OptionalPositive,
    OptionalText,
    Parsed,
    Section,
    Share,
    normal_key,
)

BUILTIN = "builtin"
TEXT_SUFFIXES = (".txt", ".md")
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")


class Task(Section):
    name: Name
    file: OptionalText = None
    question: OptionalText = None  # the file's columns
    answer: OptionalText = None
    limit: OptionalCount = None
    num_fewshot: Annotated[Annotated[int, Field(ge=0), Numeric] | None, Parsed] = None
    chat_template: OptionalFlag = None
    max_gen_tokens: OptionalCount = None

    @classmethod
    def from_text(cls, text: str) -> dict[str, str]:
        return {"file" if text.lower().endswith(TEXT_SUFFIXES + TABLE_SUFFIXES) else "name": text}

    @classmethod
    def complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"name": Path(str(values["file"])).stem} | values if values.get("file") else values

    @field_validator("name")
    @classmethod
    def _builtin_in_any_case(cls, name: str) -> str:
        return BUILTIN if name.lower() == BUILTIN else name

    @model_validator(mode="after")
    def _suits_its_file(self) -> Self:
        if self.file and not self.file.lower().endswith(TEXT_SUFFIXES + TABLE_SUFFIXES):
            raise ValueError(f"a task's file ends in one of {', '.join(TEXT_SUFFIXES + TABLE_SUFFIXES)}; rename it")
        if self.file and self.name == BUILTIN:
            raise ValueError("the name `builtin` is taken; give this file's task another `name`")
        if (self.question or self.answer) and (not self.file or self.is_text):
            raise ValueError("`question` and `answer` name the columns of a JSONL or CSV `file`; remove them")
        if self.is_text and (self.num_fewshot or self.chat_template or self.max_gen_tokens):
            raise ValueError("a text file is scored as it stands, so of the settings only `limit` applies")
        return self

    @property
    def is_text(self) -> bool:
        return (self.file or "").lower().endswith(TEXT_SUFFIXES)


class Budget(Section):
    recovery: Annotated[Annotated[float, Field(gt=0, le=100)] | None, Share] = None  # percent
    kl: OptionalPositive = None
    fail_on: Literal["never", "outside", "undecided"] = "never"

    @classmethod
    def from_text(cls, text: str) -> dict[str, str]:
        return {"recovery": text}

    @field_validator("recovery")
    @classmethod
    def _in_percent(cls, recovery: float | None) -> float | None:
        return round(100 * recovery, 6) if recovery and recovery <= 1 else recovery

    @field_validator("fail_on", mode="before")
    @classmethod
    def _in_any_case(cls, word: Any) -> Any:
        with contextlib.suppress(KeyError):
            return dict.fromkeys(["false", "off", "no", "none"], "never")[normal_key(word)]
        return normal_key(word)

    @model_validator(mode="after")
    def _sets_a_limit(self) -> Self:
        if not (self.recovery or self.kl):
            raise ValueError("needs `recovery` or `kl`")
        return self

    def describe(self) -> str:
        limits = [
            self.recovery and f"recovery of at least {self.recovery:g}%",
            self.kl and f"a mean KL of at most {self.kl:g}",
        ]
        return " and ".join(str(limit) for limit in limits if limit)
