"""A variant is planned here: its server, its limits and its notes, or why it cannot run and what would let it."""

import itertools
import json
import math
from collections import deque
from collections.abc import Iterator, Sequence

from quantstudy.config.scope import Scope
from quantstudy.config.workloads import Workload
from quantstudy.hardware import Card, Machine
from quantstudy.models.checkpoint import Checkpoint, format_of, microscaling_bits, weight_settings
from quantstudy.models.shape import dtype_bytes
from quantstudy.planning import memory
from quantstudy.planning.compatibility import check_variant
from quantstudy.planning.library_checks import LibraryChecks
from quantstudy.planning.schemes import with_change
from quantstudy.planning.servers import describe_server
from quantstudy.runs.plan import Variant
from quantstudy.schemes.catalogue import (
    FP4_CAPABILITY,
    FP8_CAPABILITY,
    library_of,
    method_like,
    method_of,
    quantized_linears,
)
from quantstudy.schemes.library import Change, Rule
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.launcher import INT8_ACTIVATIONS, int4_settings

_CHOSEN_EXPERTS = ("num_experts_per_tok", "experts_per_token", "moe_topk", "top_k_experts")


def plan_variant(
    scheme: Scheme, mode: str, baseline: Scheme, scope: Scope, libraries: LibraryChecks
) -> tuple[Scheme, Variant]:
    """Plans a scheme in one mode. The scheme comes back with what the libraries found out about it."""
    scheme, rule = check_variant(scheme, mode, scope, libraries)
    variant = Variant(
        scheme=scheme.name,
        mode=mode,
        status="skipped" if rule else "ready",
        summary=scheme.summary,
        notes=[] if rule else [*_kernel_notes(scheme, scope.machine), *_other_notes(scheme, baseline)],
        dtype=scheme.weights.dtype,
        group_size=scheme.weights.group_size,
        load=scheme.weights.load,
        devices=scheme.devices,
        weight_bytes=memory.weight_bytes(scheme),
        load_peak_bytes=memory.load_peak_bytes(scheme),
    )
    if rule:
        variant.remedy = _find_remedy(rule, scheme, mode, baseline.source, scope, libraries.for_trying())
        variant.reason = f"{rule.reason} {variant.remedy}".strip()
        return scheme, variant
    machine = scope.machine
    footprint = memory.footprint(scheme)
    length = memory.server_length(scheme, scope)
    cache = memory.gpu_cache_bytes(scheme, mode, machine) if machine.gpus else memory.cpu_cache_bytes(scheme, scope)
    variant.kv_bytes_per_token = footprint.kv_bytes_per_token
    variant.kv_cache_tokens = int(length * footprint.requests_in(cache, length))
    if machine.gpus and scope.workloads:
        busiest = max(scope.workloads, key=lambda workload: workload.concurrency * workload.tokens_in_flight)
        room = int(footprint.requests_in(cache, busiest.tokens_in_flight))
        if room < busiest.concurrency:
            share = f"{room} of the {busiest.concurrency} requests of `{busiest.name}`"
            variant.notes.append(f"its KV cache holds about {share}")
    if (card := machine.card) and not scheme.is_simulated:
        for workload in scope.workloads:
            _add_limits(variant, scheme, workload, card, cache)
    variant.server = describe_server(scheme, mode, baseline.source, scope)
    return scheme, variant


def _find_remedy(
    rule: Rule, scheme: Scheme, mode: str, model: Checkpoint, scope: Scope, libraries: LibraryChecks
) -> str:
    """Says what to do about a rule that applies. Each change that is offered has been planned, and was ready."""

    def first_that_works(options: Sequence[Change]) -> Change | None:
        waiting = deque(options)
        while waiting:
            change = waiting.popleft()
            gpus = scope.machine.gpus[:1] * change["gpus"] if "gpus" in change else scope.machine.gpus
            there = scope.model_copy(update={"machine": scope.machine.model_copy(update={"gpus": gpus})})
            changed = with_change(scheme, change, model, there)
            _, further = check_variant(changed, change.get("modes", [mode])[0], there, libraries)
            if not further:
                return change
            # One change often uncovers the need for another. Each must set a new key, so the search ends.
            steps = [step for step in itertools.chain(*further.tries) if step.keys() - change and "scheme" not in step]
            waiting += [change | step for step in steps]
        return None

    if not rule.tries:
        return rule.advice
    changes = [first_that_works(options) for options in rule.tries]
    working = dict.fromkeys(_describe(change) for change in changes if change)
    if not working:
        return f"No setting makes it run on this machine. {rule.advice}".strip()
    options = ", or ".join(working)
    return f"{options[0].upper()}{options[1:]}."


