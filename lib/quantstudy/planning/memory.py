"""Estimates of memory from a config. They decide what is tried; a report shows only what was measured."""

import math

from quantstudy.config.study import Study
from quantstudy.config.workloads import searched_workloads
from quantstudy.hardware import Machine
from quantstudy.planning.lengths import model_length, most_requests
from quantstudy.planning.sharding import quantized_linears
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.weights import Weights
from quantstudy.units import GB

STUDY_BYTES = int(1.8 * GB)  # the notebooks' kernels, the launcher's imports and lm-eval
_FORKED_SERVER_BYTES = int(0.55 * GB)
_IMPORT_BYTES = int(1.3 * GB)  # more for a server that cannot share the launcher's
_COMPILER_BYTES = int(0.4 * GB)
_QUANTIZER_BYTES = int(1.5 * GB)
_GPU_WORKSPACE_BYTES = int(1.5 * GB)  # CUDA's context, activations and graphs
_REPACKING = 1.25  # a CPU kernel holds a layer twice while repacking it, and the allocator keeps what is freed
_CPU_BLOCK_TOKENS = 128
_SCORED_AT_ONCE = 8
_USUAL_ITEM_TOKENS = 1024
_GROUP_SCALE_BITS = 20  # a 16-bit scale and a 4-bit zero point
_TORCHAO_SCALE_BITS = 32  # its zero point has 16 bits too
_UNKNOWN_BITS = 4  # hopeful, so that a scheme of unknown size is tried


def _dtype_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def unquantized_bytes(scheme: Scheme) -> int:
    return scheme.source.shape.parameters * _dtype_bytes(scheme.weights.dtype)


def weight_bytes(scheme: Scheme) -> int:
    """The size of the weights as they are served, with their scales and padding."""
    if scheme.source.quantization and scheme.source.weight_file_bytes:
        return scheme.source.weight_file_bytes
    weights = scheme.weights
    tile = weights.packing.tile_width
    linears = quantized_linears(scheme)
    stored_values = sum(math.ceil(linear.inputs / tile) * tile * linear.outputs * linear.count for linear in linears)
    replaced_bytes = sum(linear.parameters for linear in linears) * _dtype_bytes(weights.dtype)
    return int(unquantized_bytes(scheme) - replaced_bytes + stored_values * _bits_with_scales(weights) / 8)


def _bits_with_scales(weights: Weights) -> float:
    """The bits of one quantized weight, with its share of its group's scale and zero point."""
    bits = weights.stored_bits or _UNKNOWN_BITS
    if not weights.stored_group_size:
        return bits
    scale_bits = _TORCHAO_SCALE_BITS if weights.library == "torchao" else _GROUP_SCALE_BITS
    return bits + scale_bits / weights.stored_group_size


def load_peak_bytes(scheme: Scheme) -> int:
    """The most memory that the weights take while a server loads them.

    torchao on the fly first allocates the whole unquantized model. The others quantize or load a layer at a time.
    """
    if scheme.weights.library == "torchao" and scheme.weights.load == "on-the-fly":
        return unquantized_bytes(scheme)
    return weight_bytes(scheme)


def kv_bytes(scheme: Scheme, tokens: int) -> int:
    """The size of a KV cache that holds this many tokens."""
    is_8_bit = scheme.server.kv_cache_dtype.startswith(("fp8", "int8"))
    value_bytes = 1 if is_8_bit else _dtype_bytes(scheme.weights.dtype)
    return scheme.source.shape.kv_values_per_token * value_bytes * tokens


def cpu_kv_bytes(scheme: Scheme, study: Study) -> int:
    """The size of a CPU server's KV cache: room for the busiest workload, so that no request is pre-empted."""

    def blocks(tokens: int) -> int:
        return math.ceil(tokens / _CPU_BLOCK_TOKENS)

    length = int(scheme.server.engine_args.get("max_model_len") or model_length(study, scheme.source.shape))
    loads = [workload.concurrency * blocks(workload.total_tokens) for workload in study.swept]
    for workload in searched_workloads(study.swept):
        loads.append(most_requests(study, on_gpu=False) * blocks(workload.total_tokens))
    scoring = _SCORED_AT_ONCE * blocks(min(length, _USUAL_ITEM_TOKENS)) if study.tasks else 0
    needed = max([2 * blocks(length), scoring, *loads])
    return kv_bytes(scheme, (needed + 2) * _CPU_BLOCK_TOKENS)


def cpu_server_bytes(scheme: Scheme, mode: str, study: Study) -> int:
    """The main memory that one server takes on a CPU: its processes, weights and KV cache."""
    processes = _FORKED_SERVER_BYTES
    if scheme.server.env or scheme.devices > 1:
        processes += _IMPORT_BYTES * scheme.devices
    if mode == "compiled":
        processes += _COMPILER_BYTES
    return int(processes + _REPACKING * load_peak_bytes(scheme) + cpu_kv_bytes(scheme, study))


def quantizer_bytes(scheme: Scheme) -> int:
    """The main memory that writing the scheme's checkpoint takes."""
    if not scheme.needs_quantizing:
        return 0
    if scheme.weights.library != "llmcompressor":
        return _QUANTIZER_BYTES + weight_bytes(scheme)
    working_copy = scheme.source.shape.parameters * _dtype_bytes(scheme.weights.working_dtype)
    return _QUANTIZER_BYTES + working_copy + weight_bytes(scheme)


def usable_bytes(study: Study, machine: Machine) -> int:
    """The main memory that is left for servers and quantizing."""
    return int(min(machine.free_memory_bytes, (study.memory_gb or math.inf) * GB)) - STUDY_BYTES


def gpu_bytes(scheme: Scheme, machine: Machine) -> int:
    return min(gpu.memory_bytes for gpu in machine.gpus[: scheme.devices]) * scheme.devices


def gpu_utilization(scheme: Scheme, study: Study) -> float:
    return scheme.server.engine_args.get("gpu_memory_utilization", study.gpu_memory_utilization)


def gpu_kv_tokens(scheme: Scheme, study: Study, machine: Machine) -> int:
    """How many tokens of KV cache the GPUs hold beside the weights."""
    spare = gpu_bytes(scheme, machine) * gpu_utilization(scheme, study) - weight_bytes(scheme)
    return int((spare - _GPU_WORKSPACE_BYTES * scheme.devices) / kv_bytes(scheme, 1))


def fits_on_gpus(scheme: Scheme, study: Study, machine: Machine) -> bool:
    """Whether the weights can be loaded, and then leave a KV cache for the longest request."""
    if scheme.server.engine_args.get("cpu_offload_gb"):
        return True  # only vLLM knows how much will stay on the GPU
    loads = load_peak_bytes(scheme) + _GPU_WORKSPACE_BYTES * scheme.devices <= gpu_bytes(scheme, machine)
    return loads and gpu_kv_tokens(scheme, study, machine) >= model_length(study, scheme.source.shape)
