"""The run folder: the only place where the stages of a study meet."""

import contextlib
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.files import file_name, own_files, user_path, write_atomically
from quantstudy.runs import migrations
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import GroupResult, Quantized, Scores
from quantstudy.versions import provenance

FORMAT = 2
MANIFEST = "run.json"
INDEX = "index.html"  # beside published runs
RECORDS = ("groups", "accuracy", "quantized")

Stored = GroupResult | Scores | Quantized
AnyRecord = TypeVar("AnyRecord", GroupResult, Scores, Quantized)

# Kept here, not on a Run, so that running a notebook's cells again does not lock out their own kernel.
_locks: dict[Path, FileLock] = {}


class Provenance(BaseModel):
    system: str
    python: str
    packages: dict[str, str]


class Manifest(BaseModel):
    """The content of run.json."""

    format: int
    created: str
    provenance: Provenance
    plan: Plan
    published_as: str | None = None  # its folder, as its readers name it


class Run:
    """A run's folder, of this format or an earlier one."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = user_path(folder).resolve()
        try:
            stored = json.loads((self.folder / MANIFEST).read_bytes())
            version = int(stored["format"])
            if version > FORMAT:
                raise BadInputError(
                    f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade it."
                )
            if version == 1:
                stored["plan"] = migrations.plan_from_format_1(stored["plan"])
            self.manifest = Manifest.model_validate(stored)
        except (OSError, ValueError, KeyError, TypeError):
            raise BadInputError(
                f"{folder} is not a run: it has no readable {MANIFEST}. Name a folder that a study filled."
            ) from None

    @classmethod
    def create(cls, folder: Path, plan: Plan, created: str = "") -> "Run":
        """Writes the manifest. Whatever records the folder holds must be valid for this plan."""
        manifest = Manifest(
            format=FORMAT,
            created=created or datetime.now(UTC).isoformat(),
            provenance=Provenance(**provenance()),
            plan=plan,
        )
        write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=1))
        return cls(folder)

    def set_aside(self) -> Path:
        """Copies the run, whole, to `.earlier` beside it."""
        copy = self.folder.parent / ".earlier" / f"{self.folder.name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        try:
            return Path(shutil.copytree(self.folder, copy, ignore=shutil.ignore_patterns(self.sketches.name)))
        except OSError as error:
            shutil.rmtree(copy, ignore_errors=True)
            raise ExplainedError(
                f"The results that this study replaces cannot be copied to {copy.parent}, so nothing was changed. "
                f"Free some space, or choose another `name`. ({str(error)[:300]})"
            ) from None

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def plan(self) -> Plan:
        return self.manifest.plan

    @property
    def is_published(self) -> bool:
        """Whether it lies in a folder of published runs. A study that has run in a folder leaves its launcher's log."""
        return (self.folder.parent / INDEX).exists() and self.report.exists() and not self.log("launcher").exists()

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def sketches(self) -> Path:
        """What the reference predicted, for the others to be compared with."""
        return self.folder / "sketches"

    @property
    def answers(self) -> Path:
        """What the servers answered to each item, so that none is asked twice."""
        return self.folder / "answers"

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{file_name(name)}.log"

    def notebook(self, name: str) -> Path:
        return self.folder / "notebooks" / f"{file_name(name)}.ipynb"

    def save(self, record: Stored) -> None:
        write_atomically(self.path_of(record), record.model_dump_json())

    def groups(self) -> list[GroupResult]:
        groups = self._read("groups", GroupResult)
        for group in groups:
            migrations.complete_group(group, self.plan.study)
        return groups

    def group(self, number: int) -> GroupResult | None:
        return next((result for result in self.groups() if result.number == number), None)

    def scores(self) -> dict[str, Scores]:
        records = self._read("accuracy", Scores)
        for scores in records:
            migrations.complete_scores(scores, self.plan.study)
        return {scores.scheme: scores for scores in records}

    def forget(self, record: Stored) -> None:
        self.path_of(record).unlink()

    def quantized(self) -> dict[str, Quantized]:
        return {record.scheme: record for record in self._read("quantized", Quantized)}

    def record_files(self) -> list[Path]:
        records: list[Stored] = [*self.groups(), *self.scores().values(), *self.quantized().values()]
        return list(map(self.path_of, records))

    def path_of(self, record: Stored) -> Path:
        if isinstance(record, GroupResult):
            return self.path("groups", f"{record.number:04d}")
        return self.path("accuracy" if isinstance(record, Scores) else "quantized", record.scheme)

    def path(self, kind: str, name: str) -> Path:
        return self.folder / kind / f"{file_name(name)}.json"

    def _read(self, kind: str, record: type[AnyRecord]) -> list[AnyRecord]:
        records = []
        for path in own_files(self.folder / kind, r"\d+\.json" if kind == "groups" else r"[a-z0-9_][a-z0-9._-]*\.json"):
            try:
                stored = record.model_validate_json(path.read_bytes())
            except ValidationError:
                raise BadInputError(
                    f"{path} is damaged. Move it away, and a study will measure that part again."
                ) from None
            if path == self.path_of(stored):  # a copy under another name is no record
                records.append(stored)
        return records


def claim(folder: Path) -> None:
    """Makes sure that this process may fill the folder, and keeps other studies out until `release`."""
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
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