def _describe(change: Change) -> str:
    as_yaml = {key: json.dumps(value).replace('"', "") for key, value in change.items()}
    settings = [f"`{key}: {value}`" for key, value in as_yaml.items() if key not in ("scheme", "gpus")]
    parts = []
    if "gpus" in change:
        parts.append(f"use {change['gpus']} such GPUs")
    if "scheme" in change:
        parts.append(f"use the scheme `{change['scheme']}`")
    if settings:
        parts.append(f"{'with' if parts else 'set'} {' and '.join(settings)}")
    return " ".join(parts)


def _kernel_notes(scheme: Scheme, machine: Machine) -> Iterator[str]:
    """Says where this machine runs the scheme otherwise than its label suggests."""
    weights = scheme.weights
    library = library_of(weights)
    method = method_like(weights)
    if machine.gpus and machine.capability < _native_from(scheme):
        kind = "FP8" if _native_from(scheme) == FP8_CAPABILITY else "FP4"
        yield f"weight-only: this GPU has no {kind} arithmetic, so activations stay in 16 bits"
    if weights.packing.in_int32 and machine.has_only_avx2:
        yield "vLLM's int4 kernel needs AVX-512, so here quantstudy's plugin puts PyTorch's in its place"
    if weights.packing.in_int32 and machine.lacks_amx and library.quantizes_experts(scheme):
        yield "vLLM's int4 experts need AMX, so here quantstudy's plugin runs them on PyTorch's int4 kernel"
    if weights.packing.in_int32 and machine.has_amx:
        if (int4_settings(machine) | scheme.settings.env)[INT8_ACTIVATIONS] != "0":
            yield "its 4-bit layers round their activations to int8"
        elif library.quantizes_experts(scheme):
            yield "with AMX, vLLM's int4 experts always round their activations to int8"
    if machine.lacks_vnni and (scheme.source.quantization or {}).get("format") == "int-quantized":
        yield "this processor has no VNNI, so vLLM's int8 sums can overflow, which costs accuracy"
    has_int8_head = scheme.entry and scheme.entry.head == "int8"
    has_int8_layers = has_int8_head or (weights.search and "w8a8" in weights.search.choice)
    if machine.lacks_vnni and (has_int8_layers or (method and method.overflows_without_vnni)):
        yield "this processor has no VNNI, so int8 weights keep to 7 bits, or vLLM's sums would overflow"
    yield from library.notes(scheme, machine)
    if method and (note := method.gpu_note if machine.gpus else method.cpu_note):
        yield note
    if machine.gpus and scheme.settings.has_fp8_kv_cache and machine.capability[0] in (8, 12):
        yield "on this GPU an FP8 KV cache also changes the attention kernel"


def _native_from(scheme: Scheme) -> tuple[int, int]:
    """The capability from which a GPU computes in the scheme's own format. Older ones run it weight-only."""
    if given := scheme.source.quantization:
        if microscaling_bits(given) and format_of(given) != "mxfp4":  # that one never quantizes activations
            return FP4_CAPABILITY
        has_float_weights = any(settings.get("type") == "float" for settings in weight_settings(given))
        if has_float_weights or "fp8" in f"{format_of(given)} {given.get('quantization')}".lower():
            return FP8_CAPABILITY
    method = method_of(scheme.weights)
    return (method and method.weight_only_below) or (0, 0)


def _other_notes(scheme: Scheme, baseline: Scheme) -> Iterator[str]:
    weights = scheme.weights
    if (kv_cache_dtype := memory.footprint(scheme).kv_cache_dtype) != scheme.settings.kv_cache_dtype:
        yield f"the checkpoint's own config makes the KV cache {kv_cache_dtype}"
    if scheme.prompts_skip_quantized_cache:
        yield "its attention does not read the quantized KV cache for a prompt, so only generated answers judge it"
    if weights.search and weights.awaits_search and not weights.search.bits:
        yield "its size is the least that the search could choose"
    if scheme.source.dtype not in (None, weights.dtype):
        yield f"saved in {scheme.source.dtype}, served in {weights.dtype}"
    shapes = [scheme.source.shape, baseline.source.shape]
    if len({(shape.layers, shape.hidden_size, shape.vocabulary) for shape in shapes}) > 1:
        yield "its shape differs from the baseline's, whose tokenizer it is scored with: is it the same model?"


