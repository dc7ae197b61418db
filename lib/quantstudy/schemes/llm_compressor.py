"""Running llm-compressor on a recipe."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from quantstudy.data.calibration import calibration_samples
from quantstudy.hardware import memory_bytes
from quantstudy.schemes.loading import strict_loader
from quantstudy.schemes.recipes import modifiers_of
from quantstudy.schemes.weights import Weights

_LOG_TAIL_BYTES = 200_000  # more than one layer's output
_CALIBRATION_BATCH_TOKENS = 2048
_WORKING_BYTES = 5 * 10**9  # of main memory, beside the model


def write_checkpoint(weights: Weights, folder: Path) -> None:
    """Applies the recipe to the model, and saves the result in `folder`.

    The model stays in main memory, or on disk, and llm-compressor brings one layer at a time to the GPU.
    """
    import torch
    from llmcompressor import oneshot
    from llmcompressor.utils import load_context
    from transformers import AutoTokenizer

    _let_awq_run_without_accelerator()
    _let_awq_skip_ignored_layers()
    if weights.is_rotated:
        _keep_rotations_exact()
    trust = {"trust_remote_code": weights.trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(weights.source.folder, **trust)
    calibration = _calibration_args(weights, tokenizer)
    loader = strict_loader(weights)
    recipe = weights.recipe or {}
    offload = {}
    if torch.cuda.is_available():
        _, free_memory = memory_bytes()  # llm-compressor's own figure ignores the limit of a container or a job
        room = {"cpu": max(0, free_memory - _WORKING_BYTES - awq_cache_bytes(weights))}
        offload = {"device_map": "auto_offload", "offload_folder": folder.parent, "max_memory": room}
        recipe = fitted_to_gpu(weights, free_gpu_bytes=torch.cuda.mem_get_info()[0])
    with load_context(loader):
        model = loader.from_pretrained(weights.source.folder, dtype=weights.working_dtype, **trust, **offload)
    oneshot(model=model, processor=tokenizer, recipe=_recipe_file(recipe, folder.parent), **calibration)
    if weights.working_dtype != weights.dtype:
        model.to(getattr(torch, weights.dtype))
    if weights.is_rotated:  # they are in the weights by now, and the checkpoint is a plain one
        del model.transform_config
    model.save_pretrained(folder, save_compressed=True)
    if weights.source.shape.has_experts or weights.source.shape.is_multimodal:
        _state_ignored_as_patterns(weights, folder / "config.json")


def awq_cache_bytes(weights: Weights) -> int:
    """What AWQ holds while it tunes one block: for every calibration token, its layers' inputs and one output."""
    if not (weights.calibration and _awq_settings(weights.recipe or {})):
        return 0
    shape = weights.source.shape
    values = 3 * shape.hidden_size + max(linear.inputs for linear in shape.linears)
    return 2 * values * weights.calibration.samples * weights.calibration.length


def fitted_to_gpu(weights: Weights, free_gpu_bytes: int) -> dict[str, Any]:
    """The recipe, with AWQ's cache in main memory if it would take over half of the GPU. The result is the same."""
    recipe = copy.deepcopy(weights.recipe or {})
    if awq_cache_bytes(weights) > free_gpu_bytes / 2:
        for settings in _awq_settings(recipe):
            settings.setdefault("offload_device", "cpu")
    return recipe


def _awq_settings(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    return [settings for name, settings in modifiers_of(recipe) if name == "AWQModifier"]


def _calibration_args(weights: Weights, tokenizer: Any) -> dict[str, Any]:
    """The arguments that give `oneshot` its calibration samples, if the recipe takes any."""
    from datasets import Dataset

    if not weights.calibration:
        return {}
    samples = calibration_samples(weights.calibration, tokenizer, weights.seed, weights.add_bos)
    length = weights.calibration.length
    is_tuned = "AutoRoundModifier" in dict(modifiers_of(weights.recipe or {}))  # which makes its own batches
    return {
        "dataset": Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples]),
        "num_calibration_samples": len(samples),
        "max_seq_length": length,
        "shuffle_calibration_samples": False,
        "batch_size": 1 if is_tuned else max(1, min(len(samples), _CALIBRATION_BATCH_TOKENS // length)),
    }


def share_calibrated(log: Path) -> float:
    """The share of layers that are calibrated, by the newest of llm-compressor's progress bars in its log."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            bars = re.findall(rb"\((\d+)/(\d+)\): (?:Calibrating|Propagating)", file.read())
    except OSError:
        return 0
    if not bars:
        return 0
    current, total = bars[-1]
    return (int(current) - 1) / int(total)


def _state_ignored_as_patterns(weights: Weights, path: Path) -> None:
    """Adds the recipe's patterns to a saved config's ignored layers, since vLLM names experts and towers otherwise."""
    from llmcompressor.recipe import Recipe

    modifiers = Recipe.create_instance(json.dumps(weights.recipe)).modifiers
    ignored = [name for modifier in modifiers for name in getattr(modifier, "ignore", None) or []]
    config = json.loads(path.read_text())
    config["quantization_config"]["ignore"] += [name for name in ignored if name.startswith("re:")]
    path.write_text(json.dumps(config, indent=2))


def _recipe_file(recipe: dict[str, Any], folder: Path) -> str:
    path = folder / "recipe.yaml"
    path.write_text(json.dumps(recipe))  # JSON is YAML
    return str(path)


def _let_awq_run_without_accelerator() -> None:
    """Stops llm-compressor's AWQ from pinning memory, which raises where there is no accelerator."""
    import torch

    if not torch.accelerator.is_available():
        from llmcompressor.pipelines.cache import IntermediatesCache

        IntermediatesCache.pin_memory = lambda *args, **kwargs: None


def _let_awq_skip_ignored_layers() -> None:
    """Drops the scalings that feed only ignored layers. AWQ would divide by their number of quantized weights."""
    from llmcompressor.modifiers.transform.awq import AWQModifier

    def resolve_and_drop(modifier: Any, model: Any) -> None:
        resolve(modifier, model)
        modifier._resolved_mappings = [
            mapping
            for mapping in modifier._resolved_mappings
            if any(hasattr(layer, "quantization_scheme") for layer in mapping.balance_layers)
        ]

    resolve = AWQModifier._set_resolved_mappings
    AWQModifier._set_resolved_mappings = resolve_and_drop


def _keep_rotations_exact() -> None:
    """Stops SpinQuant from taking the mean out of each embedding, which changes a model whose norms do not."""
    from llmcompressor.modifiers.transform.spinquant import base

    base.center_embeddings = lambda embedding: None
