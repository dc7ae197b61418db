"""Servers that stay up across a notebook's cells, and that a study's own steps score and time."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.analysis.metrics import MODE_CHECK, speed_metrics
from quantstudy.config.loader import check_study
from quantstudy.config.scope import Scope
from quantstudy.config.tasks import BUILTIN_CHAT
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.files import digest
from quantstudy.hardware import detect_machine
from quantstudy.models.checkpoint import find_files
from quantstudy.notebooks.progress import Progress
from quantstudy.planning import memory
from quantstudy.planning.cache_keys import make_cache_keys
from quantstudy.planning.library_checks import LibraryChecks
from quantstudy.planning.planner import make_plan
from quantstudy.planning.work import step_seconds
from quantstudy.processes.inspector import inspecting
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan, Variant
from quantstudy.runs.records import VariantKey
from quantstudy.serving import server as serving
from quantstudy.serving.launcher import Launcher
from quantstudy.speed.traffic import Traffic
from quantstudy.speed.turns import BlockTimer
from quantstudy.stages.measure import Measurement
from quantstudy.stages.preflight import fetch
from quantstudy.stages.search import require_recipes
from quantstudy.stages.whole_group import measure, require_no_failure, served_alone

_TASK_TOKENS = 4097  # a study's usual context, and the token that scoring generates
_USUAL_TOKENS = 1024
_MOST_SHARED = 0.95  # of a GPU's memory, by the servers on it together


class Server:
    """One live variant. `url`, `name` and `key` suit any OpenAI client, and `proof` says what it runs."""

    running: ClassVar[list["Server"]] = []

    def __init__(self, plan: Plan, parameters: dict[str, Any]) -> None:
        self._ending = contextlib.ExitStack()
        self._plan = plan
        self._parameters = parameters
        self._variant = plan.variants[-1]
        self._concurrency = plan.workloads[0].concurrency
        self._measurement = self._ending.enter_context(served_alone(plan, self._variant.key))
        self._server = self._measurement.servers[self._variant.key]
        self._endpoint = endpoint = self._server.endpoint
        self.port = endpoint.port
        self.url = f"{endpoint.url}/v1"
        self.name = endpoint.name
        self.key = endpoint.key
        self.proof = self._server.proof
        self.gpus = self._server.gpus
        Server.running.append(self)

    def __repr__(self) -> str:
        where = f"at {self.url}" if self in Server.running else "stopped"
        return f"<{self._plan.study.model}, {self._server.variant}, {where}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            Server.running.remove(self)
        self._ending.close()

    def prompt(self, text: str, max_tokens: int = 64, chat: bool = False) -> str:
        """The greedy continuation of the text or, with `chat`, the answer to it."""
        with alone(self):
            if not chat:
                return self._endpoint.complete(prompt=text, max_tokens=max_tokens)["choices"][0]["text"]
            request = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}
            return self._endpoint.answer(request)["choices"][0]["message"]["content"]

    def time(
        self, input_tokens: int = 128, output_tokens: int = 32, concurrency: int = 1, rounds: int = 5
    ) -> pd.DataFrame:
        """The figures of a study's workload, with their intervals."""
        if why := self._plan.schemes[-1].weights.reach.simulated_because:
            raise BadInputError(f"This scheme has no speed to measure, since {why}. Use `evaluate` or `compare`.")
        entry = {"name": "timed", "input_tokens": input_tokens, "output_tokens": output_tokens}
        study = check_study({"model": "any", "rounds": rounds, "workloads": [entry | {"concurrency": concurrency}]})
        (workload,) = study.swept
        self._require_room(workload.total_tokens, workload.concurrency)
        timer = BlockTimer(Traffic(self._plan, self._plan.model), group=1)
        with alone(self):
            timer.warm_up(self._endpoint, [workload])
            blocks = [timer.time_block(self._server, workload, round) for round in range(study.rounds)]
        rows = [(name, *interval, unit) for name, interval, unit in speed_metrics(blocks)]
        return pd.DataFrame(rows, columns=["metric", "value", "low", "high", "unit"]).set_index("metric")

    def evaluate(self, tasks: Any, limit: int | None = 200, **parameters: Any) -> pd.DataFrame:
        """lm-eval's figures, with the columns of results.csv. `parameters` are a study's."""
        return _figures_of([self], {"tasks": tasks, "limit": limit, "workloads": []} | parameters)

    def _require_room(self, tokens: int, concurrency: int) -> None:
        if tokens > self._variant.length or concurrency > self._concurrency:
            raise BadInputError(
                f"This server takes {self._concurrency} requests of {self._variant.length:,} tokens at once, and this "
                f"needs {concurrency} of {tokens:,}. Serve it with a larger `max_tokens` or `concurrency`, or ask for "
                "less; `context_length` bounds a task."
            )


