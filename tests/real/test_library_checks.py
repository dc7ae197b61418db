"""Plans as users get them: with shapes from transformers, and judged by vLLM, llm-compressor and lm-eval."""

import statistics

import pytest
from helpers import configs
from quantstudy.errors import BadInputError
from quantstudy.planning.planner import with_searches_found
from quantstudy.processes import inspector
from torchao import quantization as ao
from torchao.core.config import config_to_dict

H100 = "9.0,80,1"
RECIPE = "one_stage: {one_modifiers: {%s}}"


def reasons(plan):
    return {variant.scheme: variant.reason for variant in plan.variants}


def test_a_multimodal_model_with_a_sparse_config_is_sized_and_its_windows_are_counted(on_h100):
    planned = on_h100(configs.GEMMA_4B, schemes="fp8")
    baseline, fp8 = planned.variants
    assert baseline.weight_bytes == pytest.approx(8.6e9, rel=0.005)
    assert baseline.kv_bytes_per_token == 5 * 2 * 4 * 256 * 2  # 5 of its 34 layers see the whole context
    assert "--language-model-only" in fp8.command.words
    assert not [name for name in planned.scheme("fp8").weights.reach.bits if "vision" in name]


@pytest.mark.parametrize("gpus", ["A100", "H100", "B200"])
def test_vllm_builds_the_layers_of_every_scheme_that_needs_a_gpu(on_h100, gpus):
    schemes = ["w8a16", "fp8-block", "nvfp4", "mxfp4", {"scheme": "fp8", "kv_scales": True}]
    planned = on_h100(configs.LLAMA_8B | {"num_hidden_layers": 2}, gpus, schemes=schemes)
    assert set(reasons(planned).values()) == {""}
    bits = [statistics.mean(scheme.weights.reach.bits.values()) for scheme in planned.schemes[1:]]
    assert bits == pytest.approx([8, 8, 4.5, 4.25, 8], abs=0.01)  # with the scales of rows


def test_vllm_builds_a_mix_of_every_format_that_a_search_may_choose(on_h100):
    planned = on_h100(configs.LLAMA_8B | {"num_hidden_layers": 2}, schemes="auto")
    search = planned.scheme("auto").weights.search
    search.choice = [stored_as.name for stored_as in [*search.formats, search.formats[0]]]
    mixed = with_searches_found(planned, {"auto": search})
    assert (reasons(mixed)["auto"], mixed.notes) == ("", planned.notes)
    assert len(mixed.scheme("auto").weights.reach.config["config_groups"]) == 9  # eight formats, and the head


def test_a_hybrid_has_keys_in_some_layers_and_state_in_the_rest(on_h100):
    many = [{"name": "many", "input_tokens": 64, "concurrency": 512}]
    eager, graphs = on_h100(configs.HYBRID_9B, "9.0,30,1", modes=["eager", "graphs"], workloads=many).variants
    assert eager.kv_bytes_per_token == 8 * 2 * 4 * 256 * 2
    assert "of the 512 requests" in " ".join(eager.notes)
    assert all(words in graphs.reason for words in ["recurrent state", "512 sequences", "max_num_seqs"])


def test_latent_attention_is_whole_on_every_gpu(on_h100):
    planned = on_h100(configs.LATENT_16B, "9.0,80,2", tensor_parallel=2)
    assert planned.model.shape.parameters == pytest.approx(15.7e9, rel=0.002)
    assert planned.variants[0].kv_bytes_per_token == 27 * (512 + 64) * 2


@pytest.mark.parametrize(
    ("config", "scheme", "published"),
    [
        (configs.LLAMA_8B, "baseline", 476_016),
        (configs.LLAMA_8B, "kv-fp8", 952_032),
        (configs.QWEN_7B, "baseline", 1_096_000),
    ],
)
def test_the_kv_cache_is_that_which_llm_d_planner_measured_on_an_h100(on_h100, config, scheme, published):
    settings = {"gpu_memory_utilization": 0.95, "engine_args": {"max_num_seqs": 1024, "max_model_len": 8192}}
    planned = on_h100(config, f"9.0,{79.19 * 2**30 / 1e9},1", schemes=scheme, **settings)
    assert planned.variants[-1].kv_cache_tokens == pytest.approx(published, rel=0.02)


def test_checkpoints_that_vllm_refuses_are_skipped(on_h100, config_folder):
    def given(name, quantization, **more):
        return {"name": name, "checkpoint": config_folder(configs.QWEN_06B, quantization)} | more

    schemes = [
        given("plain", configs.GPTQ),
        given("reordered", configs.GPTQ | {"desc_act": True}),
        given(
            "deprecated", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": []}
        ),
        given("mlx", {"bits": 4, "group_size": 64}),
        given("e5m2", configs.BLOCK_FP8, kv_cache_dtype="fp8_e5m2"),
    ]
    found = reasons(on_h100(configs.QWEN_06B, schemes=schemes))
    expected = {
        "reordered": "desc_act",
        "deprecated": "deprecated",
        "mlx": "MLX",
        "e5m2": "Set `kv_cache_dtype: fp8_e4m3`",
    }
    assert [name for name, words in expected.items() if words not in found[name]] == []
    assert found["plain"] == ""


