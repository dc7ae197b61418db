"""A short check of every server: compiling and CUDA graphs should change its speed and nothing else."""

import json
from pathlib import Path

import numpy as np

from quantstudy.accuracy.passages import Passage, Sketches, score_passages
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.runs.records import Check, Continuation
from quantstudy.serving.server import Endpoint

PROMPTS = [
    "The three largest cities in France are",
    "To make a cup of tea, first",
    "def is_prime(number):",
    "If a train covers 60 km in 45 minutes, its speed is",
]
_ANSWER_TOKENS = 16
_PASSAGES = 6
_PASSAGE_TOKENS = 48
CONTEXT = 128  # enough for any of these, with any tokenizer

# Rounding moves a sound model by thousandths of a nat, or by hundredths where activations are quantized.
MOST_KL = 0.25
MOST_DECODE_GAP = 0.5


def check_mode(endpoint: Endpoint, sketch_folder: Path, against: str | None) -> Check:
    """Checks one server. `against` is its scheme's first checked mode, or None if this server is the first."""

    def tokenize(text: str) -> list[int]:
        return json.loads(endpoint.call("/tokenize", {"model": endpoint.name, "prompt": text}))["tokens"]

    texts = [tokenize(text)[:_PASSAGE_TOKENS] for text in evaluation_paragraphs()[:_PASSAGES]]
    # The first position holds a huge activation that the last layers cancel, so what it predicts is rounding noise.
    passages = [Passage(tokens, start=2, sketched=len(tokens) - 2) for tokens in texts]
    scored = score_passages(endpoint, passages, Sketches(sketch_folder, writes=not against))

    # Reading a prompt uses no CUDA graph and no cached keys, so generating is checked too: against reading it back.
    prompts = [tokenize(prompt) for prompt in PROMPTS]
    options = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    answers = endpoint.complete(prompt=prompts, **options)["choices"]
    generated = [
        Passage(prompt + answer["token_ids"], len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)
    ]
    read_back = np.concatenate([passage.logprobs for passage in score_passages(endpoint, generated)])
    as_generated = np.concatenate([np.array(answer["logprobs"]["token_logprobs"], float) for answer in answers])
    return Check(
        against=against,
        kl=[float(passage.kl.mean()) for passage in scored if len(passage.kl)],
        decode_gap=float(np.abs(read_back - as_generated).mean()),
        continuations=[
            Continuation(prompt=prompt, tokens=answer["logprobs"]["tokens"])
            for prompt, answer in zip(PROMPTS, answers, strict=True)
        ],
    )


def find_damage(check: Check) -> str | None:
    """What is wrong with the server, if anything. The comparisons are written so that NaN counts as wrong."""
    if check.kl and not (kl := float(np.mean(check.kl))) <= MOST_KL:
        return f"its predictions diverge from its own {check.against} mode's by {kl:.3g} nats"
    if not check.decode_gap <= MOST_DECODE_GAP:
        return f"the tokens that it generates score {check.decode_gap:.3g} nats differently when read back"
    return None
