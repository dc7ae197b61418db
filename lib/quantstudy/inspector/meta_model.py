"""transformers builds a model on the meta device, which gives its layers and is held against its files.

No tensor's values are read.
"""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from unittest import mock

import torch
from jinja2 import TemplateError
from safetensors.torch import _TYPES as DTYPES
from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from quantstudy.models.checkpoint import ModelFiles, Tensor, damage_of, format_of
from quantstudy.models.shape import ROUTERS, VISION_PARTS, Linear, Table, has_part, merge_linears
from quantstudy.schemes.library import empty_model
from quantstudy.units import format_count
from quantstudy.vllm_plugin.worker_metrics import is_torchao

WITH_OWN_LOADERS = ("bitsandbytes", "torchao")  # they join several tensors into one before a layer sees it
_TORCHAO_PART = "._weight_"
_PLAIN_DTYPES = ("F16", "BF16", "F32", "F64")
_SAMPLE = "The 3 quick foxes jumped."
_TURNS = [{"role": role, "content": _SAMPLE} for role in ("user", "assistant", "user")]
SAVE_AGAIN = "Save the whole model again with `save_pretrained`: gathered, unwrapped, and with any adapter merged."
_SAVE_TOKENIZER = "Save the one that it was trained with there: `tokenizer.save_pretrained(FOLDER)`."


class RefusalError(Exception):
    """A library has judged, and says no. Any other error means only that it could not be asked."""


def as_transformers_builds_it(folder: Path, trust_remote_code: bool) -> Any:
    with mock.patch.dict(CONFIG_MAPPING._extra_content, clear=True):  # vLLM registers its own over some of them
        return empty_model(folder, trust_remote_code)


def sizes_of(model: Any, never_quantized: set[str]) -> dict[str, Any]:
    """The fields of a `Shape` that count parameters. `never_quantized` has last parts of layers' names."""
    towers = _towers(model)
    head = model.get_output_embeddings()
    ends = [layer for layer in (model.get_input_embeddings(), head) if layer is not None]
    tables = {id(layer.weight): layer.weight for layer in ends}
    matrices = [
        matrix
        for name, module in model.named_modules()
        if module is not head and not has_part(name, towers)
        for matrix in _matrices(name, module, model.config.get_text_config())
    ]
    fixed = sorted(part for part in never_quantized if any(matrix.name.endswith(f".{part}") for matrix in matrices))
    linears = merge_linears(matrix for matrix in matrices if not has_part(matrix.name, [*fixed, *ROUTERS]))
    sizes = {
        "embedding_parameters": sum(table.numel() for table in tables.values()),
        "tower_parameters": sum(weight.numel() for name, weight in model.named_parameters() if has_part(name, towers)),
    }
    total = sum(weight.numel() for weight in model.parameters())
    return sizes | {
        "linears": linears,
        "tables": [name for name, module in model.named_modules() if module in ends],
        "other_parameters": total - sum(sizes.values()) - sum(linear.parameters for linear in linears),
        "fixed_parts": [part for part in [*fixed, *towers] if part not in (*ROUTERS, *VISION_PARTS)],
    }


def plain_tables(model: Any, tables: list[Table]) -> list[Table]:
    """Those of the tables that a recipe can name. It names embeddings by their class, so there must be no others."""
    embeddings = [type(module) for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    is_plain: dict[Table, bool] = {
        "embeddings": embeddings == [torch.nn.Embedding],
        "head": type(model.get_output_embeddings()) is torch.nn.Linear,
    }
    return [table for table in is_plain if is_plain[table] and table in tables]


def _towers(model: Any) -> list[str]:
    """The modules that stand beside a multimodal model's language model, and have weights."""
    if model.config.get_text_config() is model.config:
        return []
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table).split(".")
    if "language_model" not in path:
        return [part for part in VISION_PARTS if any(has_part(name, [part]) for name, _ in model.named_modules())]
    towers = []
    for depth in range(path.index("language_model") + 1):
        for name, module in model.get_submodule(".".join(path[:depth])).named_children():
            if name not in (path[depth], "lm_head") and next(module.parameters(), None) is not None:
                towers.append(name)
    return towers


def _matrices(name: str, module: torch.nn.Module, config: Any) -> Iterator[Linear]:
    if isinstance(module, torch.nn.Linear):
        yield Linear(name=name, inputs=module.in_features, outputs=module.out_features, count=1)
    elif isinstance(module, Conv1D):
        yield Linear(name=name, inputs=module.nx, outputs=module.nf, count=1, is_plain=False)
    elif not isinstance(module, torch.nn.Conv1d):
        for part, weight in module.named_parameters(recurse=False):
            if weight.dim() == 3 and "expert" in f"{name} {type(module).__name__}".lower():
                yield from _experts(f"{name}.{part}".removesuffix(".weight"), weight.shape, config.hidden_size)


