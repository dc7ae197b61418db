"""What a generated answer does, as the values that analysis/closeness.py holds against the reference's."""

import contextlib
import json
from typing import Any

from quantstudy.accuracy.answers import Reply
from quantstudy.data.prompts import Prompt
from quantstudy.data.turns import parsed

_LOOP_TOKENS = 128  # at the end of an answer
_FEWEST_FOR_A_LOOP = 32
_RUN = 4


def behaviours_of(reply: Reply, prompt: Prompt, first: Reply, parses_calls: bool) -> dict[str, float | None]:
    """`first` is the reference's first answer. With tools, `reply` is another draw, even if it is the reference's."""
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
