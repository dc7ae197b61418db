"""What a server answered to each request, kept so that a longer study asks only what is new, and how it behaves."""

import contextlib
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from quantstudy.data.requests import Prompt
from quantstudy.data.tables import parsed
from quantstudy.files import digest, own_files, read_or_set_aside, write_atomically
from quantstudy.runs.records import Record

_LOOP_TOKENS = 128  # at the end of an answer
_FEWEST_FOR_A_LOOP = 32
_RUN = 4


class Likelihood(Record):
    """A passage's score and, at the positions that were compared, its divergence from the reference."""

    logprob: float
    is_greedy: bool
    kl: list[float] = []
    top1_agreements: int = 0
    last_logprob: float = 0


class Generation(Record):
    text: str
    tokens: int
    thinking_tokens: int = 0  # among those
    lost_prompt: bool
    was_cut_off: bool


class Call(Record):
    name: str
    arguments: str


class Reply(Record):
    """A server's answer to a whole request."""

    refusal: str | None  # the server's words
    prompt_ids: list[int] = []
    token_ids: list[int] = []
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    is_finished: bool = False
    decode_kl: float | None = None  # between its tokens' probabilities as generated and as read back
    rendered: str = ""  # a digest of the prompt, as the server's template gives it


Answer = Likelihood | Generation | Reply
_FILE = TypeAdapter(dict[str, Answer], config={"ser_json_inf_nan": "constants"})


class Answers(dict[str, Answer]):
    """One model's answers on one entry of `tasks`, by a digest of the request. Each batch adds a file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_number = 0
        for file in own_files(folder, r"\d+-[0-9a-f]+\.json"):
            self.update(read_or_set_aside(file, _FILE.validate_json) or {})
            self._next_number = int(file.name.partition("-")[0]) + 1

    def add(self, answers: dict[str, Answer]) -> None:
        # Numbered, so that an answer that was asked for again replaces the earlier one.
        file = self._folder / f"{self._next_number:06d}-{digest(list(answers))}.json"
        write_atomically(file, _FILE.dump_json(answers))
        self._next_number += 1
        self.update(answers)


def behaviours_of(reply: Reply, prompt: Prompt, first: Reply, parses_calls: bool) -> dict[str, float | None]:
    """Measures what an answer does, such as calling a tool or looping. `first` is the reference's first answer."""
    has_tools = parses_calls and "tools" in prompt.options and prompt.options.get("tool_choice") != "none"
    return {
        "refusal_rate": reply.refusal is not None,
        "tool_call_agreement": _names(reply) == _names(first) if has_tools else None,
        "valid_call_rate": _has_valid_calls(reply, prompt) if has_tools else None,
        "tool_argument_agreement": _calls(reply) == _calls(first) if has_tools and first.calls else None,
        "valid_json_rate": _has_valid_json(reply, prompt),
        "loop_rate": _loops(reply.token_ids),
        "unfinished_rate": not reply.is_finished,
        "answer_tokens": len(reply.token_ids),
        "decode_kl": reply.decode_kl,
    }


def _names(reply: Reply) -> list[str]:
    return sorted(call.name for call in reply.calls)


def _calls(reply: Reply) -> list[str]:
    return sorted(json.dumps([call.name, parsed(call.arguments)], sort_keys=True).casefold() for call in reply.calls)


def _has_valid_calls(reply: Reply, prompt: Prompt) -> bool:
    functions = [tool["function"] for tool in prompt.options["tools"]]
    schemas = {function.get("name"): function.get("parameters") for function in functions}
    return all(call.name in schemas and _fits(call.arguments, schemas[call.name]) for call in reply.calls)


def _has_valid_json(reply: Reply, prompt: Prompt) -> bool | None:
    wanted = prompt.options.get("response_format", {})
    schema = prompt.options.get("structured_outputs", {}).get("json") or (wanted.get("json_schema") or {}).get("schema")
    return _fits(reply.content, parsed(schema)) if schema or wanted.get("type") == "json_object" else None


def _fits(text: str, schema: Any) -> bool:
    """A schema that is itself unsound asks only for JSON. Its references are never fetched."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    with contextlib.suppress(Exception):
        return Draft202012Validator(schema or {}, registry=Registry()).is_valid(value)
    return True


def _loops(tokens: list[int]) -> bool:
    last = tokens[-_LOOP_TOKENS:]
    runs = [tuple(last[start : start + _RUN]) for start in range(len(last) - _RUN + 1)]
    return len(last) >= _FEWEST_FOR_A_LOOP and len(set(runs)) < len(runs) / 2
