"""Holds a model's tensors and tokenizer against the model that its config builds. No tensor's values are read."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from safetensors.torch import _TYPES as DTYPES

from quantstudy.models.checkpoint import ModelFiles
from quantstudy.models.quant_config import format_of
from quantstudy.models.weight_files import Tensor
from quantstudy.units import format_count
from quantstudy.vllm_plugin.weighing import is_torchao

WITH_OWN_LOADERS = ("bitsandbytes", "torchao")  # they join several tensors into one before a layer sees it
_TORCHAO_PART = "._weight_"
_PLAIN_DTYPES = ("F16", "BF16", "F32", "F64")
_SAMPLE = "The 3 quick foxes jumped."
_TURNS = [{"role": role, "content": _SAMPLE} for role in ("user", "assistant", "user")]
SAVE_AGAIN = "Save the model again with `save_pretrained`."
_SAVE_TOKENIZER = "Save the one that it was trained with there: `tokenizer.save_pretrained(FOLDER)`."


def tensors_in_bin(path: Path) -> Iterator[Tensor]:
    import torchao.quantization  # noqa: F401  after which torch can read its tensors

    spelt = {dtype: name for name, dtype in DTYPES.items()}
    for name, tensor in torch.load(path, map_location="meta", mmap=zipfile.is_zipfile(path)).items():
        as_in_safetensors = name.removesuffix(".weight") + f"{_TORCHAO_PART}qdata" if is_torchao(tensor) else name
        yield Tensor(as_in_safetensors, path.name, "U8" if is_torchao(tensor) else spelt[tensor.dtype], [*tensor.shape])


def faults_of_headers(files: ModelFiles, tensors: list[Tensor]) -> Iterator[str]:
    stated = format_of(files.quantization) if files.quantization else None
    if stated in WITH_OWN_LOADERS and all(tensor.dtype in _PLAIN_DTYPES for tensor in tensors):
        yield (
            f"Its config says {stated}, and its weights are not quantized, as can happen when an adapter is merged. "
            "Remove `quantization_config` from its config.json."
        )
    first_files: dict[str, str] = {}
    for tensor in tensors:
        if first_files.setdefault(tensor.name, tensor.file) != tensor.file:
            yield f"{tensor.name} is both in {first_files[tensor.name]} and in {tensor.file}. {SAVE_AGAIN}"
        is_torchaos = _TORCHAO_PART in tensor.name
        is_packed = "weight" in tensor.name and len(tensor.shape) > 1 and tensor.dtype not in _PLAIN_DTYPES
        if (is_torchaos or is_packed) and not files.quantization:
            kind = "torchao's" if is_torchaos else "quantized"
            yield (
                f"Its weights are {kind}, and its config.json has no `quantization_config` to say so. Quantize it "
                "through `from_pretrained`, which writes that, or name the unquantized model."
            )


def torchao_layers(tensors: list[Tensor]) -> list[str]:
    return sorted({tensor.name.partition(_TORCHAO_PART)[0] for tensor in tensors if _TORCHAO_PART in tensor.name})


def on_meta_device(tensors: list[Tensor]) -> dict[str, torch.Tensor]:
    return {tensor.name: torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype], device="meta") for tensor in tensors}


def faults_by_transformers(empty: Any, tensors: dict[str, torch.Tensor], is_quantized: bool) -> Iterator[str]:
    """Has transformers load the tensors into a model like `empty`, with its renaming, tying and joining of experts."""
    body = type(empty.base_model).__name__
    is_only_body = empty.base_model is not empty and body in (empty.config.architectures or [])
    if is_only_body and not any(name.startswith(empty.base_model_prefix) for name in tensors):
        yield f"It is a {body}, saved without its head. Save the whole model, not `model.{empty.base_model_prefix}`."
    if is_quantized:  # a layer is then there if any part of it is
        tensors = tensors | {f"{_layer_of(name)}.weight": torch.empty(1, 1, device="meta") for name in tensors}
    _, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=tensors,
        device_map="meta",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name, stored, built in [] if is_quantized else sorted(report["mismatched_keys"]):
        yield _describe_mismatch(name, list(stored), list(built), empty.config.get_text_config().vocab_size)
    if missing := sorted(report["missing_keys"]):
        yield _describe_missing(missing, sorted(report["unexpected_keys"]))


def _layer_of(name: str) -> str:
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def _describe_mismatch(name: str, stored: list[int], built: list[int], vocabulary: int) -> str:
    if 0 in stored:
        return (
            f"{name} is empty, as DeepSpeed's ZeRO-3 leaves the tensors that were not gathered. Join the checkpoint "
            "with its zero_to_fp32.py, or save with `stage3_gather_16bit_weights_on_model_save`."
        )
    if built[0] == vocabulary and stored[1:] == built[1:]:
        return (
            f"{name} has {stored[0]:,} rows, and the config's `vocab_size` is {vocabulary:,}. If the embeddings were "
            "resized, save the config of the resized model too."
        )
    return f"{name} has the shape {stored} in the files, and {built} by the config. {SAVE_AGAIN}"


def _describe_missing(missing: list[str], unexpected: list[str]) -> str:
    if wrapped := [(name, other) for name in missing[:1] for other in unexpected if _is_wrapped(name, other)]:
        name, other = wrapped[0]
        added = " and ".join(f"`{part}.`" for part in other.split(".") if part not in name.split(".")) or "a prefix"
        return (
            f"Its tensors' names have {added} in them, as in {other}. torch.compile, DDP and peft add such parts. "
            "Save the model that the wrapper holds, with any adapter merged."
        )
    others = f" It has others that the model has no place for, such as {unexpected[0]}." if unexpected else ""
    return (
        f"It lacks {format_count(len(missing), 'tensor')} of its config's, such as {missing[0]}.{others} {SAVE_AGAIN}"
    )


def _is_wrapped(name: str, other: str) -> bool:
    """Whether `other` has all the parts of `name`, in their order."""
    parts = iter(other.split("."))
    return all(part in parts for part in name.split("."))


@functools.cache
def _tokenizer(folder: Path, revision: str, trusts: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)


def faults_of_tokenizer(model: ModelFiles, trusts: bool, rows: int) -> Iterator[str]:
    """Holds the model's tokenizer against embeddings of so many rows."""
    try:
        tokenizer = _tokenizer(model.folder, model.revision, trusts)
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        remedy = "Set `trust_remote_code: true`." if "trust_remote_code" in str(error) else _SAVE_TOKENIZER
        yield f"It has no tokenizer that can be loaded ({str(error)[:150].strip()}). {remedy}"
        return
    if "quick" not in tokenizer.decode(tokenizer.encode(_SAMPLE)):  # without files, transformers makes up an empty one
        yield f"It has no tokenizer. {_SAVE_TOKENIZER}"
    added = tokenizer.added_tokens_decoder
    if any(token not in added for token in range(rows, len(tokenizer))):
        yield f"The tokenizer has {len(tokenizer):,} tokens, and the embeddings {rows:,} rows. {_SAVE_TOKENIZER}"
    uses = {"The tokenizer adds": tokenizer.encode(_SAMPLE)}
    with contextlib.suppress(ValueError, TemplateError):  # there is no template, or it takes other turns
        uses["The chat template uses"] = tokenizer.apply_chat_template(_TURNS, add_generation_prompt=True)["input_ids"]
    for user, tokens in uses.items():
        if beyond := sorted({token for token in tokens if token >= rows}):
            yield (
                f"{user} tokens that have no embedding: {', '.join(tokenizer.convert_ids_to_tokens(beyond))}. "
                "Call `resize_token_embeddings(len(tokenizer))` before training, or save the original tokenizer."
            )
