"""Whether layers divide into groups, and across devices."""

from quantstudy.models.shape import Linear, Shape
from quantstudy.schemes.catalogue import GROUP_SIZES
from quantstudy.schemes.layers import has_part, in_both_spellings
from quantstudy.schemes.scheme import Scheme


def quantized_linears(scheme: Scheme) -> list[Linear]:
    if not scheme.is_quantized:
        return []
    leaves_experts = scheme.weights.library == "torchao"  # vLLM hands torchao only the plain linear layers
    return [
        linear
        for linear in scheme.source.shape.linears
        if not has_part(linear.name, in_both_spellings(scheme.weights.ignore))
        and not (linear.is_expert and leaves_experts)
    ]


def undivided_layer(scheme: Scheme, group_size: int, tensor_parallel: int) -> Linear | None:
    return next((linear for linear in quantized_linears(scheme) if linear.shard(tensor_parallel)[0] % group_size), None)


def fitting_group_sizes(scheme: Scheme, tensor_parallel: int) -> list[int]:
    return [size for size in GROUP_SIZES if not undivided_layer(scheme, size, tensor_parallel)]


def splits_across(shape: Shape, tensor_parallel: int) -> bool:
    shares_kv_heads = shape.kv_heads % tensor_parallel == 0 or tensor_parallel % shape.kv_heads == 0
    widths = [shape.heads, *(linear.inputs for linear in shape.linears if linear.splits_inputs)]
    return shares_kv_heads and all(width % tensor_parallel == 0 for width in widths)
