"""Estimates of the context and the memory that a variant needs. They decide what is tried, and no report shows them."""

import math
import statistics

from quantstudy.accuracy import mode_check
from quantstudy.config.scope import Scope
from quantstudy.config.workloads import searched_workloads
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import microscaling_bits
from quantstudy.models.shape import Footprint, Linear, Table, dtype_bytes
from quantstudy.schemes.catalogue import library_of, quantized_linears
from quantstudy.schemes.recipes import TABLE_NAMES
from quantstudy.schemes.scheme import Scheme, Weights
from quantstudy.schemes.search import SENSITIVITY_BATCH_TOKENS
from quantstudy.units import GB

_SCORING_EXTRA = 1  # the server must be left room to generate a token
BUILTIN_CONTEXT = 512  # its longest paragraph is 120 words
_TASK_CONTEXT = 4096
_CPU_CONCURRENCY = 32
STUDY_BYTES = int(1.8 * GB)  # the notebooks' kernels, the launcher's imports and lm-eval
_FORKED_SERVER_BYTES = int(0.55 * GB)
_IMPORT_BYTES = int(1.3 * GB)  # more for a server that cannot share the launcher's
_COMPILER_BYTES = int(0.4 * GB)
_QUANTIZER_BYTES = int(1.5 * GB)
_GPU_RUNTIME_BYTES = int(0.45 * GB)  # what CUDA and NCCL hold outside PyTorch
_GRAPH_BYTES = GB  # vLLM sets 0.5 to 2 GiB aside
_SAMPLER_BYTES_PER_LOGIT = 14  # a few copies in float32; docs/planning.md says how it was fitted
_REPACKING = 1.25  # a CPU kernel holds a layer twice while repacking it, and the allocator keeps what is freed
_LOGIT_BYTES = 16  # while a search scores: the logits in float32, their softmax, its gradient and one error
_GPTQ_COPIES = 5
_SCORED_AT_ONCE = 8
_USUAL_ITEM_TOKENS = 1024
_UNKNOWN_BITS = 4  # hopeful, so that a scheme of unknown size is tried


def scoring_context(scope: Scope, context: int | None) -> int:
    """How many tokens a model sees at once in accuracy tasks, if its servers take at most `context`."""
    if not scope.tasks:
        return 0
    usual = BUILTIN_CONTEXT if all(task.is_builtin or task.is_requests for task in scope.tasks) else _TASK_CONTEXT
    wanted = scope.study.context_length or usual
    return min(wanted, context - _SCORING_EXTRA) if context else wanted


def server_length(scheme: Scheme, scope: Scope) -> int:
    """The `max_model_len` of the scheme's servers: the longest request of any task, workload or check."""
    requests = [(task.input_tokens or 0) + 2 * (task.max_gen_tokens or 0) for task in scope.tasks if task.is_requests]
    scoring = max([scoring_context(scope, scheme.context), *requests]) + max(_SCORING_EXTRA, scheme.thinking_tokens)
    untimed = min(max(scoring, mode_check.CONTEXT), scheme.context or scoring + mode_check.CONTEXT)
    return scheme.settings.max_model_len or max([untimed, *(workload.total_tokens for workload in scope.workloads)])


def default_max_num_seqs(machine: Machine) -> int:
    """How many requests vLLM runs at once if it is not told. tests/real holds this against vLLM."""
    if not machine.gpus:
        return 128
    gpu = machine.gpus[0]
    is_large = gpu.memory_bytes >= 70 * 2**30 and "a100" not in gpu.name.lower()
    return 1024 if is_large else 256


def caches_prefixes(scope: Scope) -> bool:
    return any(workload.uses_prefix_cache for workload in scope.workloads)


def busiest_load(scope: Scope) -> int:
    """The most requests that any workload has in flight."""
    return max((workload.concurrency for workload in scope.workloads), default=1)


def search_concurrency(scope: Scope) -> int:
    """The most requests with which a search fills a server. On a GPU it is all that vLLM would run."""
    return max(default_max_num_seqs(scope.machine) if scope.machine.gpus else _CPU_CONCURRENCY, busiest_load(scope))


def weight_bytes(scheme: Scheme) -> int:
    """The size of the weights as they are served, with their scales and padding."""
    if scheme.source.quantization and scheme.source.weight_file_bytes:
        return scheme.source.weight_file_bytes
    weights = scheme.weights
    if (search := weights.search) and search.units and weights.awaits_search:
        return search.size or search.bytes_at(search.bits or search.point(search.smallest).bits)
    if (by_bits := weights.reach.parameters_by_bits) is not None:
        saved = sum(count * (dtype_bytes(weights.dtype) - bits / 8) for bits, count in by_bits.items())
        return int(weights.unquantized_bytes - saved)
    tile = 1 if weights.reach.bits else weights.packing.tile_width  # torchao's own figure has the padding
    shape = scheme.source.shape
    size: float = weights.unquantized_bytes - shape.embedding_parameters * dtype_bytes(weights.dtype)
    size += sum(table_bytes(scheme).values())
    for linear in quantized_linears(scheme):
        stored_values = math.ceil(linear.inputs / tile) * tile * linear.outputs * linear.count
        size += stored_values * _bits_with_scales(weights, linear) / 8 - linear.parameters * dtype_bytes(weights.dtype)
    return int(size)


