"""Settings that are usual in production, as vLLM resolves them."""

import pytest
from helpers import configs, in_process
from quantstudy.errors import BadInputError
from quantstudy.stages.whole_group import served_alone

YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 40960}


def entries(**flags):
    return [{"name": name, "scheme": "baseline", "engine_args": own} for name, own in flags.items()]


def statuses(plan):
    return {variant.scheme: variant.status for variant in plan.variants}


@pytest.mark.parametrize(("length", "deployed"), [("auto", "auto"), (-1, "auto"), ("4k", "4000"), ("4K", "4096")])
def test_a_length_is_read_as_vllm_reads_it(on_h100, length, deployed):
    (variant,) = on_h100(configs.LLAMA_8B, engine_args={"max-model-len": length}).variants
    assert f"--max-model-len {deployed}" in configs.deployed(variant).replace("-len -1", "-len auto")


def test_overrides_lengthen_the_context(on_h100):
    long = [{"name": "long", "input_tokens": 100_000}]
    with pytest.raises(BadInputError, match="40,960"):
        on_h100(configs.QWEN_06B, workloads=long)
    overrides = {"max_position_embeddings": 163840, "rope_parameters": YARN}
    assert on_h100(configs.QWEN_06B, workloads=long, engine_args={"hf_overrides": overrides}).ready_variants


def test_memory_counts_a_draft_a_fixed_cache_and_lora_slots(on_h100, tmp_path):
    def drafted_by(config):
        folder = configs.write_config(tmp_path / str(config["hidden_size"]), config | {"vocab_size": 151936})
        return {"speculative_config": {"method": "draft_model", "model": folder, "num_speculative_tokens": 3}}

    too_much = entries(
        large_draft=drafted_by(configs.QWEN_7B),
        large_cache={"kv_cache_memory_bytes": "30G"},
        many_slots={"enable_lora": True, "max_loras": 8, "max_lora_rank": 256},
    )
    little = entries(
        small_draft=drafted_by(configs.QWEN_06B),
        small_cache={"kv_cache_memory_bytes": "6G"},
        one_slot={"enable_lora": True, "max_loras": 1, "max_lora_rank": 16},
    )
    found = statuses(on_h100(configs.QWEN_32B, schemes=too_much + little))
    assert [name for name, status in found.items() if status == "skipped"] == [entry["name"] for entry in too_much]


def test_offloading_must_leave_room(on_h100):
    schemes = entries(little={"cpu_offload_gb": 10}, enough={"cpu_offload_gb": 80})
    found = statuses(on_h100(configs.QWEN_72B, schemes=schemes))
    assert found == {"baseline": "skipped", "little": "skipped", "enough": "ready"}


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"enable_auto_tool_choice": True}, "requires --tool-call-parser"),
        ({"enable_auto_tool_choice": True, "tool_call_parser": "auto"}, "invalid tool call parser"),
        ({"reasoning_parser": "none_such"}, "invalid reasoning parser"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
    ],
)
def test_what_vllm_would_refuse_at_its_start_is_refused_and_spoils_no_later_plan(on_h100, flags, reason):
    with pytest.raises(BadInputError, match=reason):
        on_h100(configs.LLAMA_8B, engine_args=flags)
    assert on_h100(configs.LLAMA_8B, engine_args={"max_num_seqs": 9 + len(reason)}).ready_variants


def test_a_draft_model_is_served_and_weighed_apart(checked, launcher, tiny_model):
    draft = {"method": "draft_model", "model": str(tiny_model), "num_speculative_tokens": 2}
    plan = checked(tiny_model, schemes=entries(drafted={"speculative_config": draft}))
    proofs = []
    texts = []
    for variant in plan.variants:
        with in_process.servers_from(launcher), served_alone(plan, variant.key) as measurement:
            server = measurement.servers[variant.key]
            proofs.append(server.proof)
            texts.append(
                server.endpoint.complete(prompt="The class", max_tokens=4, temperature=0)["choices"][0]["text"]
            )
    plain, drafted = proofs
    assert (drafted.weight_bytes, len(drafted.linears)) == (plain.weight_bytes, len(plain.linears))
    assert drafted.draft_bytes == pytest.approx(plain.weight_bytes, rel=0.01)
    assert texts[0] == texts[1]
