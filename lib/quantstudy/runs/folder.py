"""The run folder: the only place where the stages of a study meet."""

import contextlib
import functools
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from quantstudy.errors import BadInputError
from quantstudy.runs.files import file_name, write_atomically
from quantstudy.runs.records import GroupResult, Quantized, Record, Scores

FORMAT = 1
MANIFEST = "run.json"

AnyRecord = TypeVar("AnyRecord", bound=Record)

# Kept here, not on a Run, so that running a notebook's cells again does not lock out their own kernel.
_locks: dict[Path, FileLock] = {}


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        try:
            self.manifest: dict[str, Any] = json.loads((self.folder / MANIFEST).read_text(encoding="utf-8"))
            version = int(self.manifest["format"])
        except (OSError, ValueError, KeyError, TypeError):
            raise BadInputError(
                f"{folder} is not a run: it has no readable {MANIFEST}. Name a folder that a study filled."
            ) from None
        if version > FORMAT:
            raise BadInputError(f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade it.")

    @classmethod
    def create(cls, folder: Path, plan: dict[str, Any], provenance: dict[str, Any]) -> "Run":
        """An earlier run of the same name moves to `.earlier` beside it."""
        claim(folder)
        now = datetime.now(UTC)
        if (folder / MANIFEST).exists():
            (folder.parent / ".earlier").mkdir(exist_ok=True)
            folder.rename(folder.parent / ".earlier" / f"{folder.name}-{now:%Y%m%d-%H%M%S-%f}")
        manifest = {"format": FORMAT, "created": now.isoformat(), "provenance": provenance, "plan": plan}
        write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1))
        return cls(folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def plan(self) -> dict[str, Any]:
        return self.manifest["plan"]

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{file_name(name)}.log"

    def notebook(self, name: str) -> Path:
        return self.folder / "notebooks" / f"{file_name(name)}.ipynb"

    @functools.singledispatchmethod
    def save(self, record: Record) -> None:
        raise TypeError(f"A run does not store a {type(record).__name__}.")

    @save.register
    def _(self, record: GroupResult) -> None:
        self._write("groups", f"{record.number:04d}", record)

    @save.register
    def _(self, record: Scores) -> None:
        self._write("accuracy", record.scheme, record)

    @save.register
    def _(self, record: Quantized) -> None:
        self._write("quantized", record.scheme, record)

    def groups(self) -> list[GroupResult]:
        return self._read("groups", GroupResult)

    def scores(self) -> dict[str, Scores]:
        return {record.scheme: record for record in self._read("accuracy", Scores)}

    def has_scores(self, scheme: str) -> bool:
        return self._path("accuracy", scheme).exists()

    def quantized(self) -> dict[str, Quantized]:
        return {record.scheme: record for record in self._read("quantized", Quantized)}

    def _write(self, kind: str, name: str, record: Record) -> None:
        write_atomically(self._path(kind, name), record.model_dump_json())

    def _path(self, kind: str, name: str) -> Path:
        return self.folder / kind / f"{file_name(name)}.json"

    def _read(self, kind: str, record: type[AnyRecord]) -> list[AnyRecord]:
        return [record.model_validate_json(path.read_bytes()) for path in sorted((self.folder / kind).glob("*.json"))]


def claim(folder: Path) -> None:
    """Makes sure that this process may fill the folder, and keeps other studies out until `release`."""
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise BadInputError(f"{folder} exists and is not a run. Choose another `name` or `output_dir`.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = _locks.setdefault(folder, FileLock(folder.with_name(f".{folder.name}.lock"), thread_local=False))
        lock.acquire(timeout=0)
    except Timeout:
        raise BadInputError(f"Another study is filling {folder}. Wait for it, or choose another `name`.") from None
    except OSError as error:
        raise BadInputError(f"Cannot write in {folder.parent}: {error.strerror}. Change `output_dir`.") from None


def release(folder: Path) -> None:
    with contextlib.suppress(KeyError):
        _locks.pop(folder).release(force=True)