@contextlib.contextmanager
def alone(*servers: Server) -> Iterator[None]:
    """Pauses the notebook's other servers, which poll even when they are idle."""
    if stopped := [server for server in servers if server not in Server.running]:
        raise ExplainedError(f"{stopped[0]} takes no more work. Start it again with `serve`.")
    with serving.paused([other._server.pid for other in Server.running if other not in servers]):
        yield


def compare(a: Server, b: Server, tasks: Any = "builtin", limit: int | None = 50, **parameters: Any) -> pd.DataFrame:
    """`b` against `a`, paired as in a study: speedups, recoveries and KL. `parameters` are a study's."""
    if a is b:
        raise BadInputError("That is one server twice. For the noise floor, serve the model a second time.")
    loads = {"latency": 1, "throughput": min(a._concurrency, b._concurrency)}
    lengths = {"input_tokens": min(128, a._variant.length // 2, b._variant.length // 2), "output_tokens": 32}
    workloads = [{"name": name, "concurrency": users} | lengths for name, users in loads.items()]
    defaults = {"tasks": tasks, "limit": limit, "workloads": workloads, "timing_seconds": 10}
    return _figures_of([a, b], defaults | parameters)


def serve(
    model: Any,
    scheme: Any = "baseline",
    mode: str = "eager",
    max_tokens: int | None = None,
    concurrency: int = 8,
    **parameters: Any,
) -> Server:
    """Quantizes if need be, and serves until `stop()`, the end of a `with`, or the end of this process."""
    parameters |= {"model": model}
    plan = plan_of_server(scheme, mode, max_tokens, concurrency, parameters)
    plan = beside_others(plan, [(other.gpus, other._plan) for other in Server.running])
    server = Server(require_recipes(plan), parameters)
    if others := Server.running[:-1]:
        print(f"This notebook also still runs {others}. They are in `Server.running`, and `stop()` ends each.")
    return server


@inspecting()
def plan_of_server(
    scheme: Any, mode: str, max_tokens: int | None, concurrency: int, parameters: dict[str, Any], machine: Any = None
) -> Plan:
    """By default it has room for any one item of a task, or for several requests of a usual length."""
    machine = machine or detect_machine()
    given = check_study(parameters)
    libraries = LibraryChecks(Scope(study=given, machine=machine, folder=given.run_folder))
    context = libraries.shape_of(find_files(given.model, given.revision)).max_context or 10**9
    loads = {"room": (max_tokens or _USUAL_TOKENS, concurrency), "longest": (max_tokens or _TASK_TOKENS, 1)}
    workloads = [
        {"name": name, "input_tokens": min(tokens, context) - 2, "output_tokens": 2, "concurrency": users}
        for name, (tokens, users) in loads.items()
    ]
    tasks = [] if max_tokens else [BUILTIN_CHAT]  # whose requests are longer on a GPU
    one_server = {"schemes": [scheme], "modes": [mode], "workloads": workloads, "tasks": tasks, "fair_baseline": False}
    study = check_study(parameters | one_server)
    if len(study.schemes or []) > 1:
        raise BadInputError("A server has one scheme, and these options are lists. Sweep them with `run_study`.")
    plan = make_plan(study, machine)
    variant = plan.variants[-1]
    if variant.status == "skipped":
        others = f" This notebook still runs {Server.running}; `stop()` frees their memory." if Server.running else ""
        raise BadInputError(f"{variant.key} cannot run here. {variant.reason}{others}")
    return _leaving_room(plan) if plan.machine.gpus and "gpu_memory_utilization" not in parameters else plan


def _leaving_room(plan: Plan) -> Plan:
    """vLLM would fill the GPU with its KV cache. This takes twice what its requests need, so that another fits."""
    variant = plan.variants[-1]
    needed = 2 * max(workload.total_tokens * workload.concurrency for workload in plan.workloads)
    spare = max(0, (variant.kv_cache_tokens or 0) - needed) * (variant.kv_bytes_per_token or 0)
    usual = memory.footprint(plan.scheme(variant.scheme)).memory_share
    share = usual - spare / plan.machine.gpus[0].memory_bytes
    while share < usual:  # loading may take more than serving
        smaller = make_plan(plan.study.model_copy(update={"gpu_memory_utilization": round(share, 2)}), plan.machine)
        if smaller.variants[-1].status == "ready":
            return smaller
        share += 0.05
    return plan


def beside_others(plan: Plan, running: list[tuple[tuple[int, ...], Plan]]) -> Plan:
    """Puts a server on the GPUs of one that is running, if it fits there, so that `compare` times both on one card."""
    devices = plan.variants[-1].devices
    if plan.study.devices or len(plan.machine.gpus) <= devices:
        return plan
    for gpus, _ in running:
        sharing = [plan, *(other for its_gpus, other in running if set(its_gpus) & set(gpus))]
        if len(gpus) == devices and sum(each.study.gpu_memory_utilization or 1 for each in sharing) <= _MOST_SHARED:
            return make_plan(plan.study.model_copy(update={"devices": list(gpus)}), plan.machine)
    return plan


class _Lender(Launcher):
    """Hands a measurement the servers that are up, and stops none."""

    def __init__(self, servers: dict[VariantKey, Server]) -> None:
        self._servers = servers
        self.gpus = ()

    def start(self, variant: Variant, log: Path) -> serving.Server:
        return self._servers[variant.key]._server.model_copy(update={"variant": variant.key})

    def exit_status(self, key: VariantKey) -> int | None:
        server = self._servers[key]
        return server._measurement.launcher.exit_status(server._variant.key)

    def stop(self, keys: list[VariantKey]) -> None:
        pass


def _figures_of(servers: list[Server], parameters: dict[str, Any]) -> pd.DataFrame:
    """Measures the servers against the first. The frame's `attrs["run"]` is a run that lasts as long as the first."""
    named = _by_name(servers)
    with alone(*servers):
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=servers[0]._measurement.run.folder))
        plan = _plan_over(named, parameters | {"output_dir": folder.parent, "name": folder.name})
        if any(workload.prompts for workload in plan.workloads):
            fetch(plan)
        measurement = Measurement(Run.create(folder, plan), plan, 1, _Lender(named))
        steps = step_seconds(plan)[1] | {"quantizing": 0, "starting": 1}
        progress = Progress(measurement.run, {1: steps}, sum(steps.values()))
        measurement.announce = lambda step, text: progress.show(1, text, step)
        with contextlib.redirect_stdout(None):
            measure(measurement)
    require_no_failure(measurement)
    results = Results(folder)
    frame = results.figures
    first, last = results.keys[0], results.keys[-1]
    for workload in results.workloads if first.mode != last.mode else []:  # a study's speedups are within one mode
        for metric, comparison in results.scale(workload).speedups.items():
            if ratio := comparison.speedup(last, first):
                frame.loc[len(frame)] = [*last, workload.name, metric, *ratio.interval, "x", ratio.basis]
    is_of_a_study = (frame["workload"] == MODE_CHECK) | frame["metric"].str.startswith(("overall_", "common_"))
    frame = frame[~is_of_a_study].reset_index(drop=True)
    frame.attrs["run"] = str(folder)
    return frame


