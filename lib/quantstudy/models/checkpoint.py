"""A model in a folder or on the hub: its config now, its weights when they are needed."""

import errno
import hashlib
import json
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
from huggingface_hub import errors as hub_errors
from pydantic import BaseModel

from quantstudy.errors import BadInputError
from quantstudy.files import read_text, user_path
from quantstudy.models.shape import Shape, read_shape
from quantstudy.paths import COMMAND

WEIGHT_SUFFIXES = (".safetensors", ".bin")
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_HUB_TIMEOUT_SECONDS = 3


class Checkpoint(BaseModel):
    """A model's config, shape and list of files. Its weights may not be downloaded yet."""

    source: str  # as the user wrote it
    folder: Path
    revision: str  # the hub's commit, or a digest of a folder's file names, sizes and dates
    on_hub: bool
    config: dict[str, Any]
    shape: Shape
    file_bytes: dict[str, int]  # 0 where a mirror of the hub gives no sizes

    @property
    def quantization(self) -> dict[str, Any] | None:
        nested = self.config.get("text_config") or {}
        found = self.config.get("quantization_config") or nested.get("quantization_config")
        return found or self.config.get("compression_config")

    @property
    def dtype(self) -> str | None:
        config = self.config | (self.config.get("text_config") or {})
        return config.get("dtype") or config.get("torch_dtype")

    @property
    def weight_file_bytes(self) -> int:
        return sum(size for name, size in self.file_bytes.items() if name.endswith(WEIGHT_SUFFIXES))

    def missing_files(self) -> dict[str, int]:
        return {name: size for name, size in self.file_bytes.items() if not (self.folder / name).exists()}


def find_checkpoint(source: str, revision: str | None = None) -> Checkpoint:
    """Reads the config of a model in a folder or, if there is no such folder, on the hub."""
    folder = user_path(source)
    on_hub = not folder.exists()
    if on_hub:
        folder, file_bytes = _find_on_hub(source, revision)
        revision = folder.name
    else:
        if not (folder / "config.json").is_file():
            raise BadInputError(f"{source} is not a folder with a config.json. Name the folder that holds the model.")
        folder = folder.resolve()
        file_bytes = _files_in(folder)
        listing = [(name, size, (folder / name).stat().st_mtime_ns) for name, size in file_bytes.items()]
        revision = hashlib.sha256(repr((str(folder), listing)).encode()).hexdigest()[:40]
    config = _read_json(folder / "config.json")
    modelopt_config = folder / "hf_quant_config.json"  # where NVIDIA's Model Optimizer describes its quantization
    if modelopt_config.is_file():
        config.setdefault("quantization_config", {"quant_method": "modelopt"} | _read_json(modelopt_config))
    return Checkpoint(
        source=source,
        folder=folder,
        revision=revision,
        on_hub=on_hub,
        config=config,
        shape=read_shape(config, source),
        file_bytes=file_bytes,
    )


def download(checkpoint: Checkpoint, weights: bool = True) -> None:
    """Fetches the checkpoint's missing files from the hub."""
    try:
        for name in checkpoint.missing_files():
            if weights or not name.endswith(WEIGHT_SUFFIXES):
                huggingface_hub.hf_hub_download(checkpoint.source, name, revision=checkpoint.revision)
    except (OSError, httpx.HTTPError) as error:
        raise BadInputError(_explain_hub_error(checkpoint.source, error)) from None
    if weights and not any(name.endswith(WEIGHT_SUFFIXES) for name in checkpoint.file_bytes):
        if checkpoint.on_hub:
            remedy = f"Fetch them with `{COMMAND} plan --download` while online."
        else:
            remedy = "Copy them there."
        raise BadInputError(f"{checkpoint.source} has a config but no weights (*.safetensors or *.bin). {remedy}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadInputError(f"{path}, line {error.lineno}: this is not valid JSON. Fetch the file again.") from None
    if not isinstance(content, dict):
        raise BadInputError(f"{path} is not a JSON object. Fetch the file again.")
    return content


def _files_in(folder: Path) -> dict[str, int]:
    return _needed_files({path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()})


def _needed_files(sizes: dict[str, int]) -> dict[str, int]:
    """The files that serving needs, without the copies of the weights in other formats that many repositories hold."""
    names = [name for name in sorted(sizes) if "/" not in name]
    safetensors = [name for name in names if name.endswith(".safetensors")]
    weights = [name for name in safetensors if not name.startswith("consolidated")] or safetensors
    weights = weights or [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]
    return {name: sizes[name] for name in names if name in weights or name.endswith(_SMALL_FILES)}


def _find_on_hub(source: str, revision: str | None) -> tuple[Path, dict[str, int]]:
    """The model's folder in the hub's cache, and its files' sizes. Offline, those of the cached files."""
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise BadInputError(f"The folder {source} does not exist (looked from {Path.cwd()}). Check the path.")
    try:
        info = huggingface_hub.model_info(source, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS)
        file_bytes = _needed_files({file.rfilename: file.size or 0 for file in info.siblings or []})
        # By branch, not by commit: only so does the cache learn where the branch is, which it needs when offline.
        config = huggingface_hub.hf_hub_download(source, "config.json", revision=revision)
        if "hf_quant_config.json" in file_bytes:
            huggingface_hub.hf_hub_download(source, "hf_quant_config.json", revision=info.sha)
        return Path(config).parent, file_bytes
    except hub_errors.HFValidationError:
        raise BadInputError(f"`{source}` is neither a folder nor a hub id such as org/model. Check it.") from None
    except (OSError, httpx.HTTPError) as error:
        cached = huggingface_hub.try_to_load_from_cache(source, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise BadInputError(_explain_hub_error(source, error)) from None
        return Path(cached).parent, _files_in(Path(cached).parent)


def _explain_hub_error(source: str, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    login = f"log in with `{COMMAND} exec hf auth login`"
    if isinstance(error, hub_errors.GatedRepoError):
        return f"{source} is gated: accept its terms at https://huggingface.co/{source}, then {login}."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"{source} has no such revision. Check `revision` against https://huggingface.co/{source}."
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return f"{source} has no config.json. Choose a checkpoint in the transformers layout (GGUF is not)."
    if status in (401, 403, 404):
        return (
            f"The model {source} is not a folder here, and the hub has none by that name that you may read "
            f"(HTTP {status}). Check the spelling; if it is private or gated, {login}."
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"The disk filled up while downloading {source}. Free some space, or point HF_HOME at a larger disk."
    return (
        f"The hub cannot be reached ({type(error).__name__}), and {source} is not in the local cache. "
        f"Run `{COMMAND} plan --download` on a machine that is online and copy its cache, or name a folder."
    )
