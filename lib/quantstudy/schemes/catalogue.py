"""The catalogue lists every library and every scheme that quantstudy can make. docs/schemes.md has it for users."""

import re
from functools import partial

from quantstudy.config.fields import AUTO
from quantstudy.models.shape import Linear
from quantstudy.schemes import bitsandbytes, recipes, torchao
from quantstudy.schemes.library import EITHER, Library, Method
from quantstudy.schemes.llm_compressor import LlmCompressor
from quantstudy.schemes.scheme import Scheme, Weights

LIBRARIES = {library.name: library for library in (torchao.Torchao(), LlmCompressor(), bitsandbytes.Bitsandbytes())}
GROUP_SIZES = (128, 64, 32)
FP8_CAPABILITY = (8, 9)  # the first GPUs with FP8 arithmetic
FP4_CAPABILITY = (10, 0)
_NO_KERNEL = (
    "torchao has no GPU kernel for it, and widens each weight to 16 bits at every step, so expect it to be slower than "
    "the baseline in every mode"
)
# What the schemes of each family have in common.
_by_torchao = partial(Method, library="torchao", bits=8, cpu_loads=EITHER, gpu_loads=EITHER)
_packed_int4 = partial(Method, library="llmcompressor", bits=4, grouped=True, packs_in_int32=True, is_calibrated=True)
_with_activations = partial(Method, library="llmcompressor", bits=8, quantizes_activations=True)

CATALOGUE: dict[str, Method] = {
    "int8wo": _by_torchao(
        summary="torchao int8 weights",
        is_main=True,
        recipe=lambda target: torchao.config("Int8WeightOnlyConfig"),
        gpu_note=f"{_NO_KERNEL}; `w8a16` has one",
    ),
    "int4wo": _by_torchao(
        summary="torchao int4 weights",
        is_main=True,
        bits=4,
        recipe=torchao.int4_config,
        cpu_loads=("on-the-fly",),  # safetensors cannot hold the CPU's packing
        grouped=True,
        min_capability=(8, 0),
        needs_bfloat16_on_gpu=True,
    ),
    "int8dq": _by_torchao(
        summary="torchao int8 weights, dynamic int8 activations",
        quantizes_activations=True,
        recipe=lambda target: torchao.config("Int8DynamicActivationInt8WeightConfig"),
        gpu_note="for 16 tokens or fewer, eager multiplies in float32, and compiling may fail; w8a8 does neither",
    ),
    "float8wo": _by_torchao(
        summary="torchao float8 weights",
        recipe=lambda target: torchao.config("Float8WeightOnlyConfig"),
        gpu_note=f"{_NO_KERNEL}; `fp8` has one",
        min_capability=FP8_CAPABILITY,
    ),
    "float8dq": _by_torchao(
        summary="torchao float8 weights, dynamic float8 activations",
        quantizes_activations=True,
        recipe=lambda target: torchao.config(
            "Float8DynamicActivationFloat8WeightConfig", granularity=torchao.config("PerRow", version=1)
        ),
        cpu_loads=(),
        min_capability=FP8_CAPABILITY,
        needs_bfloat16_on_gpu=True,
    ),
    "awq": _packed_int4(summary="AWQ int4 weights", recipe=recipes.awq, has_zero_points=True, is_main=True),
    "gptq": _packed_int4(summary="GPTQ int4 weights", recipe=recipes.gptq),
    "imatrix": _packed_int4(summary="int4 weights, rounded by the importance of each input", recipe=recipes.imatrix),
    "autoround": _packed_int4(summary="AutoRound int4 weights", recipe=recipes.autoround),
    "w4a16": _packed_int4(summary="int4 weights rounded to nearest", recipe=recipes.w4a16, is_calibrated=False),
    # Its recipe is the smallest that the search could choose, which stands in until it has.
    AUTO: _packed_int4(summary="mixed precision", recipe=recipes.gptq, is_searched=True),
    "w8a16": Method(
        summary="int8 weights rounded to nearest",
        library="llmcompressor",
        bits=8,
        recipe=lambda target: recipes.rounded(recipes.W8A16, target),
        cpu_loads=(),
        packs_in_int32=True,
    ),
    "w8a8": _with_activations(
        summary="int8 weights, dynamic int8 activations",
        recipe=recipes.w8a8,
        overflows_without_vnni=True,
    ),
    "smoothquant": _with_activations(
        summary="SmoothQuant and GPTQ int8 weights, dynamic int8 activations",
        recipe=recipes.smoothquant,
        is_calibrated=True,
        overflows_without_vnni=True,
    ),
    "fp8": _with_activations(
        summary="FP8 weights, dynamic FP8 activations",
        recipe=lambda target: recipes.preset("FP8_DYNAMIC", target),
        gpu_loads=("checkpoint", "on-the-fly"),
        weight_only_below=FP8_CAPABILITY,
        online_quantization="fp8_per_channel",
        cpu_note="a CPU emulates FP8, which can take hours beyond the forecast; `w8a8` is the 8-bit scheme for a CPU",
    ),
    "fp8-block": _with_activations(
        summary="FP8 weights in blocks of 128 by 128, dynamic FP8 activations",
        recipe=lambda target: recipes.preset("FP8_BLOCK", target),
        fixed_group_size=128,
        needs_amx_on_cpu=True,
        weight_only_below=FP8_CAPABILITY,
    ),
    "nvfp4": _with_activations(
        summary="GPTQ NVFP4 weights, NVFP4 activations",
        bits=4.5,
        recipe=lambda target: recipes.calibrated_preset("NVFP4", target),
        cpu_loads=(),
        fixed_group_size=16,
        is_calibrated=True,
        weight_only_below=FP4_CAPABILITY,
    ),
    "mxfp4": _with_activations(
        summary="GPTQ MXFP4 weights, MXFP4 activations",
        bits=4.25,
        recipe=lambda target: recipes.calibrated_preset("MXFP4", target),
        is_calibrated=True,
        cpu_loads=(),
        fixed_group_size=32,
        min_capability=(8, 0),
        weight_only_below=FP4_CAPABILITY,
    ),
    "bnb-nf4": Method(
        summary="bitsandbytes NF4 weights",
        is_main=True,
        library="bitsandbytes",
        bits=4.5,
        recipe=bitsandbytes.nf4,
        online_quantization="bitsandbytes",
        cpu_loads=EITHER,
        gpu_loads=EITHER,
    ),
    "bnb-int8": Method(
        summary="bitsandbytes LLM.int8",
        library="bitsandbytes",
        bits=8,
        quantizes_activations=True,
        recipe=lambda target: {"load_in_8bit": True},
    ),
}
ALIASES = {"float8": "float8dq", "nf4": "bnb-nf4", "auto-round": "autoround", "block-fp8": "fp8-block"}
KV_FP8 = "kv-fp8"


