"""KL divergence over the whole vocabulary, from 128 of the reference's probabilities for each position.

The likeliest tokens are kept exactly. The rest are sampled in proportion to their probability, which makes their part
of the sum unbiased, where two top-k lists would give only a lower bound.
"""

import torch

_KEPT = 32
_SAMPLED = 96
_CLOSE = 0.05  # nats


def sketch_of(logprobs: torch.Tensor, offsets: torch.Tensor) -> dict[str, torch.Tensor]:
    """A sketch of each row. Its offset, drawn evenly from 0 to 1, shifts the points at which the tail is sampled."""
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
