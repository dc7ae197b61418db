"""The steps of measure.ipynb. A variant that fails at any step drops out, with its cause, and the others go on."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd

from quantstudy.analysis.results import samples_frame
from quantstudy.errors import BadInputError
from quantstudy.execute.progress import announce
from quantstudy.execute.quantizing import quantize
from quantstudy.planning.lengths import most_requests
from quantstudy.planning.plan import Plan
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.report.summary import describe_failure
from quantstudy.runs.folder import Run, release
from quantstudy.runs.records import Block, Failure, GroupResult, Outcome, VariantKey
from quantstudy.serving.diagnosis import diagnose, diagnose_hang, read_log
from quantstudy.serving.endpoint import MEMORY_ROUTE, ServerError
from quantstudy.serving.launcher import Launcher, Server
from quantstudy.serving.proof import ask_for_proof, find_mismatch
from quantstudy.speed.turns import Contestant, Timer, rotate

_LAST_WORDS_SECONDS = 3  # for a dying server to say why


def start_server(launcher: Launcher, run: Run, plan: Plan, key: VariantKey, group: int) -> Server:
    variant = plan.variant(key)
    return launcher.start(str(key), variant.command, variant.env, run.log(f"serve-{group}-{key.scheme}-{key.mode}"))


def cannot_start(run: Run) -> dict[VariantKey, Failure]:
    """The variants that would only fail the same way in a later group."""
    outcomes = [outcome for group in run.groups() for outcome in group.outcomes]
    stages = ("quantizing", "starting", "proving")
    return {each.key: each.failure for each in outcomes if each.failure and each.failure.stage in stages}


class Measurement:
    def __init__(self, run: Run, plan: Plan, group: Any) -> None:
        if str(group) not in map(str, range(1, len(plan.groups) + 1)):
            raise BadInputError(f"This study has no group {group}. Choose from 1 to {len(plan.groups)}.")
        self.run, self.plan, self.group = run, plan, plan.groups[int(group) - 1]
        self.outcomes = {key: Outcome(scheme=key.scheme, mode=key.mode) for key in self.group.variants}
        self.servers: dict[VariantKey, Server] = {}
        self.blocks: list[Block] = []
        self._timer = Timer(plan.model.shape.vocabulary, plan.study.seed, self.group.number)
        self._launcher = Launcher(plan.machine, run.log("launcher"))

    def start_servers(self) -> pd.DataFrame:
        """Side by side. Returns when each is ready or has failed."""
        known_failures = cannot_start(self.run) if self._launcher.is_shared else {}
        for key in self.group.variants:
            if failure := known_failures.get(key) or self._lacks_checkpoint(key):
                self._fail(key, failure)
            else:
                self.servers[key] = start_server(self._launcher, self.run, self.plan, key, self.group.number)
                self.outcomes[key].start = self.servers[key].endpoint.name
        waiting = list(self.servers)
        while waiting:
            announce(self.run, "starting", None, f"starting {', '.join(map(str, waiting))}")
            time.sleep(0.5)
            waiting = [key for key in waiting if self._is_starting(key)]
        return self._table({key: {"pid": server.pid, "log": server.log.name} for key, server in self.servers.items()})

    def prove(self) -> pd.DataFrame:
        rows = {}
        for key, server in list(self.servers.items()):
            with self._dropping_on_error(key, "proving"):
                proof, ready_at = ask_for_proof(server.endpoint)
                self.outcomes[key].proof, self.outcomes[key].startup_seconds = proof, ready_at - server.began
                rows[key] = {
                    "linear layers": len(proof.linears),
                    "quantized": sum(layer.quantized for layer in proof.linears),
                    "kernel": proof.kernel,
                } | proof.model_dump(include={"compiled", "weight_bytes"})
                if mismatch := find_mismatch(
                    proof, self.plan.scheme(key.scheme), key.mode, bool(self.plan.machine.gpus)
                ):
                    meaning = "The server is not what its label says, so it was not measured."
                    remedy = "Check this entry's options, `engine_args` and `env`; the log may say what vLLM changed."
                    log = str(server.log)
                    self._fail(key, Failure(stage="proving", error=mismatch, meaning=meaning, remedy=remedy, log=log))
        return self._table(rows)

    def warm_up(self) -> None:
        for key, server in list(self.servers.items()) if self.plan.study.workloads else []:
            announce(self.run, "warming", None, "warming up")
            with self._dropping_on_error(key, "timing"):
                self._timer.warm_up(server.endpoint, self.plan.study.workloads)

    def take_turns(self) -> pd.DataFrame:
        """Returns a row for each timed request."""
        study, blocks = self.plan.study, []
        turns = [(workload, *turn) for workload in study.workloads for turn in rotate(list(self.servers), study.rounds)]
        for done, (workload, round, key) in enumerate(turns):
            announce(self.run, "timing", done / len(turns), f"timing {workload.name}")
            if key in self.servers:
                with self._dropping_on_error(key, "timing"):
                    blocks.append(self._timer.time_block(self._contestant(key), workload, round))
        for key, server in list(self.servers.items()):
            with self._dropping_on_error(key, "timing"):
                self.outcomes[key].peak_bytes = int(server.endpoint.call(MEMORY_ROUTE))
        self.blocks = [block for block in blocks if block.key in self.servers]
        self._save()  # scoring can take hours, and should not put the timings at risk
        return samples_frame(self.blocks)

    def score(self) -> pd.DataFrame:
        """Each scheme answers once, on the first of its servers that can."""
        schemes = list(dict.fromkeys(key.scheme for key in self.group.variants))
        while self.plan.study.tasks and (waiting := self._unscored()):
            self._score(waiting)
        rows = [
            (scores.scheme, task.task, metric.name, len(task.items), metric.value)
            for scores in self.run.scores().values()
            if scores.scheme in schemes
            for task in scores.tasks
            for metric in task.metrics
        ]
        return pd.DataFrame(rows, columns=["scheme", "task", "metric", "items", "value"])

    def finish(self) -> pd.DataFrame:
        """Stores the group. Within a study, the servers that the next group needs stay up."""
        self._save()
        if not self._launcher.is_shared:
            self._launcher.close()
            release(self.run.folder)
        return self._table({key: {} for key in self.outcomes})

    def _contestant(self, key: VariantKey) -> Contestant:
        server, gpus = self.servers[key], self.plan.machine.gpus[: self.plan.variant(key).devices]
        return Contestant(key, server.endpoint, server.pid, [gpu.index for gpu in gpus])

    def _save(self) -> None:
        outcomes = list(self.outcomes.values())
        self.run.save(GroupResult(number=self.group.number, outcomes=outcomes, blocks=self.blocks))

    def _lacks_checkpoint(self, key: VariantKey) -> Failure | None:
        earlier = self.run.quantized().get(key.scheme)
        if earlier and earlier.failure:
            return earlier.failure
        scheme = self.plan.scheme(key.scheme)
        return quantize(scheme, self.plan, self.run).failure if scheme.needs_quantizing else None

    def _is_starting(self, key: VariantKey) -> bool:
        server = self.servers[key]
        if (status := server.exit_status()) is not None:
            self._fail(key, diagnose("starting", server.log, "the server exited without a word", status))
        elif server.endpoint.is_ready():
            return False
        elif (waited := time.time() - server.began) > self.plan.study.start_timeout:
            before = read_log(server.log)
            server.log_stacks()
            self._fail(key, diagnose_hang(server.log, before, waited))
        return key in self.servers

    def _unscored(self) -> list[VariantKey]:
        """The first live server of each scheme that has no scores yet."""
        firsts: dict[str, VariantKey] = {}
        for key in self.servers:
            if not self.run.has_scores(key.scheme):
                firsts.setdefault(key.scheme, key)
        return list(firsts.values())

    def _score(self, keys: list[VariantKey]) -> None:
        """In order, up to the first that fails."""
        plan = self.plan
        job = {
            "run": str(self.run.folder),
            "study": plan.study.model_dump(mode="json"),
            "tokenizer": str(plan.model.folder),
            "servers": [(*key, asdict(self.servers[key].endpoint)) for key in keys],
            "context_length": plan.context_length,
            "concurrency": most_requests(plan.study, bool(plan.machine.gpus)),
        }

        def show_progress() -> None:
            if left := self._unscored():
                announce(self.run, "scoring", None, f"scoring {left[0].scheme}")

        log = self.run.log(f"score-{self.group.number}-from-{keys[0].scheme}-{keys[0].mode}")
        try:
            Child("quantstudy.accuracy.evaluator", job, log, cwd=plan.study.data_folder).wait(show_progress)
        except ChildFailedError as error:
            for key in self._unscored()[:1]:
                with self._dropping_on_error(key, "scoring"):
                    self.servers[key].endpoint.call("/health")  # if the server is what died, its own log has the cause
                    self._fail(key, diagnose("scoring", log, exit_status=error.status))

    @contextlib.contextmanager
    def _dropping_on_error(self, key: VariantKey, stage: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            server, deadline = self.servers[key], time.monotonic() + _LAST_WORDS_SECONDS
            while server.exit_status() is None and time.monotonic() < deadline:
                time.sleep(0.2)
            self._fail(key, diagnose(stage, server.log, str(error), server.exit_status()))

    def _fail(self, key: VariantKey, failure: Failure) -> None:
        self.outcomes[key].failure = failure
        print(describe_failure(key, failure))
        if self.servers.pop(key, None):
            self._launcher.stop([str(key)])

    def _table(self, rows: dict[VariantKey, dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(
            key._asdict() | row | {"status": "failed" if self.outcomes[key].failure else "ok"}
            for key, row in rows.items()
        )
