"""The files on the study's machine that a job needs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from quantstudy.config.flags import with_files
from quantstudy.config.study import Calibration
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import is_on_hub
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
    """The plan, with every file and folder of the user's own under the name that `move` gives it."""
    values = plan.model_dump()
    study = values["study"]
    places = [(study, "data_dir"), (study, "task_dir"), (study["found"], "log")]
    places += itertools.product(study["tasks"], ["file", "config"])
    places += [(workload, key) for workload in study["workloads"] + values["workloads"] for key in ("prompts", "trace")]
    for calibration in filter(None, (scheme["weights"]["calibration"] for scheme in values["schemes"])):
        if calibration["source"].lower() != BUILTIN and not is_on_hub(Calibration(**calibration)):
            places.append((calibration, "source"))
    for settings in (scheme["settings"] for scheme in values["schemes"]):
        settings["flags"] = with_files(settings["flags"], move)
    for holder, key in places:
        holder[key] = holder[key] and move(holder[key])
    return Plan.model_validate(values)
