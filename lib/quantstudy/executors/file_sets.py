"""The files on the study's machine that a job needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from quantstudy.config.named_files import NamedFile, with_files_renamed
from quantstudy.config.study import Calibration, Study
from quantstudy.files import digest, files_under, fingerprint
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.weight_files import WEIGHT_SUFFIXES
from quantstudy.runs.plan import Plan


@dataclass(frozen=True)
class FileSet:
    """Files on the study's machine. Its key changes when they do."""

    folder: Path
    files: list[str]
    key: str
    name: str = ""  # of the file or folder among them that was asked for

    @classmethod
    def of(cls, path: Path) -> "FileSet":
        return cls(path.parent, list(files_under(path)), digest([path.name, fingerprint(path)]), path.name)

    @classmethod
    def of_model(cls, model: Checkpoint, weights: bool) -> "FileSet":
        files = [name for name in model.file_bytes if weights or not name.endswith(WEIGHT_SUFFIXES)]
        return cls(model.folder, files, digest([model.revision, files]))

    @classmethod
    def of_checkpoint(cls, folder: Path) -> "FileSet":
        return cls(folder, [name.partition("/")[2] for name in files_under(folder)], folder.name)


def with_files_moved(plan: Plan, move: Callable[[str], str]) -> Plan:
    """The plan, with every file of the user's that a job reads under the name that `move` gives it."""

    def rename(file: NamedFile) -> str:
        is_read_already = file.name == plan.study.log and isinstance(file.section, Study | Calibration)
        return file.name if is_read_already else move(file.name)

    without_servers = plan.model_copy(update={"variants": []}, deep=True)  # a worker describes them afresh
    return with_files_renamed(without_servers, rename).model_copy(update={"variants": plan.variants})
