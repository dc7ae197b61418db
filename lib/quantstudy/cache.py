"""What studies share: checkpoints and vLLM's compiled graphs."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from quantstudy.errors import BadInputError, suggest

# Only these are ever cleared, in case QUANTSTUDY_CACHE names a folder that holds other things too.
_PARTS = ("vllm", "calibration", "prompts", "inputs", "logs")


class Entry(NamedTuple):
    name: str
    path: Path
    size: int


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantstudy"
    return Path(os.environ.get("QUANTSTUDY_CACHE") or default).expanduser().resolve()


def free_disk_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def cache_entries() -> list[Entry]:
    paths = [*sorted((cache_folder() / "checkpoints").glob("*")), *(cache_folder() / part for part in _PARTS)]
    return [
        Entry(path.name, path, sum(file.stat().st_size for file in path.rglob("*") if file.is_file()))
        for path in paths
        if path.is_dir()
    ]


def clear_cache(names: list[str]) -> list[Entry]:
    """The named entries, or with no names all."""
    entries = {entry.name: entry for entry in cache_entries()}
    if unknown := [name for name in names if name not in entries]:
        raise BadInputError(
            f"The cache has no `{unknown[0]}`. {suggest(unknown[0], entries) if entries else 'It is empty.'}"
        )
    chosen = [entries[name] for name in dict.fromkeys(names or entries)]
    for entry in chosen:
        # Renamed first, so that half a checkpoint is never taken for a whole one.
        shutil.rmtree(entry.path.rename(entry.path.with_name(f".cleared-{os.getpid()}")))
    return chosen
