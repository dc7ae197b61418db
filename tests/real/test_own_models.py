"""Folders as people save them: each is refused with its cause, or is the model that it claims to be."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import configs, in_process, tiny_models, vllm_loader
from hypothesis import given, settings
from hypothesis import strategies as st
from quantstudy.errors import BadInputError
from quantstudy.schemes.library import load_whole
from quantstudy.schemes.quantizer import write_checkpoint
from quantstudy.stages.whole_group import served_alone
from safetensors.torch import load_file, save_file
from torchao import quantization as ao

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def sound(trained):
    return trained(tiny_models.write_untrained)


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "model")


def tensors_become(change):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        save_file(change(tensors), folder / WEIGHTS, {"format": "pt"})

    return damage


def saved_as(model, **options):
    def save(folder):
        (folder / WEIGHTS).unlink()
        model().save_pretrained(folder, **options)

    return save


def configure(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))


def retokenized(*added, **settings):
    def change(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
        tokenizer.add_tokens(list(added), special_tokens=True)
        tokenizer.save_pretrained(folder)

    return change


def saved_twice(folder):
    tiny_models.untrained(seed=1).save_pretrained(folder, max_shard_size="600kB")


def with_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "org/base"}')
    save_file({"base_model.model.lm_head.lora_A.weight": torch.ones(2, 2)}, folder / "adapter_model.safetensors")


def only_adapter(folder):
    with_adapter(folder)
    (folder / "config.json").unlink()


def trainers_output(folder):
    for step in (500, 1000):
        shutil.copytree(folder, folder / f"checkpoint-{step}", ignore=shutil.ignore_patterns("checkpoint-*"))
    (folder / "config.json").unlink()


def without_tokenizer(folder):
    saved_as(lambda: tiny_models.untrained(family="Qwen2"))(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()


def as_bin(folder, tensors=None):
    tensors = tensors or {name: tensor.float() for name, tensor in load_file(folder / WEIGHTS).items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    torch.save({"learning_rate": 1e-5}, folder / "training_args.bin")
    (folder / WEIGHTS).unlink()


def cut_bin(folder):
    as_bin(folder)
    (folder / "pytorch_model.bin").write_bytes((folder / "pytorch_model.bin").read_bytes()[:5000])


def tied_without_embeddings(folder):
    configure(folder, tie_word_embeddings=True)
    tensors_become(lambda tensors: {name: each for name, each in tensors.items() if "embed" not in name})(folder)


def smaller_vocabulary(folder):
    saved_as(lambda: tiny_models.untrained(vocab_size=1024))(folder)


def reward_model():
    return tiny_models.untrained(transformers.AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)


REFUSED = {
    "vLLM would read model-00001.*the quantizers model.safetensors": saved_twice,
    "such as _orig_mod.": tensors_become(lambda tensors: {f"_orig_mod.{name}": each for name, each in tensors.items()}),
    "lacks 2 tensors.*layers.0.self_attn.k_proj": tensors_become(
        lambda tensors: {name: each for name, each in tensors.items() if "k_proj" not in name}
    ),
    r"has the shape \[0\] in the files.*gathered": tensors_become(
        lambda tensors: {name: each.new_empty(0) if "proj" in name else each for name, each in tensors.items()}
    ),
    "vLLM cannot load its tensor v_head.weight": tensors_become(
        lambda tensors: tensors | {"v_head.weight": torch.ones(1)}
    ),
    r"shape \[2048, \d+\] in the files, and \[2046, ": lambda folder: configure(folder, vocab_size=2046),
    "vLLM cannot load.*Save the whole model": saved_as(lambda: tiny_models.untrained(tie_word_embeddings=True).model),
    "does not generate": saved_as(reward_model),
    "not a folder with a config.json.*merge_and_unload": only_adapter,
    "vLLM would read adapter_model.safetensors": with_adapter,
    "not a folder with a config.json.*checkpoint-": trainers_output,
    "It has no tokenizer": without_tokenizer,
    "tokenizer has 2,048 tokens, and the embeddings 1,024": smaller_vocabulary,
    "chat template uses tokens that have no embedding: <turn>": retokenized(
        "<turn>", chat_template="{% for turn in messages %}<turn>{{ turn.content }}{% endfor %}"
    ),
    "pytorch_model.bin is truncated": cut_bin,
    "'lm_head.weight' was skipped because it is tied": tied_without_embeddings,
    "says bitsandbytes, and its weights are not quantized": lambda folder: configure(
        folder, quantization_config=configs.NF4
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_folder_that_is_not_its_model_is_refused_with_the_cause(checked, folder, cause):
    REFUSED[cause](folder)
    with pytest.raises(BadInputError, match=cause):
        checked(folder, schemes="w8a8")


def resized(folder):
    retokenized("<a>")(folder)
    saved_as(lambda: tiny_models.untrained(vocab_size=2049))(folder)


def without_weights(folder):
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()


SOUND = {
    "sharded": saved_as(tiny_models.untrained, max_shard_size="600kB"),
    "tied": saved_as(lambda: tiny_models.untrained(tie_word_embeddings=True)),
    "tied, with its head stored": lambda folder: configure(folder, tie_word_embeddings=True),
    "resized": resized,
    "a padding token that no text uses": retokenized(pad_token="<pad>"),
    "a tensor that vLLM passes over": tensors_become(
        lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    ),
    "a Trainer's, in float32": as_bin,
    "only a config": without_weights,
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_folder_is_ready(checked, folder, kind):
    SOUND[kind](folder)
    assert [variant.status for variant in checked(folder, schemes="w8a8").variants] == ["ready", "ready"]


def test_a_clone_without_git_lfs_is_told_to_pull(checked, folder):
    (folder / WEIGHTS).unlink()
    (folder / "pytorch_model.bin").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\n")
    with pytest.raises(BadInputError, match="git lfs pull"):
        checked(folder)


def test_the_quantizer_fails_and_caches_nothing_if_a_weight_is_not_in_the_files(folder):
    plan = configs.plan_for(str(folder), schemes=["w8a8", {"scheme": "int8wo", "load": "checkpoint"}])
    REFUSED["such as _orig_mod."](folder)  # after the plan, which would refuse it
    for weights in (scheme.weights for scheme in plan.schemes[1:]):
        with pytest.raises(ValueError, match="lack 21 weights"):
            write_checkpoint(weights)
        assert weights.needs_quantizing


@pytest.mark.parametrize(("kind", "file"), [("awq", "quant_config.json"), ("gptq", "quantize_config.json")])
def test_a_checkpoint_with_its_settings_in_a_side_file_is_served(checked, launcher, tiny_model, tmp_path, kind, file):
    given = tiny_models.write_int4(tiny_model, tmp_path / kind, kind)
    config = json.loads((given / "config.json").read_text())
    stated = config.pop("quantization_config")
    awq = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    (given / file).write_text(json.dumps(awq if kind == "awq" else stated))
    (given / "config.json").write_text(json.dumps(config))
    plan = checked(tiny_model, schemes=[{"checkpoint": str(given)}])
    variant = plan.variants[-1]
    assert variant.summary == f"{kind} checkpoint, 4-bit weights, groups of 64"
    with in_process.servers_from(launcher), served_alone(plan, variant.key) as measurement:
        assert all(layer.quantized for layer in measurement.outcomes[variant.key].proof.layers)


def test_a_quantized_checkpoint_that_lacks_its_scales_is_skipped(checked, tiny_model, tmp_path):
    given = tiny_models.write_int4(tiny_model, tmp_path / "awq", "awq")
    tensors_become(lambda tensors: {name: each for name, each in tensors.items() if "o_proj.scales" not in name})(given)
    assert "o_proj.scales" in checked(tiny_model, schemes=[{"checkpoint": str(given)}]).variants[-1].reason


def saved_by_torchao(folder, config, **options):
    quantization = transformers.TorchAoConfig(config, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map="cpu"
    )
    saved_as(lambda: model)(folder)


def quantized_by_hand(folder, says_so):
    model = tiny_models.untrained()
    ao.quantize_(model.model, ao.Int8WeightOnlyConfig())
    as_bin(folder, model.state_dict())
    if says_so:
        configure(folder, quantization_config=transformers.TorchAoConfig(ao.Int8WeightOnlyConfig()).to_dict())


INT8 = ao.Int8WeightOnlyConfig()
TORCHAO = {
    "ready, in safetensors": lambda folder: saved_by_torchao(folder, INT8),
    "ready, in .bin": lambda folder: quantized_by_hand(folder, says_so=True),
    "torchao's, and its config.json has no": lambda folder: quantized_by_hand(folder, says_so=False),
    "names q_proj and not qkv_proj": lambda folder: saved_by_torchao(
        folder, ao.FqnToConfig({r"re:.*\.[qkv]_proj": INT8})
    ),
    "only into dense linear layers": lambda folder: saved_by_torchao(folder, INT8, modules_to_not_convert=[]),
    "share their scales": lambda folder: saved_by_torchao(folder, ao.Int8WeightOnlyConfig(granularity=ao.PerTensor())),
}


@pytest.mark.parametrize("reason", TORCHAO)
def test_a_torchao_checkpoint_is_ready_only_if_vllm_loads_it_as_it_was_saved(checked, sound, folder, reason):
    TORCHAO[reason](folder)
    variant = checked(sound, schemes=[{"checkpoint": str(folder)}]).variants[-1]
    assert variant.reason == "" if reason.startswith("ready") else reason in variant.reason


NAMES = sorted(tiny_models.untrained().state_dict())
DAMAGES = st.tuples(
    st.sampled_from(["drop", "rename", "resize", "duplicate"]), st.sampled_from(["tensor", "file"]), st.integers(0, 999)
)


def damage_tensor(path, how, choice):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = sorted(tensors)[choice % len(tensors)]
    tensor = tensors.pop(name)
    other = [f"module.{name}", name.removeprefix("model."), name.replace(".0.", ".1."), name.replace("q_", "k_")]
    sizes = [tensor[:-1], torch.cat([tensor, tensor]), tensor[..., :-1], tensor.t(), tensor[:1]]
    if how == "rename":
        tensors[other[choice % 4]] = tensor
    if how == "resize":
        tensors[name] = sizes[choice % 5].contiguous()
    if how == "duplicate":
        tensors |= {name: tensor, [*other, *NAMES][choice % 25]: tensor + 1}
    save_file(tensors, path, {"format": "pt"})


def damage_file(path, how, choice):
    copy = path.with_stem([f"{path.stem} (1)", "model", "consolidated", "backup"][choice % 4])
    if how == "drop":
        path.unlink()
    if how == "rename":
        path.rename(copy)
    if how == "resize":
        path.write_bytes(path.read_bytes()[: -1 - choice])
    if how == "duplicate" and copy != path and path.suffix == ".safetensors":
        save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, copy, {"format": "pt"})


@settings(max_examples=120)
@given(is_sharded=st.booleans(), is_tied=st.booleans(), damage=DAMAGES)
def test_a_damaged_folder_is_refused_or_is_one_model_to_every_library(
    checked, sound, tmp_path_factory, is_sharded, is_tied, damage
):
    folder = shutil.copytree(sound, tmp_path_factory.mktemp("damaged") / "model")
    shards = {"max_shard_size": "600kB"} if is_sharded else {}
    saved_as(lambda: tiny_models.untrained(tie_word_embeddings=is_tied), **shards)(folder)
    how, what, choice = damage
    paths = sorted(folder.glob("*.safetensors" if what == "tensor" else "model*"))
    (damage_tensor if what == "tensor" else damage_file)(paths[choice % len(paths)], how, choice // 3)
    try:
        plan = checked(folder, schemes="w8a8")
        plan.require_something_to_run()
    except BadInputError as refusal:
        assert any(word in str(refusal) for word in [".weight", ".safetensors", "vocab_size"])
        return
    if not plan.model.weight_files:  # a config alone can be planned
        return
    served = vllm_loader.load(plan.variants[0].command.words)
    if plan.variants[1].status == "ready":
        reference = load_whole(plan.schemes[1].weights, dtype="bfloat16")
    else:
        assert "do not look for weights" in plan.variants[1].reason
        reference = tiny_models.untrained(tie_word_embeddings=is_tied)
    for name, module in served.named_modules():
        if isinstance(getattr(module, "weight", None), torch.Tensor):
            expected = torch.cat([piece.weight for piece in vllm_loader.pieces_of(name, reference)])
            assert torch.equal(module.weight, expected), name
