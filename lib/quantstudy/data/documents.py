"""This module finds the text or the request in each row of a user's file, however an API gateway has wrapped it."""

import functools
import json
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any

import regex
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.data.requests import Document, Prompt, Turn, Turns, prompt_of, said_in, written_in
from quantstudy.data.tables import Contents, Row, TableFile, cell_value, column_name, read_once, read_start
from quantstudy.errors import BadInputError
from quantstudy.files import parse_json, suffix_of

# The fields of a request that shape its answer. A test holds them against vLLM's request classes.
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
_NOT_HONOURED = ("n", "best_of", "use_beam_search", "echo", "suffix", "prompt_embeds")

_BY_COLUMN = {column_name(name): name for name in FIELDS}
_EMPTY: tuple[Any, ...] = (None, "", [], {}, "[]", "{}", "null")
_adapter = functools.cache(TypeAdapter)

_AROUND_REQUESTS = [
    *["request", "request body", "proxy server request", "body", "kwargs", "input", "payload", "params"],
    *["model parameters", "modelparameters", "optional params", "extra body"],
]
_IN_ANSWERS = {"body", "choices", "usage", "prompt_tokens", "input_tokens", "completion_tokens", "output_tokens"}
_IN_REQUESTS = {"messages", "prompt", "input", "max_tokens", "max_completion_tokens", *FIELDS, *_IN_ANSWERS}
_SHORT_COUNTS = {"input": "prompt_tokens", "output": "completion_tokens"}
# A field is a wrapper only if it holds one of these keys. An answer in JSON may well have a `temperature`.
_WRAPPERS = (
    dict.fromkeys(_AROUND_REQUESTS, _IN_REQUESTS)
    | dict.fromkeys(["response", "response body", "output"], _IN_ANSWERS)
    | dict.fromkeys(["usage", "usage details"], _IN_ANSWERS | _SHORT_COUNTS.keys())
)
_TURN_COLUMNS = ("messages", "conversations", "conversation")
REQUEST_COLUMNS = (*_TURN_COLUMNS, "", "prompt", "input")

_ROUTE_COLUMNS = ("url", "path", "endpoint", "call type", "type", "object")
_GENERATES_NOTHING = re.compile(r"(embeddings?|tokenize|count_tokens|\b(SPAN|CHAIN|AGENT))( |$)")
_RESPONSES_ONLY = ("instructions", "max output tokens", "previous response id", "stream", "store")
_ANTHROPIC_ONLY = ("stop sequences", "thinking", "output config")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
_KEPT_IN_A_TURN = ("name", "tool_call_id", "reasoning", "reasoning_content")
_COUNT = re.compile(r"(\d{1,9})(\.00?)?")  # 1.000 could be one or a thousand
_ANSWER_PARTS = ("content", "text", "thinking", "summary", "name", "input", "arguments")
_TEXT_COLUMNS = (*_TURN_COLUMNS, "text", "content", "prompt", "instruction", "question")
_FOR_LENGTHS = "If the file holds lengths alone, give it as a workload's `trace`."
_PASSAGE_CHARACTERS = 2000
# Scripts that put no spaces between words. Each of their characters counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"


class UnsendableError(BadInputError):
    """A study cannot send this request as it was. A log counts such rows by their `reason`, and goes on."""

    def __init__(self, place: str, reason: str, message: str = "") -> None:
        super().__init__(message or f"{place}: a study cannot use requests that {reason}. Mend or remove the row.")
        self.reason = reason


def is_empty(value: Any) -> bool:
    """Whether a value is one of those that tables and gateways write for a field that was not given."""
    return value in _EMPTY


def _options_in(row: Row, strict: bool = False) -> dict[str, Any]:
    """Reads the options that a study sends, in the form that vLLM takes now.

    With `strict`, an option that cannot be sent refuses the row. Otherwise it is skipped, as it may be no option.
    """
    options = {}
    for column, value in row.fields.items():
        if not (name := _BY_COLUMN.get(column)) or is_empty(value):
            continue
        if FIELDS[name] is FiniteFloat and isinstance(value, str):
            value = value.replace(",", ".")  # none of these reaches 1,000, so a comma is a decimal one
        try:
            value = _adapter(FIELDS[name]).validate_python(value if FIELDS[name] is str else cell_value(value))
        except ValidationError:
            if strict:
                raise UnsendableError(row.place, f"have the wrong kind of value in `{name}`") from None
            continue
        if name not in _NOT_HONOURED:
            options[name] = value
            row.find(column)  # marks the column as used
        elif strict and (value != 1 if FIELDS[name] is int else value):
            raise UnsendableError(row.place, f"set `{name}`, and a study asks for one plain answer")
    # vLLM has replaced `guided_json` and its like, and would now answer them without their constraint.
    if guided := [name for name in options if name.startswith("guided_")]:
        constraints = {name.removeprefix("guided_"): options.pop(name) for name in guided}
        options.setdefault("structured_outputs", constraints)
    functions = options.pop("functions", [])
    if not (tools := options.pop("tools", functions)):
        return {name: value for name, value in options.items() if "tool" not in name}
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return options | {"tools": tools}


