"""llm-compressor, which calibrates a model by a recipe and writes it as a compressed-tensors checkpoint."""

import copy
import json
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from quantstudy.config.fields import read_yaml
from quantstudy.config.python_objects import Code, with_own_modules
from quantstudy.config.study import SchemeEntry
from quantstudy.errors import BadInputError
from quantstudy.files import user_path
from quantstudy.hardware import Machine, memory_bytes
from quantstudy.models.checkpoint import bits_of, group_size_of
from quantstudy.models.shape import Shape, dtype_bytes
from quantstudy.processes.inspector import Answer
from quantstudy.schemes import own_code, recipes
from quantstudy.schemes.library import Library, Method, Rule, setting, strict_loader
from quantstudy.schemes.recipes import Recipe, Target, modifiers_of
from quantstudy.schemes.scheme import Packing, Reach, Scheme, Weights
from quantstudy.versions import installed_version

# The families whose norms only scale, and come before each layer, so that they can be folded into its weights.
_ROTATABLE = ("llama", "mistral", "qwen2", "qwen3")
_CALIBRATION_BATCH_TOKENS = 2048
_WORKING_BYTES = 5 * 10**9  # of main memory, beside the model


class LlmCompressor(Library):
    name = "llmcompressor"
    packages: ClassVar = {"llmcompressor": "llmcompressor"}
    options = ("rotate", "kv_scales", "embeddings", "head")
    needs_16_bits_on_gpu = True

    def read_entry(self, entry: SchemeEntry, weights: Weights, target: Target) -> tuple[Weights, str] | None:
        if not (entry.recipe or entry.function):
            return None
        references = references_of(entry)
        code = with_own_modules(entry.code, references) if references else {}
        for reference in references:
            own_code.require_found(reference, code)
        if entry.function:
            recipe = _function_recipe(entry, code, target)
            label = f"the function {entry.function.rpartition(':')[2]}, at a stated {entry.bits:g} bits"
        else:
            recipe = recipes.with_ignored(_given_recipe(entry), weights.ignore)
            steps = ", ".join(name.rpartition(":")[2] for name, _ in modifiers_of(recipe))
            origin = Path(entry.recipe).name if isinstance(entry.recipe, str) else f"of {steps}"
            label = f"llm-compressor recipe {origin}"
        if packages := _installed_packages(references, code):
            recipe["versions"] = packages  # so that another version measures again
        if files := own_code.data_fingerprint(code, recipe):
            recipe["files"] = files
        given = {"library": self.name, "recipe": recipe, "code": code, "bits": entry.bits, "load": "checkpoint"}
        return weights.model_copy(update=given), label

    def recipe_for(self, entry: SchemeEntry, plain: Recipe, target: Target, shape: Shape) -> Recipe:
        recipe = recipes.with_kv_scales(plain) if entry.kv_scales else plain
        tables = {table: recipes.table_format(table, bits, target, shape) for table, bits in entry.tables.items()}
        recipe = recipes.with_tables(recipe, tables)
        return recipes.with_rotations(recipe, shape) if entry.rotate else recipe

    def reach(self, weights: Weights) -> Reach:
        from compressed_tensors import ModelCompressor
        from compressed_tensors.utils.match import match_named_modules

        modifiers = _modifiers(weights)
        found = Reach(bits={})
        if own_code.function_settings(weights.recipe):
            found.simulated_because = modifiers[0].try_on(weights.source.shape)
            found.function_format = modifiers[0].stored_as
        configs = [modifier.resolved_config for modifier in modifiers if hasattr(modifier, "resolved_config")]
        model, shape_names = _skeleton(weights.source.shape)
        bits = {}
        for config in configs:
            for scheme in config.config_groups.values():
                for name, layer in match_named_modules(model, scheme.targets, config.ignore):
                    if scheme.weights and name in shape_names:
                        layer.quantization_scheme = scheme
                        layer.quantization_status = "frozen"
                        bits[shape_names[name]] = _stored_bits(scheme.weights, layer.weight.shape[1])
        if own_code.references_in(weights.recipe) and not configs:
            found.simulated_because = "no modifier of its recipe gives the layers a format"
        if not bits:
            return found
        compressor = ModelCompressor.from_pretrained_model(model)
        quantization = compressor.quantization_config.model_dump(mode="json")
        # The whole model's config would also list the ignored layers that the skeleton lacks, such as a vision tower's.
        patterns = [pattern for config in configs for pattern in config.ignore or []]
        quantization["ignore"] += [pattern for pattern in patterns if shape_names.get(pattern) not in bits]
        for config in configs:
            if config.kv_cache_scheme:  # the skeleton has no attention to carry it
                quantization["kv_cache_scheme"] = config.kv_cache_scheme.model_dump(mode="json")
        return found.model_copy(update={"bits": bits, "config": quantization})

    def with_reach(self, weights: Weights, reach: Reach) -> Weights:
        """A user's recipe also gets its bits, groups and packing from the config that it would write."""
        weights = super().with_reach(weights, reach)
        if reach.config and not weights.method:
            weights.bits = bits_of(reach.config)
            weights.group_size = group_size_of(reach.config)
            weights.packing = Packing.of_checkpoint(reach.config)
        return weights

    def rule_for_refusal(self, scheme: Scheme, answer: Answer) -> Rule:
        if answer.error and own_code.references_in(scheme.recipe):
            raise BadInputError(
                f"`{scheme.name}` failed when the plan tried it. Mend it, and run again.\n{answer.error}"
            )
        return super().rule_for_refusal(scheme, answer)

    def notes(self, scheme: Scheme, machine: Machine) -> list[str]:
        why = scheme.weights.reach.simulated_because
        return [f"{why}, so it is judged as floats, and has no speed or size"] if why else []

    def working_bytes(self, weights: Weights) -> int:
        return weights.source.shape.parameters * dtype_bytes(weights.working_dtype)

    def rules(
        self, scheme: Scheme, method: Method | None, mode: str, machine: Machine, stored: list[str]
    ) -> list[Rule]:
        ignore = scheme.weights.ignore
        shape = scheme.source.shape
        asked = scheme.entry.tables if scheme.entry else {}
        fixed_tables = [table for table in asked if table not in shape.quantizable_tables]
        is_beyond_plugin = method and (method.has_zero_points or method.bits != 4)
        lacks_kernel = not machine.gpus and is_beyond_plugin and machine.lacks_amx and not find_spec("zentorch")
        is_int8_on_cpu = not machine.gpus and method and method.overflows_without_vnni
        return [
            Rule(
                scheme.weights.is_rotated and not can_rotate(shape),
                f"Rotations are known to leave {', '.join(_ROTATABLE)} models of text unchanged, and this is a "
                f"{'multimodal ' * shape.is_multimodal}{shape.model_type}.",
                "Remove `rotate`.",
            ),
            Rule(
                scheme.settings.has_adapters and (scheme.weights.is_rotated or asked),
                "LoRA adapters and draft heads expect the model's own tables and its unrotated activations.",
                "Remove `rotate`, `embeddings` and `head`.",
            ),
            Rule(
                fixed_tables,
                f"The {' and '.join(fixed_tables)} of a {shape.model_type} model cannot be quantized: either vLLM's "
                "code for it cannot load that, or transformers has more than a plain table there.",
                f"Remove `{'` and `'.join(fixed_tables)}`.",
            ),
            Rule(
                lacks_kernel and self.quantizes_experts(scheme),
                "On x86-64, vLLM's kernels for such experts need AMX, which this processor lacks.",
                "Use a GPU or a processor with AMX.",
                [setting("scheme", "w4a16"), setting("ignore", [*ignore, "experts"])],
            ),
            Rule(
                is_int8_on_cpu and any(linear.short_name == "kv_b_proj" for linear in self.quantized_linears(scheme)),
                "Latent attention reads the weights of kv_b_proj, which vLLM's int8 kernel for CPUs gives to oneDNN.",
                tries=[setting("ignore", [*ignore, "kv_b_proj"])],
            ),
        ]

    def needs_to_serve(self, weights: Weights) -> str:
        return ""  # vLLM reads compressed-tensors by itself

    def write_checkpoint(self, weights: Weights, folder: Path) -> None:
        """Applies the recipe to the model, and saves the result in `folder`.

        The model stays in main memory, or on disk, and llm-compressor brings one layer at a time to the GPU.
        """
        import torch
        from llmcompressor import oneshot
        from llmcompressor.utils import load_context
        from transformers import AutoTokenizer

        _mend_awq()
        if weights.is_rotated:
            _keep_rotations_exact()
        trust = {"trust_remote_code": weights.trust_remote_code}
        tokenizer = AutoTokenizer.from_pretrained(weights.source.folder, **trust)
        calibration = _calibration_args(weights, tokenizer, folder.parent)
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
        if stored_as := weights.reach.function_format:
            settings = own_code.function_settings(recipe) | {"stored_as": stored_as.model_dump()}
            recipe = own_code.function_recipe(**settings)
        modifiers = _modifiers(weights)  # before `oneshot` reads the recipe, as this registers the user's own
        recipe_file = folder.parent / "recipe.yaml"
        recipe_file.write_text(json.dumps(recipe))  # JSON is YAML
        oneshot(model=model, processor=tokenizer, recipe=str(recipe_file), **calibration)
        if weights.working_dtype != weights.dtype:
            model.to(getattr(torch, weights.dtype))
        if weights.is_rotated:  # they are in the weights by now, and the checkpoint is a plain one
            del model.transform_config
        model.save_pretrained(folder, save_compressed=True)
        is_packed = not weights.reach.simulated_because
        if is_packed and (weights.source.shape.has_experts or weights.source.shape.is_multimodal):
            _state_ignored_as_patterns(modifiers, folder / "config.json")


