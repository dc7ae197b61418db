"""A model's layers and size, worked out from its config."""

from typing import Any

from pydantic import BaseModel

from quantstudy.errors import BadInputError

# Families whose feed-forward block has two matrices, where most have three.
_UNGATED = {"gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi", "starcoder2", "mpt"}


class Linear(BaseModel):
    """One kind of linear layer, fused as vLLM fuses it."""

    name: str
    inputs: int
    outputs: int
    count: int
    splits_inputs: bool = False  # tensor parallelism divides its inputs, and the other layers' outputs
    is_expert: bool = False

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.count

    def shard(self, tensor_parallel: int) -> tuple[int, int]:
        """Its inputs and outputs on one device."""
        if self.splits_inputs:
            return self.inputs // tensor_parallel, self.outputs
        return self.inputs, self.outputs // tensor_parallel


class Shape(BaseModel):
    """The dimensions of a decoder-only model, from which its memory is estimated."""

    model_type: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_context: int | None
    embedding_parameters: int
    linears: list[Linear]

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + sum(linear.parameters for linear in self.linears)

    @property
    def has_experts(self) -> bool:
        return any(linear.is_expert for linear in self.linears)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size


def read_shape(config: dict[str, Any], source: str) -> Shape:
    """Works a model's shape out from its config.json, under any of the names that families give its fields."""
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
    heads = number("num_attention_heads", "n_head", "n_heads")
    vocabulary = number("vocab_size")
    kv_heads = number("num_key_value_heads", "num_kv_heads", default=1 if config.get("multi_query") else heads)
    head_size = number("head_dim", default=hidden // heads)
    width = number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    model_type = str(config.get("model_type", ""))

    def feed_forward(prefix: str, width: int, count: int, is_expert: bool = False) -> list[Linear]:
        is_gated = model_type not in _UNGATED
        name = "gate_up_proj" if is_gated else "up_proj"
        outputs = 2 * width if is_gated else width
        common: dict[str, Any] = {"count": count, "is_expert": is_expert}
        return [
            Linear(name=prefix + name, inputs=hidden, outputs=outputs, **common),
            Linear(name=prefix + "down_proj", inputs=width, outputs=hidden, splits_inputs=True, **common),
        ]

    linears = [
        Linear(name="qkv_proj", inputs=hidden, outputs=(heads + 2 * kv_heads) * head_size, count=layers),
        Linear(name="o_proj", inputs=heads * head_size, outputs=hidden, count=layers, splits_inputs=True),
    ]
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    dense_layers = layers
    if experts:
        dense_layers = number("first_k_dense_replace", default=len(config.get("mlp_only_layers") or []))
    if dense_layers:
        linears += feed_forward("", width, dense_layers)
    if experts:
        expert_width = number("moe_intermediate_size", default=width)
        sparse_layers = layers - dense_layers
        linears += feed_forward("experts.", expert_width, experts * sparse_layers, is_expert=True)
        shared_experts = number("n_shared_experts", default=0)
        shared_width = number("shared_expert_intermediate_size", default=shared_experts * expert_width)
        if shared_width:
            linears += feed_forward("shared_expert.", shared_width, sparse_layers)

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
        linears=linears,
    )
