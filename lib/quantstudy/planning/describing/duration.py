"""A forecast of how long each step of a study takes.

The paces for a CPU were fitted to studies on two cores with AVX2. Those for a GPU are guesses: none was measured.
"""

import math
from typing import NamedTuple

from quantstudy.accuracy.own_data import read_rows
from quantstudy.analysis.capacity import BOUNDED
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload, searched_workloads
from quantstudy.planning.estimates import memory
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.mixed.search import SENSITIVITY_TOKENS, TRIAL_TOKENS
from quantstudy.schemes.scheme import Scheme
from quantstudy.speed.search import confirming_seconds, probe_seconds

Step = tuple[int, str]  # a group's number and what is being done

_TOKENS_OF_ITEM = 100
_CHARACTERS_OF_TOKEN = 4
_ITEMS_OF_TASK = 2000
_USUAL_REQUESTS = (64, 600)  # that decide a scheme, and the tokens that each costs to read and to answer
_TOKENS_TO_RULE_OUT = 1500
_PASSES_OF_OWN_RECIPE = 25
_SMALL_MODEL = 2e9  # parameters. At 4 bits, such a model is ruled out by its first items
_NOTEBOOK_SECONDS = 7  # to start a kernel, to import lm-eval, or to write a report


class _Pace(NamedTuple):
    """In seconds."""

    prompt_token: float
    scored_token: float
    step: float
    start: float
    compiling: float


def _pace(plan: Plan) -> _Pace:
    shape = plan.model.shape
    billions = shape.parameters / 1e9
    if plan.machine.gpus:
        return _Pace(4e-6 * billions, 6e-6 * billions, 0.008 + 1e-3 * billions, 40 + 2 * billions, 2 * shape.layers)
    work = billions / plan.machine.cores
    emulation = 1 if plan.machine.has_only_avx2 else 0.25
    step = 0.001 * shape.layers + 0.5 * work
    return _Pace(
        0.1 * work * emulation, 0.02 * work * math.sqrt(emulation), step, 2 + 5 * billions, 25 + shape.layers / 2
    )


def _is_probably_outside(scheme: Scheme, plan: Plan) -> bool:
    is_small = scheme.source.shape.parameters < _SMALL_MODEL
    return bool(
        plan.has_budget_to_decide and is_small and (scheme.weights.bits or 16) < 5 and not scheme.weights.search
    )


def _quantizing_seconds(scheme: Scheme, pace: _Pace) -> float:
    """As if nothing were cached, so that a plan is the same each time."""
    if scheme.weights.load != "checkpoint":
        return 0
    calibration = scheme.calibration
    method = method_of(scheme.weights)
    passes = max(3, method.calibration_passes) if method else _PASSES_OF_OWN_RECIPE
    calibrating = passes * calibration.samples * calibration.length * pace.scored_token if calibration else 0
    return 15 + memory.unquantized_bytes(scheme) / 2e8 + calibrating


def _search_seconds(scheme: Scheme, plan: Plan) -> float:
    """The last candidate's checkpoint is the study's own, and is counted there."""
    search = scheme.weights.search
    assert search
    pace = _pace(plan)
    seconds = 15 + 2 * (3 + len(search.formats)) * SENSITIVITY_TOKENS * pace.scored_token
    if search.bits:
        return seconds
    seconds += len(search.formats) * (
        30 + pace.start + sum(4 * _block_seconds(workload, pace) for workload in plan.workloads[:2])
    )
    return seconds + _quantizing_seconds(scheme, pace) + 3 * (30 + pace.start + TRIAL_TOKENS * pace.scored_token)


def _size_of(task: Task) -> tuple[int, float]:
    """A task's items and the tokens of each: by its file, or else typical ones."""
    if task.is_requests:
        return _USUAL_REQUESTS
    if not task.file:
        return _ITEMS_OF_TASK, _TOKENS_OF_ITEM
    rows = read_rows(task)
    return len(rows), sum(len(str(row)) for row in rows) / len(rows) / _CHARACTERS_OF_TOKEN