def _experts(name: str, shape: torch.Size, hidden: int) -> Iterator[Linear]:
    """The layers in one tensor of a block's experts. Families store its last two axes in either order."""
    count, first, second = shape
    width = second if first == hidden else first
    outer = first * second // width
    prefix, _, last = name.rpartition(".")
    common: dict[str, Any] = {"count": count, "is_expert": True}
    if last == "gate_up_proj":
        for piece in ("gate_proj", "up_proj"):
            yield Linear(name=f"{prefix}.{piece}", inputs=outer, outputs=width // 2, **common)
    elif last in ("down_proj", "output_linear", "w2"):
        yield Linear(name=name, inputs=width, outputs=outer, **common)
    else:
        yield Linear(name=name, inputs=outer, outputs=width, **common)


def tensors_in_bin(path: Path) -> Iterator[Tensor]:
    """What the header of a safetensors file would say of the tensors in a .bin file."""
    import torchao.quantization  # noqa: F401  after which torch can read its tensors

    try:
        tensors = torch.load(path, map_location="meta", mmap=zipfile.is_zipfile(path))
    except (RuntimeError, UnpicklingError, EOFError, OSError) as error:
        raise RefusalError(damage_of(path)) from error
    spelt = {dtype: name for name, dtype in DTYPES.items()}
    for name, tensor in tensors.items():
        as_in_safetensors = name.removesuffix(".weight") + f"{_TORCHAO_PART}qdata" if is_torchao(tensor) else name
        yield Tensor(as_in_safetensors, path.name, "U8" if is_torchao(tensor) else spelt[tensor.dtype], [*tensor.shape])


def check_headers(files: ModelFiles, tensors: list[Tensor]) -> None:
    """Refuses a tensor that is stored twice, and a config that is wrong about whether the tensors are quantized."""
    stated = format_of(files.quantization) if files.quantization else None
    if stated in WITH_OWN_LOADERS and all(tensor.dtype in _PLAIN_DTYPES for tensor in tensors):
        raise RefusalError(
            f"Its config says {stated}, and its weights are not quantized. "
            "Remove `quantization_config` from its config.json."
        )
    first_files: dict[str, str] = {}
    for tensor in tensors:
        first_file = first_files.setdefault(tensor.name, tensor.file)
        if first_file != tensor.file:
            raise RefusalError(f"{tensor.name} is both in {first_file} and in {tensor.file}. {SAVE_AGAIN}")
        is_torchaos = _TORCHAO_PART in tensor.name
        is_packed = "weight" in tensor.name and len(tensor.shape) > 1 and tensor.dtype not in _PLAIN_DTYPES
        if (is_torchaos or is_packed) and not files.quantization:
            kind = "torchao's" if is_torchaos else "quantized"
            raise RefusalError(
                f"Its weights are {kind}, and its config.json has no `quantization_config` to say so. Quantize it "
                "through `from_pretrained`, which writes that, or name the unquantized model."
            )


def torchao_layers(tensors: list[Tensor]) -> list[str]:
    return sorted({tensor.name.partition(_TORCHAO_PART)[0] for tensor in tensors if _TORCHAO_PART in tensor.name})


def on_meta_device(tensors: list[Tensor]) -> dict[str, torch.Tensor]:
    return {tensor.name: torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype], device="meta") for tensor in tensors}


def check_loading(empty: Any, tensors: dict[str, torch.Tensor], is_quantized: bool) -> None:
    """Has transformers load the tensors into a model like `empty`, with its renaming, tying and joining of experts."""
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
    if report["mismatched_keys"] and not is_quantized:
        name, stored, built = min(report["mismatched_keys"])
        shapes = f"{list(stored)} in the files, and {list(built)} by config.json"
        raise RefusalError(f"{name} has the shape {shapes}. {SAVE_AGAIN}")
    if missing := report["missing_keys"]:
        strays = report["unexpected_keys"]
        instead = f", and has others that the model has no place for, such as {min(strays)}" if strays else ""
        count = format_count(len(missing), "tensor")
        raise RefusalError(f"It lacks {count}, such as {min(missing)}{instead}. {SAVE_AGAIN}")


def _layer_of(name: str) -> str:
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def check_tokenizer(folder: Path, trust_remote_code: bool, rows: int) -> None:
    """Holds a model's tokenizer against embeddings of so many rows."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        remedy = "Set `trust_remote_code: true`." if "trust_remote_code" in str(error) else _SAVE_TOKENIZER
        raise RefusalError(f"It has no tokenizer that can be loaded ({str(error)[:150].strip()}). {remedy}") from error
    tokens = tokenizer.encode(_SAMPLE)
    if "quick" not in tokenizer.decode(tokens):  # without files, transformers makes up an empty one
        raise RefusalError(f"It has no tokenizer. {_SAVE_TOKENIZER}")
    added = tokenizer.added_tokens_decoder
    if any(token not in added for token in range(rows, len(tokenizer))):
        sizes = f"{len(tokenizer):,} tokens, and the embeddings {rows:,} rows"
        raise RefusalError(f"The tokenizer has {sizes}. {_SAVE_TOKENIZER}")
    with contextlib.suppress(ValueError, TemplateError):  # there is no template, or it takes other turns
        tokens += tokenizer.apply_chat_template(_TURNS, add_generation_prompt=True)["input_ids"]
    if beyond := sorted({token for token in tokens if token >= rows}):
        names = ", ".join(tokenizer.convert_ids_to_tokens(beyond))
        raise RefusalError(
            f"The tokenizer or its chat template uses tokens that have no embedding: {names}. "
            "Call `resize_token_embeddings(len(tokenizer))` before training, or save the original tokenizer."
        )
