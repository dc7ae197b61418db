"""Do served scores and divergences agree with transformers, and how much does pairing narrow an interval?"""

import json
import math

import numpy as np
import torch
from common import MODEL, figure, items_of, options, study, timed
from helpers.tiny_models import write_damaged
from quantstudy.data.builtin_text import perplexity_paragraphs
from quantstudy.models.checkpoint import download, find_files
from torchao.core.config import config_from_dict
from torchao.quantization import quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "builtin_perplexity"


def right_by_transformers(dtype: str) -> np.ndarray:
    out = chosen.folder / dtype
    command = ["lm_eval", "--model=hf", f"--model_args=pretrained={source.folder},dtype={dtype}", "--device=cpu"]
    command += ["--tasks=arc_easy", f"--samples={items_of(tasks)}", "--batch_size=16", "--log_samples"]
    timed([*command, f"--output_path={out}"], chosen.folder / f"{dtype}.log", cwd=chosen.data_dir)
    return np.array([json.loads(line)["acc"] for line in max(out.rglob("samples_*")).read_text().splitlines()])


def predictions(scheme: str) -> list[torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype="bfloat16")
    if scheme == "int8wo":
        quantize_(model.model.layers, config_from_dict(text.plan.scheme(scheme).recipe))
    elif scheme != "baseline":
        model = AutoModelForCausalLM.from_pretrained(text.plan.scheme(scheme).folder)
    tokenizer = AutoTokenizer.from_pretrained(source.folder)
    texts = [perplexity_paragraphs()[int(item)] for item in text.scores["baseline"].tasks[0].items]
    with torch.no_grad():
        return [
            model(torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(each)[:-1]]])).logits[0] for each in texts
        ]


chosen = options(__doc__, model=MODEL, data_dir=None)
download(source := find_files(chosen.model))
common = {"model": chosen.model, "modes": "eager", "workloads": [], "data_dir": chosen.data_dir}
common |= {"fair_baseline": False}

asked = [{"name": "arc_easy", "limit": 100}, {"name": "gsm8k", "limit": 8, "num_fewshot": 2, "max_gen_tokens": 96}]
tasks, _ = study(chosen.folder, "tasks", schemes=[], tasks=asked, **common)
arc, gsm8k = tasks.scores["baseline"].tasks
served, half, full = np.array(arc.metrics[0].numerators), *map(right_by_transformers, ["bfloat16", "float32"])
print(f"arc_easy: served {served.mean():.3f}; transformers {half.mean():.3f} in bfloat16, {full.mean():.3f} in float32")
print(f"  Of {len(served)} answers, served and bfloat16 differ in {(served != half).sum()};", end=" ")
print(f"served and float32 in {(served != full).sum()}; bfloat16 and float32 in {(half != full).sum()}")
print(f"gsm8k: {len(gsm8k.items)} answers of {gsm8k.answer_tokens:.0f} tokens, {gsm8k.cut_off_answers} cut off")

damaged = chosen.folder / "damaged"
schemes = ["int8wo", "w4a16", {"checkpoint": damaged if damaged.exists() else write_damaged(source.folder, damaged)}]
text, _ = study(chosen.folder, "text", schemes=schemes, limit=40, **common)
theirs = predictions("baseline")
for scheme in schemes[:2]:
    pairs = (
        [logits.float().log_softmax(-1) for logits in pair] for pair in zip(theirs, predictions(scheme), strict=True)
    )
    exact = [(first.exp() * (first - second)).sum(-1) for first, second in pairs]
    kl, mean = figure(text, scheme, TEXT, "kl").value, torch.cat(exact).mean().item()
    print(f"KL of {scheme}: {kl:.5f}, exact {mean:.5f} ({kl / mean - 1:+.1%})")
    # A few tokens, at which any rounding tips the model, can carry much of the mean.
    divergence = text.scores[scheme].tasks[0].divergence
    ours, by_passage = np.divide(divergence.kl, divergence.tokens), np.array([each.mean().item() for each in exact])
    print(f"  In the median passage the ratio is {np.median(ours / by_passage):.3f}. The three that differ most:")
    for index in np.argsort(-np.abs(ours - by_passage))[:3]:
        print(f"  {ours[index]:.4f}, exact {by_passage[index]:.4f}, whose worst token has {exact[index].max():.2f}")
paired = figure(text, "int8wo", TEXT, "delta_word_perplexity")
alone = [figure(text, scheme, TEXT, "word_perplexity") for scheme in ("baseline", "int8wo")]
narrower = math.hypot(*(each.high - each.low for each in alone)) / (paired.high - paired.low)
print(f"The paired interval of int8wo's change in perplexity is {narrower:.0f}× narrower than the unpaired one")
print({name: each.status for name, each in text.judgements(text.study.accuracy_budget).items()})