def _scoring_seconds(scheme: Scheme, plan: Plan, pace: _Pace) -> float:
    study = plan.study
    fixed = 0.0
    growing = 0.0
    for task in study.tasks:
        limit = plan.limit_of(task)
        items, item_tokens = _size_of(task)
        if limit == "auto":
            growing += items * item_tokens
        else:
            fixed += (min(limit or items, items) if task.file else limit or items) * item_tokens
    if growing and _is_probably_outside(scheme, plan):
        growing = _TOKENS_TO_RULE_OUT
    return fixed * pace.scored_token + min(growing * pace.scored_token, 0.8 * study.accuracy_seconds)


def _block_seconds(workload: Workload, pace: _Pace) -> float:
    waves = math.ceil(workload.requests / workload.concurrency)
    prompt_tokens = workload.mean_input_tokens - workload.prefix_tokens
    tokens = workload.requests * (prompt_tokens + workload.mean_output_tokens)
    serving = tokens * pace.prompt_token + waves * workload.mean_output_tokens * pace.step
    return max(serving, workload.requests / workload.rate) if workload.rate else serving


def _timing_seconds(workload: Workload, plan: Plan, pace: _Pace, is_outside: bool) -> float:
    study = plan.study
    fewest = study.rounds * _block_seconds(workload, pace)
    return max(fewest, study.timing_seconds) if study.precision and not is_outside else fewest


def _searching_seconds(workload: Workload, plan: Plan, pace: _Pace) -> float:
    """Four probes, and one confirmation."""
    slo = workload.slo or BOUNDED
    full = workload.model_copy(update={"rate": None, "requests": 8, "concurrency": 8})
    rate = 8 / _block_seconds(full, pace)
    return 4 * probe_seconds(slo, rate, 0) + min(plan.study.confirm_seconds, confirming_seconds(slo, rate, 0))


def _group_seconds(plan: Plan, group: Group, new: list[Scheme], started: list[VariantKey]) -> dict[str, float]:
    pace = _pace(plan)
    outside = {scheme.name for scheme in plan.schemes if _is_probably_outside(scheme, plan)}
    dropped = outside if plan.study.race and not group.only_scores else set()
    started = [key for key in started if key.scheme not in dropped]
    workloads = {workload.name: workload for workload in plan.workloads}
    turns = [(workloads[name], key) for name, keys in group.timed.items() for key in keys if key.scheme not in dropped]
    if dropped and not started:
        turns = []
    compiling = [pace.compiling for key in started if key.mode == "compiled"]
    searches = [] if group.only_scores else searched_workloads(plan.workloads)
    scoring = sum(
        _scoring_seconds(scheme, plan, pace) for scheme in new if scheme.name == plan.predicting_like(scheme.name)[0]
    )
    return {
        "quantizing": _NOTEBOOK_SECONDS + sum(_quantizing_seconds(scheme, pace) for scheme in new),
        "starting": len(started) * pace.start
        + (max(1.7 * max(compiling), 2 * sum(compiling) / plan.machine.cores) if compiling else 0),
        "checking": len(started) * (0.2 + 400 * pace.prompt_token),
        "scoring": scoring and _NOTEBOOK_SECONDS + scoring,
        "warming": sum(_block_seconds(workload, pace) for workload, _ in turns),
        "timing": sum(_timing_seconds(workload, plan, pace, key.scheme in outside) for workload, key in turns),
        "searching": len(started)
        * (sum(_searching_seconds(workload, plan, pace) for workload in searches) + 10 * plan.study.profile),
        "reporting": _NOTEBOOK_SECONDS,
    }


def guess_seconds(plan: Plan) -> dict[Step, float]:
    """A cost for each step of the study, in the order in which they run."""
    seconds: dict[Step, float] = {}
    already_up: list[VariantKey] = []
    seen: set[str] = set()
    for group in plan.groups:
        new = [plan.scheme(name) for name in group.schemes if name not in seen]
        started = [key for key in group.variants if key not in already_up]
        seconds |= {(group.number, step): own for step, own in _group_seconds(plan, group, new, started).items()}
        already_up = list(plan.staying_up(group))
        seen.update(group.schemes)
    return seconds


def forecast_seconds(plan: Plan) -> int:
    """For the work that the plan has left, with the study's own start and end."""
    searching = sum(_search_seconds(scheme, plan) for scheme in plan.awaiting_search)
    return round(2 * _NOTEBOOK_SECONDS + searching + sum(guess_seconds(plan).values()) / plan.machine.places)
