"""The steps of sensitivity.ipynb, with which a search also begins."""

from pathlib import Path

from quantstudy.cache import work_folder
from quantstudy.data.log import keep_log
from quantstudy.diagnosis.causes import describe_failure, diagnose
from quantstudy.errors import ExplainedError
from quantstudy.files import digest, read_or_set_aside
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Failure
from quantstudy.schemes.mixed import allocation
from quantstudy.schemes.mixed.search import Search
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.environment import quantizer_environment
from quantstudy.serving.launcher import gpus_for_quantizing
from quantstudy.stages.preflight import fetch


class SearchFailedError(ExplainedError):
    def __init__(self, scheme: str, failure: Failure) -> None:
        super().__init__(describe_failure(scheme, failure))
        self.failure = failure


def score_sensitivity(scheme: Scheme, plan: Plan) -> Search:
    """The scheme's search, with each unit's predicted KL and the front. The cache keeps the scores."""
    weights = scheme.weights
    assert weights.search
    unaimed = weights.model_copy(update={"search": weights.search.model_copy(update={"bits": None})})
    path = work_folder("searches") / f"sensitivity-{digest(unaimed.identity)}.json"
    if not read_or_set_aside(path, Search.model_validate_json):
        fetch(plan.model_copy(update={"tasks": []}))
        _run_scorer(scheme, plan, path)
    search = Search.model_validate_json(path.read_bytes())
    return search.model_copy(update={"bits": weights.search.bits, "front": allocation.front(search)})


def _run_scorer(scheme: Scheme, plan: Plan, path: Path) -> None:
    keep_log(plan)  # the scorer reads its calibration text from there
    log = path.with_suffix(".log")
    job = {"weights": scheme.weights.model_dump(mode="json"), "output": str(path)}
    try:
        with gpus_for_quantizing(plan, 1, path) as gpus:
            Child("quantstudy.stages.search.scorer", job, log, quantizer_environment(gpus)).wait()
    except ChildFailedError as error:
        raise SearchFailedError(scheme.name, diagnose("quantizing", log, exit_status=error.status)) from None
