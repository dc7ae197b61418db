"""Requests and answers as gateways and batch files wrap them."""

import contextlib
import json
from typing import Any

from quantstudy.data.tables import Row, column_name

WRAPPERS = {
    *["request", "request body", "proxy server request", "body", "kwargs", "input", "payload"],
    *["model parameters", "modelparameters", "optional params", "extra body"],
    *["response", "response body", "output", "usage"],
}
_CONTENTS = {
    *["messages", "prompt", "body", "choices", "usage", "prompt_tokens", "input_tokens", "completion_tokens"],
    *["temperature", "max_tokens", "tools", "response_format", "top_p", "top_k", "chat_template_kwargs"],
}


def unwrapped(row: Row) -> Row:
    """The row, with the fields of its request, its response and their usage as its own."""
    while wrappers := [(name, inner) for name in row.fields if name in WRAPPERS and (inner := _inside(row, name))]:
        for name, _ in wrappers:
            del row.fields[name]
        for _, inner in wrappers:
            lifted = {column_name(key): value for key, value in inner.items() if value is not None}
            row.fields = lifted | {name: value for name, value in row.fields.items() if value is not None}
    return row


def _inside(row: Row, name: str) -> dict[str, Any] | None:
    value = row.fields[name]
    if isinstance(value, str) and value.startswith("{"):  # as a table's cell holds it
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) and not _CONTENTS.isdisjoint(value) else None
