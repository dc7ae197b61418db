"""Users' requests, each with what their file says of its answer."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.data.contents import Contents
from quantstudy.data.documents import Document, Entry, read_entries
from quantstudy.data.traces import looks_like_trace
from quantstudy.data.turns import said_in, written_in
from quantstudy.errors import BadInputError

BYTES_PER_TOKEN = 4


class Prompt(NamedTuple):
    document: Document  # a conversation ends with the turn that is to be answered
    answer: str | None = None  # with any thinking and tool calls
    max_tokens: int | None = None
    options: dict[str, Any] = {}
    answer_tokens: int | None = None  # as the server counted them

    @property
    def body(self) -> dict[str, Any]:
        """As vLLM's chat or completions route takes it."""
        return {"prompt" if isinstance(self.document, str) else "messages": self.document} | self.options

    def as_sent(self, parses_calls: bool) -> dict[str, Any]:
        """A server without a tool parser refuses to choose a tool, but can still be shown them."""
        return self.body | ({"tool_choice": "none"} if "tools" in self.options and not parses_calls else {})

    @property
    def text(self) -> str:
        """All that the model reads, but for the template's own words."""
        parts = [self.document] if isinstance(self.document, str) else list(map(said_in, self.document))
        tools = [json.dumps(self.options["tools"], ensure_ascii=False)] if "tools" in self.options else []
        return "\n\n".join([*tools, *parts])

    @property
    def rough_tokens(self) -> int:
        return len(self.text.encode(errors="replace")) // BYTES_PER_TOKEN

    @property
    def logged_tokens(self) -> int:
        """Of its answer, or 0 if the file does not tell."""
        return self.answer_tokens or math.ceil(len((self.answer or "").encode(errors="replace")) / BYTES_PER_TOKEN)

    @property
    def user_turns(self) -> list[str]:
        if isinstance(self.document, str):
            return [self.document]
        return [turn["content"] for turn in self.document if turn["role"] == "user"]

    @property
    def is_structured(self) -> bool:
        return (
            "structured_outputs" in self.options
            or self.options.get("response_format", {}).get("type", "text") != "text"
        )


def read_prompts(path: Path) -> Contents[Prompt]:
    try:
        contents = read_entries(path, None, True)
    except BadInputError:
        if looks_like_trace(path):
            raise BadInputError(
                f"{path} holds lengths and no text. Give it as `trace` in place of `prompts`."
            ) from None
        raise
    prompts = [prompt for prompt in map(prompt_of, contents.items) if prompt.document]
    if not prompts:
        raise BadInputError(f"No conversation in {path} has a user's turn. Add some, or name another file.")
    return contents.holding(prompts)


def prompt_of(entry: Entry) -> Prompt:
    """The request in an entry. An assistant's last turns are its answer, unless it asks to continue them."""
    answer = None
    document = entry.document
    is_continued = entry.options.get("continue_final_message")
    while not is_continued and isinstance(document, list) and document and document[-1]["role"] == "assistant":
        *document, last = document
        answer = written_in(last)
    return Prompt(document, answer, entry.max_tokens, entry.options, entry.answer_tokens)


def turn_by_turn(prompt: Prompt) -> list[Prompt]:
    """Each request that a conversation made: its turns so far, and the answer that followed."""
    if isinstance(prompt.document, str) or prompt.options.get("continue_final_message"):
        return [prompt]
    turns = prompt.document
    answers = [place for place, turn in enumerate(turns) if place and turn["role"] == "assistant"]
    return [*(Prompt(turns[:place], written_in(turns[place]), options=prompt.options) for place in answers), prompt]
