"""At each of several sizes, does `auto` diverge less than llama.cpp's formats with an importance matrix?

Both are calibrated on the built-in text. Each GGUF file's weights are unpacked and served by vLLM, so that all are
scored alike on the same tokens. That spares llama.cpp the rounding of its activations, and ours keep theirs.
`--programs` is the folder of llama-quantize, and `--source` a checkout of llama.cpp, which has the converter.
"""

import os
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from common import MODEL, describe_kl, options, study, timed, wikitext_openings
from quantstudy.analysis.accuracy import mean_kl
from quantstudy.config.loader import check_study
from quantstudy.data.calibration import calibration_samples
from quantstudy.planning.planner import make_plan

chosen = options(__doc__, model=MODEL, data_dir=None, programs=None, source=None, formats="IQ4_NL,Q4_K_M,Q5_K_M,Q6_K")
library = str(Path(chosen.source, "gguf-py"))
sys.path.append(library)
import gguf  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def llama(program, *arguments):
    timed([Path(chosen.programs, program), *arguments], folder / f"{program}.log")


def unpacked(file):
    """Saves the file's weights as an unquantized checkpoint. Returns its folder, and the bytes of the tensors."""
    model = AutoModelForCausalLM.from_pretrained(weights.source.folder).requires_grad_(False)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = tensors[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the two halves of each head
            values = values.view(-1, model.config.head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))
    checkpoint = file.with_suffix("")
    model.save_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    return checkpoint, sum(int(tensor.n_bytes) for tensor in tensors.values())


folder = chosen.folder
weights = make_plan(check_study({"model": chosen.model, "schemes": "gptq"})).schemes[1].weights
tokenizer = AutoTokenizer.from_pretrained(weights.source.folder)
text, whole, matrix = folder / "calibration.txt", folder / "whole.gguf", folder / "imatrix.gguf"
if not matrix.exists():
    text.write_text("".join(map(tokenizer.decode, calibration_samples(weights.calibration, tokenizer, seed=0))))
    converter = [sys.executable, Path(chosen.source, "convert_hf_to_gguf.py"), weights.source.folder]
    converter += ["--outfile", whole, "--outtype", "f32"]
    timed(converter, folder / "convert.log", env=os.environ | {"PYTHONPATH": library})
    llama("llama-imatrix", "-m", whole, "-f", text, "-o", matrix, "-c", 512, "--parse-special", "--no-ppl")

schemes, sizes = [], {}
for name in chosen.formats.split(","):
    file = folder / f"{name}.gguf"
    llama("llama-quantize", "--imatrix", matrix, whole, file, name)
    checkpoint, sizes[name] = unpacked(file)
    schemes.append({"name": name, "checkpoint": checkpoint})
    schemes.append({"name": f"auto-as-{name}", "scheme": "auto", "size": sizes[name]})
settings = wikitext_openings(folder, chosen.data_dir)
results, _ = study(folder, "sizes", model=chosen.model, schemes=["gptq", *schemes], **settings)

for name, size in sizes.items():
    ours = f"auto-as-{name}"
    kl = [describe_kl(results, *pair) for pair in ([name], [ours], [ours, name])]
    print(f"{size / 1e6:.1f} MB: {name} has KL {kl[0]}, auto {kl[1]}, ratio {kl[2]}")

figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
lines = {
    "auto, with max_size": {f"auto-as-{name}": results.sizes[f"auto-as-{name}"] for name in sizes},
    "llama.cpp, with an importance matrix": sizes,
    "gptq": {"gptq": results.sizes["gptq"]},
}
for (label, points), colour, marker in zip(lines.items(), ["#0072b2", "#d55e00", "#555555"], "osD", strict=True):
    kl = [mean_kl(results.scores[name].tasks[0].divergence) for name in points]
    whiskers = [[each.value - each.low for each in kl], [each.high - each.value for each in kl]]
    megabytes = [size / 1e6 for size in points.values()]
    axes.errorbar(megabytes, [each.value for each in kl], whiskers, color=colour, marker=marker, label=label)
axes.set(xlabel="weights (MB)", ylabel="KL on WikiText (nats), lower is better", yscale="log")
axes.set_title(f"{Path(chosen.model).name}: KL against size")
axes.yaxis.set_major_formatter("{x:g}")
axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:.0e}"[0] in "25" else "")
axes.legend()
figure.savefig(folder / "sizes.png", dpi=130)
