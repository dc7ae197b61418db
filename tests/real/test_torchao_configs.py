"""Any torchao config is skipped with its cause, or is served as `torchao.quantize_` would make it."""

import pytest
import torch
import transformers
from helpers import in_process, tiny_models, vllm_loader
from hypothesis import event, given, settings
from hypothesis import strategies as st
from quantstudy.errors import BadInputError
from quantstudy.runs.records import Layer, Proof
from quantstudy.schemes.quantizer import write_checkpoint
from quantstudy.serving.proof import find_mismatch
from quantstudy.stages.whole_group import served_alone
from quantstudy.vllm_plugin import worker_metrics as weighing
from quantstudy.vllm_plugin.layers import describe_layers
from torch.nn.functional import linear
from torchao import quantization as ao
from torchao.core.config import config_to_dict

INT8 = ao.Int8WeightOnlyConfig()
GROUPS = st.sampled_from([32, 64, 96, 256]).map(ao.PerGroup)
SCALES = st.one_of(st.just(ao.PerRow()), GROUPS, st.just(ao.PerTensor()))
CONFIGS = st.one_of(
    st.builds(ao.Int8WeightOnlyConfig, granularity=SCALES),
    st.builds(ao.IntxWeightOnlyConfig, weight_dtype=st.sampled_from([torch.int4, torch.int8]), granularity=GROUPS),
    st.sampled_from([INT8, ao.Int8DynamicActivationInt8WeightConfig(), ao.Float8WeightOnlyConfig()]),
)
LAYER_0 = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
KEYS = st.sampled_from(
    [
        ["_default"],
        LAYER_0,
        [f"{name}.weight" for name in LAYER_0],
        LAYER_0[:1],
        ["model.layers.1.mlp.down_proj"],
        [r"re:.*\.(q|k|v)_proj"],
        [r"re:.*\.mlp\..*_proj"],
        [r"re:model\.layers\.1\..*_proj\.weight"],
        [r"re:.*o_proj"],
        [r"re:.*up_proj"],
        ["model.layers.7.mlp.down_proj"],
    ]
)
BY_LAYER = st.lists(st.tuples(KEYS, st.one_of(CONFIGS, CONFIGS, st.none())), min_size=1, max_size=3).map(
    lambda entries: ao.FqnToConfig({key: config for keys, config in entries for key in keys})
)
CAUSES = ["names no linear layer", "their configs differ", "share their scales", "cannot apply", "none of this model's"]


@pytest.fixture(scope="module")
def model(trained):
    return trained(tiny_models.write_untrained)


def entry(config, load="on-the-fly"):
    return {"name": "own", "torchao_config": config_to_dict(config), "load": load}


def proof_of(served):
    layers = [Layer(**layer) for layer in describe_layers(served, True)]
    mode = {"compiled": False, "cudagraph_mode": "NONE", "graphs_captured": 0}
    cache = {"dtype": "bfloat16", "kv_cache_dtype": "auto", "kv_cache_tokens": None}
    return Proof(layers=layers, parameters=1, weight_bytes=1, **mode, **cache)


