"""What studies share: checkpoints and vLLM's compiled graphs."""

import os
import shutil
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantstudy"
    return Path(os.environ.get("QUANTSTUDY_CACHE") or default).expanduser().resolve()


def free_disk_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
