"""quantstudy from Python: open a run and draw it, or serve one variant and try it. docs/api.md has examples."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis import frames
from quantstudy.analysis.speed import speed_metrics
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.models.checkpoint import find_checkpoint
from quantstudy.planning.planner import make_plan
from quantstudy.report import accuracy_tables, curves, findings, mixed_precision, plots, sections, tables
from quantstudy.report.controls import verdict_controls
from quantstudy.report.examples import worst_requests
from quantstudy.report.sections import section
from quantstudy.runs.folder import Run
from quantstudy.runs.published import find_run_folder, published_folders
from quantstudy.speed.traffic import Traffic
from quantstudy.speed.turns import BlockTimer
from quantstudy.stages.measure import Measurement
from quantstudy.stages.search.recipes import require_recipes
from quantstudy.stages.single_server import served_alone

__all__ = [
    "Results",
    "Server",
    "accuracy_tables",
    "curves",
    "findings",
    "mixed_precision",
    "open_run",
    "plots",
    "published_runs",
    "section",
    "sections",
    "serve",
    "tables",
    "verdict_controls",
    "worst_requests",
]


class Results(frames.Results):
    """A run as tidy data frames, which shows its verdict as the value of a notebook's cell."""

    def _repr_html_(self) -> str:
        return sections.overview(self).data + sections.first_screen(self).data + sections.verdict(self).data


def open_run(run: str | Path) -> Results:
    """Opens a run, given its folder or the name of a published one."""
    return Results(find_run_folder(run))


def published_runs() -> pd.DataFrame:
    """The runs that `open_run` knows by name."""
    runs = {name: Run(folder) for name, folder in published_folders().items()}
    rows = [
        (name, run.plan.study.model, run.plan.machine.describe(), len(run.plan.schemes), run.manifest.created[:10])
        for name, run in runs.items()
    ]
    return pd.DataFrame(rows, columns=["name", "model", "machine", "schemes", "date"]).set_index("name")


class Server:
    """One live variant. `url`, `name` and `key` suit any OpenAI client, and `proof` says what it runs."""

    def __init__(self, measurement: Measurement) -> None:
        (server,) = measurement.servers.values()
        self._plan = measurement.plan
        self._endpoint = server.endpoint
        self._server = server
        self.port = server.endpoint.port
        self.url = f"{server.endpoint.url}/v1"
        self.name = server.endpoint.name
        self.key = server.endpoint.key
        self.proof = server.proof

    def prompt(self, text: str, max_tokens: int = 64, chat: bool = False) -> str:
        """The greedy continuation of the text or, with `chat`, the answer to it."""
        if not chat:
            return self._endpoint.complete(prompt=text, max_tokens=max_tokens)["choices"][0]["text"]
        request = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}
        reply = self._endpoint.call("/v1/chat/completions", request | {"model": self.name}, timeout=3600)
        return json.loads(reply)["choices"][0]["message"]["content"]

    def time(
        self, input_tokens: int = 128, output_tokens: int = 32, concurrency: int = 1, rounds: int = 5
    ) -> pd.DataFrame:
        """The figures of a study's workload, with their intervals."""
        entry = {"name": "timed", "input_tokens": input_tokens, "output_tokens": output_tokens}
        study = check_study({"model": "any", "rounds": rounds, "workloads": [entry | {"concurrency": concurrency}]})
        (workload,) = study.swept
        (most,) = self._plan.workloads
        if workload.total_tokens > most.total_tokens or workload.concurrency > most.concurrency:
            raise BadInputError(
                f"This server takes {most.concurrency} requests of {most.total_tokens} tokens at once. "
                "Serve it with a larger `max_tokens` or `concurrency`."
            )
        timer = BlockTimer(Traffic(study, self._plan.model), group=1)
        timer.warm_up(self._endpoint, [workload])
        blocks = [timer.time_block(self._server, workload, round) for round in range(study.rounds)]
        rows = [(name, *interval, unit) for name, interval, unit in speed_metrics(blocks)]
        return pd.DataFrame(rows, columns=["metric", "value", "low", "high", "unit"]).set_index("metric")


@contextlib.contextmanager
def serve(
    model: str,
    scheme: str | dict[str, Any] = "baseline",
    mode: str = "eager",
    max_tokens: int = 1024,
    concurrency: int = 8,
    **parameters: Any,
) -> Iterator[Server]:
    """Quantizes if need be, and serves until the `with` ends. `parameters` are a study's, such as `tensor_parallel`."""
    max_context = find_checkpoint(str(model), parameters.get("revision")).shape.max_context
    limit = min(max_tokens, max_context or max_tokens)
    room = {"name": "room", "input_tokens": limit - 2, "output_tokens": 2, "concurrency": concurrency}
    own = {"model": str(model), "schemes": [scheme], "modes": [mode], "workloads": [room], "tasks": []}
    plan = make_plan(check_study(parameters | own | {"fair_baseline": False}))
    variant = plan.variants[-1]
    if variant.status == "skipped":
        raise BadInputError(f"{variant.key} cannot run here. {variant.reason}")
    with served_alone(require_recipes(plan), variant.key) as measurement:
        yield Server(measurement)
