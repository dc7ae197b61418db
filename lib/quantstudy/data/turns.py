"""A conversation's turns, in OpenAI's form with plain text, tool calls and tool results."""

import contextlib
import json
import sys
import unicodedata
from typing import Any

from quantstudy.errors import BadInputError

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
_KEPT = ("name", "tool_call_id", "reasoning", "reasoning_content")

Turn = dict[str, Any]
Turns = list[Turn]


class UnsendableError(BadInputError):
    """A study cannot send this request as it was. A log counts such rows by their `reason`, and goes on."""

    def __init__(self, place: str, reason: str, message: str = "") -> None:
        super().__init__(message or f"{place}: a study cannot send requests that {reason}. Remove the row.")
        self.reason = reason


def as_turns(given: list[dict[str, Any]], place: str) -> Turns:
    """From OpenAI's form or ShareGPT's. A call or a result that lacks its id gets one."""
    turns = [_turn(turn, place) for turn in given]
    unanswered: list[str] = []
    for number, turn in enumerate(turns):
        if "tool_calls" in turn:
            unanswered = [
                call.setdefault("id", f"c{number:04d}{index:04d}") for index, call in enumerate(turn["tool_calls"])
            ]
        if turn["role"] == "tool":
            turn.setdefault("tool_call_id", unanswered.pop(0) if unanswered else f"c{number:08d}")
    return turns


def _turn(turn: dict[str, Any], place: str) -> Turn:
    speaker = unicodedata.normalize("NFKC", str(turn.get("from", turn.get("role", "user")))).strip(" .").lower()
    content = turn.get("value") if "from" in turn else turn.get("content")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        speaker, calls, content = "assistant", content, None
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise UnsendableError(place, "hold a picture, a sound or a file")
        content = "\n".join(part["text"] for part in parts)
    text = "" if content is None else str(content)
    # A log repeats its system prompts and its earlier turns, and one copy of each is enough.
    whole: Turn = {"role": sys.intern(_ROLES.get(speaker, speaker)), "content": sys.intern(text)}
    whole |= {key: turn[key] for key in _KEPT if turn.get(key)}
    return whole | {"tool_calls": _calls(calls, place)} if calls else whole


def _calls(given: Any, place: str) -> list[dict[str, Any]]:
    given = parsed(given)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadInputError(f"{place}: a tool call has no function's name. Mend it, or remove the row.")
        arguments = function.get("arguments") or {}
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        named = {"id": str(call["id"])} if call.get("id") else {}
        calls.append(named | {"type": "function", "function": {"name": function["name"], "arguments": written}})
    return calls


def parsed(value: Any) -> Any:
    """What a text holds as JSON, or else the value as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def said_in(turn: Turn) -> str:
    """A turn's text, and its calls as most models write them."""
    calls = [
        json.dumps(
            {"name": call["function"]["name"], "arguments": parsed(call["function"]["arguments"])}, ensure_ascii=False
        )
        for call in turn.get("tool_calls") or []
    ]
    return "\n".join(filter(None, [turn.get("content"), *calls]))


def written_in(turn: Turn) -> str:
    """All that a model wrote for an answer: its thinking, its text and its calls."""
    thinking = turn.get("reasoning") or turn.get("reasoning_content")
    return f"{thinking}\n{said_in(turn)}" if thinking else said_in(turn)


def in_chat_format(tokenizer: Any, turns: Turns, options: dict[str, Any], **settings: Any) -> str:
    """As the server would render them. Templates take a call's arguments as a mapping."""

    def for_template(turn: Turn) -> Turn:
        calls = [
            call | {"function": call["function"] | {"arguments": parsed(call["function"]["arguments"])}}
            for call in turn.get("tool_calls", [])
        ]
        return turn | {"tool_calls": calls} if calls else turn

    settings |= options.get("chat_template_kwargs", {}) | {"tools": options.get("tools"), "tokenize": False}
    return tokenizer.apply_chat_template(list(map(for_template, turns)), **settings)