def unwrapped(row: Row) -> Row:
    """Lifts the nested fields of a request, a response and its usage into the row. A filled column keeps its value."""
    for name in _WRAPPERS:
        inner = cell_value(row.fields[name]) if name in row.fields else None
        if isinstance(inner, dict) and not _WRAPPERS[name].isdisjoint(inner):
            del row.fields[name]
            for key, value in inner.items():
                column = column_name(_SHORT_COUNTS.get(key, key) if name.startswith("usage") else key)
                if value is not None and is_empty(row.fields.get(column)):
                    row.fields[column] = value
            return unwrapped(row)
    return row


def request_column(row: Row) -> str | None:
    """Finds the column that holds an unwrapped row's prompt, or None if the row asks no model to generate."""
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


@read_once
def read_entries(path: Path, column: str | None = None, by_line: bool = False) -> Contents[Prompt]:
    """The documents in a file.

    In a plain file, blank lines part them. With `by_line`, a file without blank lines holds a document a line.
    """
    if suffix_of(path) in TABLE_SUFFIXES:
        names = {column_name(column)} if column else set(_TEXT_COLUMNS)
        remedy = f"a column of text. Call it one of: {', '.join(sorted(names))}. {_FOR_LENGTHS}"
        table = TableFile(path, names.intersection, remedy)
        entries = [entry for row in table.rows(sampled=True) if (entry := entry_in(row, column)).document]
        kind = "text" if all(isinstance(entry.document, str) for entry in entries) else "conversation"
        contents = Contents.of(table, entries, kind)
    else:
        contents = _read_plain(path, by_line)
    if not contents.items:
        raise BadInputError(f"The file {path} holds no text. Add some, or name another.")
    return contents


def read_prompts(path: Path) -> Contents[Prompt]:
    contents = read_entries(path, None, True)
    prompts = [prompt for prompt in map(prompt_of, contents.items) if prompt.document]
    if not prompts:
        raise BadInputError(f"No conversation in {path} has a user's turn. Add some, or name another file.")
    return contents.holding(prompts)


def _read_plain(path: Path, by_line: bool) -> Contents[Prompt]:
    text, share = read_start(path)
    trimmed = "\n".join(line.rstrip() for line in text.split("\n")).strip()
    documents = regex.split(r"\n{2,}", trimmed)
    if by_line and len(documents) == 1:
        documents = trimmed.split("\n")
    return Contents([Prompt(document) for document in documents if document], "text", share=share)


def entry_in(row: Row, column: str | None = None, strict: bool = False) -> Prompt:
    """Reads the text or conversation in a row. An answer that stands beside a conversation becomes its last turn."""
    name = row.find(column_name(column)) if column else _text_column(unwrapped(row))
    if name is None or not isinstance(row.fields[name], str | list | int | float):
        raise BadInputError(
            f"{row.place}: no text in `{column or 'text'}`. Call its key one of {', '.join(_TEXT_COLUMNS)}, or for "
            f"calibration set `column` to one of: {', '.join(row.fields)}. {_FOR_LENGTHS}"
        )
    max_tokens = count_in(row, "max completion tokens", "max tokens", "max output tokens")
    options = _options_in(row, strict)
    answer_tokens = count_in(row, "completion tokens", "output tokens")
    if name in ("instruction", "question") and not column:
        return Prompt(_exchange(str(row.fields[name]), row), None, max_tokens, options, answer_tokens)
    document = _document_in(row, name)
    reply = _reply_in(row)
    if reply and isinstance(document, list) and document:
        if document[-1]["role"] != "assistant":
            document, reply = [*document, reply], None
        elif written_in(document[-1]) == written_in(reply):
            reply = None
    return Prompt(document, written_in(reply) if reply else None, max_tokens, options, answer_tokens)


def _document_in(row: Row, column: str) -> Document:
    value = cell_value(row.fields[column]) if column in _TURN_COLUMNS else row.fields[column]
    if not isinstance(value, list):
        return str(value)
    if len(value) == 1 and isinstance(value[0], str):
        return value[0]
    if not all(isinstance(turn, dict) for turn in value):
        raise UnsendableError(row.place, "hold several prompts, or token ids")
    system = row.get("system")
    opening = [{"role": "system", "content": system}] if system and isinstance(system, str | list) else []
    return as_turns([*opening, *value], row.place)


