"""Whether layers divide into groups, and across devices."""

from quantstudy.models.quant_config import leaves_unquantized
from quantstudy.models.shape import Linear
from quantstudy.schemes.catalogue import GROUP_SIZES
from quantstudy.schemes.layers import has_part, in_both_spellings
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.torchao_layers import config_of


def quantized_linears(scheme: Scheme) -> list[Linear]:
    """The linear layers that the scheme quantizes."""
    if not scheme.is_quantized:
        return []
    weights = scheme.weights
    ignored = in_both_spellings(weights.ignore)
    given = scheme.source.quantization

    by_torchao = {name for part in weights.parts for name in part.layers}

    def is_reached(name: str) -> bool:
        if config_of(weights):
            return name in by_torchao
        if given:
            return not leaves_unquantized(given, name)
        return not has_part(name, ignored) if weights.reach.bits is None else name in weights.reach.bits

    linears = [linear.only(filter(is_reached, linear.names)) for linear in scheme.source.shape.linears]
    return [linear for linear in linears if linear.count and not (linear.is_expert and weights.library == "torchao")]


def shard_of(linear: Linear, scheme: Scheme, tensor_parallel: int) -> tuple[int, int]:
    """A layer's inputs and outputs on one device. Expert parallelism deals whole experts out."""
    is_whole = linear.is_expert and scheme.settings.has_expert_parallel
    return linear.shard(1 if is_whole else tensor_parallel)


def quantizes_experts(scheme: Scheme) -> bool:
    return any(linear.is_expert for linear in quantized_linears(scheme))


def undivided_layer(scheme: Scheme, group_size: int, tensor_parallel: int) -> Linear | None:
    """The first quantized layer whose inputs on one device do not divide into whole groups."""
    for linear in quantized_linears(scheme):
        inputs, _ = shard_of(linear, scheme, tensor_parallel)
        if inputs % group_size:
            return linear
    return None


def fitting_group_sizes(scheme: Scheme, tensor_parallel: int) -> list[int]:
    """The group sizes that divide every quantized layer, largest first."""
    return [size for size in GROUP_SIZES if not undivided_layer(scheme, size, tensor_parallel)]


def splits_across(scheme: Scheme, tensor_parallel: int) -> bool:
    """Whether the model's heads and widths can be shared evenly among this many devices."""
    shape = scheme.source.shape
    shares_kv_heads = shape.kv_heads % tensor_parallel == 0 or tensor_parallel % shape.kv_heads == 0
    split = [linear for linear in shape.linears if shard_of(linear, scheme, 2)[0] != linear.inputs]
    widths = [shape.heads, *(linear.inputs for linear in split)]
    return shares_kv_heads and all(width % tensor_parallel == 0 for width in widths)
