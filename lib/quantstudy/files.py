"""Reading users' files, writing files whole, and naming them safely."""

import codecs
import contextlib
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from quantstudy.errors import BadInputError, DiskFullError, is_disk_full

T = TypeVar("T")

MOST_TEXT_BYTES = 50 * 10**6  # of a config, a recipe or a template
_HASHED_BYTES = 10**7
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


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
        if is_disk_full(error):
            raise DiskFullError(path.parent) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path, damaged: Path | None = None) -> None:
    """Renames a damaged file, or a folder that holds one, and says so."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in itertools.count())
    renamed = path.rename(next(name for name in names if not name.exists()))
    print(f"{damaged or path} is damaged. It is set aside as {renamed.name}, and will be made again.", flush=True)


def read_or_set_aside(path: Path, parse: Callable[[bytes], T]) -> T | None:
    """The content of a file that can be made again, or None if it is missing or damaged."""
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        set_aside(path)
        return None


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON file that holds one object."""
    content = parse_json(read_text(path), str(path))
    if not isinstance(content, dict):
        raise BadInputError(f"{path} is not a JSON object. Fetch the file again.")
    return content


def is_whole_safetensors(path: Path) -> bool:
    """Whether the file is as long as its header says."""
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(path, framework="numpy")
    except SafetensorError:
        return False
    return True


def files_under(path: Path) -> dict[str, Path]:
    """Lists a file or a folder's files, keyed by their paths from its parent. Hidden files and runs are left out."""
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
    if "\0" in str(path):
        raise BadInputError("A path cannot hold a null character. In YAML, write `\\` only inside single quotes.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise BadInputError(f"`{Path(path).parts[0]}` is no user's home folder. Begin with `~/` or `./`.") from None


def suffix_of(path: str | Path) -> str:
    """The ending that gives a file's format, as `.jsonl` does in `log.jsonl.gz`."""
    path = Path(str(path).lower())
    suffix = (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix
    return ".jsonl" if suffix in (".ndjson", ".jsonlines") else suffix


def open_bytes(path: Path) -> io.BufferedReader:
    """A user's file, unpacked if its name says that it is compressed."""
    raw = path.open("rb")
    if path.suffix.lower() not in _COMPRESSIONS:
        return raw
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, _COMPRESSIONS[path.suffix.lower()]))


def _drop_cut_character(error: UnicodeError) -> tuple[str, int]:
    """Drops a last character that is incomplete, as in a log that is still being written."""
    if isinstance(error, UnicodeDecodeError) and error.reason == "unexpected end of data":
        return "", error.end
    raise error


codecs.register_error("cut", _drop_cut_character)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """A user's text file in UTF-8, UTF-16 or UTF-32, with any line ending."""
    try:
        with open_bytes(path) as raw:
            errors = "cut" if suffix_of(path) == ".jsonl" else "strict"
            yield io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4]), errors=errors)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror or error}. Check the path and the file.") from None
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8 or, if it is compressed, unpack it.") from None


def read_text(path: Path, most: int = MOST_TEXT_BYTES) -> str:
    with open_text(path) as file:
        text = file.read(most + 1)
    if len(text) > most:
        raise BadInputError(f"{path} is larger than {most:,} bytes, the limit for such a file. Is it the right one?")
    return text


def parse_json(text: str, place: str) -> Any:
    """Parses a user's JSON. A refusal names `place` and quotes no text, and pydantic limits the depth to 200."""
    try:
        return from_json(text)
    except ValueError as error:
        raise BadInputError(f"{place}: this is not valid JSON ({error}). Mend it.") from None
