"""A group's servers, for measure.ipynb. A variant that fails drops out with its cause, and the rest go on."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pandas as pd

from quantstudy.diagnosis.causes import describe_failure, diagnose, diagnose_hang, read_log
from quantstudy.errors import BadInputError
from quantstudy.planning.race import after_race
from quantstudy.runs.done import Done
from quantstudy.runs.folder import Run, release
from quantstudy.runs.locks import release_devices, reserve_devices
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Effort, Failure, GroupResult, Outcome, VariantKey
from quantstudy.runs.status import announce, announce_failure
from quantstudy.serving.command import cpu_threads
from quantstudy.serving.endpoint import ServerError
from quantstudy.serving.launcher import Launcher, ServerProcess
from quantstudy.serving.pausing import paused, resume
from quantstudy.serving.proof import ask_for_proof, find_mismatch
from quantstudy.serving.stalls import log_stacks, watching
from quantstudy.speed.profiler import main_memory_bandwidth
from quantstudy.speed.turns import TimedServer
from quantstudy.stages.quantize import quantize

_EXIT_WAIT_SECONDS = 3  # for a dying server to log its error


def start_server(launcher: Launcher, run: Run, plan: Plan, key: VariantKey, group: int) -> ServerProcess:
    variant = plan.variant(key)
    return launcher.start(str(key), variant.command, variant.env, run.log(f"serve-{group}-{key.scheme}-{key.mode}"))


def cannot_start(run: Run) -> dict[VariantKey, Failure]:
    """The variants that would only fail the same way in a later group."""
    early_stages = ("quantizing", "starting", "proving", "checking")
    return {
        outcome.key: outcome.failure
        for group in run.groups()
        for outcome in group.outcomes
        if outcome.failure and outcome.failure.stage in early_stages
    }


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


def _mislabelled(mismatch: str, server: ServerProcess) -> Failure:
    return Failure(
        stage="proving",
        error=mismatch,
        meaning="The server is not what its label says, so it was not measured.",
        remedy="Check this entry's options, `engine_args` and `env`; the log may say what vLLM changed.",
        log=str(server.log),
    )


class Measurement:
    """One group's live servers, and the record that is being made of them."""

    def __init__(self, run: Run, plan: Plan, group: Any) -> None:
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
        self.servers: dict[VariantKey, ServerProcess] = {}
        self._waiting_since = 0.0
        self._launcher = Launcher(plan.machine, run.log("launcher"))
        if not self._launcher.is_shared:
            reserve_devices(plan.machine, run.folder)

    def start_servers(self) -> pd.DataFrame:
        """Starts the group's servers side by side, and returns when each is ready or has failed."""
        known_failures = cannot_start(self.run) if self._launcher.is_shared else {}
        for key in self.group.variants:
            failure = known_failures.get(key) or self._ensure_checkpoint(key)
            if failure:
                self.fail(key, failure)
            else:
                self.servers[key] = start_server(self._launcher, self.run, self.plan, key, self.group.number)
                self.outcomes[key].start = self.servers[key].endpoint.name
        resume(server.pid for server in self.servers.values())  # a killed notebook leaves some paused
        self._waiting_since = time.monotonic()  # a server that stayed up may be older than any timeout
        waiting = self._still_starting(list(self.servers))
        while waiting:
            self.announce("starting", f"starting {', '.join(map(str, waiting))}")
            time.sleep(0.25)
            waiting = self._still_starting(waiting)
        return self.table({key: {"pid": server.pid, "log": server.log.name} for key, server in self.servers.items()})

    def prove(self) -> pd.DataFrame:
        """Verifies that each server runs its scheme in its mode, and drops those that do not."""
        on_gpu = bool(self.plan.machine.gpus)
        rows = {}
        for key, server in self.each_server():
            with self.dropping_on_error(key, "proving"):
                proof, ready_at = ask_for_proof(server.endpoint)
                self.outcomes[key].proof = proof
                self.outcomes[key].startup_seconds = ready_at - server.began
                rows[key] = {
                    "linear layers": len(proof.linears),
                    "quantized": len([layer for layer in proof.linears if layer.quantized]),
                    "kernel": proof.kernel,
                } | proof.model_dump(include={"compiled", "weight_bytes"})
                mismatch = find_mismatch(proof, self.plan.scheme(key.scheme), key.mode, on_gpu)
                if mismatch:
                    self.fail(key, _mislabelled(mismatch, server))
        return self.table(rows)

    def finish(self) -> pd.DataFrame:
        """Stores the group. Within a study, the servers that the next group needs stay up."""
        self.result.finished = True
        self.save()
        if not self._launcher.is_shared:
            self._launcher.close()
            release_devices(self.run.folder)
            release(self.run.folder)
        return self.table({key: {} for key in self.outcomes})

    def each_server(self) -> list[tuple[VariantKey, ServerProcess]]:
        """The live servers, as a copy, so that one can drop out during a loop over them."""
        return list(self.servers.items())

    def timed_server(self, key: VariantKey) -> TimedServer:
        server = self.servers[key]
        gpus = self.plan.machine.gpus[: self.plan.variant(key).devices]
        return TimedServer(key, server.endpoint, server.pid, [gpu.index for gpu in gpus])

    def read_memory(self) -> None:
        """Notes each server's peak memory so far and, once, the bandwidth of the device's memory."""
        machine = self.plan.machine
        for key, server in self.each_server():
            with self.dropping_on_error(key, "timing"):
                self.outcomes[key].peak_bytes = sum(server.endpoint.ask_workers("peak_bytes"))
                if machine.gpus and not self.result.memory_bandwidth:
                    self.result.memory_bandwidth = server.endpoint.ask_workers("gpu_bandwidth")[0]
        if not machine.gpus and not self.result.memory_bandwidth:
            self.result.memory_bandwidth = main_memory_bandwidth(cpu_threads(machine))

    def save(self) -> None:
        self.result.outcomes = list(self.outcomes.values())
        self.run.save(self.result)

    def announce(self, step: str, text: str, share_done: float | None = None) -> None:
        announce(self.run, step, share_done, text)

    @contextlib.contextmanager
    def dropping_on_error(self, key: VariantKey, stage: str, usual_seconds: float = 0) -> Iterator[None]:
        """Fails the variant, with a diagnosis from its log, if its server gives an error or stalls within the block."""
        server = self.servers[key]
        try:
            with watching(server.endpoint, server.pid, server.log, self.timed_server(key).gpus, usual_seconds):
                yield
        except ServerError as error:
            deadline = time.monotonic() + _EXIT_WAIT_SECONDS
            while server.exit_status() is None and time.monotonic() < deadline:
                time.sleep(0.2)
            self.fail(key, diagnose(stage, server.log, str(error), server.exit_status()))

    @contextlib.contextmanager
    def turn_of(self, key: VariantKey, stage: str, usual_seconds: float = 0) -> Iterator[None]:
        """Gives one server the machine to itself: the others are stopped until the block ends."""
        with (
            self.dropping_on_error(key, stage, usual_seconds),
            paused(server.pid for other, server in self.each_server() if other != key),
        ):
            yield

    def fail(self, key: VariantKey, failure: Failure) -> None:
        """Records and prints a variant's failure, and stops its server."""
        self.outcomes[key].failure = failure
        print(describe_failure(key, failure))
        announce_failure(self.run, f"{key} failed. {failure.meaning}")
        if self.servers.pop(key, None):
            self._launcher.stop([str(key)])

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
        return quantize(scheme, self.plan, self.run).failure if scheme.needs_quantizing else None

    def _still_starting(self, keys: list[VariantKey]) -> list[VariantKey]:
        return [key for key in keys if self._is_starting(key)]

    def _is_starting(self, key: VariantKey) -> bool:
        """Whether the server is still on its way up. One that has exited or run out of time is failed here."""
        server = self.servers[key]
        status = server.exit_status()
        if status is not None:
            self.fail(key, diagnose("starting", server.log, "the server exited without a word", status))
            return False
        if server.endpoint.is_ready():
            return False
        waited = time.monotonic() - self._waiting_since
        if waited > self.plan.study.start_timeout:
            before = read_log(server.log)
            log_stacks(server.pid)
            self.fail(key, diagnose_hang(server.log, before, waited))
            return False
        return True
