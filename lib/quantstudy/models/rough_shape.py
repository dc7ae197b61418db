"""A model's shape without torch: from its tensors' headers where it has files, and else guessed from its config."""

import math
import re
from typing import Any

from quantstudy.errors import BadInputError
from quantstudy.models.shape import Linear, Shape, merge_linears

# Families whose feed-forward block has two matrices, where most have three.
_UNGATED = {"gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi", "starcoder2", "mpt"}
_USUAL_HEAD_SIZE = 128
_USUAL_VOCABULARY = 131_072
_EMBEDDING = re.compile(r"embed|lm_head|wte|wpe")
_TOWER = re.compile(r"vision|visual|audio|multi_modal")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.")


def guess_shape(config: dict[str, Any], source: str) -> Shape:
    """Takes the model for a Llama or a Mixtral, under any of the names that families give their fields."""
    is_multimodal = "vision_config" in config or "audio_config" in config
    config = config | (config.get("text_config") or {})

    def number(*names: str, default: int | None = None) -> int:
        for name in names:
            value = config.get(name)
            if isinstance(value, int) and value:
                return value
        if default is None:
            raise BadInputError(f"The config of {source} has no `{names[0]}`. Choose a decoder-only language model.")
        return default

    hidden = number("hidden_size", "n_embd", "d_model")
    layers = number("num_hidden_layers", "n_layer", "n_layers")
    heads = number("num_attention_heads", "n_head", "n_heads", default=math.ceil(hidden / _USUAL_HEAD_SIZE))
    vocabulary = number("vocab_size", default=_USUAL_VOCABULARY)
    kv_heads = number("num_key_value_heads", "num_kv_heads", default=1 if config.get("multi_query") else heads)
    head_size = number("head_dim", default=hidden // heads)
    width = number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    model_type = str(config.get("model_type", ""))

    def linear(name: str, inputs: int, outputs: int, blocks: range, count: int = 1) -> list[Linear]:
        return [
            Linear(name=f"model.layers.{block}.{name}", inputs=inputs, outputs=outputs, count=count) for block in blocks
        ]

    def feed_forward(prefix: str, width: int, blocks: range, count: int = 1) -> list[Linear]:
        names = ["up_proj"] if model_type in _UNGATED else ["gate_proj", "up_proj"]
        first = [layer for name in names for layer in linear(f"{prefix}.{name}", hidden, width, blocks, count)]
        return first + linear(f"{prefix}.down_proj", width, hidden, blocks, count)

    linears = []
    for name, count in {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}.items():
        linears += linear(f"self_attn.{name}", hidden, count * head_size, range(layers))
    linears += linear("self_attn.o_proj", heads * head_size, hidden, range(layers))
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    dense_layers = layers
    if experts:
        dense_layers = number("first_k_dense_replace", default=len(config.get("mlp_only_layers") or []))
        sparse = range(dense_layers, layers)
        expert_width = number("moe_intermediate_size", default=width)
        linears += feed_forward("mlp.experts", expert_width, sparse, experts)
        shared_experts = number("n_shared_experts", default=0)
        shared_width = number("shared_expert_intermediate_size", default=shared_experts * expert_width)
        if shared_width:
            linears += feed_forward("mlp.shared_expert", shared_width, sparse)
    linears += feed_forward("mlp", width, range(dense_layers))

    tied = config.get("tie_word_embeddings", model_type.startswith(("gpt2", "opt", "bloom", "gemma")))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    max_context = number("max_position_embeddings", "n_positions", "max_seq_len", default=0) or None
    if rope.get("factor"):
        max_context = None  # with scaled positions, vLLM is the judge
    return Shape(
        model_type=model_type,
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        max_context=max_context,
        embedding_parameters=vocabulary * hidden * (1 if tied else 2),
        linears=merge_linears(linears),
        is_multimodal=is_multimodal,
        has_latent_attention=bool(config.get("kv_lora_rank")),
    )


def with_tensors(guess: Shape, tensors: dict[str, list[int]]) -> Shape:
    """The shape with the sizes that an unquantized checkpoint's headers give."""
    sizes = {"embedding_parameters": 0, "other_parameters": 0, "tower_parameters": 0}
    vocabulary = guess.vocabulary
    matrices = []
    for name, dimensions in tensors.items():
        is_weight = not name.endswith("bias")
        is_matrix = len(dimensions) == 2 or (len(dimensions) == 3 and ".experts." in name)
        if _TOWER.search(name):
            sizes["tower_parameters"] += math.prod(dimensions)
        elif _EMBEDDING.search(name):
            sizes["embedding_parameters"] += math.prod(dimensions)
            vocabulary = dimensions[0] if name.endswith("embed_tokens.weight") else vocabulary
        elif is_weight and is_matrix and not _ROUTER.search(name):
            *count, outputs, inputs = dimensions
            layer = name.removesuffix(".weight")
            matrices.append(Linear(name=layer, inputs=inputs, outputs=outputs, count=math.prod(count)))
        else:
            sizes["other_parameters"] += math.prod(dimensions)
    own = {"linears": merge_linears(matrices), "vocabulary": vocabulary, "basis": "headers"}
    return guess.model_copy(update=sizes | own)
