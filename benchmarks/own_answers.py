"""Does the default judge catch planted faults and pass twins, and how soon and how rightly does it grade int8wo?

--release names the ./run of another checkout, which is given the same schemes. --only chooses some of the parts.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from common import MODEL, options, study, timed
from helpers import faulty_plugin, logs
from helpers.own_answers import divergence_by_transformers
from huggingface_hub import snapshot_download
from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import decide
from quantstudy.report.next_steps import describe_rejections
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

TOOL_MODEL = "ibm-granite/granite-4.0-350m"
UNTIMED = {"modes": ["eager"], "workloads": [], "fair_baseline": False}
OTHER_TEMPLATE = "{% for turn in messages %}[INST] {{ turn.content }} [/INST]{% endfor %}"

chosen = options(__doc__, release=None, only="faults,tools,twins,grading")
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


def judged(name: str, log: str | None = None, compares: bool = True, **parameters: Any) -> dict[str, Results]:
    """Prints each scheme's grade, and the other release's."""
    runs = {"here": study(folder, name, log=log, **UNTIMED | parameters)[0]}
    verdict = decide(runs["here"], runs["here"].study.accuracy_budget)
    print(f"\n{name}: {verdict.grades}", *describe_rejections(runs["here"], verdict), sep="\n  ", flush=True)
    if chosen.release and compares:
        file = folder / f"{name}-release.yaml"
        file.write_text(json.dumps({"name": file.stem, "output_dir": folder} | UNTIMED | parameters, default=str))
        timed([chosen.release, "study", file], file.with_suffix(".log"))
        runs["release"] = Results(folder / file.stem)
        print("  the other release:", json.loads((folder / file.stem / "verdict.json").read_text())["accuracy"])
    return runs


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
    judged("twins", compares=False, model=MODEL, schemes=twins)

if "grading" in chosen.only:
    runs = judged("grading", model=MODEL, schemes=["int8wo", "w4a16"])
    for label, results in runs.items():
        seconds = {name: round(sum(results.scores[name].seconds.values()), 1) for name in ("int8wo", "baseline")}
        print(f"  seconds of scoring, {label}: {seconds}")
    results = runs["here"]
    sources = {"baseline": MODEL, "int8wo": MODEL, "w4a16": results.plan.scheme("w4a16").folder}
    models = {name: AutoModelForCausalLM.from_pretrained(path, dtype="bfloat16") for name, path in sources.items()}
    quantize_(models["int8wo"].model, Int8WeightOnlyConfig())
    for name in ("int8wo", "w4a16"):
        ours, theirs = divergence_by_transformers(results, name, models["baseline"], models[name])
        print(f"  KL of {name}: {ours:.4f}, and by transformers {theirs:.4f}")