def references_of(entry: SchemeEntry) -> list[str]:
    """The `module:name` of all the code that an entry would run."""
    if entry.recipe:
        return own_code.references_in(_given_recipe(entry))
    return [entry.function] if entry.function else []


def _given_recipe(entry: SchemeEntry) -> Recipe:
    path = user_path(entry.recipe) if isinstance(entry.recipe, str) else None
    recipe = read_yaml(path) if path else entry.recipe
    if not isinstance(recipe, dict) or not any(str(key).endswith("_stage") for key in recipe):
        raise BadInputError(
            f"{path or 'the recipe'} has no `..._stage` key. Write it as an llm-compressor YAML recipe."
        )
    return recipe


def _function_recipe(entry: SchemeEntry, code: Code, target: Target) -> Recipe:
    """Calibrating takes most of the time, so it is left out for a function whose source never names the Hessian."""
    may_read_hessian = not code or any("hessian" in source for source in code.values())
    return own_code.function_recipe(
        function=str(entry.function),
        ignore=recipes.ignored(target.ignore),
        served_bits=[4, 8] if target.on_gpu else [4],
        requires_calibration_data=may_read_hessian or bool(entry.calibration),
    )


def _installed_packages(references: list[str], code: Code) -> dict[str, str | None]:
    modules = {own_code.module_of(reference) for reference in references} - own_code.modules_of(code)
    packages = [name for module in sorted(modules) for name in metadata.packages_distributions().get(module, [])]
    return {name: installed_version(name) for name in packages}


