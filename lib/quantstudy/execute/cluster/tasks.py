"""What a node does: the same notebooks as on one machine, in a scratch run whose new files it posts back."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray

from quantstudy.execute.cluster.depot import Parcel, send_folder, with_files_moved
from quantstudy.execute.conducting import Conductor, collect_quantized, start_quantizing
from quantstudy.planning.plan import Plan
from quantstudy.runs.cache import cache_folder
from quantstudy.runs.files import files_under, write_atomically
from quantstudy.runs.folder import MANIFEST, Run
from quantstudy.runs.provenance import provenance
from quantstudy.speed.turns import NODE_VARIABLE
from quantstudy.study.machine import detect_machine


@dataclass(frozen=True)
class Order:
    plan: Plan  # with this task's groups alone
    cache: Path
    home: str  # the node of the study's own machine
    depot: Any
    inputs: dict[str, Parcel]  # by the path that the user wrote
    models: dict[Path, Parcel]
    checkpoints: dict[str, Parcel]  # by scheme
    known: dict[str, bytes]  # what the run holds already


class Letter(NamedTuple):
    node: str
    folder: str  # where its files were written
    group: int | None
    files: dict[str, bytes]


def quantize(order: Order, name: str) -> None:
    with _Workshop.open(order) as workshop:
        collect_quantized(workshop.run, name, start_quantizing(workshop.run, name))
        folder = workshop.plan.scheme(name).folder
        if folder.exists() and workshop.node != order.home:
            send_folder(order.depot, folder, order.cache / folder.relative_to(cache_folder()))
        workshop.post(None)


def measure(order: Order) -> None:
    with _Workshop.open(order) as workshop, Conductor(workshop.run, workshop.plan) as conductor:
        for group in workshop.plan.groups:
            conductor.quantize(group)
            conductor.measure(group)
            workshop.post(group.number)


class _Workshop:
    def __init__(self, order: Order, folder: Path) -> None:
        self._order, self.node = order, ray.get_runtime_context().get_node_id()
        os.environ[NODE_VARIABLE] = self.node
        if self.node == order.home:
            os.environ["QUANTSTUDY_CACHE"] = str(order.cache)
        plan = with_files_moved(order.plan, lambda path: str(self._fetch(order.inputs[path])))
        for scheme in plan.schemes:
            if parcel := order.models.get(scheme.source.folder):
                scheme.source.folder = self._fetch(parcel)
        for name, parcel in order.checkpoints.items():
            parcel.fetch(order.depot, plan.scheme(name).folder)
        plan.study = plan.study.model_copy(update={"output_dir": str(folder.parent), "name": folder.name})
        gpus = detect_machine().gpus if plan.machine.gpus else []  # those that Ray reserved
        self.plan = plan.with_commands_for(plan.machine.model_copy(update={"gpus": gpus}))
        for name, content in order.known.items():
            write_atomically((cache_folder() if name.startswith("prompts/") else folder) / name, content)
        self.run = Run.create(folder, self.plan.model_dump(mode="json"), provenance())
        self._posted = self._dates()

    @classmethod
    @contextlib.contextmanager
    def open(cls, order: Order) -> Iterator["_Workshop"]:
        with tempfile.TemporaryDirectory(prefix="quantstudy-") as scratch:
            yield cls(order, Path(scratch).resolve() / "run")

    def post(self, group: int | None) -> None:
        """What has changed since the last letter."""
        dates, folder = self._dates(), self.run.folder
        files = {name: (folder / name).read_bytes() for name in dates if self._posted.get(name) != dates[name]}
        ray.get(self._order.depot.post.remote(Letter(self.node, str(folder), group, files)))
        self._posted = dates

    def _dates(self) -> dict[str, int]:
        found = {str(path.relative_to(self.run.folder)): path for path in files_under(self.run.folder).values()}
        return {name: path.stat().st_mtime_ns for name, path in found.items() if name != MANIFEST}

    def _fetch(self, parcel: Parcel) -> Path:
        if self.node == self._order.home:
            return parcel.folder / parcel.name
        return parcel.fetch(self._order.depot, cache_folder() / "inputs" / parcel.key)
