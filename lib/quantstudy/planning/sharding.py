"""Whether layers divide into groups, and across devices."""

from quantstudy.models.shape import Linear, Shape
from quantstudy.schemes.catalogue import GROUP_SIZES
from quantstudy.schemes.layers import has_part, in_both_spellings
from quantstudy.schemes.scheme import Scheme


def quantized_linears(scheme: Scheme) -> list[Linear]:
    """The linear layers that the scheme quantizes."""
    if not scheme.is_quantized:
        return []
    ignored = in_both_spellings(scheme.weights.ignore)
    linears = [linear for linear in scheme.source.shape.linears if not has_part(linear.name, ignored)]
    if scheme.weights.library == "torchao":  # vLLM hands torchao only the plain linear layers
        return [linear for linear in linears if not linear.is_expert]
    return linears


def quantizes_experts(scheme: Scheme) -> bool:
    return any(linear.is_expert for linear in quantized_linears(scheme))


def undivided_layer(scheme: Scheme, group_size: int, tensor_parallel: int) -> Linear | None:
    """The first quantized layer whose inputs on one device do not divide into whole groups."""
    for linear in quantized_linears(scheme):
        inputs, _ = linear.shard(tensor_parallel)
        if inputs % group_size:
            return linear
    return None


def fitting_group_sizes(scheme: Scheme, tensor_parallel: int) -> list[int]:
    """The group sizes that divide every quantized layer, largest first."""
    return [size for size in GROUP_SIZES if not undivided_layer(scheme, size, tensor_parallel)]


def splits_across(shape: Shape, tensor_parallel: int) -> bool:
    """Whether the model's heads and widths can be shared evenly among this many devices."""
    shares_kv_heads = shape.kv_heads % tensor_parallel == 0 or tensor_parallel % shape.kv_heads == 0
    widths = [shape.heads, *(linear.inputs for linear in shape.linears if linear.splits_inputs)]
    return shares_kv_heads and all(width % tensor_parallel == 0 for width in widths)
