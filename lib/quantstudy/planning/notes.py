"""Choices that the plan made and limits that it saw, which a reader of the results should know."""

from quantstudy.config.scope import Scope
from quantstudy.hardware import Machine
from quantstudy.models.quant_config import format_of, microscaling_bits, weight_settings
from quantstudy.planning.estimates import memory
from quantstudy.planning.estimates.layers import quantizes_experts
from quantstudy.planning.estimates.lengths import default_max_num_seqs
from quantstudy.schemes.catalogue import FP4_CAPABILITY, FP8_CAPABILITY, method_like, method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.environment import INT8_ACTIVATIONS, int4_settings
from quantstudy.units import format_bytes
from quantstudy.versions import TESTED_VLLM, untested_vllm

_NOTABLE_PADDING = 0.03


def study_notes(scope: Scope, machine: Machine, schemes: list[Scheme], skipped_reference: str | None) -> list[str]:
    notes = []
    baseline = schemes[0]
    has_fair_baseline = any(scheme.is_fair_baseline for scheme in schemes)
    schemes = [scheme for scheme in schemes if not scheme.is_fair_baseline]
    if machine.gpus and machine.capability < (8, 0) and scope.study.dtype == "auto":
        notes.append("bfloat16 needs a GPU of capability 8.0, so all variants use float16.")
    elif len({scheme.weights.dtype for scheme in schemes}) > 1:
        uses = ", ".join(f"{scheme.name} uses {scheme.weights.dtype}" for scheme in schemes)
        notes.append(f"The dtypes differ: {uses}.")
    else:
        notes.append(f"All {'other ' if has_fair_baseline else ''}variants use {baseline.weights.dtype}.")
    if has_fair_baseline:
        notes.insert(
            0,
            f"This processor emulates {baseline.weights.dtype}, so the unquantized model also competes in float32. "
            "`fair_baseline: false` leaves that out.",
        )
    if not machine.gpus and not machine.has_native_bfloat16 and baseline.weights.dtype == "bfloat16":
        notes.append("This processor emulates bfloat16, so its speeds say little about one that has it built in.")
    if machine.has_amx and any(scheme.weights.packing.in_int32 for scheme in schemes):
        notes.append(
            f"With AMX, vLLM can round the activations of 4-bit checkpoints to int8. That is off unless `env` sets "
            f"{INT8_ACTIVATIONS} to 1."
        )
    if len({gpu.name for gpu in machine.gpus}) > 1:
        notes.append("The GPUs are not all alike. Choose like ones with `devices`.")
    if machine.gpus and any(scheme.weights.library == "torchao" and "compiled" in scheme.modes for scheme in schemes):
        notes.append("torchao turns on more of Inductor's tuning for its own compiled variants, as it does in service.")
    shape = baseline.source.shape
    if shape.is_multimodal and not baseline.settings.serves_other_media:
        tower = format_bytes(2 * shape.tower_parameters)
        notes.append(f"Only the language model is served, so {tower} of the weights, for other media, are not loaded.")
    if baseline.footprint and baseline.footprint.kv_layers < shape.layers:
        notes.append(f"{baseline.footprint.kv_layers} of the model's {shape.layers} layers have a KV cache.")
    if baseline.thinking_tokens:
        notes.append(
            f"The model thinks before it answers, so a generated answer gets {baseline.thinking_tokens:,} more tokens, "
            "and is judged without its thinking. `chat_template_kwargs: {enable_thinking: false}` may turn that off."
        )
    if baseline.source.hub_problem and baseline.source.missing_files():
        notes.append(baseline.source.hub_problem)
    if baseline.source.quantization:
        notes.append(f"The model is quantized already ({baseline.summary}), and the baseline is that, as it is.")
    if scope.study.race and any(scheme.modes == ["compiled"] for scheme in schemes):
        notes.append("A race scores a scheme in its first mode, so one that has no other is compiled. Add `eager`.")
    if version := untested_vllm():
        notes.append(
            f"vLLM {version} is untested: quantstudy has run on {' and '.join(TESTED_VLLM)}. If it lacks a hook, the "
            "study goes on, and the report says what was not proved."
        )
    if machine.gpus and machine.capability >= (9, 0) and not machine.has_cuda_toolkit:
        notes.append(
            "There is no nvcc of 12.9 or newer, so vLLM is kept from kernels that need it, which may be faster."
        )
    if skipped_reference:
        notes.append(
            f"`{skipped_reference}` is skipped, so there will be no ratios. Name another scheme as `reference`."
        )
    return notes


