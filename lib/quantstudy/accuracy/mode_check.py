"""A short check of every server: compiling and CUDA graphs should change its speed and nothing else."""

from pathlib import Path

import numpy as np

from quantstudy.accuracy.passages import Passage, Sketches, score_passages, tokenize
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.runs.records import Check, Continuation, Failure
from quantstudy.serving.server import Server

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


def check_mode(sketch_folder: Path, against: str | None, server: Server) -> Check:
    """Checks one server. `against` is its scheme's first checked mode, or None if this server is the first."""
    endpoint = server.endpoint
    texts = [tokenize(endpoint, {"prompt": text})[:_PASSAGE_TOKENS] for text in evaluation_paragraphs()[:_PASSAGES]]
    # The first position holds a huge activation that the last layers cancel, so what it predicts is rounding noise.
    passages = [Passage(tokens, start=2, sketched=len(tokens) - 2) for tokens in texts]
    scored = score_passages(endpoint, passages, Sketches(sketch_folder, writes=not against))

    # Reading a prompt uses no CUDA graph and no cached keys, so generating is checked too: against reading it back.
    prompts = [tokenize(endpoint, {"prompt": prompt}) for prompt in PROMPTS]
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


def find_damage(check: Check, server: Server) -> Failure | None:
    """What is wrong with the server, if anything. The comparisons are written so that NaN counts as wrong."""
    if check.kl and not (kl := float(np.mean(check.kl))) <= MOST_KL:
        error = f"its predictions diverge from its own {check.against} mode's by {kl:.3g} nats"
    elif not check.decode_gap <= MOST_DECODE_GAP:
        error = f"the tokens that it generates score {check.decode_gap:.3g} nats differently when read back"
    else:
        return None
    meaning = "This server computes wrong results, so it was not measured."
    remedy = "Serve this scheme in a mode that passes. If none does, check its weights and dtype."
    return Failure(stage="checking", error=error, meaning=meaning, remedy=remedy, log=str(server.log))
