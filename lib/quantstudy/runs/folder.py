"""The run folder: the only place where the stages of a study meet."""

import contextlib
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from quantstudy.config.named_files import has_private_text
from quantstudy.errors import BadInputError, ExplainedError, writing_in
from quantstudy.files import (
    file_name,
    is_whole_safetensors,
    own_files,
    read_or_set_aside,
    set_aside,
    user_path,
    write_atomically,
)
from quantstudy.paths import OWNER_ONLY
from quantstudy.runs import migrations
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import GroupResult, Quantized, Scores
from quantstudy.versions import own_commit, provenance

FORMAT = 3
MANIFEST = "run.json"
_SPARE = "run.spare.json"  # a copy, since without the manifest no record can be read
INDEX = "index.html"  # beside published runs
RECORDS = ("groups", "accuracy", "quantized")

Stored = GroupResult | Scores | Quantized
AnyRecord = TypeVar("AnyRecord", GroupResult, Scores, Quantized)

_KINDS: dict[str, Any] = dict(zip(RECORDS, (GroupResult, Scores, Quantized), strict=True))

# Kept here, not on a Run, so that running a notebook's cells again does not lock out their own kernel.
_locks: dict[Path, FileLock] = {}


class Provenance(BaseModel):
    system: str
    python: str
    packages: dict[str, str]
    commit: str | None = None  # of quantstudy


class Manifest(BaseModel):
    """The content of run.json."""

    format: int
    created: str
    provenance: Provenance
    plan: Plan
    published_as: str | None = None  # its folder, as its readers name it
    first_format: int | None = None  # in which it was measured, if it has since been copied into a later one

    @property
    def measured_in(self) -> int:
        return self.first_format or self.format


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
            self._secrets = migrations.secrets_in(stored["plan"])
            stored = self._without_secrets(stored)
            if version == 1:
                stored["plan"] = migrations.plan_from_format_1(stored["plan"])
            if version <= 2:
                stored["plan"] = migrations.plan_from_format_2(stored["plan"])
            self.manifest = Manifest.model_validate(stored)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            if (self.folder / _SPARE).exists() or (self.folder / "groups").is_dir():
                raise _damaged_manifest(self.folder) from None
            raise BadInputError(
                f"{folder} is not a run: it has no readable {MANIFEST}. Name a folder that a study filled."
            ) from None

    @classmethod
    def create(cls, folder: Path, plan: Plan, created: str = "") -> "Run":
        """Writes the manifest. Whatever records the folder holds must be valid for this plan."""
        manifest = Manifest(
            format=FORMAT,
            created=created or datetime.now(UTC).isoformat(),
            provenance=Provenance(**provenance(), commit=own_commit()),
            plan=plan,
        )
        folder.mkdir(parents=True, exist_ok=True)
        if has_private_text(plan.study):
            folder.chmod(OWNER_ONLY)
        for name in (MANIFEST, _SPARE):
            write_atomically(folder / name, manifest.model_dump_json(indent=1))
        return cls(folder)

    def forget_stale_texts(self) -> None:
        """Deletes the texts of tasks that their scheme has no score on, which an earlier study in the folder left."""
        scored = {self.texts(name, task.task) for name, scores in self.scores().items() for task in scores.tasks}
        for path in set(self.text_files()) - scored:
            path.unlink()

    def set_aside(self) -> Path:
        """Copies the run, whole, to `.earlier` beside it."""
        copy = self.folder.parent / ".earlier" / f"{self.folder.name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        try:
            copy.mkdir(OWNER_ONLY, parents=True)  # until it is whole and gets the run's own permissions
            ignored = shutil.ignore_patterns(self.sketches.name)
            return Path(shutil.copytree(self.folder, copy, ignore=ignored, dirs_exist_ok=True))
        except OSError as error:
            shutil.rmtree(copy, ignore_errors=True)
            raise ExplainedError(
                f"The results that this study replaces cannot be copied to {copy.parent}, so nothing was changed. "
                f"Free some space, or choose another `name`. ({str(error)[:300]})"
            ) from None

    def stored_json(self, path: Path) -> Any:
        """The manifest or a record, in the format that it was stored in."""
        return self._without_secrets(json.loads(path.read_bytes()))

    def _without_secrets(self, stored: Any) -> Any:
        return migrations.without_secrets(stored, self._secrets) if self._secrets else stored

    def set_aside_damaged(self) -> None:
        """Moves damaged records and sketches out of the way, so that a study makes them again."""
        for kind, record in _KINDS.items():
            for path in self._files_of(kind):
                if not self._parsed(path, record):
                    set_aside(path)
        for folder in own_files(self.sketches, r"[0-9a-f]+"):
            files = own_files(folder, r"[0-9a-f]+\.safetensors")
            if damaged := next((path for path in files if not is_whole_safetensors(path)), None):
                set_aside(folder, damaged)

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

    def texts(self, scheme: str, task: str) -> Path:
        """The requests and answers of a scheme's items. They are no record, and a private log's are never published."""
        return self.folder / "texts" / file_name(scheme) / f"{file_name(task)}.json"

    def lm_eval(self, scheme: str) -> Path:
        """Where lm-eval's own logger writes the scheme's results and samples."""
        return self.folder / "lm_eval" / file_name(scheme)

    def text_files(self) -> list[Path]:
        return sorted(self.folder.glob("texts/*/*.json"))

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{file_name(name)}.log"

    def notebook(self, name: str) -> Path:
        return self.folder / "notebooks" / f"{file_name(name)}.ipynb"

    def save(self, record: Stored) -> None:
        write_atomically(self.path_of(record), record.model_dump_json())

    def groups(self, but: int | None = None) -> list[GroupResult]:
        groups = [group for group in self._read("groups", GroupResult) if group.number != but]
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
        for path in self._files_of(kind):
            stored = self._parsed(path, record)
            if not stored:
                raise BadInputError(
                    f"{path} is damaged. Run the study again, which sets it aside and measures that part."
                )
            if path == self.path_of(stored):  # a copy under another name is no record
                records.append(stored)
        return records

    def _files_of(self, kind: str) -> list[Path]:
        return own_files(self.folder / kind, r"\d+\.json" if kind == "groups" else r"[a-z0-9_][a-z0-9._-]*\.json")

    def _parsed(self, path: Path, record: type[AnyRecord]) -> AnyRecord | None:
        with contextlib.suppress(ValueError):
            return record.model_validate_json(
                json.dumps(self.stored_json(path)) if self._secrets else path.read_bytes()
            )
        return None


