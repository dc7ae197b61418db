"""A group's servers, for measure.ipynb. A variant that fails drops out with its cause, and the rest go on."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from quantstudy.clock import awake_seconds, seconds_lost
from quantstudy.diagnosis.causes import KILLED, NOT_A_NUMBER, describe_failure, diagnose, diagnose_hang, read_log
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.planning.race import after_race
from quantstudy.processes.child import LATER, Child
from quantstudy.runs.done import Done
from quantstudy.runs.folder import Run, release
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Effort, Failure, GroupResult, Outcome, Proof, VariantKey
from quantstudy.runs.status import announce, announce_failure
from quantstudy.serving.endpoint import ServerError
from quantstudy.serving.environment import cpu_threads
from quantstudy.serving.launcher import Launcher
from quantstudy.serving.pausing import paused, resume
from quantstudy.serving.proof import ask_for_proof, find_mismatch
from quantstudy.serving.server import Server
from quantstudy.serving.stalls import log_stacks, watching
from quantstudy.speed.profiler import main_memory_bandwidth
from quantstudy.speed.turns import this_machine
from quantstudy.stages.quantize import quantize

T = TypeVar("T")

ALL_REFUSED = "The reference refused every request, so the study stopped."

_EXIT_WAIT_SECONDS = 3  # for a dying server to log its error
_MOST_PAUSES = 10  # in a row, within one turn


def server_log(run: Run, key: VariantKey, group: int, again: bool = False) -> Path:
    return run.log(f"serve-{group}-{key.scheme}-{key.mode}{'-again' * again}")


def cannot_start(run: Run, group: Group) -> dict[VariantKey, Failure]:
    """The variants that have failed in other groups, and would only fail the same way in this one."""
    early_stages = ("quantizing", "starting", "proving", "checking")
    outcomes = [outcome for other in run.groups(but=group.number) for outcome in other.outcomes]
    for outcome in outcomes:
        if outcome.failure and outcome.failure.meaning == ALL_REFUSED:
            return dict.fromkeys(group.variants, outcome.failure)
    known = {each.key: each.failure for each in outcomes if each.failure and each.failure.stage in early_stages}
    return _made_from_nan(run.plan, outcomes) | known


def _made_from_nan(plan: Plan, outcomes: list[Outcome]) -> dict[VariantKey, Failure]:
    """If the model as it is computes NaN in every mode that was tried, so will all that is made from it."""
    model = plan.schemes[0]
    failures = [outcome.failure for outcome in outcomes if outcome.scheme == model.name]
    if not (failures and failures[0] and all(own and own.meaning == NOT_A_NUMBER.meaning for own in failures)):
        return {}
    failure = failures[0].model_copy(update={"error": f"not started, as {model.name} computes NaN"})
    alike = {
        scheme.name
        for scheme in plan.schemes[1:]
        if scheme.source.folder == model.source.folder and scheme.weights.dtype == model.weights.dtype
    }
    return {key: failure for key in plan.ready_variants if key.scheme in alike}


def _choose_group(run: Run, plan: Plan, number: Any) -> Group:
    """The group with this number, as papermill may pass it, or with none the first that is not finished."""
    if plan.groups:
        choice = f"To measure one again, choose from {', '.join(str(group.number) for group in plan.groups)}."
    else:
        choice = "It is complete."
    if str(number).lower() in ("none", "null", ""):
        finished = {result.number for result in run.groups() if result.finished}
        candidates = [group for group in plan.groups if group.number not in finished]
        refusal = "This run has no group left to measure."
    else:
        candidates = [group for group in plan.groups if str(group.number) == str(number)]
        refusal = f"This run has no group {number} to measure."
    if not candidates:
        raise BadInputError(f"{refusal} {choice}")
    return candidates[0]


def _mislabelled(mismatch: str, server: Server) -> Failure:
    return Failure(
        stage="proving",
        error=mismatch,
        meaning="The server is not what its label says, so it was not measured.",
        remedy="Check this entry's options, `engine_args` and `env`; the log may say what vLLM changed.",
        log=str(server.log),
    )


class Measurement:
    """One group's live servers, and the record that is being made of them."""

    def __init__(self, run: Run, plan: Plan, group: Any, launcher: Launcher | None = None) -> None:
        self.run = run
        self.plan = plan
        self.group = after_race(plan, _choose_group(run, plan, group), Done(scores=run.scores().values()))
        self.outcomes = {key: Outcome(scheme=key.scheme, mode=key.mode) for key in self.group.variants}
        self.result = GroupResult(
            number=self.group.number,
            repeat=self.group.repeat,
            outcomes=[],
            effort=Effort.of(plan.study),
            finished=False,
        )
        self._carry_on(run.group(self.group.number))
        self.servers: dict[VariantKey, Server] = {}
        self.warm_up: Callable[[VariantKey], object] = lambda key: None  # for a server that is started again
        self._evaluator: Child | None = None
        self._waiting_since = 0.0
        self._lost_at_start = seconds_lost()
        self._launcher = launcher or Launcher(run, plan)

    def _carry_on(self, stored: GroupResult | None) -> None:
        """Takes over the workloads that an attempt which was cut off had finished on this machine."""
        if not stored or stored.finished or any(block.machine != this_machine() for block in stored.blocks):
            return
        self.result = stored
        untimed = {name: keys for name, keys in self.group.timed.items() if name not in stored.stopped_by}
        self.group = self.group.model_copy(update={"timed": untimed})
        for earlier in stored.outcomes:
            if earlier.key in self.outcomes:
                self.outcomes[earlier.key] = earlier

    def start_servers(self) -> pd.DataFrame:
        """Starts the group's servers side by side, and returns when each is ready or has failed."""
        known_failures = cannot_start(self.run, self.group)
        for key in self.group.variants:
            failure = self.outcomes[key].failure or known_failures.get(key) or self._ensure_checkpoint(key)
            if failure:
                self.fail(key, failure)
            else:
                self._start(key)
                self.outcomes[key].start = self.servers[key].endpoint.name
        resume(server.pid for server in self.servers.values())  # a killed notebook leaves some paused
        done = Done(scores=self.run.scores().values())
        is_study = self.group.timed or self.group.only_scores  # and no server to work with
        if is_study and not self._evaluator and any(done.unscored(key.scheme, self.plan) for key in self.servers):
            self._evaluator = self._new_evaluator()
        self._wait_for(list(self.servers))
        return self.table({key: {"pid": server.pid, "log": server.log.name} for key, server in self.servers.items()})

    def take_evaluator(self) -> Child:
        """A process that waits for its job. The first has imported lm-eval while the servers started."""
        waiting, self._evaluator = self._evaluator, None
        return waiting or self._new_evaluator()

    def _new_evaluator(self) -> Child:
        logs = (self.run.log(f"score-{self.group.number}-{attempt}") for attempt in itertools.count(1))
        return Child("quantstudy.accuracy.evaluator", LATER, next(log for log in logs if not log.exists()))

    def prove(self) -> pd.DataFrame:
        """Verifies that each server runs its scheme in its mode, and drops those that do not."""
        rows = {}
        for key in list(self.servers):
            if proof := self.attempt(key, "proving", self._prove):
                rows[key] = {
                    "linear layers": len(proof.linears),
                    "quantized": len([layer for layer in proof.linears if layer.quantized]),
                    "kernel": proof.kernel,
                } | proof.model_dump(include={"compiled", "weight_bytes"})
        return self.table(rows)

    def _prove(self, key: VariantKey) -> Proof:
        server = self.servers[key]
        outcome = self.outcomes[key]
        proof, ready_at = ask_for_proof(server.endpoint)
        server.proof = proof
        if not outcome.proof:  # a later start finds its graph in the cache
            outcome.proof = proof
            outcome.startup_seconds = None if seconds_lost() > self._lost_at_start else ready_at - server.began
        if mismatch := find_mismatch(proof, self.plan.scheme(key.scheme), key.mode, bool(self.plan.machine.gpus)):
            self.fail(key, _mislabelled(mismatch, server))
        return proof

    def finish(self) -> pd.DataFrame:
        """Stores the group. Within a study, the servers that the next group needs stay up."""
        self.result.finished = True
        self.save()
        staying = [key for key in self.plan.staying_up(self.group) if key in self.servers]
        self._launcher.stop([key for key in self.group.variants if key not in staying])
        self._launcher.close()
        if self._evaluator:
            self._evaluator.stop()
        release(self.run.folder)
        return self.table({key: {} for key in self.outcomes})

    def exit_status(self, key: VariantKey) -> int | None:
        return self._launcher.exit_status(key)

    def _start(self, key: VariantKey, again: bool = False) -> None:
        log = server_log(self.run, key, self.group.number, again)
        self.servers[key] = self._launcher.start(self.plan.variant(key), log)

    def read_memory(self) -> None:
        """Notes each server's peak memory so far and, once, the bandwidth of the device's memory."""
        machine = self.plan.machine

        def read(key: VariantKey) -> None:
            endpoint = self.servers[key].endpoint
            outcome = self.outcomes[key]
            outcome.peak_bytes = max(outcome.peak_bytes or 0, sum(endpoint.ask_workers("peak_bytes")))
            if machine.gpus and not self.result.memory_bandwidth:
                self.result.memory_bandwidth = endpoint.ask_workers("gpu_bandwidth")[0]

        for key in list(self.servers):
            self.attempt(key, "timing", read)
        if not machine.gpus and not self.result.memory_bandwidth:
            self.result.memory_bandwidth = main_memory_bandwidth(cpu_threads(machine))

    def save(self) -> None:
        self.result.outcomes = list(self.outcomes.values())
        self.run.save(self.result)

    def announce(self, step: str, text: str, share_done: float | None = None) -> None:
        announce(self.run, step, share_done, text)

    def attempt(
        self, key: VariantKey, stage: str, work: Callable[[VariantKey], T], usual_seconds: float = 0
    ) -> T | None:
        """Gives one server the machine to itself for some work, and returns the result, or None if the variant fails.

        An accident is no measurement. The work is done again if the study itself stood still meanwhile, and on a new
        server after the first death or stall.
        """
        pauses = 0
        while server := self.servers.get(key):
            lost = seconds_lost()
            others = [other.pid for other in self.servers.values() if other is not server]
            try:
                with paused(others), watching(server, usual_seconds):
                    result = work(key)
                if seconds_lost() == lost:
                    return result
            except ServerError as error:
                if seconds_lost() == lost:
                    self.recover(key, stage, str(error))
                    continue
            pauses += 1
            self.result.pauses += 1
            if pauses == _MOST_PAUSES:
                raise ExplainedError(
                    f"The study was paused in {pauses} turns in a row, so it cannot time. Finished results are "
                    "safe: run it again where it is not suspended, throttled or swapped out."
                )
        return None

    def recover(self, key: VariantKey, stage: str, symptom: str) -> None:
        """After a server's error: starts it again if it has died for the first time, and else fails the variant."""
        server = self.servers[key]
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while self._launcher.exit_status(key) is None and time.monotonic() < deadline:
            time.sleep(0.2)
        failure = diagnose(stage, server.log, symptom, self._launcher.exit_status(key)).as_told_of(self.plan.study)
        outcome = self.outcomes[key]
        if outcome.deaths or (self._launcher.exit_status(key) is None and server.endpoint.is_healthy()):
            self.fail(key, failure)
            return
        outcome.deaths.append(failure)
        announce_failure(self.run, f"The server of {key} died, and is started again. {failure.meaning}")
        self._launcher.stop([key])
        self._start(key, again=True)
        self._wait_for([key])
        self.attempt(key, "proving", self._prove)
        self.warm_up(key)

    def fail(self, key: VariantKey, failure: Failure) -> None:
        """Records and prints a variant's failure, and stops its server."""
        self.outcomes[key].failure = failure
        print(describe_failure(key, failure))
        announce_failure(self.run, f"{key} failed. {failure.meaning}")
        if self.servers.pop(key, None):
            self._launcher.stop([key])

    def give_up(self, failure: Failure) -> None:
        """Fails every variant that is still up, for a cause that all of them share."""
        for key in list(self.servers):
            self.fail(key, failure)

    def table(self, rows: dict[VariantKey, dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(
            key._asdict() | row | {"status": "failed" if self.outcomes[key].failure else "ok"}
            for key, row in rows.items()
        )

    def _ensure_checkpoint(self, key: VariantKey) -> Failure | None:
        """Makes the variant's checkpoint if it is missing. Returns the failure if that fails, or has failed before."""
        earlier = self.run.quantized().get(key.scheme)
        if earlier and earlier.failure:
            return earlier.failure
        scheme = self.plan.scheme(key.scheme)
        return quantize(scheme, self.plan, self.run, self._launcher.gpus).failure if scheme.needs_quantizing else None

    def _wait_for(self, keys: list[VariantKey]) -> None:
        self._waiting_since = awake_seconds()  # a server that stayed up may be older than any timeout
        while keys := [key for key in keys if self._is_starting(key)]:
            self.announce("starting", f"starting {', '.join(map(str, keys))}")
            time.sleep(0.25)

    def _is_starting(self, key: VariantKey) -> bool:
        """Whether the server is still on its way up. One that has exited or run out of time is failed here."""
        server = self.servers[key]
        status = self._launcher.exit_status(key)
        if status is not None:
            failure = diagnose("starting", server.log, "the server exited without a word", status)
            if failure.meaning == KILLED.meaning:  # any other cause would only come again
                self.recover(key, "starting", "")
            else:
                self.fail(key, failure)
            return False
        if server.endpoint.is_ready():
            return False
        waited = awake_seconds() - self._waiting_since
        if waited > self.plan.study.start_timeout:
            before = read_log(server.log)
            log_stacks(server.pid)
            self.fail(key, diagnose_hang(server.log, before, waited))
            return False
        return True
