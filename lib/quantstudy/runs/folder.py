"""A run's folder, which is the only place where the stages of a study meet.

run.json holds the plan. Each record is a file `records/KIND/KEY/GROUP-STAMP.json`, which is never written again.
"""

import contextlib
import functools
import json
import shutil
import time
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock, Timeout
from pydantic import BaseModel

from quantstudy.config.named_files import has_private_text
from quantstudy.errors import BadInputError, ExplainedError, writing_in
from quantstudy.files import (
    digest,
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
from quantstudy.runs.records import KINDS, Stored
from quantstudy.versions import own_commit, provenance

FORMAT = 4
MANIFEST = "run.json"
INDEX = "index.html"  # beside published runs
RECORDS = "records"
_SPARE = "run.spare.json"  # a copy, since without the manifest no record can be read
_RECORD_NAME = r"\d+-\d+-[0-9a-f]{4}\.json"

Kind = TypeVar("Kind", bound=Stored)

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
    first_format: int | None = None  # in which it was measured, if this is a copy of the run

    @property
    def measured_in(self) -> int:
        return self.first_format or self.format


class Run:
    """A run's folder, of this format or an earlier one. `Evidence` says which of its records count."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = user_path(folder).resolve()
        self.report = self.folder / "report.html"
        self.sketches = self.folder / "sketches"  # what the reference predicted, for the others to be compared with
        self.answers = self.folder / "answers"  # what the servers answered to each item, so that none is asked twice
        self.status_file = self.folder / "logs" / "progress.json"  # where a stage tells the study what it is doing
        self._parsed: dict[Path, Stored] = {}
        try:
            self._stored = json.loads((self.folder / MANIFEST).read_bytes())
            version = int(self._stored["format"])
            if version > FORMAT:
                raise BadInputError(
                    f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade it."
                )
            self.manifest = Manifest.model_validate(migrations.upgraded_manifest(self._stored))
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise BadInputError(
                f"{self.folder} is not a run, or its {MANIFEST} is damaged or missing. Name a folder that a study "
                f"filled, or restore that file from the run's {_SPARE} or a backup."
            ) from None

    @classmethod
    def create(cls, folder: Path, plan: Plan, created: str = "") -> "Run":
        """Writes the manifest, in place of any earlier one. The folder's records stay."""
        manifest = Manifest(
            format=FORMAT,
            created=created or datetime.now(UTC).isoformat(),
            provenance=Provenance(**provenance(), commit=own_commit()),
            plan=plan,
        )
        folder.mkdir(parents=True, exist_ok=True)
        if has_private_text(plan):
            folder.chmod(OWNER_ONLY)
        for name in (MANIFEST, _SPARE):
            write_atomically(folder / name, manifest.model_dump_json(indent=1))
        return cls(folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def plan(self) -> Plan:
        return self.manifest.plan

    def add(self, record: Stored) -> None:
        """Stores a record as a new file under its key. Its name orders it after those that were added before."""
        content = record.model_dump_json()
        stamp = 0 if self.manifest.first_format else time.time_ns()  # a copy has the same names each time it is made
        folder = self.folder / RECORDS / record.kind / self.plan.cache_keys.of(record)
        write_atomically(folder / f"{record.group:04d}-{stamp}-{digest(content)[:4]}.json", content)

    def read(self, kind: type[Kind], key: str) -> list[Kind]:
        """The records of one kind under one key, the oldest first. They are shared, so nobody may change them."""
        if self.manifest.format < FORMAT:
            return cast(list[Kind], self._migrated[kind, key])
        paths = own_files(self.folder / RECORDS / kind.kind / key, _RECORD_NAME)
        for path in set(paths) - self._parsed.keys():
            try:
                self._parsed[path] = kind.model_validate_json(path.read_bytes())
            except ValueError:
                raise BadInputError(
                    f"{path} is damaged. Run the study again, which sets it aside and measures that part."
                ) from None
        return [cast(Kind, self._parsed[path]) for path in paths]

    @functools.cached_property
    def _migrated(self) -> dict[tuple[type, str], list[Stored]]:
        filed = defaultdict(list)
        for record in migrations.records_from_format_3(self.folder, self._stored, self.plan):
            filed[type(record), self.plan.cache_keys.of(record)].append(record)
        return filed

    def record_files(self) -> list[Path]:
        if self.manifest.format < FORMAT:
            return migrations.record_files(self.folder)
        folders = sorted(self.folder.glob(f"{RECORDS}/*/*/"))
        return [path for folder in folders for path in own_files(folder, _RECORD_NAME)]

    @property
    def revision(self) -> str:
        """A digest that changes whenever the run gains a record or a new plan."""
        files = [(path.name, path.stat().st_size) for path in self.record_files()]
        return digest([self.plan.model_dump(mode="json"), self.manifest.created, files])

    @property
    def last_group(self) -> int:
        """The highest number of a group that has stored anything, for this plan or another."""
        paths = self.folder.glob(f"{RECORDS}/*/*/[0-9]*-*.json")
        return max((int(path.name.partition("-")[0]) for path in paths), default=0)

    def keep_a_copy(self) -> Path:
        """Copies the run, whole, to `.earlier` beside it, where it goes on opening with its present plan."""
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

    def set_aside_damaged(self) -> None:
        """Moves damaged records and sketches out of the way, so that a study makes them again."""
        for kind in KINDS:
            for folder in self.folder.glob(f"{RECORDS}/{kind.kind}/*/"):
                for path in own_files(folder, _RECORD_NAME):
                    read_or_set_aside(path, kind.model_validate_json)
        for folder in own_files(self.sketches, r"[0-9a-f]+"):
            files = own_files(folder, r"[0-9a-f]+\.safetensors")
            if damaged := next((path for path in files if not is_whole_safetensors(path)), None):
                set_aside(folder, damaged)

    @property
    def is_published(self) -> bool:
        """Whether it lies in a folder of published runs. A study that has run in a folder leaves its launcher's log."""
        return (self.folder.parent / INDEX).exists() and self.report.exists() and not self.log("launcher").exists()

    def sketch_folder(self, plan: Plan, entry: str) -> Path:
        return self.sketches / plan.cache_keys.tasks[entry]

    def answer_folder(self, scheme: str, entry: str) -> Path:
        """Its name holds the cache keys, so no scheme can ever be given the answers of another model."""
        keys = self.plan.cache_keys
        return self.answers / keys.predictions[scheme] / keys.tasks[entry]

    def lm_eval(self, scheme: str) -> Path:
        """Where lm-eval's own files of results and samples are, for the scheme's present scores."""
        return self.folder / "lm_eval" / file_name(scheme)

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{file_name(name)}.log"

    def notebook(self, name: str) -> Path:
        return self.folder / "notebooks" / f"{file_name(name)}.ipynb"

    def announce(self, step: str, text: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the next result to be stored says so
            self.status_file.write_text(json.dumps([step, text]))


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
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise BadInputError(f"{folder} is not a run, as it has no {MANIFEST}. Choose another `name` or `output_dir`.")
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
