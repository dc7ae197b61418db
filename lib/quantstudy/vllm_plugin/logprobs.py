"""Runs inside each vLLM worker, and scores passages from the hidden states of ordinary requests.

vLLM's prompt log-probabilities project every position onto the vocabulary, scored or not, and cannot give the
probability of chosen tokens on a CPU. This projects only the scored ones, with the served model's own head, and takes
the divergence from the same pass. accuracy/mode_check.py holds it to vLLM's public ones at every start.
"""

import contextlib
import functools
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from quantstudy.vllm_plugin import UNTIMED
from quantstudy.vllm_plugin.patches import torch_has_only_avx2

_KEPT = 32
_SAMPLED = 96
_CLOSE = 0.05  # nats
Span = tuple[str, int, int, int]  # a request, its first position in this step, and its first row and rows there

FIRST_RUNNER_HOOKS = ("_get_prompt_logprobs_dict", "query_start_loc.np", "input_batch.req_id_to_index", "requests")
SECOND_RUNNER_FIELDS = ("req_ids", "num_computed_prefill_tokens_np", "query_start_loc_np", "num_scheduled_tokens")

_ROWS_AT_ONCE = 256  # of logits, at 4 bytes for each token of the vocabulary
_FEWEST_ROWS = 12  # with fewer, widening the weights costs more than it saves


def sketch_of(logprobs: torch.Tensor, offsets: torch.Tensor) -> dict[str, torch.Tensor]:
    """Keeps 128 of each row's probabilities, from which KL over the whole vocabulary can be estimated.

    The likeliest tokens are kept exactly. The rest are sampled in proportion to their probability, which makes their
    part of the sum unbiased, where two top-k lists would give only a lower bound. A row's offset, drawn evenly from 0
    to 1, shifts the points at which its tail is sampled.
    """
    kept = logprobs.topk(_KEPT).indices
    tail = logprobs.exp().scatter_(1, kept, 0).cumsum_(1)
    mass = tail[:, -1:].clone()
    points = (torch.arange(_SAMPLED) + offsets[:, None]) / _SAMPLED
    sampled = torch.searchsorted(tail, points.to(mass.device) * mass).clamp_(max=logprobs.shape[1] - 1)
    ids = torch.cat([kept, sampled], 1)
    return {"ids": ids.int(), "logprobs": logprobs.gather(1, ids), "tail_mass": mass[:, 0], "best": logprobs.argmax(1)}


def divergence_from(sketch: dict[str, torch.Tensor], logprobs: torch.Tensor) -> torch.Tensor:
    theirs = sketch["logprobs"].double()
    ours = logprobs.gather(1, sketch["ids"].long()).double()
    log_ratio = theirs - ours
    weights = torch.cat([theirs[:, :_KEPT].exp(), sketch["tail_mass"][:, None].expand(-1, _SAMPLED) / _SAMPLED], 1)
    # q/p - 1 sums to nothing over the vocabulary. Adding it cancels the sampling noise of two close distributions, but
    # would add noise to distant ones. The exact part alone chooses, so the choice brings no bias.
    steadied = weights * (log_ratio + torch.expm1(-log_ratio))
    is_close = steadied[:, :_KEPT].sum(1) < _CLOSE
    return torch.where(is_close, steadied.sum(1), (weights * log_ratio).sum(1)).clamp(min=0).float()