def _add_limits(variant: Variant, scheme: Scheme, workload: Workload, card: Card, cache_bytes: int) -> None:
    """Gives the variant the limits that a card's bandwidth and arithmetic set, and notes the aims that lie beyond them.

    Attention's arithmetic, communication and all overheads count as nothing, so these are no predictions.
    """
    name, slo = workload.name, workload.slo
    stages = scheme.settings.pipeline_parallel
    footprint = memory.footprint(scheme)
    may_be_short_or_cached = workload.prompts or (workload.trace and workload.prefix_cache)
    new_tokens = 1 if may_be_short_or_cached else workload.mean_input_tokens - workload.prefix_tokens
    context = new_tokens + workload.mean_output_tokens / 2  # what a request shares with no other, halfway through
    token_seconds = _arithmetic_seconds(scheme, card)

    def step_seconds(requests: float) -> float:
        """A step makes a token for each request: every weight is read once, and each request's keys and values."""
        read_bytes = _weight_bytes_read(scheme) / scheme.settings.tensor_parallel
        read_bytes += requests * context * footprint.kv_bytes_per_token * stages
        return max(read_bytes / (card.gigabytes_per_second * 1e9), requests * token_seconds)

    # At a rate, a token comes soonest with one request running, and the output is greatest with a full KV cache.
    sent = math.inf if workload.rate else workload.concurrency
    running = max(1, min(sent, footprint.requests_in(cache_bytes, math.ceil(context))))
    by_arithmetic = workload.mean_output_tokens / ((new_tokens + workload.mean_output_tokens) * token_seconds)
    variant.least_tpot_ms[name] = 1000 * step_seconds(1 if workload.rate else running)
    variant.most_tokens_per_second[name] = stages * min(running / step_seconds(running), by_arithmetic)
    aims = [("TPOT", slo.tpot_ms, step_seconds(1)), ("TTFT", slo.ttft_ms, new_tokens * token_seconds)] if slo else []
    for metric, most_ms, seconds in aims:
        if most_ms and 1000 * seconds > most_ms:
            limit = f"a {metric} of {1000 * seconds:.3g} ms"
            variant.notes.append(f"the SLO of `{name}` is out of reach: this card's limit is {limit}")
    most_rate = variant.most_tokens_per_second[name] / workload.mean_output_tokens
    if workload.rate and workload.rate > most_rate:
        variant.notes.append(
            f"the rate of `{name}` is out of one server's reach: its limit is {most_rate:.3g} requests/s"
        )


def _weight_bytes_read(scheme: Scheme) -> float:
    """A step reads all weights but the towers, the input embeddings, and the experts that a token passes by."""
    shape = scheme.source.shape
    value_bytes = dtype_bytes(scheme.weights.dtype)
    tables = memory.table_bytes(scheme)
    other_bytes = shape.other_parameters * value_bytes
    tower_bytes = shape.tower_parameters * value_bytes
    linear_bytes = memory.weight_bytes(scheme) - other_bytes - tower_bytes - sum(tables.values())
    active_share = _active_parameters(scheme.source) / sum(linear.parameters for linear in shape.linears)
    return linear_bytes * active_share + other_bytes + (tables["head"] or tables["embeddings"])


def _active_parameters(model: Checkpoint) -> int:
    """The parameters of the linear layers that one token passes through."""
    config = model.config | (model.config.get("text_config") or {})
    chosen = next((config[name] for name in _CHOSEN_EXPERTS if isinstance(config.get(name), int)), 1)
    active = 0
    for linear in model.shape.linears:
        matrices = min(linear.count, chosen * len(linear.names)) if linear.is_expert else linear.count
        active += linear.inputs * linear.outputs * matrices
    return active


def _arithmetic_seconds(scheme: Scheme, card: Card) -> float:
    """The time to multiply one token through the model, at the card's peak for the narrowest type that it may use."""
    method = method_of(scheme.weights)
    may_quantize_activations = quantized_linears(scheme) and (not method or method.quantizes_activations)
    bits = (scheme.weights.stored_bits or 4) if may_quantize_activations else 16
    teraflops = max(peak for width, peak in card.teraflops.items() if width >= min(16, int(bits)))
    return 2 * _active_parameters(scheme.source) / (teraflops * 1e12 * scheme.settings.tensor_parallel)
