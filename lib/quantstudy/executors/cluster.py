"""This module joins or starts a Ray cluster, and chooses nodes of one kind, so that no figure mixes hardware."""

import functools
import logging
import os
import secrets
import socket
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple
from unittest import mock

from quantstudy.config.study import Study
from quantstudy.errors import BadInputError
from quantstudy.files import digest
from quantstudy.hardware import Machine, detect_machine
from quantstudy.paths import COMMAND
from quantstudy.planning.cache_keys import shaping_variables
from quantstudy.processes.child import Scratch
from quantstudy.versions import provenance

_SURVEY_SECONDS = 120
_CLOSED = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}  # the first is read on import


class NodePool(NamedTuple):
    """The nodes, all of one kind, that a study runs on."""

    machine: Machine  # of the node with the least free memory
    cpus: dict[str, float]  # by node
    left_out: int  # nodes of other kinds


def survey(study: Study) -> NodePool:
    """Connects to the cluster, and chooses the kind of node with the most GPUs or, with none, the most cores."""
    ray = _connect(study)
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
    if not nodes:
        raise BadInputError("No node of the Ray cluster offers a CPU. Start one with `ray start --address`.")
    describe = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_describe_node)
    pending = {name: describe.options(**on_nodes([name])).remote() for name in nodes}
    kinds: dict[object, dict[str, Machine]] = defaultdict(dict)
    for name, node in nodes.items():
        machine = _offered_machine(ray, node, pending[name])
        kinds[machine.hardware, len(machine.gpus)][name] = machine
    chosen = max(kinds.values(), key=_gpus_and_cores)
    least = min(chosen.values(), key=lambda machine: machine.free_memory_bytes)
    least.places = len(chosen) * max(1, len(least.gpus))
    least.node_variables = sorted({variables for machine in chosen.values() for variables in machine.node_variables})
    cpus = {name: nodes[name]["Resources"]["CPU"] for name in chosen}
    return NodePool(least, cpus, left_out=len(nodes) - len(chosen))


def _offered_machine(ray: Any, node: dict[str, Any], description: Any) -> Machine:
    """Waits for a node's description, checks its packages, and cuts its machine down to what it offers Ray."""
    address = node["NodeManagerAddress"]
    try:
        machine, packages = ray.get(description, timeout=_SURVEY_SECONDS)
    except (ray.exceptions.RayError, TimeoutError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise BadInputError(
            f"The node {address} cannot run quantstudy ({reason}). Start Ray there with `{COMMAND} exec ray start`."
        ) from None
    differing = {package for package, _ in packages.items() ^ provenance()["packages"].items()}
    if differing:
        raise BadInputError(
            f"The node {address} has other versions of {', '.join(sorted(differing))}. "
            "Use the same environment on every node and here."
        )
    offered = node["Resources"]
    machine.cores = min(machine.cores, int(offered["CPU"]))
    machine.gpus = machine.gpus[: int(offered.get("GPU", 0))]
    return machine


def _gpus_and_cores(machines: dict[str, Machine]) -> tuple[int, int]:
    gpus = sum(len(machine.gpus) for machine in machines.values())
    cores = sum(machine.cores for machine in machines.values())
    return gpus, cores


def on_nodes(nodes: Iterable[str]) -> dict[str, Any]:
    """Ray's options for running on one of these nodes and no other."""
    return {"label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}}


def _describe_node() -> tuple[Machine, dict[str, str]]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray hides the GPUs from a task that reserved none
        del os.environ["CUDA_VISIBLE_DEVICES"]
    machine = detect_machine().model_copy(update={"node_variables": [digest(shaping_variables())]})
    return machine, provenance()["packages"]


def _connect(study: Study) -> Any:
    """Joins the cluster at `ray_address` or starts a local one, and returns the module `ray`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not study.ray_address:
        _close_ray_to_others()
    try:
        import ray
    except ImportError:
        raise BadInputError("`executor: ray` needs Ray. Install quantstudy with its extra, `[ray]`.") from None
    if ray.is_initialized():
        return ray
    if study.ray_address:
        _join(ray, study.ray_address)
    else:
        _start_own(ray)
    return ray


def _join(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray itself would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise BadInputError(
            f"No Ray cluster answers at {address} ({error}). Check `ray status`, and run the study on one of the "
            "cluster's nodes, with `ray_address` as HOST:PORT or auto."
        ) from None


def without_api_server() -> Any:
    """A context in which Ray starts without its API server, which a study does not need.

    Even with the dashboard and usage statistics off, that process asks three clouds' metadata addresses where it runs.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


@functools.cache
def _own_folder() -> Scratch:
    """Ray's sockets and logs, which last as long as this process."""
    return Scratch()


def _start_own(ray: Any) -> None:
    with without_api_server():
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # on a machine with TPUs, Ray would ask the cloud about those too
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(_own_folder().folder),
        )


def _close_ray_to_others() -> None:
    """Keeps a local Ray on loopback and behind a token, as whoever reaches it can run code.

    Asking it for 127.0.0.1 is no use: it swaps that for the machine's address.
    """
    if "ray" in sys.modules and not _CLOSED.items() <= os.environ.items():
        raise BadInputError(
            "Ray is already imported, so it cannot be kept on loopback. Restart the kernel, or set `ray_address`."
        )
    os.environ |= _CLOSED
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(24))


def machine_for(study: Study) -> Machine:
    """The machine to plan for: this one or, on a cluster, one of the nodes that will do the work."""
    return detect_machine() if study.executor == "local" else survey(study).machine