def sketched_positions(length: int, count: int, thought: int) -> list[int]:
    """Spreads positions evenly, but gives the answer after a long thought half of them, or all of its own."""
    answer = length - thought
    in_answer = min(answer, max(count // 2, -(-count * answer // length)))
    in_thought = count - in_answer
    return [
        *(index * thought // in_thought for index in range(in_thought)),
        *(thought + index * answer // in_answer for index in range(in_answer)),
    ]


class _Batch:
    """The scored tokens of some passages, a row for each. The rows that are sketched also have a slot."""

    def __init__(self, passages: list[dict[str, Any]], sketch_file: str | None) -> None:
        self.passages = passages
        self.sketch_file = sketch_file  # to write; without one, the passages say where to read
        self.first_rows = np.cumsum([0, *(len(passage["targets"]) for passage in passages)])
        self.targets = torch.tensor([token for passage in passages for token in passage["targets"]])
        sketched_rows = [
            first_row + position
            for passage, first_row in zip(passages, self.first_rows.tolist(), strict=False)
            for position in sketched_positions(len(passage["targets"]), passage["sketched"], passage.get("thought", 0))
        ]
        self.slots = torch.full_like(self.targets, -1)
        self.slots[sketched_rows] = torch.arange(len(sketched_rows))
        self.sketch = {} if sketch_file else _read_sketches(passages)
        self.offsets = torch.cat([_sampling_offsets(passage) for passage in passages])
        self.seen = torch.zeros(len(self.targets), dtype=torch.bool)
        self.logprobs = torch.zeros(len(self.targets))
        self.greedy = torch.zeros_like(self.seen)
        self.kl = torch.zeros(0 if sketch_file else len(sketched_rows))
        self.agrees = torch.zeros_like(self.kl, dtype=torch.bool)

    def take(self, rows: torch.Tensor, logits: torch.Tensor) -> None:
        """Scores these rows, and sketches or compares those of them that have a slot."""
        device = logits.device
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        best = logprobs.argmax(1).cpu()
        targets = self.targets[rows]
        self.logprobs[rows] = logprobs.gather(1, targets.to(device)[:, None])[:, 0].cpu()
        self.greedy[rows] = best == targets
        self.seen[rows] = True
        has_slot = self.slots[rows] >= 0
        if not has_slot.any():
            return
        slots = self.slots[rows][has_slot]
        if not has_slot.all():
            logprobs = logprobs[has_slot.to(device)]
        if self.sketch_file:
            for name, part in sketch_of(logprobs, self.offsets[slots]).items():
                if name not in self.sketch:
                    self.sketch[name] = torch.zeros(len(self.offsets), *part.shape[1:], dtype=part.dtype)
                self.sketch[name][slots] = part.cpu()
        else:
            theirs = {name: part[slots].to(device) for name, part in self.sketch.items()}
            self.kl[slots] = divergence_from(theirs, logprobs).cpu()
            self.agrees[slots] = best[has_slot] == self.sketch["best"][slots]

    def save_sketches(self, file: str) -> None:
        rows = {}
        first_row = 0
        for passage in self.passages:
            if passage["sketched"]:
                rows[passage["key"]] = [first_row, passage["sketched"]]
                first_row += passage["sketched"]
        partial = Path(f"{file}.{os.getpid()}")
        save_file(self.sketch, partial, metadata={"rows": json.dumps(rows)})
        partial.replace(file)


def _sampling_offsets(passage: dict[str, Any]) -> torch.Tensor:
    """Random numbers that depend on the passage alone, so that its sketch is the same in any batch."""
    generator = torch.Generator().manual_seed(int(passage["key"], 16))
    return torch.rand(passage["sketched"], generator=generator)


def _read_sketches(passages: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    read = functools.cache(load_file)
    parts = defaultdict(list)
    for passage in passages:
        if passage["sketched"]:
            for name, tensor in read(passage["file"]).items():
                parts[name].append(tensor.narrow(0, passage["first_row"], passage["sketched"]))
    return {name: torch.cat(tensors) for name, tensors in parts.items()}


_batches: dict[str, _Batch] = {}


def expect(name: str, **batch: Any) -> None:
    _batches[name] = _Batch(**batch)


def collect(name: str) -> dict[str, Any] | None:
    """Ends a batch and returns its scores. A worker that saw no logits, such as a pipeline's first stage, has none."""
    batch = _batches.pop(name)
    if not batch.seen.all():
        return None
    if batch.sketch_file and batch.sketch:
        batch.save_sketches(batch.sketch_file)
    return {part: getattr(batch, part).tolist() for part in ("logprobs", "greedy", "kl", "agrees")}


def _batch_of(request: str) -> tuple[str, int] | None:
    """A request's batch and its passage's place in that. None for a request that is not being scored."""
    found = re.match(r"cmpl-(\w+)-(\d+)", request)
    return (found[1], int(found[2])) if found and found[1] in _batches else None


def observe(compute_logits: Callable[[torch.Tensor], Any], hidden: torch.Tensor, spans: Iterable[Span]) -> None:
    wanted: dict[str, list[tuple[int, int]]] = defaultdict(list)  # rows of the step, and of the batch
    for request, position, offset, count in spans:
        if found := _batch_of(request):
            name, index = found
            batch = _batches[name]
            passage = batch.passages[index]
            first = passage["start"] - 1  # the position that predicts the first scored token
            scored = range(max(position, first), min(position + count, first + len(passage["targets"])))
            first_row = int(batch.first_rows[index])
            wanted[name] += [(offset + place - position, first_row + place - first) for place in scored]
    for name, pairs in wanted.items():
        for part in torch.tensor(pairs).split(_ROWS_AT_ONCE) if pairs else []:
            with in_float32() if _is_emulating(hidden.device) else contextlib.nullcontext():
                logits = compute_logits(hidden[part[:, 0].to(hidden.device)])
            if logits is not None:
                _batches[name].take(part[:, 1], logits)


def _is_emulating(device: torch.device) -> bool:
    return device.type == "cpu" and torch_has_only_avx2()


def _hasten_untimed_steps(runner: Any) -> None:
    execute = runner.execute_model

    def execute_model(step: Any, *rest: Any, **options: Any) -> Any:
        requests = step.num_scheduled_tokens
        is_untimed = requests and all(UNTIMED in request or _batch_of(request) for request in requests)
        with in_float32() if is_untimed else contextlib.nullcontext():
            return execute(step, *rest, **options)

    runner.execute_model = execute_model


def check_hooks(runner: Any) -> None:
    """Raises AttributeError unless this model runner has what `watch` reads."""
    if not hasattr(runner, "prompt_logprobs_worker"):
        attrgetter(*FIRST_RUNNER_HOOKS)(runner)
    elif runner.prompt_logprobs_worker:
        from vllm.v1.worker.gpu.input_batch import InputBatch

        attrgetter("prompt_logprobs_worker.compute_prompt_logprobs")(runner)
        if gone := set(SECOND_RUNNER_FIELDS) - InputBatch.__annotations__.keys():
            raise AttributeError(f"InputBatch has no {', '.join(gone)}")


def watch(runner: Any) -> None:
    """Listens where vLLM computes its own prompt log-probabilities, in either of its model runners."""
    if getattr(runner, "quantstudy_watches", False):
        return
    check_hooks(runner)
    runner.quantstudy_watches = True
    if hasattr(runner, "prompt_logprobs_worker"):
        if not (worker := runner.prompt_logprobs_worker):  # an early stage of a pipeline
            return
        original = worker.compute_prompt_logprobs

        def second_runner(compute_logits: Any, hidden: torch.Tensor, step: Any, *rest: Any) -> Any:
            if _batches:
                columns = step.num_computed_prefill_tokens_np, step.query_start_loc_np, step.num_scheduled_tokens
                observe(
                    compute_logits, hidden, zip(step.req_ids, *(column.tolist() for column in columns), strict=False)
                )
            return original(compute_logits, hidden, step, *rest)

        worker.compute_prompt_logprobs = second_runner
        return
    if _is_emulating(runner.device):
        _hasten_untimed_steps(runner)
    original = runner._get_prompt_logprobs_dict

    def first_runner(hidden: torch.Tensor, scheduled: dict[str, int]) -> Any:
        if _batches:
            offsets = runner.query_start_loc.np
            places = runner.input_batch.req_id_to_index
            spans = [
                (request, runner.requests[request].num_computed_tokens, int(offsets[places[request]]), count)
                for request, count in scheduled.items()
            ]
            observe(runner.model.compute_logits, hidden, spans)
        return original(hidden, scheduled)

    runner._get_prompt_logprobs_dict = first_runner


def _working_dtype(rows: torch.Tensor) -> torch.dtype:
    is_narrow = rows.dtype in (torch.bfloat16, torch.float16)
    return torch.float32 if is_narrow and len(rows) >= _FEWEST_ROWS else rows.dtype


# With `out`, these reach PyTorch's kernels and not themselves.
def _mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    dtype = _working_dtype(left)
    out = left.new_empty(0, dtype=dtype)
    return torch.mm(left.to(dtype), right.to(dtype), out=out).to(left.dtype)


def _addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: float) -> torch.Tensor:
    dtype = _working_dtype(left)
    out = left.new_empty(0, dtype=dtype)
    return torch.addmm(bias.to(dtype), left.to(dtype), right.to(dtype), **factors, out=out).to(left.dtype)


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Multiplies 16-bit matrices in float32 while it is open, which without AVX-512 is some ten times faster.

    PyTorch's kernel also sums in float32, so only the order of the sums changes. The kernels themselves are replaced,
    which reaches other libraries' operators too. Timed requests never come here: they show what a deployment gets.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
        yield