def test_a_recipe_has_the_size_of_its_own_bits_and_targets(on_h100, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        RECIPE % 'QuantizationModifier: {targets: [Linear], scheme: FP8_DYNAMIC, ignore: [lm_head, "re:.*attn.*"]}'
    )
    baseline, mine = on_h100(configs.QWEN_06B, schemes=[{"recipe": str(tmp_path / "mine.yaml")}]).variants
    weights, scales = 3 * 1024 * 3072, 2 * (2 * 3072 + 1024)
    assert (mine.status, baseline.weight_bytes - mine.weight_bytes) == ("ready", 28 * (weights - scales))


def test_a_quantizer_that_would_reach_no_layer_is_found(on_h100):
    assert "none of this model's layers" in reasons(on_h100(configs.GPT2, schemes="w8a8"))["w8a8"]


def test_a_mode_that_vllm_would_not_compile_is_skipped(on_h100):
    (compiled,) = on_h100(configs.QWEN_06B, modes="compiled", env={"VLLM_USE_BREAKABLE_CUDAGRAPH": 1}).variants
    assert "turns torch.compile off" in compiled.reason


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"engine_args": {"blok_size": 32}}, "unrecognized arguments: --blok-size"),
        ({"engine_args": {"max_num_batched_tokens": [512, 1024]}}, "unrecognized arguments: 1024"),
        ({"tasks": "arc_eazy"}, "Did you mean `arc_easy`"),
        ({"schemes": [{"recipe": "old.yaml"}]}, "sequential_update"),
    ],
)
def test_what_a_library_cannot_read_is_bad_input(on_h100, parameters, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.yaml").write_text(RECIPE % "GPTQModifier: {scheme: W4A16, sequential_update: true}")
    with pytest.raises(BadInputError, match=message):
        on_h100(configs.QWEN_06B, **parameters)


def torchao_entry(name, config):
    return {"name": name, "torchao_config": config_to_dict(config)}


def test_a_users_torchao_config_has_the_size_and_the_needs_of_the_catalogues(on_h100):
    tiled = ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
    every_layer = ao.FqnToConfig({r"re:.*\.(q|k|v|o|gate|up|down)_proj": ao.Int8WeightOnlyConfig()})
    float8 = ao.Float8DynamicActivationFloat8WeightConfig()
    entries = [torchao_entry(*pair) for pair in [("tiled", tiled), ("named", every_layer), ("float8", float8)]]
    planned = on_h100(configs.LLAMA_8B, "A100", schemes=[*entries, "int4wo-32", "int8wo"])
    sizes = {variant.scheme: variant.weight_bytes for variant in planned.variants if variant.status == "ready"}
    assert sizes["tiled"] == sizes["int4wo-32"] == pytest.approx(6.46e9, rel=0.002)
    assert sizes["named"] == sizes["int8wo"]
    assert "capability 8.9" in reasons(planned)["float8"]


def test_torchao_checkpoints_that_vllm_would_not_load_as_saved_are_skipped(on_h100, config_folder):
    by_row = config_to_dict(ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()))
    with_layout = {"_type": "Int4WeightOnlyConfig", "_version": 1, "_data": {"layout": {"_type": "Gone", "_data": {}}}}
    saved = {
        "": {"default": by_row},
        "Unexpected version": {"default": by_row | {"_version": 1}},
        "share their scales": {"default": config_to_dict(ao.Float8DynamicActivationFloat8WeightConfig())},
        "mslk": {"default": config_to_dict(ao.Int4WeightOnlyConfig())},
        "An older torchao wrote it, and": "int4_weight_only",
        "An older torchao wrote it, or": {"default": with_layout},
    }
    small = configs.LLAMA_8B | {"num_hidden_layers": 2}
    folders = [config_folder(small, {"quant_method": "torchao", "quant_type": each}) for each in saved.values()]
    given = on_h100(small, schemes=[{"checkpoint": folder} for folder in folders]).variants[1:]
    assert [variant.status for variant in given] == ["ready", *["skipped"] * 5]
    assert all(cause in variant.reason for cause, variant in zip(saved, given, strict=True))
    assert "`int4wo`" in given[-2].reason


def test_attention_that_no_whole_graph_can_hold_has_no_graphs_mode(on_h100):
    text = configs.SMOL_135M | {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "head_dim": 64}
    chunked = text | {"num_hidden_layers": 4, "attention_chunk_size": 128, "intermediate_size_mlp": 256}
    planned = on_h100(chunked, modes=["eager", "graphs", "compiled"])
    assert [variant.mode for variant in planned.variants if variant.status == "skipped"] == ["graphs"]
    assert on_h100(configs.SMOL_135M, modes="graphs").variants[0].status == "ready"


def test_a_repeated_plan_asks_nothing(on_h100, monkeypatch):
    first = on_h100(configs.QWEN_06B, schemes="int8wo")
    monkeypatch.delattr(inspector, "send")
    assert on_h100(configs.QWEN_06B, schemes="int8wo").variants == first.variants
