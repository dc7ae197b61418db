"""The description of one variant's server, and the one function that makes a command of it."""

import shlex
from typing import Literal, NamedTuple

from pydantic import BaseModel

from quantstudy.config.flags import Flags, as_words, merged
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.processes import HOST
from quantstudy.redaction import shell_word

# Gloo and NCCL open ports of their own, whatever --host says.
WORKERS_ON_LOOPBACK = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_STUDYS_MIDDLEWARE = "quantstudy.vllm_plugin.middleware.AuthMiddleware"


class Setup(BaseModel):
    flags: Flags = {}
    env: dict[str, str] = {}


class ServerSpec(BaseModel):
    """What is measured and what is deployed share all that shapes a result. docs/method.md lists the rest."""

    folder: str  # that vLLM loads on the machine of the plan
    source: str | None = None  # that a deployment loads; None if it is the exported checkpoint
    shared: Setup = Setup()
    measuring: Setup = Setup()
    deploying: Setup = Setup()
    needs: str = ""  # to deploy it, beside vLLM
    differences: str = ""  # between the two, in a sentence


class Place(NamedTuple):
    """Where one start of a server is, and what it is called."""

    folder: str | None = None  # in place of the description's own
    names: tuple[str, ...] = ()
    host: str | None = HOST
    port: int | None = None
    gpus: tuple[int, ...] = ()  # as nvidia-smi numbers them
    keeps_host: bool = False  # that of the user's own command


class Command(NamedTuple):
    env: dict[str, str]
    words: list[str]

    def in_shell(self, *through: str) -> str:
        """`through` is a command that knows where vLLM is."""
        assignments = [f"{shlex.quote(name)}={shell_word(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, *map(shell_word, [*through, *self.words])])


def tokenizer_flags(model: Checkpoint) -> Flags:
    """For deploying a given checkpoint, which was scored with the model's tokenizer and template and not its own."""
    return {"tokenizer": model.where} | ({"tokenizer_revision": model.revision} if model.on_hub else {})


def on_gpus(gpus: tuple[int, ...]) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}


def serve_command(spec: ServerSpec, purpose: Literal["measure", "deploy"], place: Place | None = None) -> Command:
    """A plan inspects the command that it will measure, in a place without a port."""
    model, setup = command_parts(spec, purpose, place or Place())
    return Command(setup.env, ["vllm", "serve", model, *as_words(setup.flags)])


def command_parts(spec: ServerSpec, purpose: Literal["measure", "deploy"], place: Place) -> tuple[str, Setup]:
    """The model that a server's command loads, with its flags and variables."""
    extra = spec.deploying if purpose == "deploy" else spec.measuring
    flags = merged(spec.shared.flags, extra.flags)
    env = spec.shared.env | extra.env | (on_gpus(place.gpus) if place.gpus else {})
    if purpose == "deploy":
        loaded = spec.source or place.folder or spec.folder
        given = flags.pop("served_model_name", [])
        given = [given] if isinstance(given, str) else given
        names = [*given, *place.names, loaded] if place.names else given
        env = WORKERS_ON_LOOPBACK | env
    else:
        loaded = place.folder or spec.folder
        names = list(place.names)
    if place.port:
        flags |= {"port": place.port, "middleware": _STUDYS_MIDDLEWARE}
    flags |= {"served_model_name": list(dict.fromkeys(names)) or None}
    flags |= {} if place.keeps_host else {"host": place.host}
    return loaded, Setup(flags={name: value for name, value in flags.items() if value is not None}, env=env)
