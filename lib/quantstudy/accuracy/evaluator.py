"""The process that scores a group's servers. One for all, since loading lm-eval and the tasks takes a while."""

import time
from typing import Any

from quantstudy.accuracy.answers import Answers, answer_folder, sketch_folder
from quantstudy.accuracy.metrics import score_task
from quantstudy.accuracy.passages import Sketches
from quantstudy.accuracy.served_model import ServedModel, Settings
from quantstudy.accuracy.task_loader import LoadedTask, load_tasks
from quantstudy.config.study import Study
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.runs.done import Done
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Scores, VariantKey
from quantstudy.runs.status import announce
from quantstudy.serving.endpoint import Endpoint


def load_tokenizer(folder: str, study: Study) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=study.trust_remote_code)


def _adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


class Evaluator:
    """Brings the scores of one scheme after another up to the study's `limit`."""

    def __init__(self, run: Run, plan: Plan, concurrency: int, passes: int) -> None:
        self._run = run
        self._plan = plan
        self._passes = passes  # of one scheme over one entry, for showing progress
        self._passes_done = 0
        study = plan.study
        tokenizer = load_tokenizer(str(plan.model.folder), study)
        self._settings = Settings(
            tokenizer=tokenizer,
            context_length=plan.context_length,
            add_bos=_adds_bos(tokenizer) if study.add_bos is None else study.add_bos,
            concurrency=concurrency,
            seed=study.seed,
            divergence_tokens=study.divergence_tokens,
        )

    def score(self, key: VariantKey, endpoint: Endpoint, task: LoadedTask) -> None:
        """Scores one entry of `tasks`, and stores it at once, as it can have taken hours."""
        plan = self._plan
        done = Done(scores=self._run.scores().values())
        scores = self._record_for(key, done)
        reference = done.scores_for(plan.reference, plan) if plan.reference else None
        sample = task.sample(task.limit, [scores, reference] if reference else [scores])

        def show_progress(share: float) -> None:
            text = f"scoring {key.scheme} on {task.entry}"
            announce(self._run, "scoring", (self._passes_done + share) / self._passes, text)

        show_progress(0)
        began = time.monotonic()
        answers = Answers(answer_folder(self._run, plan, key.scheme, task.entry))
        sketches = self._sketches_for(key.scheme, task.entry)
        model = ServedModel(endpoint, self._settings, sample, answers, sketches, show_progress)
        scored = [other for other in scores.tasks if other.entry != task.entry] + score_task(model, task)
        entries = [entry.name for entry in plan.study.tasks]
        scores.tasks = sorted(scored, key=lambda score: entries.index(score.entry))
        scores.seconds[task.entry] = scores.seconds.get(task.entry, 0) + time.monotonic() - began
        scores.limits[task.entry] = None if sample.is_whole else task.limit
        self._run.save(scores)
        self._passes_done += 1

    def _record_for(self, key: VariantKey, done: Done) -> Scores:
        """What the scheme has so far, under the name of the server that goes on with it."""
        own = {**key._asdict(), "context_length": self._settings.context_length, "add_bos": self._settings.add_bos}
        stored = done.scores_for(key.scheme, self._plan)
        return stored.model_copy(update=own) if stored else Scores.model_validate(own | {"tasks": []})

    def _sketches_for(self, scheme: str, entry: str) -> Sketches | None:
        plan = self._plan
        if not plan.reference:
            return None
        vocabularies = {plan.scheme(name).source.shape.vocabulary for name in (scheme, plan.reference)}
        if len(vocabularies) > 1:
            return None
        return Sketches(sketch_folder(self._run, plan, entry), writes=plan.reference in plan.predicting_like(scheme))


def main() -> None:
    job = read_job()
    plan = Plan.model_validate(job["plan"])
    entries = [entry for server in job["servers"] for entry in server["entries"]]
    evaluator = Evaluator(Run(job["run"]), plan, job["concurrency"], passes=len(entries))
    tasks = load_tasks(plan.study, str(plan.model.folder), entries)
    for server in job["servers"]:
        for task in tasks:
            if task.entry in server["entries"]:
                evaluator.score(VariantKey(*server["key"]), Endpoint(**server["endpoint"]), task)


if __name__ == "__main__":
    collect_garbage_rarely()
    main()
