"""A model's layers and size."""

from collections.abc import Iterable

from pydantic import BaseModel

# The last layer of a block of attention, feed-forward or recurrence, by the names that families give it.
_ROW_PARALLEL = {"o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "w2", "output_linear"}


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
        """Its inputs and outputs on one device."""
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
    def has_experts(self) -> bool:
        return any(linear.is_expert for linear in self.linears)

    @property
    def kv_values_per_token(self) -> int:
        """If every layer has plain attention. A scheme's `Footprint` has the true figure."""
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
        own = {"name": name, "count": 0, "blocks": [], "is_expert": is_expert}
        first = matrix.model_copy(update=own | {"splits_inputs": parts[-1] in _ROW_PARALLEL})
        linear = merged.setdefault((name, matrix.inputs, matrix.outputs), first)
        linear.count += matrix.count
        if block is not None and block not in linear.blocks:
            linear.blocks.append(block)
    return list(merged.values())
