"""Names of layers, as transformers and vLLM spell them."""

from quantstudy.models.shape import Shape

# A mixture of experts' routers stay unquantized: they are tiny, and an error there picks other experts.
ROUTERS = ("gate", "router", "shared_expert_gate")
VISION_PARTS = ("visual", "vision_tower", "vision_model", "multi_modal_projector")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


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
    for name, own in served.items():
        if (inner := _within_block(own)) in shape.renamed:
            served[name] = own.removesuffix(inner) + shape.renamed[inner]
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
