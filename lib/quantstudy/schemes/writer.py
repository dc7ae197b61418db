"""The unquantized model writes calibration text: answers to a log's requests, and what the built-in text lacks.

It runs in transformers, in the quantizer's process, so it also works for a model that is too large to be served here.
"""

import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from quantstudy.cache import work_folder
from quantstudy.data.calibration import begins_with_bos, calibration_samples
from quantstudy.files import digest, read_or_set_aside, write_atomically
from quantstudy.hardware import memory_bytes
from quantstudy.schemes.library import load_whole
from quantstudy.schemes.scheme import Weights
from quantstudy.versions import METHOD

_LONGEST_PROMPT = 2048  # tokens, from its end
_CPU_BATCH_TOKENS = 32_768
_SHARE_FOR_WEIGHTS = 0.7  # of each device's free memory
_SHARE_FOR_CACHE = 0.1


def samples_for(weights: Weights, tokenizer: Any, scratch: Path) -> list[list[int]]:
    """The calibration samples of these weights. Where the model had to write some, they are kept for other schemes."""
    calibration = weights.calibration
    assert calibration
    shaping = weights.model_dump(include={"calibration_revision", "seed", "add_bos", "working_dtype"})
    key = digest([weights.source.revision, calibration.samples, calibration.length, shaping, METHOD])
    path = work_folder("calibration") / f"written-{key}.json"
    if samples := read_or_set_aside(path, json.loads):
        return samples
    writer = _Writer(weights, tokenizer, scratch)
    with torch.random.fork_rng():
        torch.manual_seed(weights.seed)
        samples = calibration_samples(calibration, tokenizer, weights.seed, weights.add_bos, writer.answer)
    if writer.model:
        write_atomically(path, json.dumps(samples))
    del writer
    gc.collect()  # a model that is split over devices is held by its own hooks
    torch.cuda.empty_cache()
    return samples


class _Writer:
    def __init__(self, weights: Weights, tokenizer: Any, scratch: Path) -> None:
        self._weights = weights
        self._tokenizer = tokenizer
        self._scratch = scratch
        self.model: Any = None  # loaded only if there is something to write
        self._batch_tokens = _CPU_BATCH_TOKENS

    def answer(self, prompts: list[list[int]], most_tokens: int) -> list[list[int]]:
        """Samples an answer to each prompt from the model's whole distribution."""
        self.model = self.model or self._load()
        context = self._weights.source.shape.max_context or 2 * _LONGEST_PROMPT
        most_tokens = max(1, min(most_tokens, context // 2))
        longest = min(_LONGEST_PROMPT, context - most_tokens - 1)
        prompts = [self._with_bos(prompt[-longest:]) for prompt in prompts]
        answers: dict[int, list[int]] = {}
        for places in self._batches(prompts, most_tokens):
            answers |= zip(places, self._generate([prompts[place] for place in places], most_tokens), strict=True)
        return [answers[place] for place in range(len(prompts))]

    def _load(self) -> Any:
        weights = self._weights
        placing = {}
        if torch.cuda.is_available():
            free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]
            rooms = [*enumerate(free), ("cpu", memory_bytes()[1])]
            max_memory = {device: int(_SHARE_FOR_WEIGHTS * room) for device, room in rooms}
            placing = {"device_map": "auto", "max_memory": max_memory, "offload_folder": self._scratch / "writer"}
            self._batch_tokens = int(_SHARE_FOR_CACHE * min(free) / (2 * weights.source.shape.kv_values_per_token))
        model = load_whole(weights, dtype=weights.working_dtype, **placing)
        ends = model.generation_config.eos_token_id or self._tokenizer.eos_token_id
        model.generation_config = GenerationConfig(do_sample=True, top_k=0, eos_token_id=ends, pad_token_id=0)
        return model

    def _with_bos(self, prompt: list[int]) -> list[int]:
        bos = self._tokenizer.bos_token_id
        lacks_it = bos is not None and prompt[:1] != [bos] and begins_with_bos(self._tokenizer, self._weights.add_bos)
        return [bos, *prompt] if lacks_it else prompt or [self._tokenizer.eos_token_id]

    def _batches(self, prompts: list[list[int]], most_tokens: int) -> Iterator[list[int]]:
        """The prompts' places, in batches of like lengths whose cache fits."""
        waiting = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        while waiting:
            count = max(1, self._batch_tokens // (len(prompts[waiting[0]]) + most_tokens))
            yield waiting[:count]
            waiting = waiting[count:]

    def _generate(self, prompts: list[list[int]], most_tokens: int) -> Iterator[list[int]]:
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        mask = tokens.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        written = self.model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=most_tokens)[:, width:]
        is_end = torch.isin(written, written.new_tensor(self.model.generation_config.eos_token_id))
        is_padding = is_end.cumsum(dim=1) - is_end.int() > 0
        return (row[~padding].tolist() for row, padding in zip(written, is_padding, strict=True))