def _by_name(servers: list[Server]) -> dict[VariantKey, Server]:
    """Keys the servers by variant, and renames a scheme whose model is not the first's, or whose name is."""
    first, *others = servers
    named = {first._variant.key: first}
    for other in others:
        name, mode = other._variant.key
        if other._plan.model.where != first._plan.model.where:
            name = f"{Path(other._plan.study.model).name}-{name}".removesuffix("-baseline")
        if name == first._variant.scheme:
            name += f"-{mode}" if mode != first._variant.mode else "-again"
        named[VariantKey(name, mode)] = other
    return named


def _plan_over(named: dict[VariantKey, Server], parameters: dict[str, Any]) -> Plan:
    """Plans the model alone, for its tasks and workloads, and then adds each server's scheme to that plan."""
    reference, first = next(iter(named.items()))
    model_alone = {"schemes": [], "modes": [reference.mode], "fair_baseline": False, "accuracy_budget": None}
    plan = make_plan(check_study(first._parameters | model_alone | parameters), first._plan.machine)
    schemes = {plan.schemes[0].name: plan.schemes[0]}
    most_users = max((workload.concurrency for workload in plan.workloads), default=1)
    for key, server in named.items():
        update = {"name": key.scheme, "thinking_tokens": plan.schemes[0].thinking_tokens}
        scheme = schemes[key.scheme] = server._plan.scheme(server._variant.scheme).model_copy(update=update)
        server._require_room(memory.server_length(scheme, plan), most_users)
        if scheme.source.shape.vocabulary != plan.model.shape.vocabulary:
            raise BadInputError("These models have other vocabularies, so nothing pairs. Study each, and `open_runs`.")
    if any(workload.uses_prefix_cache for workload in plan.workloads):
        raise BadInputError("These servers have no prefix cache, which that workload needs. Time it with `run_study`.")
    keys = make_cache_keys(plan, list(schemes.values()), reference.scheme, plan.context_length)
    keys.predictions |= {key.scheme: digest(server.name) for key, server in named.items()}
    timed = {workload.name: list(named) for workload in plan.workloads}
    update = {
        "schemes": list(schemes.values()),
        "variants": [server._variant.model_copy(update=key._asdict()) for key, server in named.items()],
        "groups": [Group(number=1, variants=list(named), timed=timed)],
        "reference": reference.scheme,
        "cache_keys": keys,
    }
    return plan.model_copy(update=update)
