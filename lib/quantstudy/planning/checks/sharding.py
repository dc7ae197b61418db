"""Checks that a scheme's layers divide across its devices, and into its quantization groups."""

from collections.abc import Iterator

from quantstudy.planning.estimates.layers import (
    fitting_group_sizes,
    quantized_linears,
    shard_of,
    splits_across,
    undivided_layer,
)
from quantstudy.planning.incompatibility import Change, Incompatibility, setting
from quantstudy.schemes.catalogue import GROUP_SIZES, method_of
from quantstudy.schemes.scheme import Scheme


def layouts(scheme: Scheme, devices: int) -> list[Change]:
    """The ways to spread the model over so many devices, with the most tensor parallelism first."""
    server = scheme.settings
    degrees = [degree for degree in range(devices, 0, -1) if devices % degree == 0 and splits_across(scheme, degree)]
    now = {"tensor_parallel": server.tensor_parallel, "pipeline_parallel": server.pipeline_parallel}
    ways = [{"tensor_parallel": degree, "pipeline_parallel": devices // degree} for degree in degrees]
    return [{key: value for key, value in way.items() if value != now[key]} for way in ways if way != now]


def check_parallelism(scheme: Scheme) -> Iterator[Incompatibility]:
    weights = scheme.weights
    shape = scheme.source.shape
    degree = scheme.settings.tensor_parallel
    if not splits_across(scheme, degree):
        fewer = [count for count in range(degree - 1, 0, -1) if splits_across(scheme, count)]
        yield Incompatibility(
            f"The model's {shape.heads} heads, {shape.kv_heads} KV heads and widths do not split {degree} ways.",
            tries=[setting("tensor_parallel", *fewer), layouts(scheme, scheme.devices)],
        )
    if scheme.settings.pipeline_parallel > shape.layers:
        yield Incompatibility(
            f"The model has only {shape.layers} layers to share out.", tries=[setting("pipeline_parallel", 1)]
        )
    if weights.stored_format == "bitsandbytes" and weights.load != "on-the-fly" and degree > 1:
        yield Incompatibility(
            "A pre-quantized bitsandbytes checkpoint does not support tensor parallelism.",
            tries=[layouts(scheme, scheme.devices)[-1:], setting("scheme", "bnb-nf4")],
        )
    tile_width = weights.packing.tile_width
    if tile_width > 1 and weights.load != "on-the-fly" and degree > 1:
        # The file's padding is shared out with the weights, which raises or, worse, misplaces them.
        shards = [shard_of(linear, scheme, degree)[0] for linear in quantized_linears(scheme) if linear.splits_inputs]
        uneven = [width for width in shards if width % tile_width]
        on_the_fly = setting("load", "on-the-fly") if weights.library else []
        if uneven:
            yield Incompatibility(
                f"Saved tile-packed int4 splits only into multiples of {tile_width}, not {uneven[0]}.",
                tries=[on_the_fly, layouts(scheme, scheme.devices), setting("scheme", "w4a16")],
            )


def check_group_size(scheme: Scheme) -> Iterator[Incompatibility]:
    method = method_of(scheme.weights)
    fixed_size = method.fixed_group_size if method else None
    size = fixed_size or scheme.weights.stored_group_size
    if size is None:
        return
    degree = scheme.settings.tensor_parallel
    other_sizes = []
    if scheme.source.quantization and undivided_layer(scheme, size, 1):
        return  # it may have left the awkward layers alone, so a given checkpoint is judged only by how it is split
    if method and not fixed_size:
        other_sizes = setting("group_size", *fitting_group_sizes(scheme, degree))
        if size not in GROUP_SIZES:
            yield Incompatibility(f"Its kernels take no groups of {size}.", tries=[other_sizes])
    layer = undivided_layer(scheme, size, degree)
    if not layer:
        return
    if layer.inputs % size:
        yield Incompatibility(
            f"A group size of {size} does not divide {layer.inputs}, the width of {layer.short_name}.",
            tries=[[*other_sizes, {"scheme": "w8a8"}]],
        )
    shard = f"{layer.inputs} / {degree} = {layer.inputs // degree}"
    yield Incompatibility(
        f"A shard of {layer.short_name}, {shard}, is no multiple of {size}.",
        tries=[other_sizes, whole_experts(scheme), layouts(scheme, scheme.devices)],
    )


def whole_experts(scheme: Scheme) -> list[Change]:
    """Expert parallelism, if the model has experts that tensor parallelism now splits."""
    can_help = scheme.source.shape.has_experts and scheme.settings.tensor_parallel > 1
    return setting("engine_args", {"enable_expert_parallel": True}) if can_help else []
