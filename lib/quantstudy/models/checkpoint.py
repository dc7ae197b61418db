"""A checkpoint is a model in a folder or on the hub: its config now, and its weights when they are needed."""

import contextlib
import fnmatch
import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub_errors
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from quantstudy.cache import hashes_of, work_folder
from quantstudy.errors import BadInputError
from quantstudy.files import (
    digest,
    fingerprint,
    is_whole_safetensors,
    read_mapping,
    read_or_set_aside,
    user_path,
    write_atomically,
)
from quantstudy.models import hub
from quantstudy.models.shape import Shape

WEIGHT_SUFFIXES = (".safetensors", ".bin")
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.safetensors|\.bin)")
MISTRAL_STEM = "consolidated"
_IN_TRANSFORMERS_ORDER = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_TRAINER_STATE = ("training_args.bin", "optimizer.bin")
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_TRAINING_LOGS = ("_results.json", "trainer_state.json")  # a mirror of the hub may list them and not serve them
_MODELOPT_CONFIG = "hf_quant_config.json"  # where NVIDIA's Model Optimizer describes its quantization
_SIDE_CONFIGS = ("quant_config.json", "quantize_config.json")  # where the first AutoAWQ and AutoGPTQ did
_UNQUANTIZED_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules", "exclude_modules")


class Tensor(NamedTuple):
    """A tensor as the header of its file describes it."""

    name: str
    file: str
    dtype: str  # as safetensors spells it
    shape: list[int]


class ModelFiles(BaseModel):
    """A model's config and list of files. Its weights may not be downloaded yet."""

    source: str  # as the user wrote it
    folder: Path
    revision: str  # the hub's commit, or a digest of a folder's path and files
    on_hub: bool
    config: dict[str, Any]
    file_bytes: dict[str, int]  # 0 where a mirror of the hub gives no sizes
    hub_problem: str | None = None  # why only the cached files are known
    must_name_format: bool = False  # vLLM reads a side file's quantization only if `--quantization` says so

    @property
    def quantization(self) -> dict[str, Any] | None:
        nested = self.config.get("text_config") or {}
        found = self.config.get("quantization_config") or nested.get("quantization_config")
        return found or self.config.get("compression_config")

    @property
    def where(self) -> str:
        """The name by which the model is found from any working folder."""
        return self.source if self.on_hub else str(self.folder)

    @property
    def dtype(self) -> str | None:
        config = self.config | (self.config.get("text_config") or {})
        return config.get("dtype") or config.get("torch_dtype")

    @property
    def has_mistral_layout_too(self) -> bool:
        mistrals = {path.name for path in self.folder.glob(f"{MISTRAL_STEM}*.safetensors")}
        return "params.json" in self.file_bytes or bool(mistrals - self.file_bytes.keys())

    @property
    def weight_file_bytes(self) -> int:
        """The size of the files of weights, or 0 unless that of each is known."""
        sizes = [self.file_bytes[name] for name in self.weight_files]
        return sum(sizes) if all(sizes) else 0

    def missing_files(self) -> dict[str, int]:
        return {name: size for name, size in self.file_bytes.items() if not (self.folder / name).exists()}

    @property
    def weight_files(self) -> list[str]:
        return sorted(name for name in self.file_bytes if name.endswith(WEIGHT_SUFFIXES))

    def digest_of_files(self) -> str:
        """A digest of the files that are here, which is the same wherever they lie."""
        missing = self.missing_files()
        if self.on_hub:  # which gives the headers of safetensors files, whether they are here or not
            return digest([self.revision, sorted(name for name in missing if not name.endswith(".safetensors"))])
        return digest(_fingerprints(self.folder, self.file_bytes))

    def incompleteness(self) -> str | None:
        """Says which file did not arrive whole, and what to do about it."""
        missing = self.missing_files()
        if missing and not self.on_hub:
            return f"{self.source} is not whole: it lacks {min(missing)}. Finish downloading or copying it."
        for name in sorted(self.file_bytes.keys() - missing):
            if name.endswith(".safetensors") and not is_whole_safetensors(self.folder / name):
                return damage_of(self.folder / name)
        return None

    def stray_weights(self) -> str | None:
        """Says how the server and the quantizers would come to read different files, if they would."""
        names = [path.name for path in self.folder.iterdir() if not path.name.startswith(".")]
        served = read_by_vllm(self.folder, names)
        quantized = read_by_transformers(self.folder, names)
        if self.missing_files() or not quantized or served == quantized:
            return None
        return (
            f"vLLM would read {min(served - quantized or served)}, and the quantizers {min(quantized)}. "
            "Move the weights that are not the model's out of the folder, with any index of theirs."
        )

    def tensors(self) -> list[Tensor]:
        """Lists the tensors in the headers of the safetensors files, here or on the hub, if they can be read."""
        names = [name for name in self.weight_files if name.endswith(".safetensors")]
        with contextlib.suppress(SafetensorError, hub_errors.SafetensorsParsingError, *hub.ERRORS):
            if self.on_hub and not self.hub_problem and self.missing_files().keys() & set(names):
                return [Tensor(*row) for row in hub.tensor_headers(self.source, self.revision)]
            return [tensor for name in names for tensor in tensors_in(self.folder / name)]
        return []

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of these files that the model has and the cache lacks."""
        try:
            for name in sorted(self.missing_files().keys() & set(names)) if self.on_hub else []:
                hub.fetch_file(self.source, name, self.revision)
        except hub.ERRORS as error:
            raise BadInputError(hub.explain(self.source, error)) from None


class Checkpoint(ModelFiles):
    shape: Shape


Inspect = Callable[[ModelFiles], Shape]


def find_files(source: str, revision: str | None = None) -> ModelFiles:
    """Reads a model in a folder or, if there is no such folder, on the hub."""
    return _find_in_folder(source) if user_path(source).exists() else _find_on_hub(source, revision)


def find_checkpoint(source: str, revision: str | None, inspect: Inspect) -> Checkpoint:
    """A model's files, with the shape that `inspect` finds in them."""
    files = find_files(source, revision)
    return Checkpoint(**dict(files), shape=inspect(files))


