"""Tiny real models. The dense one learns some of the built-in tasks, so its scores tell right weights from wrong."""

import json
import shutil

import torch
import transformers
from quantstudy.data.builtin import calibration_paragraphs, evaluation_paragraphs
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, PreTrainedTokenizerFast

VOCABULARY, HIDDEN, WIDTH, LAYERS, EXPERTS = 2048, 128, 256, 2, 4
ATTENTION_PARAMETERS = LAYERS * 3 * HIDDEN * HIDDEN  # two heads share one KV head: q and o are whole, k and v half
MLP_PARAMETERS = LAYERS * 3 * HIDDEN * WIDTH
OTHER_PARAMETERS = VOCABULARY * HIDDEN + (2 * LAYERS + 1) * HIDDEN  # tied embeddings and norms
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<end>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(calibration_paragraphs(), trainer)
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant:"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def _train_and_save(config, folder, steps, loader=AutoModelForCausalLM):
    torch.manual_seed(0)
    tokenizer, model = _tokenizer(), loader.from_config(config)
    tokens = torch.tensor(tokenizer.encode("<end>".join(evaluation_paragraphs())))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        batch = torch.stack([tokens[start : start + 96] for start in torch.randint(len(tokens) - 96, (8,))])
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def untrained(loader=AutoModelForCausalLM, family="Llama", seed=0, **sizes):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**_SIZES | {"tie_word_embeddings": False} | sizes)
    return loader.from_config(config).to(torch.bfloat16)


def write_untrained(folder):
    untrained().save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def write_dense(folder):
    return _train_and_save(LlamaConfig(**_SIZES), folder, steps=300)


def write_mixture_of_experts(folder):
    return _train_and_save(MixtralConfig(**_SIZES, num_local_experts=EXPERTS, num_experts_per_tok=2), folder, steps=60)


def write_hybrid(folder):
    """A Qwen3.5: one layer of linear attention, and one of full attention."""
    linear = {
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    kinds = ["linear_attention", "full_attention"]
    config = transformers.Qwen3_5TextConfig(**_SIZES, **linear, head_dim=64, layer_types=kinds)
    return _train_and_save(config, folder, steps=20)


def write_multimodal(folder):
    """A Gemma 3: a vision tower, and a language model whose first layer has a sliding window."""
    kinds = ["sliding_attention", "full_attention"]
    text = _SIZES | {"head_dim": 64, "sliding_window": 32, "layer_types": kinds, "query_pre_attn_scalar": 64}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return _train_and_save(config, folder, steps=20, loader=transformers.AutoModelForImageTextToText)


def write_latent(folder):
    """A DeepSeek with latent attention, in the only sizes that vLLM's kernel for CPUs takes, and shared experts."""
    latent = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
    experts = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    own = {
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",  # vLLM makes the router's bias only if the config says this
        "scoring_func": "sigmoid",
        "moe_intermediate_size": 128,
    }
    return _train_and_save(transformers.DeepseekV3Config(**_SIZES | latent | experts | own), folder, steps=20)


def write_mamba(folder):
    """A Nemotron-H: a Mamba layer, an attention layer and a feed-forward one."""
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 1, "ssm_state_size": 32, "chunk_size": 32}
    sizes = {name: value for name, value in _SIZES.items() if name != "num_hidden_layers"} | {
        "tie_word_embeddings": False
    }
    config = transformers.NemotronHConfig(**sizes, **mamba, head_dim=64, hybrid_override_pattern="M*-")
    return _train_and_save(config, folder, steps=20)


def _pack(values, order):
    """Eight 4-bit values in each int32, along the last axis."""
    nibbles = values.to(torch.int64).reshape(*values.shape[:-1], -1, 8)[..., order]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32).contiguous()


def write_int4(source, folder, format, group_size=64):
    """The model rounded to nearest, in the file layout of AutoAWQ (`awq`, version GEMM) or of AutoGPTQ (`gptq`)."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors.pop(name).float().T.unflatten(0, (-1, group_size))
        if format == "awq":
            scales = (groups.amax(1) - groups.amin(1)) / 15
            zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
        else:
            scales = groups.abs().amax(1) / 7
            zeros = torch.full_like(scales, 8)
        values = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).flatten(0, 1)
        if format == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            packed = {"qweight": _pack(values, order), "qzeros": _pack(zeros, order)}
        else:
            order, group_of = list(range(8)), torch.arange(len(values), dtype=torch.int32) // group_size
            packed = {"qweight": _pack(values.T, order).T, "qzeros": _pack(zeros - 1, order), "g_idx": group_of}
        for part, tensor in (packed | {"scales": scales.half()}).items():
            tensors[name.removesuffix("weight") + part] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    own = {"version": "gemm", "zero_point": True} if format == "awq" else {"sym": True, "desc_act": False}
    quantization = {"quant_method": format, "bits": 4, "group_size": group_size} | own
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_damaged(source, folder):
    """The model with the rows of every down projection in reverse: it loads and runs, and is wrong."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    damaged = {name: each.flip(0) if name.endswith("down_proj.weight") else each for name, each in tensors.items()}
    save_file(damaged, folder / "model.safetensors", {"format": "pt"})
    return folder
