"""Users' prompts, each with what their file says of its answer."""

from pathlib import Path
from typing import NamedTuple

from quantstudy.data.contents import Contents
from quantstudy.data.documents import Document, Entry, read_entries
from quantstudy.data.traces import looks_like_trace
from quantstudy.errors import BadInputError


class Prompt(NamedTuple):
    document: Document  # a conversation ends with the turn that is to be answered
    answer: str | None = None
    max_tokens: int | None = None


def read_prompts(path: Path) -> Contents[Prompt]:
    try:
        contents = read_entries(path, None, True)
    except BadInputError:
        if looks_like_trace(path):
            raise BadInputError(
                f"{path} holds lengths and no text. Give it as `trace` in place of `prompts`."
            ) from None
        raise
    prompts = [prompt for prompt in map(_prompt_of, contents.items) if prompt.document]
    if not prompts:
        raise BadInputError(f"No conversation in {path} has a user's turn. Add some, or name another file.")
    return contents.holding(prompts)


def _prompt_of(entry: Entry) -> Prompt:
    if isinstance(entry.document, str):
        return Prompt(entry.document, None, entry.max_tokens)
    turns = list(entry.document)
    answer = None
    while turns and turns[-1].get("role") == "assistant":
        answer = turns.pop()["content"]
    return Prompt(turns, answer, entry.max_tokens)


def turn_by_turn(prompt: Prompt) -> list[Prompt]:
    """Each request that a conversation made: its turns so far, and the answer that followed."""
    if isinstance(prompt.document, str):
        return [prompt]
    turns = prompt.document
    answers = [place for place, turn in enumerate(turns) if place and turn.get("role") == "assistant"]
    return [*(Prompt(turns[:place], turns[place]["content"]) for place in answers), prompt]
