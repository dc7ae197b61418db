"""The process that scores a group's servers. One for all, since loading lm-eval and the tasks takes a while."""

import functools
import time
from pathlib import Path
from typing import Any

from quantstudy.accuracy.metrics import score_task
from quantstudy.accuracy.passages import Sketching
from quantstudy.accuracy.served_model import ServedModel
from quantstudy.accuracy.task_loader import load_tasks
from quantstudy.config.study import Study
from quantstudy.processes.child import read_job
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Scores
from quantstudy.serving.endpoint import Endpoint


def load_tokenizer(folder: str, study: Study) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=study.trust_remote_code)


def _adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def _note(file: Path, tasks_done: int, share: float) -> None:
    file.write_text(str(tasks_done + share))


def main() -> None:
    job = read_job()
    study = Study.model_validate(job["study"])
    tokenizer = load_tokenizer(job["tokenizer"], study)
    add_bos = _adds_bos(tokenizer) if study.add_bos is None else study.add_bos
    wanted = [entry for server in job["servers"] for entry in server["entries"]]
    run, tasks = Run(job["run"]), load_tasks(study, job["tokenizer"], wanted)
    done = 0
    for server in job["servers"]:
        scheme, mode = server["key"]
        sketching = None
        if server["sketching"]:
            author, writes = server["sketching"]
            sketching = Sketching(run.sketches, author, writes, study.divergence_tokens)
        endpoint, context = Endpoint(**server["endpoint"]), job["context_length"]
        model = ServedModel(endpoint, tokenizer, context, add_bos, job["concurrency"], study.seed, sketching)
        scores = run.scores_of(scheme) or Scores(
            scheme=scheme, mode=mode, context_length=context, add_bos=add_bos, tasks=[]
        )
        scores.context_length = context
        for task in (task for task in tasks if task.entry in server["entries"]):
            began, model.show_progress = time.monotonic(), functools.partial(_note, Path(job["progress"]), done)
            scores.tasks += score_task(model, task, study.seed)
            scores.seconds[task.entry] = time.monotonic() - began
            run.save(scores)  # after each, as a task can take hours
            done += 1


if __name__ == "__main__":
    main()