def download(checkpoint: ModelFiles, weights: bool = True) -> None:
    """Fetches the checkpoint's missing files from the hub."""
    checkpoint.fetch(name for name in checkpoint.file_bytes if weights or not name.endswith(WEIGHT_SUFFIXES))
    if weights and not checkpoint.weight_files:
        raise BadInputError(
            checkpoint.hub_problem
            or f"{checkpoint.source} has a config but no weights. Add its *.safetensors or *.bin."
        )


def damage_of(path: Path) -> str:
    return f"{path} is truncated or damaged. Delete it and fetch it again or, in a Git clone, run `git lfs pull`."


def content_digest(model: ModelFiles) -> str:
    """Hashes a model's weights, config and tokenizer, or gives "" if they are not all here. They are read only once."""
    names = model.weight_files + [name for name in ("config.json", "tokenizer.json") if name in model.file_bytes]
    if model.missing_files().keys() & names:
        return ""
    known = work_folder("contents") / f"{digest([model.folder, _fingerprints(model.folder, names)])}.json"
    if not (found := read_or_set_aside(known, json.loads)):
        found = digest(hashes_of(model.folder, names))
        write_atomically(known, json.dumps(found))
    return found


def _fingerprints(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Small files are known by their content: an image's layers give every file one date, whatever has changed."""
    return {name: fingerprint(folder / name) for name in names if (folder / name).exists()}


def _with_config(**fields: Any) -> ModelFiles:
    """The files with their config, which gains the quantization that some libraries state in a file of their own."""
    folder = fields["folder"]
    files = ModelFiles(**fields, config=read_mapping(folder / "config.json"))
    if files.quantization:
        return files
    if (folder / _MODELOPT_CONFIG).is_file():
        files.config["quantization_config"] = {"quant_method": "modelopt"} | read_mapping(folder / _MODELOPT_CONFIG)
    for name in files.file_bytes.keys() & _SIDE_CONFIGS:
        files.config["quantization_config"] = from_side_file(read_mapping(folder / name))
        files.must_name_format = True
    return files


def _files_in(folder: Path) -> dict[str, int]:
    """The folder's files and, at a size of 0, the shards that their names show to be missing."""
    paths = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith("._")]
    sizes = _needed_files({path.name: path.stat().st_size for path in paths})
    shards = [shard for shard in map(SHARD.fullmatch, sizes) if shard]
    if INDEX in sizes and "model.safetensors" not in sizes:
        names = sorted(indexed_files(folder / INDEX))
    elif shards:
        stem, number, count, suffix = shards[0].groups()
        first = min(1, int(number))  # a few models count from 0
        names = [f"{stem}-{index:0{len(number)}}-of-{count}{suffix}" for index in range(first, first + int(count))]
        names.append(f"{stem}{suffix}.index.json")
    else:
        names = []
    return sizes | {name: 0 for name in names if name not in sizes}


