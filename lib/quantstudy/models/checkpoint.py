"""A model in a folder or on the hub: its config now, its weights when they are needed."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from pydantic import BaseModel
from safetensors import SafetensorError

from quantstudy.errors import BadInputError
from quantstudy.files import digest, fingerprint, is_whole_safetensors, read_mapping, user_path
from quantstudy.models import hub
from quantstudy.models.folders import ADAPTER_CONFIG, describe_adapter, describe_folder
from quantstudy.models.quant_config import from_side_file
from quantstudy.models.shape import Shape
from quantstudy.models.weight_files import (
    INDEX,
    MISTRAL_STEM,
    SHARD,
    WEIGHT_SUFFIXES,
    Tensor,
    indexed_files,
    tensors_in,
    tensors_on_hub,
)
from quantstudy.paths import COMMAND

_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_TRAINING_LOGS = ("_results.json", "trainer_state.json")  # a mirror of the hub may list them and not serve them
_MODELOPT_CONFIG = "hf_quant_config.json"  # where NVIDIA's Model Optimizer describes its quantization
_SIDE_CONFIGS = ("quant_config.json", "quantize_config.json")  # where the first AutoAWQ and AutoGPTQ did
_LFS_POINTER = b"version https://git-lfs"


class ModelFiles(BaseModel):
    """A model's config and list of files. Its weights may not be downloaded yet."""

    source: str  # as the user wrote it
    folder: Path
    revision: str  # the hub's commit, or a digest of a folder's file names, sizes and dates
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
        """What names it from any folder."""
        return self.source if self.on_hub else str(self.folder)

    @property
    def dtype(self) -> str | None:
        config = self.config | (self.config.get("text_config") or {})
        return config.get("dtype") or config.get("torch_dtype")

    @property
    def has_mistral_layout_too(self) -> bool:
        unneeded = [
            path for path in self.folder.glob(f"{MISTRAL_STEM}*.safetensors") if path.name not in self.file_bytes
        ]
        return "params.json" in self.file_bytes or bool(unneeded)

    @property
    def weight_file_bytes(self) -> int:
        """0 unless the size of every file is known."""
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
        return digest({name: fingerprint(self.folder / name) for name in self.file_bytes if name not in missing})

    def lfs_pointers(self) -> list[str]:
        """The files that a clone without Git LFS has left as short notes."""
        small = [name for name, size in self.file_bytes.items() if 0 < size < 200 and (self.folder / name).exists()]
        return sorted(name for name in small if (self.folder / name).read_bytes().startswith(_LFS_POINTER))

    def damaged_files(self) -> list[str]:
        """The safetensors files that are here, and are shorter than their headers say."""
        here = sorted(name for name in self.file_bytes.keys() - self.missing_files() if name.endswith(".safetensors"))
        return [name for name in here if not is_whole_safetensors(self.folder / name)]

    def tensors(self) -> list[Tensor]:
        """From the headers of its safetensors files, here or on the hub. It is empty if they cannot be read."""
        names = [name for name in self.weight_files if name.endswith(".safetensors")]
        with contextlib.suppress(SafetensorError, hub_errors.SafetensorsParsingError, *hub.ERRORS):
            if self.on_hub and not self.hub_problem and self.missing_files().keys() & set(names):
                return tensors_on_hub(self.source, self.revision)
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
        if checkpoint.on_hub:
            remedy = f"Fetch them with `{COMMAND} plan --download` while online."
        else:
            remedy = "Copy them there."
        lack = f"{checkpoint.source} has a config but no weights (*.safetensors or *.bin). {remedy}"
        raise BadInputError(checkpoint.hub_problem or lack)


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
        raise BadInputError(describe_folder(source, folder))
    file_bytes = _files_in(folder)
    present = {name: size for name, size in file_bytes.items() if (folder / name).exists()}
    listing = [(name, size, (folder / name).stat().st_mtime_ns) for name, size in present.items()]
    revision = hashlib.sha256(repr((str(folder), listing)).encode()).hexdigest()[:40]
    return _with_config(source=source, folder=folder, revision=revision, on_hub=False, file_bytes=file_bytes)


def _find_on_hub(source: str, revision: str | None) -> ModelFiles:
    """The model's folder in the hub's cache. If the hub does not answer, what the cache knows of it."""
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise BadInputError(f"The folder {source} does not exist (looked from {Path.cwd()}). Check the path.")
    problem = None
    try:
        listed = hub.list_files(source, revision)
        file_bytes = _needed_files({name: size for name, size in listed.items() if not name.endswith(_TRAINING_LOGS)})
        if ADAPTER_CONFIG in listed and "config.json" not in listed:
            raise BadInputError(describe_adapter(source, hub.fetch_file(source, ADAPTER_CONFIG, revision)))
        # By branch, not by commit: only so does the cache learn where the branch is, which it needs when offline.
        folder = hub.fetch_file(source, "config.json", revision).parent
        for name in file_bytes.keys() & {_MODELOPT_CONFIG, *_SIDE_CONFIGS}:
            hub.fetch_file(source, name, folder.name)
    except hub_errors.HFValidationError:
        raise BadInputError(f"`{source}` is neither a folder nor a hub id such as org/model. Check it.") from None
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
