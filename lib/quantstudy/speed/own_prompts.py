"""A user's prompts as token ids, which are made once and kept in the cache."""

import json
from pathlib import Path
from typing import Any

from quantstudy.cache import work_folder
from quantstudy.config.study import Study
from quantstudy.config.workloads import Workload
from quantstudy.data.documents import Document
from quantstudy.data.prompts import Prompt, read_prompts, turn_by_turn
from quantstudy.errors import BadInputError
from quantstudy.files import digest, user_path, write_atomically
from quantstudy.models.checkpoint import Checkpoint

Turn = tuple[list[int], int | None]  # a prompt, and the length of its answer if the file gives one


def _prompts(workload: Workload) -> list[Prompt]:
    return read_prompts(user_path(str(workload.prompts))).items


def prompts_revision(workload: Workload, study: Study) -> str:
    """A digest of the user's prompts. It reads the file, which finds a bad one before any work."""
    prompts = _prompts(workload)
    parts = [prompts if workload.own_output_lengths else [prompt.document for prompt in prompts], study.chat_template]
    return digest([*parts, study.chat_template_kwargs] if study.chat_template_kwargs else parts)


def tokens_path(workload: Workload, study: Study, model: Checkpoint) -> Path:
    key = digest([prompts_revision(workload, study), model.revision, workload.by_turn])
    return work_folder("prompts") / f"{key}.json"


def tokenize_prompts(workload: Workload, study: Study, model: Checkpoint, tokenizer: Any) -> None:
    """Writes each conversation's turns to the cache, where `Traffic` reads them. A plain prompt has one turn."""

    def encode(document: Document) -> list[int]:
        if isinstance(document, str) and not study.chat_template:
            return tokenizer.encode(document)
        if not tokenizer.chat_template:
            raise BadInputError(
                f"{study.model} has no chat template for the prompts in {workload.prompts}. Give plain text."
            )
        turns = [{"role": "user", "content": document}] if isinstance(document, str) else document
        options = {"tokenize": False, "add_generation_prompt": True} | study.chat_template_kwargs
        return tokenizer.encode(tokenizer.apply_chat_template(turns, **options), add_special_tokens=False)

    def as_turn(prompt: Prompt) -> Turn:
        answer_tokens = len(tokenizer.encode(prompt.answer or "", add_special_tokens=False))
        return encode(prompt.document), answer_tokens or prompt.max_tokens

    conversations = [turn_by_turn(prompt) if workload.by_turn else [prompt] for prompt in _prompts(workload)]
    tokens = [list(map(as_turn, conversation)) for conversation in conversations]
    write_atomically(tokens_path(workload, study, model), json.dumps(tokens))
