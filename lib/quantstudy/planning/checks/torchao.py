"""Checks of any torchao config or checkpoint, the catalogue's and the user's alike."""

from collections.abc import Iterator

from quantstudy.config.scope import Scope
from quantstudy.errors import BadInputError
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.checks.sharding import layouts
from quantstudy.planning.incompatibility import Incompatibility, setting
from quantstudy.schemes.layers import within_stack
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.torchao_layers import config_of, named_tables


def check_torchao(scheme: Scheme, scope: Scope, libraries: LibraryChecks) -> Iterator[Incompatibility]:
    weights = scheme.weights
    if weights.stored_format != "torchao":
        return
    shape = scheme.source.shape
    is_given = bool(scheme.source.quantization)
    like = "int4wo" if weights.stored_bits == 4 else "int8wo"
    remake = f"Use the scheme `{like}`, or a `torchao_config`, on the unquantized model."
    config = config_of(weights)
    if not config:
        yield Incompatibility("An older torchao wrote it, and vLLM reads such configs no longer.", remake)
        return
    stored = libraries.check_files(scheme.source).facts or []
    tables = {within_stack(name) for name in shape.tables}
    others = [name for name in stored if within_stack(name) in tables or ".experts." in name]
    if others := others or named_tables(config, shape):
        yield Incompatibility(
            f"It quantizes {others[0]}, and vLLM loads torchao's tensors only into dense linear layers.",
            remake if is_given else "Leave that out of the config.",
        )
    refusal = libraries.try_torchao(scheme)
    if not refusal:
        return
    if "cannot read its config" in refusal:
        if not is_given:
            raise BadInputError(
                f"{scope.study.place('schemes')}`{scheme.name}`: {refusal} Write it with `config_to_dict`."
            )
        yield Incompatibility(f"An older torchao wrote it, or a newer one: {refusal}", remake)
    if "share their scales" in refusal:
        yield Incompatibility(refusal, remake if is_given else "Quantize with `PerRow`, or set `load: on-the-fly`.")
    if "mslk" in refusal:
        tiled = 'give the config `int4_packing_format: "tile_packed_to_4d"`'
        yield Incompatibility(refusal, remake if is_given else f"Use the scheme `int4wo`, or on a GPU {tiled}.")
    if "with CUDA enabled" in refusal or "NVIDIA driver" in refusal:
        yield Incompatibility(refusal, f"Use an NVIDIA GPU. On a CPU, use the scheme `{like}`.")
    if is_given:
        yield Incompatibility(refusal, remake)
    tries = [setting("dtype", "bfloat16"), setting("load", "on-the-fly"), layouts(scheme, scheme.devices)]
    yield Incompatibility(refusal, "Change the config.", tries)


def check_compile_sizes(scheme: Scheme, mode: str) -> Iterator[Incompatibility]:
    if scheme.weights.stored_format == "torchao" and mode == "compiled" and scheme.settings.compiles_for_fixed_sizes:
        yield Incompatibility(
            "For `compile_sizes`, vLLM compiles with plain tensors in place of torchao's, and dies at such a step.",
            "Remove `compile_sizes`, or use `w8a16` or `w4a16`.",
        )
