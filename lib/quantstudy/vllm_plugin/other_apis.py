"""Requests to Anthropic's messages API and to the Responses API, as the chat requests that vLLM makes of them."""

import json
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from quantstudy.errors import BadInputError
from quantstudy.processes.child import Child, ChildFailedError, Scratch, collect_garbage_rarely, read_job

Body = dict[str, Any]


def as_chat_requests(requests: list[tuple[str, Body]]) -> list[Body | None]:
    """Converts each request from its API, in one child process. One that vLLM would refuse becomes None."""
    with Scratch() as scratch:  # which is private and does not last, as the requests are the user's
        output = scratch.folder / "converted.json"
        try:
            Child(__name__, {"requests": requests, "output": str(output)}, scratch.folder / "child.log").wait()
        except ChildFailedError:
            raise BadInputError(
                "The log has requests to Anthropic's messages API or the Responses API, and vLLM's converters for "
                "them cannot be loaded. Run `quantstudy setup`, or save the requests as chat requests."
            ) from None
        return json.loads(output.read_bytes())


def _from_anthropic(body: Body) -> Body:
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    request = AnthropicMessagesRequest.model_validate(body | {"model": "any", "max_tokens": 2**31})
    # Every chat template takes a single system turn at the start, and only some take more.
    chat = AnthropicServingMessages.to_chat_completion_request(request, merge_inline_system=True)
    return {name: getattr(chat, name) for name in chat.model_fields_set - {"max_tokens", "max_completion_tokens"}}


def _from_responses(body: Body) -> Body:
    from vllm.entrypoints.openai.responses import utils
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    request = ResponsesRequest.model_validate(body)
    chat = {
        "messages": utils.construct_input_messages(
            request_instructions=request.instructions, request_input=request.input
        ),
        "tools": utils.construct_tool_dicts(request.tools, request.tool_choice),
        "tool_choice": request.tool_choice,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
        "truncate_prompt_tokens": -1 if request.truncation == "auto" else None,
    }
    if name := getattr(request.tool_choice, "name", None):
        chat["tool_choice"] = {"type": "function", "function": {"name": name}}
    if constraints := request.extract_structured_outputs():
        chat["structured_outputs"] = {name: value for name, value in vars(constraints).items() if value}
    if utils.should_continue_final_message(request.input):
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat


def _converted(api: str, body: Body) -> Body | None:
    try:
        chat = _from_anthropic(body) if api == "anthropic" else _from_responses(body)
        return to_jsonable_python(chat, by_alias=True, exclude_none=True)
    except ImportError:
        raise
    except Exception:  # its server would have answered any of them with an error
        return None


if __name__ == "__main__":
    collect_garbage_rarely()
    job = read_job()
    Path(job["output"]).write_text(json.dumps([_converted(api, body) for api, body in job["requests"]]))
