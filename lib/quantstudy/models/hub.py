"""Requests to the model hub are repeated while it is busy, and its failures are explained."""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import tenacity
from huggingface_hub import errors as hub_errors
from huggingface_hub.constants import HF_HOME

from quantstudy.cache import work_folder
from quantstudy.errors import is_disk_full
from quantstudy.files import digest, read_or_set_aside, write_atomically
from quantstudy.paths import COMMAND
from quantstudy.redaction import scrub

_http = sys.modules[hub_errors.HTTPError.__module__]  # httpx or httpx2, by the hub's release
ERRORS = (OSError, _http.HTTPError)
_TIMEOUT_SECONDS = 15
_PROBE_SECONDS = 3
NAME_A_MODEL = (
    "Name a whole model that `save_pretrained` wrote, such as a Trainer's checkpoint-N. GGUF is not read, and an "
    "adapter must first be merged with peft's `merge_and_unload`."
)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_passing(error: BaseException) -> bool:
    """Whether the hub is there but busy. A machine that is offline should not wait."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        return _is_passing(error.__cause__)
    return isinstance(error, _http.ReadTimeout) or _status(error) in (429, 500, 502, 503, 504)


_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_passing),
    wait=tenacity.wait_exponential(),
    stop=tenacity.stop_after_attempt(4),
    reraise=True,
)


@_patiently
def list_files(source: str, revision: str | None) -> dict[str, int]:
    """A repository's files with their sizes, which are 0 where a mirror gives none."""
    info = huggingface_hub.model_info(source, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    return {file.rfilename: file.size or 0 for file in info.siblings or []}


@_patiently
def fetch_file(source: str, name: str, revision: str | None) -> Path:
    return Path(huggingface_hub.hf_hub_download(source, name, revision=revision))


@functools.cache
def has_data_set(name: str) -> bool:
    """Whether the `datasets` library has a data set in its cache, or could fetch it."""
    cache = Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"))
    if (cache / name.replace("/", "___")).is_dir():
        return True
    with contextlib.suppress(*ERRORS):
        return bool(huggingface_hub.dataset_info(name, timeout=_PROBE_SECONDS))
    return False


def tensor_headers(source: str, revision: str) -> list[Any]:
    """Lists each tensor's name, file, dtype and shape without a download. A commit never changes, so it is cached."""
    path = work_folder("headers") / f"{digest([source, revision])}.json"
    rows = read_or_set_aside(path, json.loads)
    if not rows:
        files = huggingface_hub.get_safetensors_metadata(source, revision=revision).files_metadata
        rows = [
            (name, file, tensor.dtype, tensor.shape)
            for file, header in files.items()
            for name, tensor in header.tensors.items()
        ]
        write_atomically(path, json.dumps(rows))
    return rows


def explain(source: str, error: BaseException) -> str:
    """What went wrong with the hub, and what to do."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = _status(error)
    login = f"log in with `{COMMAND} exec hf auth login`"
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return f"{source} has no config.json. {NAME_A_MODEL}"
    if status in (401, 403, 404):
        words = scrub(" ".join(str(getattr(error, "server_message", None) or error).split())[:400])
        refusal = f'{source} is not a folder here, and the hub does not give it (HTTP {status}): "{words}"'
        if status == 403:  # the hub knows who asks, and says why it refuses
            return f"{refusal} See https://huggingface.co/{source}."
        return f"{refusal} Check the spelling and `revision`. If it is private or gated, accept its terms and {login}."
    if _is_passing(error):
        return f"The hub is slow or limiting your requests, so {source} cannot be fetched. Try again later, or {login}."
    if is_disk_full(error):
        return f"The disk filled up while downloading {source}. Free some space, or point HF_HOME at a larger disk."
    return (
        f"The hub cannot be reached ({type(error).__name__}), and {source} is not whole in the local cache. "
        f"Run `{COMMAND} plan --download` on a machine that is online and copy its cache, or name a folder."
    )
