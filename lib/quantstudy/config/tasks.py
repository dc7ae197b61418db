"""What is scored: the entries of `tasks`, and the accuracy that a scheme may lose."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from quantstudy.config.fields import (
    AS_THE_STUDY,
    USER_INPUT,
    CountOrZero,
    Name,
    NamesFile,
    OptionalCount,
    OptionalFlag,
    OptionalPositive,
    OptionalText,
    Parsed,
    Section,
    Share,
    TaskLimit,
    normal_key,
)
from quantstudy.files import suffix_of

BUILTIN = "builtin"
PERPLEXITY = "builtin_perplexity"
LAST_WORD = "builtin_last_word"
BUILTIN_CHAT = "builtin_chat"
LOG = "log"
STANDARD = "standard"
# Each has right answers, and so measures harm. A GPU's have the examples and the lengths that model cards quote.
STANDARD_TASKS: dict[str, dict[str, int]] = {"arc_easy": {}, "lambada_openai": {}, "gsm8k": {}}
CARD_TASKS = {
    "arc_challenge": {"num_fewshot": 25},
    "hellaswag": {"num_fewshot": 10},
    "gsm8k": {"num_fewshot": 8, "max_gen_tokens": 1024},
}
DATA_SETS = dict.fromkeys(["arc_easy", "arc_challenge"], "allenai/ai2_arc")
DATA_SETS |= {"lambada_openai": "EleutherAI/lambada_openai", "gsm8k": "openai/gsm8k", "hellaswag": "Rowan/hellaswag"}
BUILTIN_TASKS = {BUILTIN: [PERPLEXITY, LAST_WORD], PERPLEXITY: [PERPLEXITY], LAST_WORD: [LAST_WORD]}
TEXT_SUFFIXES = (".txt", ".md")
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".xlsx")

_LOOKS_LIKE_A_LOSS = 25  # percent: nobody asks to keep less of the accuracy than this


class Task(Section):
    name: Name
    file: Annotated[OptionalText, NamesFile("items")] = None
    config: Annotated[OptionalText, NamesFile("tasks")] = None  # lm-eval's own YAML: a file, a folder or a pattern
    metric: OptionalText = None  # the one that stands for the task
    question: OptionalText = None  # the file's columns
    answer: OptionalText = None
    limit: TaskLimit = AS_THE_STUDY
    num_fewshot: Annotated[CountOrZero | None, Parsed] = None
    chat_template: OptionalFlag = None
    max_gen_tokens: OptionalCount = None
    input_tokens: OptionalCount = None  # the longest prompt of `log` or `builtin_chat` that servers have room for

    @classmethod
    def from_text(cls, text: str) -> dict[str, str]:
        if suffix_of(text) in TEXT_SUFFIXES + TABLE_SUFFIXES:
            return {"file": text}
        return {"config" if "/" in text or suffix_of(text) in (".yaml", ".yml") else "name": text}

    @classmethod
    def complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (path := values.get("file") or values.get("config")):
            return values
        name = Path(str(path)).name
        return {"name": re.sub(r"(?i)\.\w+(\.(gz|bz2|zst))?$", "", name) or name} | values

    @field_validator("name")
    @classmethod
    def _builtin_in_any_case(cls, name: str) -> str:
        return name.lower() if name.lower() in (*BUILTIN_TASKS, BUILTIN_CHAT, LOG, STANDARD) else name

    @model_validator(mode="after")
    def _suits_its_file(self) -> Self:
        if self.file and suffix_of(self.file) not in TEXT_SUFFIXES + TABLE_SUFFIXES:
            raise ValueError(f"a task's file ends in one of {', '.join(TEXT_SUFFIXES + TABLE_SUFFIXES)}; rename it")
        if self.file and self.config:
            raise ValueError("`file` has your own items, and `config` is a task of lm-eval's; keep one")
        if (self.file or self.config) and self.name == BUILTIN:
            raise ValueError("the name `builtin` is taken; give this file's task another `name`")
        if (self.question or self.answer) and (not self.file or self.is_text):
            raise ValueError("`question` and `answer` name the columns of a table in `file`; remove them")
        if self.is_text and (self.num_fewshot or self.chat_template or self.max_gen_tokens):
            raise ValueError("a text file is scored as it stands, so of the settings only `limit` applies")
        if self.input_tokens and not self.is_requests:
            raise ValueError("`input_tokens` is for `log` and `builtin_chat`; `context_length` bounds other tasks")
        return self

    @property
    def is_requests(self) -> bool:
        """Whether this task is judged by the reference's answers to requests, and not by lm-eval."""
        return self.name in (BUILTIN_CHAT, LOG) and not (self.file or self.config)

    @property
    def is_standard(self) -> bool:
        return self.name == STANDARD and not (self.file or self.config)

    @property
    def is_builtin(self) -> bool:
        return self.name in BUILTIN_TASKS and not (self.file or self.config)

    @property
    def is_from_lm_eval(self) -> bool:
        return not (self.is_builtin or self.is_requests or self.is_standard or self.file)

    @property
    def is_text(self) -> bool:
        return suffix_of(self.file or "") in TEXT_SUFFIXES


class Budget(Section):
    recovery: Annotated[Annotated[float, Field(gt=0, le=100)] | None, Share] = None  # percent
    kl: OptionalPositive = None
    fail_on: Literal["never", "outside", "undecided"] = "never"

    @classmethod
    def from_text(cls, text: str) -> dict[str, str]:
        return {"recovery": text}

    @field_validator("recovery")
    @classmethod
    def _in_percent(cls, recovery: float | None, info: ValidationInfo) -> float | None:
        """Reads a user's share as a percentage, and refuses one that was surely meant as the loss."""
        if recovery is None or info.context != USER_INPUT:  # a stored recovery is in percent already, even at 1 or less
            return recovery
        percent = round(100 * recovery, 6) if recovery <= 1 else recovery
        if percent < _LOOKS_LIKE_A_LOSS:
            raise ValueError(
                f"this is the accuracy to keep, so {percent:g}% would let a scheme lose nearly all of it. "
                f"Did you mean {100 - percent:g}?"
            )
        return percent

    @field_validator("fail_on", mode="before")
    @classmethod
    def _in_any_case(cls, word: Any) -> Any:
        word = normal_key(word)
        return "never" if word in ("false", "off", "no", "none") else word

    @model_validator(mode="after")
    def _sets_a_limit(self) -> Self:
        if not (self.recovery or self.kl):
            raise ValueError("needs `recovery` or `kl`")
        return self

    def describe(self) -> str:
        limits = []
        if self.recovery:
            limits.append(f"at least {self.recovery:g}% of each task's score")
        if self.kl:
            limits.append(f"a KL divergence of at most {self.kl:g}")
        return " and ".join(limits)