def split_name(name: str) -> tuple[str, int | None]:
    """Splits a scheme's name into its method and group size: `awq-128` is `awq` with a group size of 128."""
    sized = re.fullmatch(r"(.+)-(\d{1,6})", name)
    if sized and sized[1] in CATALOGUE:
        return sized[1], int(sized[2])
    return ALIASES.get(name, name), None


def method_of(weights: Weights) -> Method | None:
    """The catalogue's entry. There is none for the model as it is, or for a checkpoint or recipe of the user's own."""
    return CATALOGUE.get(weights.method or "")


def method_like(weights: Weights) -> Method | None:
    """The catalogue's entry or, for a user's config, the most demanding of those whose classes the config holds."""
    if listed := method_of(weights):
        return listed
    types = {part.config.get("_type") for part in weights.parts}
    on_gpu = recipes.Target(on_gpu=True, dtype=weights.dtype, group_size=None, ignore=[])
    of_torchao = [method for method in CATALOGUE.values() if method.library == "torchao"]
    alike = [method for method in of_torchao if method.recipe(on_gpu)["_type"] in types]
    return max(
        alike,
        key=lambda method: (method.min_capability, not method.cpu_loads, method.quantizes_activations),
        default=None,
    )


def library_of(weights: Weights) -> Library:
    """The library in whose format the weights are served. The base class stands for any that vLLM reads by itself."""
    return LIBRARIES.get(weights.stored_format or "", Library())


def quantized_linears(scheme: Scheme) -> list[Linear]:
    return library_of(scheme.weights).quantized_linears(scheme)