def _needed_files(sizes: dict[str, int]) -> dict[str, int]:
    """The files that serving needs, without the copies of the weights in other formats that many repositories hold."""
    names = [name for name in sorted(sizes) if "/" not in name]
    safetensors = [name for name in names if name.endswith(".safetensors")]
    weights = [name for name in safetensors if INDEX in names and SHARD.fullmatch(name)]
    weights = weights or [name for name in safetensors if not name.startswith(MISTRAL_STEM)] or safetensors
    weights = weights or [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]
    return {name: sizes[name] for name in names if name in weights or name.endswith(_SMALL_FILES)}


def _find_in_folder(source: str) -> ModelFiles:
    folder = user_path(source).resolve()
    if not (folder / "config.json").is_file():
        raise BadInputError(f"{source} is not a folder with a config.json. {hub.NAME_A_MODEL}")
    file_bytes = _files_in(folder)
    revision = digest([folder, _fingerprints(folder, file_bytes)])
    return _with_config(source=source, folder=folder, revision=revision, on_hub=False, file_bytes=file_bytes)


def _find_on_hub(source: str, revision: str | None) -> ModelFiles:
    """The model's folder in the hub's cache. If the hub does not answer, what the cache knows of it."""
    problem = None
    try:
        listed = hub.list_files(source, revision)
        file_bytes = _needed_files({name: size for name, size in listed.items() if not name.endswith(_TRAINING_LOGS)})
        # By branch, not by commit: only so does the cache learn where the branch is, which it needs when offline.
        folder = hub.fetch_file(source, "config.json", revision).parent
        for name in file_bytes.keys() & {_MODELOPT_CONFIG, *_SIDE_CONFIGS}:
            hub.fetch_file(source, name, folder.name)
    except hub_errors.HFValidationError:
        raise BadInputError(
            f"The folder {source} does not exist (looked from {Path.cwd()}), and it is no hub id such as org/model. "
            "Check the path."
        ) from None
    except hub.ERRORS as error:
        problem = hub.explain(source, error)
        cached = huggingface_hub.try_to_load_from_cache(source, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise BadInputError(problem) from None
        folder = Path(cached).parent
        file_bytes = _files_in(folder)
    return _with_config(
        source=source, folder=folder, revision=folder.name, on_hub=True, file_bytes=file_bytes, hub_problem=problem
    )


def read_by_vllm(folder: Path, names: Collection[str]) -> set[str]:
    """The files that vLLM loads: every one of a format, unless an index chooses among them."""
    safetensors = {name for name in names if name.endswith(".safetensors")}
    if INDEX in names and safetensors:
        return indexed_files(folder / INDEX)
    return safetensors or {name for name in names if name.endswith(".bin") and not name.endswith(_TRAINER_STATE)}


def read_by_transformers(folder: Path, names: Collection[str]) -> set[str]:
    """The files that transformers loads, by the first of its four names that is there."""
    for name in _IN_TRANSFORMERS_ORDER:
        if name in names:
            return indexed_files(folder / name) if name.endswith(".json") else {name}
    return set()


def indexed_files(index: Path) -> set[str]:
    return set(read_mapping(index).get("weight_map", {}).values())


def tensors_in(path: Path) -> list[Tensor]:
    with safe_open(path, framework="numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return [Tensor(name, path.name, part.get_dtype(), part.get_shape()) for name, part in slices.items()]


# What a checkpoint that someone else quantized says of itself, in its `quantization_config`.


def format_of(config: dict[str, Any]) -> str:
    """The name of the checkpoint's format, such as `awq` or `compressed-tensors`."""
    if method := config.get("quant_method"):
        return str(method).lower()
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "compressed-tensors" if "config_groups" in config else "foreign"


def from_side_file(settings: dict[str, Any]) -> dict[str, Any]:
    """The config in a file of AutoAWQ's or AutoGPTQ's own, in the words that config.json would have."""
    if "w_bit" not in settings:
        return {"quant_method": "gptq"} | settings
    return {"quant_method": "awq", "bits": settings["w_bit"], "group_size": settings.get("q_group_size")} | settings


def weight_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings for weights in each of a compressed-tensors checkpoint's `config_groups`."""
    config_groups = config.get("config_groups") or {}
    return [group.get("weights") or {} for group in config_groups.values() if isinstance(group, dict)]


def bits_of(config: dict[str, Any]) -> float | None:
    """The bits of a weight in the widest layers, or None if the config does not say."""
    name = format_of(config)
    if name == "bitsandbytes":
        return 8 if config.get("load_in_8bit") else 4.5
    stated = config.get("bits") or max((weights.get("num_bits", 0) for weights in weight_settings(config)), default=0)
    if stated:
        return float(stated)
    settings = config | (config.get("quantization") or {})
    type_names = f"{name} {settings.get('quant_type', '')} {settings.get('quant_algo', '')}".lower()
    return bits_in_name(type_names)


def bits_in_name(name: str) -> float | None:
    """The bits of a weight by a format's name, such as W4A16, FP8_DYNAMIC or Int8WeightOnlyConfig."""
    name = name.lower()
    for pattern in (r"w(\d+)a", r"(?:int|fp|float)(\d+)weight", r"(?:int|fp|float)(4)", r"(?:int|fp|float)(\d+)"):
        if found := re.search(pattern, name):
            return int(found[1])
    return None


def microscaling_bits(config: dict[str, Any]) -> float | None:
    """The bits of a weight in FP4, with its share of an 8-bit scale. None for other formats."""
    settings = config | (config.get("quantization") or {})
    names = f"{format_of(config)} {settings.get('format', '')} {settings.get('quant_algo', '')}".lower()
    if "mxfp4" in names:
        return 4 + 8 / 32
    return 4 + 8 / 16 if "nvfp4" in names else None


def leaves_unquantized(config: dict[str, Any], layer: str) -> bool:
    """Whether the checkpoint lists the layer among those that it left alone, in any format's way."""
    settings = config | (config.get("quantization") or {})
    for pattern in (str(pattern) for key in _UNQUANTIZED_KEYS for pattern in settings.get(key) or []):
        if pattern.startswith("re:"):
            if re.match(pattern.removeprefix("re:"), layer):
                return True
        elif fnmatch.fnmatchcase(f".{layer}.", f"*.{pattern}.*"):
            return True
    return False


def group_size_of(config: dict[str, Any]) -> int | None:
    """The largest group size, or None if the weights are not quantized in groups."""
    sizes = [config.get("group_size"), *(weights.get("group_size") for weights in weight_settings(config))]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def describe_quantization(config: dict[str, Any], layer_bits: Iterable[float] = ()) -> str:
    """A checkpoint's label. `layer_bits` are those of the layers that vLLM builds for it, which can be mixed."""
    parts = [f"{format_of(config)} checkpoint"]
    widths = sorted({int(bits) for bits in layer_bits})
    if len(widths) > 1:
        return f"{parts[0]}, {' and '.join(f'{width}-bit' for width in widths)} weights"
    if bits := bits_of(config):
        parts.append(f"{int(bits)}-bit weights")
    if group_size := group_size_of(config):
        parts.append(f"groups of {group_size}")
    return ", ".join(parts)
