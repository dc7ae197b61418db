"""The accuracy steps of measure.ipynb: checking each mode, and giving each scheme items until it is decided."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from quantstudy.accuracy.mode_check import check_mode, find_damage
from quantstudy.accuracy.replies import request_set
from quantstudy.analysis.accuracy import leading_metric
from quantstudy.analysis.closeness import FIRST_LOOK, slice_kl, worst_slice
from quantstudy.analysis.looks import GrowingTask, Step, next_step, step_ahead
from quantstudy.clock import awake_seconds
from quantstudy.diagnosis import diagnose
from quantstudy.processes.child import ChildFailedError
from quantstudy.runs.plan import USUAL_LIMIT
from quantstudy.runs.records import Failure, Scores, ScoringEnd, VariantKey
from quantstudy.serving.server import Server
from quantstudy.stages.measure import ALL_REFUSED, Measurement
from quantstudy.stages.own_answers import RequestPass


@dataclass
class Look:
    """One scheme on the first items of one task."""

    key: VariantKey
    step: Step
    requests: RequestPass | None = field(default=None, repr=False)  # for a set of requests, from when it is read
    began: float = 0


class Judge:
    """Scores a group's schemes, on requests and on lm-eval's tasks alike. A server that fails drops out."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._plan = measurement.plan
        self._entries = {task.name: task for task in self._plan.tasks}
        self._lm_eval_entries: dict[str, bool] = {}  # those that the evaluator loads, and whether in windows

    def looks(self) -> Iterator[Look]:
        """The looks that the group's schemes lack, the reference's first. Each is chosen by the scores before it."""
        measurement = self._measurement
        measurement.save()
        tasks = None
        for key in self._scoring_servers():
            goes_ahead = key == self._reference and self._has_to_go_ahead()
            if not (measurement.missing.entries(key.scheme) or goes_ahead):
                continue
            tasks = self._tasks(key) if tasks is None else tasks
            taken: list[Step] = []
            while key in measurement.servers and (step := self._next_step(key, tasks, taken, goes_ahead)):
                taken.append(step)
                yield Look(key, step)
            if key in measurement.servers:
                self._store_ending(key, tasks, taken, goes_ahead)
        measurement.stop_evaluator()

    def answer(self, look: Look) -> None:
        """The reference answers the look's items, unless it has."""
        reference = self._reference
        if not reference:
            return
        theirs = Look(reference, look.step, began=awake_seconds())
        is_stored = look.key != reference and look.step.is_covered_by(self._scores(reference.scheme))
        if look.step.task.kind != "requests":
            if not is_stored:
                self._score_with_lm_eval(theirs)
            return
        requests = theirs.requests = self._request_pass(theirs)
        if not self._attempt(theirs, "answering", requests.answer):
            return
        if refusal := requests.refusal_of_all:
            remedy = "Mend the requests, or the `engine_args` or context that they need, and run the study again."
            log = str(self._measurement.servers[reference].log)
            failure = Failure(stage="scoring", error=refusal, meaning=ALL_REFUSED, remedy=remedy, log=log)
            for key in list(self._measurement.servers):
                self._measurement.fail(key, failure)
        elif not is_stored:
            self._store_requests(theirs)

    def read(self, look: Look) -> None:
        """The scheme reads the reference's answers or, for one of lm-eval's tasks, is scored on its items."""
        look.began = awake_seconds()
        if look.key == self._reference:
            return
        if look.step.task.kind == "requests":
            look.requests = self._request_pass(look)
            self._attempt(look, "reading", look.requests.read)
        else:
            self._score_with_lm_eval(look)

    def generate(self, look: Look) -> None:
        """The scheme answers the requests that it has read, which runs its decoding and its tool parser."""
        if look.requests and self._attempt(look, "generating", look.requests.generate):
            self._store_requests(look)

    def table(self) -> pd.DataFrame:
        """The KL of the group's schemes on the requests."""
        rows = [
            (scheme, task.task, len(task.items), *kl, (worst_slice(task) or [None])[0])
            for scheme in self._measurement.group.schemes
            for task in self._scores(scheme).tasks
            if task.own and (kl := slice_kl(task, among=task.looks))
        ]
        return pd.DataFrame(rows, columns=["scheme", "task", "requests", "kl", "low", "high", "worst slice"])

    @property
    def _reference(self) -> VariantKey | None:
        """The live server that answers for the reference."""
        alike = [key for key in self._measurement.servers if self._plan.predicts_like_reference(key.scheme)]
        return max(alike, key=lambda key: key.optimization, default=None)

    def _working(self, scheme: str, keys: list[VariantKey]) -> list[VariantKey]:
        """Those of the variants that predict as this scheme does, and have not failed."""
        failed = {outcome.key for outcome in self._measurement.missing.evidence.outcomes if outcome.failure}
        return [key for key in keys if key.scheme in self._plan.predicting_like(scheme) and key not in failed]

    def _to_come(self, scheme: str) -> list[VariantKey]:
        """The variants that are up, and those that this machine starts next while it stays with the scheme."""
        group = self._measurement.group
        later = [each for each in self._plan.groups if each.bundle == group.bundle and each.number > group.number]
        staying = itertools.takewhile(lambda each: scheme in each.schemes, later)
        return self._working(scheme, [*self._measurement.servers, *(key for each in staying for key in each.variants)])

    def _scoring_servers(self) -> Iterator[VariantKey]:
        """Yields each scheme's server in its most optimized mode that works, since that is the one to deploy."""
        passed: set[VariantKey] = set()
        while True:
            while stand_in := self._stand_in():
                self._measurement.add_server(stand_in)
                check_modes(self._measurement)
            waiting = [key for key in self._measurement.servers if key not in passed]
            if not waiting:
                return
            key = min(waiting, key=lambda key: (key != self._reference, -key.optimization))
            passed.add(key)
            if all(other.optimization <= key.optimization for other in self._to_come(key.scheme)):
                yield key

    def _stand_in(self) -> VariantKey | None:
        """The variant to start in the place of a mode that was to be scored and has failed, if no other is to come."""
        measurement = self._measurement
        failures = {key.scheme: outcome.failure for key, outcome in measurement.outcomes.items() if outcome.failure}
        needed = [name for name in measurement.group.schemes if failures and measurement.missing.entries(name)]
        if failures and (needed or self._has_to_go_ahead()):
            needed.append(str(self._plan.reference))
        for name in (name for name in needed if name in failures and not self._to_come(name)):
            is_of_one_mode = failures[name].stage != "quantizing" and failures[name].meaning != ALL_REFUSED
            others = self._working(name, [key for key in self._plan.ready_variants if key.scheme == name])
            if is_of_one_mode and others:
                return others[-1]
        return None

    def _scores(self, scheme: str | None) -> Scores:
        stored = self._measurement.missing.evidence.scores.get(scheme or "")
        return stored or Scores(scheme="", mode="", context_length=0, add_bos=False, tasks=[])

    def _has_to_go_ahead(self) -> bool:
        """Whether the reference must answer now what schemes will need that are scored when it is down."""
        plan = self._plan
        missing = self._measurement.missing
        endings = missing.evidence.endings(str(plan.reference))
        has_gone = any(ending.went_ahead and ending.seconds >= plan.study.accuracy_seconds for ending in endings)
        if not plan.auto_entries or (has_gone and not missing.entries(str(plan.reference))):
            return False
        without_it = [group for group in plan.groups if plan.reference not in group.schemes]
        return any(missing.entries(name) for group in without_it for name in group.schemes)

    def _tasks(self, key: VariantKey) -> list[GrowingTask]:
        """The tasks that some scheme of the group lacks, and all that can grow."""
        missing = self._measurement.missing
        lacking = {entry for name in self._measurement.group.schemes for entry in missing.entries(name)}
        wanted = [task for task in self._plan.tasks if task.name in lacking or task.name in self._plan.auto_entries]
        tasks = []
        for task in (task for task in wanted if task.is_requests and self._plan.reference):
            requests = request_set(task, self._plan)
            # A GPU answers a full server's requests in the time of the longest, so fewer would take as long.
            first = max(self._plan.scoring_concurrency, requests.covering) if self._plan.machine.gpus else FIRST_LOOK
            tasks.append(GrowingTask(task.name, [len(requests.items)], "requests", task.name, requests.covering, first))
        entries = [task.name for task in wanted if not task.is_requests]
        self._lm_eval_entries = {entry: missing.evidence.scores_windows(entry) for entry in entries}
        if entries:
            self._measurement.announce("scoring", "loading the tasks")
            tasks += self._ask_evaluator(key, "load") or []
        return tasks

    def _next_step(self, key: VariantKey, tasks: list[GrowingTask], taken: list[Step], goes_ahead: bool) -> Step | None:
        """Chooses the variant's next step. None is taken twice, so one that gained nothing cannot hold the study up."""
        study = self._plan.study
        scores, reference = self._scores(key.scheme), self._scores(self._plan.reference)
        for required in self._required_steps(key, tasks, scores, reference):
            if required not in taken:
                return required
        growing = [task for task in tasks if task.entry in self._plan.auto_entries and _can_grow(task, reference)]
        if key.scheme in study.repeats or not growing:
            step = None
        elif key == self._reference:
            step = step_ahead(growing, reference, study) if goes_ahead else None
        else:
            step = next_step(growing, scores, reference, study, bool(self._reference), self._plan.fits(key.scheme))
        if step and step not in taken:
            return step
        if self._measurement.missing.grades.get(key.scheme) == "outside":
            return None
        ungrowing = [task for task in tasks if task.entry in self._plan.auto_entries and task not in growing]
        steps = (task.fixed_step(USUAL_LIMIT) for task in ungrowing if task.kind != "requests")
        return next((step for step in steps if not step.is_covered_by(scores) and step not in taken), None)

    def _required_steps(
        self, key: VariantKey, tasks: list[GrowingTask], scores: Scores, reference: Scores
    ) -> Iterator[Step]:
        """The steps that do not depend on the budget: to a fixed limit, to an earlier run's items, or the first."""
        evidence = self._measurement.missing.evidence
        repeated = self._plan.study.repeats.get(key.scheme, {})
        for task in tasks:
            limit = self._plan.limit_of(self._entries[task.entry])
            if limit != "auto":
                step = task.fixed_step(limit)
            elif task.name in repeated and (key == self._reference or _can_grow(task, reference)):
                step = task.step_to(repeated[task.name])
            elif key == self._reference:
                step = task.step_to(1)
            else:
                continue
            if task.kind == "requests" and not (self._reference or step.is_covered_by(reference)):
                continue
            if not step.is_covered_by(scores) or (key == self._reference and evidence.lacks_predictions(task.entry)):
                yield step

    def _request_pass(self, look: Look) -> RequestPass:
        stored = self._scores(look.key.scheme).task(look.step.task.name)
        count = max(look.step.limit, stored.asked if stored else 0)
        task = self._entries[look.step.task.entry]
        return RequestPass(self._measurement.run, look.key.scheme, task, count, look.step.looks)

    def _store_requests(self, look: Look) -> None:
        assert look.requests
        score = look.requests.score()
        earlier = self._scores(look.key.scheme).task(score.task)
        score.newly_scored = len(score.items) - len(earlier.items if earlier else [])
        self._measurement.add(look.requests.texts())
        context = {"context_length": self._plan.context_length, "add_bos": False}
        self._store(look, Scores.model_validate(look.key._asdict() | context | {"tasks": [score]}))

    def _score_with_lm_eval(self, look: Look) -> None:
        earlier = self._scores(look.key.scheme).tasks

        def work(server: Server) -> None:
            if scores := self._ask_evaluator(look.key, "score", server, look.step, earlier):
                self._store(look, scores)

        self._attempt(look, "answering", work)

    def _ask_evaluator(self, key: VariantKey, method: str, *arguments: object) -> Any:
        """Calls the evaluator, and once more if it was killed. If it fails otherwise, so does the variant."""
        measurement = self._measurement
        for is_last_try in (False, True):
            try:
                return measurement.evaluator().call(method, measurement.run.folder, self._lm_eval_entries, *arguments)
            except ChildFailedError as error:
                measurement.stop_evaluator()
                if is_last_try or error.status > 0:
                    failure = diagnose("scoring", error.log, exit_status=error.status).as_told_of(self._plan.study)
                    for failed in list(measurement.servers) if method == "load" else [key]:
                        measurement.fail(failed, failure)
                    break
        return None

    def _store(self, look: Look, scores: Scores) -> None:
        """Stores one look's scores at once, as they can have taken hours."""
        earlier = self._scores(look.key.scheme).task(look.step.task.name)
        for score in scores.tasks:
            score.looks = look.step.looks
            score.seconds = awake_seconds() - look.began + (earlier.seconds if earlier else 0)
        scores.is_paired = look.key == self._reference or look.step.is_covered_by(self._scores(self._plan.reference))
        self._measurement.add(scores)

    def _store_ending(self, key: VariantKey, tasks: list[GrowingTask], taken: list[Step], went_ahead: bool) -> None:
        plan = self._plan
        limits = {}
        for entry in plan.tasks:
            limit = plan.limit_of(entry)
            sizes = [size for task in tasks if task.entry == entry.name for size in task.sizes]
            is_whole = isinstance(limit, int) and sizes and max(sizes) <= limit
            limits[plan.cache_keys.tasks[entry.name]] = None if is_whole else limit
        budget = plan.study.accuracy_budget
        scores = self._scores(key.scheme)
        ending = ScoringEnd(
            scheme=key.scheme,
            limits=limits,
            recovery=budget.recovery if budget else None,
            kl=budget.kl if budget else None,
            seconds=plan.study.accuracy_seconds,
            went_ahead=went_ahead,
            fitted=plan.fits(key.scheme),
            is_paired=all(step.is_covered_by(scores) for step in taken) and self._had_reference(),
        )
        self._measurement.add(ending)

    def _had_reference(self) -> bool:
        """Whether the reference could give the schemes all that they needed."""
        reference = self._plan.reference
        missing = self._measurement.missing
        has_failed = any(each.failure for each in self._measurement.outcomes.values() if each.scheme == reference)
        return bool(self._reference) or bool(reference and not has_failed and not missing.entries(reference))

    def _attempt(self, look: Look, doing: str, work: Callable[[Server], None]) -> bool:
        """Gives the look's server the machine for some work, and returns whether it is still up."""
        measurement = self._measurement
        task = look.step.task
        text = f"scoring on {task.name}: {look.key.scheme} is {doing}, {task.items_at(look.step.limit):,} items"
        measurement.announce("scoring", text)
        earlier = self._scores(look.key.scheme).task(task.name)
        measurement.attempt(look.key, "scoring", work, earlier.seconds if earlier and not earlier.own else 0)
        return look.key in measurement.servers


