"""The code that runs inside vLLM's workers, on known logits. tests/real holds it against transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from quantstudy.vllm_plugin import fp32_matmul, logprobs
from quantstudy.vllm_plugin.kl_sketch import divergence_from, sketch_of


def expect(**passage):
    logprobs.expect(name="abc", passages=[passage | {"key": "1f", "sketched": 0}], sketch_file=None)


@pytest.mark.parametrize("noise", [0.03, 1])
def test_a_sketch_gives_the_whole_vocabularys_divergence(noise):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(500, 8000, generator=generator)
    theirs, ours = logits.log_softmax(1), (logits + noise * torch.randn(500, 8000, generator=generator)).log_softmax(1)
    assert theirs.exp().topk(32).values.sum(1).mean() < 0.4  # most of it lies in the sampled part
    exact = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    assert divergence_from(
        sketch_of(theirs, torch.rand(500, generator=generator)), ours
    ).mean().item() == pytest.approx(exact, rel=0.03)


def test_the_gpu_runners_steps_are_scored_across_chunks_of_a_prompt():
    logits = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    runner = SimpleNamespace(prompt_logprobs_worker=SimpleNamespace(compute_prompt_logprobs=lambda *_: "vLLM's own"))
    logprobs.watch(runner)
    expect(start=3, targets=[7, 8, 9, 10])
    for done, count in [(0, 4), (4, 2)]:
        step = SimpleNamespace(
            req_ids=["cmpl-other-0", "cmpl-abc-0-1f"],
            num_computed_prefill_tokens_np=np.array([0, done]),
            query_start_loc_np=np.array([0, 1, 1 + count]),
            num_scheduled_tokens=np.array([1, count]),
        )
        hidden = torch.cat([torch.zeros(1, 50), logits[done : done + count]])
        assert runner.prompt_logprobs_worker.compute_prompt_logprobs(lambda rows: rows, hidden, step) == "vLLM's own"
    expected = logits.log_softmax(1)[[2, 3, 4, 5], [7, 8, 9, 10]]
    assert logprobs.collect("abc")["logprobs"] == pytest.approx(expected.tolist())


def test_an_early_stage_of_a_pipeline_has_nothing_to_say():
    logprobs.watch(SimpleNamespace(prompt_logprobs_worker=None))
    expect(start=1, targets=[7])
    assert logprobs.collect("abc") is None


def test_only_scored_steps_multiply_in_float32_and_their_products_stay_the_same(monkeypatch):
    generator, widened = torch.Generator().manual_seed(0), []
    x, weight, bias = (torch.randn(size, generator=generator).bfloat16() for size in [(16, 96), (64, 96), (64,)])
    choose = fp32_matmul._working_dtype
    monkeypatch.setattr(fp32_matmul, "_working_dtype", lambda rows: widened.append(choose(rows)) or choose(rows))
    linear = torch.nn.functional.linear
    runner = SimpleNamespace(execute_model=lambda _: torch.cat([linear(x, weight), linear(x, weight, bias)]))
    logprobs._hasten_scored_steps(runner)
    expect(start=1, targets=[7])
    scored, timed = (
        runner.execute_model(SimpleNamespace(num_scheduled_tokens={f"cmpl-{name}-0": 16})) for name in ("abc", "timed")
    )
    logprobs.collect("abc")
    assert widened == [torch.float32] * 2
    torch.testing.assert_close(scored, timed, rtol=2**-7, atol=2**-4)
