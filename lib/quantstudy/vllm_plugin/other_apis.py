"""Requests to Anthropic's messages API and to the Responses API, as the chat requests that vLLM makes of them."""

from typing import Any

from pydantic_core import to_jsonable_python

from quantstudy.errors import BadInputError
from quantstudy.hardware import vllm_build
from quantstudy.processes.inspector import CAPABLE_GPU, inspecting, send

Body = dict[str, Any]


@inspecting()
def as_chat_requests(requests: list[tuple[str, Body]]) -> list[Body | None]:
    """Has the inspector convert each request from its API. They are the user's, and so are never cached."""
    answer = send("chat_requests", {"requests": requests}, {}, [CAPABLE_GPU] if vllm_build() == "gpu" else [])
    if "facts" not in answer:
        raise BadInputError(
            "The log has requests to Anthropic's messages API or the Responses API, and vLLM's converters for "
            "them cannot be loaded. Run `quantstudy setup`, or save the requests as chat requests."
        )
    return answer["facts"]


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


def converted(api: str, body: Body) -> Body | None:
    """In the inspector: the chat request that vLLM makes of a request, or None if it would refuse it."""
    try:
        chat = _from_anthropic(body) if api == "anthropic" else _from_responses(body)
        return to_jsonable_python(chat, by_alias=True, exclude_none=True)
    except ImportError:
        raise
    except Exception:  # its server would have answered any of them with an error
        return None
