"""What a folder is, in its owner's words, when it is not a whole model."""

from pathlib import Path

from quantstudy.files import read_mapping
from quantstudy.models.weight_files import read_by_transformers, read_by_vllm

ADAPTER_CONFIG = "adapter_config.json"
_HOW_TO_MERGE = (
    "Merge it with peft: `AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(NEW)`. "
    "Save the tokenizer there too, and name the new folder."
)
_OTHER_FORMATS = {
    "*.gguf": "a model in GGUF. Name the model that it was converted from",
    "*.pth": "weights in their makers' own format. Name the model's copy for transformers",
    "**/*.distcp": "a sharded FSDP checkpoint. Join it with `accelerate merge-weights`, beside the model's config",
    "zero_to_fp32.py": "a DeepSpeed checkpoint. Join it with its zero_to_fp32.py, beside the model's config",
}


def describe_adapter(source: str, config_file: Path) -> str:
    config = read_mapping(config_file)
    kind = str(config.get("peft_type", "LORA")).replace("LORA", "LoRA")
    base = config.get("base_model_name_or_path") or "another model"
    return f"{source} is a {kind} adapter for {base}, and not a whole model. {_HOW_TO_MERGE}"


def describe_folder(source: str, folder: Path) -> str:
    """For a path that has no config.json."""
    if folder.is_file():
        return f"{source} is a file. Name the folder that holds the model and its config.json."
    if (folder / ADAPTER_CONFIG).is_file():
        return describe_adapter(source, folder / ADAPTER_CONFIG)
    configs = [
        *folder.glob("*/config.json"),
        *folder.glob(f"*/{ADAPTER_CONFIG}"),
        *folder.glob("snapshots/*/config.json"),
    ]
    if configs:
        last = max((config.parent for config in configs), key=lambda path: (len(path.name), path.name))
        kind = "a Trainer's output, with checkpoints" if last.name.startswith("checkpoint-") else "a folder with models"
        return f"{source} is {kind} inside it. Name one of them, such as {Path(source, last.relative_to(folder))}."
    for pattern, kind in _OTHER_FORMATS.items():
        if next(folder.glob(pattern), None):
            return f"{source} holds {kind}."
    return f"{source} is not a folder with a config.json. Name the folder that holds the model."


def stray_weights(folder: Path) -> str | None:
    """How the server and the quantizer would come to read different files, if they would."""
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    served = read_by_vllm(folder, names)
    quantized = read_by_transformers(folder, names)
    if not quantized or served == quantized:
        return None
    if served > quantized:
        stray = min(served - quantized)
        remedy = f"It is an adapter. {_HOW_TO_MERGE}" if stray.startswith("adapter_") else "Move it out of the folder."
        return f"vLLM would read {stray} along with the model's weights. {remedy}"
    newest = max([served, quantized], key=lambda files: _last_changed(folder, files))
    older = sorted(quantized if newest is served else served)
    remove = older[0] if len(older) == 1 else f"{older[0]} and its fellows, with their index"
    return (
        f"The model was saved here twice: vLLM would read {min(served)}, and the quantizers {min(quantized)}. "
        f"Remove the copy that you do not want. The older is {remove}."
    )


def _last_changed(folder: Path, names: set[str]) -> float:
    return max(((folder / name).stat().st_mtime for name in names if (folder / name).exists()), default=0)
