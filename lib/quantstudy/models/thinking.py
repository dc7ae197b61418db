"""Reasoning models, which think aloud between two markers before they answer."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from quantstudy.config.scope import Scope
from quantstudy.config.study import Study
from quantstudy.config.tasks import Task
from quantstudy.files import read_text
from quantstudy.models.checkpoint import ModelFiles

SWITCHES = ("enable_thinking", "thinking")  # by which chat templates turn it off
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


class Markers(NamedTuple):
    start: str
    end: str

    def is_open_after(self, prompt: str) -> bool:
        """Whether the template has begun the thinking for the model."""
        return prompt.rstrip().endswith(self.start)

    def split(self, prompt: str, reply: str) -> tuple[str | None, str]:
        """A reply's thinking, or None if it has none, and its answer. Thinking that never ends leaves no answer."""
        thinking, end, answer = reply.partition(self.end)
        if end:
            return thinking.replace(self.start, "").strip(), answer.lstrip()
        if self.is_open_after(prompt) or reply.lstrip().startswith(self.start):
            return reply.replace(self.start, "").strip(), ""
        return None, reply


USUAL_MARKERS = Markers("<think>", "</think>")
_MARKERS = [
    USUAL_MARKERS,
    Markers("[THINK]", "[/THINK]"),  # Magistral
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),  # gpt-oss
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
]


def markers_in(template: str) -> Markers | None:
    return next((markers for markers in _MARKERS if markers.end in template), None)


def uses_chat_template(task: Task, study: Study) -> bool:
    is_plain_text = task.is_builtin or task.is_text
    return study.chat_template and not is_plain_text if task.chat_template is None else task.chat_template


def thinking_budget(scope: Scope, model: ModelFiles, is_fast: bool) -> int:
    """The tokens that the study's answers get for thinking. Where generating is slow, requests get none."""
    study = scope.study
    is_off = any(scope.chat_template_kwargs.get(switch) is False for switch in SWITCHES)
    if is_off or not any(is_fast if task.is_requests else uses_chat_template(task, study) for task in scope.tasks):
        return 0
    return study.thinking_tokens if markers_in(chat_template_of(model)) else 0


def chat_template_of(model: ModelFiles) -> str:
    """The text of all the chat templates that a model has."""
    model.fetch(_TEMPLATE_FILES)
    return "".join(_template_in(model.folder / name) for name in _TEMPLATE_FILES if (model.folder / name).exists())


def _template_in(path: Path) -> str:
    """Reads the template alone, since a tokenizer's config may list the markers though the model never thinks."""
    text = read_text(path)
    with contextlib.suppress(ValueError, AttributeError, RecursionError):  # loading the tokenizer names a damaged file
        return str(json.loads(text).get("chat_template") or "") if path.suffix == ".json" else text
    return ""
