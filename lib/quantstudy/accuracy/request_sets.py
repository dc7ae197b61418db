"""The requests of `log` and `builtin_chat`, and how they are sent."""

from quantstudy.config.study import Study
from quantstudy.config.tasks import LOG, Task
from quantstudy.data.builtin_requests import builtin_requests
from quantstudy.data.log import log_of
from quantstudy.data.prompts import Prompt
from quantstudy.data.slices import RequestSet

_ROUGHNESS = 1.3  # a tokenizer may need this many times the tokens that bytes suggest


def request_set(task: Task, study: Study) -> RequestSet:
    if task.name == LOG:
        return log_of(study).request_set
    return builtin_requests(bool(task.chat_template), int((task.input_tokens or 0) / _ROUGHNESS))


def answer_limit(prompt: Prompt, task: Task, thinking_tokens: int) -> int:
    """A call or a JSON value that is cut off says nothing, so those have twice the room."""
    assert task.max_gen_tokens
    room = task.max_gen_tokens * (2 if prompt.is_structured or "tools" in prompt.options else 1) + thinking_tokens
    return min(room, prompt.max_tokens or room)