def scheme_notes(scheme: Scheme, mode: str, baseline: Scheme, scope: Scope, machine: Machine) -> list[str]:
    notes = list(scheme.notes)
    weights = scheme.weights
    shape = scheme.source.shape
    if machine.gpus and machine.capability < _native_from(scheme):
        kind = "FP8" if _native_from(scheme) == FP8_CAPABILITY else "FP4"
        notes.append(f"weight-only: this GPU has no {kind} arithmetic, so activations stay in 16 bits")
    footprint = memory.footprint(scheme)
    if footprint.kv_cache_dtype != scheme.settings.kv_cache_dtype:
        notes.append(f"the checkpoint's own config makes the KV cache {footprint.kv_cache_dtype}")
    if weights.packing.in_int32 and machine.has_only_avx2:
        notes.append("vLLM's int4 kernel needs AVX-512, so here quantstudy's plugin puts PyTorch's in its place")
    if weights.packing.in_int32 and machine.lacks_amx and quantizes_experts(scheme):
        notes.append("vLLM's int4 experts need AMX, so here quantstudy's plugin runs them on PyTorch's int4 kernel")
    if weights.packing.in_int32 and machine.has_amx:
        if (int4_settings(machine) | scheme.settings.env)[INT8_ACTIVATIONS] != "0":
            notes.append("its 4-bit layers round their activations to int8")
        elif quantizes_experts(scheme):
            notes.append("with AMX, vLLM's int4 experts always round their activations to int8")
    if (padding := memory.padding_share(scheme)) > _NOTABLE_PADDING:
        tile = weights.packing.tile_width
        notes.append(f"its kernel pads each layer's width to a multiple of {tile:,}, which adds {padding:.0%} to them")
    if scheme.prompts_skip_quantized_cache:
        notes.append(
            "its attention does not read the quantized KV cache for a prompt, so only generated answers judge it"
        )
    method = method_like(weights)
    is_int8_checkpoint = (scheme.source.quantization or {}).get("format") == "int-quantized"
    if is_int8_checkpoint and machine.lacks_vnni:
        notes.append("this processor has no VNNI, so vLLM's int8 sums can overflow, which costs accuracy")
    has_int8_layers = weights.search and "w8a8" in weights.search.choice
    if (has_int8_layers or (method and method.overflows_without_vnni)) and machine.lacks_vnni:
        notes.append("this processor has no VNNI, so int8 weights keep to 7 bits, or vLLM's sums would overflow")
    if weights.is_rotated and memory.untied_parameters(scheme):
        notes.append("rotating unties the output head from the embeddings, so the model stores both")
    if weights.search and weights.awaits_search and not weights.search.bits:
        notes.append("its size is the least that the search could choose")
    if weights.library == "torchao" and shape.has_experts:
        notes.append("torchao leaves the experts, most of this model's weights, unquantized")
    if machine.gpus and method and method.gpu_note:
        notes.append(method.gpu_note)
    if not machine.gpus and method and method.cpu_note:
        notes.append(method.cpu_note)
    if machine.gpus and scheme.settings.has_fp8_kv_cache and machine.capability[0] in (8, 12):
        notes.append("on this GPU an FP8 KV cache also changes the attention kernel")
    if weights.library == "bitsandbytes" and weights.dtype != "bfloat16":
        notes.append("its layers compute in bfloat16, whatever the study's dtype")
    if scheme.source.dtype not in (None, weights.dtype):
        notes.append(f"saved in {scheme.source.dtype}, served in {weights.dtype}")
    theirs = baseline.source.shape
    if (shape.layers, shape.hidden_size, shape.vocabulary) != (theirs.layers, theirs.hidden_size, theirs.vocabulary):
        notes.append("its shape differs from the baseline's, whose tokenizer it is scored with: is it the same model?")
    limit = memory.max_num_seqs(scheme, scope, machine)
    if limit and limit < default_max_num_seqs(machine) and not scheme.settings.max_num_seqs:
        notes.append(f"it runs at most {limit} requests at once, as vLLM's default leaves no room for their state")
    if scheme.devices > 1:
        notes.append(f"on {scheme.devices} devices")
    if machine.gpus and scope.workloads:
        busiest = max(scope.workloads, key=lambda workload: workload.concurrency * workload.tokens_in_flight)
        room = int(footprint.requests_in(memory.gpu_cache_bytes(scheme, mode, machine), busiest.tokens_in_flight))
        if room < busiest.concurrency:
            notes.append(f"its KV cache holds about {room} of the {busiest.concurrency} requests of `{busiest.name}`")
    return notes


def _native_from(scheme: Scheme) -> tuple[int, int]:
    """The capability from which a GPU computes in the scheme's own format. Older ones run it weight-only."""
    given = scheme.source.quantization
    if given:
        if microscaling_bits(given) and format_of(given) != "mxfp4":  # that one never quantizes activations
            return FP4_CAPABILITY
        has_float_weights = any(settings.get("type") == "float" for settings in weight_settings(given))
        if has_float_weights or "fp8" in f"{format_of(given)} {given.get('quantization')}".lower():
            return FP8_CAPABILITY
    method = method_of(scheme.weights)
    if method and method.weight_only_below:
        return method.weight_only_below
    return (0, 0)
