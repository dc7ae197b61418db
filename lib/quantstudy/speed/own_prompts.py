"""A user's prompts as they are timed: whole where they fit, and otherwise as token ids that can be cut."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.cache import work_folder
from quantstudy.config.scope import Scope
from quantstudy.config.workloads import Workload
from quantstudy.data.prompts import Prompt, read_prompts, turn_by_turn
from quantstudy.data.turns import in_chat_format
from quantstudy.errors import BadInputError
from quantstudy.files import digest, user_path, write_atomically
from quantstudy.models.checkpoint import Checkpoint


class Turn(NamedTuple):
    tokens: list[int]
    answer_tokens: int | None = None
    whole: Prompt | None = None


def _conversations(workload: Workload) -> list[list[Prompt]]:
    """A plain prompt has one turn."""
    prompts = read_prompts(user_path(str(workload.prompts))).items
    return [turn_by_turn(prompt) if workload.by_turn else [prompt] for prompt in prompts]


def prompts_revision(workload: Workload, scope: Scope) -> str:
    """A digest of the user's prompts. It reads the file, which finds a bad one before any work."""
    prompts = [prompt for turns in _conversations(workload) for prompt in turns]
    sent = prompts if workload.own_output_lengths else [prompt.body for prompt in prompts]
    return digest([sent, scope.study.chat_template, scope.chat_template_kwargs])


def tokens_path(workload: Workload, scope: Scope, model: Checkpoint) -> Path:
    key = digest([prompts_revision(workload, scope), model.revision, workload.by_turn])
    return work_folder("prompts") / f"{key}.json"


def tokenize_prompts(workload: Workload, scope: Scope, model: Checkpoint, tokenizer: Any) -> None:
    """Writes each conversation's turns to the cache, where `own_turns` reads them."""

    def encode(prompt: Prompt) -> list[int]:
        document = prompt.document
        if isinstance(document, str) and not scope.study.chat_template:
            return tokenizer.encode(document)
        if not tokenizer.chat_template:
            raise BadInputError(
                f"{scope.study.model} has no chat template for the prompts in {workload.prompts}. Give plain text."
            )
        turns = [{"role": "user", "content": document}] if isinstance(document, str) else document
        text = in_chat_format(
            tokenizer, turns, prompt.options, add_generation_prompt=True, **scope.chat_template_kwargs
        )
        return tokenizer.encode(text, add_special_tokens=False)

    def answer_tokens(prompt: Prompt) -> int | None:
        counted = len(tokenizer.encode(prompt.answer or "", add_special_tokens=False))
        return prompt.answer_tokens or counted or prompt.max_tokens

    tokens = [[(encode(prompt), answer_tokens(prompt)) for prompt in turns] for turns in _conversations(workload)]
    write_atomically(tokens_path(workload, scope, model), json.dumps(tokens))


def own_turns(workload: Workload, scope: Scope, model: Checkpoint) -> list[list[Turn]]:
    stored = json.loads(tokens_path(workload, scope, model).read_bytes())
    return [
        [
            Turn(
                tokens,
                length,
                prompt if isinstance(prompt.document, list) and len(tokens) <= workload.input_tokens else None,
            )
            for (tokens, length), prompt in zip(turns, prompts, strict=True)
        ]
        for turns, prompts in zip(stored, _conversations(workload), strict=True)
    ]
