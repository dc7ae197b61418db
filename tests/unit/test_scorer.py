"""The code that runs inside vLLM's workers, on known logits. tests/real holds it against transformers."""

from types import SimpleNamespace

import pytest
import torch
from quantstudy.accuracy.passages import Passage, Sketches, score_passages
from quantstudy.vllm_plugin import logprobs
from quantstudy.vllm_plugin.logprobs import divergence_from, sketch_of


def expect(**passage):
    logprobs.expect(name="abc", passages=[passage | {"key": "1f", "sketched": 0}], sketch_file=None)


@pytest.mark.parametrize("noise", [0.03, 1])
def test_a_sketch_gives_the_whole_vocabularys_divergence(noise):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(500, 8000, generator=generator)
    theirs = logits.log_softmax(1)
    ours = (logits + noise * torch.randn(500, 8000, generator=generator)).log_softmax(1)
    assert theirs.exp().topk(32).values.sum(1).mean() < 0.4  # most of it lies in the sampled part
    exact = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    sketch = sketch_of(theirs, torch.rand(500, generator=generator))
    assert divergence_from(sketch, ours).mean().item() == pytest.approx(exact, rel=0.03)


class BigramServer:
    """An endpoint with the real worker code behind it. The logits after a token are its row in a table."""

    caches_prefixes = False

    def __init__(self, table):
        self.table = table

    def ask_workers(self, method, **arguments):
        answer = getattr(logprobs, method)(**arguments)
        return [True if method == "expect" else answer]

    def complete(self, prompt, max_tokens, request_id):
        for index, tokens in enumerate(prompt):
            span = (f"cmpl-{request_id}-{index}", 0, 0, len(tokens))
            logprobs.observe(lambda logits: logits, self.table[tokens], [span])


def test_a_sketch_is_found_for_its_passage_from_any_batch(tmp_path):
    generator = torch.Generator().manual_seed(0)
    table = 2 * torch.randn(200, 200, generator=generator)
    first = Passage(list(range(10, 20)), start=2, sketched=4)
    second = Passage(list(range(30, 37)), start=1, sketched=6)
    third = Passage(list(range(50, 62)), start=3, sketched=3)
    unsketched = Passage(list(range(70, 75)), start=1, sketched=2)
    for batch in ([first, second], [third]):
        score_passages(BigramServer(table), batch, Sketches(tmp_path, writes=True))

    def compare(table):
        batch = [second, unsketched, third, first]
        return score_passages(BigramServer(table), batch, Sketches(tmp_path, writes=False))

    same = compare(table)
    assert [len(scored.kl) for scored in same] == [6, 0, 3, 4]
    assert all((scored.kl < 1e-6).all() and scored.top1_agrees.all() for scored in same)

    altered = table.clone()
    altered[third.tokens] = 2 * torch.randn(len(third.tokens), 200, generator=generator)
    of_second, _, of_third, of_first = compare(altered)
    assert of_third.kl.min() > 1
    assert max(*of_first.kl, *of_second.kl) < 1e-6


def test_an_early_stage_of_a_pipeline_has_nothing_to_say():
    logprobs.watch(SimpleNamespace(prompt_logprobs_worker=None))
    expect(start=1, targets=[7])
    assert logprobs.collect("abc") is None


def test_only_untimed_steps_multiply_in_float32_and_their_products_stay_the_same(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    widened = []
    x, weight, bias = (torch.randn(size, generator=generator).bfloat16() for size in [(16, 96), (64, 96), (64,)])
    choose = logprobs._working_dtype
    monkeypatch.setattr(logprobs, "_working_dtype", lambda rows: widened.append(choose(rows)) or choose(rows))
    linear = torch.nn.functional.linear
    runner = SimpleNamespace(execute_model=lambda _: torch.cat([linear(x, weight), linear(x, weight, bias)]))
    logprobs._hasten_untimed_steps(runner)
    expect(start=1, targets=[7])
    steps = [["cmpl-abc-0"], ["chatcmpl-untimed-1f"], ["cmpl-timed-0"], ["cmpl-abc-0", "cmpl-timed-0"], []]
    scored, _, timed, *_ = (runner.execute_model(SimpleNamespace(num_scheduled_tokens=step)) for step in steps)
    logprobs.collect("abc")
    assert widened == [torch.float32] * 4
    torch.testing.assert_close(scored, timed, rtol=2**-7, atol=2**-4)


def test_the_repeats_of_a_sampled_request_are_different_draws():
    from quantstudy.accuracy.served_model import _with_draws

    sampled, greedy = (
        SimpleNamespace(task_name="a", doc_id=item, args=("2 + 2", {"temperature": temperature}))
        for item, temperature in enumerate([0.7, 0])
    )
    assert [arguments[2:] for arguments in _with_draws([sampled] * 3 + [greedy] * 2)] == [(), (1,), (2,), (), ()]