def table_bytes(scheme: Scheme) -> dict[Table, float]:
    """The size of the embeddings, and that of the head, which is 0 if it is tied to them."""
    weights, shape = scheme.weights, scheme.source.shape
    bits = {table: (weights.reach.bits or {}).get(table) for table in TABLE_NAMES}
    plain_bytes = dtype_bytes(weights.dtype)
    if shape.is_tied and not weights.is_rotated and not any(bits.values()):
        return {"embeddings": shape.embedding_parameters * plain_bytes, "head": 0}
    parameters = shape.embedding_parameters if shape.is_tied else shape.embedding_parameters / 2
    return {table: parameters * (bits[table] or 8 * plain_bytes) / 8 for table in bits}


def _bits_with_scales(weights: Weights, linear: Linear) -> float:
    """The bits of one quantized weight, with its share of its group's scale and zero point."""
    if weights.reach.bits:
        return statistics.mean(weights.reach.bits[name] for name in linear.names)
    if bits := microscaling_bits(weights.source.quantization or {}):
        return bits
    bits = weights.stored_bits or _UNKNOWN_BITS
    if not weights.stored_group_size:
        return bits
    return bits + library_of(weights).scale_bits / weights.stored_group_size


def load_peak_bytes(scheme: Scheme) -> int:
    """The most memory that the weights take while a server loads them. Most libraries load a layer at a time."""
    return library_of(scheme.weights).load_peak_bytes(scheme) or weight_bytes(scheme)


def footprint(scheme: Scheme) -> Footprint:
    """What one device holds, for a scheme whose server vLLM has accepted."""
    assert scheme.footprint
    return scheme.footprint


def cpu_cache_bytes(scheme: Scheme, scope: Scope) -> int:
    """The size of a CPU worker's KV cache: room for the busiest workload, so that no request is pre-empted."""
    if (gibibytes := scheme.settings.env.get("VLLM_CPU_KVCACHE_SPACE", "")).isdigit():  # which wins over the flag
        return int(gibibytes) * 2**30
    if scheme.settings.kv_cache_bytes:
        return scheme.settings.kv_cache_bytes
    held = footprint(scheme)
    length = server_length(scheme, scope)
    loads = [workload.concurrency * held.request_bytes(workload.tokens_in_flight) for workload in scope.workloads]
    for workload in searched_workloads(scope.workloads):
        loads.append(search_concurrency(scope) * held.request_bytes(workload.tokens_in_flight))
    for workload in scope.workloads:
        if workload.uses_prefix_cache:  # so that no prefix is evicted before its next use
            loads.append(2 * (workload.prefixes + workload.concurrency) * held.request_bytes(workload.tokens_in_flight))
    scoring = _SCORED_AT_ONCE * held.request_bytes(min(length, _USUAL_ITEM_TOKENS)) if scope.tasks else 0
    return max([2 * held.request_bytes(length), scoring, *loads]) + 2 * held.block_bytes


def cpu_server_bytes(scheme: Scheme, mode: str, scope: Scope) -> int:
    """The main memory that one server takes on a CPU: its processes, weights and KV cache."""
    processes = _FORKED_SERVER_BYTES
    if scheme.settings.env or scheme.devices > 1:
        processes += _IMPORT_BYTES * scheme.devices
    if mode == "compiled":
        processes += _COMPILER_BYTES
    on_each = cpu_cache_bytes(scheme, scope) + _draft_and_lora_bytes(scheme)
    return int(processes + _REPACKING * load_peak_bytes(scheme) + on_each * scheme.devices)


def _draft_and_lora_bytes(scheme: Scheme) -> float:
    """What each device holds for a draft model, and for the LoRA slots, which vLLM allocates at its start."""
    held = footprint(scheme)
    degree = scheme.settings.tensor_parallel
    widths = sum(sum(linear.shard(degree)) * linear.count for linear in scheme.source.shape.linears)
    lora = held.lora_ranks * widths * dtype_bytes(scheme.weights.dtype)
    return held.draft_bytes + lora / scheme.settings.pipeline_parallel


def quantizer_bytes(scheme: Scheme) -> int:
    """The main memory that writing the scheme's checkpoint takes."""
    if not scheme.needs_quantizing:
        return 0
    return _QUANTIZER_BYTES + library_of(scheme.weights).working_bytes(scheme.weights) + weight_bytes(scheme)


