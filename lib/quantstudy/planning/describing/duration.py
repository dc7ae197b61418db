"""A forecast of how long each step of a study takes.

The paces for a CPU were fitted to studies on two cores. Those for a GPU are guesses: none was measured.
"""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from quantstudy.accuracy.own_data import read_rows
from quantstudy.analysis.budget import current_grades
from quantstudy.analysis.capacity import BOUNDED
from quantstudy.analysis.missing import cannot_win
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload, searched_workloads
from quantstudy.planning.estimates import memory
from quantstudy.planning.jobs import Job, deal_out, jobs_for
from quantstudy.runs.evidence import Evidence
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
_TOKENS_TO_DECIDE_AT_ONCE = 12_000  # as for a scheme that is near-identical, or far outside the budget
_ROUNDS_TO_STOP = 2.5  # times the fewest, after which most timings are precise or decided
_PASSES_OF_OWN_RECIPE = 25
_SMALL_MODEL = 1e9  # parameters. At 4 bits, such a model is ruled out by its first items
_NOTEBOOK_SECONDS = 4  # to start a notebook, to import lm-eval, or to write a report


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
    if plan.machine.has_native_bfloat16:
        return _Pace(
            0.006 * work, 0.005 * work, 1e-4 * shape.layers + 0.13 * work, 2 + 5 * billions, 20 + shape.layers / 2
        )
    emulation = 1 if plan.machine.has_only_avx2 else 0.25
    step = 0.001 * shape.layers + 0.5 * work
    return _Pace(
        0.1 * work * emulation, 0.02 * work * math.sqrt(emulation), step, 2 + 5 * billions, 35 + 0.7 * shape.layers
    )


def _is_probably_outside(scheme: Scheme, plan: Plan) -> bool:
    is_small = scheme.source.shape.parameters < _SMALL_MODEL
    return bool(
        plan.has_budget_to_decide and is_small and (scheme.weights.bits or 16) < 5 and not scheme.weights.search
    )


def _is_probably_near_identical(scheme: Scheme, plan: Plan) -> bool:
    method = method_of(scheme.weights)
    is_gentle = (scheme.weights.bits or 16) >= 8 and not (method and method.quantizes_activations)
    return is_gentle and any(task.is_requests for task in plan.tasks)


def _quantizing_seconds(scheme: Scheme, pace: _Pace) -> float:
    """As if nothing were cached, so that a plan is the same each time."""
    if scheme.weights.load != "checkpoint":
        return 0
    calibration = scheme.calibration
    method = method_of(scheme.weights)
    passes = max(3, method.calibration_passes) if method else _PASSES_OF_OWN_RECIPE
    calibrating = passes * calibration.samples * calibration.length * pace.scored_token if calibration else 0
    return 10 + memory.unquantized_bytes(scheme) / 2e8 + calibrating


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


def _scoring_seconds(scheme: Scheme, plan: Plan, pace: _Pace, outside: set[str]) -> float:
    study = plan.study
    fixed = 0.0
    growing = 0.0
    for task in plan.tasks:
        limit = plan.limit_of(task)
        items, item_tokens = _size_of(task)
        if limit == "auto":
            growing += items * item_tokens
        else:
            fixed += (min(limit or items, items) if task.file else limit or items) * item_tokens
    goes_ahead = scheme.name == plan.reference and plan.machine.gpus  # on a CPU it answers when a scheme needs it
    answered_for = plan.ready_schemes if goes_ahead else [scheme]
    if all(own.name in outside or _is_probably_near_identical(own, plan) for own in answered_for):
        growing = min(growing, _TOKENS_TO_DECIDE_AT_ONCE)
    return fixed * pace.scored_token + min(growing * pace.scored_token, 0.8 * study.accuracy_seconds)


def _block_seconds(workload: Workload, pace: _Pace) -> float:
    waves = math.ceil(workload.requests / workload.concurrency)
    prompt_tokens = workload.mean_input_tokens - workload.prefix_tokens
    tokens = workload.requests * (prompt_tokens + workload.mean_output_tokens)
    serving = tokens * pace.prompt_token + waves * workload.mean_output_tokens * pace.step
    return max(serving, workload.requests / workload.rate) if workload.rate else serving