@settings(max_examples=100)
@given(config=st.one_of(CONFIGS, BY_LAYER, BY_LAYER), load=st.sampled_from(["on-the-fly", "checkpoint"]))
def test_a_config_is_skipped_or_vllm_holds_the_weights_that_torchao_gives(checked, model, config, load):
    try:
        plan = checked(model, schemes=[entry(config, load)])
        reason = plan.variants[-1].reason
    except BadInputError as refusal:
        reason = str(refusal)
    event(next((cause for cause in CAUSES if cause in reason), "served"))
    if reason:
        assert any(cause in reason for cause in CAUSES)
        return
    scheme, variant = plan.schemes[-1], plan.variants[-1]
    if scheme.needs_quantizing:
        write_checkpoint(scheme.weights)
    served = vllm_loader.load(variant.command.words)
    plain, reference = (transformers.AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    reference.lm_head = torch.nn.Identity()  # no scheme touches it
    ao.quantize_(reference, config, **{"filter_fn": None} if isinstance(config, ao.FqnToConfig) else {})
    for layer in proof_of(served).layers:
        weight = served.get_submodule(layer.name).weight
        pieces = [piece.weight for piece in vllm_loader.pieces_of(layer.name, reference)]
        if getattr(pieces[0], "block_size", [1])[0] > 1:  # one scale, which on the fly is that of the fused layer
            pieces = [quantized_together(vllm_loader.pieces_of(layer.name, plain))]
        inputs = torch.eye(weight.shape[1], dtype=torch.bfloat16)
        assert type(weight) is type(pieces[0]) or not layer.quantized
        assert torch.equal(linear(inputs, weight), torch.cat([linear(inputs, piece) for piece in pieces], 1))
    assert variant.weight_bytes == pytest.approx(sum(map(weighing.tensor_bytes, served.parameters())), rel=0.02)
    assert find_mismatch(proof_of(served), scheme, "eager", on_gpu=False) is None


def quantized_together(layers):
    fused = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    fused[0].weight = torch.nn.Parameter(torch.cat([layer.weight for layer in layers]))
    ao.quantize_(fused, ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()))
    return fused[0].weight


@pytest.mark.parametrize("load", ["on-the-fly", "checkpoint"])
def test_a_server_spares_the_layers_that_its_config_spares(checked, launcher, model, load):
    config = ao.FqnToConfig({"_default": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64))} | dict.fromkeys(LAYER_0))
    plan = checked(model, schemes=[entry(config, load)])
    variant = plan.variants[-1]
    with in_process.children_here(), in_process.servers_from(launcher), served_alone(plan, variant.key) as measurement:
        proof = measurement.outcomes[variant.key].proof
    assert [layer.name for layer in proof.layers if not layer.quantized] == ["model.layers.0.self_attn.qkv_proj"]
    assert {layer.tensor for layer in proof.layers} == {None, "Int8Tensor in groups of 64"}
    assert proof.weight_bytes == variant.weight_bytes


@pytest.mark.parametrize(
    ("other", "mismatch"),
    [
        (INT8, "qkv_proj, which is Int8Tensor and should be unquantized"),
        (
            ao.FqnToConfig({"_default": ao.Int8DynamicActivationInt8WeightConfig()} | dict.fromkeys(LAYER_0)),
            "o_proj, which is Int8Tensor with quantized activations and should be Int8Tensor",
        ),
    ],
)
def test_the_proof_fails_a_server_whose_layers_are_not_those_of_the_config(checked, model, other, mismatch):
    asked = checked(model, schemes=[entry(ao.FqnToConfig({"_default": INT8} | dict.fromkeys(LAYER_0)))])
    served = vllm_loader.load(checked(model, schemes=[entry(other)]).variants[-1].command.words)
    assert find_mismatch(proof_of(served), asked.schemes[-1], "eager", on_gpu=False).endswith(mismatch)


@pytest.mark.parametrize("keys", [{"re:.*qkv_proj": INT8}, {"_default": INT8, "o_proj": None, "mlp": None}])
def test_vllms_own_names_stand_for_the_layers_that_it_fuses(checked, model, keys):
    served = vllm_loader.load(checked(model, schemes=[entry(ao.FqnToConfig(keys))]).variants[-1].command.words)
    assert {layer.name.rpartition(".")[2] for layer in proof_of(served).layers if layer.quantized} == {"qkv_proj"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (ao.Int4WeightOnlyConfig(), "mslk"),
        (ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"), "or use `int4wo`"),
        (ao.Float8DynamicActivationFloat8WeightConfig(), "no CPU kernel"),
        (ao.FqnToConfig({"model.embed_tokens": INT8}), "only into dense linear layers"),
    ],
)
def test_what_a_cpu_cannot_serve_is_skipped(checked, model, config, cause):
    assert cause in checked(model, schemes=[entry(config)]).variants[-1].reason
