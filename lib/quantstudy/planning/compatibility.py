"""Everything that can be known beforehand to stop a variant, each with its remedy."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from quantstudy.config.study import Study
from quantstudy.hardware import Machine
from quantstudy.models.quant_config import bits_of, format_of, group_size_of
from quantstudy.paths import COMMAND
from quantstudy.planning import memory
from quantstudy.planning.gpu_kernels import has_fp8_kv_cache
from quantstudy.planning.sharding import fitting_group_sizes, quantized_linears, splits_across, undivided_layer
from quantstudy.schemes.catalogue import GROUP_SIZES, method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import GB, format_bytes, format_count
from quantstudy.versions import installed_version

_PACKAGES = {  # module: what pip calls it
    "torchao": {"torchao": "torchao"},
    "llmcompressor": {"llmcompressor": "llmcompressor"},
    "bitsandbytes": {"bitsandbytes": "bitsandbytes", "vllm_bnb_plugin": "vllm-bnb-plugin"},
}
_OLDEST_GPU = (7, 5)
_UNSTABLE_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_CPU_KV_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
_CPU_INT4_TILE = 32


class Incompatibility(NamedTuple):
    reason: str
    remedy: str


def find_incompatibility(scheme: Scheme, mode: str, study: Study, machine: Machine) -> Incompatibility | None:
    """The checks are lazy, and each may rely on those before it having passed."""
    checks = [
        _in_checkpoint(scheme),
        _in_libraries(scheme),
        _on_gpu(scheme, machine) if machine.gpus else _on_cpu(scheme, machine),
        _in_parallelism(scheme),
        _in_group_size(scheme),
        _in_gpu_memory(scheme, study, machine) if machine.gpus else _in_main_memory(scheme, mode, study, machine),
        _in_loading(scheme, machine),
        _in_mode(scheme, mode, machine),
    ]
    return next((incompatibility for check in checks for incompatibility in check), None)


def _format(scheme: Scheme) -> str | None:
    given = scheme.source.quantization
    return format_of(given) if given else scheme.weights.library


def _bits(scheme: Scheme) -> float | None:
    return bits_of(scheme.source.quantization) if scheme.source.quantization else scheme.weights.bits


def _quantizes_experts(scheme: Scheme) -> bool:
    return any(linear.is_expert for linear in quantized_linears(scheme))


def _listed(values: list[int]) -> str:
    return " or ".join(map(str, values))


def _in_checkpoint(scheme: Scheme) -> Iterator[Incompatibility]:
    given = scheme.source.quantization
    if given and scheme.weights.library:
        yield Incompatibility(
            f"The model is already quantized ({format_of(given)}).",
            "Name the unquantized model as `model`, and give this one as a `checkpoint`.",
        )
    if "quantization" in scheme.server.engine_args and (given or scheme.weights.library):
        yield Incompatibility(
            "`engine_args` pass --quantization for a quantized model, causing a mismatch error or a slower kernel.",
            "Remove it: vLLM picks the kernel from the checkpoint.",
        )
    if given and format_of(given) == "awq":
        version = str(given.get("version", "gemm")).lower()
        if version != "gemm" or not given.get("zero_point", True):
            yield Incompatibility(
                f"This AutoAWQ checkpoint has version `{version}` and zero_point {given.get('zero_point', True)}, "
                "which vLLM cannot load.",
                "Remake it as a regular AWQ checkpoint with zero points (version GEMM), or use the scheme `awq`; "
                "vLLM converts it to Marlin itself.",
            )
    if given and format_of(given) == "bitsandbytes" and given.get("bnb_4bit_quant_storage", "uint8") != "uint8":
        yield Incompatibility(
            f"vLLM reads bitsandbytes weights stored as uint8, and these are {given['bnb_4bit_quant_storage']}.",
            "Use the scheme `bnb-nf4` on the unquantized model.",
        )
    is_0_32 = (installed_version("vllm") or "0.32.").startswith("0.32.")
    if _format(scheme) == "bitsandbytes" and _quantizes_experts(scheme) and (is_0_32 or _bits(scheme) == 8):
        yield Incompatibility("This vLLM cannot load experts in bitsandbytes' formats.", "Use awq, w4a16, w8a8 or fp8.")
    if scheme.weights.dtype == "float16" and scheme.source.shape.model_type in _UNSTABLE_IN_FLOAT16:
        yield Incompatibility("vLLM refuses this model in float16.", "Set `dtype` to bfloat16 or float32.")


def _in_libraries(scheme: Scheme) -> Iterator[Incompatibility]:
    needed = _PACKAGES.get(_format(scheme) or "", {})
    if missing := " ".join(package for module, package in needed.items() if not find_spec(module)):
        yield Incompatibility(
            f"It needs {missing}, which is not installed.", f"Run: {sys.executable} -m pip install {missing}"
        )


def _on_cpu(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    method = method_of(scheme.weights)
    if method and not method.cpu_loads:
        capability = "{}.{}".format(*method.min_capability)
        yield Incompatibility(
            f"vLLM has no CPU kernel for {scheme.weights.method}.", f"Use a GPU of capability {capability} or more."
        )
    if scheme.server.kv_cache_dtype not in _CPU_KV_DTYPES:
        yield Incompatibility(
            f"A CPU has no KV cache in {scheme.server.kv_cache_dtype}.", f"Use {', '.join(_CPU_KV_DTYPES)}."
        )
    if scheme.server.kv_cache_dtype != "auto" and "avx512f" not in machine.cpu_flags:
        yield Incompatibility("An FP8 KV cache on a CPU needs AVX-512.", "Use a processor that has it, or a GPU.")
    lacks_expert_kernels = (
        "avx2" in machine.cpu_flags and "amx_tile" not in machine.cpu_flags and not find_spec("zentorch")
    )
    if (
        scheme.weights.method
        and scheme.weights.library == "llmcompressor"
        and lacks_expert_kernels
        and _quantizes_experts(scheme)
    ):
        yield Incompatibility(
            "On x86-64, vLLM's kernels for quantized experts need AMX, which this processor lacks.",
            "Use a GPU or a processor with AMX, or put `experts` in `ignore`.",
        )
    if scheme.weights.packing.in_int32 and _bits(scheme) != 4:
        yield Incompatibility(
            f"vLLM's CPU kernel for packed weights takes 4 bits, not {_bits(scheme):g}.", "Use a GPU, or w8a8."
        )
    group_size = group_size_of(scheme.source.quantization or {})
    if scheme.weights.packing.in_int32 and machine.has_only_avx2 and (group_size or 0) % _CPU_INT4_TILE:
        yield Incompatibility(
            f"Without AVX-512, int4 groups must be a multiple of {_CPU_INT4_TILE}, and these are of {group_size}.",
            "Use a processor that has it, a GPU, or another checkpoint.",
        )
    if scheme.weights.packing.in_int32:
        for linear in quantized_linears(scheme):
            if any(width % _CPU_INT4_TILE for width in linear.shard(scheme.server.tensor_parallel)):
                yield Incompatibility(
                    f"vLLM's int4 kernel for CPUs needs widths that are multiples of {_CPU_INT4_TILE}, and "
                    f"{linear.name} is {linear.inputs} × {linear.outputs}.",
                    "Use an 8-bit scheme or bnb-nf4.",
                )


def _on_gpu(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    method = method_of(scheme.weights)
    has = "this one has {}.{}".format(*machine.capability)
    if scheme.devices > len(machine.gpus):
        yield Incompatibility(
            f"It needs {scheme.devices} GPUs, and the study has {len(machine.gpus)}.",
            "Lower `tensor_parallel` or `pipeline_parallel`, or add `devices`.",
        )
    if machine.capability < _OLDEST_GPU:
        yield Incompatibility(
            f"vLLM needs a GPU of capability 7.5; {has}.", "Use a newer GPU, or QUANTSTUDY_DEVICE=cpu."
        )
    if scheme.weights.dtype == "bfloat16" and machine.capability < (8, 0):
        yield Incompatibility(f"bfloat16 needs a GPU of capability 8.0; {has}.", "Set `dtype` to auto or float16.")
    if method and method.needs_bfloat16_on_gpu and scheme.weights.dtype != "bfloat16":
        remedy = "Set `dtype: bfloat16`." if machine.capability >= (8, 0) else "Use awq, gptq or w4a16 on this GPU."
        yield Incompatibility(
            f"On a GPU its packing needs bfloat16, and the study runs in {scheme.weights.dtype}.", remedy
        )
    if method and machine.capability < method.min_capability:
        needs = "{}.{}".format(*method.min_capability)
        yield Incompatibility(f"It needs a GPU of capability {needs}; {has}.", "Use fp8, which runs weight-only there.")
    if scheme.weights.dtype == "float32" and _format(scheme) in (
        "llmcompressor",
        "compressed-tensors",
        "awq",
        "gptq",
        "fp8",
    ):
        yield Incompatibility("Its GPU kernels take 16-bit activations.", "Set `dtype` to auto.")
    if method and scheme.weights.load == "on-the-fly" and machine.capability < (method.weight_only_below or (0, 0)):
        yield Incompatibility(
            f"On the fly it needs FP8 arithmetic, from capability 8.9; {has}.", "Set `load: checkpoint`."
        )
    if has_fp8_kv_cache(scheme) and machine.capability < (8, 0):
        yield Incompatibility(f"An FP8 KV cache needs a GPU of capability 8.0; {has}.", "Leave the KV cache as it is.")
    if has_fp8_kv_cache(scheme) and machine.capability < (8, 9) and not machine.can_build_kernels:
        yield Incompatibility(
            "On this GPU an FP8 KV cache needs FlashInfer, and there is no nvcc to build its kernels.",
            f"Install the CUDA toolkit, or run `{COMMAND} exec vllm download-kernels`.",
        )


def _in_parallelism(scheme: Scheme) -> Iterator[Incompatibility]:
    shape, degree = scheme.source.shape, scheme.server.tensor_parallel
    if not splits_across(shape, degree):
        degrees = [count for count in range(1, 17) if splits_across(shape, count)]
        yield Incompatibility(
            f"The model's {shape.heads} heads, {shape.kv_heads} KV heads and widths do not split {degree} ways.",
            f"Set `tensor_parallel` to {_listed(degrees)}, or use `pipeline_parallel`.",
        )
    if scheme.server.pipeline_parallel > shape.layers:
        yield Incompatibility(f"The model has only {shape.layers} layers to share out.", "Lower `pipeline_parallel`.")
    if _format(scheme) == "bitsandbytes" and scheme.weights.load != "on-the-fly" and degree > 1:
        yield Incompatibility(
            "A pre-quantized bitsandbytes checkpoint does not support tensor parallelism.",
            f"Use pipeline parallelism (`pipeline_parallel: {scheme.devices}` with `tensor_parallel: 1`), "
            "or quantize on load (`bnb-nf4` on the unquantized model).",
        )
    tile_width = scheme.weights.packing.tile_width
    if tile_width > 1 and scheme.weights.load == "checkpoint" and degree > 1:
        # The file's padding is shared out with the weights, which raises or, worse, misplaces them.
        shards = [linear.shard(degree)[0] for linear in quantized_linears(scheme) if linear.splits_inputs]
        if uneven := [width for width in shards if width % tile_width]:
            yield Incompatibility(
                f"Saved tile-packed int4 splits only into multiples of {tile_width}, not {uneven[0]}.",
                "Use `load: on-the-fly`, `pipeline_parallel`, or w4a16.",
            )


def _in_group_size(scheme: Scheme) -> Iterator[Incompatibility]:
    given, degree = scheme.source.quantization, scheme.server.tensor_parallel
    size = group_size_of(given) if given else scheme.weights.group_size
    if size is None:
        return
    sizes = [] if given else fitting_group_sizes(scheme, degree)
    remedies = [f"use a group size of {_listed(sizes)}"] if sizes else []
    if not given and size not in GROUP_SIZES:
        yield Incompatibility(f"Its kernels take no groups of {size}.", f"Use {_listed(sizes or list(GROUP_SIZES))}.")
    # A given checkpoint may have left the awkward layers alone, so it is judged only by how it is split.
    if given and undivided_layer(scheme, size, 1):
        return
    if layer := undivided_layer(scheme, size, degree):
        if layer.inputs % size:
            reason = f"A group size of {size} does not divide {layer.inputs}, the width of {layer.name}."
        else:
            shard = layer.inputs // degree
            reason = f"A shard of {layer.name}, {layer.inputs} / {degree} = {shard}, is no multiple of {size}."
            fitting = [count for count in range(1, degree) if splits_across(scheme.source.shape, count)]
            degrees = [count for count in fitting if not undivided_layer(scheme, size, count)]
            remedies.append(f"set `tensor_parallel` to {_listed(degrees)} (with `pipeline_parallel` for more GPUs)")
        remedy = ", or ".join(remedies) or f"use an 8-bit scheme, or put {layer.name} in `ignore`"
        yield Incompatibility(reason, f"{remedy[0].upper()}{remedy[1:]}.")


def _in_gpu_memory(scheme: Scheme, study: Study, machine: Machine) -> Iterator[Incompatibility]:
    if memory.fits_on_gpus(scheme, study, machine):
        return
    has = f"{format_bytes(memory.gpu_bytes(scheme, machine))} on {format_count(scheme.devices, 'GPU')}"
    if memory.fits_on_gpus(scheme.saved(), study, machine):
        peak = format_bytes(memory.load_peak_bytes(scheme))
        yield Incompatibility(
            f"On the fly, torchao first loads all {peak} unquantized, against {has}.", "Set `load: checkpoint`."
        )
    yield Incompatibility(
        f"About {format_bytes(memory.weight_bytes(scheme))} of weights leave no room for a KV cache in {has}.",
        "Use more GPUs (`tensor_parallel`), fewer bits or a smaller model.",
    )


def _in_main_memory(scheme: Scheme, mode: str, study: Study, machine: Machine) -> Iterator[Incompatibility]:
    has = min(machine.memory_bytes, (study.memory_gb or float("inf")) * GB)
    needs = memory.STUDY_BYTES + max(memory.cpu_server_bytes(scheme, mode, study), memory.quantizer_bytes(scheme))
    if needs > has:
        yield Incompatibility(
            f"With about {format_bytes(memory.weight_bytes(scheme))} of weights it needs {format_bytes(needs)} of "
            f"memory, against {format_bytes(has)}.",
            "Use a smaller model, a ready-made quantized `checkpoint`, or more memory.",
        )


def _in_loading(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    if method := method_of(scheme.weights):
        loads = method.gpu_loads if machine.gpus else method.cpu_loads
        if scheme.weights.load not in loads:
            where = "a GPU" if machine.gpus else "a CPU"
            yield Incompatibility(
                f"On {where}, {scheme.weights.method} has no `load: {scheme.weights.load}`.", f"Set `load: {loads[0]}`."
            )
        if scheme.weights.load == "on-the-fly" and scheme.weights.ignore and method.library != "torchao":
            yield Incompatibility(
                f"On the fly, {scheme.weights.method} cannot leave layers alone.", "Set `load: checkpoint`."
            )


def _in_mode(scheme: Scheme, mode: str, machine: Machine) -> Iterator[Incompatibility]:
    if mode == "graphs" and not machine.gpus:
        yield Incompatibility("CUDA graphs need an NVIDIA GPU.", "Use eager and compiled on a CPU.")
    method = method_of(scheme.weights)
    if mode == "graphs" and method and method.waits_for_gpu_uncompiled:
        yield Incompatibility("Uncompiled, its matmul waits for the GPU, which a CUDA graph cannot do.", "Use w8a8.")
    if mode != "eager" and _format(scheme) == "bitsandbytes" and _bits(scheme) == 8:
        yield Incompatibility("vLLM always runs 8-bit bitsandbytes eagerly.", "Use its eager mode, or int8wo or w8a8.")
