"""The fields of a request, beside its text, that shape its answer. A test holds them against vLLM's request classes."""

import contextlib
import functools
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from quantstudy.data.tables import Row, column_name
from quantstudy.data.turns import UnsendableError, parsed

_NAMES_BY_KIND = {
    FiniteFloat: "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty",
    int: "top_k seed min_tokens thinking_token_budget truncate_prompt_tokens n best_of",
    bool: "parallel_tool_calls ignore_eos include_stop_str_in_output include_reasoning skip_special_tokens "
    "spaces_between_special_tokens add_special_tokens add_generation_prompt continue_final_message watermarking "
    "use_beam_search echo",
    str: "reasoning_effort truncation_side chat_template suffix prompt_embeds "
    "guided_regex guided_grammar guided_whitespace_pattern",
    dict: "response_format structured_outputs chat_template_kwargs logit_bias vllm_xargs repetition_detection "
    "guided_json",
    list[int]: "stop_token_ids allowed_token_ids",
    list[str]: "bad_words guided_choice",
    list[dict]: "tools functions documents",
    str | list[str]: "stop",
    str | dict: "tool_choice",
}
FIELDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}
# A study times and judges one new answer to one text. It cannot send a request that sets any of these.
NOT_HONOURED = ("n", "best_of", "use_beam_search", "echo", "suffix", "prompt_embeds")

_BY_COLUMN = {column_name(name): name for name in FIELDS}
_EMPTY: tuple[Any, ...] = (None, "", [], {}, "[]", "{}", "null")
_adapter = functools.cache(TypeAdapter)


def is_empty(value: Any) -> bool:
    """Whether a value is one of those that tables and gateways write for a field that was not given."""
    return value in _EMPTY


def cell_value(value: Any) -> Any:
    """A field's value, where a table's cell holds a list or an object as JSON text."""
    return parsed(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def options_in(row: Row) -> dict[str, Any]:
    """The options that a study sends, in the form that vLLM takes now. Any other column stays unused."""
    options = {}
    for name in _given_in(row):
        if name not in NOT_HONOURED:
            with contextlib.suppress(UnsendableError):  # in a file of prompts or texts, it may mean something else
                options[name] = _value_of(row, name)
                row.find(column_name(name))
    # vLLM has replaced `guided_json` and its like, and would now answer them without their constraint.
    if guided := [name for name in options if name.startswith("guided_")]:
        constraints = {name.removeprefix("guided_"): options.pop(name) for name in guided}
        options.setdefault("structured_outputs", constraints)
    functions = options.pop("functions", [])
    if not (tools := options.pop("tools", functions)):
        return {name: value for name, value in options.items() if "tool" not in name}
    return options | {
        "tools": [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    }


def require_sendable(row: Row) -> None:
    """Refuses a request from which `options_in` would drop a field that shapes its answer."""
    for name in _given_in(row):
        value = _value_of(row, name)
        is_default = value == 1 if FIELDS[name] is int else not value
        if name in NOT_HONOURED and not is_default:
            raise UnsendableError(row.place, f"set `{name}`, and a study asks for one plain answer")


def _given_in(row: Row) -> list[str]:
    return [_BY_COLUMN[column] for column, value in row.fields.items() if column in _BY_COLUMN and not is_empty(value)]


def _value_of(row: Row, name: str) -> Any:
    kind = FIELDS[name]
    value = row.fields[column_name(name)]
    if kind is FiniteFloat and isinstance(value, str):
        value = value.replace(",", ".")  # none of these reaches 1,000, so a comma is a decimal one
    try:
        return _adapter(kind).validate_python(value if kind is str else cell_value(value))
    except ValidationError:
        raise UnsendableError(row.place, f"have the wrong kind of value in `{name}`") from None
