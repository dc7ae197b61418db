"""Reading users' files, writing files whole, and naming them safely."""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy.errors import BadInputError, DiskFullError

_HASHED_BYTES = 10**7


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that a reader sees the old file or the new one, never part of either."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(path.parent) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def files_under(path: Path) -> dict[str, Path]:
    """Lists a file, or a folder's files without hidden ones and runs, by their names from its parent."""
    found = [path] if path.is_file() else []
    for folder, folders, files in os.walk(path, followlinks=True):
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__pycache__")) and not Path(folder, name, "run.json").exists()
        ]
        found += [Path(folder, name) for name in files if not name.startswith(".")]
    return {str(file.relative_to(path.parent)): file for file in sorted(found) if file.is_file()}


def own_files(folder: Path, pattern: str) -> list[Path]:
    """The folder's files whose whole names match. Finders and sync tools leave others, such as `._1` and `1 (copy)`."""
    return [path for path in sorted(folder.glob("*")) if re.fullmatch(pattern, path.name)]


def fingerprint(path: Path) -> str:
    """A hash that changes when a file under the path does. Large files are known by their size and date."""
    marks: dict[str, object] = {}
    for name, file in files_under(path).items():
        stat = file.stat()
        inner_name = name.partition("/")[2]
        if stat.st_size <= _HASHED_BYTES:
            marks[inner_name] = hashlib.sha256(file.read_bytes()).hexdigest()
        else:
            marks[inner_name] = (stat.st_size, stat.st_mtime_ns)
    return digest(marks)


def digest(value: Any) -> str:
    """A short hash of a value's JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_name(name: str) -> str:
    """Any name as one harmless path part, different for different names."""
    safe = re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip(".-")[:60]
    return safe if safe == name else f"{safe}-{digest(name)[:6]}".lstrip("-")


def user_path(path: str | Path) -> Path:
    """A path as a user typed it, with `~` expanded."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        first = Path(path).parts[0]
        raise BadInputError(
            f"`{first}` is no user's home folder. Write `~/` for your own, or `./{first}` if that is its name."
        ) from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Like `read_text`, for a file that may be too large to hold."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as text:
            yield text
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None


def read_text(path: Path) -> str:
    """A user's text file in UTF-8, UTF-16 or UTF-32, with any line ending."""
    try:
        raw = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(raw), encoding=json.detect_encoding(raw)).read()
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
