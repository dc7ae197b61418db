"""What studies share: checkpoints and vLLM's compiled graphs."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from quantstudy.errors import BadInputError, suggest

# Only these are ever cleared, in case QUANTSTUDY_CACHE names a folder that holds other things too.
_PARTS = ("vllm", "inductor", "calibration", "prompts", "inputs", "plans", "searches", "logs")


class Entry(NamedTuple):
    """A folder of the cache that can be cleared, with its size in bytes."""

    name: str
    path: Path
    size: int


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantstudy"
    return Path(os.environ.get("QUANTSTUDY_CACHE") or default).expanduser().resolve()


def free_disk_bytes(folder: Path) -> int:
    """The free space on the disk that holds a folder, which need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free


def cache_entries() -> list[Entry]:
    checkpoints = sorted((cache_folder() / "checkpoints").glob("*"))
    parts = [cache_folder() / part for part in _PARTS]
    return [Entry(path.name, path, _folder_bytes(path)) for path in checkpoints + parts if path.is_dir()]


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def clear_cache(names: list[str]) -> list[Entry]:
    """Deletes the named entries, or with no names all, and returns them."""
    entries = {entry.name: entry for entry in cache_entries()}
    for name in names:
        if name not in entries:
            hint = suggest(name, entries) if entries else "It is empty."
            raise BadInputError(f"The cache has no `{name}`. {hint}")
    chosen = [entries[name] for name in dict.fromkeys(names or entries)]
    for entry in chosen:
        # Renamed first, so that half a checkpoint is never taken for a whole one.
        renamed = entry.path.rename(entry.path.with_name(f".cleared-{os.getpid()}"))
        shutil.rmtree(renamed)
    return chosen
