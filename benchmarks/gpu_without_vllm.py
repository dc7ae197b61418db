"""What can a GPU that has PyTorch and transformers, but no vLLM and no network, say of a study's parts?

It needs this package's own dependencies. A part that lacks a library says so, and the others go on. The figures go to
`figures.json` in the folder. `--device cpu --size small` tries the script itself, and says nothing of any GPU.
"""

import copy
import json
import time
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
from common import options
from quantstudy.gpu_checks import run_checks
from quantstudy.hardware import is_in_use, visible_gpus
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.recipes import Target, int4
from quantstudy.vllm_plugin.logprobs import divergence_from, sketch_of
from quantstudy.vllm_plugin.patches import allow_torchao_cpu_int4
from torch.utils.benchmark import Timer

SIZES = {  # those of Llama 3.1 8B, and a size for a try
    "8B": SimpleNamespace(hidden=4096, width=14336, layers=32, heads=32, vocabulary=128_256, rows=(1, 256, 8192)),
    "small": SimpleNamespace(hidden=256, width=512, layers=2, heads=8, vocabulary=1024, rows=(1, 16)),
}

chosen = options(__doc__, device="cuda", size="8B")
size, device = SIZES[chosen.size], torch.device(chosen.device)
on_gpu = device.type == "cuda"


def with_cost(work):
    """The figures of some work, with its seconds and its peak on the GPU."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    began = time.monotonic()
    figures = work()
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return figures | {"seconds": round(time.monotonic() - began, 2), "peak_gpu_bytes": peak}


def use_of_gpus():
    """This runs first, while this process holds no memory, and again once it holds some."""
    gpus, _ = visible_gpus()
    idle = [is_in_use(gpu) for gpu in gpus]
    taken = torch.ones(2**30 if on_gpu else 1, device=device)
    return {"in_use_when_idle": idle, f"in_use_with_{taken.nbytes}_bytes": [is_in_use(gpu) for gpu in gpus]}


def command_checks():
    return {check: f"{status}: {detail}" for check, status, detail in run_checks()}


def sensitivity():
    """Rotates a random model and scores its linear layers in one format, by the search's own code."""
    from quantstudy.stages import gradients
    from quantstudy.stages.sensitivity_scorer import output_in
    from transformers import AutoModelForCausalLM, LlamaConfig

    widths = {"hidden_size": size.hidden, "intermediate_size": size.width, "vocab_size": size.vocabulary}
    heads = {"num_attention_heads": size.heads, "num_key_value_heads": size.heads // 4}
    with device:  # which draws the weights far sooner than a processor would
        config = LlamaConfig(num_hidden_layers=size.layers, **widths, **heads)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()
    shape = SimpleNamespace(hidden_size=size.hidden, head_size=size.hidden // size.heads, fixed_parts=[])
    types = {"dtype": "bfloat16", "working_dtype": "bfloat16"}
    weights = SimpleNamespace(source=SimpleNamespace(shape=shape), is_rotated=True, seed=0, **types)
    rivals = {"int4": lambda call: output_in(int4(128, symmetric=False, by_importance=False), 1, call)}

    def work():
        with mock.patch.object(gradients, "load_whole", return_value=model):
            streamed = gradients.StreamedModel(weights, "layers")
        linears = [layer for layer in streamed.blocks.modules() if isinstance(layer, torch.nn.Linear)]
        scorer = gradients.OutputScorer(linears, rivals)
        tokens = streamed.backpropagate(torch.randint(size.vocabulary, (8, 512)).tolist())
        return {"tokens": tokens, "predicted_kl": scorer.kl(tokens)["int4"]}

    return with_cost(work)


def sketches():
    def at(vocabulary):
        generator = torch.Generator().manual_seed(0)
        logits, noise = torch.randn(2, max(size.rows[:2]), vocabulary, generator=generator).to(device)
        theirs, ours = (3 * logits).log_softmax(1), (3 * logits + 0.3 * noise).log_softmax(1)
        sketch = sketch_of(theirs, torch.rand(len(logits), generator=generator))
        exact = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
        return {"exact": exact, "sketched": divergence_from(sketch, ours).mean().item()}

    return {vocabulary: with_cost(lambda size=vocabulary: at(size)) for vocabulary in (152_000, 262_000)}


def quantized(plain, scheme):
    layer = copy.deepcopy(plain)
    if scheme == "bnb-nf4":
        from bitsandbytes.nn import LinearNF4

        layer = LinearNF4(plain.in_features, plain.out_features, bias=False, compute_dtype=torch.bfloat16)
        layer.load_state_dict(plain.state_dict())
    elif scheme != "baseline":
        from torchao.core.config import config_from_dict
        from torchao.quantization import quantize_

        allow_torchao_cpu_int4()
        quantize_(layer, config_from_dict(CATALOGUE[scheme].recipe(Target(on_gpu, "bfloat16", 128, []))))
    return layer.to(device)


@torch.no_grad()
def layer_times(scheme):
    """Microseconds of the widest and of a square layer, by their rows, with and without torch.compile."""
    figures = {}
    for outputs in (2 * size.width, size.hidden):
        layer = quantized(torch.nn.Linear(size.hidden, outputs, False, device, torch.bfloat16), scheme)
        torch.compiler.reset()
        for mode, run in {"eager": layer, "compiled": torch.compile(layer, dynamic=True)}.items():
            for rows in reversed(size.rows):  # vLLM compiles for a large batch
                inputs = torch.randn(rows, size.hidden, device=device, dtype=torch.bfloat16)
                run(inputs)
                timer = Timer("run(inputs)", globals={"run": run, "inputs": inputs})
                figures[f"{outputs} outputs, {rows} rows, {mode}"] = round(1e6 * timer.blocked_autorange().median, 1)
    return figures


PARTS = {  # each with the library that it needs
    "use of the GPUs": ("torch", use_of_gpus),
    "KL sketch": ("torch", sketches),
    "check-gpu": ("torch", command_checks),
    "baseline": ("torch", lambda: layer_times("baseline")),
    "int4wo": ("torchao", lambda: layer_times("int4wo")),
    "int8wo": ("torchao", lambda: layer_times("int8wo")),
    "bnb-nf4": ("bitsandbytes", lambda: layer_times("bnb-nf4")),
    "sensitivity": ("llmcompressor", sensitivity),
}
found = {"device": torch.cuda.get_device_name() if on_gpu else "a processor", "torch": torch.__version__}
for name, (library, part) in PARTS.items():
    try:
        found[name] = part() if find_spec(library) else f"skipped: it needs {library}"
    except Exception as error:
        found[name] = f"failed: {type(error).__name__}: {error}"
    print(name, found[name], flush=True)
    (chosen.folder / "figures.json").write_text(json.dumps(found, indent=1))
