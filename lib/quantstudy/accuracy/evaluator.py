"""The process that scores a group's servers. One for all, since loading lm-eval and the tasks takes a while."""

from typing import Any

from quantstudy.accuracy.scoring import score_task
from quantstudy.accuracy.served_model import ServedModel
from quantstudy.accuracy.tasks import load_tasks
from quantstudy.processes.child import read_job
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Scores
from quantstudy.serving.endpoint import Endpoint
from quantstudy.study.parameters import Study


def load_tokenizer(folder: str, study: Study) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=study.trust_remote_code)


def _adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def main() -> None:
    job = read_job()
    study = Study.model_validate(job["study"])
    tokenizer = load_tokenizer(job["tokenizer"], study)
    add_bos = _adds_bos(tokenizer) if study.add_bos is None else study.add_bos
    run, tasks = Run(job["run"]), load_tasks(study, job["tokenizer"])
    for scheme, mode, endpoint in job["servers"]:
        model = ServedModel(Endpoint(**endpoint), tokenizer, job["context_length"], add_bos, job["concurrency"])
        scored = [score for task in tasks for score in score_task(model, task, study.seed)]
        run.save(Scores(scheme=scheme, mode=mode, context_length=model.max_length, add_bos=add_bos, tasks=scored))


if __name__ == "__main__":
    main()
