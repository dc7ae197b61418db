import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import configs, studies
from helpers.configs import cpu, deployment, plan_for, write_config
from quantstudy import versions
from quantstudy.config.loader import check_study, read_study
from quantstudy.errors import BadInputError
from quantstudy.hardware import detect_machine
from quantstudy.models.checkpoint import content_digest
from quantstudy.paths import READY_STUDIES
from quantstudy.planning import compatibility
from quantstudy.planning.describing import describe_plan
from quantstudy.planning.planner import make_plan
from quantstudy.planning.work import checkpoint_bytes, peak_memory_bytes, server_starts
from quantstudy.processes import inspector
from quantstudy.schemes import llm_compressor, recipes, torchao
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.schemes.library import Method
from quantstudy.schemes.scheme import Packing
from quantstudy.serving.launcher import server_environment
from quantstudy.stages.stage_input import choose_scheme
from tokenizers import Tokenizer, models, pre_tokenizers

NEVER_RUN = [("bnb-int8", "graphs"), ("bnb-int8", "compiled"), ("int8dq", "graphs")]
LLAMA_31_8B = configs.LLAMA_8B | {
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


@pytest.fixture
def model(tmp_path):
    def write(config, quantization=None):
        return write_config(tmp_path / f"model-{len(list(tmp_path.iterdir()))}", config, quantization)

    return write


def variant(plan, scheme, mode=None):
    return plan.variant((scheme, mode or plan.scheme(scheme).modes[0]))


def flag(variant, name):
    return variant.command.words[variant.command.words.index(name) + 1]


def assert_skipped(variant, *words):
    assert (variant.status, variant.server) == ("skipped", None)
    assert [word for word in words if word not in variant.reason] == []


@pytest.mark.parametrize(
    ("config", "published"), [(configs.SMOL_135M, 134.5e6), (configs.LLAMA_8B, 8.03e9), (configs.MIXTRAL, 46.7e9)]
)
def test_a_config_gives_the_published_number_of_parameters(model, config, published):
    assert plan_for(model(config), "H100", schemes=[]).model.shape.parameters == pytest.approx(published, rel=0.002)


def test_a_group_size_is_picked_or_refused(model):
    plan = plan_for(model(configs.SMOL_135M), schemes=["int4wo-128", "int4wo"])
    assert_skipped(variant(plan, "int4wo-128"), "128 does not divide 576", "`group_size: 64`")
    assert (variant(plan, "int4wo").status, variant(plan, "int4wo").group_size) == ("ready", 64)


def test_a_reference_is_found_by_its_short_name_beside_a_control(model):
    plan = plan_for(model(configs.SMOL_135M), schemes="int4wo-64", reference="int4wo", control=True)
    assert plan.reference == "int4wo-64"


def test_a_group_size_must_divide_the_shard(model):
    given = {"name": "given", "checkpoint": model(configs.QWEN_72B, configs.AWQ)}
    plan = plan_for(model(configs.QWEN_72B), "8.0,80,4", schemes=["awq-128", "awq", given], tensor_parallel=4)
    assert_skipped(variant(plan, "awq-128"), "29568 / 4 = 7392", "`group_size: 32`", "pipeline_parallel: 4")
    assert_skipped(variant(plan, "given"), "7392")
    assert (variant(plan, "baseline").status, variant(plan, "awq").group_size) == ("ready", 32)


def test_awq_checkpoints_by_their_version(model):
    half = configs.MISTRAL_7B | {"torch_dtype": "float16"}
    schemes = [
        {"name": "marlin", "checkpoint": model(half, configs.AWQ | {"version": "Marlin", "zero_point": False})},
        {"name": "regular", "checkpoint": model(half, configs.AWQ)},
        {"name": "forced", "checkpoint": model(half, configs.AWQ), "engine_args": {"quantization": "awq"}},
    ]
    plan = plan_for(model(configs.MISTRAL_7B), "8.6,24,1", schemes=schemes)
    assert_skipped(variant(plan, "marlin"), "regular AWQ checkpoint with zero points")
    assert_skipped(variant(plan, "forced"), "mismatch error or a slower kernel")
    assert "--quantization" not in variant(plan, "regular").command.words
    assert flag(variant(plan, "regular"), "--dtype") == flag(variant(plan, "baseline"), "--dtype") == "bfloat16"


@pytest.mark.parametrize(
    ("stored_as", "dtype", "cause"),
    [
        (configs.NF4 | {"bnb_4bit_quant_storage": "bfloat16"}, "bfloat16", "bnb_4bit_quant_storage"),
        (configs.AWQ, "float32", "`dtype: bfloat16`"),
        (configs.W4A16, "float32", "`dtype: bfloat16`"),
    ],
    ids=["storage", "awq", "compressed-tensors"],
)
def test_a_checkpoint_in_a_type_that_its_kernels_lack_is_skipped(model, stored_as, dtype, cause):
    folder = model(configs.LLAMA_8B | {"num_hidden_layers": 2}, stored_as)
    assert_skipped(variant(plan_for(folder, "H100", dtype=dtype, modes="eager"), "baseline"), cause)


def test_a_bitsandbytes_checkpoint_needs_pipeline_parallelism(model):
    folder = model(configs.LLAMA_70B, configs.NF4)
    with pytest.raises(BadInputError, match=r"does not support tensor parallelism.*pipeline_parallel: 2"):
        plan_for(folder, "8.0,80,2", tensor_parallel=2).require_something_to_run()
    plan = plan_for(folder, "8.0,80,2", pipeline_parallel=2, modes="eager")
    assert [(planned.scheme, flag(planned, "--pipeline-parallel-size")) for planned in plan.variants] == [
        ("baseline", "2")
    ]


def test_weights_that_do_not_fit_are_named_with_their_size(model):
    with pytest.raises(BadInputError, match=r"(?s)baseline: About 145 GB.*24 GB.*int8wo: About 75 GB"):
        plan_for(model(configs.QWEN_72B), "8.6,24,1", schemes="int8wo").require_something_to_run()


def test_torchao_on_the_fly_peaks_at_the_unquantized_size(model):
    schemes = [{"name": "on-load", "scheme": "int4wo", "load": "on-the-fly"}, "int4wo", "w4a16"]
    plan = plan_for(model(configs.QWEN_72B), "8.0,80,1", schemes=schemes)
    assert_skipped(variant(plan, "on-load"), "takes 150 GB at its peak", "load: checkpoint")
    assert (variant(plan, "int4wo").status, variant(plan, "int4wo").load) == ("ready", "checkpoint")
    assert plan.reference is None
    assert any("no ratios" in note for note in plan.notes)
    assert plan_for(model(configs.QWEN_72B), "8.0,80,1", schemes=schemes, reference="w4a16").reference == "w4a16"


def test_an_old_gpu_gets_float16_and_weight_only_fp8(model):
    plan = plan_for(model(configs.LLAMA_8B), "7.5,48,1", schemes=["fp8", "int8wo", "int4wo"])
    assert {flag(planned, "--dtype") for planned in plan.variants if planned.server} == {"float16"}
    assert "weight-only" in variant(plan, "fp8").notes[0]
    assert_skipped(variant(plan, "int4wo"), "packing needs bfloat16")
    assert variant(plan_for(model(configs.LLAMA_8B), "8.9,80,1", schemes="fp8"), "fp8").notes == []


def test_only_eager_has_flags_for_its_mode_and_the_baseline_runs_first_and_last(model):
    plan = plan_for(
        model(configs.LLAMA_8B), "9.0,80,1", schemes=["int4wo", "bnb-int8"], modes="eager, graphs, compiled"
    )
    eager, graphs, compiled = (variant(plan, "int4wo", mode) for mode in plan.schemes[0].modes)
    assert json.loads(flag(eager, "--compilation-config")) == {"mode": 0, "cudagraph_mode": "NONE"}
    assert not {"--compilation-config", "--max-num-seqs", "--enforce-eager"} & {
        *graphs.command.words,
        *compiled.command.words,
    }
    assert graphs.command.env == compiled.command.env | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    assert "tile_packed_to_4d" in flag(variant(plan, "int4wo"), "--hf-overrides")
    assert_skipped(variant(plan, "bnb-int8", "graphs"), "serves it as `eager`", "`modes: [eager]`")
    order = [key.scheme for group in plan.groups for key in group.variants]
    assert order == ["baseline"] * 3 + ["int4wo"] * 3 + ["bnb-int8"] + ["baseline"] * 3
    assert server_starts(plan) == len(plan.groups) == 10


def test_each_entry_can_have_its_own_gpus_and_settings(model):
    schemes = [
        {"scheme": "fp8", "tensor_parallel": 2, "env": {"A": True}},
        {"scheme": "awq", "tensor_parallel": 1, "engine_args": {"max-num-seqs": 7, "async_scheduling": "off"}},
        {"scheme": "w8a8", "tensor_parallel": 8},
    ]
    plan = plan_for(model(configs.LLAMA_70B), "9.0,80,8", schemes=schemes, tensor_parallel=4, devices=[4, 5, 6, 7])
    assert [gpu.index for gpu in plan.machine.gpus] == [4, 5, 6, 7]
    assert [variant(plan, name).devices for name in ("baseline", "fp8", "awq")] == [4, 2, 1]
    assert variant(plan, "fp8").command.env["A"] == "1"
    assert flag(variant(plan, "awq"), "--max-num-seqs") == "7"
    assert "--no-async-scheduling" in variant(plan, "awq").command.words
    assert_skipped(variant(plan, "w8a8"), "needs 8 GPUs")


@pytest.mark.parametrize(
    ("gpus", "entry", "reason"),
    [
        ("8.0,80,1", {"scheme": "fp8", "load": "on-the-fly"}, "from capability 8.9"),
        ("7.5,48,1", {"scheme": "kv-fp8"}, "needs a GPU of capability 8.0"),
        ("8.0,80,1", {"scheme": "float8"}, "needs a GPU of capability 8.9"),
        ("8.0,80,4", {"scheme": "int4wo", "load": "checkpoint", "tensor_parallel": 4}, "multiples of 1024, not 3584"),
        ("8.0,80,3", {"scheme": "w8a8", "tensor_parallel": 3}, "do not split 3 ways"),
    ],
)
def test_what_a_gpu_cannot_run_is_skipped(model, gpus, entry, reason):
    assert_skipped(variant(plan_for(model(configs.LLAMA_8B), gpus, schemes=[entry | {"name": "it"}]), "it"), reason)


def test_without_nvcc_no_kernel_is_chosen_that_needs_it(model):
    def variants(capability):
        machine = detect_machine(f"{capability},80,1").model_copy(update=configs.NO_TOOLKIT)
        plan = plan_for(model(configs.LLAMA_8B), machine, schemes="kv-fp8")
        return variant(plan, "baseline"), variant(plan, "kv-fp8")

    assert_skipped(variants("8.0")[1], "no nvcc")
    assert [flag(planned, "--attention-backend") for planned in variants("10.0")] == ["FLASH_ATTN", "TRITON_ATTN"]
    assert "--attention-backend" not in variants("9.0")[1].command.words
    assert {variants("9.0")[0].command.env[name] for name in ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM")} == {
        "0"
    }


def test_a_cpu_takes_an_int8_checkpoint_and_no_graphs(model):
    schemes = [{"name": "w8a8", "checkpoint": model(configs.LLAMA_8B, configs.W8A8)}]
    plan = plan_for(model(configs.LLAMA_8B), cpu(20), schemes=schemes, modes=["eager", "graphs"])
    assert variant(plan, "w8a8").status == "ready"
    assert_skipped(variant(plan, "w8a8", "graphs"), "NVIDIA")
    assert_skipped(variant(plan, "baseline"), "16 GB of weights", "against 20 GB")


def test_a_missing_library_skips_with_its_install_command(model, monkeypatch):
    monkeypatch.setattr(compatibility, "find_spec", lambda module: module != "vllm_bnb_plugin")
    plan = plan_for(model(configs.SMOL_135M))
    assert_skipped(variant(plan, "bnb-nf4"), "pip install vllm-bnb-plugin")
    assert variant(plan, "awq").status == "ready"


@pytest.mark.parametrize(
    ("gigabytes", "sizes"), [(64, [4, 8]), (8, [4, 4, 4, 4]), (6.2, [2, 3, 3, 3, 3]), (5.2, [2] * 9), (3.7, [1] * 12)]
)
def test_less_memory_makes_smaller_groups_and_loses_nothing(model, gigabytes, sizes):
    plan = plan_for(model(configs.SMOL_135M), cpu(gigabytes), schemes=["int8wo", "int4wo", "bnb-nf4", "int8dq"])
    assert {key for group in plan.groups for key in group.variants} == {planned.key for planned in plan.variants}
    assert peak_memory_bytes(plan) <= gigabytes * 1e9
    assert [len(group.variants) for group in plan.groups] == sizes


def test_a_checkpoint_is_keyed_by_all_that_shapes_it(model, tmp_path):
    folder = model(configs.LLAMA_8B)
    text = tmp_path / "text.txt"

    def checkpoint(source=folder, **entry):
        return plan_for(source, schemes=[{"scheme": "awq"} | entry]).schemes[1].folder

    folders = [
        checkpoint(),
        checkpoint(group_size=64),
        checkpoint(ignore="down_proj"),
        checkpoint(model(configs.LLAMA_8B)),
    ]
    for words in ("one text", "another text"):
        text.write_text(f"{words} " * 5000)
        folders.append(checkpoint(calibration=str(text)))
    assert len(set(folders)) == 6
    assert checkpoint(name="renamed", engine_args={"block_size": 32}) == folders[0]


def test_a_config_that_changes_and_keeps_its_size_and_date_gets_a_new_checkpoint(model):
    folder = model(configs.SMOL_135M | {"rope_theta": 10000})
    config = Path(folder, "config.json")
    before = plan_for(folder, schemes="w8a8").scheme("w8a8")
    content_before = content_digest(before.source)
    stat = config.stat()
    config.write_text(config.read_text().replace("10000", "50000"))
    os.utime(config, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = plan_for(folder, schemes="w8a8").scheme("w8a8")
    assert after.folder != before.folder
    assert content_digest(after.source) != content_before


def test_a_calibration_is_refused_only_if_its_text_is_too_short(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = model(configs.SMOL_135M)
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(f"{folder}/tokenizer.json")
    long_words = " ".join(["a" * 60] * 2048)
    Path("text.jsonl").write_text(f"{json.dumps({'text': long_words})}\n" * 10)  # 1.2 MB, 20,480 tokens

    def plan(samples, source="text.jsonl"):
        return plan_for(folder, schemes="gptq", calibration={"source": source, "samples": samples, "length": 2048})

    assert variant(plan(10), "gptq").status == "ready"
    assert variant(plan(512, "builtin"), "gptq").status == "ready"  # the model writes the rest
    with pytest.raises(BadInputError, match=r"512 samples of 2048 need 1,048,576. Lower `samples`"):
        plan(512)


def test_planning_leaves_the_study_as_it_was_written(model):
    flags = {"tensor-parallel-size": 2, "max_model_len": "4k", "default_chat_template_kwargs": {"style": "short"}}
    study = check_study({"model": model(configs.LLAMA_8B), "schemes": "w8a8", "engine_args": flags})
    written = study.model_dump()
    plan = make_plan(study, detect_machine("H100x2"))
    assert plan.study.model_dump() == study.model_dump() == written
    assert [(scheme.devices, scheme.context) for scheme in plan.schemes] == [(2, 4000)] * 2
    assert plan.chat_template_kwargs == {"style": "short"}


@pytest.mark.parametrize("stored_as", [configs.W4A16, configs.GPTQ], ids=["compressed-tensors", "gptq"])
def test_packed_weights_that_a_cpu_has_no_kernel_for_are_skipped(model, stored_as):
    config = configs.SMOL_135M
    given = json.loads(json.dumps(stored_as).replace('bits": 4', 'bits": 8').replace("128", "64"))
    plan = plan_for(model(config), schemes=[{"name": "given", "checkpoint": model(config, given)}])
    assert_skipped(variant(plan, "given"), "vLLM refuses it", "uint8b128")


def test_int4_layers_whose_width_a_cpu_cannot_tile_are_skipped(model):
    narrow = configs.SMOL_135M | {"num_key_value_heads": 1, "num_attention_heads": 8, "head_dim": 80}
    assert_skipped(
        variant(
            plan_for(model(narrow | {"intermediate_size": 1544}), schemes=[{"scheme": "w4a16", "ignore": "down_proj"}]),
            "w4a16",
        ),
        "32",
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"schemes": "int8w"}, "unknown scheme `int8w`. Did you mean `int8wo`"),
        ({"schemes": "gtpq"}, "unknown scheme `gtpq`. Did you mean `gptq`"),
        ({"schemes": "awq, awq"}, "two schemes are called `awq`"),
        ({"schemes": [{"name": "control", "scheme": "awq"}], "control": True}, "two schemes are called `control`"),
        ({"schemes": "fp8-64"}, "`group_size` has no effect"),
        ({"schemes": [{"scheme": "awq", "ignore": "q_proj"}]}, "fuses q_proj, k_proj, v_proj"),
        ({"schemes": [{"name": "baseline", "scheme": "awq"}]}, "kept for the model as it is"),
        ({"schemes": [{"checkpoint": "./nowhere"}]}, "does not exist"),
        ({"calibration": "missing.txt"}, "Cannot read missing.txt"),
        ({"reference": "awk"}, "Did you mean `awq`"),
        ({"engine_args": {"host": "0.0.0.0"}}, "the study sets it"),
        ({"workloads": [{"name": "long", "input_tokens": 9000}]}, "context holds 8,192"),
        ({"engine_args": {"max_model_len": 150}, "tasks": []}, "the workload `latency` needs 160"),
        ({"devices": [1]}, "there is no GPU 1"),
        ({"data_dir": "nowhere"}, "Check `data_dir`"),
    ],
)
def test_bad_input_is_refused(model, parameters, message):
    with pytest.raises(BadInputError, match=message):
        plan_for(model(configs.SMOL_135M), **parameters)