def search_bytes(scheme: Scheme, machine: Machine) -> tuple[int, int]:
    """What scoring the units and then quantizing them takes of main memory, and of one GPU if there is any."""
    weights, shape = scheme.weights, scheme.source.shape
    assert weights.search
    value_bytes = 2 if weights.working_dtype == "bfloat16" else 4
    in_blocks = sum(linear.parameters for linear in shape.linears)
    resident = shape.parameters - in_blocks + 2 * in_blocks // shape.layers
    largest = max((unit.parameters for unit in weights.search.units), default=0)
    block_outputs = sum(linear.outputs for linear in shape.linears)
    token_bytes = (shape.layers * shape.hidden_size + 6 * block_outputs) * value_bytes + _LOGIT_BYTES * shape.vocabulary
    scoring = (resident + 2 * largest) * value_bytes + SENSITIVITY_BATCH_TOKENS * token_bytes
    widest = max((linear.inputs for linear in shape.linears), default=0)
    matrices = [linear.inputs * linear.outputs for linear in shape.linears]
    matrices += [unit.parameters for unit in weights.search.units if unit.table]
    gptq = 4 * (_GPTQ_COPIES * max(matrices, default=0) + 3 * widest**2)  # in float32, with a layer's Hessians
    rotating = 3 * 8 * shape.table_parameters * weights.is_rotated  # a table in float64, on either device
    model = _QUANTIZER_BYTES + weights.unquantized_bytes
    working = max(scoring, gptq, rotating)  # on the device that computes
    return (model + rotating, working) if machine.gpus else (model + working, 0)


def usable_bytes(scope: Scope) -> int:
    """The main memory that is left for servers and quantizing."""
    return int(min(scope.machine.free_memory_bytes, (scope.study.memory_gb or math.inf) * GB)) - STUDY_BYTES


def gpu_bytes(scheme: Scheme, machine: Machine) -> int:
    """The memory of the smallest GPU that the scheme uses."""
    return min(gpu.memory_bytes for gpu in machine.gpus[: scheme.devices])


def gpu_cache_bytes(scheme: Scheme, mode: str, machine: Machine) -> int:
    """The size that the user gave a GPU's KV cache, or else what is left for it."""
    room = gpu_bytes(scheme, machine) * footprint(scheme).memory_share
    return scheme.settings.kv_cache_bytes or int(room - gpu_bytes_taken(scheme, mode))


def gpu_bytes_taken(scheme: Scheme, mode: str) -> float:
    """All that a GPU holds but its KV cache: weights, activations and graphs."""
    shape = scheme.source.shape
    held = footprint(scheme)
    value_bytes = dtype_bytes(scheme.weights.dtype)
    language_bytes = weight_bytes(scheme) - shape.tower_parameters * value_bytes
    weights = language_bytes * held.parameters / (shape.parameters - shape.tower_parameters)
    widest = max((linear.outputs for linear in shape.linears), default=0) // scheme.settings.tensor_parallel
    forward = held.step_tokens * (3 * widest + 4 * shape.hidden_size) * value_bytes
    sampler = held.most_requests * shape.vocabulary * _SAMPLER_BYTES_PER_LOGIT
    graphs = 0 if mode == "eager" else _GRAPH_BYTES
    stored = _kept_on_gpu(scheme, weights) + _draft_and_lora_bytes(scheme)
    return stored + max(forward, sampler) + graphs + _GPU_RUNTIME_BYTES


def _kept_on_gpu(scheme: Scheme, weight_bytes: float) -> float:
    """What is left of so many bytes of weights once vLLM's two kinds of offloading have moved some to main memory."""
    flags = scheme.settings.flags
    if group := flags.get("offload_group_size"):
        weight_bytes *= 1 - flags.get("offload_num_in_group", 1) / group
    return max(0, weight_bytes - flags.get("cpu_offload_gb", 0) * 2**30)


def max_num_seqs(scheme: Scheme, scope: Scope) -> int | None:
    """A limit on sequences where vLLM's own will not do: it is below a workload, or its graphs would not fit."""
    machine = scope.machine
    busiest = busiest_load(scope)
    if busiest > default_max_num_seqs(machine):
        return busiest
    held = scheme.footprint
    if not (machine.gpus and held and held.has_recurrent_state):
        return None
    room = held.blocks_in(gpu_cache_bytes(scheme, "graphs", machine)) * 9 // 10  # the size is an estimate
    return max(room, busiest) if room < default_max_num_seqs(machine) else None


def loads_on_gpus(scheme: Scheme, machine: Machine) -> bool:
    """Whether the weights fit while they are being loaded."""
    peak = _kept_on_gpu(scheme, load_peak_bytes(scheme) / scheme.devices)
    return peak + 2 * _GPU_RUNTIME_BYTES <= gpu_bytes(scheme, machine)
