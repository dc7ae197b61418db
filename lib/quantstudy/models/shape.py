"""A model's layers: their names in transformers and in vLLM, their sizes, and what one device holds of them."""

import math
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

# A mixture of experts' routers stay unquantized: they are tiny, and an error there picks other experts.
ROUTERS = ("gate", "router", "shared_expert_gate")
VISION_PARTS = ("visual", "vision_tower", "vision_model", "multi_modal_projector")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The last layer of a block of attention, feed-forward or recurrence, by the names that families give it.
_ROW_PARALLEL = {"o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "w2", "output_linear"}
_VOCABULARY_PADDING = 64  # vLLM pads a table to a multiple of so many rows

Table = Literal["embeddings", "head"]  # the two matrices that have a row for each token


class Linear(BaseModel):
    """Linear layers that differ only in their block, whose number stands as `*` in `name`."""

    name: str
    inputs: int
    outputs: int
    count: int  # of matrices: in a mixture of experts, a block has many
    blocks: list[int] = []
    splits_inputs: bool = False  # tensor parallelism divides its inputs, and the other layers' outputs
    is_expert: bool = False
    is_plain: bool = True  # torch's own Linear, which is all that most quantizers look for

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.count

    @property
    def names(self) -> list[str]:
        return [self.name.replace("*", str(block), 1) for block in self.blocks] or [self.name]

    @property
    def short_name(self) -> str:
        last = self.name.rpartition(".")[2]
        return f"experts.{last}" if self.is_expert else last

    def only(self, names: Iterable[str]) -> "Linear":
        """Those of the layers that have one of these names."""
        chosen = set(names)
        is_kept = [name in chosen for name in self.names]
        blocks = [block for block, kept in zip(self.blocks, is_kept, strict=False) if kept]
        return self.model_copy(update={"blocks": blocks, "count": self.count * sum(is_kept) // len(is_kept)})

    def shard(self, tensor_parallel: int) -> tuple[int, int]:
        """The layer's inputs and outputs on one device."""
        if self.splits_inputs:
            return self.inputs // tensor_parallel, self.outputs
        return self.inputs, self.outputs // tensor_parallel


class Shape(BaseModel):
    """The dimensions of a model, from which its memory is estimated."""

    model_type: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_context: int | None
    embedding_parameters: int  # with the output layer, unless it is tied
    linears: list[Linear]  # those of the language model that can be quantized
    tables: list[str] = ["model.embed_tokens", "lm_head"]  # the names of the embeddings and the output layer
    quantizable_tables: list[Table] = []  # those that vLLM's code for this architecture can load quantized
    fused: dict[str, list[str]] = {}  # the layers that vLLM joins, beyond those of a Llama
    renamed: dict[str, str] = {}  # those that it calls otherwise, by their names within a block
    other_parameters: int = 0  # norms, biases, routers, convolutions and the like
    tower_parameters: int = 0  # for images or sound
    fixed_parts: list[str] = []  # of the names of linear layers that vLLM never quantizes
    is_multimodal: bool = False
    has_latent_attention: bool = False

    @property
    def parameters(self) -> int:
        rest = self.embedding_parameters + self.other_parameters + self.tower_parameters
        return rest + sum(linear.parameters for linear in self.linears)

    @property
    def table_parameters(self) -> int:
        """The parameters of one table in a server."""
        return math.ceil(self.vocabulary / _VOCABULARY_PADDING) * _VOCABULARY_PADDING * self.hidden_size

    @property
    def is_tied(self) -> bool:
        """Whether one table serves as both the embeddings and the head."""
        return self.embedding_parameters < 2 * self.vocabulary * self.hidden_size

    @property
    def has_experts(self) -> bool:
        return any(linear.is_expert for linear in self.linears)

    @property
    def kv_values_per_token(self) -> int:
        """The keys and values of a token if every layer has plain attention. A `Footprint` has the true figure."""
        return 2 * self.layers * self.kv_heads * self.head_size


def merge_linears(matrices: Iterable[Linear]) -> list[Linear]:
    """Takes single layers, under their full names, together with those that differ only in their block or expert."""
    merged: dict[tuple[str, int, int], Linear] = {}
    for matrix in matrices:
        parts = matrix.name.split(".")
        places = [place for place, part in enumerate(parts) if part.isdigit()]
        block = int(parts[places[0]]) if places else None
        if places:
            parts[places[0]] = "*"
        is_expert = matrix.is_expert or "experts" in parts
        if is_expert and len(places) > 1:
            del parts[places[-1]]
        name = ".".join(parts)
        emptied = {"name": name, "count": 0, "blocks": [], "is_expert": is_expert}
        first = matrix.model_copy(update=emptied | {"splits_inputs": parts[-1] in _ROW_PARALLEL})
        linear = merged.setdefault((name, matrix.inputs, matrix.outputs), first)
        linear.count += matrix.count
        if block is not None and block not in linear.blocks:
            linear.blocks.append(block)
    return list(merged.values())


def has_part(layer: str, parts: list[str] | tuple[str, ...]) -> bool:
    """Whether a layer's dotted name holds one of `parts` whole: `layers.1` is in `layers.1.mlp`, not in `layers.12`."""
    return any(f".{part}." in f".{layer}." for part in parts)


def in_both_spellings(ignore: list[str]) -> list[str]:
    """Spells layers' names both for transformers, which has `q_proj`, and for vLLM, which has `qkv_proj`."""
    names = list(ignore)
    for name in ignore:
        head, dot, last = name.rpartition(".")
        for fused, pieces in FUSED.items():
            if last == fused or last in pieces:
                names += [f"{head}{dot}{spelling}" for spelling in (fused, *pieces)]
    return list(dict.fromkeys(names))


def within_stack(layer: str) -> str:
    """A layer's name from its block's number on. Before that, each library has names of its own for the wrappers."""
    parts = layer.split(".")
    return ".".join(parts[next((place for place, part in enumerate(parts) if part.isdigit()), -1) :])


def served_names(shape: Shape) -> dict[str, str]:
    """For each dense linear layer, the name of the layer that vLLM fuses it into, which may be its own."""
    names = [name for linear in shape.linears if not linear.is_expert for name in linear.names]
    served = {name: name for name in names}
    for parent in {name.rpartition(".")[0] for name in names}:
        for fused, pieces in (FUSED | shape.fused).items():
            together = [f"{parent}.{piece}" for piece in pieces]
            if served.keys() >= set(together):
                served |= dict.fromkeys(together, f"{parent}.{fused}")
    for name, whole in served.items():
        if (inner := _within_block(whole)) in shape.renamed:
            served[name] = whole.removesuffix(inner) + shape.renamed[inner]
    return served


def renamed_by_vllm(shape: Shape, its_names: list[str]) -> dict[str, str]:
    """Matches a layer whose name vLLM lacks with the only one of vLLM's others that ends alike."""
    ours = set(map(_within_block, served_names(shape).values()))
    theirs = set(map(_within_block, its_names))
    renamed = {}
    for name in ours - theirs:
        alike = [other for other in theirs - ours if other.rpartition(".")[2] == name.rpartition(".")[2]]
        if len(alike) == 1:
            renamed[name] = alike[0]
    return renamed


def _within_block(layer: str) -> str:
    return within_stack(layer).partition(".")[2]


def dtype_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def kv_value_bytes(kv_cache_dtype: str, dtype: str) -> int:
    return 1 if kv_cache_dtype.startswith(("fp8", "int8")) else dtype_bytes(dtype)


class CacheGroup(BaseModel):
    """Layers that take blocks together."""

    block_tokens: int
    spare_blocks: int = 0  # a window may begin in the middle of a block
    most_blocks: int | None = None  # for a sliding window or a recurrent state
    is_recurrent: bool = False

    def blocks_for(self, tokens: int) -> int:
        blocks = math.ceil(tokens / self.block_tokens) + self.spare_blocks
        return min(blocks, self.most_blocks or blocks)


class Footprint(BaseModel):
    """What one device of a server holds: its share of the weights, and a cache of blocks that all groups draw on."""

    parameters: int  # on the device
    block_bytes: int
    groups: list[CacheGroup]
    kv_bytes_per_token: int  # of the layers that attend to the whole context
    kv_cache_dtype: str
    memory_share: float = 0.9  # of a GPU, that the server may fill. Runs that do not store it passed this value
    step_tokens: int  # the most that one step of the engine takes in
    most_requests: int
    draft_bytes: int = 0
    lora_ranks: int = 0  # of all its slots together
    allows_whole_graphs: bool = True  # its attention can be captured in a CUDA graph

    @property
    def has_recurrent_state(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    def request_bytes(self, tokens: int) -> int:
        return self.block_bytes * sum(group.blocks_for(tokens) for group in self.groups)

    def blocks_in(self, cache_bytes: float) -> int:
        return max(0, int(cache_bytes // self.block_bytes))

    def requests_in(self, cache_bytes: float, tokens: int) -> float:
        """How many requests of this length a cache holds at once, as vLLM counts them."""
        return self.blocks_in(cache_bytes) * self.block_bytes / self.request_bytes(tokens)
