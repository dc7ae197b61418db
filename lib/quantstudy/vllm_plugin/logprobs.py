"""Runs inside each vLLM worker, and scores passages from the hidden states of ordinary requests.

vLLM's prompt log-probabilities project every position onto the vocabulary, scored or not, and cannot give the
probability of chosen tokens on a CPU. This projects only the scored ones, with the served model's own head, and takes
the divergence from the same pass. accuracy/modes.py checks it against vLLM's public log-probabilities at every start.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from quantstudy.vllm_plugin import fp32_matmul
from quantstudy.vllm_plugin.kl_sketch import divergence_from, sketch_of
from quantstudy.vllm_plugin.patches import torch_has_only_avx2

Span = tuple[str, int, int, int]  # a request, its first position in this step, and its first row and rows there

_ROWS_AT_ONCE = 256  # of logits, at 4 bytes for each token of the vocabulary


class _Batch:
    """Its rows are the scored tokens of all its passages, in order."""

    def __init__(self, passages: list[dict[str, Any]], compared: list[int], sketch: str | None, writes: bool) -> None:
        self.starts = [passage["start"] for passage in passages]
        self.bounds = np.cumsum([0, *(len(passage["targets"]) for passage in passages)])
        self.targets = torch.tensor([token for passage in passages for token in passage["targets"]])
        self.slots = torch.full_like(self.targets, -1)
        self.slots[compared] = torch.arange(len(compared))
        self.path, self.writes = sketch, writes
        self.sketch = load_file(sketch) if sketch and not writes else {}
        self.seen = torch.zeros(len(self.targets), dtype=torch.bool)
        self.logprobs, self.greedy = torch.zeros(len(self.targets)), self.seen.clone()
        self.kl, self.agrees = torch.zeros(len(compared)), torch.zeros(len(compared), dtype=torch.bool)
        self.generator = torch.Generator().manual_seed(0)

    def take(self, rows: torch.Tensor, logits: torch.Tensor) -> None:
        logprobs, device = logits.log_softmax(-1, dtype=torch.float32), logits.device
        best, targets = logprobs.argmax(1).cpu(), self.targets[rows]
        self.logprobs[rows] = logprobs.gather(1, targets.to(device)[:, None])[:, 0].cpu()
        self.greedy[rows], self.seen[rows] = best == targets, True
        chosen = self.slots[rows] >= 0
        if not self.path or not chosen.any():
            return
        slots, logprobs = self.slots[rows][chosen], logprobs if chosen.all() else logprobs[chosen.to(device)]
        if self.writes:
            for name, part in sketch_of(logprobs, self.generator).items():
                if name not in self.sketch:
                    self.sketch[name] = torch.zeros(len(self.kl), *part.shape[1:], dtype=part.dtype)
                self.sketch[name][slots] = part.cpu()
        else:
            theirs = {name: part[slots].to(device) for name, part in self.sketch.items()}
            self.kl[slots] = divergence_from(theirs, logprobs).cpu()
            self.agrees[slots] = best[chosen] == self.sketch["best"][slots]


_batches: dict[str, _Batch] = {}


def expect(name: str, **batch: Any) -> None:
    _batches[name] = _Batch(**batch)


def collect(name: str) -> dict[str, Any] | None:
    """None from a worker that saw no logits, such as an early stage of a pipeline."""
    batch = _batches.pop(name)
    if not batch.seen.all():
        return None
    if batch.path and batch.writes and batch.sketch:
        partial = Path(f"{batch.path}.{os.getpid()}")
        save_file(batch.sketch, partial)
        partial.replace(batch.path)
    return {part: getattr(batch, part).tolist() for part in ("logprobs", "greedy", "kl", "agrees")}


def _batch_of(request: str) -> tuple[str, int] | None:
    """With the passage's place in it. None for a request that is not being scored."""
    found = re.match(r"cmpl-(\w+)-(\d+)", request)
    return (found[1], int(found[2])) if found and found[1] in _batches else None


def observe(compute_logits: Callable[[torch.Tensor], Any], hidden: torch.Tensor, spans: Iterable[Span]) -> None:
    wanted: dict[str, list[tuple[int, int]]] = defaultdict(list)  # rows of the step, and of the batch
    for request, position, offset, count in spans:
        if found := _batch_of(request):
            batch, index = _batches[found[0]], found[1]
            first, scored = batch.starts[index] - 1, batch.bounds[index + 1] - batch.bounds[index]
            wanted[found[0]] += [
                (offset + each - position, int(batch.bounds[index]) + each - first)
                for each in range(max(position, first), min(position + count, first + scored))
            ]
    for name, pairs in wanted.items():
        for part in torch.tensor(pairs).split(_ROWS_AT_ONCE) if pairs else []:
            with _faster_products(hidden.device):
                logits = compute_logits(hidden[part[:, 0].to(hidden.device)])
            if logits is not None:
                _batches[name].take(part[:, 1], logits)


def _is_emulating(device: torch.device) -> bool:
    return device.type == "cpu" and torch_has_only_avx2()


def _faster_products(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return fp32_matmul.in_float32() if _is_emulating(device) else contextlib.nullcontext()


def _hasten_scored_steps(runner: Any) -> None:
    execute = runner.execute_model

    def execute_model(step: Any, *rest: Any, **options: Any) -> Any:
        is_scored = _batches and all(map(_batch_of, step.num_scheduled_tokens))
        with fp32_matmul.in_float32() if is_scored else contextlib.nullcontext():
            return execute(step, *rest, **options)

    runner.execute_model = execute_model


def watch(runner: Any) -> None:
    """Listens where vLLM computes its own prompt log-probabilities, in either of its model runners."""
    if getattr(runner, "quantstudy_watches", False):
        return
    runner.quantstudy_watches = True
    if hasattr(runner, "prompt_logprobs_worker"):
        if not (worker := runner.prompt_logprobs_worker):  # an early stage of a pipeline
            return
        original = worker.compute_prompt_logprobs

        def second_runner(compute_logits: Any, hidden: torch.Tensor, step: Any, *rest: Any) -> Any:
            if _batches:
                columns = step.num_computed_prefill_tokens_np, step.query_start_loc_np, step.num_scheduled_tokens
                observe(compute_logits, hidden, zip(step.req_ids, *(each.tolist() for each in columns), strict=False))
            return original(compute_logits, hidden, step, *rest)

        worker.compute_prompt_logprobs = second_runner
        return
    if _is_emulating(runner.device):
        _hasten_scored_steps(runner)
    original = runner._get_prompt_logprobs_dict

    def first_runner(hidden: torch.Tensor, scheduled: dict[str, int]) -> Any:
        if _batches:
            offsets, places = runner.query_start_loc.np, runner.input_batch.req_id_to_index
            spans = [
                (request, runner.requests[request].num_computed_tokens, int(offsets[places[request]]), count)
                for request, count in scheduled.items()
            ]
            observe(runner.model.compute_logits, hidden, spans)
        return original(hidden, scheduled)

    runner._get_prompt_logprobs_dict = first_runner
