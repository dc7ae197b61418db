"""A group's servers, for measure.ipynb. A variant that fails drops out with its cause, and the rest go on."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pandas as pd

from quantstudy.diagnosis.causes import describe_failure, diagnose, diagnose_hang, read_log
from quantstudy.errors import BadInputError
from quantstudy.planning.planner import Plan
from quantstudy.runs.folder import Run, release
from quantstudy.runs.locks import release_devices, reserve_devices
from quantstudy.runs.records import Failure, GroupResult, Outcome, VariantKey
from quantstudy.serving.endpoint import ServerError
from quantstudy.serving.launcher import Launcher, ServerProcess
from quantstudy.serving.proof import ask_for_proof, find_mismatch
from quantstudy.speed.turns import TimedServer
from quantstudy.stages.quantize import quantize
from quantstudy.stages.status import announce

_LAST_WORDS_SECONDS = 3  # for a dying server to say why


def start_server(launcher: Launcher, run: Run, plan: Plan, key: VariantKey, group: int) -> ServerProcess:
    variant = plan.variant(key)
    return launcher.start(str(key), variant.command, variant.env, run.log(f"serve-{group}-{key.scheme}-{key.mode}"))


def cannot_start(run: Run) -> dict[VariantKey, Failure]:
    """The variants that would only fail the same way in a later group."""
    outcomes = [outcome for group in run.groups() for outcome in group.outcomes]
    stages = ("quantizing", "starting", "proving", "checking")
    return {each.key: each.failure for each in outcomes if each.failure and each.failure.stage in stages}


class Measurement:
    def __init__(self, run: Run, plan: Plan, group: Any) -> None:
        groups = {str(each.number): each for each in plan.groups}
        finished = {str(each.number) for each in run.groups() if each.finished}
        if str(group).lower() in ("none", "null", ""):
            group = next((number for number in groups if number not in finished), "left")
        if str(group) not in groups:
            choice = f"To measure one again, choose from {', '.join(groups)}." if groups else "It is complete."
            raise BadInputError(f"This run has no group {group} to measure. {choice}")
        self.run, self.plan, self.group = run, plan, groups[str(group)]
        self.outcomes = {key: Outcome(scheme=key.scheme, mode=key.mode) for key in self.group.variants}
        self.result = GroupResult(number=self.group.number, repeat=self.group.repeat, outcomes=[], finished=False)
        self.servers: dict[VariantKey, ServerProcess] = {}
        self._launcher = Launcher(plan.machine, run.log("launcher"))
        if not self._launcher.is_shared:
            reserve_devices(plan.machine, run.folder)

    def start_servers(self) -> pd.DataFrame:
        """Side by side. Returns when each is ready or has failed."""
        known_failures = cannot_start(self.run) if self._launcher.is_shared else {}
        for key in self.group.variants:
            if failure := known_failures.get(key) or self._lacks_checkpoint(key):
                self.fail(key, failure)
            else:
                self.servers[key] = start_server(self._launcher, self.run, self.plan, key, self.group.number)
                self.outcomes[key].start = self.servers[key].endpoint.name
        waiting = list(self.servers)
        while waiting := [key for key in waiting if self._is_starting(key)]:
            self.announce("starting", f"starting {', '.join(map(str, waiting))}")
            time.sleep(0.25)
        return self.table({key: {"pid": server.pid, "log": server.log.name} for key, server in self.servers.items()})

    def prove(self) -> pd.DataFrame:
        rows = {}
        for key, server in self.each_server():
            with self.dropping_on_error(key, "proving"):
                proof, ready_at = ask_for_proof(server.endpoint)
                self.outcomes[key].proof, self.outcomes[key].startup_seconds = proof, ready_at - server.began
                rows[key] = {
                    "linear layers": len(proof.linears),
                    "quantized": sum(layer.quantized for layer in proof.linears),
                    "kernel": proof.kernel,
                } | proof.model_dump(include={"compiled", "weight_bytes"})
                scheme, on_gpu = self.plan.scheme(key.scheme), bool(self.plan.machine.gpus)
                if mismatch := find_mismatch(proof, scheme, key.mode, on_gpu):
                    meaning = "The server is not what its label says, so it was not measured."
                    remedy = "Check this entry's options, `engine_args` and `env`; the log may say what vLLM changed."
                    log = str(server.log)
                    self.fail(key, Failure(stage="proving", error=mismatch, meaning=meaning, remedy=remedy, log=log))
        return self.table(rows)

    def finish(self) -> pd.DataFrame:
        """Stores the group. Within a study, the servers that the next group needs stay up."""
        self.result.finished = True
        self.save()
        if not self._launcher.is_shared:
            self._launcher.close()
            release_devices()
            release(self.run.folder)
        return self.table({key: {} for key in self.outcomes})

    def each_server(self) -> list[tuple[VariantKey, ServerProcess]]:
        """A list, so that one can drop out while the others are gone through."""
        return list(self.servers.items())

    def timed_server(self, key: VariantKey) -> TimedServer:
        server, gpus = self.servers[key], self.plan.machine.gpus[: self.plan.variant(key).devices]
        return TimedServer(key, server.endpoint, server.pid, [gpu.index for gpu in gpus])

    def save(self) -> None:
        self.result.outcomes = list(self.outcomes.values())
        self.run.save(self.result)

    def announce(self, step: str, text: str, share_done: float | None = None) -> None:
        announce(self.run, step, share_done, text)

    @contextlib.contextmanager
    def dropping_on_error(self, key: VariantKey, stage: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            server, deadline = self.servers[key], time.monotonic() + _LAST_WORDS_SECONDS
            while server.exit_status() is None and time.monotonic() < deadline:
                time.sleep(0.2)
            self.fail(key, diagnose(stage, server.log, str(error), server.exit_status()))

    def fail(self, key: VariantKey, failure: Failure) -> None:
        self.outcomes[key].failure = failure
        print(describe_failure(key, failure))
        if self.servers.pop(key, None):
            self._launcher.stop([str(key)])

    def table(self, rows: dict[VariantKey, dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(
            key._asdict() | row | {"status": "failed" if self.outcomes[key].failure else "ok"}
            for key, row in rows.items()
        )

    def _lacks_checkpoint(self, key: VariantKey) -> Failure | None:
        earlier = self.run.quantized().get(key.scheme)
        if earlier and earlier.failure:
            return earlier.failure
        scheme = self.plan.scheme(key.scheme)
        return quantize(scheme, self.plan, self.run).failure if scheme.needs_quantizing else None

    def _is_starting(self, key: VariantKey) -> bool:
        server = self.servers[key]
        if (status := server.exit_status()) is not None:
            self.fail(key, diagnose("starting", server.log, "the server exited without a word", status))
        elif server.endpoint.is_ready():
            return False
        elif (waited := time.time() - server.began) > self.plan.study.start_timeout:
            before = read_log(server.log)
            server.log_stacks()
            self.fail(key, diagnose_hang(server.log, before, waited))
        return key in self.servers
