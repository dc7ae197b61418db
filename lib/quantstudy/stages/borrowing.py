"""This module scores and times the API's live servers by a study's own steps. It starts and stops no server."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis.frames import FIGURE_COLUMNS, Results
from quantstudy.analysis.metrics import MODE_CHECK
from quantstudy.config.loader import check_study
from quantstudy.diagnosis import describe_failure
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.files import digest
from quantstudy.notebooks.progress import Progress
from quantstudy.planning.cache_keys import make_cache_keys
from quantstudy.planning.memory import server_length
from quantstudy.planning.planner import make_plan
from quantstudy.planning.work import step_seconds
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan, Variant
from quantstudy.runs.records import VariantKey
from quantstudy.serving.launcher import Launcher
from quantstudy.serving.server import Server
from quantstudy.stages.measure import Measurement
from quantstudy.stages.preflight import fetch
from quantstudy.stages.whole_group import measure


class Borrowed:
    """A live server, with what it was started from."""

    def __init__(self, measurement: Measurement, parameters: dict[str, Any]) -> None:
        (self.server,) = measurement.servers.values()
        self.measurement = measurement
        self.parameters = parameters
        self.plan = measurement.plan
        self.variant = self.plan.variant(self.server.variant)
        self.length = self.variant.length
        self.concurrency = self.plan.workloads[0].concurrency

    def require_room(self, tokens: int, concurrency: int) -> None:
        if tokens > self.length or concurrency > self.concurrency:
            raise BadInputError(
                f"This server takes {self.concurrency} requests of {self.length:,} tokens at once, and this needs "
                f"{concurrency} of {tokens:,}. Serve it with a larger `max_tokens` or `concurrency`, or ask for less; "
                "`context_length` bounds a task."
            )


class _Lender(Launcher):
    """Hands a measurement the servers that are up, and stops none."""

    def __init__(self, servers: dict[VariantKey, Borrowed]) -> None:
        self._servers = servers
        self.gpus = ()

    def start(self, variant: Variant, log: Path) -> Server:
        return self._servers[variant.key].server.model_copy(update={"variant": variant.key})

    def exit_status(self, key: VariantKey) -> int | None:
        borrowed = self._servers[key]
        return borrowed.measurement.exit_status(borrowed.server.variant)

    def stop(self, keys: list[VariantKey]) -> None:
        pass


class _RunWithBar(Run):
    """Shows each step that the measurement announces."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        steps = step_seconds(self.plan)[1] | {"quantizing": 0, "starting": 1}
        self._progress = Progress(self, {1: steps}, sum(steps.values()))

    def announce(self, step: str, text: str) -> None:
        self._progress.show(1, text, step)


def figures_of(servers: list[Borrowed], parameters: dict[str, Any]) -> pd.DataFrame:
    """Measures the servers against the first. The frame's `attrs["run"]` is a run that lasts as long as the first."""
    named = _by_name(servers)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=servers[0].measurement.run.folder))
    plan = _plan_over(named, parameters | {"output_dir": folder.parent, "name": folder.name})
    if any(workload.prompts for workload in plan.workloads):
        fetch(plan)
    measurement = Measurement(_RunWithBar(Run.create(folder, plan).folder), plan, 1, _Lender(named))
    with contextlib.redirect_stdout(None):
        measure(measurement)
    results = Results(folder)
    for key in named:
        if failure := results.failure(key):
            raise ExplainedError(describe_failure(key, failure))
    frame = pd.concat([results.figures, *_across_modes(results)], ignore_index=True)
    is_of_a_study = (frame["workload"] == MODE_CHECK) | frame["metric"].str.startswith(("overall_", "common_"))
    frame = frame[~is_of_a_study].reset_index(drop=True)
    frame.attrs["run"] = str(folder)
    return frame


def _by_name(servers: list[Borrowed]) -> dict[VariantKey, Borrowed]:
    """Keys the servers by variant, and renames a scheme whose model is not the first's, or whose name is."""
    first, *others = servers
    named = {first.server.variant: first}
    for other in others:
        name, mode = other.server.variant
        if other.plan.model.where != first.plan.model.where:
            name = f"{Path(other.plan.study.model).name}-{name}".removesuffix("-baseline")
        if name == first.variant.scheme:
            name += f"-{mode}" if mode != first.variant.mode else "-again"
        named[VariantKey(name, mode)] = other
    return named


def _plan_over(named: dict[VariantKey, Borrowed], parameters: dict[str, Any]) -> Plan:
    """Plans the model alone, for its tasks and workloads, and then adds each server's scheme to that plan."""
    reference, first = next(iter(named.items()))
    model_alone = {"schemes": [], "modes": [reference.mode], "fair_baseline": False, "accuracy_budget": None}
    plan = make_plan(check_study(first.parameters | model_alone | parameters), first.plan.machine)
    schemes = {plan.schemes[0].name: plan.schemes[0]}
    for key, server in named.items():
        update = {"name": key.scheme, "thinking_tokens": plan.schemes[0].thinking_tokens}
        scheme = schemes[key.scheme] = server.plan.scheme(server.variant.scheme).model_copy(update=update)
        server.require_room(server_length(scheme, plan), max((load.concurrency for load in plan.workloads), default=1))
        if scheme.source.shape.vocabulary != plan.model.shape.vocabulary:
            raise BadInputError("These models have other vocabularies, so nothing pairs. Study each, and `open_runs`.")
    if any(workload.uses_prefix_cache for workload in plan.workloads):
        raise BadInputError("These servers have no prefix cache, which that workload needs. Time it with `run_study`.")
    keys = make_cache_keys(plan, list(schemes.values()), reference.scheme, plan.context_length)
    keys.predictions |= {key.scheme: digest(server.server.endpoint.name) for key, server in named.items()}
    timed = {workload.name: list(named) for workload in plan.workloads}
    update = {
        "schemes": list(schemes.values()),
        "variants": [server.variant.model_copy(update=key._asdict()) for key, server in named.items()],
        "groups": [Group(number=1, variants=list(named), timed=timed)],
        "reference": reference.scheme,
        "cache_keys": keys,
    }
    return plan.model_copy(update=update)


def _across_modes(results: Results) -> list[pd.DataFrame]:
    """Returns the speedups of two servers whose modes differ. A study's own figures compare within one mode."""
    first, last = results.keys[0], results.keys[-1]
    rows = [
        (*last, workload.name, metric, *ratio.interval, "x", ratio.basis)
        for workload in results.workloads
        for metric, comparison in results.scale(workload).speedups.items()
        if first.mode != last.mode and (ratio := comparison.speedup(last, first))
    ]
    return [pd.DataFrame(rows, columns=FIGURE_COLUMNS)] if rows else []