class _Guesser:
    """What a run has stored by now takes the place of the guess at it."""

    def __init__(self, plan: Plan, done: Evidence) -> None:
        self._plan = plan
        self._pace = _pace(plan)
        self._blocks = blocks = done.blocks
        self._grades = current_grades(done) if done.scores else {}
        self._outside = {
            scheme.name
            for scheme in plan.schemes
            if (
                self._grades.get(scheme.name) == "outside"
                if scheme.name in done.scores
                else _is_probably_outside(scheme, plan)
            )
        }
        guessed = {workload.name: _block_seconds(workload, self._pace) for workload in plan.workloads}
        known = [block for block in blocks if block.workload in guessed and not block.rate]
        slowness = statistics.mean([block.seconds / guessed[block.workload] for block in known] or [1])
        self._pace = self._pace._replace(
            prompt_token=slowness * self._pace.prompt_token, step=slowness * self._pace.step
        )

    def _block(self, workload: Workload) -> float:
        known = [block.seconds for block in self._blocks if block.workload == workload.name]
        return statistics.mean(known or [_block_seconds(workload, self._pace)])

    def _timing(self, workload: Workload, is_contested: bool) -> float:
        study = self._plan.study
        fewest = study.rounds * self._block(workload)
        longest = min(study.timing_seconds, max(_ROUNDS_TO_STOP * fewest, 25 * self._block(workload)))
        return max(fewest, longest) if study.precision and is_contested else fewest

    def _searching(self, workload: Workload, started: list[VariantKey]) -> float:
        """Four probes and one confirmation, for each that may yet be the cheapest."""
        blocks = [block for block in self._blocks if block.workload == workload.name]
        keys = [key for key in started if key.scheme not in self._outside]
        if blocks:
            lost = cannot_win(keys, workload, blocks, self._plan, self._grades, at_cost=True)
            keys = [key for key in keys if key not in lost]
        slo = workload.slo or BOUNDED
        rate = 8 / _block_seconds(
            workload.model_copy(update={"rate": None, "requests": 8, "concurrency": 8}), self._pace
        )
        confirming = min(self._plan.study.confirm_seconds, confirming_seconds(slo, rate, 0))
        return len(keys) * (4 * probe_seconds(slo, rate, 0) + confirming)

    def _starting(self, started: list[VariantKey], quantizing: float) -> float:
        """On a CPU, those that need no checkpoint compile while the others' are made."""
        plan = self._plan
        early = [
            key for key in started if not (plan.machine.gpus or plan.scheme(key.scheme).weights.load == "checkpoint")
        ]
        compiling = [key for key in started if key.mode == "compiled"]
        overlap = min(quantizing, self._pace.compiling * len(set(early) & set(compiling)))
        shared = (self._pace.compiling * len(compiling) - overlap) / plan.machine.cores
        alone = self._pace.compiling * bool(set(compiling) - set(early))
        return len(started) * self._pace.start + 1.2 * max(alone, shared)

    def of_group(self, group: Group, new: list[Scheme], started: list[VariantKey]) -> dict[str, float]:
        plan = self._plan
        pace = self._pace
        dropped = self._outside if plan.study.race and not group.only_scores else set()
        started = [key for key in started if key.scheme not in dropped]
        workloads = {workload.name: workload for workload in plan.workloads}
        turns = [
            (workloads[name], key) for name, keys in group.timed.items() for key in keys if key.scheme not in dropped
        ]
        if dropped and not started:
            turns = []
        contested = set(group.schemes) - self._outside if {key.scheme for key in started} - self._outside else set()
        searches = [] if group.only_scores else searched_workloads(plan.workloads)
        scored = [scheme for scheme in new if scheme.name == plan.predicting_like(scheme.name)[0]]
        scoring = sum(_scoring_seconds(scheme, plan, pace, self._outside) for scheme in scored)
        quantizing = sum(_quantizing_seconds(scheme, pace) for scheme in new)
        return {
            "quantizing": _NOTEBOOK_SECONDS + quantizing,
            "starting": self._starting(started, quantizing),
            "checking": len(started) * (0.5 + 400 * pace.prompt_token),
            "scoring": scoring and _NOTEBOOK_SECONDS + scoring,
            "warming": sum(self._block(workload) for workload, _ in turns),
            "timing": sum(self._timing(workload, key.scheme in contested) for workload, key in turns),
            "searching": sum(self._searching(own, started) for own in searches)
            + 10 * len(started) * plan.study.profile,
            "reporting": _NOTEBOOK_SECONDS,
        }


def guess_seconds(plan: Plan, done: Evidence | None = None) -> dict[Step, float]:
    """A cost for each step of the study, in the order in which they run."""
    guesser = _Guesser(plan, done or Evidence(None, plan))
    seconds: dict[Step, float] = {}
    already_up: list[VariantKey] = []
    seen: set[tuple[str, int]] = set()
    for group in plan.groups:
        is_own = plan.machine.places > 1  # each bundle scores its own reference
        names = {(name, group.bundle * (is_own and name == plan.reference)) for name in group.schemes}
        new = [plan.scheme(name) for name, _ in sorted(names - seen)]
        started = [key for key in group.variants if key not in already_up]
        seconds |= {(group.number, step): own for step, own in guesser.of_group(group, new, started).items()}
        already_up = list(plan.staying_up(group))
        seen |= names
    return seconds


def job_seconds(plan: Plan, jobs: list[Job]) -> dict[Job, float]:
    by_group: dict[int, float] = defaultdict(float)
    for (number, step), seconds in guess_seconds(plan).items():
        by_group[number] += seconds * (step != "quantizing" or plan.study.executor == "local")
    return {
        job: sum(by_group[group.number] for group in job.groups)
        or _NOTEBOOK_SECONDS + _quantizing_seconds(plan.scheme(job.schemes[0]), _pace(plan))
        for job in jobs
    }


def forecast_seconds(plan: Plan) -> int:
    """For the work that the plan has left, with the study's own start and end."""
    searching = sum(_search_seconds(scheme, plan) for scheme in plan.awaiting_search)
    working = sum(guess_seconds(plan).values())
    if plan.machine.places > 1:
        working = max(end for end, _ in deal_out(job_seconds(plan, jobs_for(plan)), plan.machine.places))
    return round(3 * _NOTEBOOK_SECONDS + searching + working)