def _can_grow(task: GrowingTask, reference: Scores) -> bool:
    """Whether the reference has a score that can be cut down to a scheme's items. One such as BLEU cannot."""
    score = reference.task(task.name)
    return bool(score and (score.own or (score.metrics and leading_metric(score).aggregation != "other")))


def score(measurement: Measurement) -> pd.DataFrame:
    """Takes the looks that the group's schemes still lack, if any. Returns their scores on lm-eval's tasks."""
    judge = Judge(measurement)
    for look in judge.looks():
        judge.answer(look)
        judge.read(look)
        judge.generate(look)
    rows = [
        (scheme, task.task, metric.name, len(task.items), task.newly_scored, metric.value)
        for scheme, scores in measurement.missing.evidence.scores.items()
        if scheme in measurement.group.schemes
        for task in scores.tasks
        for metric in task.metrics
    ]
    return pd.DataFrame(rows, columns=["scheme", "task", "metric", "items", "newly scored", "value"])


def check_modes(measurement: Measurement) -> pd.DataFrame:
    """Compares each server with the first mode of its scheme that was checked. The plainest goes first."""
    checks = dict(measurement.missing.evidence.checks)
    rows = {}
    for key in sorted(measurement.servers, key=lambda key: key.optimization):
        if key in checks:
            measurement.outcomes[key].check = checks[key]
            continue
        measurement.announce("checking", "checking that no mode changes the model")
        first_modes = [other.mode for other in checks if other.scheme == key.scheme and not checks[other].against]
        against = first_modes[0] if first_modes else None
        sketch_folder = measurement.run.sketches / measurement.plan.cache_keys.schemes[key.scheme]
        check = measurement.attempt(key, "checking", functools.partial(check_mode, sketch_folder, against))
        if not check:
            continue
        measurement.outcomes[key].check = check
        rows[key] = {"against": against, "kl": np.mean(check.kl) if check.kl else None, "decode gap": check.decode_gap}
        if failure := find_damage(check, measurement.servers[key]):
            measurement.fail(key, failure)
        else:
            checks[key] = check
    return measurement.table(rows)
