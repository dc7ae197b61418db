"""The scorer's hook for GPUs, driven with vLLM's own worker and batch on CPU tensors."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest


def test_the_gpu_runners_steps_are_scored_across_chunks_of_a_prompt():
    import torch
    from quantstudy.vllm_plugin import logprobs
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

    device = torch.device("cpu")
    buffers = InputBuffers(max_num_reqs=2, max_num_tokens=8, device=device)
    worker = PromptLogprobsWorker(max_num_reqs=2, device=device)
    logprobs.watch(SimpleNamespace(prompt_logprobs_worker=worker))
    passage = {"key": "1f", "start": 3, "targets": [7, 8, 9, 10], "sketched": 0}
    logprobs.expect(name="abc", passages=[passage], sketch_file=None)
    logits = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))

    for done, count in [(0, 4), (4, 2)]:
        # vLLM lays out the rows itself. The other request has as many as the scored one, and comes first.
        step = dataclasses.replace(
            InputBatch.make_dummy(num_reqs=2, num_tokens=2 * count, input_buffers=buffers),
            req_ids=["cmpl-other-0", "cmpl-abc-0-1f"],
            num_computed_prefill_tokens_np=np.array([0, done]),
        )
        hidden = torch.cat([torch.zeros(count, 50), logits[done : done + count]])
        all_token_ids = torch.zeros(2, 8, dtype=torch.int32)
        computed_tokens = torch.tensor([0, done])
        prompt_lengths = np.array([count, 6])
        vllms_own = worker.compute_prompt_logprobs(
            lambda rows: rows, hidden, step, all_token_ids, computed_tokens, prompt_lengths
        )
        assert vllms_own == {}  # it is passed on, and no request asked for vLLM's log-probabilities

    expected = logits.log_softmax(1)[[2, 3, 4, 5], [7, 8, 9, 10]]
    assert logprobs.collect("abc")["logprobs"] == pytest.approx(expected.tolist())
