"""vLLM's own code builds an 8B model that has every format of a search, on pretended GPUs. No kernel runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import configs
from helpers.made_up_runs import outcome
from quantstudy.planning.memory import weight_bytes
from quantstudy.planning.planner import with_searches_found
from quantstudy.runs.records import Layer
from quantstudy.serving.proof import find_mismatch

CARDS = ["H100", "L4", "B200"]
TABLES = [("int4-32", "w8a16"), ("int8", "int4-128"), ("int4-128", "int6-128")]  # the embeddings and the head


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    model = configs.write_config(folder / "model", configs.LLAMA_8B)
    schemes, cases = {}, {}
    for card in CARDS:
        plan = configs.plan_for(model, card, max_size="7GB", schemes=[], modes="eager", workloads=[])
        search = plan.scheme("auto").weights.search
        names = [stored_as.name for stored_as in search.formats]
        layers = [names[(unit.block + place % 4) % len(names)] for place, unit in enumerate(search.layer_units)]
        for tables in TABLES:
            chosen = search.model_copy(update={"choice": [*layers, *tables]})
            scheme = schemes[card, tables] = with_searches_found(plan, {"auto": chosen}).scheme("auto")
            name = "-".join([card, *tables])
            untied = configs.write_config(folder / name, configs.LLAMA_8B, scheme.weights.reach.config)
            command = ["vllm", "serve", untied, "--enforce-eager"]
            cases[name] = {"gpu": plan.machine.gpus[0].model_dump(), "command": command}
    wrapped = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "text_config": configs.LLAMA_8B,
    }
    entry = {"scheme": "gptq", "head": "int8"}
    plan = configs.plan_for(configs.write_config(folder / "llava", wrapped), "H100", schemes=[entry], workloads=[])
    scheme = schemes["multimodal"] = plan.schemes[1]
    saved = configs.write_config(folder / "saved", wrapped, scheme.weights.reach.config)
    command = ["vllm", "serve", saved, "--enforce-eager", "--language-model-only"]
    cases["multimodal"] = {"gpu": plan.machine.gpus[0].model_dump(), "command": command}
    (folder / "cases.json").write_text(json.dumps(cases))
    helper = Path(__file__).parents[1] / "helpers/gpu_layers.py"
    subprocess.run([sys.executable, helper, folder / "cases.json", folder / "answers.json"], check=True)
    answers = json.loads((folder / "answers.json").read_text())
    return {key: (scheme, answer) for (key, scheme), answer in zip(schemes.items(), answers.values(), strict=True)}


@pytest.mark.parametrize("tables", TABLES, ids="-".join)
@pytest.mark.parametrize("card", CARDS)
def test_every_layer_gets_its_format_and_a_kernel_and_the_plan_has_the_size(built, card, tables):
    scheme, answer = built[card, tables]
    layers = [Layer(**layer) for layer in answer["layers"]]
    proof = outcome("auto", "eager").proof.model_copy(update={"layers": layers})
    assert find_mismatch(proof, scheme, "eager", on_gpu=True) is None
    assert [layer.table for layer in layers if layer.table] == ["embeddings", "head"]
    kernels = {layer.kernel for layer in layers if layer.quantized and layer.table != "embeddings"}
    assert all(kernel.endswith("Kernel") and "Emulation" not in kernel for kernel in kernels), kernels
    assert "HummingLinearKernel" in kernels
    search = scheme.weights.search
    assert answer["weight_bytes"] <= search.bytes_at(search.point(search.choice).bits)
    assert answer["weight_bytes"] == pytest.approx(weight_bytes(scheme), rel=0.002)


def test_the_head_of_a_multimodal_model_is_found_within_its_wrapper(built):
    _, answer = built["multimodal"]
    assert [layer["name"] for layer in answer["layers"] if layer["table"]] == ["language_model.lm_head"]
