"""A second opinion on a run's KL."""

import torch
from quantstudy.accuracy.replies import Draw, Replies, request_set


def divergence_by_transformers(results, scheme, reference_model, model):
    """The scheme's mean KL on the reference's answers: as the run has it, and over the whole vocabulary."""
    (score,) = results.own_answers(scheme)
    task = results.plan.tasks[0]
    replies = Replies(results.run, results.reference, task)
    found = []
    for item in request_set(task, results.plan).items:
        if item.name in score.items:
            reply = replies[Draw(item)]
            tokens = torch.tensor([reply.prompt_ids + reply.token_ids[:-1]])
            with torch.no_grad():
                theirs, ours = (
                    own(tokens, logits_to_keep=len(reply.token_ids)).logits[0].float().log_softmax(-1)
                    for own in (reference_model, model)
                )
            found.append((theirs.exp() * (theirs - ours)).sum(-1))
    return sum(score.divergence.kl) / sum(score.divergence.tokens), torch.cat(found).mean().item()
