"""Verifying that a live server runs the scheme and mode that it is labelled with."""

import json
from typing import Any

from quantstudy.models.shape import ROUTERS, VISION_PARTS, has_part, in_both_spellings, served_names, within_stack
from quantstudy.runs.records import Layer, Proof
from quantstudy.schemes.recipes import TABLE_NAMES, Recipe, exported_recipe
from quantstudy.schemes.scheme import Scheme, Weights
from quantstudy.schemes.search import group_for, is_mixed, names_tables
from quantstudy.schemes.torchao import is_by_layer
from quantstudy.serving.server import Endpoint
from quantstudy.vllm_plugin import PROOF_ROUTE


def ask_for_proof(endpoint: Endpoint) -> tuple[Proof, float]:
    """Asks the server what it runs. Returns its workers' answers as one, and the time at which it became ready."""
    answer = json.loads(endpoint.call(PROOF_ROUTE))
    workers = answer["workers"]
    shards = [Layer(**layer) for worker in workers for layer in worker["layers"]]
    merged = {
        "layers": _whole_layers(shards),
        "parameters": sum(worker["parameters"] for worker in workers),
        "weight_bytes": sum(worker["weight_bytes"] for worker in workers),
        "draft_bytes": sum(worker.get("draft_bytes", 0) for worker in workers),
        "compiled": all(worker["compiled"] for worker in workers),
        "kv_cache_tokens": answer["kv_cache_tokens"],
        "kv_cache_bytes": sum(worker.get("kv_cache_bytes") or 0 for worker in workers) or None,
        "unproved": sorted({part for worker in workers for part in worker["unproved"]}),
    }
    return Proof(**workers[0] | merged), answer["ready_at"]


def _whole_layers(shards: list[Layer]) -> list[Layer]:
    """Joins the shards that tensor parallelism makes of each layer."""
    layers: dict[str, Layer] = {}
    for shard in shards:
        if shard.name in layers:
            whole = layers[shard.name]
            whole.parameters += shard.parameters
            whole.quantized = whole.quantized and shard.quantized
        else:
            layers[shard.name] = shard
    return list(layers.values())


def find_mismatch(proof: Proof, scheme: Scheme, mode: str, on_gpu: bool) -> str | None:
    """How the server differs from its label, if it does."""
    if proof.compiled != (mode == "compiled"):
        return f"the mode is {mode}, but the model was {'' if proof.compiled else 'not '}compiled"
    has_graphs = proof.cudagraph_mode != "NONE" and (proof.graphs_captured > 0 or "mode" in proof.unproved)
    needs_graphs = mode == "graphs" or (mode == "compiled" and not scheme.compiles_without_graphs)
    if on_gpu and has_graphs != needs_graphs:
        return f"the mode is {mode}, but vLLM captured {proof.graphs_captured} CUDA graphs ({proof.cudagraph_mode})"
    if proof.dtype != scheme.weights.dtype:
        return f"{scheme.weights.dtype} was asked for, but the model runs in {proof.dtype}"
    kv_cache_dtype = scheme.settings.kv_cache_dtype
    if kv_cache_dtype != "auto" and not proof.kv_cache_dtype.startswith(kv_cache_dtype):
        return f"a KV cache in {kv_cache_dtype} was asked for, but it is {proof.kv_cache_dtype}"
    if "layers" not in proof.unproved:
        return _layer_mismatch(proof, scheme)
    if proof.is_configured_quantized != (scheme.is_quantized and not scheme.is_simulated):
        return f"vLLM's config has {'a' if proof.is_configured_quantized else 'no'} quantization"
    return None


