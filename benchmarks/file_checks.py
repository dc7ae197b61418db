"""What do the checks of a model's files add to a first plan, and how much of the files do they read?

The model has the shape of Llama 3 70B, in 30 shards whose bodies are holes, and SmolLM2's tokenizer.
"""

import collections
import json
import os
import struct
import subprocess
import time
from pathlib import Path
from unittest import mock

from common import MODEL, options, use_cold_caches
from helpers import configs
from quantstudy.hardware import detect_machine
from quantstudy.planning.checks import libraries
from quantstudy.schemes.loading import empty_model
from transformers import AutoTokenizer

SHARDS = 30


def write_hollow_model(folder: Path) -> None:
    configs.write_config(folder, configs.LLAMA_70B)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    tensors = list(empty_model(folder, False).state_dict().items())
    weight_map = {}
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        header, end = {}, 0
        for name, tensor in tensors[shard::SHARDS]:
            header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + 2 * tensor.numel()]}
            end += 2 * tensor.numel()
            weight_map[name] = file
        text = json.dumps(header).encode()
        (folder / file).write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(folder / file, 8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def timed_ask(question: str, *arguments: object, **options: object) -> object:
    began = time.monotonic()
    answer = ask(question, *arguments, **options)
    seconds[question] += time.monotonic() - began
    return answer


chosen = options(__doc__)
use_cold_caches(chosen.folder)
model = chosen.folder / "model"
write_hollow_model(model)
ask = libraries.ask
seconds: collections.Counter[str] = collections.Counter()
began = time.monotonic()
with mock.patch.object(libraries, "ask", timed_ask):
    plan = configs.plan_for(str(model), detect_machine("H100x4"), tensor_parallel=4)
whole = time.monotonic() - began
added = sum(seconds[question] for question in ("files", "tokenizer", "torchao"))
cached = subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", *model.glob("*.safetensors")])
print({question: round(taken, 2) for question, taken in seconds.items()})
print(f"The checks took {added:.1f} s of a plan of {whole:.1f} s, with {len(plan.ready_variants)} variants ready.")
print(f"Of {plan.model.weight_file_bytes / 1e9:.0f} GB, {sum(map(int, cached.split())) / 1e6:.0f} MB were read.")
