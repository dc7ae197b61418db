"""Does the default judge catch planted faults and pass twins, and is its KL that of transformers?

--only chooses some of the parts.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from common import MODEL, options, study
from helpers import faulty_plugin, logs
from helpers.own_answers import divergence_by_transformers
from huggingface_hub import snapshot_download
from quantstudy.analysis.frames import Results
from quantstudy.report.advice import Advice
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

TOOL_MODEL = "ibm-granite/granite-4.0-350m"
UNTIMED = {"modes": ["eager"], "workloads": [], "fair_baseline": False}
OTHER_TEMPLATE = "{% for turn in messages %}[INST] {{ turn.content }} [/INST]{% endfor %}"

chosen = options(__doc__, only="faults,tools,twins,grading")
folder = chosen.folder


def copy_of_model(name: str) -> Path:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*")
    return Path(shutil.copytree(source, folder / "models" / name, dirs_exist_ok=True))


def without_russian(name: str, noise: float) -> dict[str, Any]:
    """Noise, as a share of their spread, in the embeddings of the tokens that hold Cyrillic letters."""
    copy = copy_of_model(name)
    tokenizer = AutoTokenizer.from_pretrained(copy)
    tokens = [token for token in range(len(tokenizer)) if "\u0400" <= max(tokenizer.decode(token)) <= "\u04ff"]
    tensors = load_file(copy / "model.safetensors")
    rows = tensors["model.embed_tokens.weight"][tokens]
    torch.manual_seed(0)
    tensors["model.embed_tokens.weight"][tokens] = rows + noise * rows.std() * torch.randn_like(rows)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return {"name": name, "checkpoint": copy}


def without_its_end() -> dict[str, Any]:
    """Its files name the base model's end token, and not the one with which it ends a turn."""
    copy = copy_of_model("endless")
    changes: dict[str, Any] = {name: {"eos_token_id": 0} for name in ("config", "generation_config")}
    changes |= {name: {"eos_token": "<|endoftext|>"} for name in ("tokenizer_config", "special_tokens_map")}
    for name, change in changes.items():
        if (path := copy / f"{name}.json").exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return {"name": "endless", "checkpoint": copy, "engine_args": {"tokenizer": copy}}  # or it would get the model's


def served_with(name: str, **engine_args: Any) -> dict[str, Any]:
    return {"name": name, "scheme": "baseline", "engine_args": engine_args}


def judged(name: str, log: str | None = None, **parameters: Any) -> Results:
    """Runs a study, and prints each scheme's grade."""
    results, _ = study(folder, name, log=log, **UNTIMED | parameters)
    print(f"\n{name}: {results.decision.grades}", *Advice(results).rejections, sep="\n  ", flush=True)
    return results


if "faults" in chosen.only:
    shutil.rmtree(folder / "plugin", ignore_errors=True)
    faults = [
        served_with("template", chat_template=OTHER_TEMPLATE),
        served_with("long-context", additional_config={"fault": "short_sighted"}),
        without_russian("russian", 0.3),
        without_russian("russian-worse", 0.6),
        without_its_end(),
        served_with("kv-cache", additional_config={"fault": "coarse_cache"}),
    ]
    log = logs.write(folder / "log.jsonl", logs.requests(300, russian=0.1, long=0.1))
    judged("faults", log, model=MODEL, schemes=faults, env=faulty_plugin.install(folder / "plugin"))

if "tools" in chosen.only:
    log = logs.write(folder / "tools.jsonl", logs.requests(100, tools=0.5))
    schemes = [served_with("parser", tool_call_parser="pythonic"), served_with("twin", additional_config={"twin": 1})]
    parsing = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    judged("tools", log, model=TOOL_MODEL, schemes=schemes, engine_args=parsing)

if "twins" in chosen.only:
    # Each batches in its own way, so that its sums round differently.
    twins = [served_with(f"twin-{n}", additional_config={"twin": n}, max_num_seqs=12 + 2 * n) for n in range(10)]
    judged("twins", model=MODEL, schemes=twins)

if "grading" in chosen.only:
    results = judged("grading", model=MODEL, schemes=["int8wo", "w4a16"])
    sources = {"baseline": MODEL, "int8wo": MODEL, "w4a16": results.plan.scheme("w4a16").folder}
    models = {name: AutoModelForCausalLM.from_pretrained(path, dtype="bfloat16") for name, path in sources.items()}
    quantize_(models["int8wo"].model, Int8WeightOnlyConfig())
    for name in ("int8wo", "w4a16"):
        ours, theirs = divergence_by_transformers(results, name, models["baseline"], models[name])
        print(f"  KL of {name}: {ours:.4f}, and by transformers {theirs:.4f}")
