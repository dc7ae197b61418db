"""What each of lm-eval's tasks held when it was last loaded on this machine, for the cache keys."""

import json
from pathlib import Path

from quantstudy.cache import work_folder
from quantstudy.config.study import Study
from quantstudy.files import digest, read_or_set_aside, write_atomically


def _path(study: Study, entry: str) -> Path:
    folders = [folder and Path(folder).expanduser().resolve() for folder in (study.task_dir, study.data_dir)]
    return work_folder("tasks") / f"{digest([entry, folders, study.model, study.seed])}.json"


def remember(study: Study, entry: str, items: str) -> None:
    write_atomically(_path(study, entry), json.dumps(items))


def last_seen(study: Study, entry: str) -> str | None:
    return read_or_set_aside(_path(study, entry), json.loads)
