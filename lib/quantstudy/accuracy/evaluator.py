"""The process in which lm-eval scores a group's servers. There is one for all, since loading lm-eval takes a while.

It decides nothing: the judge tells it which task to score on which server, and how far.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from lm_eval.loggers import EvaluationTracker

from quantstudy.accuracy.answers import Answers
from quantstudy.accuracy.passages import sketches_for
from quantstudy.accuracy.served_model import ScoringSettings, ServedModel, score_task
from quantstudy.accuracy.task_loader import LoadedTask, Sample, load_tasks, load_tokenizer
from quantstudy.analysis.looks import GrowingTask, Step
from quantstudy.data.calibration import begins_with_bos
from quantstudy.files import file_name, read_text
from quantstudy.processes.child import collect_garbage_rarely, serve_calls
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Scores, TaskScore
from quantstudy.serving.server import Server, ServerError
from quantstudy.versions import installed_version


class Evaluator:
    def __init__(self) -> None:
        self._tasks: dict[str, LoadedTask] = {}

    def load(self, folder: Path, entries: dict[str, bool]) -> list[GrowingTask]:
        """Loads these entries of the run's `tasks`, in windows where they map to True. Returns the tasks they hold."""
        self._run = Run(folder)
        plan = self._run.plan
        self._tokenizer = load_tokenizer(str(plan.model.folder), plan.study)
        wanted = [task for task in plan.tasks if task.name in entries]
        windowed = [entry for entry in entries if entries[entry]]
        self._tasks = {task.name: task for task in load_tasks(wanted, plan.study, self._tokenizer, windowed)}
        return [task.growing for task in self._tasks.values()]

    def score(self, run: Path, entries: dict[str, bool], server: Server, step: Step, held: list[TaskScore]) -> Scores:
        """Scores a task up to the step's limit, and on no fewer items than the scheme's `held` scores have."""
        if not self._tasks:  # this process has replaced one that died
            self.load(run, entries)
        plan = self._run.plan
        task = self._tasks[step.task.name]
        scheme = plan.scheme(server.variant.scheme)
        room = plan.variant(server.variant).length - plan.context_length
        template = scheme.settings.chat_template
        settings = ScoringSettings(
            tokenizer=self._tokenizer,
            context_length=plan.context_length,
            add_bos=begins_with_bos(self._tokenizer, plan.study.add_bos),
            concurrency=plan.scoring_concurrency,
            seed=plan.study.seed,
            divergence_tokens=plan.study.divergence_tokens,
            chat_template_kwargs=plan.chat_template_kwargs,
            chat_template=template and (read_text(Path(template)) if os.path.isfile(template) else template),  # noqa: PTH113
            thinking_tokens=min(scheme.thinking_tokens, room) if task.chat_template else 0,
        )
        folder = self._run.answer_folder(scheme.name, task.entry)
        sketches = sketches_for(self._run, server, task.entry)
        sample = Sample(task.shuffles, step.limit, held)
        model = ServedModel(server.endpoint, settings, sample, Answers(folder), sketches, task.only_generates)
        scored, results = score_task(model, task)
        chat_template = str(settings.chat_template or settings.tokenizer.chat_template) if task.chat_template else None
        self._log_results(results, scheme.name, chat_template, folder / file_name(task.name) / str(scored[0].asked))
        context = {"context_length": settings.context_length, "add_bos": settings.add_bos}
        return Scores.model_validate(server.variant._asdict() | context | {"tasks": scored})

    def _log_results(self, results: dict[str, Any], scheme: str, chat_template: str | None, folder: Path) -> None:
        """Has lm-eval's own logger write the results and the samples of one pass."""
        plan = self._run.plan
        samples = results.pop("samples")
        model_args = {"pretrained": plan.model.source, "scheme": scheme, "max_length": plan.context_length}
        results["config"] = {"model": "quantstudy", "model_args": model_args, "random_seed": plan.study.seed}
        results["lm_eval_version"] = installed_version("lm-eval")
        partial = folder.with_name(f".{folder.name}.partial")  # which a worker does not hand back
        shutil.rmtree(partial, ignore_errors=True)
        tracker = EvaluationTracker(output_path=str(partial / "results.json"))
        tracker.general_config_tracker.log_experiment_args(
            "quantstudy", model_args, None, chat_template, bool(chat_template)
        )
        tracker.save_results_aggregated(results, samples)
        for task, its_samples in samples.items():
            tracker.save_results_samples(task, its_samples)
        shutil.rmtree(folder, ignore_errors=True)  # of the same pass, if that is taken again
        partial.rename(folder)


if __name__ == "__main__":
    collect_garbage_rarely()
    from transformers import AutoTokenizer  # noqa: F401  # it is slow to import, and the servers are still starting

    serve_calls(Evaluator(), passed_on=(ServerError,))
