"""vLLM's own parser and config checks, on its CUDA platform, accept what the plan would run on a GPU.

Nothing is loaded and no kernel runs: params/gpu-check.yaml does that, on a real GPU.
"""

import contextlib
import itertools
import json
import math
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import configs
from quantstudy.cache import work_folder
from quantstudy.config.loader import check_study, read_study
from quantstudy.hardware import detect_machine, vllm_build
from quantstudy.planning.memory import default_max_num_seqs
from quantstudy.planning.planner import make_plan
from quantstudy.schemes.server_spec import Place, serve_command

ROOT = Path(__file__).parents[2]
CARDS = {"A100": "8.0,80", "H100": "9.0,80", "L4": "8.9,24", "B200": "10.0,180"}
STUDIES = [*configs.GPU_STUDIES.items(), ("gpu-check", "7.5,16,1")]
DEPLOYED = [("quick", f"{card},1") for card in CARDS.values()] + [("mistral-7b-awq", "8.6,24,1")]
if os.environ.get("QUANTSTUDY_ALL_CARDS"):  # takes minutes
    DEPLOYED = [(file.stem, f"{card},2") for file in sorted(ROOT.glob("params/*.yaml")) for card in CARDS.values()]
STUDIES = list(dict.fromkeys(STUDIES + DEPLOYED))
# All that may differ between a measured and a deployed server. docs/method.md lists the same.
BENCHMARK_SETTINGS = (
    "model_config.max_model_len",
    "model_config.original_max_model_len",
    "cache_config.enable_prefix_caching",
    "parallel_config.worker_extension_cls",
    "model_config.served_model_name",
    "instance_id",
)
KINDS = {
    "plain": (configs.QWEN_06B, {}),
    "fp8": (configs.QWEN_06B, {"engine_args": {"kv_cache_dtype": "fp8"}}),
    "e5m2": (configs.QWEN_06B, {"engine_args": {"kv_cache_dtype": "fp8_e5m2"}}),
    "float32": (configs.QWEN_06B, {"dtype": "float32"}),
    "wide heads": (configs.QWEN_06B | {"head_dim": 512}, {}),
    "latent": (configs.LATENT_16B, {}),
}
CAPABILITIES = ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0"]
# Settings as people spell them. The lines of one list exclude each other.
SETTINGS = [
    [{"max_model_len": "4k"}, {"max-model-len": 6000}, {"max_model_len": "auto"}, {"max_model_len": -1}],
    [{"kv_cache_dtype": "fp8"}, {"kv-cache-dtype": "fp8_e5m2"}],
    [{"max_num_seqs": 32}, {"max-num-batched-tokens": "8K"}, {"block_size": 32}],
    [{"tensor_parallel_size": 2}, {"tp": 2}, {"pipeline-parallel-size": 2}, {"data_parallel_size": 2}],
    [{"enable_prefix_caching": True}, {"no-enable-prefix-caching": True}, {"async_scheduling": False}],
    [{"kv_cache_memory_bytes": "4G"}, {"gpu_memory_utilization": 0.7}, {"cpu_offload_gb": 2}],
    [{"enable_lora": True, "max_loras": 2, "lora_modules": [{"name": "a", "path": "/adapters/a"}]}],
    [{"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}}],
    [{"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}, {"generation_config": "vllm"}],
    [{"hf_overrides": {"rms_norm_eps": 1e-4}}, {"compilation_config.max_cudagraph_capture_size": 64}],
    [{"port": 9000, "served_model_name": ["a", "b"]}, {"override_generation_config": {"temperature": 0.5}}],
]
# Arguments as people type them. The lines of one list exclude each other.
ARGUMENTS = [
    ["--max-model-len 4k", "--max_model_len=6000", "--max-model-len auto", "--max-model-l 8K"],
    ["--kv-cache-dtype fp8", "--kv_cache_dtype=fp8_e4m3", "--dtype half", "--dtype=bfloat16"],
    ["--max-num-seqs 32 --max-num-seqs 48", "--max-num-batched-tokens 8K", "--block-size 32"],
    ["-tp 2", "--tensor-parallel-size=2", "-pp 2"],
    ["--enable-prefix-caching", "--no-enable-prefix-caching", "--no-async-scheduling", "--disable-log-stats"],
    ["--kv-cache-memory-bytes 4G", "--gpu-memory-utilization 0.70", "--cpu-offload-gb 0.5"],
    ["--enforce-eager", "-O0", "-O 1", "-O3", "-cc.cudagraph_mode=NONE", "-cc.mode 0", "-cc.custom_ops+ all"],
    ["--enable-lora --lora-modules a=/adapters/a b=/adapters/b", "-q fp8", "--seed 007"],
    ["""-sc '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}'""", "--generation-config vllm"],
    ["--enable-auto-tool-choice --tool-call-parser hermes", "--chat-template '{{ messages }}'", "--response-role 1.10"],
    ["--hf-overrides.rms_norm_eps 1e-4", "--hf-overrides.x.factor 4.0", "--override-generation-config.top_k 20"],
    ["--default-chat-template-kwargs.enable_thinking false", """--default-chat-template-kwargs '{"effort": "no"}'"""],
    ["--served-model-name 32k", "--served-model-name a b", "--port 9000 --host 127.0.0.2", "--root-path /1.0"],
    [
        "--middleware a.First --middleware b.Second",
        """--allowed-origins '["https://a.example"]'""",
        "--api-key=k-01234",
    ],
    ["--trust-remote-code", "--uvicorn-log-level warning", "--config flags.yaml"],
]
# All that may differ between a user's command and the reference, on a GPU with a CUDA toolkit. docs/method.md lists it.
NOT_AS_TYPED = {
    "measure": (
        *BENCHMARK_SETTINGS,
        "log_stats",
        "disable_uvicorn_access_log",
        "host",
        "port",
        "root_path",
        "api_key",
        "middleware",
    ),
    "deploy": ("model_config.max_model_len", "model_config.original_max_model_len", "instance_id", "api_key"),
}
RESOLVED = {
    "eager": ("NONE", "NONE"),
    "graphs": ("NONE", "FULL_AND_PIECEWISE"),
    "compiled": ("VLLM_COMPILE", "FULL_AND_PIECEWISE"),
}


def ready(plan):
    return [variant for variant in plan.variants if variant.status == "ready"]


def label(study, gpus, variant):
    return f"{study} on {gpus}: {variant.scheme}, {variant.mode}"


def case_of(plan, variant):
    scheme, gpus = plan.scheme(variant.scheme), plan.machine.gpus
    return scheme.weights.model_dump(include={"library", "recipe", "load"}) | {
        "command": serve_command(variant.server, "measure", Place(names=("study",), port=8000)).words,
        "env": variant.command.env,
        "source": str(scheme.source.folder),
        "folder": str(scheme.folder),
        "gpus": [gpu.model_dump() for gpu in gpus[: scheme.devices]],
    }


def deployment_case(plan, variant):
    env, words = serve_command(variant.server, "deploy")
    return case_of(plan, variant) | {"command": words, "env": env}


def generated_cases(root, on_h100):
    """Seeded draws of settings, for a scheme and a mode each."""
    draw = random.Random(0)
    cases = {}
    for number in range(40):
        flags = {name: flag for kind in draw.sample(SETTINGS, 4) for name, flag in draw.choice(kind).items()}
        entry = {"name": "own", "scheme": draw.choice(["baseline", "fp8", "int8wo"]), "engine_args": flags}
        plan = on_h100(configs.LLAMA_8B, "H100x2", schemes=[entry], modes=draw.choice(list(RESOLVED)))
        if plan.variants[-1].status == "ready":
            cases[f"generated {number}: {flags}"] = case_of(plan, plan.variants[-1])
            cases[f"deploying generated {number}: {flags}"] = deployment_case(plan, plan.variants[-1])
    return cases


def command_cases(root):
    """Seeded commands, each as it was typed, as the study measures it and as the report prints it."""
    draw = random.Random(0)
    model = configs.write_config(root / "typed", configs.LLAMA_8B | {"num_hidden_layers": 2})
    (root / "flags.yaml").write_text("max-logprobs: 7\nenable-log-requests: true\nstream-interval: 2\n")
    cases = {}
    for number in range(60):
        arguments = [draw.choice(kind) for kind in draw.sample(ARGUMENTS, 6)]
        place = draw.randrange(len(arguments) + 1)
        arguments.insert(place, f"--model {model}" if place else model)
        command = f"vllm serve {' '.join(arguments)}"
        plan = make_plan(check_study({"serve": command, "schemes": [], "tasks": []}), detect_machine("H100x2"))
        (variant,) = plan.variants
        assert variant.status == "ready", (command, variant.reason)
        measured = case_of(plan, variant)
        env, words = serve_command(variant.server, "deploy", Place(keeps_host=True))
        cases[f"typed {number}: {command}"] = measured | {"command": shlex.split(command), "env": {}}
        cases[f"measure typed {number}: {command}"] = measured
        cases[f"deploy typed {number}: {command}"] = measured | {"command": words, "env": env}
    return cases


def deployment_cases(plans):
    """The commands that a report would print."""
    return {
        f"deploying {label(*key, variant)}": deployment_case(plan, variant)
        for key, plan in plans.items()
        for variant in ready(plan)
        if key in DEPLOYED
    }


def kernel_cases(root):
    """Each kind of attention on each generation of GPU, with and without a CUDA toolkit."""
    cases = {}
    for (kind, (config, settings)), capability in itertools.product(KINDS.items(), CAPABILITIES):
        for toolkit, change in [("with", {}), ("without", configs.NO_TOOLKIT)]:
            machine = detect_machine(f"{capability},80,1").model_copy(update=change)
            model = configs.write_config(root / kind, config)
            plan = configs.plan_for(model, machine, schemes=[], modes="eager", **settings)
            for variant in ready(plan):
                cases[f"{kind} on {capability} {toolkit} nvcc"] = case_of(plan, variant) | {"kernels": True}
    for toolkit, change in [("with", {}), ("without", configs.NO_TOOLKIT)]:
        machine = detect_machine("H100x2").model_copy(update=change)
        model = configs.write_config(root / "split", configs.LLAMA_8B)
        plan = configs.plan_for(model, machine, tensor_parallel=2, schemes=[], modes=["eager", "graphs", "compiled"])
        cases |= {f"split {toolkit} a toolkit, {variant.mode}": case_of(plan, variant) for variant in ready(plan)}
    return cases


def controls(cases, root):
    """Good cases with one fault each."""

    def good(scheme):
        return cases[f"gpu-check on 9.0,80,1: {scheme}, eager"]

    def edited(case, old, new):
        return json.loads(json.dumps(case).replace(old, new))

    baseline = good("baseline")
    five_bits = configs.write_config(root / "five-bits", configs.QWEN_06B, configs.AWQ | {"bits": 5})
    return {
        "flag": edited(baseline, "--max-model-len", "--max-model-lenz"),
        "checkpoint": edited(baseline, baseline["folder"], five_bits),
        "old GPU": good("int8wo") | {"gpus": [baseline["gpus"][0] | {"capability": (7, 0)}]},
        "torchao on the fly": edited(good("int4wo"), "group_size", "group_sise") | {"recipe": None},
        "llm-compressor recipe": edited(good("fp8"), "FP8_DYNAMIC", "FP9_DYNAMIC"),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-commands")
    configs.write_stand_ins(folder)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        answers = work_folder("plans").resolve()
        patch.setenv("QUANTSTUDY_CACHE", str(folder / "cache"))  # the checkpoints written here have no weights
        work_folder("plans").symlink_to(answers)
        yield folder


@pytest.fixture(scope="module")
def plans(root):
    return {
        (study, gpus): make_plan(read_study(ROOT / "params" / f"{study}.yaml"), detect_machine(gpus))
        for study, gpus in STUDIES
    }


@pytest.fixture(scope="module")
def answers(root, plans, on_h100):
    """One process for all, since most of its time goes to imports."""
    cases = {label(*key, variant): case_of(plan, variant) for key, plan in plans.items() for variant in ready(plan)}
    cases |= generated_cases(root, on_h100) | command_cases(root)
    (root / "cases.json").write_text(
        json.dumps(cases | deployment_cases(plans) | kernel_cases(root) | controls(cases, root))
    )
    subprocess.run(
        [sys.executable, "-P", ROOT / "tests" / "helpers" / "vllm_checks.py", "cases.json", "answers.json"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(root / "vllm")},
        check=True,
        timeout=1800,
    )
    return json.loads((root / "answers.json").read_text())


@pytest.mark.parametrize(("study", "gpus"), STUDIES)
def test_vllm_accepts_every_command_and_resolves_it_as_labelled(study, gpus, plans, answers):
    plan = plans[study, gpus]
    found = {variant.key: answers[label(study, gpus, variant)] for variant in ready(plan)}
    assert found or (study, gpus) not in configs.GPU_STUDIES.items()  # it need not fit on every card
    assert {key: answer["error"] for key, answer in found.items() if "error" in answer} == {}
    for key, answer in found.items():
        scheme = plan.scheme(key.scheme)
        assert (answer["compilation_mode"], answer["cudagraph_mode"]) == RESOLVED[key.mode], key
        assert bool(answer["quantization"]) == scheme.is_quantized, key
        assert (answer["dtype"], answer["kv_cache_dtype"]) == (scheme.weights.dtype, scheme.settings.kv_cache_dtype), (
            key
        )
        assert (answer["devices"], answer["prefix_caching"]) == (scheme.devices, study == "rag-8b"), key
        step_tokens = scheme.settings.flags.get("max_num_batched_tokens", math.inf)
        assert answer["max_num_seqs"] == min(step_tokens, default_max_num_seqs(plan.machine)), key
        if key.mode != "eager":  # a batch larger than every graph would run without one
            assert all(each.concurrency <= answer["largest_graph"] for each in plan.workloads), key


@pytest.mark.parametrize(("study", "gpus"), [key for key in configs.GPU_STUDIES.items() if key[0] != "llama3-70b-bnb"])
def test_no_scheme_can_load_what_another_compiled(study, gpus, plans, answers):
    compiled = [variant for variant in ready(plans[study, gpus]) if variant.mode == "compiled"]
    keys = {variant.scheme: answers[label(study, gpus, variant)]["compile_cache_key"] for variant in compiled}
    assert len(set(keys.values())) == len(keys) > 1, keys


def assert_deployed_as_measured(name, answers):
    measured, deployed = answers[name], answers[f"deploying {name}"]
    assert (measured.get("error"), deployed.get("error")) == (None, None), name
    pairs = {setting: (value, deployed["settings"][setting]) for setting, value in measured["settings"].items()}
    differing = {setting: pair for setting, pair in pairs.items() if pair[0] != pair[1]}
    assert "parallel_config.worker_extension_cls" in differing
    assert {key: pair for key, pair in differing.items() if not key.endswith(BENCHMARK_SETTINGS)} == {}, name


@pytest.mark.parametrize("key", DEPLOYED, ids=str)
def test_vllm_resolves_the_deployed_command_to_the_measured_server(key, plans, answers):
    for variant in ready(plans[key]):
        assert_deployed_as_measured(label(*key, variant), answers)


def test_it_does_so_with_any_settings(answers):
    generated = [name for name in answers if name.startswith("generated")]
    assert len(generated) >= 30
    for name in generated:
        assert_deployed_as_measured(name, answers)


@pytest.mark.parametrize("purpose", NOT_AS_TYPED)
def test_vllm_resolves_the_reference_as_it_does_the_users_own_words(answers, purpose):
    commands = [name for name in answers if name.startswith("typed")]
    assert len(commands) == 60
    for name in commands:
        theirs, ours = answers[name], answers[f"{purpose} {name}"]
        assert (theirs.get("error"), ours.get("error")) == (None, None), name
        theirs, ours = (answer["settings"] | answer["front_end"] for answer in (theirs, ours))
        differing = {setting: (theirs.get(setting), ours.get(setting)) for setting in theirs | ours}
        differing = {setting: pair for setting, pair in differing.items() if pair[0] != pair[1]}
        assert {key: pair for key, pair in differing.items() if not key.endswith(NOT_AS_TYPED[purpose])} == {}, name


def test_vllm_takes_each_steered_backend_and_without_nvcc_picks_no_kernel_that_needs_it(answers):
    found = {name: answer for name, answer in answers.items() if name.endswith(" nvcc")}
    if vllm_build() == "cpu":  # it lacks FlashAttention 4, which takes these
        del found["wide heads on 9.0 without nvcc"]
    assert {name: answer["error"] for name, answer in found.items() if "error" in answer} == {}
    building = [name for name, answer in found.items() if "FlashInfer" in answer["attention"] or answer["deep_gemm"]]
    assert [name for name in building if "without" in name] == []
    assert {"plain on 10.0 with nvcc", "plain on 9.0 with nvcc", "fp8 on 8.9 with nvcc"} <= set(building)
    for name, answer in found.items():
        own_choice = found[name.replace("without", "with")]["attention"]
        assert answer["attention"] == own_choice or "FlashInfer" in own_choice, name


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("flag", "unrecognized arguments: --max-model-lenz"),
        ("checkpoint", "num_bits"),
        ("old GPU", "Minimum capability: 75"),
        ("torchao on the fly", "group_sise"),
        ("llm-compressor recipe", "preset"),
    ],
)
def test_the_checks_refuse_a_fault(fault, message, answers):
    assert message in answers[fault].get("error", "")


@pytest.mark.parametrize("mode", ["eager", "graphs", "compiled"])
def test_without_a_toolkit_no_all_reduce_has_to_be_built(mode, answers):
    without, stock = (answers[f"split {toolkit} a toolkit, {mode}"] for toolkit in ("without", "with"))
    assert stock["all_reduce_needs_nvcc"] and not without["all_reduce_needs_nvcc"]
    assert all(without[name] == stock[name] for name in ("compilation_mode", "cudagraph_mode"))
