"""The checks of a study that need neither the model nor the machine. They name every mistake at once."""

from pathlib import Path

from quantstudy.accuracy.own_data import read_task
from quantstudy.config.study import Study
from quantstudy.data.prompts import read_prompts
from quantstudy.data.task_files import config_files
from quantstudy.data.traces import trace_of
from quantstudy.errors import BadInputError, Mistakes
from quantstudy.files import user_path
from quantstudy.planning.resolving.entries import complete_entries


def check_inputs(study: Study) -> None:
    mistakes = Mistakes()
    with mistakes.noted():
        complete_entries(study)
    for key in ("data_dir", "task_dir"):
        folder = Path(getattr(study, key) or ".").expanduser().resolve()
        with mistakes.noted():
            if not folder.is_dir():
                raise BadInputError(f"{study.place(key)}the folder {folder} does not exist. Check `{key}`.")
    for entry in study.workloads:
        with mistakes.noted():
            if entry.prompts:
                read_prompts(user_path(entry.prompts))
            if entry.trace:
                trace_of(entry)
    for task in study.tasks:
        with mistakes.noted():
            config_files(task)
            if task.file:
                read_task(task)
    mistakes.refuse()
