"""The process that scores one server."""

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
    model = ServedModel(Endpoint(**job["endpoint"]), tokenizer, job["context_length"], add_bos, job["concurrency"])
    tasks = [score for task in load_tasks(study, job["tokenizer"]) for score in score_task(model, task, study.seed)]
    scores = Scores(
        scheme=job["scheme"], mode=job["mode"], context_length=model.max_length, add_bos=add_bos, tasks=tasks
    )
    Run(job["run"]).save(scores)


if __name__ == "__main__":
    main()
