"""Finding the recipe of each `auto` scheme, after which it is an ordinary one."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from quantstudy.cache import work_folder
from quantstudy.config.tasks import Budget
from quantstudy.data.log import keep_log
from quantstudy.errors import BadInputError
from quantstudy.files import digest, read_or_set_aside, write_atomically
from quantstudy.planning.planner import with_searches_found
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Failure
from quantstudy.schemes import search as allocation
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import MOST_TRIALS, Choice, Search, Trial
from quantstudy.stages.preflight import fetch
from quantstudy.stages.quantize import run_on_devices
from quantstudy.stages.trials import SearchFailedError, Trials, allowed_kl, loads_to_time
from quantstudy.versions import METHOD

# Shares of the budget. The tasks differ from the held-out text, and their intervals have to lie within it.
_MOST_USED = 0.8
_AIM = 0.7
_ENOUGH_USED = 0.55


def score_sensitivity(scheme: Scheme, plan: Plan) -> Search:
    """The scheme's search, with each unit's predicted KL and the front. The cache keeps the scores."""
    weights = scheme.weights
    assert weights.search
    unaimed = weights.model_copy(update={"search": weights.search.model_copy(update={"bits": None, "size": None})})
    path = work_folder("searches") / f"sensitivity-{digest(unaimed.identity)}.json"
    if not read_or_set_aside(path, Search.model_validate_json):
        fetch(plan.model_copy(update={"tasks": []}))
        keep_log(plan)  # the scorer reads its calibration text from there
        job = {"weights": weights.model_dump(mode="json"), "output": str(path)}
        if failure := run_on_devices("quantstudy.stages.sensitivity_scorer", job, path.with_suffix(".log"), plan):
            raise SearchFailedError(scheme.name, failure)
    search = Search.model_validate_json(path.read_bytes())
    aims = {"bits": weights.search.bits, "size": weights.search.size}
    return search.model_copy(update=aims | {"front": allocation.front(search)})


def with_recipes_found(plan: Plan) -> tuple[Plan, dict[str, Failure]]:
    """The plan after its searches, and why any of them failed. The run or the cache may hold a search already."""
    found = {}
    failures = {}
    for scheme in plan.awaiting_search:
        try:
            found[scheme.name] = _find(scheme, plan)
        except SearchFailedError as error:
            failures[scheme.name] = error.failure
    return (with_searches_found(plan, found) if found else plan), failures


def require_recipes(plan: Plan) -> Plan:
    """The plan after its searches. A failure is raised."""
    plan, failures = with_recipes_found(plan)
    for name, failure in failures.items():
        raise SearchFailedError(name, failure)
    return plan


def _find(scheme: Scheme, plan: Plan) -> Search:
    key = _key_of(scheme, plan)
    with contextlib.suppress(BadInputError):  # there is no run yet
        for earlier in Run(plan.folder).plan.schemes:
            if earlier.weights.search and earlier.weights.search.key == key:
                return earlier.weights.search
    folder = work_folder("searches") / key
    path = folder / "search.json"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # two studies make it once
        if not read_or_set_aside(path, Search.model_validate_json):
            search = _search(scheme, plan, folder).model_copy(update={"key": key})
            write_atomically(path, search.model_dump_json())
            print(f"{scheme.name}: chose {search.describe()}", flush=True)
    return Search.model_validate_json(path.read_bytes())


def _key_of(scheme: Scheme, plan: Plan) -> str:
    """A digest of all that the choice depends on. The tasks are no part of it."""
    assert scheme.weights.search
    if scheme.weights.search.bits:
        return digest([scheme.weights.identity, METHOD])
    budget = plan.study.accuracy_budget
    keys = plan.cache_keys.schemes
    assert budget
    loads = [load.model_dump(exclude={"name"}) for load in loads_to_time(plan)]
    return digest([keys[scheme.name], keys[str(plan.reference)], budget.recovery, budget.kl, loads])


def _search(scheme: Scheme, plan: Plan, folder: Path) -> Search:
    began = time.monotonic()
    print(f"{scheme.name}: scoring the sensitivity of each layer", flush=True)
    search = score_sensitivity(scheme, plan)
    search.seconds = time.monotonic() - began
    if search.bits:
        search.choice = allocation.least_divergent(search, search.bits)
        return search
    trials = Trials(scheme, search, plan, folder)
    search.slowness = trials.time_formats()
    search.choice, search.trials = walk_the_front(search, trials.budget, trials.serve)
    search.seconds += trials.quantizing_seconds
    trials.remove_checkpoints(but=search.choice)
    return search


def walk_the_front(search: Search, budget: Budget, serve: Callable[[Choice], Trial]) -> tuple[Choice, list[Trial]]:
    """Serves candidates, each aimed by how far the last was from its prediction. Returns the best, and all trials."""
    least_kl = min(kl for unit in search.units for kl in unit.kl.values())  # below it, nothing is quantized
    target = _AIM * allowed_kl(budget)
    choices: list[Choice] = []
    trials: list[Trial] = []
    while True:
        choice = allocation.cheapest(search, max(target, 1.01 * least_kl, 1e-12))
        if len(trials) == MOST_TRIALS or choice in choices:
            break
        trial = serve(choice)
        choices.append(choice)
        trials.append(trial)
        if trial.budget_used is None:
            target = 2 * trial.predicted_kl
        elif _ENOUGH_USED <= trial.budget_used <= _MOST_USED:
            break
        else:
            target = trial.predicted_kl * _AIM / max(trial.budget_used, 0.1)
    within = [trial for trial in trials if trial.budget_used is not None and trial.budget_used <= _MOST_USED]
    if within:
        choice = choices[trials.index(max(within, key=lambda trial: trial.predicted_kl))]
    return choice, trials