@pytest.mark.parametrize("file", sorted(READY_STUDIES.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_ready_study_is_ready_on_the_machine_it_asks_for(file, tmp_path, monkeypatch):
    configs.write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    gpus = configs.GPU_STUDIES.get(file.stem)
    plan = make_plan(read_study(file), detect_machine(gpus) if gpus else cpu(32))
    hopeless = NEVER_RUN + [("float8dq", mode) for mode in ("eager", "compiled") if not gpus]
    assert [planned.reason for planned in plan.variants if planned.reason and planned.key not in hopeless] == []


def test_the_command_prints_the_same_json_each_time_and_imports_no_torch(model, tmp_path):
    file = studies.write_study(
        tmp_path, model=model(configs.SMOL_135M), fair_baseline=False, schemes="int8wo, int4wo, awq, bnb-nf4"
    )
    command = [sys.executable, "-X", "importtime", "-m", "quantstudy", "plan", file, "--json"]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    assert first.stdout == second.stdout
    assert [planned["command"][:2] for planned in json.loads(first.stdout)["variants"]] == [["vllm", "serve"]] * 10
    imported = {line.rpartition("|")[2].strip() for line in first.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "vllm", "transformers"}


def test_a_deployment_keeps_the_users_own_arguments(model):
    given = {"max_num_batched_tokens": 16384, "compilation_config": {"custom_ops": ["all"]}}
    plan = plan_for(model(configs.LLAMA_8B), "9.0,80,1", schemes=[], engine_args=given)
    command = configs.deployed(variant(plan, "baseline", "graphs"))
    assert all(words in command for words in ["--max-num-batched-tokens 16384", "custom_ops", "BREAKABLE_CUDAGRAPH=1"])


@pytest.mark.parametrize(("given", "length"), [({}, "auto"), ({"max_model_len": 4096}, "4096")])
def test_a_deployment_on_gpus_takes_the_context_that_fits(model, given, length):
    plan = plan_for(model(configs.LLAMA_8B), "9.0,80,1", schemes=[], engine_args=given)
    assert f"--max-model-len {length}" in configs.deployed(variant(plan, "baseline", "compiled"))


def test_without_avx512_packed_int4_says_whose_kernel_it_runs(model):
    machine = cpu().model_copy(update={"cpu_flags": ["avx2"]})
    fine = {"name": "fine", "checkpoint": model(configs.SMOL_135M, configs.AWQ | {"group_size": 16})}
    with_it = plan_for(model(configs.SMOL_135M), cpu(), schemes=["awq", fine])
    without = plan_for(model(configs.SMOL_135M), machine, schemes=["awq", fine])
    assert ["plugin" in " ".join(variant(plan, "awq").notes) for plan in (with_it, without)] == [False, True]
    # vLLM builds a checkpoint's layers on the real processor, so only one with AVX-512 can show this.
    assert variant(with_it, "fine").status == ("skipped" if detect_machine().has_only_avx2 else "ready")
    assert_skipped(variant(without, "fine"), "multiple of 32")


def test_experts_are_quantized_only_where_vllm_can_run_them(model):
    schemes = ["bnb-nf4", "w4a16", "awq", "int8wo"]
    on_gpu = plan_for(model(configs.MIXTRAL), "9.0,140,1", schemes=schemes)
    on_cpu = plan_for(model(configs.MIXTRAL), cpu(500), schemes=schemes)
    assert_skipped(variant(on_gpu, "bnb-nf4"), "cannot load experts")
    assert variant(on_gpu, "w4a16").weight_bytes == pytest.approx(24.6e9, rel=0.02)
    assert "leaves the experts" in variant(on_gpu, "int8wo").notes[0]
    assert_skipped(variant(on_cpu, "awq"), "need AMX", "the scheme `w4a16`")
    assert "plugin runs them" in variant(on_cpu, "w4a16").notes[0]


@pytest.mark.parametrize(("flags", "warned"), [(["avx2"], True), (["avx2", "avx_vnni"], False)])
def test_w8a8_warns_of_overflow_without_vnni(model, flags, warned):
    plan = plan_for(model(configs.SMOL_135M), cpu().model_copy(update={"cpu_flags": flags}), schemes=["w8a8", "int8dq"])
    said = {scheme: "no VNNI" in " ".join(variant(plan, scheme, "eager").notes) for scheme in ("w8a8", "int8dq")}
    assert said == {"w8a8": warned, "int8dq": False}


@pytest.mark.parametrize(("machine", "warned"), [(cpu(), True), ("9.0,80,1", False)])
def test_fp8_on_a_cpu_is_warned_of_before_it_runs(model, machine, warned):
    plan = plan_for(model(configs.SMOL_135M), machine, schemes=["fp8"])
    assert ("can take hours" in " ".join(variant(plan, "fp8").notes)) == warned


def test_with_amx_w4a16_keeps_its_activations_unless_an_entry_asks_for_int8(model):
    name = "VLLM_CPU_INT4_W4A8"
    machine = cpu().model_copy(update={"cpu_flags": ["avx2", "avx512f", "avx512_vnni", "amx_bf16", "amx_tile"]})
    schemes = ["w4a16", {"name": "w4a8", "scheme": "w4a16", "env": {name: 1}}, "w8a8"]
    plan = plan_for(model(configs.SMOL_135M), machine, schemes=schemes)
    deployed = {scheme: deployment(variant(plan, scheme)).env.get(name) for scheme in ("w4a16", "w4a8", "w8a8")}
    assert deployed == {"w4a16": "0", "w4a8": "1", "w8a8": None}
    assert server_environment(machine)[name] == "0"
    assert "int8" not in " ".join(variant(plan, "w4a16").notes)
    assert "its 4-bit layers round their activations to int8" in variant(plan, "w4a8").notes
    assert plan.cache_keys.predictions["w4a16"] != plan.cache_keys.predictions["w4a8"]


@pytest.mark.parametrize(
    ("config", "gibibytes"),
    [
        (configs.LLAMA_8B, "4"),
        (LLAMA_31_8B, "17"),
        ({"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "text_config": LLAMA_31_8B}, "17"),
    ],
    ids=["short", "scaled", "scaled-and-nested"],
)
def test_a_deployment_on_a_cpu_has_a_kv_cache_for_the_whole_context(model, config, gibibytes):
    """A token takes 128 KiB here, so 131,072 take 16 GiB. One more is spare, and the least is 4."""
    plan = plan_for(model(config), schemes=[])
    assert deployment(variant(plan, "baseline")).env["VLLM_CPU_KVCACHE_SPACE"] == gibibytes


def test_a_new_scheme_needs_only_its_entry_in_the_catalogue(model, monkeypatch):
    tiled = {"int4_packing_format": "tile_packed_to_4d"}
    loaded = Method(
        summary="int4 weights",
        library="torchao",
        bits=4,
        recipe=lambda target: torchao.config("Int4WeightOnlyConfig", group_size=target.group_size, **tiled),
        gpu_loads=("on-the-fly",),
        grouped=True,
    )
    saved = Method(
        summary="int8 weights, saved",
        library="llmcompressor",
        bits=8,
        recipe=lambda target: recipes.preset("W8A16", target),
        min_capability=(9, 0),
    )
    monkeypatch.setitem(CATALOGUE, "grouped4", loaded)
    monkeypatch.setitem(CATALOGUE, "saved8", saved)
    folder = model(configs.LLAMA_8B)
    plan = plan_for(folder, "9.0,80,1", schemes=["grouped4-64", "saved8"])
    embedding_bytes = 2 * 128256 * 4096 * 2
    linear_parameters = 6.979e9

    grouped = variant(plan, "grouped4-64")
    sent = json.loads(flag(grouped, "--hf-overrides"))["quantization_config_dict_json"]
    assert json.loads(sent) == {"_type": "Int4WeightOnlyConfig", "_version": 2, "_data": {"group_size": 64} | tiled}
    assert grouped.command.words[:3] == ["vllm", "serve", folder]
    assert flag(grouped, "--quantization") == "torchao"
    assert grouped.summary == "int4 weights, groups of 64"
    assert grouped.weight_bytes == pytest.approx(embedding_bytes + linear_parameters * 4.5 / 8, rel=0.001)

    written = variant(plan, "saved8")
    scheme = plan.scheme("saved8")
    assert scheme.recipe["quantize_stage"]["quantize_modifiers"]["QuantizationModifier"]["scheme"] == "W8A16"
    assert scheme.needs_quantizing
    assert written.command.words[:3] == ["vllm", "serve", str(scheme.folder)]
    assert written.weight_bytes == pytest.approx(embedding_bytes + linear_parameters * 8.125 / 8, rel=0.001)
    assert_skipped(variant(plan_for(folder, "8.0,80,1", schemes="saved8"), "saved8"), "capability 9.0")


@pytest.mark.parametrize("name", list(CATALOGUE))
@pytest.mark.parametrize("gpus", [None, "7.5,48,1", "9.0,80,1"])
def test_a_scheme_is_planned_by_its_fields_and_not_by_its_name(model, monkeypatch, name, gpus):
    def outcome(scheme):
        plan = plan_for(folder, gpus, schemes=[{"scheme": scheme, "name": "it"}])
        fields = {"status", "notes", "load", "group_size", "weight_bytes", "load_peak_bytes", "env"}
        return [
            (planned.model_dump(include=fields), planned.server and planned.command.words[3:])
            for planned in plan.variants
        ]

    folder = model(configs.LLAMA_8B)
    monkeypatch.setitem(CATALOGUE, "renamed", CATALOGUE[name])
    assert outcome("renamed") == outcome(name)


def test_the_packing_of_a_users_torchao_config_is_read_from_its_fields(model):
    from torchao.core.config import config_to_dict
    from torchao.quantization import FqnToConfig, Int4WeightOnlyConfig, Int8WeightOnlyConfig
    from torchao.quantization.quantize_.workflows import Int4PackingFormat

    def packing(config):
        entry = {"name": "own", "torchao_config": config_to_dict(config)}
        return plan_for(model(configs.LLAMA_8B), "9.0,80,1", schemes=[entry]).scheme("own").weights.packing

    tiled = Int4WeightOnlyConfig(int4_packing_format=Int4PackingFormat.TILE_PACKED_TO_4D)
    assert packing(tiled) == Packing(tile_width=1024)
    assert packing(Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")) == Packing(tile_width=1024)
    assert packing(FqnToConfig({"_default": tiled, "lm_head": None})) == Packing(tile_width=1024)
    assert packing(Int4WeightOnlyConfig()) == Packing()
    oddly_named = {"re:tile_packed_to_4d|.*o_proj": Int8WeightOnlyConfig()}
    assert packing(FqnToConfig(oddly_named)) == Packing()


@pytest.mark.parametrize(
    ("gpus", "packing"), [(None, Packing(needs_plugin=True)), ("9.0,80,1", Packing(tile_width=1024))]
)
def test_only_the_cpus_int4_needs_the_plugin(model, gpus, packing):
    plan = plan_for(model(configs.LLAMA_8B), gpus, schemes="int4wo")
    assert plan.scheme("int4wo").weights.packing == packing
    assert ("plugin" in variant(plan, "int4wo").server.needs) == packing.needs_plugin


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        ({"engine_args": {"max_num_seqs": 7}}, True),
        ({"engine_args": {"block_size": 32}}, True),
        ({"engine_args": {"max_model_len": 2048}}, True),
        ({"env": {"NCCL_DEBUG": "INFO"}}, True),
        ({"env": {"A": "1"}}, False),
        ({"tensor_parallel": 2}, False),
        ({"engine_args": {"spec_method": "ngram"}}, False),
        ({"engine_args": {"speculative_config.method": "ngram"}}, False),
        ({"engine_args": {"chat_template": "{{ messages }}"}}, False),
        ({"engine_args": {"tool_call_parser": "hermes"}}, False),
        ({"kv_cache_dtype": "fp8"}, False),
        ({"engine_args": {"kv_cache_dtype": "fp8"}}, False),
        ({"engine_args": {"quantization": "fp8"}}, False),
        ({"engine_args": {"hf_overrides": {"rope_theta": 1e4}}}, False),
        ({"engine_args": {"dtype": "float16"}}, False),
        ({"engine_args": {"linear_backend": "marlin"}}, False),
        ({"engine_args": {"watermark_config": {"key": 1}}}, False),
        ({"engine_args": {"kv_sharing_fast_prefill": True}}, False),
        ({"engine_args": {"code_revision": "v2"}}, False),
    ],
    ids=str,
)
def test_entries_share_predictions_unless_a_setting_shapes_them(model, change, is_shared):
    entry = {"name": "changed", "scheme": "baseline"} | change
    baseline, changed = plan_for(model(configs.LLAMA_8B), "9.0,80,2", schemes=[entry]).schemes
    assert changed.identity != baseline.identity
    assert (changed.prediction_identity == baseline.prediction_identity) == is_shared


def test_a_recipe_with_an_impossible_date_is_read(model, tmp_path):
    (tmp_path / "mine.yaml").write_text("made: 2026-13-45\nquantize_stage: {}")
    plan = plan_for(model(configs.SMOL_135M), schemes=[{"recipe": str(tmp_path / "mine.yaml")}])
    assert plan.scheme("mine").recipe["made"] == "2026-13-45"


def test_a_variable_that_chooses_kernels_gives_an_entry_scores_of_its_own(model):
    other = {"name": "other", "scheme": "w8a8", "env": {"VLLM_DISABLED_KERNELS": "CutlassInt8ScaledMMLinearKernel"}}
    assert plan_for(model(configs.SMOL_135M), schemes=["w8a8", other]).predicting_like("other") == ["other"]


@pytest.mark.parametrize(
    ("gpus", "remedy", "change"),
    [
        ("8.9,48,8", "Set `tensor_parallel: 4`.", "8.9,48,8"),
        ("8.9,48,1", "Use 4 such GPUs with `tensor_parallel: 4`.", "8.9,48,4"),
    ],
)
def test_a_skip_for_memory_names_the_smallest_layout_that_fits(model, gpus, remedy, change):
    folder = model(configs.LLAMA_70B)
    assert plan_for(folder, gpus, schemes=[]).variants[0].remedy == remedy
    statuses = [plan_for(folder, change, schemes=[], tensor_parallel=count).variants[0].status for count in (2, 4)]
    assert statuses == ["skipped", "ready"]


def test_a_remedy_takes_all_the_steps_that_it_needs_or_says_that_there_is_none(model):
    folder = model(configs.GEMMA_4B | {"text_config": configs.GEMMA_4B["text_config"] | {"model_type": "gemma3_text"}})
    baseline, w4a16 = plan_for(folder, "7.5,16,2", schemes="w4a16", modes="eager").variants
    assert baseline.remedy == "Set `dtype: float32` and `tensor_parallel: 2`."
    assert w4a16.remedy.startswith("No setting makes it run")


def test_expert_parallelism_leaves_experts_whole(model):
    folder = model(configs.MIXTRAL | {"intermediate_size": 1536})
    split = variant(plan_for(folder, "9.0,80,8", schemes="w4a16-128", tensor_parallel=8), "w4a16-128")
    assert_skipped(split, "1536 / 8 = 192", "enable_expert_parallel: true")
    given = {"enable_expert_parallel": True}
    whole = plan_for(folder, "9.0,80,8", schemes="w4a16-128", tensor_parallel=8, engine_args=given)
    assert variant(whole, "w4a16-128").status == "ready"


def test_a_given_checkpoints_unquantized_layers_count_in_full(model):
    some = configs.NF4 | {"llm_int8_skip_modules": ["model.layers.2.mlp"]}
    sizes = [plan_for(model(configs.LLAMA_8B, given)).variants[0].weight_bytes for given in (configs.NF4, some)]
    assert sizes[1] - sizes[0] == pytest.approx(3 * 4096 * 14336 * (16 - 4.5) / 8)


def test_replicas_need_gpus_of_their_own(model):
    plan = plan_for(model(configs.LLAMA_8B), "9.0,80,1", schemes=[], engine_args={"data_parallel_size": 2})
    assert_skipped(plan.variants[0], "needs 2 GPUs", "data_parallel_size: 1")


def test_the_plan_begins_with_its_problems_and_echoes_the_aims(model):
    plan = plan_for(model(configs.SMOL_135M), schemes="int4wo-128", slo={"ttft_ms": 300}, limit=50)
    starts = [line.split(":")[0] for line in describe_plan(plan).splitlines() if line[:1].isalpha()]
    assert list(dict.fromkeys(starts))[2:9] == ["Not tested", "Skipped", "Note", "Workload", "SLO", "Budget", "Limit"]
    assert ["vllm serve" in describe_plan(plan, commands) for commands in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(None, (128, 32, 8)), ("8.9,24,1", (1024, 256, 64)), ("9.0,80,1", (1024, 256, 256))],
)
@pytest.mark.parametrize("given", [{}, {"workloads": "Auto"}])
def test_the_default_workloads_are_one_user_and_a_load_that_suits_the_device(model, gpus, expected, given):
    alone, full = plan_for(model(configs.QWEN_06B), gpus, schemes=[], **given).workloads
    assert (alone.concurrency, alone.shape) == (1, full.shape)
    assert (full.input_tokens, full.output_tokens, full.concurrency) == expected


def test_a_deployment_on_a_cpu_has_the_measured_threads(model, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    plan = plan_for(model(configs.SMOL_135M), cpu().model_copy(update={"cores": 16}), schemes=[])
    deployed = dict(deployment(variant(plan, "baseline")).env)
    del deployed["VLLM_CPU_KVCACHE_SPACE"]
    assert deployed["OMP_NUM_THREADS"] == "15"
    assert deployed.items() <= server_environment(plan.machine).items()


def test_several_workers_need_more_shared_memory_than_docker_gives(model):
    machine = detect_machine("9.0,80,2").model_copy(update={"shared_memory_bytes": 64 * 2**20})
    plan = plan_for(model(configs.LLAMA_8B), machine, schemes=[{"scheme": "fp8", "tensor_parallel": 2}])
    assert variant(plan, "baseline").status == "ready"
    assert_skipped(variant(plan, "fp8"), "/dev/shm", "--shm-size")


@pytest.mark.parametrize(("samples", "length", "device"), [(256, 2048, "cpu"), (64, 512, None)])
def test_awq_keeps_its_cache_in_main_memory_if_the_gpu_has_no_room(model, samples, length, device):
    calibration = {"source": "org/data", "samples": samples, "length": length}
    weights = plan_for(model(configs.QWEN_7B), "8.9,24,1", schemes="awq", calibration=calibration).schemes[1].weights
    recipe = llm_compressor.fitted_to_gpu(weights, free_gpu_bytes=24 * 10**9)
    assert recipe["quantize_stage"]["quantize_modifiers"]["AWQModifier"].get("offload_device") == device


@pytest.mark.parametrize(("version", "warned"), [("0.32.1", False), ("0.99.0", True)])
def test_an_untested_vllm_is_named(model, monkeypatch, version, warned):
    monkeypatch.setattr(versions, "installed_version", lambda package: version)
    assert ("is untested" in " ".join(plan_for(model(configs.SMOL_135M), schemes=[]).notes)) == warned


@pytest.mark.parametrize(("asked", "found"), [("w8a8-rotated", "w8a8-rotated"), ("w8a8", "w8a8"), ("w4a16", "w4a16")])
def test_quantize_finds_a_scheme_by_the_name_that_the_plan_shows(model, tmp_path, monkeypatch, asked, found):
    monkeypatch.setattr("quantstudy.stages.stage_input.fetch", lambda plan: None)  # this model has no weights
    study = tmp_path / "study.yaml"
    study.write_text(f"model: {model(configs.SMOL_135M)}\nschemes: [{{scheme: w8a8, rotate: true}}, w8a8]")
    _, _, scheme = choose_scheme(str(study), asked, {})
    assert scheme.name == found


@pytest.mark.parametrize("scheme", ["int8wo", "int4wo", "float8wo"])
def test_a_model_that_fits_only_until_a_layer_is_copied_is_saved_first(model, scheme):
    sixteen_gibibytes = f"8.9,{16 * 2**30 / 1e9},1"
    assert variant(plan_for(model(configs.LLAMA_8B), sixteen_gibibytes, schemes=scheme), scheme).load == "checkpoint"
    assert variant(plan_for(model(configs.LLAMA_8B), "8.9,24,1", schemes=scheme), scheme).load == "on-the-fly"


def test_the_plan_says_why_torchaos_schemes_are_slow_or_large_on_a_gpu(model):
    plan = plan_for(model(configs.SMOL_135M), "H100", schemes=["int8wo", "float8wo", "int4wo"])
    assert all("no GPU kernel" in " ".join(variant(plan, name).notes) for name in ("int8wo", "float8wo"))
    assert "multiple of 1,024, which makes it larger" in " ".join(variant(plan, "int4wo").notes)
    assert variant(plan_for(model(configs.LLAMA_8B), "H100", schemes="int4wo"), "int4wo").notes == []


def test_compile_sizes_are_not_for_torchao(model):
    sizes = {"compilation_config": {"compile_sizes": [1]}}
    plan = plan_for(model(configs.LLAMA_8B), "H100", schemes=["int8wo", "w8a16"], modes="compiled", engine_args=sizes)
    assert [each.scheme for each in plan.variants if "compile_sizes" in each.reason] == ["int8wo"]


def test_a_given_tile_packed_checkpoint_is_not_split_where_its_padding_would_be(model):
    tiled = torchao.config("Int4WeightOnlyConfig", group_size=128, int4_packing_format="tile_packed_to_4d")
    given = model(configs.QWEN_7B, {"quant_method": "torchao", "quant_type": {"default": tiled}})
    plan = plan_for(
        model(configs.QWEN_7B), "H100x2", schemes=[{"name": "given", "checkpoint": given}], tensor_parallel=2
    )
    assert_skipped(variant(plan, "given"), "splits only into multiples of 1024")


def test_a_machine_on_which_triton_cannot_build_runs_nothing(model):
    machine = detect_machine("H100").model_copy(update={"triton_lacks": "Python.h"})
    assert_skipped(variant(plan_for(model(configs.LLAMA_8B), machine, schemes=[]), "baseline"), "finds no Python.h")


def test_a_quantized_server_and_its_deployment_find_the_libraries_that_humming_builds_with(model):
    machine = detect_machine("H100").model_copy(update={"library_path": "/driver:/site/nvidia/cu13/lib"})
    awq = variant(plan_for(model(configs.SMOL_135M), machine, schemes="awq"), "awq")
    assert awq.command.env["LD_LIBRARY_PATH"] == deployment(awq).env["LD_LIBRARY_PATH"] == machine.library_path


def test_a_search_is_planned_room_for_all_its_checkpoints(model):
    plan = plan_for(model(configs.LLAMA_8B), "H100", schemes="auto")
    assert checkpoint_bytes(plan) > 48e9


def test_without_vllm_a_plan_is_refused(model, monkeypatch):
    monkeypatch.setattr(inspector, "vllm_build", lambda: None)
    with pytest.raises(BadInputError, match=r"vLLM is not installed.*setup"):
        plan_for(model(configs.SMOL_135M), "H100")


def test_if_the_inspector_dies_a_plan_is_refused(model, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTSTUDY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inspector, "_processes", {})
    monkeypatch.setattr(inspector, "child_environment", lambda: {"PYTHONHOME": str(tmp_path)})  # Python cannot start
    with pytest.raises(BadInputError, match=r"died or hung.*inspector\.log"):
        plan_for(model(configs.SMOL_135M))


def test_a_model_that_the_libraries_do_not_know_is_refused(model):
    unknown = configs.SMOL_135M | {"architectures": ["NovelForCausalLM"], "model_type": "novel"}
    with pytest.raises(BadInputError, match=r"cannot be built.*novel"):
        plan_for(model(unknown))


def test_a_copy_of_a_model_needs_no_new_answers(model, monkeypatch):
    first = plan_for(model(configs.SMOL_135M), schemes="int8wo")
    monkeypatch.delattr(inspector, "send")
    second = plan_for(model(configs.SMOL_135M), schemes="int8wo")
    assert [scheme.footprint for scheme in second.schemes] == [scheme.footprint for scheme in first.schemes]


def test_a_recipe_that_quantizes_the_kv_cache_does_so_in_every_mode(model, tmp_path):
    cache = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    step = {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": "W8A16", "kv_cache_scheme": cache}
    (tmp_path / "mine.yaml").write_text(json.dumps({"a_stage": {"a_modifiers": {"QuantizationModifier": step}}}))
    schemes = [{"recipe": str(tmp_path / "mine.yaml")}]
    plan = plan_for(model(configs.LLAMA_8B), "H100", schemes=schemes, modes="eager, graphs, compiled")
    assert [planned.kv_bytes_per_token for planned in plan.variants] == [131072] * 3 + [65536] * 3


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_mixed_checkpoint_has_the_size_and_the_label_of_its_layers(model, gpus):
    attention = {f"self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qkvo"}
    mlp = {f"mlp.{part}_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for part in ("gate", "up", "down")}
    layers = {f"model.layers.0.{name}": stored_as for name, stored_as in (attention | mlp).items()}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    folder = model(configs.LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 1024}, mixed)
    (planned,) = plan_for(folder, "H100x2", modes="eager", tensor_parallel=gpus).variants
    expected = 2 * 1024 * 4096 * 2 + 4096 * (2 * 4096 + 2 * 1024) + 3 * 4096 * 14336 * 4.5 / 8
    assert planned.weight_bytes == pytest.approx(expected, rel=0.001)
    assert planned.summary == "modelopt checkpoint, 4-bit and 8-bit weights"


@pytest.mark.parametrize(
    "layout", [{}, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}], ids=str
)
def test_experts_that_vllm_holds_in_fp4_are_sized_so(model, layout):
    folder = model(configs.FP4_EXPERTS, configs.BLOCK_FP8)
    plan = plan_for(folder, "H100x2", modes="graphs", engine_args={"kv_cache_dtype": "fp8"} | layout)
    by_bits = plan.schemes[0].weights.reach.parameters_by_bits
    experts = 2 * 32 * 3 * 4096 * 2048
    assert by_bits[4.25] == experts
    assert 0 < plan.variants[0].weight_bytes - experts * 4.25 / 8 < 0.5e9


@pytest.mark.parametrize(("quantization", "bits"), [("fp8", 8), ("mxfp8", 8.25)])
def test_a_quantization_of_vllms_has_its_own_size(model, quantization, bits):
    plan = plan_for(model(configs.LLAMA_8B), "H100", schemes=[], engine_args={"quantization": quantization})
    assert plan.variants[0].weight_bytes == pytest.approx(2 * 128256 * 4096 * 2 + 6.979e9 * bits / 8, rel=0.001)
