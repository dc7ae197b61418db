"""A group's live servers, for measure.ipynb. A variant that fails drops out with its cause, and the rest go on."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from quantstudy.analysis.missing import Missing, missing
from quantstudy.clock import awake_seconds, seconds_lost
from quantstudy.diagnosis import KILLED, NOT_A_NUMBER, describe_failure, diagnose, diagnose_hang, read_log
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.processes.child import Remote
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run, release
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Failure, Outcome, Proof, Stored, VariantKey
from quantstudy.serving.launcher import Launcher, cpu_threads
from quantstudy.serving.proof import ask_for_proof, find_mismatch
from quantstudy.serving.server import Server, ServerError, log_stacks, paused, resume, watching
from quantstudy.speed.meters import main_memory_bandwidth
from quantstudy.stages.quantize import quantize

T = TypeVar("T")

ALL_REFUSED = "The reference refused every request, so the study stopped."

_EXIT_WAIT_SECONDS = 3  # for a dying server to log its error
_MOST_PAUSES = 10  # in a row, within one turn


def server_log(run: Run, key: VariantKey, group: int, again: bool = False) -> Path:
    return run.log(f"serve-{group}-{key.scheme}-{key.mode}{'-again' * again}")


def cannot_start(evidence: Evidence, group: Group) -> dict[VariantKey, Failure]:
    """The variants that have failed in other groups, and would only fail the same way in this one."""
    early_stages = ("quantizing", "starting", "proving", "checking")
    outcomes = [outcome for outcome in evidence.outcomes if outcome.group != group.number]
    for outcome in outcomes:
        if outcome.failure and outcome.failure.meaning == ALL_REFUSED:
            return dict.fromkeys(group.variants, outcome.failure)
    known = {each.key: each.failure for each in outcomes if each.failure and each.failure.stage in early_stages}
    return _made_from_nan(evidence.plan, outcomes) | known


def _made_from_nan(plan: Plan, outcomes: list[Outcome]) -> dict[VariantKey, Failure]:
    """If the model as it is computes NaN in every mode that was tried, so will all that is made from it."""
    model = plan.schemes[0]
    failures = [outcome.failure for outcome in outcomes if outcome.scheme == model.name]
    if not (failures and failures[0] and all(each and each.meaning == NOT_A_NUMBER.meaning for each in failures)):
        return {}
    failure = failures[0].model_copy(update={"error": f"not started, as {model.name} computes NaN"})
    alike = {
        scheme.name
        for scheme in plan.schemes[1:]
        if scheme.source.folder == model.source.folder and scheme.weights.dtype == model.weights.dtype
    }
    return {key: failure for key in plan.ready_variants if key.scheme in alike}


def _choose_group(left: Missing, number: Any) -> Group:
    """The group with this number, as papermill may pass it, or with none the first that has work left."""
    groups = {str(group.number): group for group in left.plan.groups}
    if not groups:
        raise BadInputError("This run has no group left to measure. It is complete.")
    if str(number).lower() in ("none", "null", ""):
        return left.groups[0] if left.groups else left.plan.groups[-1]
    if str(number) not in groups:
        raise BadInputError(f"This run has no group {number} to measure. Choose from {', '.join(groups)}.")
    return groups[str(number)]


class Measurement:
    """One group's live servers. It takes on only what the run lacks of the group, so any step can be run again."""

    def __init__(self, run: Run, plan: Plan, group: Any, launcher: Launcher | None = None) -> None:
        self.run = run
        self.plan = plan
        self.missing = missing(plan, run)  # what the run lacks, which `add` keeps up to date
        self.group = self.missing.part_of(_choose_group(self.missing, group))
        self.outcomes = {key: self._new_outcome(key) for key in self.group.variants}
        for stored in self.missing.evidence.outcomes_in(self.group):
            self.outcomes[stored.key] = stored.model_copy(deep=True)
        self.servers: dict[VariantKey, Server] = {}
        self.warm_up: Callable[[VariantKey], object] = lambda key: None  # for a server that is started again
        self.announce: Callable[[str, str], None] = run.announce  # tells the user of a step, with a text
        self.launcher = launcher or Launcher(run, plan)
        self._has_own_launcher = not launcher
        self._evaluator: Remote | None = None
        self._lost_at_start = seconds_lost()

    def _new_outcome(self, key: VariantKey) -> Outcome:
        return Outcome(scheme=key.scheme, mode=key.mode, group=self.group.number, repeat=self.group.repeat)

    def add(self, record: Stored) -> None:
        """Stores a record as this group's."""
        self.run.add(record.model_copy(update={"group": self.group.number}))
        self.missing = missing(self.plan, self.run)

    def save(self) -> None:
        """Stores how each variant has fared, if that has changed."""
        stored = [outcome.model_dump_json() for outcome in self.missing.evidence.outcomes_in(self.group)]
        for outcome in self.outcomes.values():
            if outcome.model_dump_json() not in stored:
                self.add(outcome)

    def start_servers(self) -> pd.DataFrame:
        """Starts the group's servers side by side, and returns when each is ready or has failed."""
        known_failures = cannot_start(self.missing.evidence, self.group)
        for key in self.group.variants:
            failure = self.outcomes[key].failure or known_failures.get(key) or self._ensure_checkpoint(key)
            if failure:
                self.fail(key, failure)
            else:
                self._start(key)
        resume(server.pid for server in self.servers.values())  # a killed notebook leaves some paused
        lacking = {entry for key in self.servers for entry in self.missing.entries(key.scheme)}
        if any(task.name in lacking and not task.is_requests for task in self.plan.tasks):
            self.evaluator()  # which imports lm-eval while the servers start
        self._wait_for(list(self.servers))
        return self.table({key: {"pid": server.pid, "log": server.log.name} for key, server in self.servers.items()})

    def add_server(self, key: VariantKey) -> None:
        """Starts and proves a variant that the group was not dealt. It is timed at nothing here."""
        self.group.variants.append(key)
        self.outcomes[key] = self._new_outcome(key)
        self._start(key)
        self._wait_for([key])
        self.attempt(key, "proving", self._prove)

    def evaluator(self) -> Remote:
        """The process that runs lm-eval, which is started when it is first asked for."""
        if not self._evaluator:
            logs = (self.run.log(f"score-{self.group.number}-{attempt}") for attempt in itertools.count(1))
            self._evaluator = Remote("quantstudy.accuracy.evaluator", next(log for log in logs if not log.exists()))
        return self._evaluator

    def stop_evaluator(self) -> None:
        if self._evaluator:
            self._evaluator.stop()
            self._evaluator = None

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

    def _prove(self, server: Server) -> Proof:
        key = server.variant
        outcome = self.outcomes[key]
        proof, ready_at = ask_for_proof(server.endpoint)
        server.proof = proof
        if not outcome.proof:  # a later start finds its graph in the cache
            outcome.proof = proof
            outcome.startup_seconds = None if seconds_lost() > self._lost_at_start else ready_at - server.began
        if mismatch := find_mismatch(proof, self.plan.scheme(key.scheme), key.mode, bool(self.plan.machine.gpus)):
            meaning = "The server is not what its label says, so it was not measured."
            remedy = "Check this entry's options, `engine_args` and `env`; the log may say what vLLM changed."
            log = str(server.log)
            self.fail(key, Failure(stage="proving", error=mismatch, meaning=meaning, remedy=remedy, log=log))
        return proof

    def finish(self) -> pd.DataFrame:
        """Stores the group. Within a study, the servers that the next group needs stay up."""
        for outcome in self.outcomes.values():
            outcome.is_finished = True
        self.save()
        staying = [key for key in self.plan.staying_up(self.group) if key in self.servers]
        self.launcher.stop([key for key in self.outcomes if key not in staying])
        self.servers.clear()
        if self._has_own_launcher:
            self.launcher.close()
        self.stop_evaluator()
        release(self.run.folder)
        return self.table({key: {} for key in self.outcomes})

    def _start(self, key: VariantKey, again: bool = False) -> None:
        log = server_log(self.run, key, self.group.number, again)
        self.servers[key] = self.launcher.start(self.plan.variant(key), log)
        if not again:
            self.outcomes[key].start = self.servers[key].endpoint.name

    def read_memory(self) -> None:
        """Notes each server's peak memory so far and, once in a group, the bandwidth of the device's memory."""
        machine = self.plan.machine

        def read(server: Server) -> None:
            outcome = self.outcomes[server.variant]
            outcome.peak_bytes = max(outcome.peak_bytes or 0, sum(server.endpoint.ask_workers("peak_bytes")))
            if any(other.memory_bandwidth for other in self.outcomes.values()):
                return
            if machine.gpus:
                outcome.memory_bandwidth = server.endpoint.ask_workers("gpu_bandwidth")[0]
            else:
                outcome.memory_bandwidth = main_memory_bandwidth(cpu_threads(machine))

        for key in list(self.servers):
            self.attempt(key, "timing", read)

    def attempt(self, key: VariantKey, stage: str, work: Callable[[Server], T], usual_seconds: float = 0) -> T | None:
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
                    result = work(server)
                if seconds_lost() == lost:
                    return result
            except ServerError as error:
                if seconds_lost() == lost:
                    self.recover(key, stage, str(error))
                    continue
            pauses += 1
            self.outcomes[key].pauses += 1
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
        while self.launcher.exit_status(key) is None and time.monotonic() < deadline:
            time.sleep(0.2)
        failure = diagnose(stage, server.log, symptom, self.launcher.exit_status(key)).as_told_of(self.plan.study)
        outcome = self.outcomes[key]
        if outcome.deaths or (self.launcher.exit_status(key) is None and server.endpoint.is_healthy()):
            self.fail(key, failure)
            return
        outcome.deaths.append(failure)
        self.save()
        self.launcher.stop([key])
        self._start(key, again=True)
        self._wait_for([key])
        self.attempt(key, "proving", self._prove)
        self.warm_up(key)

    def fail(self, key: VariantKey, failure: Failure) -> None:
        """Records and prints a variant's failure, and stops its server."""
        self.outcomes[key].failure = failure
        self.save()
        print(describe_failure(key, failure))
        if self.servers.pop(key, None):
            self.launcher.stop([key])

    def table(self, rows: dict[VariantKey, dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(
            key._asdict() | row | {"status": "failed" if self.outcomes[key].failure else "ok"}
            for key, row in rows.items()
        )

    def _ensure_checkpoint(self, key: VariantKey) -> Failure | None:
        """Makes the variant's checkpoint if it is missing. Returns the failure if that fails, or has failed before."""
        earlier = self.missing.evidence.quantized.get(key.scheme)
        if earlier and earlier.failure:
            return earlier.failure
        scheme = self.plan.scheme(key.scheme)
        return quantize(scheme, self.plan, self.run, self.launcher.gpus).failure if scheme.needs_quantizing else None

    def _wait_for(self, keys: list[VariantKey]) -> None:
        began = awake_seconds()  # a server that stayed up may be older than any timeout
        while keys := [key for key in keys if self._is_starting(key, awake_seconds() - began)]:
            self.announce("starting", f"starting {', '.join(map(str, keys))}")
            time.sleep(0.25)

    def _is_starting(self, key: VariantKey, waited: float) -> bool:
        """Whether the server is still on its way up. One that has exited or run out of time is failed here."""
        server = self.servers[key]
        status = self.launcher.exit_status(key)
        if status is not None:
            failure = diagnose("starting", server.log, "the server exited without a word", status)
            if failure.meaning == KILLED.meaning:  # any other cause would only come again
                self.recover(key, "starting", "")
            else:
                self.fail(key, failure)
            return False
        if server.endpoint.is_ready():
            return False
        if waited > self.plan.study.start_timeout:
            before = read_log(server.log)
            log_stacks(server.pid)
            self.fail(key, diagnose_hang(server.log, before, waited))
            return False
        return True