def _layer_mismatch(proof: Proof, scheme: Scheme) -> str | None:
    quantized = [layer for layer in proof.layers if layer.quantized]
    if bool(quantized) != (scheme.is_quantized and not scheme.is_simulated):
        return f"{len(quantized)} of {len(proof.layers)} layers are quantized"
    exported = exported_recipe(scheme.source.folder) if scheme.source.quantization else None
    recipe = scheme.recipe if scheme.weights.search else exported
    if recipe and is_mixed(recipe):
        return _table_mismatch(proof, recipe) or _format_mismatch(proof, recipe)
    if (scheme.weights.method or names_tables(recipe or {})) and (
        mismatch := _table_mismatch(proof, recipe or scheme.recipe or {})
    ):
        return mismatch
    if scheme.weights.parts and (mismatch := _torchao_mismatch(proof, scheme.weights)):
        return mismatch
    is_uniform_torchao = scheme.weights.library == "torchao" and not is_by_layer(scheme.recipe or {})
    packed_as = scheme.weights.reach.function_format
    if not (scheme.weights.method or is_uniform_torchao or packed_as):  # others decide which layers to leave
        return None
    expected = _format_in(packed_as.config_group([])) if packed_as else None
    for layer in (layer for layer in quantized if expected and layer.weight_bits):
        if _served_format(layer) != expected:
            return f"{layer.name} is {_served_format(layer)}, and the function's codes are {expected}"
    ignored = in_both_spellings(scheme.weights.ignore)
    for name in scheme.weights.ignore:
        if not any(has_part(layer.name, in_both_spellings([name])) for layer in proof.layers):
            return f"`ignore` names `{name}`, which is in no layer's name (they read like {proof.layers[0].name})"
    wrong = [layer.name for layer in quantized if has_part(layer.name, ignored)]
    if wrong:
        return f"{len(wrong)} layers that were to be left alone are quantized, such as {wrong[0]}"
    may_stay = [*ignored, *ROUTERS, *VISION_PARTS, *scheme.source.shape.fixed_parts]
    plain = [layer for layer in proof.linears if not (layer.quantized or layer.is_fixed)]
    left = [layer.name for layer in plain if not has_part(layer.name, may_stay)]
    if left:
        return f"{len(left)} of {len(proof.linears)} linear layers were left unquantized, such as {left[0]}"
    return None


def _torchao_mismatch(proof: Proof, weights: Weights) -> str | None:
    """Holds each layer to the tensor that its config made of a small one while planning."""
    served = {name: within_stack(fused) for name, fused in served_names(weights.source.shape).items()}
    expected = dict.fromkeys(served.values(), "unquantized")
    expected |= {served[name]: "quantized" for part in weights.parts for name in part.layers}
    expected |= weights.reach.tensors
    wrong = []
    for layer in proof.linears:
        wanted = expected.get(within_stack(layer.name))
        found = ["quantized", layer.tensor or layer.kernel] if layer.quantized else ["unquantized"]
        if wanted and wanted not in found and not (layer.is_fixed or has_part(layer.name, VISION_PARTS)):
            wrong.append(f"{layer.name}, which is {found[-1]} and should be {wanted}")
    return f"{len(wrong)} of {len(proof.layers)} layers differ from the config, such as {wrong[0]}" if wrong else None


def _format_mismatch(proof: Proof, recipe: Recipe) -> str | None:
    """Holds each layer against a mixed recipe. vLLM gives a fused layer the format of its first part without a word."""
    wrong = []
    for layer in (layer for layer in proof.layers if not layer.table):
        served, expected = _served_format(layer), _format_in(group_for(recipe, layer.name))
        if served != expected:
            wrong.append(f"{layer.name}, which is {served} and should be {expected}")
    return f"{len(wrong)} of {len(proof.layers)} layers differ from the recipe, such as {wrong[0]}" if wrong else None


def _table_mismatch(proof: Proof, recipe: Recipe) -> str | None:
    for table, name in TABLE_NAMES.items():
        served = _served_format(next((layer for layer in proof.layers if layer.table == table), None))
        expected = _format_in(group_for(recipe, name))
        if served != expected:
            return f"the format of the {table} is {served}, and the recipe's is {expected}"
    return None


def _served_format(layer: Layer | None) -> str:
    if not (layer and layer.quantized):
        return "unquantized"
    if not layer.weight_bits:
        return layer.kernel
    return _describe_format(layer.weight_bits, layer.group_size, layer.activation_type)


def _format_in(group: dict[str, Any] | None) -> str:
    weights, activations = ((group or {}).get(key) or {} for key in ("weights", "input_activations"))
    return _describe_format(weights.get("num_bits"), weights.get("group_size"), activations.get("type"))


def _describe_format(weight_bits: int | None, group_size: int | None, activation_type: str | None) -> str:
    if not weight_bits:
        return "unquantized"
    groups = f" in groups of {group_size}" if group_size else ""
    activations = f" with {activation_type} activations" if activation_type else ""
    return f"{weight_bits}-bit{groups}{activations}"
