"""How far does bfloat16's own rounding move a model's predictions, at the first position and at the others?"""

import torch
from common import options
from quantstudy.data.builtin import evaluation_paragraphs
from quantstudy.vllm_plugin.logprobs import in_float32
from transformers import AutoModelForCausalLM, AutoTokenizer

chosen = options(__doc__, model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
tokenizer = AutoTokenizer.from_pretrained(chosen.model)
tokens = torch.tensor([tokenizer.encode(text)[:35] for text in evaluation_paragraphs()[:6]])
with torch.no_grad(), in_float32():
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(chosen.model, dtype=dtype)(tokens, output_hidden_states=True)
        for dtype in ("float32", "bfloat16")
    )
theirs, ours = (output.logits.float().log_softmax(-1) for output in (exact, rounded))
kl = (theirs.exp() * (theirs - ours)).sum(-1)
largest = torch.stack(exact.hidden_states).abs().amax(dim=(0, 1, 3))
print(f"all positions: KL {kl.mean():.4f}")
print(f"the first: KL {kl[:, 0].mean():.4f}, with activations of up to {largest[0]:,.0f}")
print(f"the others: KL {kl[:, 1:].mean():.4f}")
