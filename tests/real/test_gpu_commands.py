"""vLLM's own parser and config checks, on its CUDA platform, accept what the plan would run on a GPU.

Nothing is loaded and no kernel runs: params/gpu-check.yaml does that, on a real GPU.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import configs
from quantstudy.config.loader import read_study
from quantstudy.hardware import detect_machine
from quantstudy.planning.planner import make_plan

ROOT = Path(__file__).parents[2]
STUDIES = [*configs.GPU_STUDIES.items(), ("gpu-check", "7.5,16,1"), ("gpu-check", "8.0,40,1")]
DEPLOYED = [("quick", "8.0,40,1"), ("llama3-70b-bnb", "8.0,32,2")]
FROM_LAUNCHER = [
    "--port=8000",
    "--served-model-name=study",
    "--middleware=quantstudy.vllm_plugin.middleware.AuthMiddleware",
]
RESOLVED = {
    "eager": ("NONE", "NONE"),
    "graphs": ("NONE", "FULL_DECODE_ONLY"),
    "compiled": ("VLLM_COMPILE", "FULL_DECODE_ONLY"),
}


def ready(plan):
    return [variant for variant in plan.variants if variant.status == "ready"]


def label(study, gpus, variant):
    return f"{study} on {gpus}: {variant.scheme}, {variant.mode}"


def case_of(plan, variant):
    scheme, gpus = plan.scheme(variant.scheme), plan.machine.gpus
    return scheme.weights.model_dump(include={"library", "recipe", "load"}) | {
        "command": [*variant.command, *FROM_LAUNCHER],
        "env": variant.env,
        "source": str(scheme.source.folder),
        "folder": str(scheme.folder),
        "gpu": gpus[0].model_dump(include={"capability", "memory_bytes"}) | {"count": scheme.devices},
    }


def deployment_cases(plans):
    """The commands that a report would print."""
    return {
        f"deploying {label(*key, variant)}": case_of(plan, variant)
        | {"command": [*variant.command[:3], *variant.deployment.arguments], "env": variant.deployment.env}
        | {"is_deployment": True}
        for key, plan in plans.items()
        for variant in ready(plan)
        if key in DEPLOYED
    }


def controls(cases, root):
    """Good cases with one fault each."""

    def good(scheme):
        return cases[f"gpu-check on 9.0,80,1: {scheme}, eager"]

    def edited(case, old, new):
        return json.loads(json.dumps(case).replace(old, new))

    baseline = good("baseline")
    five_bits = configs.write_config(root / "five-bits", configs.QWEN_06B, configs.AWQ | {"bits": 5})
    return {
        "flag": edited(baseline, "--max-num-seqs", "--max-num-seqz"),
        "checkpoint": edited(baseline, baseline["folder"], five_bits),
        "old GPU": good("int8wo") | {"gpu": baseline["gpu"] | {"capability": (7, 0)}},
        "torchao on the fly": edited(good("int4wo"), "group_size", "group_sise") | {"recipe": None},
        "llm-compressor recipe": edited(good("fp8"), "FP8_DYNAMIC", "FP9_DYNAMIC"),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-commands")
    configs.write_stand_ins(folder)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTSTUDY_CACHE", str(folder / "cache"))  # the checkpoints written here have no weights
        yield folder


@pytest.fixture(scope="module")
def plans(root):
    return {
        (study, gpus): make_plan(read_study(ROOT / "params" / f"{study}.yaml"), detect_machine(gpus))
        for study, gpus in STUDIES
    }


@pytest.fixture(scope="module")
def answers(root, plans):
    """One process for all, since most of its time goes to imports."""
    cases = {label(*key, variant): case_of(plan, variant) for key, plan in plans.items() for variant in ready(plan)}
    (root / "cases.json").write_text(json.dumps(cases | deployment_cases(plans) | controls(cases, root)))
    subprocess.run(
        [sys.executable, "-P", ROOT / "tests" / "helpers" / "vllm_checks.py", "cases.json", "answers.json"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(root / "vllm")},
        check=True,
        timeout=600,
    )
    return json.loads((root / "answers.json").read_text())


@pytest.mark.parametrize(("study", "gpus"), STUDIES)
def test_vllm_accepts_every_command_and_resolves_it_as_labelled(study, gpus, plans, answers):
    plan = plans[study, gpus]
    found = {variant.key: answers[label(study, gpus, variant)] for variant in ready(plan)}
    assert found
    assert {key: answer["error"] for key, answer in found.items() if "error" in answer} == {}
    for key, answer in found.items():
        scheme = plan.scheme(key.scheme)
        assert (answer["compilation_mode"], answer["cudagraph_mode"]) == RESOLVED[key.mode], key
        assert bool(answer["quantization"]) == scheme.is_quantized, key
        assert (answer["dtype"], answer["kv_cache_dtype"]) == (scheme.weights.dtype, scheme.server.kv_cache_dtype), key
        assert (answer["devices"], answer["prefix_caching"]) == (scheme.devices, False), key
        if key.mode != "eager":  # a batch larger than every graph would run without one
            assert all(each.concurrency <= answer["largest_graph"] for each in plan.workloads), key


@pytest.mark.parametrize(("study", "gpus"), [key for key in STUDIES if key[0] != "llama3-70b-bnb"])  # it is eager
def test_no_scheme_can_load_what_another_compiled(study, gpus, plans, answers):
    compiled = [variant for variant in ready(plans[study, gpus]) if variant.mode == "compiled"]
    keys = {variant.scheme: answers[label(study, gpus, variant)]["compile_cache_key"] for variant in compiled}
    assert len(set(keys.values())) == len(keys) > 1, keys


@pytest.mark.parametrize("key", DEPLOYED)
def test_vllm_accepts_the_commands_for_deployment(key, plans, answers):
    found = {variant.key: answers[f"deploying {label(*key, variant)}"] for variant in ready(plans[key])}
    assert found
    assert {variant: answer["error"] for variant, answer in found.items() if "error" in answer} == {}
    for variant, answer in found.items():
        assert answer["compilation_mode"] == RESOLVED[variant.mode][0], variant
        assert bool(answer["quantization"]) == plans[key].scheme(variant.scheme).is_quantized, variant


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("flag", "unrecognized arguments: --max-num-seqz"),
        ("checkpoint", "num_bits"),
        ("old GPU", "Minimum capability: 75"),
        ("torchao on the fly", "group_sise"),
        ("llm-compressor recipe", "preset"),
    ],
)
def test_the_checks_refuse_a_fault(fault, message, answers):
    assert message in answers[fault].get("error", "")
