"""A run's task for lm-eval's own command, with the study's windows and its examples for each item."""

from typing import Any

from quantstudy.accuracy.task_loader import load_tasks, load_tokenizer
from quantstudy.config.loader import STUDY_FILE, read_study
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run


class AsStudied:
    """What the YAML files in a run's lm_eval/as_studied name as their `class`."""

    def __init__(self, config: dict[str, Any]) -> None:
        """lm-eval gives the config only to a class whose `__init__` takes it."""

    def __new__(cls, config: dict[str, Any]) -> Any:
        name = config["task"]
        run = Run(config["metadata"]["run"])
        score = next(task for scores in Evidence(run).scores.values() if (task := scores.task(name)))
        study = read_study(run.folder / STUDY_FILE)
        (entry,) = (task for task in run.plan.tasks if task.name == score.entry)
        files = next(
            (task.model_dump(include={"file", "config"}) for task in study.tasks if task.name == entry.name), {}
        )
        entry = entry.model_copy(update=files)  # as the run's own study file names them, from any folder
        tokenizer = load_tokenizer(run.plan.model.where, study)
        loaded = load_tasks([entry], study, tokenizer, [score.entry] if score.in_windows else [])
        return next(task.tree["tasks"][name] for task in loaded if name in task.shuffles)
