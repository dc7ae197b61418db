"""Estimates of memory from a config. They decide what is tried; a report shows only what was measured."""

import math

from quantstudy.config.study import Study
from quantstudy.config.workloads import searched_workloads
from quantstudy.hardware import Machine
from quantstudy.models.quant_config import bits_of, group_size_of
from quantstudy.planning.lengths import model_length, most_requests
from quantstudy.planning.sharding import quantized_linears
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import GB

STUDY_BYTES = int(1.8 * GB)  # the notebooks' kernels, the launcher's imports and lm-eval
_FORKED_SERVER_BYTES = int(0.55 * GB)
_IMPORT_BYTES = int(1.3 * GB)  # more for a server that cannot share the launcher's
_COMPILER_BYTES = int(0.4 * GB)
_QUANTIZER_BYTES = int(1.5 * GB)
_GPU_WORKSPACE_BYTES = int(1.5 * GB)  # CUDA's context, activations and graphs
_REPACKING = 1.25  # a CPU kernel holds a layer twice while repacking it, and the allocator keeps what is freed
_CPU_BLOCK_TOKENS = 128
_SCORED_AT_ONCE, _USUAL_ITEM_TOKENS = 8, 1024
_GROUP_SCALE_BITS = 20  # a 16-bit scale and a 4-bit zero point
_TORCHAO_SCALE_BITS = 32  # its zero point has 16 bits too
_UNKNOWN_BITS = 4  # hopeful, so that a scheme of unknown size is tried


def _dtype_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def unquantized_bytes(scheme: Scheme) -> int:
    return scheme.source.shape.parameters * _dtype_bytes(scheme.weights.dtype)


def weight_bytes(scheme: Scheme) -> int:
    given = scheme.source.quantization
    if given and scheme.source.weight_file_bytes:
        return scheme.source.weight_file_bytes
    bits, group_size = (
        (bits_of(given), group_size_of(given)) if given else (scheme.weights.bits, scheme.weights.group_size)
    )
    scale_bits = _TORCHAO_SCALE_BITS if scheme.weights.library == "torchao" else _GROUP_SCALE_BITS
    bits = (bits or _UNKNOWN_BITS) + (scale_bits / group_size if group_size else 0)
    tile = scheme.weights.packing.tile_width
    linears = quantized_linears(scheme)
    stored = sum(math.ceil(linear.inputs / tile) * tile * linear.outputs * linear.count for linear in linears)
    replaced = sum(linear.parameters for linear in linears) * _dtype_bytes(scheme.weights.dtype)
    return int(unquantized_bytes(scheme) - replaced + stored * bits / 8)


def load_peak_bytes(scheme: Scheme) -> int:
    """torchao on the fly first allocates the whole unquantized model. The others quantize or load a layer at a time."""
    return (
        unquantized_bytes(scheme)
        if (scheme.weights.library, scheme.weights.load) == ("torchao", "on-the-fly")
        else weight_bytes(scheme)
    )


def kv_bytes(scheme: Scheme, tokens: int) -> int:
    value_bytes = 1 if scheme.server.kv_cache_dtype.startswith(("fp8", "int8")) else _dtype_bytes(scheme.weights.dtype)
    return scheme.source.shape.kv_values_per_token * value_bytes * tokens


def cpu_kv_bytes(scheme: Scheme, study: Study) -> int:
    """Room for the busiest workload, so that no request is pre-empted. Left alone, vLLM takes much of the memory."""

    def blocks(tokens: int) -> int:
        return math.ceil(tokens / _CPU_BLOCK_TOKENS)

    length = int(scheme.server.engine_args.get("max_model_len") or model_length(study, scheme.source.shape))
    loads = [each.concurrency * blocks(each.total_tokens) for each in study.swept]
    loads += [most_requests(study, False) * blocks(each.total_tokens) for each in searched_workloads(study.swept)]
    scoring = _SCORED_AT_ONCE * blocks(min(length, _USUAL_ITEM_TOKENS)) if study.tasks else 0
    needed = max([2 * blocks(length), scoring, *loads])
    return kv_bytes(scheme, (needed + 2) * _CPU_BLOCK_TOKENS)


def cpu_server_bytes(scheme: Scheme, mode: str, study: Study) -> int:
    own_imports = _IMPORT_BYTES * scheme.devices if scheme.server.env or scheme.devices > 1 else 0
    processes = _FORKED_SERVER_BYTES + own_imports + (_COMPILER_BYTES if mode == "compiled" else 0)
    return int(processes + _REPACKING * load_peak_bytes(scheme) + cpu_kv_bytes(scheme, study))


def quantizer_bytes(scheme: Scheme) -> int:
    """Main memory while writing the checkpoint."""
    if not scheme.needs_quantizing:
        return 0
    if scheme.weights.library != "llmcompressor":
        return _QUANTIZER_BYTES + weight_bytes(scheme)
    return (
        _QUANTIZER_BYTES
        + scheme.source.shape.parameters * _dtype_bytes(scheme.weights.working_dtype)
        + weight_bytes(scheme)
    )


def usable_bytes(study: Study, machine: Machine) -> int:
    """Main memory for servers and quantizing."""
    return int(min(machine.free_memory_bytes, (study.memory_gb or math.inf) * GB)) - STUDY_BYTES


def gpu_bytes(scheme: Scheme, machine: Machine) -> int:
    return min(gpu.memory_bytes for gpu in machine.gpus[: scheme.devices]) * scheme.devices


def gpu_utilization(scheme: Scheme, study: Study) -> float:
    return scheme.server.engine_args.get("gpu_memory_utilization", study.gpu_memory_utilization)


def gpu_kv_tokens(scheme: Scheme, study: Study, machine: Machine) -> int:
    spare = gpu_bytes(scheme, machine) * gpu_utilization(scheme, study) - weight_bytes(scheme)
    return int((spare - _GPU_WORKSPACE_BYTES * scheme.devices) / kv_bytes(scheme, 1))


def fits_on_gpus(scheme: Scheme, study: Study, machine: Machine) -> bool:
    if scheme.server.engine_args.get("cpu_offload_gb"):
        return True  # only vLLM knows how much will stay on the GPU
    loads = load_peak_bytes(scheme) + _GPU_WORKSPACE_BYTES * scheme.devices <= gpu_bytes(scheme, machine)
    return loads and gpu_kv_tokens(scheme, study, machine) >= model_length(study, scheme.source.shape)