def _text_column(row: Row) -> str | None:
    """Finds the first of the usual columns that holds a document. A `conversation` may hold just an id."""
    for name in ("", *_TURN_COLUMNS, "input", *_TEXT_COLUMNS):
        value = row.fields.get(name)
        if name in _TURN_COLUMNS and isinstance(value, str) and value.lstrip().startswith("["):
            value = row.fields[name] = parse_json(value, f"{row.place}, in `{name}`")
        if isinstance(value, list) or (value is not None and name not in (*_TURN_COLUMNS, "input")):
            return row.find(name)
    return None


def token_count(row: Row, *names: str) -> int:
    """Reads a count of tokens from the first of these columns that the row has."""
    column = row.find(*names) or names[0]
    text = str(row.fields.get(column)).strip()
    if count := _COUNT.fullmatch(text):
        return int(count[1])
    message = f"{row.place}: `{column}` is `{text[:40]}`, which is no count of tokens. Write digits alone."
    raise UnsendableError(row.place, f"have no count of tokens, in digits alone, in `{column}`", message)


def count_in(row: Row, *names: str) -> int | None:
    """Reads a count of tokens that a row may lack. Some clients write -1 for no limit."""
    given = [name for name in names if row.fields.get(name) not in (*_EMPTY, -1, "-1")]
    return token_count(row, *given) if given else None


def as_turns(given: list[dict[str, Any]], place: str) -> Turns:
    """Reads a conversation in OpenAI's or ShareGPT's form. A call or a result that lacks its id gets one."""
    turns = [_turn(turn, place) for turn in given]
    unanswered: list[str] = []
    for number, turn in enumerate(turns):
        if "tool_calls" in turn:
            calls = enumerate(turn["tool_calls"])
            unanswered = [call.setdefault("id", f"c{number:04d}{index:04d}") for index, call in calls]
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
    whole |= {key: turn[key] for key in _KEPT_IN_A_TURN if turn.get(key)}
    return whole | {"tool_calls": _calls(cell_value(calls), place)} if calls else whole


def _calls(given: Any, place: str) -> list[dict[str, Any]]:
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


def _reply_in(row: Row) -> Turn | None:
    """The answer that a log has beside the request, in the form of any API, as an assistant's turn."""
    name = row.find(*(name for name in ("choices", "response", "output") if not is_empty(row.fields.get(name))))
    if not name:
        return None
    given = row.fields[name]
    reply = cell_value(given)
    if name == "choices" and isinstance(reply, list) and reply and isinstance(reply[0], dict):
        reply = reply[0].get("message") or {"content": reply[0].get("text")}
    if not (isinstance(reply, dict) and reply.keys() & {"content", "tool_calls", "function_call"}):
        reply = {"content": given}  # an answer that is JSON stays text
    thinking = row.get("reasoning content", "reasoning")
    turn = {"reasoning": thinking} if isinstance(thinking, str) else {}
    turn |= reply | {"role": "assistant", "content": _text_in(reply.get("content"))}
    return as_turns([turn], row.place)[0]


def _text_in(content: Any) -> str:
    """What the model wrote in an answer's blocks or items: its text, its thinking and its calls."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_in, content)))
    if isinstance(content, dict) and content.keys() & {"type", "role"}:
        return _text_in([content.get(part) for part in _ANSWER_PARTS])
    return "" if content is None else str(content)


def _exchange(request: str, row: Row) -> Turns:
    """An instruction or a question as a conversation, with all that it refers to and any answer."""
    parts = [row.get("context"), request, row.get("input")]
    turns = {
        "system": row.get("system"),
        "user": "\n\n".join(str(part) for part in parts if part),
        "assistant": row.get("output", "response", "answer"),
    }
    return [{"role": role, "content": str(content)} for role, content in turns.items() if content]


def plain_text(document: Document) -> str:
    return document if isinstance(document, str) else "\n\n".join(map(said_in, document))


def cut_into_passages(text: str) -> list[str]:
    """Cuts a text into pages or so, at the ends of sentences."""
    passages = [""]
    for piece in regex.split(r"(?<=[.!?\n])(?=\s)|(?<=[\u3002\uff01\uff1f\u0964])", text):
        if len(passages[-1]) >= _PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] += piece
    return [passage.strip() for passage in passages if passage.strip()]


def count_words(text: str) -> int:
    return max(1, len(regex.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", text)))
