"""Workers on a Ray cluster: a task for each job, which first fetches the job's files from the study's machine."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from quantstudy import redaction
from quantstudy.cache import cache_folder, work_folder
from quantstudy.config.named_files import NamedFile, named_files, with_files_renamed
from quantstudy.config.study import Calibration, Study
from quantstudy.errors import ExplainedError
from quantstudy.executors.cluster import on_nodes, survey
from quantstudy.executors.jobs import JobSpec, Update, post_update, work
from quantstudy.executors.side_by_side import Ending
from quantstudy.files import digest, files_under, fingerprint, write_atomically
from quantstudy.models.checkpoint import WEIGHT_SUFFIXES
from quantstudy.planning.work import Job
from quantstudy.runs.plan import Plan
from quantstudy.speed.traffic import tokens_path
from quantstudy.speed.turns import NODE_VARIABLE

_CHUNK_BYTES = 2**26


class FileServer:
    """A Ray actor through which other nodes reach the disk of its own node."""

    def describe(self, path: Path) -> tuple[list[str], str]:
        """The files under a path, named from its parent, and a key that changes when they do."""
        return list(files_under(path)), digest([path.name, fingerprint(path)])

    def read(self, path: Path, offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    def fetch_checkpoint(self, server: Any, source: Path, folder: Path) -> None:
        _fetch_checkpoint(server, source, folder)

    def post(self, mailbox: Path, update: Update) -> None:
        post_update(mailbox, update)


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _serve_files() -> Any:
    return ray.remote(FileServer).options(num_cpus=0, max_concurrency=8, **on_nodes([_this_node()])).remote()


def _chunks(server: Any, path: Path) -> Iterator[bytes]:
    offset = 0
    while chunk := ray.get(server.read.remote(path, offset)):
        offset += len(chunk)
        yield chunk


def _fetch(server: Any, source: Path, names: list[str], folder: Path) -> None:
    """Copies these files of a server's `source` into a folder here, once. The folder appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = folder.with_name(f".{folder.name}.partial")
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            for name in names:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with (partial / name).open("wb") as file:
                    file.writelines(_chunks(server, source / name))
            partial.rename(folder)


def _fetch_checkpoint(server: Any, source: Path, folder: Path) -> None:
    names, _ = ray.get(server.describe.remote(source))
    if names:  # there are none if quantizing has failed
        _fetch(server, source, [name.partition("/")[2] for name in names], folder)


@dataclass(frozen=True)
class Home:
    """The study's machine, as a task reaches it."""

    node: str
    file_server: Any
    cache: Path
    paths: dict[str, Path]  # of the user's files, by the names that the study gives them
    secrets: redaction.Secrets

    def post(self, mailbox: Path, update: Update) -> None:
        ray.get(self.file_server.post.remote(mailbox, update))

    def with_inputs_fetched(self, plan: Plan) -> Plan:
        """The plan, with each of the user's files under the path that it has on this node."""

        def fetch(file: NamedFile) -> str:
            if file.name == plan.study.log and isinstance(file.section, Study | Calibration):  # the plan has read it
                return file.name
            path = self.paths[file.name]
            if _this_node() == self.node:
                return str(path)
            names, key = ray.get(self.file_server.describe.remote(path))
            copy = work_folder("inputs") / key
            _fetch(self.file_server, path.parent, names, copy)
            return str(copy / path.name)

        without_servers = plan.model_copy(update={"variants": []}, deep=True)  # the job describes them afresh
        return with_files_renamed(without_servers, fetch).model_copy(update={"variants": plan.variants})

    def fetch_models(self, plan: Plan, job_schemes: list[str]) -> None:
        """Copies a job's models, checkpoints and tokenized prompts to this node, and points the plan at the models."""
        schemes = list(map(plan.scheme, job_schemes))
        saved = [scheme for scheme in schemes if plan.groups and scheme.weights.load == "checkpoint"]
        # A node that serves only a model's checkpoint needs its config and tokenizer, but not its weights.
        loaded = {scheme.source.folder for scheme in schemes if scheme not in saved}
        copies = {}
        for model in [plan.model, *(scheme.source for scheme in schemes)]:
            names = [name for name in model.file_bytes if model.folder in loaded or not name.endswith(WEIGHT_SUFFIXES)]
            copies[model.folder] = work_folder("inputs") / digest([model.revision, names])
            _fetch(self.file_server, model.folder, names, copies[model.folder])
        for scheme in plan.schemes:
            scheme.source.folder = copies.get(scheme.source.folder, scheme.source.folder)
        for scheme in saved:
            _fetch_checkpoint(self.file_server, self._in_its_cache(scheme.folder), scheme.folder)
        for workload in plan.workloads:
            if plan.groups and workload.prompts:
                tokens = tokens_path(workload, plan, plan.model)
                write_atomically(tokens, b"".join(_chunks(self.file_server, self._in_its_cache(tokens))))

    def send(self, checkpoint: Path) -> None:
        """Has the study's machine fetch a checkpoint from this node into its own cache."""
        ray.get(self.file_server.fetch_checkpoint.remote(_serve_files(), checkpoint, self._in_its_cache(checkpoint)))

    def _in_its_cache(self, path: Path) -> Path:
        """Where the study's machine keeps what this node's cache has at that path."""
        return self.cache / path.relative_to(cache_folder())


