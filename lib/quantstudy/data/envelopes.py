"""Finding the request and the answer in a log's row, however a gateway or a batch file wraps them."""

import re
from typing import Any

from quantstudy.data.options import FIELDS, cell_value, is_empty
from quantstudy.data.tables import Row, column_name

_AROUND_REQUESTS = [
    *["request", "request body", "proxy server request", "body", "kwargs", "input", "payload", "params"],
    *["model parameters", "modelparameters", "optional params", "extra body"],
]
_IN_ANSWERS = {"body", "choices", "usage", "prompt_tokens", "input_tokens", "completion_tokens", "output_tokens"}
_IN_REQUESTS = {"messages", "prompt", "input", "max_tokens", "max_completion_tokens", *FIELDS, *_IN_ANSWERS}
_SHORT_COUNTS = {"input": "prompt_tokens", "output": "completion_tokens"}
# A field is a wrapper only if it holds one of these keys. An answer in JSON may well have a `temperature`.
WRAPPERS = (
    dict.fromkeys(_AROUND_REQUESTS, _IN_REQUESTS)
    | dict.fromkeys(["response", "response body", "output"], _IN_ANSWERS)
    | dict.fromkeys(["usage", "usage details"], _IN_ANSWERS | _SHORT_COUNTS.keys())
)
REQUEST_COLUMNS = ("messages", "conversations", "conversation", "", "prompt", "input")

_ROUTE_COLUMNS = ("url", "path", "endpoint", "call type", "type", "object")
_GENERATES_NOTHING = re.compile(r"(embeddings?|tokenize|count_tokens|\b(SPAN|CHAIN|AGENT))( |$)")
_RESPONSES_ONLY = ("instructions", "max output tokens", "previous response id", "stream", "store")
_ANTHROPIC_ONLY = ("stop sequences", "thinking", "output config")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def unwrapped(row: Row) -> Row:
    """The row, with the fields of its request, its response and their usage lifted to the top."""
    for name in WRAPPERS:
        if name in row.fields and isinstance(inner := cell_value(row.fields[name]), dict):
            if WRAPPERS[name].isdisjoint(inner):
                continue
            del row.fields[name]
            _lift(inner, row.fields, _SHORT_COUNTS if name.startswith("usage") else {})
            return unwrapped(row)
    return row


def _lift(inner: dict[str, Any], fields: dict[str, Any], renamed: dict[str, str]) -> None:
    """Adds a wrapper's fields to the row's. Those that the row already has a value for stay as they are."""
    for key, value in inner.items():
        column = column_name(renamed.get(key, key))
        if value is not None and (column not in fields or is_empty(fields[column])):
            fields[column] = value


def request_column(row: Row) -> str | None:
    """The column that holds what an unwrapped row asks a model to go on from, or None if it is no such request."""
    if _GENERATES_NOTHING.search(_route(row)):
        return None
    given = [name for name in REQUEST_COLUMNS if name in row.fields and not is_empty(row.fields[name])]
    for name in given:
        turns = cell_value(row.fields[name])
        if any("role" in turn or "from" in turn for turn in _objects_in(turns)):
            column = "input" if name == "input" and _is_for_responses(row) else "messages"
            row.fields[column] = turns
            return row.find(column)
    if "input" in given and _is_for_responses(row):
        return row.find("input")
    return row.find(*(name for name in ("messages", "prompt") if name in given))


def other_api(row: Row, column: str) -> str | None:
    """The API that a request was written for, if that is neither chat nor completions."""
    if column == "input":
        return "responses"
    if column == "prompt" or "completion" in _route(row):
        return None
    blocks = [block for turn in _objects_in(row.fields[column]) for block in _objects_in(turn.get("content"))]
    is_anthropic = (
        "messages" in _route(row)
        or _has_any(row, _ANTHROPIC_ONLY, dict | list)
        or _has_any(row, ("system",), list)
        or any("input_schema" in tool for tool in _objects_in(cell_value(row.fields.get("tools"))))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "anthropic" if is_anthropic else None


def _is_for_responses(row: Row) -> bool:
    """Whether `input` is that of the Responses API. An embedding and a gateway's record have one too."""
    items = cell_value(row.fields["input"])
    return (
        "response" in _route(row)
        or _has_any(row, _RESPONSES_ONLY, object)
        or _has_any(row, ("text", "reasoning"), dict)
        or any("call_id" in item for item in _objects_in(items))
        or (isinstance(items, str) and _has_any(row, ("temperature", "top p", "tools"), object))
    )


def _route(row: Row) -> str:
    return " ".join([str(row.fields[name]) for name in _ROUTE_COLUMNS if name in row.fields])


def _has_any(row: Row, columns: tuple[str, ...], kind: Any) -> bool:
    values = (cell_value(row.fields.get(name)) for name in columns)
    return any(isinstance(value, kind) and not is_empty(value) for value in values)


def _objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
