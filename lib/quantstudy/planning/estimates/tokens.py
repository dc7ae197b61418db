"""How many tokens requests have, for a plan that loads no transformers."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

from quantstudy.data.prompts import Prompt
from quantstudy.models.checkpoint import Checkpoint

_SAMPLE = 200
_TEMPLATE_TOKENS = 64  # a default system prompt, and the marks of a turn
_TOKENS_OF_A_TURN = 8
_SLACK = 1.25  # a template may indent its tools, and explain them in a few hundred tokens
_TOOL_INSTRUCTIONS = 256
_BYTES_OF_A_TOKEN = 3  # without a tokenizer


def prompt_tokens(prompts: list[Prompt], model: Checkpoint) -> list[int]:
    """Counted for the longest and for a sample, and for the rest in proportion to their bytes."""
    sizes = [len(prompt.text.encode(errors="replace")) for prompt in prompts]
    sampled = range(0, len(prompts), math.ceil(len(prompts) / _SAMPLE))
    longest = sorted(range(len(prompts)), key=sizes.__getitem__)[-_SAMPLE // 10 :]
    counted = {place: count_tokens(prompts[place].text, model) for place in {*sampled, *longest}}
    per_byte = sum(counted[place] for place in sampled) / max(1, sum(sizes[place] for place in sampled))
    return [counted.get(place) or math.ceil(size * per_byte) for place, size in enumerate(sizes)]


def room_for(prompt: Prompt, tokens: int) -> int:
    """The most that a prompt of so many tokens should take in any chat format."""
    if isinstance(prompt.document, str):
        return tokens + _TOKENS_OF_A_TURN
    if "tools" in prompt.options:
        tokens = math.ceil(_SLACK * tokens) + _TOOL_INSTRUCTIONS
    return tokens + _TEMPLATE_TOKENS + _TOKENS_OF_A_TURN * len(prompt.document)


def count_tokens(text: str, model: Checkpoint) -> int:
    model.fetch(["tokenizer.json"])
    tokenizer = _tokenizer(model.folder / "tokenizer.json")
    plain = text.encode(errors="replace")
    return len(tokenizer.encode(plain.decode())) if tokenizer else math.ceil(len(plain) / _BYTES_OF_A_TOKEN)


@functools.cache
def _tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    with contextlib.suppress(Exception):  # its only kind of error. The check of the model names a damaged file
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        return tokenizer
    return None