def _work_on_node(spec: JobSpec, home: Home) -> None:
    """A task's whole job. On the study's own machine, it copies nothing."""
    os.environ[NODE_VARIABLE] = _this_node()
    redaction.keep(home.secrets)
    plan = home.with_inputs_fetched(spec.plan)
    is_at_home = _this_node() == home.node
    if is_at_home:
        os.environ["QUANTSTUDY_CACHE"] = str(home.cache)
    else:
        home.fetch_models(plan, spec.schemes)
    work(spec._replace(plan=plan), home.post)
    if not (plan.groups or is_at_home):
        home.send(plan.scheme(spec.schemes[0]).folder)


class RayWorkers:
    def __init__(self, plan: Plan) -> None:
        self._pool = survey(plan.study)
        if self._pool.machine.hardware != plan.machine.hardware:
            raise ExplainedError("The cluster's nodes have changed since the plan was made. Run the study again.")
        if self._pool.left_out:
            print(f"{self._pool.left_out} nodes have other hardware than {plan.machine.describe()}, and stay idle.")
        paths = {file.name: file.path.resolve() for file in named_files(plan)}
        self._home = Home(_this_node(), _serve_files(), cache_folder(), paths, redaction.kept())
        self._running: dict[Any, Job] = {}
        self._machine = plan.machine

    def has_room_for(self, job: Job) -> bool:
        """Ray could queue it, but a job that is made later knows more of the run."""
        taken = sum(each.devices if self._machine.gpus else 1 for each in [*self._running.values(), job])
        return not self._running or taken <= self._machine.places

    def start(self, job: Job, spec: JobSpec) -> None:
        """On a CPU a job takes a whole node, as a neighbour would spoil its timings."""
        gpus = len(self._pool.machine.gpus)
        cpus = min(self._pool.cpus.values())
        share = {"num_cpus": int(cpus * job.devices / gpus), "num_gpus": job.devices} if gpus else {"num_cpus": cpus}
        task = ray.remote(max_calls=1, max_retries=0, **share, **on_nodes(self._pool.cpus))(_work_on_node)
        self._running[task.options(name=str(job)).remote(spec, self._home)] = job

    def endings(self) -> list[Ending]:
        if not self._running:
            return []
        if not any(node["Alive"] and node["NodeID"] in self._pool.cpus for node in ray.nodes()):
            raise ExplainedError("Every node that could do this work is gone. Start one, and run the study again.")
        ended, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
        return list(map(self._end, ended))

    def _end(self, task: Any) -> Ending:
        job = self._running.pop(task)
        try:
            ray.get(task)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            was_lost = isinstance(cause, ray.exceptions.RayError)  # also where the task could not reach home
            return Ending(job, str(cause).strip()[:600] or repr(cause), was_lost)
        return Ending(job)

    def close(self) -> None:
        ray.shutdown()  # which ends this study's tasks, and so their servers
