"""This module keeps the cache of checkpoints and compiled graphs that studies share. It deletes only its own files."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from quantstudy.errors import BadInputError, DiskFullError, is_disk_full, writing_in
from quantstudy.files import digest, is_whole_safetensors, write_atomically
from quantstudy.paths import COMMAND, OWNER_ONLY

CHECKPOINT_MARK = "quantstudy-checkpoint.json"
_WORK = "quantstudy-work"
_WORK_MARK = ".made-by-quantstudy"
_ELSEWHERE = "Point QUANTSTUDY_CACHE at another folder."
_PROBE_BYTES = 10**6


class CheckpointMark(BaseModel):
    """What quantstudy wrote into a checkpoint's folder."""

    seconds: float  # that quantizing took
    files: dict[str, tuple[int, str]]  # each one's size and SHA-256

    @property
    def digest(self) -> str:
        return digest(self.files)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantstudy"
    return Path(os.environ.get("QUANTSTUDY_CACHE") or default).expanduser().resolve()


def work_folder(part: str) -> Path:
    """Where one kind of by-product goes, such as compiled graphs or logs."""
    work = cache_folder() / _WORK
    if not (work / _WORK_MARK).exists():
        # The mark is looked for again, since another process may have made the folder meanwhile.
        if any(path.name != _WORK_MARK for path in work.glob("*")) and not (work / _WORK_MARK).exists():
            raise BadInputError(f"{work} holds files that quantstudy did not write. {_ELSEWHERE}")
        with writing_in(work, _ELSEWHERE):
            work.mkdir(parents=True, exist_ok=True)
            (work / _WORK_MARK).touch()
    if work.stat().st_mode & 0o077:  # it holds users' prompts, calibration text and logs
        with writing_in(work, "Users cannot share a cache. " + _ELSEWHERE):
            work.chmod(OWNER_ONLY)
    return work / part


def free_disk_bytes(folder: Path) -> int:
    """The free space on the disk that holds a folder, which need not exist yet."""
    return shutil.disk_usage(_nearest_existing(folder)).free


def require_room(*folders: Path) -> None:
    """Raises if a disk is full, before later steps fail obscurely. It tries a write, which also finds a spent quota."""
    for folder in (*folders, Path(tempfile.gettempdir())):
        try:
            with tempfile.TemporaryFile(dir=_nearest_existing(folder)) as probe:
                os.posix_fallocate(probe.fileno(), 0, _PROBE_BYTES)
        except OSError as error:
            if is_disk_full(error):
                raise DiskFullError(folder) from None


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def mark_checkpoint(folder: Path, seconds: float) -> None:
    names = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
    hashes = hashes_of(folder, names)
    files = {name: ((folder / name).stat().st_size, hashes[name]) for name in names}
    write_atomically(folder / CHECKPOINT_MARK, CheckpointMark(seconds=seconds, files=files).model_dump_json())


def mark_of(folder: Path) -> CheckpointMark | None:
    with contextlib.suppress(OSError, ValueError):
        return CheckpointMark.model_validate(json.loads((folder / CHECKPOINT_MARK).read_bytes()))
    return None


def damaged_file(folder: Path, reads_all: bool = False) -> Path | None:
    """Finds a checkpoint's first damaged file, by sizes and headers. With `reads_all` it compares hashes too."""
    mark = mark_of(folder)
    files = mark.files if mark else {}
    for name, (size, _) in files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return folder / name
    for path in sorted(folder.glob("[!.]*.safetensors")):
        if not is_whole_safetensors(path):
            return path
    hashes = hashes_of(folder, list(files) if reads_all else [])
    return next((folder / name for name, found in hashes.items() if found != files[name][1]), None)


def hashes_of(folder: Path, names: list[str]) -> dict[str, str]:
    def hash_of(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(hash_of, names), strict=True))


def cache_entries(names: Sequence[str]) -> dict[Path, int]:
    """The cache's folders of these names, or with no names all, and the bytes that clearing each would free."""
    checkpoints = [folder for folder in sorted((cache_folder() / "checkpoints").glob("[!.]*")) if mark_of(folder)]
    work = cache_folder() / _WORK
    parts = sorted(work.glob("[!.]*")) if (work / _WORK_MARK).exists() else []
    known = {folder.name: folder for folder in checkpoints + parts if folder.is_dir() and not folder.is_symlink()}
    for name in names:
        if name not in known:
            raise BadInputError(f"The cache has no `{name}` of quantstudy's own. `{COMMAND} cache` lists what it has.")
    folders = [known[name] for name in names or known]
    return {folder: sum(path.lstat().st_size for path in _clearable_files(folder)) for folder in folders}


def _clearable_files(folder: Path) -> list[Path]:
    mark = mark_of(folder)
    found = [path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()]
    return [path for path in found if not mark or str(path.relative_to(folder)) in (CHECKPOINT_MARK, *mark.files)]


def remove_checkpoint(folder: Path) -> None:
    """Deletes the files that a checkpoint's mark lists. Any others are left in a folder `kept-from-*`."""
    if not mark_of(folder):
        return
    # Renamed first, so that half a checkpoint is never taken for a whole one.
    renamed = folder.replace(tempfile.mkdtemp(prefix=f"kept-from-{folder.name}-", dir=folder.parent))
    for path in sorted(_clearable_files(renamed), key=lambda path: path.name == CHECKPOINT_MARK):
        path.unlink()
    for path in [*sorted(renamed.rglob("*/"), reverse=True), renamed]:
        with contextlib.suppress(OSError):
            path.rmdir()
    if renamed.exists():
        print(f"The files that quantstudy did not write in {folder.name} are now in {renamed}.")


def clear_entry(folder: Path) -> None:
    """Deletes one of the folders that `cache_entries` gives."""
    if folder.parent.name == _WORK:
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}-cleared-{os.getpid()}")))
    else:
        remove_checkpoint(folder)
