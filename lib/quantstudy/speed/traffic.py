"""What a block sends, and when. Prompts are token ids, because text would tokenize to other lengths."""

import functools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from quantstudy.cache import cache_folder
from quantstudy.config.study import Study
from quantstudy.config.workloads import Workload
from quantstudy.data.documents import read_documents
from quantstudy.errors import BadInputError
from quantstudy.files import digest, write_atomically
from quantstudy.models.checkpoint import Checkpoint

WARM_UP = -1


def prompts_revision(file: str, study: Study) -> str:
    """A digest of the user's prompts. It reads the file, which finds a bad one before any work."""
    parts = [read_documents(Path(file).expanduser(), by_line=True), study.chat_template]
    return digest([*parts, study.chat_template_kwargs] if study.chat_template_kwargs else parts)


def tokens_path(file: str, study: Study, model: Checkpoint) -> Path:
    return cache_folder() / "prompts" / f"{digest([prompts_revision(file, study), model.revision])}.json"


def tokenize_prompts(file: str, study: Study, model: Checkpoint, tokenizer: Any) -> None:
    """Writes the token ids of the user's prompts to the cache, where `Traffic` reads them."""
    prompts = []
    for document in read_documents(Path(file).expanduser(), by_line=True):
        if isinstance(document, str) and not study.chat_template:
            prompts.append(tokenizer.encode(document))
            continue
        if not tokenizer.chat_template:
            raise BadInputError(f"{study.model} has no chat template for the prompts in {file}. Give plain text.")
        turns = [{"role": "user", "content": document}] if isinstance(document, str) else document
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, **study.chat_template_kwargs
        )
        prompts.append(tokenizer.encode(text, add_special_tokens=False))
    write_atomically(tokens_path(file, study, model), json.dumps(prompts))


class Traffic:
    """The prompts and arrival times of blocks: the same for every variant in a round, and new in each round."""

    def __init__(self, study: Study, model: Checkpoint) -> None:
        self._seed = study.seed
        self._vocabulary = model.shape.vocabulary
        self._read_tokens = functools.cache(lambda file: json.loads(tokens_path(file, study, model).read_bytes()))

    def prompts(self, workload: Workload, round: int) -> tuple[list[list[int]], int]:
        """A block's prompts, and how many of them were cut to the workload's length."""
        if not workload.prompts:
            # Special and padding tokens sit at either end of a vocabulary.
            low = self._vocabulary // 10
            high = self._vocabulary * 9 // 10
            tokens = self._generator(workload, round).integers(low, high, (workload.requests, workload.input_tokens))
            return tokens.tolist(), 0
        own = self._read_tokens(workload.prompts)
        order = self._generator(workload, WARM_UP).permutation(len(own))  # all are used before any comes again
        first = round * workload.requests
        drawn = [own[order[place % len(own)]] for place in range(first, first + workload.requests)]
        cut = sum(len(prompt) > workload.input_tokens for prompt in drawn)
        return [prompt[-workload.input_tokens :] for prompt in drawn], cut

    def arrivals(self, workload: Workload, round: int) -> list[float] | None:
        """When each request is due, in seconds into the block. None for a workload without a rate.

        They are a Poisson process, given that it has exactly the workload's rate over the block.
        """
        if not workload.rate:
            return None
        seconds = workload.requests / workload.rate
        due = self._generator(workload, round).uniform(0, seconds, workload.requests)
        return sorted(due.tolist())

    def _generator(self, workload: Workload, round: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(workload.name.encode()), round - WARM_UP])
