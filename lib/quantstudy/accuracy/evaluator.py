"""The process that scores a group's servers. One for all, since loading lm-eval and the tasks takes a while."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from quantstudy.accuracy.answers import Answers, answer_folder, sketch_folder
from quantstudy.accuracy.job import ScoringJob, sketches_for
from quantstudy.accuracy.lm_eval_files import log_results
from quantstudy.accuracy.metrics import score_task
from quantstudy.accuracy.served_model import ServedModel, Settings
from quantstudy.accuracy.task_loader import LoadedTask, load_tasks
from quantstudy.analysis.accuracy import leading_metric
from quantstudy.analysis.budget import current_grades
from quantstudy.analysis.evidence import GrowingTask, Step, next_step, step_ahead, steps_up_to
from quantstudy.clock import awake_seconds
from quantstudy.config.study import Study
from quantstudy.data.calibration import begins_with_bos
from quantstudy.files import read_text
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.runs.done import Done
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import USUAL_LIMIT
from quantstudy.runs.records import Goal, Scores
from quantstudy.runs.status import announce
from quantstudy.serving.pausing import paused
from quantstudy.serving.server import Server
from quantstudy.serving.stalls import watching


def load_tokenizer(folder: str, study: Study) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=study.trust_remote_code)


class Evaluator:
    """Scores one scheme after another: up to each task's `limit`, and then until the budget is decided."""

    def __init__(self, job: ScoringJob) -> None:
        self._job = job
        self._run = Run(job.run)
        self._plan = plan = job.plan
        self._schemes_done = 0
        study = plan.study
        tokenizer = load_tokenizer(str(plan.model.folder), study)
        self._settings = Settings(
            tokenizer=tokenizer,
            context_length=plan.context_length,
            add_bos=begins_with_bos(tokenizer, study.add_bos),
            concurrency=job.concurrency,
            seed=study.seed,
            divergence_tokens=study.divergence_tokens,
            chat_template_kwargs=study.chat_template_kwargs,
        )
        self._done = Done(scores=self._run.scores().values())
        unscored = [entry for server in job.servers for entry in self._done.unscored(server.variant.scheme, plan)]
        tasks = load_tasks(study, tokenizer, unscored + plan.auto_entries, self._windowed_entries())
        self._tasks = {task.name: task for task in tasks}

    def score(self, server: Server) -> None:
        plan = self._plan
        unscored = self._done.unscored(server.variant.scheme, plan)
        for entry in plan.study.tasks:
            limit = plan.limit_of(entry)
            if entry.name in unscored and limit != "auto":
                self._score_entry(server, entry.name, limit)
        if plan.auto_entries:
            self._score_until_decided(server)
        self._schemes_done += 1

    def _score_entry(self, server: Server, entry: str, limit: int | None) -> None:
        tasks = [task for task in self._tasks.values() if task.entry == entry]
        for task in tasks:
            self._score_task(server, task, limit)
        is_whole = limit is None or (tasks and all(size <= limit for task in tasks for size in task.growing.sizes))
        scores = self._scores_of(server)
        scores.seconds.setdefault(entry, 0)  # requests stay unasked if the reference has failed
        scores.limits[entry] = None if is_whole else limit
        self._save(scores)

    def _score_until_decided(self, server: Server) -> None:
        plan = self._plan
        job = self._job
        tasks = [task for task in self._tasks.values() if task.entry in plan.auto_entries]
        is_reference = plan.reference in plan.predicting_like(server.variant.scheme)
        if (scores := self._scores_of(server)).goal:  # so that a pass that is cut off does not count as finished
            self._save(scores.model_copy(update={"goal": None}))
        if is_reference:
            self._take_first_steps(server, [task.growing for task in tasks])
        growing = [task.growing for task in tasks if self._can_grow(task)]
        if counts := plan.study.found.repeats.get(server.variant.scheme):
            for known in steps_up_to(counts, growing):
                self._take(server, known)
        elif is_reference:
            while job.goes_ahead and (step := step_ahead(growing, self._scores_of(server), plan.study)):
                self._take(server, step)
        else:
            while growing and (step := self._next_step(server, growing)):
                if job.reference and not step.is_covered_by(self._scores_of(job.reference)):
                    self._take(job.reference, step)
                self._take(server, step)
        for task in tasks:
            if task.growing not in growing and current_grades(plan, self._done)[server.variant.scheme] != "outside":
                self._score_task(server, task, USUAL_LIMIT)
        scores = self._scores_of(server)
        for entry in plan.auto_entries:  # a scheme that was outside at once has not begun them all
            scores.seconds.setdefault(entry, 0)
            scores.limits.setdefault(entry, 0)
        scores.goal = Goal.of(plan.study).model_copy(update={"went_ahead": is_reference and job.goes_ahead})
        self._save(scores)

    def _can_grow(self, task: LoadedTask) -> bool:
        """Whether the reference has a score that can be cut down to a scheme's items. One such as BLEU cannot."""
        reference = self._reference_scores()
        score = reference.task(task.name) if reference else None
        return bool(score and score.metrics and leading_metric(score).aggregation != "other")

    def _take_first_steps(self, reference: Server, tasks: list[GrowingTask]) -> None:
        """Gives the reference a score on every task. If the run lacks its sketches, it answers its items again."""
        entries = self._plan.auto_entries
        lacking = {entry for entry in entries if not sketch_folder(self._run, self._plan, entry).exists()}
        for task in tasks:
            first = Step(task, task.limits[0])
            if not first.is_covered_by(self._scores_of(reference)) or self._tasks[task.name].entry in lacking:
                self._take(reference, first)

    def _next_step(self, server: Server, tasks: list[GrowingTask]) -> Step | None:
        reference = self._reference_scores()
        assert reference
        return next_step(tasks, self._scores_of(server), reference, self._plan.study, bool(self._job.reference))

    def _take(self, server: Server, step: Step) -> None:
        self._score_task(server, self._tasks[step.task.name], step.limit, looks=len(step.task.limits))

    def _score_task(self, server: Server, task: LoadedTask, limit: int | None, looks: int = 1) -> None:
        """Scores one task up to a limit, and stores it at once, as it can have taken hours."""
        scheme = server.variant.scheme
        scores = self._scores_of(server)
        sample = task.sample(limit, scores)

        def show_progress(share: float) -> None:
            text = f"scoring {scheme} on {task.name}, {sum(map(len, sample.items.values())):,} items"
            announce(self._run, "scoring", self._schemes_done / len(self._job.servers), text)

        show_progress(0)
        began = awake_seconds()
        answers = Answers(answer_folder(self._run, self._plan, scheme, task.entry))
        sketches = sketches_for(self._run, self._plan, server, task.entry)
        room = self._plan.variant(server.variant).length - self._plan.context_length
        thinking_tokens = min(self._plan.scheme(scheme).thinking_tokens, room) if task.chat_template else 0
        template = self._plan.scheme(scheme).settings.chat_template
        own_template = template and (read_text(Path(template)) if os.path.isfile(template) else template)  # noqa: PTH113
        settings = dataclasses.replace(self._settings, thinking_tokens=thinking_tokens, chat_template=own_template)
        model = ServedModel(server.endpoint, settings, sample, answers, sketches, show_progress, task.only_generates)
        waiting = {other.pid for other in [*self._job.servers, self._job.reference] if other} - {server.pid}
        earlier = scores.task(task.name)
        usual_seconds = earlier.seconds if earlier else 0
        with paused(waiting), watching(server, usual_seconds):
            scored, results = score_task(model, task)
        seconds = awake_seconds() - began
        for score in scored:
            score.looks = looks
            score.seconds = seconds + (earlier.seconds if earlier else 0)
        chat_template = str(own_template or settings.tokenizer.chat_template) if task.chat_template else None
        log_results(self._run, self._plan, scheme, results, chat_template)
        self._save(scores.with_tasks(scored, seconds, [entry.name for entry in self._plan.study.tasks]))

    def _save(self, scores: Scores) -> None:
        self._run.save(scores)
        self._done.scores[scores.scheme] = scores

    def _scores_of(self, server: Server) -> Scores:
        """What the scheme has so far, under the name of the server that goes on with it."""
        settings = self._settings
        own = {**server.variant._asdict(), "context_length": settings.context_length, "add_bos": settings.add_bos}
        stored = self._done.scores_for(server.variant.scheme, self._plan)
        return stored.model_copy(update=own) if stored else Scores.model_validate(own | {"tasks": []})

    def _reference_scores(self) -> Scores | None:
        return self._done.scores_for(self._plan.reference, self._plan) if self._plan.reference else None

    def _windowed_entries(self) -> set[str]:
        """Those with `limit: auto`, but for any whose documents the reference has scored whole."""
        reference = self._reference_scores()
        tasks = reference.tasks if reference else []
        whole = {task.entry for task in tasks} - {task.entry for task in tasks if task.in_windows}
        return set(self._plan.auto_entries) - whole


def main() -> None:
    from transformers import AutoTokenizer  # noqa: F401  # while the servers start

    job = ScoringJob.model_validate(read_job())
    evaluator = Evaluator(job)
    for server in job.servers:
        evaluator.score(server)


if __name__ == "__main__":
    collect_garbage_rarely()
    main()