def _damaged_manifest(folder: Path) -> BadInputError:
    if (folder / _SPARE).exists():
        remedy = f"Copy {_SPARE} over it, or run the study again, which does so."
    else:
        remedy = "Restore it from a copy of the run. Without it, move the folder away, and the study starts afresh."
    return BadInputError(
        f"{folder / MANIFEST} is damaged or missing, and only it says what the run's records measured. {remedy}"
    )


def _restore_manifest(folder: Path) -> None:
    """Puts the spare in the place of a manifest that is damaged or missing, if the spare itself is whole."""
    with contextlib.suppress(OSError, ValueError):
        spare = (folder / _SPARE).read_bytes()
        json.loads(spare)
        if not read_or_set_aside(folder / MANIFEST, json.loads):
            write_atomically(folder / MANIFEST, spare)
            print(f"{folder / MANIFEST} is restored from {_SPARE}.", flush=True)


def claim(folder: Path) -> None:
    """Makes sure that this process may fill the folder, and keeps other studies out until `release`."""
    _restore_manifest(folder)
    if (folder / "groups").is_dir() and not (folder / MANIFEST).exists():
        raise _damaged_manifest(folder)
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise BadInputError(f"{folder} exists and is not a run. Choose another `name` or `output_dir`.")
    with writing_in(folder.parent, "Change `output_dir`."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = _locks.setdefault(folder, FileLock(folder.with_name(f".{folder.name}.lock"), thread_local=False))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise BadInputError(f"Another study is filling {folder}. Wait for it, or choose another `name`.") from None


def release(folder: Path) -> None:
    with contextlib.suppress(KeyError):
        _locks.pop(folder).release(force=True)