def _modifiers(weights: Weights) -> list[Any]:
    """Registers the user's own modifiers with llm-compressor, and has it read the recipe."""
    from llmcompressor.modifiers import ModifierFactory
    from llmcompressor.recipe import Recipe as ParsedRecipe

    if weights.code:
        own_code.make_importable(weights.code)
    for name, _ in modifiers_of(weights.recipe or {}):
        if ":" in name:
            ModifierFactory.register(name, own_code.imported(name))
    return ParsedRecipe.create_instance(json.dumps(weights.recipe)).modifiers


def can_rotate(shape: Shape) -> bool:
    return shape.model_type in _ROTATABLE and not shape.is_multimodal  # a tower would write unrotated embeddings


def _stored_bits(settings: Any, inputs: int) -> float:
    """The bits of a weight, with its share of the scale and zero point of its group or its row."""
    if settings.strategy in ("tensor", "block"):
        return settings.num_bits
    scale_bits = settings.scale_dtype.itemsize * 8 if settings.scale_dtype else 16
    zero_point_bits = 0 if settings.symmetric else settings.num_bits
    return settings.num_bits + (scale_bits + zero_point_bits) / (max(0, settings.group_size or 0) or inputs)


def _skeleton(shape: Shape) -> tuple[Any, dict[str, str]]:
    """The model's tables and linear layers, with one expert for each block, and the name that a `Reach` gives each."""
    import torch

    model = torch.nn.Module()
    model.embed_tokens = torch.nn.Embedding(shape.vocabulary, shape.hidden_size, device="meta")
    model.lm_head = torch.nn.Linear(shape.hidden_size, shape.vocabulary, device="meta")
    shape_names = {"embed_tokens": "embeddings", "lm_head": "head"}
    for linear in shape.linears:
        for name in linear.names if linear.is_plain else []:
            numbered = name.replace(".experts.", ".experts.0.")
            # Only the names of the layers matter, so they are not nested. `add_module` would refuse the dots.
            model._modules[numbered] = torch.nn.Linear(linear.inputs, linear.outputs, bias=False, device="meta")
            shape_names[numbered] = name
    return model, shape_names


