"""Checks that a scheme's layers divide across its devices, and into its quantization groups."""

from collections.abc import Iterator, Sequence

from quantstudy.models.shape import Linear
from quantstudy.planning.incompatibility import Incompatibility
from quantstudy.planning.sharding import fitting_group_sizes, quantized_linears, splits_across, undivided_layer
from quantstudy.schemes.catalogue import GROUP_SIZES
from quantstudy.schemes.scheme import Scheme


def _listed(values: Sequence[int]) -> str:
    return " or ".join(map(str, values))


def check_parallelism(scheme: Scheme) -> Iterator[Incompatibility]:
    weights = scheme.weights
    shape = scheme.source.shape
    degree = scheme.server.tensor_parallel
    if not splits_across(shape, degree):
        degrees = [count for count in range(1, 17) if splits_across(shape, count)]
        yield Incompatibility(
            f"The model's {shape.heads} heads, {shape.kv_heads} KV heads and widths do not split {degree} ways.",
            f"Set `tensor_parallel` to {_listed(degrees)}, or use `pipeline_parallel`.",
        )
    if scheme.server.pipeline_parallel > shape.layers:
        yield Incompatibility(f"The model has only {shape.layers} layers to share out.", "Lower `pipeline_parallel`.")
    if weights.stored_format == "bitsandbytes" and weights.load != "on-the-fly" and degree > 1:
        yield Incompatibility(
            "A pre-quantized bitsandbytes checkpoint does not support tensor parallelism.",
            f"Use pipeline parallelism (`pipeline_parallel: {scheme.devices}` with `tensor_parallel: 1`), "
            "or quantize on load (`bnb-nf4` on the unquantized model).",
        )
    tile_width = weights.packing.tile_width
    if tile_width > 1 and weights.load == "checkpoint" and degree > 1:
        # The file's padding is shared out with the weights, which raises or, worse, misplaces them.
        shards = [linear.shard(degree)[0] for linear in quantized_linears(scheme) if linear.splits_inputs]
        uneven = [width for width in shards if width % tile_width]
        if uneven:
            yield Incompatibility(
                f"Saved tile-packed int4 splits only into multiples of {tile_width}, not {uneven[0]}.",
                "Use `load: on-the-fly`, `pipeline_parallel`, or w4a16.",
            )


def check_group_size(scheme: Scheme) -> Iterator[Incompatibility]:
    size = scheme.weights.stored_group_size
    if size is None:
        return
    degree = scheme.server.tensor_parallel
    if scheme.source.quantization:
        # A given checkpoint may have left the awkward layers alone, so it is judged only by how it is split.
        if undivided_layer(scheme, size, 1):
            return
        other_sizes = []
    else:
        other_sizes = fitting_group_sizes(scheme, degree)
        if size not in GROUP_SIZES:
            remedy = f"Use {_listed(other_sizes or GROUP_SIZES)}."
            yield Incompatibility(f"Its kernels take no groups of {size}.", remedy)
    layer = undivided_layer(scheme, size, degree)
    if layer:
        yield _explain_undivided(scheme, layer, size, other_sizes)


def _explain_undivided(scheme: Scheme, layer: Linear, size: int, other_sizes: list[int]) -> Incompatibility:
    degree = scheme.server.tensor_parallel
    remedies = [f"use a group size of {_listed(other_sizes)}"] if other_sizes else []
    if layer.inputs % size:
        reason = f"A group size of {size} does not divide {layer.inputs}, the width of {layer.name}."
    else:
        shard = layer.inputs // degree
        reason = f"A shard of {layer.name}, {layer.inputs} / {degree} = {shard}, is no multiple of {size}."
        fitting = [count for count in range(1, degree) if splits_across(scheme.source.shape, count)]
        degrees = [count for count in fitting if not undivided_layer(scheme, size, count)]
        remedies.append(f"set `tensor_parallel` to {_listed(degrees)} (with `pipeline_parallel` for more GPUs)")
    remedy = ", or ".join(remedies) or f"use an 8-bit scheme, or put {layer.name} in `ignore`"
    return Incompatibility(reason, f"{remedy[0].upper()}{remedy[1:]}.")