def awq_cache_bytes(weights: Weights) -> int:
    """What AWQ holds while it tunes one block: for every calibration token, its layers' inputs and one output."""
    if not (weights.calibration and "AWQModifier" in dict(modifiers_of(weights.recipe or {}))):
        return 0
    shape = weights.source.shape
    values = 3 * shape.hidden_size + max(linear.inputs for linear in shape.linears)
    return 2 * values * weights.calibration.samples * weights.calibration.length


def fitted_to_gpu(weights: Weights, free_gpu_bytes: int) -> dict[str, Any]:
    """The recipe, with AWQ's cache in main memory if it would take over half of the GPU. The result is the same."""
    recipe = copy.deepcopy(weights.recipe or {})
    if awq_cache_bytes(weights) > free_gpu_bytes / 2:
        for name, settings in modifiers_of(recipe):
            if name == "AWQModifier":
                settings.setdefault("offload_device", "cpu")
    return recipe


def _calibration_args(weights: Weights, tokenizer: Any, scratch: Path) -> dict[str, Any]:
    """The arguments that give `oneshot` its calibration samples, if the recipe takes any."""
    from datasets import Dataset

    from quantstudy.schemes.writer import samples_for

    if not weights.calibration:
        return {}
    samples = samples_for(weights, tokenizer, scratch)
    length = weights.calibration.length
    is_tuned = "AutoRoundModifier" in dict(modifiers_of(weights.recipe or {}))  # which makes its own batches
    return {
        "dataset": Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples]),
        "num_calibration_samples": len(samples),
        "max_seq_length": length,
        "shuffle_calibration_samples": False,
        "batch_size": 1 if is_tuned else max(1, min(len(samples), _CALIBRATION_BATCH_TOKENS // length)),
    }


def _state_ignored_as_patterns(modifiers: list[Any], path: Path) -> None:
    """Adds the recipe's patterns to a saved config's ignored layers, since vLLM names experts and towers otherwise."""
    ignored = [name for modifier in modifiers for name in getattr(modifier, "ignore", None) or []]
    config = json.loads(path.read_text())
    config["quantization_config"]["ignore"] += [name for name in ignored if name.startswith("re:")]
    path.write_text(json.dumps(config, indent=2))


def _mend_awq() -> None:
    """Works around two faults in llm-compressor's AWQ."""
    import torch
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    def resolve_and_drop(modifier: Any, model: Any) -> None:
        """Drops the scalings that feed only ignored layers. AWQ would divide by their number of quantized weights."""
        resolve(modifier, model)
        modifier._resolved_mappings = [
            mapping
            for mapping in modifier._resolved_mappings
            if any(hasattr(layer, "quantization_scheme") for layer in mapping.balance_layers)
        ]

    resolve = AWQModifier._set_resolved_mappings
    AWQModifier._set_resolved_mappings = resolve_and_drop
    if not torch.accelerator.is_available():  # pinning memory would then raise
        IntermediatesCache.pin_memory = lambda *args, **kwargs: None


def _keep_rotations_exact() -> None:
    """Stops SpinQuant from taking the mean out of each embedding, which changes a model whose norms do not."""
    from llmcompressor.modifiers.transform.spinquant import base

    base.center_embeddings = lambda embedding: None


def rotate(model: Any, shape: Shape) -> None:
    """Rotates a model in place, as the first stage of a rotated recipe does."""
    from llmcompressor.core import State
    from llmcompressor.modifiers.transform import SpinQuantModifier

    _keep_rotations_exact()
    modifier = SpinQuantModifier(**recipes.rotations(shape))
    state = State(model=model)
    modifier.on_initialize(state)
    modifier.on_calibration_start(state, event=None)
